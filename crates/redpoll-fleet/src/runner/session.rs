//! A run's calls, as its own thread sees them.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

use redpoll_runner::{Call, HeadStart, Job, Presence, Readiness, Reply, Result, Session};
use redpoll_sys::notice::{Notices, QUIET};
use redpoll_sys::process::lock;
use redpoll_sys::{random, text};
use redpoll_tensor::Value;
use redpoll_tensor::file_pool::FilePool;
use redpoll_worker::apps::Obstacle;
use redpoll_worker::sent_model::SentModel;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::manager_watch::ManagerWatch;
use super::pending_call::{CallHandle, PendingCall};
use super::raw_reply::RawReply;
use super::shared::{ExpectedWorkers, RunEvent, RunShared};
use super::shared_body::SharedBody;
use super::view::{FleetView, HEAD_START};
use crate::access::Route;
use crate::runtime::{OwnedTask, wait};
use crate::wire::Hook;
use crate::wire::hook::Step;

/// How long `look` waits for a new view from the manager.
const LOOKING: Duration = Duration::from_secs(1);

/// How long a worker that has just been in a call gets to come back, before it counts as absent.
const TO_RECONNECT: Duration = Duration::from_secs(3);

/// How long the end of a session waits for workers to be told that their calls are off.
const CALLING_OFF: Duration = Duration::from_millis(500);

pub(super) struct FleetSession {
    pub(super) run: Arc<RunShared>,
    pub(super) notices: Notices,
    /// The requests that have no answer yet, by their numbers.
    pub(super) open: HashMap<u64, (CallHandle, Option<Call>)>,
    pub(super) deadline: Option<Duration>,
    /// When a request was last sent or answered.
    pub(super) last_activity: Instant,
    pub(super) head_start: HeadStart,
    address: String,
    events: mpsc::Receiver<RunEvent>,
    numbers: std::ops::RangeFrom<u64>,
    /// The last shared value, and its encoding.
    shared: Option<(Weak<Value>, Arc<SharedBody>)>,
    /// The calls that have ended while `ready` was waiting for other answers.
    ended: VecDeque<EndedCall>,
    asked_to_prepare: HashSet<String>,
    /// What workers have last said against the run. They may have left since, or have come to fit.
    turned_away: HashMap<String, Obstacle>,
    watch: OwnedTask,
}

pub(super) struct EndedCall {
    pub(super) handle: CallHandle,
    pub(super) answer: RawReply,
    call: Option<Call>,
    at: Instant,
}

impl FleetSession {
    pub(super) fn start(
        job: Job,
        route: Route,
        runtime: Handle,
        address: String,
        began: Instant,
    ) -> crate::Result<Self> {
        // Each reply holds a file while it arrives.
        redpoll_sys::process::allow_all_open_files();
        let ((report, events), (seen, view)) =
            (mpsc::channel(), watch::channel(FleetView::of_nothing()));
        let hook = Hook {
            run: job.run,
            coordinator: hex::encode(random::bytes::<16>()?),
            version: job.header.app.version.clone(),
            alone: matches!(route, Route::Own(_)),
            ..Hook::default()
        };
        let run = Arc::new(RunShared {
            runtime,
            hook,
            header: job.header,
            offer: job
                .offer
                .map(|offer| SharedBody::new(&offer, None).map(|body| (offer, body)))
                .transpose()?,
            began,
            opening: job.opening,
            needs: job.needs,
            files: FilePool::new(&job.scratch),
            user: format!("a run of {}", crate::session::user()),
            roster: Mutex::new(ExpectedWorkers::Unknown),
            has_ended: false.into(),
            contacts: <_>::default(),
            lease_token: <_>::default(),
            view,
            look_now: <_>::default(),
            events: report,
        });
        let watch = ManagerWatch::new(run.clone(), seen).keep(route, job.is_resumed);
        Ok(Self {
            watch: OwnedTask::spawn(&run.runtime, watch),
            run,
            notices: Notices::new(job.notify),
            open: HashMap::new(),
            deadline: job.deadline,
            last_activity: Instant::now(),
            head_start: HeadStart::new(HEAD_START, job.deadline),
            address,
            events,
            numbers: 0..,
            shared: None,
            ended: VecDeque::new(),
            asked_to_prepare: HashSet::new(),
            turned_away: HashMap::new(),
        })
    }

