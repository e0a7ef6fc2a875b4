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

use super::{BATCH_BYTES, ClusterRunner, Delivery, Link, to_bytes};
use crate::child::{hash_seed, read_answer};
use crate::start_times::{StartTimes, overdue_notice};
use crate::{Call, Error, Fault, Files, Job, Outcome, Reply, Result, Session};

/// How often the cluster is asked who is there. Members whose message was lost rest till then.
const ROLL_CALL: Duration = Duration::from_millis(500);
/// If every member has lost this many messages in a row, or so many have left over one call with no
/// answer in between, it is not chance.
const MAX_LOSSES: u32 = 10;
const MAX_BATCH: usize = 1024;
/// A host cuts a call off at the deadline. One that has not answered this much later may be frozen.
const FIRST_GRACE: Duration = Duration::from_secs(3);

pub(super) struct Dispatcher {
    link: Box<dyn Link>,
    members: BTreeMap<String, Member>,
    queue: VecDeque<Call>,
    replies: VecDeque<Reply>,
    /// The value that the link shares.
    shared: Weak<Value>,
    last_roll_call: Option<Instant>,
    is_empty_handed: bool,
    /// Under a deadline, a call that hangs must not keep others' answers back.
    deadline: Option<Duration>,
    /// It doubles each time that it runs out, in case the model's way is slow and no member frozen.
    grace: Duration,
    start_times: StartTimes,
    /// Whether calls have been made.
    has_begun: bool,
    /// For each call, how many members have left over it since the last answer.
    departures: BTreeMap<usize, u32>,
    width: usize,
    threads: usize,
    devices: Vec<String>,
    opening: Value,
    dir: PathBuf,
    files: fn(&Call) -> Files,
    notify: Notify,
}

struct Member {
    state: State,
    device: String,
    /// How many calls its next batch may have.
    appetite: usize,
    losses: u32,
    /// The first call of a batch that it has not answered.
    owes: Option<usize>,
    /// The shared value that its host has been sent.
    shared: Weak<Value>,
}

enum State {
    Resting,
    Unprepared,
    Preparing { since: Instant, is_overdue: bool },
    Idle,
    Busy(Vec<Call>, Instant),
}

impl Dispatcher {
    pub(super) fn new(link: Box<dyn Link>, runner: &ClusterRunner, job: Job<'_>) -> Self {
        Self {
            link,
            members: BTreeMap::new(),
            queue: VecDeque::new(),
            replies: VecDeque::new(),
            shared: Weak::new(),
            last_roll_call: None,
            is_empty_handed: false,
            deadline: job.deadline,
            grace: FIRST_GRACE,
            start_times: StartTimes::default(),
            has_begun: false,
            departures: BTreeMap::new(),
            width: job.width.max(1),
            threads: runner.threads,
            devices: runner.devices.clone(),
            opening: job.opening,
            dir: job.dir,
            files: job.files,
            notify: job.notify,
        }
    }

