//! Calls in this process, one with each poll.

use std::collections::{HashSet, VecDeque};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use redpoll_worker::client::ClientService;
use redpoll_worker::stages::{HookCall, Stages};
use redpoll_worker::{Fault, Outcome, Request, Service, ServiceOptions};

use crate::{Call, Error, Job, Reply, Result, Session};

pub(super) struct Inline {
    service: ClientService,
    stages: Stages,
    state_dir: PathBuf,
    queue: VecDeque<Call>,
    /// The functions that have been called.
    called: HashSet<&'static str>,
    /// A call in this process can't be stopped, but fails if it took longer than this.
    deadline: Option<Duration>,
}

impl Inline {
    pub(super) fn start(job: Job, device: String, threads: usize) -> Result<Self> {
        let mut service = ClientService::new(job.hooks);
        let options = ServiceOptions {
            dir: job.dir.clone(),
            device,
            threads: Some(threads),
            ..<_>::default()
        };
        service.prepare(options, job.opening).map_err(Error::Start)?;
        Ok(Self {
            service,
            stages: Stages::default(),
            state_dir: job.dir,
            queue: VecDeque::new(),
            called: HashSet::new(),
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
            let Call { target, function, argument, shared, .. } = &call;
            let request = Request { target, function, argument: argument.clone(), shared };
            let hook_call =
                HookCall { client: target, argument, shared, state_dir: &self.state_dir };
            let began = Instant::now();
            let result = self.service.call(request);
            let outcome = match self.deadline.filter(|deadline| began.elapsed() >= *deadline) {
                Some(deadline) => Outcome::Raised(Fault::missed(deadline)),
                None => self.stages.apply(&hook_call, result.into()),
            };
            let (began, is_first) = (Some(began), self.called.insert(call.function));
            Reply { call, outcome, began, at: Instant::now(), origin: <_>::default(), is_first }
        }))
    }

    fn cancel(&mut self, unwanted: &dyn Fn(&Call) -> bool) -> Result<()> {
        self.queue.retain(|call| !unwanted(call));
        Ok(())
    }
}
