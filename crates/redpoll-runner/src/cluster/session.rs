//! The coordinator's side: it gives each member one batch of calls at a time, and fetches one answer
//! at a time, so that updates wait on the members and not here.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use redpoll_sys::notice::Notify;
use redpoll_sys::{IoContext, atomic, text};
use redpoll_tensor::codec::decode;
use redpoll_tensor::{Data, Value};
use redpoll_worker::child::hash_seed;
use redpoll_worker::client::messages::ClientInput;
use redpoll_worker::client::state;
use redpoll_worker::{Fault, Outcome};

use super::link::{ClusterLink, Delivery};
use super::messages::{
    BATCH_BYTES, BatchAnswer, BatchAnswers, BatchCall, HostSetup, from_bytes, to_bytes,
    value_to_bytes,
};
use crate::simulation::{StartTimes, overdue_notice};
use crate::{Call, Error, Job, Reply, Result, Session};

/// How often the cluster is asked who is there. A member whose message was lost gets none till then.
const MEMBER_CHECK: Duration = Duration::from_millis(500);
/// The run fails once every member has lost this many messages in a row, or this many members have left during
/// one call with no answer in between.
const MAX_LOSSES: u32 = 10;
const MAX_BATCH: usize = 1024;
/// A host cuts a call off at the deadline. One that has not answered this much later may be frozen.
const FIRST_GRACE: Duration = Duration::from_secs(3);

pub(super) struct ClusterSession {
    link: Box<dyn ClusterLink>,
    members: BTreeMap<String, ClusterMember>,
    queue: VecDeque<Call>,
    replies: VecDeque<Reply>,
    /// The value that the link shares.
    shared: Weak<Value>,
    last_member_check: Option<Instant>,
    /// Whether the cluster had no member when it was last asked.
    has_no_members: bool,
    /// With a deadline there are no batches, so that a call that hangs keeps no other's answer back.
    deadline: Option<Duration>,
    /// How long past the deadline a member may stay silent. It doubles each time that it runs out, in case the
    /// model travels slowly and no member is frozen.
    grace: Duration,
    start_times: StartTimes,
    /// Whether calls have been made.
    has_begun: bool,
    /// For each call, how many members have left while they had it, since the last answer.
    departures: BTreeMap<usize, u32>,
    width: usize,
    threads: usize,
    devices: Vec<String>,
    opening: Value,
    dir: PathBuf,
    notify: Notify,
}

struct ClusterMember {
    state: MemberState,
    device: String,
    /// How many calls its next batch may have.
    batch_limit: usize,
    losses: u32,
    /// The first call of a batch that it has not answered.
    owes: Option<usize>,
    /// The shared value that its host has been sent.
    shared: Weak<Value>,
}

enum MemberState {
    /// The member's last message was lost.
    BackingOff,
    Unprepared,
    Preparing {
        since: Instant,
        is_overdue: bool,
    },
    Idle,
    Busy(Vec<Call>, Instant),
}

impl ClusterSession {
    pub(super) fn new(
        link: Box<dyn ClusterLink>,
        threads: usize,
        devices: Vec<String>,
        job: Job,
    ) -> Self {
        Self {
            link,
            members: BTreeMap::new(),
            queue: VecDeque::new(),
            replies: VecDeque::new(),
            shared: Weak::new(),
            last_member_check: None,
            has_no_members: false,
            deadline: job.deadline,
            grace: FIRST_GRACE,
            start_times: StartTimes::default(),
            has_begun: false,
            departures: BTreeMap::new(),
            width: job.width.max(1),
            threads,
            devices,
            opening: job.opening,
            dir: job.dir,
            notify: job.notify,
        }
    }

