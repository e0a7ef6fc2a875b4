//! What the manager is doing, for people to read.

use std::cmp::Reverse;
use std::collections::HashSet;

use redpoll_sys::process::lock;
use redpoll_sys::text;

use super::Hub;
use super::wait_reasons::waiting;
use crate::wire::{LeaseStatus, Summary, WorkerStatus};

impl Hub {
    pub(crate) fn summary(&self) -> Summary {
        let mut summary = Summary::default();
        self.change(|state, now| {
            summary.workers.extend(state.members.iter().map(|(id, member)| WorkerStatus {
                profile: Some(member.profile.clone()),
                address: member.address.clone(),
                seconds: (now - member.since).as_secs_f64(),
                leased: state.queue.is_leased(*id),
            }));
            for (id, request) in state.queue.requests() {
                let user = state.users.get(&id).map(|user| user.name.clone()).unwrap_or_default();
                match request.worker.and_then(|worker| state.members.get(&worker)) {
                    Some(member) => summary.leases.push(LeaseStatus {
                        worker: member.profile.name.clone(),
                        user,
                        seconds: (now - request.since).as_secs_f64(),
                        seconds_left: request.end.map(|end| end.saturating_sub(now).as_secs_f64()),
                    }),
                    None => summary.waiting.push(waiting(&state.queue, id, request, user, now)),
                }
            }
        });
        let here: HashSet<_> = summary.workers.iter().map(WorkerStatus::name).collect();
        summary.offline =
            lock(&self.names).all().filter(|name| !here.contains(name.as_str())).cloned().collect();
        lock(&self.tracker).describe(&mut summary);
        summary.workers.sort_by(|a, b| text::name_order(a.name()).cmp(&text::name_order(b.name())));
        summary.waiting.sort_by_key(|request| Reverse(request.priority));
        summary
    }
}

impl WorkerStatus {
    /// The name in its profile.
    pub fn name(&self) -> &str {
        self.profile.as_ref().map_or("", |profile| &profile.name)
    }
}
