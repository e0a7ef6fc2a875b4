//! A run's calls, as its own thread sees them.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};

use redpoll_runner::roll::{HeadStart, Roll, Stage};
use redpoll_runner::{Call, Job, Reply, Result, Session};
use redpoll_sys::notice::{Notices, QUIET};
use redpoll_sys::process::lock;
use redpoll_sys::text;
use redpoll_tensor::Value;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::errand::{Answer, Errand, Event, Office, Roster, Sent};
use super::lookout::{HEAD_START, Lookout, Route, View};
use crate::link::Body;
use crate::runtime::{Task, random, wait};
use crate::wire::Hook;
use crate::wire::hook::Step;

/// How long a question for who is there waits for the manager.
const LOOKING: Duration = Duration::from_secs(1);

pub(super) struct Coordinator {
    pub(super) office: Arc<Office>,
    pub(super) notices: Notices,
    /// The errands that have no answer yet, by their numbers.
    pub(super) open: HashMap<u64, (Sent, Option<Call>)>,
    pub(super) patience: Option<Duration>,
    /// When an errand was last sent or answered.
    pub(super) stirred: Instant,
    pub(super) head_start: HeadStart,
    place: String,
    events: mpsc::Receiver<Event>,
    numbers: std::ops::RangeFrom<u64>,
    /// The last shared value, and its encoding.
    shared: (Weak<Value>, Body),
    asked_to_prepare: HashSet<String>,
    /// With the last reason for each.
    turned_away: HashMap<String, String>,
    lookout: Task,
}

pub(super) struct Answered {
    pub(super) sent: Sent,
    pub(super) answer: Answer,
    call: Option<Call>,
    at: Instant,
}

impl Coordinator {
    pub(super) fn start(
        job: Job<'_>,
        route: Route,
        runtime: Handle,
        place: String,
        began: Instant,
    ) -> crate::Result<Self> {
        let ((report, events), (seen, view)) =
            (mpsc::channel(), watch::channel(View::of_nothing()));
        let hook = Hook {
            run: job.run,
            coordinator: hex::encode(random::<16>()?),
            version: job.service.version(),
            alone: matches!(route, Route::Own(_)),
            ..Hook::default()
        };
        let office = Arc::new(Office {
            runtime,
            hook,
            began,
            opening: job.opening,
            scratch: job.scratch,
            user: format!("a run of {}", crate::session::user()),
            roster: Mutex::new(Roster::Unknown),
            view,
            look_now: <_>::default(),
            events: report,
        });
        let lookout = Lookout::new(office.clone(), seen).keep(route, job.is_resumed);
        Ok(Self {
            lookout: Task::spawn(&office.runtime, lookout),
            office,
            notices: Notices::new(job.notify),
            open: HashMap::new(),
            patience: job.deadline,
            stirred: Instant::now(),
            head_start: HeadStart::new(HEAD_START, job.deadline),
            place,
            events,
            numbers: 0..,
            shared: <_>::default(),
            asked_to_prepare: HashSet::new(),
            turned_away: HashMap::new(),
        })
    }

    pub(super) fn send(&mut self, errand: Errand, call: Option<Call>) {
        let number = self.numbers.next().unwrap_or_default();
        self.open.insert(number, (errand.send(number), call));
        self.stirred = Instant::now();
    }

