//! Calls in this process, one with each poll.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use redpoll_tensor::Value;

use crate::{Call, Error, Place, Reply, Request, Result, Service, Session};

pub(super) struct Inline {
    service: Box<dyn Service + Send>,
    queue: VecDeque<Call>,
}

impl Inline {
    pub(super) fn start(
        mut service: Box<dyn Service + Send>,
        place: Place,
        opening: Value,
    ) -> Result<Self> {
        service.prepare(place, opening).map_err(Error::Start)?;
        Ok(Self { service, queue: VecDeque::new() })
    }
}

impl Session for Inline {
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
            let began = Some(Instant::now());
            let outcome = self.service.call(request).into();
            Reply { call, outcome, began, at: Instant::now() }
        }))
    }

    fn cancel(&mut self) -> Result<()> {
        self.queue.clear();
        Ok(())
    }
}