    pub(super) fn send(&mut self, pending: PendingCall, call: Option<Call>) {
        let number = self.numbers.next().unwrap_or_default();
        self.open.insert(number, (pending.send(number), call));
        self.last_activity = Instant::now();
    }

    /// The next answer to an open request, if one comes within `wait`.
    pub(super) fn next_answer(&mut self, wait: Duration) -> Result<Option<EndedCall>> {
        let start = Instant::now();
        while let Ok(event) = self.events.recv_timeout(wait.saturating_sub(start.elapsed())) {
            match event {
                RunEvent::Answered(number, answer, at) => {
                    let Some((handle, call)) = self.open.remove(&number) else { continue };
                    self.last_activity = Instant::now();
                    self.turned_away.remove(&handle.target);
                    return Ok(Some(EndedCall { handle, call, answer, at }));
                }
                RunEvent::TurnedAway(name, why) => {
                    let notice = why.notice(&name);
                    if self.turned_away.insert(name, why.clone()) != Some(why) {
                        self.notices.say(notice);
                    }
                }
                RunEvent::Notice(notice) => self.notices.say(notice),
                RunEvent::Fatal(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    /// Deals with what comes within `wait`, and keeps a call's answer for `poll`. Gives whether anything was
    /// answered.
    fn set_answer_aside(&mut self, wait: Duration) -> Result<bool> {
        let ended = self.next_answer(wait)?;
        let has_ended = ended.is_some();
        self.ended.extend(ended.filter(|ended| ended.call.is_some()));
        Ok(has_ended)
    }

    /// The open requests to prepare.
    fn preparing(&self) -> impl Iterator<Item = &CallHandle> {
        self.open.values().filter(|(_, call)| call.is_none()).map(|(handle, _)| handle)
    }

    /// Whether this process started the session. A forked process leaves the workers to its parent.
    pub(super) fn is_own_process(&self) -> bool {
        self.watch.is_own()
    }

    /// Waits a moment for a view that is newer than this call.
    pub(super) fn look(&mut self) -> Result<()> {
        let (asked, mut view) = (Instant::now(), self.run.view.clone());
        self.run.look_now.notify_one();
        Ok(wait(&self.run.runtime, async {
            let _ = tokio::time::timeout(LOOKING, view.wait_for(|view| view.taken >= asked)).await;
            Ok(())
        })?)
    }

    /// Asks for a new view if the last is stale, and does not wait for it.
    pub(super) fn keep_looking(&self) {
        let taken = self.run.view.borrow().taken;
        if taken < self.last_activity || taken.elapsed() > QUIET {
            self.run.look_now.notify_one();
        }
    }

    /// The targets of the open calls that `counts` picks, or `None` if any of those calls has leased its
    /// worker.
    fn stuck(&self, counts: &dyn Fn(&Call) -> bool) -> Option<Vec<&str>> {
        let calls = self.open.values().filter(|(_, call)| call.as_ref().is_some_and(counts));
        let handle = calls.map(|(handle, _)| handle);
        handle.map(|handle| handle.leased_since().is_none().then_some(&*handle.target)).collect()
    }

    /// Why the worker called `name` does not serve the run: by its own word, or else by its profile.
    fn obstacle_in(&self, view: &FleetView, name: &str) -> Option<Obstacle> {
        let said = self.turned_away.get(name).filter(|it| !matches!(it, Obstacle::Unapproved(_)));
        match view.workers.get(name).map(|seen| &seen.obstacle) {
            // Only a worker that has been offered the app can approve it.
            Some(Some(Obstacle::Unapproved(_))) if !self.run.invites(name) => None,
            Some(Some(Obstacle::Unapproved(_))) if matches!(said, Some(Obstacle::Code(_))) => {
                said.cloned()
            }
            Some(Some(obstacle)) => Some(obstacle.clone()),
            Some(None) => said.filter(|it| matches!(it, Obstacle::Terms(_))).cloned(),
            None => said.cloned(),
        }
    }

    fn presence_in(&self, view: &FleetView) -> Presence {
        let names = view.workers.keys().chain(self.turned_away.keys());
        let obstacles =
            names.filter_map(|name| Some((name.clone(), self.obstacle_in(view, name)?)));
        Presence {
            names: view.names(),
            obstacles: obstacles.collect(),
            address: self.address.clone(),
        }
    }

    /// Why the open calls wait, if they all do, and have for a while.
    fn reason(&self) -> Option<String> {
        let stuck = self.stuck(&|_| true).filter(|targets| !targets.is_empty())?;
        self.keep_looking();
        let view = self.run.view.borrow();
        if view.access.is_none() || view.taken < self.last_activity + QUIET {
            return None;
        }
        let (mut busy, absent): (Vec<_>, Vec<_>) =
            stuck.into_iter().partition(|name| view.has(name));
        busy.sort_unstable();
        match absent.is_empty() {
            false => Some(self.presence_in(&view).waiting_for(absent)),
            true => (view.taken > self.last_activity + HEAD_START).then(|| {
                format!(
                    "waiting for {}, which others have leased or which has hung",
                    text::some_of(&busy)
                )
            }),
        }
    }
}

impl Session for FleetSession {
    fn presence(&mut self) -> Result<Option<Presence>> {
        self.look()?;
        self.set_answer_aside(Duration::ZERO)?;
        let view = self.run.view.borrow();
        let mut presence = self.presence_in(&view);
        // The address says how many workers have another app. At the run's own manager, each of them gets a
        // notice instead.
        let Hook { version, alone, .. } = &self.run.hook;
        let unfit =
            view.workers.values().filter(|seen| matches!(seen.obstacle, Some(Obstacle::Code(_))));
        if let unfit @ 1.. = unfit.count()
            && !alone
        {
            let has_more = self.run.header.same_code || self.run.header.app.name.is_some();
            let more = if has_more { ", or have another name or other code" } else { "" };
            presence.address +=
                &format!(" ({unfit} there lack version {version:?} of the app{more})");
        }
        Ok(Some(presence))
    }

    fn obstacle(&self, target: &str) -> Option<Obstacle> {
        self.obstacle_in(&self.run.view.borrow(), target)
    }

    fn has_capability(&self, target: &str, capability: &str) -> bool {
        let view = self.run.view.borrow();
        view.workers.get(target).is_some_and(|it| it.profile.has_capability(capability))
    }

    fn expect_newcomers(&mut self) {
        let mut roster = lock(&self.run.roster);
        if let ExpectedWorkers::Unknown = *roster {
            *roster = ExpectedWorkers::Newcomers;
        }
    }

    fn expect(&mut self, roster: Option<&[String]>) {
        let names = roster.map(|names| ExpectedWorkers::Of(names.iter().cloned().collect()));
        *lock(&self.run.roster) = names.unwrap_or(ExpectedWorkers::Open);
        self.run.look_now.notify_one();
    }

    fn ready(&mut self, calls: &[Call], wait: Duration) -> Result<bool> {
        let Some(targets) = self.head_start.targets(calls) else { return Ok(true) };
        for &target in &targets {
            if self.asked_to_prepare.insert(target.into()) {
                self.send(PendingCall::new(&self.run, target, Step::Prepare), None);
            }
        }
        // If `setup` fails, the call tries it again, and its reply gives the cause.
        let start = Instant::now();
        while self.preparing().next().is_some()
            && self.set_answer_aside(wait.saturating_sub(start.elapsed()))?
        {}
        self.keep_looking();
        let view = self.run.view.borrow();
        let stages = self.open.values().filter(|(_, call)| call.is_none()).map(|(handle, _)| {
            (&*handle.target, handle.leased_since().is_some() || view.has(&handle.target))
        });
        let stages: HashMap<_, _> = stages.collect();
        drop(view);
        let stage = |name: &str, _| match stages.get(name) {
            None => Readiness::Ready,
            Some(true) => Readiness::Preparing,
            Some(false) => Readiness::Absent,
        };
        let is_over = self.head_start.is_over(&targets, stage, &mut self.notices);
        if is_over {
            let targets: HashSet<_> = targets.into_iter().collect();
            self.asked_to_prepare.retain(|name| !targets.contains(&**name));
            self.open
                .retain(|_, (handle, call)| call.is_some() || !targets.contains(&*handle.target));
        }
        Ok(is_over)
    }

    fn submit(&mut self, call: Call) -> Result<()> {
        let known =
            self.shared.take().filter(|(value, _)| value.as_ptr() == Arc::as_ptr(&call.shared));
        let body = known.map_or_else(
            || SharedBody::new(&call.shared, call.model.clone()),
            |(_, body)| Ok(body),
        )?;
        self.shared = Some((Arc::downgrade(&call.shared), body.clone()));
        let mut pending = PendingCall::new(&self.run, &call.target, Step::Call);
        (pending.function, pending.argument) = (call.function, call.argument.clone());
        (pending.shared, pending.limit) = (Some(body), call.limit);
        self.send(pending, Some(call));
        Ok(())
    }

    fn poll(&mut self, wait: Duration) -> Result<Option<Reply>> {
        if self.ended.is_empty() {
            self.set_answer_aside(wait)?;
        }
        let Some(EndedCall { call: Some(call), answer, at, handle }) = self.ended.pop_front()
        else {
            self.reason().into_iter().for_each(|reason| self.notices.say(reason));
            return Ok(None);
        };
        self.notices.forget();
        if self.open.is_empty() {
            // The encoding would keep the old model in memory.
            self.shared = None;
        }
        let (origin, began) = (answer.origin(), handle.leased_since());
        Ok(Some(Reply {
            call,
            outcome: answer.into_outcome()?,
            began,
            at,
            origin,
            is_first: false,
        }))
    }

    fn held_up_until(&self, target: &str) -> Option<Instant> {
        let view = self.run.view.borrow();
        // A run that takes whoever is online does not wait for one that is in use.
        let leased = view.leased_until(target).filter(|_| !self.run.has_open_roster());
        view.outage_until().max(leased)
    }

    fn are_all_absent(&self, counts: &dyn Fn(&Call) -> bool) -> bool {
        let view = self.run.view.borrow();
        let may_reconnect = |name| {
            lock(&self.run.contacts).get(name).is_some_and(|it| view.taken < it.at + TO_RECONNECT)
        };
        view.is_settled()
            && view.taken > self.last_activity
            && self.stuck(counts).is_some_and(|stuck| {
                !stuck.into_iter().any(|name| view.has(name) || may_reconnect(name))
            })
    }

    fn cancel(&mut self, unwanted: &dyn Fn(&Call) -> bool) -> Result<()> {
        // Requests to prepare go too. `ready` makes them again for the calls that still wait.
        let cancelled = self.open.extract_if(|_, (_, call)| call.as_ref().is_none_or(unwanted));
        for (_, (handle, call)) in cancelled {
            if call.is_some() && handle.leased_since().is_some() {
                self.head_start.on_cut_off(handle.target);
            }
        }
        self.ended.retain(|ended| !ended.call.as_ref().is_some_and(unwanted));
        self.asked_to_prepare.clear();
        self.shared = None;
        Ok(())
    }

    fn finish(&mut self, result: &Value, model: Option<Arc<SentModel>>) {
        if let Err(error) = self.end(result, model)
            && redpoll_sys::interrupt::check().is_ok()
        {
            self.notices.say(format!("the workers can't hear that the run has ended: {error}"));
        }
    }
}

impl Drop for FleetSession {
    fn drop(&mut self) {
        // Waits for the calls to be cancelled. If the process ended first, its workers would assume a lost
        // connection, and go on training.
        self.open.clear();
        let start = Instant::now();
        while Arc::strong_count(&self.run.lease_token) > 1
            && self.is_own_process()
            && start.elapsed() < CALLING_OFF
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
