//! Says why a request has no worker yet.

use redpoll_sys::text;

use super::queue::{Queue, QueuedRequest, RequestId, Time, WaitReason, WorkerFilter};
use crate::wire::RequestStatus;

pub(super) fn waiting(
    queue: &Queue,
    id: RequestId,
    request: &QueuedRequest,
    user: String,
    now: Time,
) -> RequestStatus {
    let wanted = &request.terms.wanted;
    RequestStatus {
        wanted: match wanted {
            WorkerFilter::Any => String::new(),
            WorkerFilter::Key(key) | WorkerFilter::Name(key) => key.clone(),
        },
        user,
        priority: request.terms.priority,
        seconds: now.saturating_sub(request.since).as_secs_f64(),
        reason: queue.why(id).map(|why| reason(wanted, why)).unwrap_or_default(),
    }
}

pub(super) fn reason(wanted: &WorkerFilter, why: WaitReason) -> String {
    let which = match wanted {
        WorkerFilter::Any => String::new(),
        WorkerFilter::Key(key) => format!(" with the kind or name {}", text::line(key)),
        WorkerFilter::Name(name) => format!(" with the name {}", text::line(name)),
    };
    let workers = match why.workers {
        0 => format!("no worker{which} is connected"),
        1 => format!("the one worker{which} is leased"),
        count => format!("all {count} workers{which} are leased"),
    };
    match why.ahead {
        0 => workers,
        1 => format!("{workers}, and 1 request is ahead"),
        WaitReason::MOST => {
            format!("{workers}, and {} or more requests are ahead", WaitReason::MOST)
        }
        count => format!("{workers}, and {count} requests are ahead"),
    }
}
