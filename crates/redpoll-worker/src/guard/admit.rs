//! Before a hook: checks its call against the site's policy, and answers a repeat from the journal.

use std::path::PathBuf;

use redpoll_privacy::masking::CallId;
use redpoll_privacy::terms::{CallKind, PrivacyTerms};
use redpoll_privacy::{Digest, FieldHasher};
use redpoll_tensor::{Dict, Value, record};

use super::journal::JournalEntry;
use super::site::{Guard, GuardError, client_spending, refuse};
use crate::client::answer::Answer;
use crate::client::details::{CallDetails, TRAIN, hook_of, is_protected};
use crate::client::messages::{ClientInput, RoundInput, entry};
use crate::client::protected::{
    EncodingSettings, ProtectedAnswer, call_digest, request_digest, terms_in,
};
use crate::client::save::Save;
use crate::client::state;
use crate::stages::CallEncoding;
use crate::{Outcome, RunInfo};

/// What is to be done about a call.
pub(crate) enum Admission<'a> {
    /// It is a repeat, and has this answer.
    Answered(Value),
    /// Its hook is to be called.
    Admitted(Box<GuardedCall<'a>>),
}

/// A call on its way to its hook.
pub(crate) struct GuardedCall<'a> {
    /// What the hook's process gets in place of the coordinator's argument.
    pub(crate) argument: Value,
    pub(super) run: &'a RunInfo,
    pub(super) function: &'a str,
    pub(super) shared: &'a Value,
    /// What this site alone is sent: its index, the save that it goes on from, its extra and any count of calls.
    own_input: Value,
    pub(super) terms: PrivacyTerms,
    pub(super) details: CallDetails,
    pub(super) id: CallId,
    /// Where the client's state is, and the save that it is to make.
    pub(super) state_dir: PathBuf,
    pub(super) next: Save,
    pub(super) protection: Option<CallProtection>,
}

/// What only a protected call has.
pub(super) struct CallProtection {
    pub(super) encoding: CallEncoding,
    pub(super) request: Digest,
    pub(super) clip: f64,
    /// The state that the call starts from, if each `train` must make a save. A missing save would otherwise
    /// reveal a failure, and the sites' states would not share one history.
    pub(super) state: Option<Dict>,
    /// Under `min=all`, that state's history.
    pub(super) history: Option<Digest>,
}

impl GuardedCall<'_> {
    pub(super) fn trains(&self) -> bool {
        hook_of(self.function) == TRAIN
    }

    /// Whether a failure becomes a zero update.
    pub(crate) fn hides_failures(&self) -> bool {
        self.protection.as_ref().is_some_and(|it| it.encoding.is_clipped())
    }

    /// Whether its metrics are added to those of other sites unseen, so that none can be left out.
    pub(crate) fn must_keep_layout(&self) -> bool {
        self.protection.is_some() && !self.hides_failures()
    }

    /// The hash of the request of a call that is not protected.
    pub(super) fn plain_request(&self) -> Result<Digest, GuardError> {
        let hasher = FieldHasher::new("plain request").bytes(self.request_with(&[])?);
        Ok(hasher.value(&self.own_input)?.digest())
    }

    fn request_with(&self, roster: &[String]) -> Result<Digest, GuardError> {
        let call = call_digest(self.function, self.shared)?;
        Ok(request_digest(&call, &self.run.header.app.version, &self.run.opening, roster)?)
    }
}

impl Guard {
    /// Decides about a call of `function`, by a `run` whose clients' state is in `state_dir`.
    pub(crate) fn admit<'a>(
        &mut self,
        (run, state_dir): (&'a RunInfo, PathBuf),
        function: &'a str,
        argument: &Value,
        shared: &'a Value,
    ) -> Result<Admission<'a>, GuardError> {
        self.journal.settle(self.file.ledger.spent.releases)?;
        let (terms, trains) = (terms_in(&run.opening)?, hook_of(function) == TRAIN);
        self.policy
            .admit_call(&terms, CallKind { trains, is_protected: is_protected(function) })?;
        let (mut input, details) =
            (ClientInput::from_value(argument.clone())?, RoundInput::details_in(shared));
        let round = record::from_value(entry(shared, "round").cloned().unwrap_or_default())?;
        let id = CallId { run: run.id.clone(), round, ..CallId::default() };
        let (argument, next, protection) = (Value::None, input.next.clone(), None);
        let always = [
            record::to_value(&(input.index, &input.accepted)),
            input.extra.clone().unwrap_or_default(),
        ];
        let count = input.count.as_ref().map(record::to_value);
        let own_input = Value::List(always.into_iter().chain(count).collect());
        let mut call = GuardedCall {
            own_input,
            argument,
            run,
            function,
            shared,
            terms,
            details,
            id,
            state_dir,
            next,
            protection,
        };

