//! Keeps the way to a run's manager open, and sees who is there.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::errand::{Errand, Event, Office};
use crate::access::{Access, Connection};
use crate::runtime::{Backoff, Task};
use crate::wire::hook::Step;
use crate::{Endpoint, Error, Profile, Result, Summary, WorkerStatus};

/// How often it looks, unless it is asked to.
const ROUNDS: Duration = Duration::from_secs(2);
/// The time that workers get to find a manager that has come up: longer than their longest pause.
pub(super) const HEAD_START: Duration = Duration::from_secs(5);
/// How long a new run tries to reach a manager that it never has.
const FIRST_CONTACT: Duration = Duration::from_secs(10);

pub(super) enum Route {
    Dial(Endpoint),
    Own(Access),
}

/// What it last saw.
pub(super) struct View {
    /// The way to the manager and since when it has been open, if it is.
    pub(super) access: Option<(Access, Instant)>,
    /// When it began to look.
    pub(super) taken: Instant,
    pub(super) workers: HashMap<String, Seen>,
    /// When the manager was last reached again, after it had been lost or had stalled.
    reopened: Option<Instant>,
}

pub(super) struct Seen {
    pub(super) profile: Profile,
    /// Whether its app can serve the run.
    pub(super) fits: bool,
    /// When another user was last seen to have leased it.
    leased_by_another: Option<Instant>,
    seconds: f64,
    address: String,
}

impl View {
    pub(super) fn of_nothing() -> Self {
        Self { access: None, taken: Instant::now(), workers: HashMap::new(), reopened: None }
    }

    /// Until when the manager was out of reach, for the run or for workers on their way back to it.
    pub(super) fn outage_until(&self) -> Option<Instant> {
        let is_away = self.access.is_none() || self.taken.elapsed() > 2 * ROUNDS;
        let back = if is_away { Some(Instant::now()) } else { self.reopened };
        back.map(|at| at + HEAD_START)
    }

    /// Until when another user may have had the worker `name`.
    pub(super) fn leased_until(&self, name: &str) -> Option<Instant> {
        self.workers.get(name)?.leased_by_another.map(|seen| seen + ROUNDS)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.workers.get(name).is_some_and(|seen| seen.fits)
    }

    /// Whether those who are not in it are away, and not just on their way back to the manager.
    pub(super) fn is_settled(&self) -> bool {
        self.access.as_ref().is_some_and(|(_, since)| self.taken > *since + HEAD_START)
    }

    /// Of those that fit, the first to have joined first.
    pub(super) fn names(&self) -> Vec<String> {
        let mut workers: Vec<_> = self.workers.iter().filter(|(_, seen)| seen.fits).collect();
        workers.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
        workers.into_iter().map(|(name, _)| name.clone()).collect()
    }
}

pub(super) struct Lookout {
    office: Arc<Office>,
    view: watch::Sender<View>,
    /// Each worker's connection and fitness when it was greeted.
    greeted: HashMap<String, ((String, bool), Task)>,
}

impl Lookout {
    pub(super) fn new(office: Arc<Office>, view: watch::Sender<View>) -> Self {
        Self { office, view, greeted: HashMap::new() }
    }

    /// Ends only with an error that the run can't outlast. A run that `is_resumed` waits for its
    /// manager without end, since both may be coming back from one power cut.
    pub(super) async fn keep(mut self, route: Route, is_resumed: bool) {
        let (start, mut backoff, mut has_connected) = (Instant::now(), Backoff::default(), false);
        let mut has_failed = false;
        let error = loop {
            let access = match &route {
                Route::Dial(endpoint) => Connection::open(endpoint).await.map(Access::Remote),
                Route::Own(access) => Ok(access.clone()),
            };
            let error = match access {
                Ok(access) => {
                    (backoff, has_connected) = (Backoff::default(), true);
                    let Err(error) = self.look(access, has_failed).await;
                    error
                }
                Err(error) => error,
            };
            self.view.send_replace(View::of_nothing());
            has_failed = true;
            let waits = has_connected || is_resumed || start.elapsed() < FIRST_CONTACT;
            if !waits || !error.is_passing(has_connected) {
                break error;
            }
            self.office.report(Event::Notice(format!("{error}; trying again")));
            sleep(backoff.next()).await;
        };
        self.office.report(Event::Fatal(error));
    }

    async fn look(
        &mut self,
        access: Access,
        is_reopened: bool,
    ) -> Result<std::convert::Infallible, Error> {
        let since = Instant::now();
        let mut reopened = is_reopened.then_some(since);
        // The manager adds the name of the token, if there is one.
        let own = format!("{} (", self.office.user);
        loop {
            let taken = Instant::now();
            let Summary { workers, leases, .. } = access.summary().await?;
            if taken.elapsed() > ROUNDS {
                reopened = Some(Instant::now());
            }
            let is_own = |user: &String| *user == self.office.user || user.starts_with(&own);
            let others = leases.into_iter().filter(|lease| !is_own(&lease.user));
            let leased: HashSet<_> = others.map(|lease| lease.worker).collect();
            let workers = workers.into_iter().filter_map(
                |WorkerStatus { profile, seconds, address, .. }| {
                    let profile = profile?;
                    let fits = profile.trains && profile.version == self.office.hook.version;
                    let before =
                        || self.view.borrow().workers.get(&profile.name)?.leased_by_another;
                    let leased_by_another =
                        leased.contains(&profile.name).then_some(taken).or_else(before);
                    Some((
                        profile.name.clone(),
                        Seen { profile, fits, leased_by_another, seconds, address },
                    ))
                },
            );
            let view = View {
                access: Some((access.clone(), since)),
                taken,
                workers: workers.collect(),
                reopened,
            };
            self.greet(&view);
            self.view.send_replace(view);
            let _ = timeout(ROUNDS, self.office.look_now.notified()).await;
        }
    }

    /// Has each new client start its `setup` before it is picked. A worker of the run's own manager
    /// whose app does not fit is told so, and looks at the app's file again.
    fn greet(&mut self, view: &View) {
        self.greeted.retain(|name, (then, _)| {
            view.workers
                .get(name)
                .is_some_and(|seen| (&seen.address, seen.fits) == (&then.0, then.1))
        });
        for (name, seen) in &view.workers {
            let step = match seen.fits {
                _ if self.greeted.contains_key(name) => continue,
                true if self.office.expects(name) => Step::Begin,
                false if self.office.hook.alone && seen.profile.trains => Step::Check,
                _ => continue,
            };
            let task = Errand::once(&self.office, name, step);
            self.greeted.insert(name.clone(), ((seen.address.clone(), seen.fits), task));
        }
    }
}