    fn turn(&mut self, wait: Duration) -> Result<()> {
        if self.last_roll_call.is_none_or(|last| last.elapsed() >= ROLL_CALL) {
            self.call_the_roll()?;
            self.last_roll_call = Some(Instant::now());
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
        let works = |member: &Member| matches!(member.state, State::Idle | State::Busy(..));
        let others_work = self.members.values().any(works);
        let patience = self.deadline.map_or(Duration::MAX, |time| time.saturating_add(self.grace));
        let mut taken_back = Vec::new();
        for (name, member) in &mut self.members {
            let worker = || format!("the worker {}", text::line(name));
            match &mut member.state {
                State::Busy(calls, since) if since.elapsed() > patience => {
                    taken_back.append(calls);
                    (member.state, member.owes) = (State::Unprepared, None);
                    self.link.recall(name, false).map_err(Error::Cluster)?;
                    (self.notify)(&format!(
                        "{} does not answer; its client is called again",
                        worker()
                    ));
                }
                State::Preparing { since, is_overdue: is_overdue @ false }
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

    fn call_the_roll(&mut self) -> Result<()> {
        let present = self.link.members().map_err(Error::Cluster)?;
        let gone = self.members.keys().filter(|name| !present.contains(name));
        for name in gone.cloned().collect::<Vec<_>>() {
            self.on_departure(&name)?;
        }
        for member in self.members.values_mut().filter(|m| matches!(m.state, State::Resting)) {
            member.state = State::Unprepared;
        }
        for name in present {
            if self.members.len() < self.width && !self.members.contains_key(&name) {
                let users = |device| self.members.values().filter(|m| m.device == device).count();
                let device = self.devices.iter().map(String::as_str).min_by_key(|d| users(*d));
                let device = device.unwrap_or("cpu").to_owned();
                let (state, shared) = (State::Unprepared, Weak::new());
                self.members.insert(
                    name,
                    Member { state, device, appetite: 1, losses: 0, owes: None, shared },
                );
            }
        }
        if !std::mem::replace(&mut self.is_empty_handed, self.members.is_empty())
            && self.is_empty_handed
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
        if let State::Busy(calls, _) = member.state {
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
                State::Unprepared => {
                    let message = Value::dict([
                        ("threads", Value::Int(self.threads as i64)),
                        ("device", member.device.as_str().into()),
                        ("hash_seed", hash_seed().into()),
                        ("opening", self.opening.clone()),
                        ("deadline", self.deadline.map(|time| time.as_secs_f64()).into()),
                    ]);
                    self.link.prepare(name, &to_bytes(&message)?).map_err(Error::Cluster)?;
                    member.state = State::Preparing { since: Instant::now(), is_overdue: false };
                    member.shared = Weak::new();
                }
                State::Idle if !self.queue.is_empty() => {
                    member.owes = Some(self.queue[0].id);
                    let most = member.appetite.min(share(&self.queue, count));
                    let calls = self.send_batch(name, most, &mut member.shared)?;
                    member.state = State::Busy(calls, Instant::now());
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
            self.link.share(&to_bytes(&shared)?).map_err(Error::Cluster)?;
            self.shared = Arc::downgrade(&shared);
        }
        let (mut calls, mut packed, mut size) = (Vec::new(), Vec::new(), 0);
        let fits = |call: &Call| Arc::ptr_eq(&call.shared, &shared);
        while calls.len() < most && size <= BATCH_BYTES && self.queue.front().is_some_and(fits) {
            let Some(call) = self.queue.pop_front() else { break };
            let Files { reads, writes } = (self.files)(&call);
            let content = reads.as_ref().map(|name| self.read(name)).transpose()?.flatten();
            size += content.as_ref().map_or(0, Vec::len);
            packed.push(Value::dict([
                ("target", call.target.as_str().into()),
                ("function", call.function.into()),
                ("argument", call.argument.clone()),
                ("reads", reads.into()),
                ("content", content.map(|bytes| Value::Bytes(bytes.into())).into()),
                ("writes", writes.into()),
            ]));
            calls.push(call);
        }
        let message = to_bytes(&Value::dict([("calls", Value::List(packed))]))?;
        let needs_shared = !std::mem::replace(has, self.shared.clone()).ptr_eq(&self.shared);
        self.link.perform(member, &message, needs_shared).map_err(Error::Cluster)?;
        Ok(calls)
    }

    /// A file that is missing is for the service to complain of.
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let path = self.dir.join(name);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => Ok(Some(read.cannot("read", &path)?)),
        }
    }

    fn on_answer(&mut self, name: &str, answer: Delivery) -> Result<()> {
        let Some(mut member) = self.members.remove(name) else { return Ok(()) };
        let mut lost = None;
        member.state = match (member.state, answer) {
            (State::Busy(mut calls, _), Ok(answer)) => {
                let mut answer = decode(&answer)?;
                let answers = answer.take::<Vec<Value>>("answers")?;
                let rest = calls.split_off(answers.len().min(calls.len()));
                if calls.is_empty() {
                    lost = Some("its process ended before it took a call".to_owned());
                } else {
                    self.departures.clear();
                    (member.losses, member.owes) = (0, None);
                }
                if self.deadline.is_none() {
                    let more = (4 * calls.len()).clamp(member.appetite, MAX_BATCH);
                    member.appetite = if rest.is_empty() { more } else { calls.len().max(1) };
                }
                self.put_back(rest);
                calls
                    .into_iter()
                    .zip(answers)
                    .try_for_each(|(call, answer)| self.settle(call, answer))?;
                if answer.take("has_child")? { State::Idle } else { State::Unprepared }
            }
            (state, Ok(answer)) => {
                if let State::Preparing { since, .. } = state {
                    self.start_times.add(since);
                }
                read_answer(decode(&answer)?)?.map_err(Error::Start)?;
                State::Idle
            }
            (state, Err(cause)) => {
                if let State::Busy(calls, _) = state {
                    self.put_back(calls);
                }
                lost = Some(cause);
                State::Resting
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

    fn settle(&mut self, call: Call, mut timed: Value) -> Result<()> {
        let (at, mut answer) = (Instant::now(), timed.take::<Value>("reply")?);
        let began = at.checked_sub(Duration::from_micros(timed.take("micros")?));
        if let Some(content) = answer.take::<Option<Data>>("written")? {
            fs::create_dir_all(&self.dir).cannot("make", &self.dir)?;
            atomic::write(&self.dir.join((self.files)(&call).writes), |file| {
                content.write_to(file)
            })?;
        }

        let outcome = match answer.take("crash")? {
            Some(how) => Outcome::Crashed(how),
            None => read_answer(answer)?.map_or_else(Outcome::Raised, Outcome::Returned),
        };
        self.replies.push_back(Reply { call, outcome, began, at });
        Ok(())
    }

    /// The first calls wait for one member. Under a deadline they wait for all that are starting,
    /// which would slow them down.
    fn is_ready(&self) -> bool {
        let is_awaited = |state: &State| {
            matches!(state, State::Unprepared | State::Preparing { is_overdue: false, .. })
        };
        let states = || self.members.values().map(|member| &member.state);
        self.has_begun
            || states().any(|state| matches!(state, State::Idle))
                && !(self.deadline.is_some() && states().any(is_awaited))
    }
}

impl Session for Dispatcher {
    fn simulates(&self) -> bool {
        true
    }

    fn ready(&mut self, _: &[Call], wait: Duration) -> Result<bool> {
        self.turn(if self.is_ready() { Duration::ZERO } else { wait })?;
        self.has_begun = self.is_ready();
        Ok(self.has_begun)
    }

    fn submit(&mut self, call: Call) -> Result<()> {
        self.queue.push_back(call);
        Ok(())
    }

    fn poll(&mut self, wait: Duration) -> Result<Option<Reply>> {
        if self.replies.is_empty() {
            self.turn(wait)?;
        }
        Ok(self.replies.pop_front())
    }

    fn cancel(&mut self) -> Result<()> {
        self.queue.clear();
        self.replies.clear();
        for (name, member) in &mut self.members {
            if let State::Busy(..) = member.state {
                self.link.recall(name, false).map_err(Error::Cluster)?;
                (member.state, member.owes) = (State::Unprepared, None);
            }
        }
        Ok(())
    }
}