    fn step(&mut self, wait: Duration) -> Result<()> {
        if self.last_member_check.is_none_or(|last| last.elapsed() >= MEMBER_CHECK) {
            self.check_members()?;
            self.last_member_check = Some(Instant::now());
        }
        self.dispatch()?;
        match self.link.receive(wait).map_err(Error::Cluster)? {
            Some((name, answer)) => self.on_answer(&name, answer)?,
            None => self.on_silence()?,
        }
        // The member goes on while the caller deals with its replies.
        self.dispatch()
    }

    /// Takes calls back from members that seem frozen, and reports starts that take too long.
    fn on_silence(&mut self) -> Result<()> {
        let works = |member: &ClusterMember| {
            matches!(member.state, MemberState::Idle | MemberState::Busy(..))
        };
        let others_work = self.members.values().any(works);
        let patience = self.deadline.map_or(Duration::MAX, |time| time.saturating_add(self.grace));
        let mut taken_back = Vec::new();
        for (name, member) in &mut self.members {
            let worker = || format!("the worker {}", text::line(name));
            match &mut member.state {
                MemberState::Busy(calls, since) if since.elapsed() > patience => {
                    taken_back.append(calls);
                    (member.state, member.owes) = (MemberState::Unprepared, None);
                    self.link.recall(name, false).map_err(Error::Cluster)?;
                    (self.notify)(&format!(
                        "{} does not answer; its client is called again",
                        worker()
                    ));
                }
                MemberState::Preparing { since, is_overdue: is_overdue @ false }
                    if self.start_times.is_overdue(*since) =>
                {
                    *is_overdue = true;
                    (self.notify)(&overdue_notice(&worker(), *since, others_work));
                }
                _ => {}
            }
        }
        if !taken_back.is_empty() {
            self.grace = self.grace.saturating_mul(2);
            self.put_back(taken_back);
        }
        Ok(())
    }

    fn check_members(&mut self) -> Result<()> {
        let present = self.link.members().map_err(Error::Cluster)?;
        let gone = self.members.keys().filter(|name| !present.contains(name));
        for name in gone.cloned().collect::<Vec<_>>() {
            self.on_departure(&name)?;
        }
        for member in
            self.members.values_mut().filter(|m| matches!(m.state, MemberState::BackingOff))
        {
            member.state = MemberState::Unprepared;
        }
        for name in present {
            if self.members.len() < self.width && !self.members.contains_key(&name) {
                let users = |device| self.members.values().filter(|m| m.device == device).count();
                let device = self.devices.iter().map(String::as_str).min_by_key(|d| users(*d));
                let device = device.unwrap_or("cpu").to_owned();
                let (state, shared) = (MemberState::Unprepared, Weak::new());
                self.members.insert(
                    name,
                    ClusterMember { state, device, batch_limit: 1, losses: 0, owes: None, shared },
                );
            }
        }
        if !std::mem::replace(&mut self.has_no_members, self.members.is_empty())
            && self.has_no_members
        {
            (self.notify)("waiting for the cluster to have a worker");
        }
        Ok(())
    }

    fn on_departure(&mut self, name: &str) -> Result<()> {
        self.link.recall(name, true).map_err(Error::Cluster)?;
        (self.notify)(&format!(
            "the worker {} has left the cluster, or is paused",
            text::line(name)
        ));
        let Some(member) = self.members.remove(name) else { return Ok(()) };
        if let MemberState::Busy(calls, _) = member.state {
            self.put_back(calls);
        }
        let Some(count) = member.owes.map(|call| self.departures.entry(call).or_default()) else {
            return Ok(());
        };
        *count += 1;
        if *count < MAX_LOSSES {
            return Ok(());
        }
        let cause = format!(
            "{count} workers in a row were lost over one call\n  Each needs a memory limit of more than four times the model's size."
        );
        Err(Error::Cluster(Fault::new("Lost", &cause)))
    }

    fn put_back(&mut self, calls: Vec<Call>) {
        calls.into_iter().rev().for_each(|call| self.queue.push_front(call));
    }

