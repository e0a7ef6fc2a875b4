//! What a worker keeps for each run, so that nothing travels twice: its model, and what a cut has left open.

use redpoll_worker::last_model::LastModel;

use crate::body::Body;
use crate::partial::PartialBody;
use crate::wire::frame::Head;
use crate::wire::{BodyPosition, Holdings};

/// So many runs can take turns at a worker, and each still finds what it has left there.
const MOST_RUNS: usize = 4;

/// By the runs' ids, the latest last.
#[derive(Default)]
pub(super) struct RunHoldings(Vec<(String, HeldForRun)>);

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
        let own = self.0.extract_if(.., |(id, _)| id == run).next();
        self.0.drain(..self.0.len().saturating_sub(MOST_RUNS - 1));
        self.0.push(own.unwrap_or_else(|| (run.into(), HeldForRun::default())));
        let last = self.0.len() - 1;
        &mut self.0[last].1
    }

    pub(super) fn forget(&mut self, run: &str) {
        self.0.retain(|(id, _)| id != run);
    }
}

impl HeldForRun {
    /// What its run is told.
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
