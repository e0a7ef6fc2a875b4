//! After a hook: encodes and noises its answer, charges it, and journals it with its ticket.

use redpoll_privacy::accounting::Spending;
use redpoll_privacy::masking::{HeldTicket, TicketClaims, TicketSecrets};
use redpoll_privacy::terms::Unit;
use redpoll_privacy::words::ReplyLayout;
use redpoll_privacy::{ByteArray, Error as PrivacyError, FieldHasher};
use redpoll_sys::text;
use redpoll_tensor::Value;

use super::admit::{CallProtection, GuardedCall};
use super::journal::JournalEntry;
use super::ledger_file::StoredLedger;
use super::site::{Guard, GuardError, client_spending, refuse};
use crate::Outcome;
use crate::client::answer::Answer;
use crate::client::details::{hook_of, is_protected};

/// The most kinds of unnoised replies that a ledger names.
const MAX_UNNOISED: usize = 200;

/// A reply that is ready to leave.
pub(crate) struct Released {
    pub(crate) answer: Value,
    /// Whether a zero update stands for what the hook has done.
    pub(crate) is_in_place_of_a_failure: bool,
}

impl Guard {
    /// What may leave of the `outcome` of a `call`.
    pub(crate) fn release(
        &mut self,
        mut call: GuardedCall<'_>,
        outcome: Outcome,
    ) -> Result<Released, GuardError> {
        let (is_clipped, protection) = (call.hides_failures(), call.protection.take());
        let (mut answer, mut has_failed) = match outcome {
            Outcome::Returned(value) => (Answer::from_value(value)?, false),
            Outcome::Raised(fault) if is_clipped => (self.zero_update(&fault.detail), true),
            Outcome::Crashed(how) if is_clipped => (self.zero_update(&how), true),
            failed => return Err(GuardError::Failed(failed)),
        };
        let mut spendings = self.record_spendings(&call, &mut answer)?;
        // Whether the update fits the encoding reveals something about the data, so the budget is checked
        // first.
        if protection.is_some() && !spendings.is_empty() {
            self.file.ledger.spent.after(&spendings, self.policy.budget.as_ref())?;
        }
        let unnoised =
            self.unnoised_part(&call, &answer, !spendings.is_empty()).filter(|_| !is_clipped);
        let mut entry = JournalEntry {
            id: call.id.clone(),
            state: answer.state.take(),
            ..JournalEntry::default()
        };

        if let Some(protection) = protection {
            answer
                .skipped
                .iter()
                .for_each(|why| (self.log)(&format!("metrics are left out: {why}")));
            protection.encoding.warning_about_metrics(&answer).inspect(|why| (self.log)(why));
            let encoded = match protection.encoding.encode(answer) {
                Err(PrivacyError::BadReply(why)) if is_clipped => {
                    (entry.state, has_failed) = (None, true);
                    protection.encoding.encode(self.zero_update(&why))?
                }
                Err(misfit) if !spendings.is_empty() => {
                    return self.record(None, &spendings, None).and(Err(misfit.into()));
                }
                other => other?,
            };
            spendings.extend(client_spending(&call.terms, protection.clip));
            self.protect_words(&mut entry, &call, protection, encoded)?;
        } else if spendings.is_empty() && entry.state.is_none() {
            self.record(None, &[], unnoised)?;
            return Ok(Released { answer: answer.into_value(), is_in_place_of_a_failure: false });
        } else {
            (entry.request, entry.answer) = (call.plain_request()?, answer.into_value());
        }
        entry.place = (!spendings.is_empty()).then_some(self.file.ledger.spent.releases);
        self.newest = None;
        self.record(Some(&entry), &spendings, unnoised)?;
        self.newest = entry.ticket.clone().map(|held| (held, entry.words.clone()));
        Ok(Released { answer: self.serve(entry, &call)?, is_in_place_of_a_failure: has_failed })
    }

    fn zero_update(&self, cause: &str) -> Answer {
        (self.log)(&format!("train failed, and counts as a zero update: {}", text::block(cause)));
        Answer::default()
    }