    fn dispatch(&mut self) -> Result<()> {
        let mut members = std::mem::take(&mut self.members);
        // Batches shrink towards a round's end, so that the members finish together.
        let share = |queue: &VecDeque<Call>, members: usize| queue.len().div_ceil(2 * members);
        let count = members.len();
        let sent = members.iter_mut().try_for_each(|(name, member)| {
            match member.state {
                MemberState::Unprepared => {
                    let message = HostSetup {
                        threads: self.threads,
                        device: member.device.clone(),
                        hash_seed: hash_seed(),
                        opening: self.opening.clone(),
                        deadline: self.deadline,
                    };
                    self.link.prepare(name, &to_bytes(&message)?).map_err(Error::Cluster)?;
                    member.state =
                        MemberState::Preparing { since: Instant::now(), is_overdue: false };
                    member.shared = Weak::new();
                }
                MemberState::Idle if !self.queue.is_empty() => {
                    member.owes = Some(self.queue[0].id);
                    let most = member.batch_limit.min(share(&self.queue, count));
                    let calls = self.send_batch(name, most, &mut member.shared)?;
                    member.state = MemberState::Busy(calls, Instant::now());
                }
                _ => {}
            }
            Ok(())
        });
        self.members = members;
        sent
    }

    fn send_batch(
        &mut self,
        member: &str,
        most: usize,
        has: &mut Weak<Value>,
    ) -> Result<Vec<Call>> {
        let shared = self.queue[0].shared.clone();
        if self.shared.as_ptr() != Arc::as_ptr(&shared) {
            self.link.share(&value_to_bytes(&shared)?).map_err(Error::Cluster)?;
            self.shared = Arc::downgrade(&shared);
        }
        let (mut calls, mut packed, mut size) = (Vec::new(), Vec::new(), 0);
        let fits = |call: &Call| Arc::ptr_eq(&call.shared, &shared);
        while calls.len() < most && size <= BATCH_BYTES && self.queue.front().is_some_and(fits) {
            let Some(call) = self.queue.pop_front() else { break };
            let (reads, writes) = state_files(&call)?;
            let state = reads.as_ref().map(|name| self.read(name)).transpose()?.flatten();
            size += state.as_ref().map_or(0, Data::len);
            let (target, function) = (call.target.clone(), call.function.into());
            let argument = call.argument.clone();
            packed.push(BatchCall { target, function, argument, reads, state, writes });
            calls.push(call);
        }
        let message = to_bytes(&packed)?;
        let needs_shared = !std::mem::replace(has, self.shared.clone()).ptr_eq(&self.shared);
        self.link.perform(member, &message, needs_shared).map_err(Error::Cluster)?;
        Ok(calls)
    }

