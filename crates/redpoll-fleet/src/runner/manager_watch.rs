//! Keeps a run connected to its manager, and polls which workers are there.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use redpoll_worker::apps::Obstacle;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::pending_call::PendingCall;
use super::shared::{RunEvent, RunShared};
use super::view::{FleetView, SeenWorker, VIEW_INTERVAL};
use crate::access::{Access, Route};
use crate::runtime::{Backoff, OwnedTask};
use crate::wire::hook::Step;
use crate::{Error, Result, Summary, WorkerStatus};

/// How long a new run tries to reach a manager that it never has.
const FIRST_CONTACT: Duration = Duration::from_secs(10);

pub(super) struct ManagerWatch {
    run: Arc<RunShared>,
    view: watch::Sender<FleetView>,
    /// The workers that have been told of the run.
    announced: HashMap<String, Announcement>,
}

/// How things stood at a worker when it was told of the run.
struct Announcement {
    address: String,
    obstacle: Option<Obstacle>,
    /// The count at the latest look, and not at the time of telling. When it falls, the app is offered again.
    waiting_offers: u32,
    _task: OwnedTask,
}

impl Announcement {
    fn still_holds(&mut self, seen: &SeenWorker) -> bool {
        let before = std::mem::replace(&mut self.waiting_offers, seen.profile.waiting_offers);
        let may_lack_the_offer = seen.is_unapproved() && self.waiting_offers < before;
        self.address == seen.address && self.obstacle == seen.obstacle && !may_lack_the_offer
    }
}

impl ManagerWatch {
    pub(super) fn new(run: Arc<RunShared>, view: watch::Sender<FleetView>) -> Self {
        Self { run, view, announced: HashMap::new() }
    }

    /// Watches the manager, and ends only with an error that is fatal to the run. A run that `is_resumed` waits
    /// for its manager without a limit, since both may be coming back from the same power cut.
    pub(super) async fn keep(mut self, route: Route, is_resumed: bool) {
        let (start, mut backoff, mut has_connected) = (Instant::now(), Backoff::default(), false);
        let mut has_failed = false;
        let error = loop {
            let error = match route.open().await {
                Ok(access) => {
                    (backoff, has_connected) = (Backoff::default(), true);
                    let Err(error) = self.look(access, has_failed).await;
                    error
                }
                Err(error) => error,
            };
            self.view.send_replace(FleetView::of_nothing());
            has_failed = true;
            let waits = has_connected || is_resumed || start.elapsed() < FIRST_CONTACT;
            if !waits || !error.is_transient(has_connected) {
                break error;
            }
            self.run.report(RunEvent::Notice(format!("{error}; trying again")));
            sleep(backoff.next()).await;
        };
        self.run.report(RunEvent::Fatal(error));
    }

    async fn look(
        &mut self,
        access: Access,
        is_reopened: bool,
    ) -> Result<std::convert::Infallible, Error> {
        let since = Instant::now();
        let mut reopened = is_reopened.then_some(since);
        // The manager adds the name of the token, if there is one.
        let own = format!("{} (", self.run.user);
        loop {
            let taken = Instant::now();
            let Summary { workers, leases, .. } = access.summary().await?;
            if taken.elapsed() > VIEW_INTERVAL {
                reopened = Some(Instant::now());
            }
            let is_own = |user: &String| *user == self.run.user || user.starts_with(&own);
            let others = leases.into_iter().filter(|lease| !is_own(&lease.user));
            let leased: HashSet<_> = others.map(|lease| lease.worker).collect();
            let workers = workers.into_iter().filter_map(
                |WorkerStatus { profile, seconds, address, .. }| {
                    let profile = profile?;
                    let obstacle = profile.obstacle_to(&self.run.header, &self.run.needs);
                    let before =
                        || self.view.borrow().workers.get(&profile.name)?.leased_by_another;
                    let leased_by_another =
                        leased.contains(&profile.name).then_some(taken).or_else(before);
                    Some((
                        profile.name.clone(),
                        SeenWorker { profile, obstacle, leased_by_another, seconds, address },
                    ))
                },
            );
            let view = FleetView {
                access: Some((access.clone(), since)),
                taken,
                workers: workers.collect(),
                reopened,
            };
            self.announce_run(&view);
            self.view.send_replace(view);
            let _ = timeout(VIEW_INTERVAL, self.run.look_now.notified()).await;
        }
    }

    /// Has each new client start its `setup` before it is picked, and offers the app to those that lack it.
    /// A worker whose app does not fit is told so, and looks at the app's file again.
    fn announce_run(&mut self, view: &FleetView) {
        self.announced
            .retain(|name, told| view.workers.get(name).is_some_and(|seen| told.still_holds(seen)));
        let run = &self.run;
        for (name, seen) in &view.workers {
            // Most of a standing manager's workers may be there for other runs.
            let is_meant = || run.hook.alone || run.names(name);
            let step = match &seen.obstacle {
                _ if self.announced.contains_key(name) => continue,
                // A worker that connects again after the end must not run `setup` for it.
                None if run.has_ended.load(Ordering::Relaxed) => continue,
                None if run.expects(name) => Step::Begin,
                Some(Obstacle::Unapproved(_)) if run.invites(name) => Step::Offer,
                Some(Obstacle::Code(_)) if is_meant() && seen.profile.trains => Step::Check,
                Some(Obstacle::Code(_)) if !is_meant() => continue,
                Some(obstacle @ (Obstacle::Code(_) | Obstacle::Terms(_))) => {
                    run.report(RunEvent::TurnedAway(name.clone(), obstacle.clone()));
                    continue;
                }
                _ => continue,
            };
            let task = match step {
                Step::Offer => PendingCall::offer(run, name),
                _ => PendingCall::once(run, name, step),
            };
            let announcement = Announcement {
                address: seen.address.clone(),
                obstacle: seen.obstacle.clone(),
                waiting_offers: seen.profile.waiting_offers,
                _task: task,
            };
            self.announced.insert(name.clone(), announcement);
        }
    }
}
