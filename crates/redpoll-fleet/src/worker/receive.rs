//! Receives a run's request, resumes one that was cut off, or repeats an answer that the worker has kept.

use redpoll_tensor::Value;
use redpoll_tensor::codec::decode;
use redpoll_worker::child::StagedValue;
use redpoll_worker::last_model::LastModel;
use serde_json::json;

use super::session::LeaseSession;
use crate::partial::PartialBody;
use crate::runtime::wait;
use crate::wire::{Frame, Hook, SharedPart};
use crate::{Error, Result};

/// The part of a request that is kept in memory: the run's config, and little else.
const MAX_PREAMBLE: u64 = 1 << 30;

/// What has come of a request's body.
pub(super) enum ReceivedBody {
    /// Its preamble, and any shared value.
    Whole(Value, Option<Box<StagedValue>>),
    /// Another request has cut it off.
    CutOff,
    /// The run must first hear what the worker holds.
    Unusable,
}

impl LeaseSession<'_, '_> {
    /// If the worker has kept the answer to `hook`, sends the part that the run lacks. Gives whether it had
    /// one.
    pub(super) fn answer_again(&mut self, hook: &Hook) -> Result<bool> {
        if hook.request.is_empty() {
            return Ok(false);
        }
        let kept = self.state.holdings.answer_for(hook);
        // What a revoked app has made does not leave.
        let is_allowed = |digests: &[String]| {
            digests.is_empty() || {
                let approved = self.state.executor.served().approved;
                digests.iter().all(|digest| approved.contains(digest))
            }
        };
        kept.take_if(|kept| kept.request != hook.request || !is_allowed(&kept.approved));
        let Some((head, body, offset)) =
            kept.as_ref().map(|it| it.rest_after(hook.received.as_ref()))
        else {
            return Ok(false);
        };
        let line =
            || json!({"message": "resume", "run": hook.run, "from": offset, "bytes": body.size()});
        self.state.audit.record(line)?;
        self.transmit(head, body).map(|()| true)
    }

    pub(super) fn receive(&mut self, hook: &Hook, first: &Frame) -> Result<ReceivedBody> {
        let SharedPart { start, model, base } = hook.shared.clone().unwrap_or_default();
        let start = start.unwrap_or_default();
        self.check_size("the model takes", first.size.saturating_add(start.offset))?;
        if hook.preamble > first.size.min(MAX_PREAMBLE) {
            return Err(Error::Invalid("a run's config takes at most 1 GiB".into()));
        }
        let (files, more) = (self.state.executor.files(), first.size - hook.preamble);
        // A request without an id leaves what the worker holds as it is.
        let mut none = Default::default();
        let held =
            if hook.request.is_empty() { &mut none } else { self.state.holdings.of(&hook.run) };
        let lacks_base = base.is_some() && base.as_ref() != held.model.as_ref().map(|it| &it.hash);
        if lacks_base || !hook.request.is_empty() && hook.shared.is_none() {
            return Ok(ReceivedBody::Unusable);
        }
        // A whole model takes the last one's place, and its file.
        held.model.take_if(|_| model.is_some() && base.is_none());
        let has_shared = more > 0 || start.offset > 0;
        let Some(mut download) = PartialBody::at(start, more, held.download.take(), files) else {
            return Ok(ReceivedBody::Unusable);
        };
        let preamble = self.link.inbox.split(first, hook.preamble as usize, &mut download);
        let preamble = match wait(&self.state.runtime, preamble) {
            Ok(Some(preamble)) => decode(&preamble.into())?,
            cut => {
                held.download = Some(download);
                return cut.map(|_| ReceivedBody::CutOff);
            }
        };
        if !has_shared {
            return Ok(ReceivedBody::Whole(preamble, None));
        }
        let data = download.into_data()?;
        let shared = match (held.model.take_if(|_| base.is_some()), &model) {
            (Some(base), Some(hash)) => base.complete(decode(&data)?, hash, files)?,
            _ => Some(StagedValue::of_parts(&[data], files)?),
        };
        let Some(shared) = shared else { return Ok(ReceivedBody::Unusable) };
        if let Some(hash) = model {
            held.model = Some(LastModel::new(hash, &shared)?);
        }
        Ok(ReceivedBody::Whole(preamble, Some(shared.into())))
    }
}
