//! Which request gets which worker, and for how long. It does no I/O, and is told the time.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

/// The most requests that may wait.
const MAX_WAITING: usize = 100_000;

/// The time since some fixed moment.
pub(super) type Time = Duration;
pub(super) type WorkerId = u64;
/// Ids rise, so a lower one is an older request. A lease keeps its request's id.
pub(super) type RequestId = u64;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum WorkerFilter {
    Any,
    /// A kind or a name.
    Key(String),
    Name(String),
}

#[derive(Clone, Debug)]
pub(super) struct LeaseTerms {
    pub(super) wanted: WorkerFilter,
    pub(super) priority: i32,
    pub(super) timeout: Option<Duration>,
    pub(super) lease_timeout: Option<Duration>,
}

/// What has become of a request. Every effect but `Granted` ends the request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Effect {
    Granted(WorkerId),
    QueueIsFull,
    WaitedTooLong(WaitReason),
    LeaseRanOut,
    WorkerLeft,
}

/// Why a request waits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct WaitReason {
    /// The workers that would do. All are leased.
    pub(super) workers: usize,
    /// The requests for the same worker or kind that are ahead of this one.
    pub(super) ahead: usize,
}

pub(super) struct QueuedRequest {
    pub(super) terms: LeaseTerms,
    pub(super) worker: Option<WorkerId>,
    /// When it began to wait, or got its worker.
    pub(super) since: Time,
    pub(super) end: Option<Time>,
}

struct QueuedWorker {
    /// The filters that this worker matches.
    meets: Vec<WorkerFilter>,
    state: WorkerUse,
}

#[derive(Clone, Copy)]
enum WorkerUse {
    /// Free since this turn. The worker that has been free the longest is leased first.
    Free(u64),
    Leased(RequestId),
}

/// The workers and requests of one filter. At least one of `free` and `waiting` is empty.
#[derive(Default)]
struct WaitList {
    workers: usize,
    free: BTreeSet<(u64, WorkerId)>,
    waiting: BTreeSet<(Reverse<i32>, RequestId)>,
}

#[derive(Default)]
pub(super) struct Queue {
    workers: HashMap<WorkerId, QueuedWorker>,
    requests: BTreeMap<RequestId, QueuedRequest>,
    wait_lists: HashMap<WorkerFilter, WaitList>,
    ends: BTreeSet<(Time, RequestId)>,
    waiting: usize,
    turns: u64,
    effects: Vec<(RequestId, Effect)>,
}

impl Queue {
    fn turn(&mut self) -> u64 {
        self.turns += 1;
        self.turns
    }

    /// What has happened since this was last asked, in order.
    pub(super) fn effects(&mut self) -> Vec<(RequestId, Effect)> {
        std::mem::take(&mut self.effects)
    }

    /// Adds a worker. One without a `kind` matches only requests for its name.
    pub(super) fn on_join(
        &mut self,
        name: Option<&str>,
        kind: Option<&str>,
        now: Time,
    ) -> WorkerId {
        let mut meets: Vec<_> = kind
            .into_iter()
            .flat_map(|kind| [WorkerFilter::Any, WorkerFilter::Key(kind.into())])
            .collect();
        meets.extend(name.map(|name| WorkerFilter::Name(name.into())));
        meets.extend(
            name.filter(|name| Some(*name) != kind).map(|name| WorkerFilter::Key(name.into())),
        );
        meets
            .iter()
            .for_each(|wanted| self.wait_lists.entry(wanted.clone()).or_default().workers += 1);
        let id = self.turn();
        self.workers.insert(id, QueuedWorker { meets, state: WorkerUse::Free(id) });
        self.offer(id, now);
        id
    }

    pub(super) fn on_leave(&mut self, id: WorkerId) {
        let Some(worker) = self.workers.remove(&id) else { return };
        for wanted in &worker.meets {
            self.change_list(wanted, |list| {
                list.workers -= 1;
                if let WorkerUse::Free(turn) = worker.state {
                    list.free.remove(&(turn, id));
                }
            });
        }
        if let WorkerUse::Leased(lease) = worker.state {
            self.remove(lease);
            self.effects.push((lease, Effect::WorkerLeft));
        }
    }

