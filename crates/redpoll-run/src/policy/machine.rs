//! The state machine of one phase: `next_step` says what to do, and the `on_*` methods hear what came of it.

use std::time::{Duration, Instant};

use redpoll_tensor::Value;
use redpoll_worker::{Fault, Outcome};

use super::open_calls::OpenCalls;
use super::quorum::{Goal, Quorum, Success};
use super::selection::pick;
use crate::shares::share_of;

/// The cause for a call whose worker has left.
pub(crate) const ABSENT: &str = "its worker is not there";

/// The settings that apply to one phase.
#[derive(Clone)]
pub(crate) struct CallRules {
    pub(crate) goal: Goal,
    /// What the picks are drawn from: the run's seed, the round and the phase's name.
    pub(crate) seed: (u64, u64, &'static str),
    pub(crate) fraction: f64,
    pub(crate) quorum: f64,
    /// `None` in a simulation too, which times each call from its own start.
    pub(crate) deadline: Option<Duration>,
    pub(crate) retries: u64,
    /// Whether the roster is whoever is online, so that another try may take other clients.
    pub(crate) is_open: bool,
}

/// What the server is to do. Clients are given by their indices in the roster.
#[derive(Debug, PartialEq)]
pub(crate) enum NextStep {
    /// Find out who can be picked, and tell `on_available`.
    ListAvailable,
    /// Call these clients once their workers are ready, and tell `on_started`.
    Start(Vec<usize>),
    /// Poll for a reply for up to this long, and tell `on_reply` or `on_silence`.
    Wait(Duration),
    /// Cancel these clients' calls, and tell `on_result` that each has failed for this cause.
    CutOff(Vec<usize>, String),
    /// Say that the phase is tried again for this reason, and pause for so long.
    Retry(String, Duration),
    /// The goal is reached.
    Done,
    /// The goal can't be reached, for this reason.
    Fail(String),
}

enum PolicyState {
    Listing,
    /// Holds the clients that can be picked.
    Picking(Vec<usize>),
    Calling(OpenCalls),
    /// Holds the clients whose calls are given up, and the cause.
    GivingUp(Vec<usize>, String),
    /// No call is open. If a further try was granted but not needed, this holds the clients that it
    /// could call.
    Judging(Option<Vec<usize>>),
}

pub(crate) struct CallPolicy {
    rules: CallRules,
    state: PolicyState,
    quorum: Quorum,
    /// The clients that the first try picked.
    first: Vec<usize>,
    /// How many tries have failed.
    tries: u64,
}

impl CallPolicy {
    pub(crate) fn new(rules: CallRules) -> Self {
        let quorum = Quorum::new(rules.goal.clone(), rules.quorum);
        Self { rules, state: PolicyState::Listing, quorum, first: Vec::new(), tries: 0 }
    }

    /// The results so far.
    pub(crate) fn results(&self) -> &Quorum {
        &self.quorum
    }

    pub(crate) fn rules(&self) -> &CallRules {
        &self.rules
    }

    /// Makes the goal need at `least` so many replies, as a secure sum does.
    pub(crate) fn require(&mut self, least: usize) {
        self.quorum.least = least;
    }

    /// Takes over a phase that had `picked` so many before a crash. `on_result` hears the rest.
    pub(crate) fn restore(&mut self, picked: usize) {
        (self.quorum.picked, self.state) = (picked, PolicyState::Judging(None));
    }

    /// How many tries have failed.
    pub(crate) fn failed_tries(&self) -> u64 {
        self.tries
    }

    /// What to do next, for the roster `names`. After `Done` it can be asked again, in case `on_result`
    /// has since refused an update.
    pub(crate) fn next_step(&mut self, names: &[String], now: Instant) -> NextStep {
        if let PolicyState::Calling(calls) = &self.state
            && !calls.open.is_empty()
        {
            return NextStep::Wait(calls.time_left(now));
        }
        match std::mem::replace(&mut self.state, PolicyState::Judging(None)) {
            PolicyState::Listing => {
                self.state = PolicyState::Listing;
                NextStep::ListAvailable
            }
            PolicyState::Picking(available) if self.tries == 0 => {
                let count = share_of(self.rules.fraction, available.len());
                self.first = pick(self.rules.seed, names, available, count);
                self.quorum.picked = self.first.len();
                NextStep::Start(self.first.clone())
            }
            PolicyState::Picking(available) => {
                let candidates = if self.rules.is_open { available } else { self.first.clone() };
                self.quorum.shrink_to(&candidates);
                self.judge(names, Some(candidates))
            }
            PolicyState::GivingUp(clients, cause) => NextStep::CutOff(clients, cause),
            PolicyState::Calling(_) => self.judge(names, None),
            PolicyState::Judging(candidates) => self.judge(names, candidates),
        }
    }