    /// What the private steps in `answer` cost. Under a budget for records, this withholds its metrics.
    fn record_spendings(
        &self,
        call: &GuardedCall<'_>,
        answer: &mut Answer,
    ) -> Result<Vec<Spending>, GuardError> {
        let used = answer.record_uses.iter().filter(|it| it.steps > 0);
        let spendings: Vec<_> = used
            .map(|it| Spending {
                unit: Unit::Record,
                charge: it.charge(),
                clip: it.settings.clip,
                trusts_peers: false,
            })
            .collect();
        if let Some(score) =
            answer.score.as_mut().filter(|_| call.trains() && self.protects_records())
        {
            if spendings.is_empty() {
                return refuse(
                    "its budget is for records, and train has taken no step through ctx.private",
                );
            }
            (score.metrics, score.pooled, answer.skipped) = Default::default();
        }
        Ok(spendings)
    }

    /// What the report is to call the part of `answer` that leaves without noise, if there is one.
    fn unnoised_part(
        &self,
        call: &GuardedCall<'_>,
        answer: &Answer,
        has_private_steps: bool,
    ) -> Option<String> {
        let has_metrics =
            answer.score.as_ref().is_some_and(|it| it.metrics.len() + it.pooled.len() > 0);
        let what = match (&call.details.query, call.trains()) {
            _ if answer.score.is_none() && answer.extra.is_none() => return None,
            (_, true) if has_private_steps => match (has_metrics, answer.extra.is_some()) {
                (false, false) => return None,
                (true, false) => "the metrics of train".into(),
                (false, true) => "the extra of train".into(),
                (true, true) => "the metrics and the extra of train".into(),
            },
            (_, true) => "updates".into(),
            (Some(name), _) => format!("{} {}", hook_of(call.function), text::line(name)),
            (None, _) => "scores of evaluate".into(),
        };
        let is_masked = call.terms.secure.is_some() && is_protected(call.function);
        Some(if is_masked { what + ", in sums" } else { what })
    }

    /// Gives `entry` its noised words, its ticket and the state that goes with them.
    fn protect_words(
        &mut self,
        entry: &mut JournalEntry,
        call: &GuardedCall<'_>,
        CallProtection { encoding, request, state, history, .. }: CallProtection,
        encoded: Option<(ReplyLayout, Vec<u8>)>,
    ) -> Result<(), GuardError> {
        if call.trains() && !call.details.discards_state {
            entry.state = entry.state.take().or(state);
            entry.history = history
                .as_ref()
                .map(|it| FieldHasher::new("history").bytes(it).bytes(&request).digest());
        }
        entry.request = request.clone();
        let Some((layout, mut words)) = encoded else { return Ok(()) };
        if encoding.is_clipped() {
            self.file.key.add_noise(
                &self.name,
                self.file.ledger.spent.releases,
                &request,
                &mut words,
            )?;
        }
        if let Some(terms) = call.terms.secure {
            let claims = TicketClaims {
                call: call.id.clone(),
                name: self.name.clone(),
                request,
                layout: layout.digest()?,
                history: history.unwrap_or_default(),
                floor: self.policy.floor(),
            };
            let secrets =
                TicketSecrets { exchange: ByteArray::random()?, mask: ByteArray::random()? };
            entry.ticket = Some(HeldTicket::issue(claims, terms, secrets, self.signer()?));
        }
        (entry.layout, entry.words) = (layout.to_value(), Some(words.into()));
        Ok(())
    }

    /// Stores `entry` and its charge, both or neither. Fails if the budget does not allow them.
    fn record(
        &mut self,
        entry: Option<&JournalEntry>,
        spendings: &[Spending],
        unnoised: Option<String>,
    ) -> Result<(), GuardError> {
        let mut spent = match spendings {
            [] => self.file.ledger.spent.clone(),
            _ => self.file.ledger.spent.after(spendings, self.policy.budget.as_ref())?,
        };
        let is_news = unnoised
            .is_some_and(|it| spent.unnoised.len() < MAX_UNNOISED && spent.unnoised.insert(it));
        if let Some(entry) = entry {
            self.file.store()?;
            self.journal.add(entry)?;
        }
        let ledger = StoredLedger { spent, policy: self.file.ledger.policy.clone() };
        if !self.file.is_stored() && spendings.is_empty() {
            self.file.ledger = ledger;
        } else if is_news || !spendings.is_empty() {
            self.file.replace(ledger)?;
        }
        Ok(self.journal.settle(self.file.ledger.spent.releases)?)
    }
}
