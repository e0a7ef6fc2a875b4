//! What a worker keeps for each run, so that nothing travels twice: the last model, and interrupted transfers.

use redpoll_worker::last_model::LastModel;

use crate::body::Body;
use crate::partial::PartialBody;
use crate::wire::frame::Head;
use crate::wire::hook::Step;
use crate::wire::{BodyPosition, Holdings, Hook};

/// The most runs for which a worker keeps holdings at once.
const MOST_RUNS: usize = 4;

#[derive(Default)]
pub(super) struct RunHoldings {
    /// By the runs' ids, the latest last.
    runs: Vec<(String, HeldForRun)>,
    /// The answer to the latest end of a run. If that is lost, the final model need not travel again.
    end: Option<KeptAnswer>,
}

#[derive(Default)]
pub(super) struct HeldForRun {
    pub(super) model: Option<LastModel>,
    /// A shared value that has not come whole.
    pub(super) download: Option<PartialBody>,
    /// The answer to the last call. Only the next call shows that it has arrived.
    pub(super) answer: Option<KeptAnswer>,
}

pub(super) struct KeptAnswer {
    pub(super) request: String,
    /// A `done` whose `start` is that of the whole body, or a `failure`.
    pub(super) head: Head,
    pub(super) body: Body,
    /// The shipped apps that were approved when it was made.
    pub(super) approved: Vec<String>,
}

impl RunHoldings {
    pub(super) fn of(&mut self, run: &str) -> &mut HeldForRun {
        let own = self.runs.extract_if(.., |(id, _)| id == run).next();
        self.runs.drain(..self.runs.len().saturating_sub(MOST_RUNS - 1));
        self.runs.push(own.unwrap_or_else(|| (run.into(), HeldForRun::default())));
        let last = self.runs.len() - 1;
        &mut self.runs[last].1
    }

    /// Where the answer to `hook` is kept.
    pub(super) fn answer_for(&mut self, hook: &Hook) -> &mut Option<KeptAnswer> {
        match hook.step() {
            Step::End => &mut self.end,
            _ => &mut self.of(&hook.run).answer,
        }
    }

    pub(super) fn forget(&mut self, run: &str) {
        self.runs.retain(|(id, _)| id != run);
    }
}

impl HeldForRun {
    /// The holdings as they are reported to the run.
    pub(super) fn describe(&self) -> Holdings {
        let model = self.model.as_ref().map(|model| model.hash.clone());
        Holdings { model, shared: self.download.as_ref().map(PartialBody::position) }
    }
}

impl KeptAnswer {
    /// What is still to be sent to a run that has `received` so much, and from which byte.
    pub(super) fn rest_after(&self, received: Option<&BodyPosition>) -> (Head, Body, u64) {
        let (mut head, mut offset) = (self.head.clone(), 0);
        if let Head::Done(done) = &mut head
            && let Some((start, received)) = done.start.as_mut().zip(received)
            && start.id == received.id
        {
            offset = received.offset.min(self.body.size() as u64);
            start.offset = offset;
        }
        (head, self.body.after(offset), offset)
    }
}