    /// Decides whether the results are enough. `candidates` are there if a further try has been granted.
    fn judge(&mut self, names: &[String], candidates: Option<Vec<usize>>) -> NextStep {
        match (self.quorum.shortfall(), candidates) {
            (None, candidates) => {
                self.state = PolicyState::Judging(candidates);
                NextStep::Done
            }
            (Some(_), Some(candidates)) => NextStep::Start(self.pick_again(names, candidates)),
            (Some(reason), None) if self.tries >= self.rules.retries => NextStep::Fail(reason),
            (Some(reason), None) => {
                let pause = pause_after(self.tries);
                (self.tries, self.state) = (self.tries + 1, PolicyState::Listing);
                NextStep::Retry(reason, pause)
            }
        }
    }

    /// Picks as many clients as are missing, and prefers those that have not failed before.
    fn pick_again(&mut self, names: &[String], mut candidates: Vec<usize>) -> Vec<usize> {
        self.quorum.reopen();
        let Quorum { picked, succeeded, failures, .. } = &self.quorum;
        candidates.retain(|client| !succeeded.contains_key(client));
        let (failed, fresh) =
            candidates.into_iter().partition(|client| failures.contains_key(client));
        let count = picked.saturating_sub(succeeded.len());
        let mut clients = pick(self.rules.seed, names, fresh, count);
        clients.extend(pick(self.rules.seed, names, failed, count - clients.len()));
        clients
    }

    pub(crate) fn on_available(&mut self, available: Vec<usize>) {
        self.state = PolicyState::Picking(available);
    }

    /// The deadline runs from `now`.
    pub(crate) fn on_started(&mut self, clients: &[usize], now: Instant) {
        self.state = PolicyState::Calling(OpenCalls::new(clients, self.rules.deadline, now));
    }

    /// Takes the reply that is read at `now`, of a call that ended at the time `at`. Gives the result,
    /// which is to be checked and passed to `on_result`, or `None` if the call is to be made again.
    pub(crate) fn on_reply(
        &mut self,
        client: usize,
        outcome: Outcome,
        at: Instant,
        now: Instant,
        held_up_until: Option<Instant>,
    ) -> Option<Result<Value, Fault>> {
        let PolicyState::Calling(calls) = &mut self.state else { return None };
        calls.on_poll(now);
        calls.on_reply(client, outcome, at, held_up_until)
    }

    /// Hears that an answer is accepted, or why the client has failed.
    pub(crate) fn on_result(&mut self, client: usize, result: Result<Success, String>) {
        self.quorum.add(client, result);
    }

    /// Hears that a poll which began at `since` has brought nothing. `are_all_absent` says whether no
    /// open call has a worker.
    pub(crate) fn on_silence(
        &mut self,
        since: Instant,
        now: Instant,
        are_all_absent: impl Fn() -> bool,
        held_up_until: impl Fn(usize) -> Option<Instant>,
    ) {
        let PolicyState::Calling(calls) = &mut self.state else { return };
        // Only a poll that began after the deadline has seen every reply that came in time.
        let was_late = calls.time_left(since).is_zero();
        calls.on_poll(now);
        // A worker that has left is not waited for if a further try can take another.
        let can_replace = self.rules.is_open && self.tries < self.rules.retries;
        let are_needed = !can_replace && (1..=calls.open.len()).contains(&self.quorum.lacking());
        let cause = if !are_needed && are_all_absent() {
            ABSENT.to_owned()
        } else if was_late && calls.is_over(now, held_up_until) {
            let absent = if are_all_absent() { format!(": {ABSENT}") } else { String::new() };
            format!("{}{absent}", Fault::missed(calls.deadline))
        } else {
            return;
        };
        self.state = PolicyState::GivingUp(calls.open.keys().copied().collect(), cause);
    }
}

/// The pause before the next try. It grows, so that clients which keep failing at once don't make the
/// run spin.
pub(crate) fn pause_after(tries: u64) -> Duration {
    match tries {
        0..2 => Duration::ZERO,
        _ => Duration::from_millis(250 << (tries - 2).min(7)),
    }
}
