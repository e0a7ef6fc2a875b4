//! Before a call under privacy terms: what the terms refuse, what is sent, and the call's record in the ledger.

use std::sync::Arc;

use redpoll_privacy::noise::FIRST_AUTO_CLIP;
use redpoll_privacy::{Digest, Error as PrivacyError};
use redpoll_tensor::{Value, record};
use redpoll_worker::client::details::{PROTECTED_EVALUATE, PROTECTED_QUERY, PROTECTED_TRAIN};
use redpoll_worker::client::protected::{EncodingSettings, call_digest, request_digest};
use redpoll_worker::stages::CallEncoding;

use crate::privacy::CallRecord;
use crate::server::delivery::ProtectedCall;
use crate::server::input::{CallInput, SharedInput};
use crate::server::request::ServerCall;
use crate::server::state::{Occasion, ServerCore};
use crate::{Error, Phase, Result};

impl ServerCore {
    /// Fails if the run's terms allow no such call.
    pub(in crate::server) fn check_terms(&self, phase: Phase, call: &ServerCall) -> Result<()> {
        let terms = &self.start.plan.terms;
        let setting = if terms.privacy.is_some() { "privacy" } else { "secure" };
        let why = if !terms.any() {
            return Ok(());
        } else if terms.privacy.is_some() && phase != Phase::Train {
            "privacy allows no evaluate and no query, since their replies would get no noise".into()
        } else if call.model.for_all().is_none() || call.value.for_all().is_none() {
            format!("Each gives the clients their own inputs, but {setting} needs the same for all")
        } else if !call.is_checked {
            format!("check=False allows updates of any shape, but {setting} must add them up")
        } else if call.named_clients()?.is_some() {
            return self.check_no_lots("clients=");
        } else {
            return Ok(());
        };
        Err(Error::Invalid(why))
    }

    /// Fails if clients draw secret lots, since `what` would choose among them openly.
    pub(in crate::server) fn check_no_lots(&self, what: &str) -> Result<()> {
        match self.start.plan.lot_rate() {
            Some(rate) => Err(Error::Invalid(format!(
                "{what} chooses clients openly, but privacy with fraction {rate} counts on their secret lots"
            ))),
            None => Ok(()),
        }
    }

    /// Whether a replay of the round is to find the call in the ledger. Any other call is always new.
    fn is_replayed(&self, phase: Phase) -> bool {
        match self.start.occasion {
            Occasion::Aside => false,
            Occasion::Site(_) => phase == Phase::Train,
            Occasion::Round | Occasion::Init => true,
        }
    }

    /// Makes the call that `input` describes, and gives its record, which is saved if sites rely on it.
    pub(super) fn begin_protected(
        &mut self,
        input: &CallInput,
    ) -> Result<(ProtectedCall, CallRecord)> {
        if self.start.plan.is_open {
            // The request names the roster, so that must not grow during the call.
            self.online = Some(if input.waits { self.listed()? } else { self.available(false)? });
        }
        let (plan, phase) = (self.start.plan.clone(), input.phase);
        let is_at_sites = plan.terms.are_applied_at_sites() && !plan.simulates;
        // A replay must make the same request, so this can't depend on which workers are there.
        let try_settings = self.try_settings(phase, is_at_sites || plan.simulates)?;
        let function = match phase {
            _ if !is_at_sites => input.function(&try_settings),
            Phase::Train => PROTECTED_TRAIN,
            Phase::Evaluate => PROTECTED_EVALUATE,
            Phase::Query => PROTECTED_QUERY,
        };
        let clip = plan.terms.privacy.as_ref().and_then(|it| it.clip).or(self.start.privacy.clip);
        let (max_samples, buffers) = (plan.settings.max_samples, plan.settings.buffers.clone());
        let settings =
            EncodingSettings { max_samples, buffers, clip: clip.unwrap_or(FIRST_AUTO_CLIP) };
        let SharedInput { value: shared, model, limit } = input.shared_by_all(&try_settings)?;
        let shared =
            with_entry(Arc::unwrap_or_clone(shared), "encoding", record::to_value(&settings));
        // A reply that one shipped app has made must not be taken for another's.
        let shared = match plan
            .code
            .identity
            .digest
            .as_deref()
            .filter(|_| is_at_sites && plan.code.offer.is_some())
        {
            Some(digest) => with_entry(shared, "code", digest.into()),
            None => shared,
        };
        let encoding = CallEncoding::new(&plan.terms, function, &shared)?;

        // Without masks and noise, a simulated call leaves nothing that a replay would need.
        let needs_record = is_at_sites || encoding.is_clipped();
        let call =
            needs_record.then(|| call_digest(function, &shared)).transpose()?.unwrap_or_default();
        let record = self.record_of(call, self.is_replayed(phase) && needs_record)?;
        let place = match (record.place, &plan.terms.privacy, self.tools.privacy.ledger.releases) {
            (None, Some(privacy), releases) => privacy.spent_after(releases + 1).map(|_| releases),
            (place, ..) => Ok::<_, PrivacyError>(place.unwrap_or(0)),
        }?;
        let roster = &plan.names[..record.roster.min(plan.names.len())];
        let mut shared =
            with_entry(shared, "clients", record::to_value(&plan.is_open.then_some(roster.len())));
        if is_at_sites {
            shared = with_entry(shared, "roster", record::to_value(&roster));
        }
        let (id, request, has_lots) =
            (record.id.clone(), record.request.clone(), plan.lot_rate().is_some());
        let (shared, roster) = (Arc::new(shared), roster.len());
        Ok((
            ProtectedCall {
                function,
                shared,
                model,
                limit,
                encoding,
                is_at_sites,
                id,
                request,
                roster,
                place,
                has_lots,
            },
            record,
        ))
    }