        let repeat = if is_protected(function) {
            self.protect(&mut call, &mut input)?
        } else if trains && self.journal.knows(&run.id) {
            self.journal.find(&call.id, &call.plain_request()?)?
        } else {
            None
        };
        if let Some(entry) = repeat {
            (self.log)("a repeated call is answered from the journal");
            return self.serve(entry, &call).map(Admission::Answered);
        }
        let (key, place) = (&self.file.key, self.file.ledger.spent.releases);
        input.steps_key =
            trains.then(|| key.for_steps(&self.name, place, (round, call.details.number)));
        input.is_guarded = true;
        call.argument = input.into_value();
        Ok(Admission::Admitted(call.into()))
    }

    /// Completes a protected `call`, or gives its entry if it is a repeat.
    fn protect(
        &self,
        call: &mut GuardedCall<'_>,
        input: &mut ClientInput,
    ) -> Result<Option<JournalEntry>, GuardError> {
        let field = |name| entry(call.shared, name).cloned().unwrap_or_default();
        let (roster, count): (Vec<String>, Option<usize>) =
            (record::from_value(field("roster"))?, record::from_value(field("clients"))?);
        // An input that differed from site to site could single one of them out.
        let (Some(index), Some(id), None) =
            (roster.iter().position(|name| *name == self.name), input.id.take(), &input.extra)
        else {
            return refuse(
                "a protected call needs an id and a roster with this site, and gives all sites the same",
            );
        };
        if id.run != call.run.id
            || id.number == 0
            || count.is_some_and(|count| count != roster.len())
        {
            return refuse("the call's id or its count of clients is not that of its run");
        }
        (input.index, call.id) = (index, id);
        let request = call.request_with(&roster)?;
        match self.journal.find(&call.id, &request)? {
            Some(entry) if entry.request == request => return Ok(Some(entry)),
            Some(_) => return refuse("it has answered another request under this call's number"),
            None => self.journal.openings(&call.id)?.check_new(&call.id)?,
        }
        let encoding = CallEncoding::new(&call.terms, call.function, call.shared)?;
        let EncodingSettings { clip, .. } = record::from_value(field("encoding"))?;
        self.file
            .ledger
            .spent
            .after(client_spending(&call.terms, clip).as_slice(), self.policy.budget.as_ref())?;

        let (mut state, mut history, needs_history) = (None, None, self.policy.floor().all);
        if encoding.is_clipped() || needs_history {
            let load = |save| state::load_with_history(&call.state_dir, &self.name, save, true);
            let loaded = input.accepted.as_ref().map(load).transpose();
            let (found, its_history) = loaded
                .map_err(|lost| GuardError::Failed(Outcome::Raised(lost)))?
                .unwrap_or_default();
            // A state from before `min=all` has no history, so all sites must have one or lack one.
            let is_old = input.accepted.is_some().then(|| FieldHasher::new("old state").digest());
            (state, history) =
                (Some(found), needs_history.then(|| its_history.or(is_old).unwrap_or_default()));
        }
        call.protection = Some(CallProtection { encoding, request, clip, state, history });
        Ok(None)
    }

    /// Makes the save that `call` asks for, and gives the answer that `entry` holds.
    pub(super) fn serve(
        &self,
        entry: JournalEntry,
        call: &GuardedCall<'_>,
    ) -> Result<Value, GuardError> {
        let saved = entry.state.is_some();
        if let Some(state) = entry.state {
            state::save(&call.state_dir, &self.name, &call.next, (state, entry.history))?;
        }
        if !is_protected(call.function) {
            let stamped = saved && call.next.stamp.is_some();
            return Ok(Answer { saved, stamped, ..Answer::from_value(entry.answer)? }.into_value());
        }
        // Words that are to be masked never leave without their masks.
        let words = entry.words.filter(|_| call.terms.secure.is_none());
        let ticket = entry.ticket.map(|held| held.ticket);
        Ok(record::to_value(&ProtectedAnswer { ticket, layout: entry.layout, words, saved }))
    }
}
