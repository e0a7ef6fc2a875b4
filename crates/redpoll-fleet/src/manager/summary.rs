//! What the manager is doing, for people to read.

use std::cmp::Reverse;
use std::collections::HashSet;

use redpoll_sys::process::lock;
use redpoll_sys::text;

use super::Hub;
use super::queue::{Queue, Request, RequestId, Time, Wanted, Why};
use crate::wire::{LeaseStatus, RequestStatus, Summary, WorkerStatus};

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

pub(super) fn waiting(
    queue: &Queue,
    id: RequestId,
    request: &Request,
    user: String,
    now: Time,
) -> RequestStatus {
    let wanted = &request.terms.wanted;
    RequestStatus {
        wanted: match wanted {
            Wanted::Any => String::new(),
            Wanted::Key(key) | Wanted::Name(key) => key.clone(),
        },
        user,
        priority: request.terms.priority,
        seconds: now.saturating_sub(request.since).as_secs_f64(),
        reason: queue.why(id).map(|why| reason(wanted, why)).unwrap_or_default(),
    }
}

pub(super) fn reason(wanted: &Wanted, why: Why) -> String {
    let which = match wanted {
        Wanted::Any => String::new(),
        Wanted::Key(key) => format!(" with the kind or name {}", text::line(key)),
        Wanted::Name(name) => format!(" with the name {}", text::line(name)),
    };
    let workers = match why.workers {
        0 => format!("no worker{which} is connected"),
        1 => format!("the one worker{which} is leased"),
        count => format!("all {count} workers{which} are leased"),
    };
    match why.ahead {
        0 => workers,
        1 => format!("{workers}, and 1 request is ahead"),
        Why::MOST => format!("{workers}, and {} or more requests are ahead", Why::MOST),
        count => format!("{workers}, and {count} requests are ahead"),
    }
}