    /// `None` for a file that is missing: the client then reports that its state is lost.
    fn read(&self, name: &str) -> Result<Option<Data>> {
        let path = self.dir.join(name);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => Ok(Some(read.cannot("read", &path)?.into())),
        }
    }

    fn on_answer(&mut self, name: &str, answer: Delivery) -> Result<()> {
        let Some(mut member) = self.members.remove(name) else { return Ok(()) };
        let mut lost = None;
        member.state = match (member.state, answer) {
            (MemberState::Busy(mut calls, _), Ok(answer)) => {
                let BatchAnswers { answers, is_ready } = from_bytes(&answer)?;
                let rest = calls.split_off(answers.len().min(calls.len()));
                if calls.is_empty() {
                    lost = Some("its process ended before it took a call".to_owned());
                } else {
                    self.departures.clear();
                    (member.losses, member.owes) = (0, None);
                }
                if self.deadline.is_none() {
                    let more = (4 * calls.len()).clamp(member.batch_limit, MAX_BATCH);
                    member.batch_limit = if rest.is_empty() { more } else { calls.len().max(1) };
                }
                self.put_back(rest);
                calls
                    .into_iter()
                    .zip(answers)
                    .try_for_each(|(call, answer)| self.settle(call, answer))?;
                if is_ready { MemberState::Idle } else { MemberState::Unprepared }
            }
            (state, Ok(answer)) => {
                if let MemberState::Preparing { since, .. } = state {
                    self.start_times.add(since);
                }
                Outcome::from_value(decode(&answer)?).into_started()?;
                MemberState::Idle
            }
            (state, Err(cause)) => {
                if let MemberState::Busy(calls, _) = state {
                    self.put_back(calls);
                }
                lost = Some(cause);
                MemberState::BackingOff
            }
        };
        member.losses += u32::from(lost.is_some());
        self.members.insert(name.to_owned(), member);
        match lost {
            Some(cause) if self.members.values().all(|member| member.losses >= MAX_LOSSES) => Err(
                Error::Cluster(Fault::new("Lost", &format!("no worker gives answers: {cause}"))),
            ),
            _ => Ok(()),
        }
    }

    /// Keeps the state that `call` has saved, and queues its reply.
    fn settle(&mut self, call: Call, answer: BatchAnswer) -> Result<()> {
        let at = Instant::now();
        if let Some(content) = answer.state {
            fs::create_dir_all(&self.dir).cannot("make", &self.dir)?;
            atomic::write(&self.dir.join(state_files(&call)?.1), |file| content.write_to(file))?;
        }
        let (outcome, began) = (Outcome::from_value(answer.outcome), at.checked_sub(answer.took));
        let (origin, is_first) = (<_>::default(), answer.is_first);
        self.replies.push_back(Reply { call, outcome, began, at, origin, is_first });
        Ok(())
    }

    /// Whether calls can be made. The first calls wait for one member. Under a deadline they wait for all
    /// members that are starting, since those starts would slow the calls down.
    fn is_ready(&self) -> bool {
        let is_awaited = |state: &MemberState| {
            matches!(
                state,
                MemberState::Unprepared | MemberState::Preparing { is_overdue: false, .. }
            )
        };
        let states = || self.members.values().map(|member| &member.state);
        self.has_begun
            || states().any(|state| matches!(state, MemberState::Idle))
                && !(self.deadline.is_some() && states().any(is_awaited))
    }
}

/// The names of the files in which `call` finds its client's state, and may leave the next.
fn state_files(call: &Call) -> Result<(Option<String>, String)> {
    let ClientInput { accepted, next, .. } = ClientInput::from_value(call.argument.clone())?;
    let name = |save| state::file_name(&call.target, &save);
    Ok((accepted.map(name), name(next)))
}

impl Session for ClusterSession {
    fn ready(&mut self, _: &[Call], wait: Duration) -> Result<bool> {
        self.step(if self.is_ready() { Duration::ZERO } else { wait })?;
        self.has_begun = self.is_ready();
        Ok(self.has_begun)
    }

    fn submit(&mut self, call: Call) -> Result<()> {
        self.queue.push_back(call);
        Ok(())
    }

    fn poll(&mut self, wait: Duration) -> Result<Option<Reply>> {
        if self.replies.is_empty() {
            self.step(wait)?;
        }
        Ok(self.replies.pop_front())
    }

    fn cancel(&mut self, unwanted: &dyn Fn(&Call) -> bool) -> Result<()> {
        // A batch is taken back whole, and its other calls are made again.
        let mut taken_back = Vec::new();
        for (name, member) in &mut self.members {
            if let MemberState::Busy(calls, _) = &mut member.state
                && calls.iter().any(unwanted)
            {
                taken_back.append(calls);
                self.link.recall(name, false).map_err(Error::Cluster)?;
                (member.state, member.owes) = (MemberState::Unprepared, None);
            }
        }
        self.put_back(taken_back);
        self.queue.retain(|call| !unwanted(call));
        self.replies.retain(|reply| !unwanted(&reply.call));
        Ok(())
    }
}