    /// The next answer to an open errand, if one comes within `wait`.
    pub(super) fn next_answer(&mut self, wait: Duration) -> Result<Option<Answered>> {
        let start = Instant::now();
        while let Ok(event) = self.events.recv_timeout(wait.saturating_sub(start.elapsed())) {
            match event {
                Event::Answered(number, answer, at) => {
                    let Some((sent, call)) = self.open.remove(&number) else { continue };
                    self.stirred = Instant::now();
                    return Ok(Some(Answered { sent, call, answer, at }));
                }
                Event::TurnedAway(name, why) => {
                    let notice = format!("worker {} is turned away: {why}", text::line(&name));
                    if self.turned_away.insert(name, why.clone()) != Some(why) {
                        self.notices.say(notice);
                    }
                }
                Event::Notice(notice) => self.notices.say(notice),
                Event::Fatal(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    /// A fork leaves the workers to its parent.
    pub(super) fn is_own_process(&self) -> bool {
        self.lookout.is_own()
    }

    /// Waits a moment for a view that is newer than this call.
    pub(super) fn look(&mut self) -> Result<()> {
        let (asked, mut view) = (Instant::now(), self.office.view.clone());
        self.office.look_now.notify_one();
        Ok(wait(&self.office.runtime, async {
            let _ = tokio::time::timeout(LOOKING, view.wait_for(|view| view.taken >= asked)).await;
            Ok(())
        })?)
    }

    /// Asks for a new view if the last is stale, and does not wait for it.
    pub(super) fn keep_looking(&self) {
        let taken = self.office.view.borrow().taken;
        if taken < self.stirred || taken.elapsed() > QUIET {
            self.office.look_now.notify_one();
        }
    }

    /// The targets of the open errands, if none of those has its worker.
    fn stuck(&self) -> Option<Vec<&str>> {
        let sent = self.open.values().map(|(sent, _)| sent);
        sent.map(|sent| sent.engaged().is_none().then_some(&*sent.target)).collect()
    }

    /// Why the open errands wait, if they all do, and have for a while.
    fn reason(&self) -> Option<String> {
        let stuck = self.stuck()?;
        self.keep_looking();
        let view = self.office.view.borrow();
        if view.access.is_none() || view.taken < self.stirred + QUIET {
            return None;
        }
        let (mut busy, absent): (Vec<_>, Vec<_>) =
            stuck.into_iter().partition(|name| view.has(name));
        busy.sort_unstable();
        match absent.is_empty() {
            false => {
                Some(Roll { names: view.names(), place: self.place.clone() }.waiting_for(absent))
            }
            true => (view.taken > self.stirred + HEAD_START).then(|| {
                format!(
                    "waiting for {}, which others have leased or which has hung",
                    text::some_of(&busy)
                )
            }),
        }
    }
}

impl Session for Coordinator {
    fn roll(&mut self) -> Result<Option<Roll>> {
        self.look()?;
        self.next_answer(Duration::ZERO)?;
        let view = self.office.view.borrow();
        let mut place = self.place.clone();
        // Those of the run's own manager are turned away one by one.
        match view.workers.values().filter(|seen| !seen.fits && !self.office.hook.alone).count() {
            0 => {}
            unfit => {
                place += &format!(
                    " ({unfit} there lack version {:?} of the app)",
                    self.office.hook.version
                )
            }
        }
        Ok(Some(Roll { names: view.names(), place }))
    }

    fn expect(&mut self, roster: Option<&[String]>) {
        let names = roster.map(|names| Roster::Of(names.iter().cloned().collect()));
        *lock(&self.office.roster) = names.unwrap_or(Roster::Open);
        self.office.look_now.notify_one();
    }

    fn ready(&mut self, calls: &[Call], wait: Duration) -> Result<bool> {
        let Some(targets) = self.head_start.targets(calls) else { return Ok(true) };
        for &target in &targets {
            if self.asked_to_prepare.insert(target.into()) {
                self.send(Errand::new(&self.office, target, Step::Prepare), None);
            }
        }
        // If `setup` fails, the call tries it again, and its reply gives the cause.
        let start = Instant::now();
        while !self.open.is_empty()
            && self.next_answer(wait.saturating_sub(start.elapsed()))?.is_some()
        {}
        self.keep_looking();
        let view = self.office.view.borrow();
        let stages = self
            .open
            .values()
            .map(|(sent, _)| (&*sent.target, sent.engaged().is_some() || view.has(&sent.target)));
        let stages: HashMap<_, _> = stages.collect();
        drop(view);
        let stage = |name: &str, _| match stages.get(name) {
            None => Stage::Ready,
            Some(true) => Stage::Preparing,
            Some(false) => Stage::Absent,
        };
        let is_over = self.head_start.is_over(&targets, stage, &mut self.notices);
        if is_over {
            self.asked_to_prepare.clear();
            self.open.clear();
        }
        Ok(is_over)
    }

    fn submit(&mut self, call: Call) -> Result<()> {
        if self.shared.0.as_ptr() != Arc::as_ptr(&call.shared) {
            self.shared = (Arc::downgrade(&call.shared), Body::of(&call.shared)?);
        }
        let mut errand = Errand::new(&self.office, &call.target, Step::Call);
        (errand.function, errand.argument) = (call.function, call.argument.clone());
        errand.shared = self.shared.1.clone();
        self.send(errand, Some(call));
        Ok(())
    }

    fn poll(&mut self, wait: Duration) -> Result<Option<Reply>> {
        let Some(Answered { call: Some(call), answer, at, sent }) = self.next_answer(wait)? else {
            self.reason().into_iter().for_each(|reason| self.notices.say(reason));
            return Ok(None);
        };
        self.notices.forget();
        if self.open.is_empty() {
            // It would keep the old model in memory.
            self.shared = <_>::default();
        }
        Ok(Some(Reply { call, outcome: answer.into_outcome()?, began: sent.engaged(), at }))
    }

    fn held_up_until(&self, target: &str) -> Option<Instant> {
        let view = self.office.view.borrow();
        // A run that takes whoever is online does not wait for one that is in use.
        let leased = view.leased_until(target).filter(|_| !self.office.has_open_roster());
        view.outage_until().max(leased)
    }

    fn is_deserted(&self) -> bool {
        let view = self.office.view.borrow();
        view.is_settled()
            && view.taken > self.stirred
            && self.stuck().is_some_and(|stuck| !stuck.into_iter().any(|name| view.has(name)))
    }

    fn cancel(&mut self) -> Result<()> {
        for (_, (sent, call)) in self.open.drain() {
            if call.is_some() && sent.engaged().is_some() {
                self.head_start.on_cut_off(sent.target);
            }
        }
        self.asked_to_prepare.clear();
        self.shared = <_>::default();
        Ok(())
    }

    fn finish(&mut self, result: &Value) {
        if let Err(error) = self.end(result)
            && redpoll_sys::interrupt::check().is_ok()
        {
            self.notices.say(format!("the workers can't hear that the run has ended: {error}"));
        }
    }
}