    pub(super) fn on_request(&mut self, terms: LeaseTerms, now: Time) -> RequestId {
        let id = self.turn();
        let free = self.wait_lists.get(&terms.wanted).and_then(|list| list.free.first().copied());
        if free.is_none() && self.waiting >= MAX_WAITING {
            self.effects.push((id, Effect::QueueIsFull));
            return id;
        }
        let list = self.wait_lists.entry(terms.wanted.clone()).or_default();
        list.waiting.insert((Reverse(terms.priority), id));
        self.waiting += 1;
        let end = terms.timeout.map(|timeout| now + timeout);
        self.ends.extend(end.map(|end| (end, id)));
        self.requests.insert(id, QueuedRequest { terms, worker: None, since: now, end });
        if let Some((_, worker)) = free {
            self.grant(id, worker, now);
        }
        id
    }

    /// The user no longer wants the request, or the lease.
    pub(super) fn on_release(&mut self, id: RequestId, now: Time) {
        if let Some(worker) = self.remove(id).and_then(|request| request.worker) {
            self.offer(worker, now);
        }
    }

    pub(super) fn on_tick(&mut self, now: Time) {
        while let Some(&(_, id)) = self.ends.first().filter(|(end, _)| *end <= now) {
            self.effects
                .push((id, self.why(id).map_or(Effect::LeaseRanOut, Effect::WaitedTooLong)));
            self.on_release(id, now);
        }
    }

    /// Gives a worker that has nothing to do to the first request that it meets, or lists it as free.
    fn offer(&mut self, id: WorkerId, now: Time) {
        let turn = self.turn();
        let Some(worker) = self.workers.get_mut(&id) else { return };
        worker.state = WorkerUse::Free(turn);
        let first =
            worker.meets.iter().filter_map(|wanted| self.wait_lists.get(wanted)?.waiting.first());
        if let Some(&(_, request)) = first.min() {
            return self.grant(request, id, now);
        }
        for wanted in &worker.meets {
            self.wait_lists.entry(wanted.clone()).or_default().free.insert((turn, id));
        }
    }

    fn grant(&mut self, id: RequestId, to: WorkerId, now: Time) {
        let Some(QueuedRequest { terms, .. }) = self.remove(id) else { return };
        let Some(worker) = self.workers.get_mut(&to) else { return };
        if let WorkerUse::Free(turn) = std::mem::replace(&mut worker.state, WorkerUse::Leased(id)) {
            for wanted in &worker.meets {
                self.wait_lists.get_mut(wanted).map(|list| list.free.remove(&(turn, to)));
            }
        }
        let end = terms.lease_timeout.map(|timeout| now + timeout);
        self.ends.extend(end.map(|end| (end, id)));
        self.requests.insert(id, QueuedRequest { terms, worker: Some(to), since: now, end });
        self.effects.push((id, Effect::Granted(to)));
    }

    fn remove(&mut self, id: RequestId) -> Option<QueuedRequest> {
        let request = self.requests.remove(&id)?;
        request.end.map(|end| self.ends.remove(&(end, id)));
        if request.worker.is_none() {
            self.waiting -= 1;
            let entry = (Reverse(request.terms.priority), id);
            self.change_list(&request.terms.wanted, |list| _ = list.waiting.remove(&entry));
        }
        Some(request)
    }

    /// A list that is left empty is forgotten.
    fn change_list(&mut self, wanted: &WorkerFilter, change: impl FnOnce(&mut WaitList)) {
        let Some(list) = self.wait_lists.get_mut(wanted) else { return };
        change(list);
        if list.workers == 0 && list.waiting.is_empty() {
            self.wait_lists.remove(wanted);
        }
    }

    /// Why the request waits, or `None` if it does not. At most a hundred requests ahead of it are counted.
    pub(super) fn why(&self, id: RequestId) -> Option<WaitReason> {
        let request = self.requests.get(&id).filter(|request| request.worker.is_none())?;
        let list = self.wait_lists.get(&request.terms.wanted)?;
        let ahead = list
            .waiting
            .range(..(Reverse(request.terms.priority), id))
            .take(WaitReason::MOST)
            .count();
        Some(WaitReason { workers: list.workers, ahead })
    }

    /// The requests and leases, the oldest first.
    pub(super) fn requests(&self) -> impl Iterator<Item = (RequestId, &QueuedRequest)> {
        self.requests.iter().map(|(id, request)| (*id, request))
    }

    pub(super) fn request(&self, id: RequestId) -> Option<&QueuedRequest> {
        self.requests.get(&id)
    }

    pub(super) fn is_leased(&self, id: WorkerId) -> bool {
        self.workers.get(&id).is_some_and(|worker| matches!(worker.state, WorkerUse::Leased(_)))
    }
}

impl WaitReason {
    pub(super) const MOST: usize = 100;
}
