//! Calls in this process, one with each poll.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use redpoll_worker::client::ClientService;
use redpoll_worker::stages::Stages;
use redpoll_worker::{Fault, Outcome, Request, Service, ServiceOptions};

use crate::{Call, Error, Job, Reply, Result, Session};

pub(super) struct Inline {
    service: ClientService,
    stages: Stages,
    queue: VecDeque<Call>,
    /// A call in this process can't be stopped, but fails if it took longer than this.
    deadline: Option<Duration>,
}

impl Inline {
    pub(super) fn start(job: Job, device: String, threads: usize) -> Result<Self> {
        let mut service = ClientService::new(job.hooks);
        let options =
            ServiceOptions { dir: job.dir, device, threads: Some(threads), ..<_>::default() };
        service.prepare(options, job.opening).map_err(Error::Start)?;
        Ok(Self {
            service,
            stages: Stages::default(),
            queue: VecDeque::new(),
            deadline: job.deadline,
        })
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
            let began = Instant::now();
            let result = self.service.call(request);
            let outcome = match self.deadline.filter(|deadline| began.elapsed() >= *deadline) {
                Some(deadline) => Outcome::Raised(Fault::missed(deadline)),
                None => self.stages.apply(shared, result.into()),
            };
            Reply { call, outcome, began: Some(began), at: Instant::now(), origin: <_>::default() }
        }))
    }

    fn cancel(&mut self, unwanted: &dyn Fn(&Call) -> bool) -> Result<()> {
        self.queue.retain(|call| !unwanted(call));
        Ok(())
    }
}
