//! Calls in this process, one with each poll.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use redpoll_tensor::Value;

use crate::{Call, Error, Fault, Outcome, Place, Reply, Request, Result, Service, Session};

pub(super) struct Inline {
    service: Box<dyn Service + Send>,
    queue: VecDeque<Call>,
    /// It can't stop a call here, but one that takes longer has missed it.
    deadline: Option<Duration>,
}

impl Inline {
    pub(super) fn start(
        mut service: Box<dyn Service + Send>,
        place: Place,
        opening: Value,
        deadline: Option<Duration>,
    ) -> Result<Self> {
        service.prepare(place, opening).map_err(Error::Start)?;
        Ok(Self { service, queue: VecDeque::new(), deadline })
    }
}

impl Session for Inline {
    fn simulates(&self) -> bool {
        true
    }

    fn ready(&mut self, _: &[Call], _: Duration) -> Result<bool> {
        Ok(true)
    }

    fn submit(&mut self, call: Call) -> Result<()> {
        self.queue.push_back(call);
        Ok(())
    }

    fn poll(&mut self, wait: Duration) -> Result<Option<Reply>> {
        if wait.is_zero() {
            return Ok(None);
        }
        Ok(self.queue.pop_front().map(|call| {
            let Call { target, function, shared, .. } = &call;
            let request = Request { target, function, argument: call.argument.clone(), shared };
            let began = Instant::now();
            let result = self.service.call(request);
            let outcome = match self.deadline.filter(|deadline| began.elapsed() >= *deadline) {
                Some(deadline) => Outcome::Raised(Fault::missed(deadline)),
                None => result.into(),
            };
            Reply { call, outcome, began: Some(began), at: Instant::now() }
        }))
    }

    fn cancel(&mut self) -> Result<()> {
        self.queue.clear();
        Ok(())
    }
}