    /// The record of `call` from an earlier attempt at the round, if the call `is_replayed` and that
    /// record still holds. Otherwise a new record.
    fn record_of(&mut self, call: Digest, is_replayed: bool) -> Result<CallRecord> {
        let (plan, round, privacy) = (&self.start.plan, self.start.number, &mut self.tools.privacy);
        let opening = record::to_value(&plan.opening());
        let request_with = |len: usize| {
            let roster = &plan.names[..len.min(plan.names.len())];
            request_digest(&call, &plan.hooks.app.version, &opening, roster)
        };
        if is_replayed
            && (privacy.ledger.round != round
                || !privacy.ledger.calls.iter().any(CallRecord::is_fixed))
        {
            if privacy.ledger.round != round {
                privacy.drop_calls();
            }
            (privacy.ledger.round, privacy.ledger.config) = (round, self.first_config.clone());
        }
        let earlier = privacy.ledger.calls.iter().filter(|_| is_replayed);
        if let Some(found) = earlier.clone().find(|it| it.call == call) {
            let is_same = found.request == request_with(found.roster)?
                && (plan.is_open || found.roster == plan.names.len());
            if found.lists.is_some()
                || found.is_done
                || is_same && privacy.ledger.is_latest(&found.id)
            {
                return Ok(found.clone());
            }
        }
        if earlier.clone().any(|it| it.is_opening() && !it.is_done) {
            return Err(Error::Invalid(format!(
                "round {round} had begun to open a sum, and now makes another call: its model, its settings or its code have changed. Undo that, or give up the sum with --abandon-round (abandon_round=True)"
            )));
        }
        let (request, roster) = (request_with(plan.names.len())?, plan.names.len());
        Ok(CallRecord {
            call,
            request,
            id: privacy.next_id(round),
            roster,
            place: None,
            lists: None,
            is_done: false,
        })
    }

    /// Writes the ledger, with `record` if the call of `phase` is one that a replay finds there.
    pub(super) fn save_record(&mut self, record: &CallRecord, phase: Phase) -> Result<()> {
        let (is_replayed, plan) = (self.is_replayed(phase), &self.start.plan);
        let ledger = &mut self.tools.privacy.ledger;
        ledger.releases = ledger.releases.max(record.place.map_or(0, |place| place + 1));
        let lists = record
            .lists
            .iter()
            .filter(|_| plan.terms.privacy.is_none())
            .flat_map(|it| it.lists.lists());
        lists
            .flat_map(|list| &list.0)
            .for_each(|it| ledger.peers.replace(&it.claims.name, it.signer.clone()));
        if is_replayed {
            ledger.calls.retain(|it| it.call != record.call);
            ledger.calls.push(record.clone());
            ledger.roster = if plan.is_open { plan.names.to_vec() } else { Vec::new() };
        }
        self.tools.privacy.save()?;
        self.tools.privacy.tidy();
        Ok(())
    }
}

fn with_entry(mut shared: Value, name: &str, value: Value) -> Value {
    if let Value::Dict(entries) = &mut shared {
        entries.insert(name.into(), value);
    }
    shared
}
