//! Before any round: finds out whether each client is there, has the code, accepts the terms and sets up.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use redpoll_runner::{Call, Reply, Session};
use redpoll_sys::interrupt::{self, TICK};
use redpoll_sys::notice::{Notices, QUIET};
use redpoll_sys::text;
use redpoll_sys::wait::Wait;
use redpoll_tensor::{Dict, Model, Value};
use redpoll_worker::apps::Obstacle;
use redpoll_worker::client::details::ReplyLimit;
use redpoll_worker::client::messages::RoundInput;
use redpoll_worker::{CHECK, Fault, Outcome};

use crate::plan::Plan;
use crate::{Result, Roster};

/// How long workers get to appear, unless the run has a deadline.
const TO_APPEAR: Duration = Duration::from_secs(15);
/// How long a worker must stay unable to serve before the check reports that. In this time it may read its
/// app's file again, or approve the app by its signature.
const TO_SETTLE: Duration = Duration::from_secs(3);

/// What a check has found of one client. A step is `None` if the check did not get so far.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ClientCheck {
    /// The client's name. It is `None` for the entry that stands for the workers that have yet to join,
    /// if the run was given only their count.
    pub client: Option<String>,
    /// Whether its worker has joined.
    pub is_there: bool,
    /// Whether it has an app that fits the run, or has approved the shipped one.
    pub has_code: Option<bool>,
    /// Whether its policy and its privacy terms allow the run.
    pub accepts_terms: Option<bool>,
    /// Whether its app loads, and gets through `setup`.
    pub sets_up: Option<bool>,
    /// The digest of that app, on a real worker.
    pub digest: Option<String>,
    /// Why it is not ready; `None` if it is.
    pub problem: Option<String>,
}

impl ClientCheck {
    fn absent() -> Self {
        Self { problem: Some("its worker has not joined".into()), ..Self::default() }
    }

    /// A client that has passed the first `steps` of the three steps, and has this `problem` at the
    /// next.
    fn after(steps: usize, problem: Option<String>) -> Self {
        let [has_code, accepts_terms, sets_up] =
            [0, 1, 2].map(|step| (step <= steps).then_some(step < steps));
        Self { is_there: true, has_code, accepts_terms, sets_up, problem, ..Self::default() }
    }

    fn of_obstacle(obstacle: Obstacle) -> Self {
        Self::after(usize::from(matches!(obstacle, Obstacle::Terms(_))), Some(obstacle.to_string()))
    }

    fn of_reply(Reply { outcome, origin, .. }: Reply) -> Self {
        let found = match outcome {
            Outcome::Returned(_) => Self::after(3, None),
            Outcome::Raised(fault) if fault.kind == Fault::REFUSED => {
                Self::after(1, Some(fault.detail))
            }
            Outcome::Raised(Fault { detail: how, .. }) | Outcome::Crashed(how) => {
                Self::after(2, Some(how))
            }
        };
        Self { digest: origin.code.filter(|it| redpoll_sys::sha256::is_a_hash(it)), ..found }
    }
}

/// Checks the clients of `plan` against this `config`. `roster` has the workers that the run has had.
pub(crate) fn check_clients(
    plan: &Plan,
    session: &mut dyn Session,
    roster: &[String],
    config: Dict,
) -> Result<Vec<ClientCheck>> {
    let fixed = match plan.settings.clients {
        Roster::Count(count) if roster.len() == count && !plan.simulates => Some(roster),
        Roster::Count(_) | Roster::Online { .. } if !plan.simulates => None,
        _ => Some(&plan.names[..]),
    };
    session.expect(fixed);
    let names = wait_for_workers(plan, session, fixed)?;
    let mut found = ask(plan, session, &names, config)?;
    let rows = names.into_iter().map(|(name, is_ready)| {
        let obstacle =
            || session.obstacle(&name).filter(|_| !is_ready).map(ClientCheck::of_obstacle);
        let row = found.remove(&name).or_else(obstacle).unwrap_or_else(ClientCheck::absent);
        ClientCheck { client: Some(name), ..row }
    });
    let mut rows: Vec<_> = rows.collect();
    let is_short = rows.len() < plan.settings.clients.len();
    rows.extend(is_short.then(|| ClientCheck {
        problem: Some(format!(
            "{} of {} workers have joined",
            rows.len(),
            plan.settings.clients.len()
        )),
        ..ClientCheck::absent()
    }));
    Ok(rows)
}

/// The `fixed` names, or else those of the workers that come, each with whether it can be called.
fn wait_for_workers(
    plan: &Plan,
    session: &mut dyn Session,
    fixed: Option<&[String]>,
) -> Result<Vec<(String, bool)>> {
    let (wait, mut notices) = (Wait::start(), Notices::new(plan.notify.clone()));
    let (most, mut obstructed_since) =
        (plan.settings.deadline.unwrap_or(TO_APPEAR), HashMap::new());
    while let Some(mut presence) = session.presence()? {
        presence.names.sort_unstable();
        let is_ready = |name: &String| presence.names.binary_search(name).is_ok();
        let others = presence.obstacles.keys().filter(|name| !is_ready(name));
        let seen = || presence.names.iter().chain(others).cloned().collect();
        let names: Vec<String> = fixed.map_or_else(seen, Into::into);
        let is_settled = |name: &&String| {
            is_ready(name)
                || presence.obstacles.contains_key(*name)
                    && obstructed_since
                        .entry((*name).clone())
                        .or_insert_with(Instant::now)
                        .elapsed()
                        > TO_SETTLE
        };
        let settled = names.iter().filter(is_settled).count();
        if settled >= names.len().max(plan.settings.clients.len()) || wait.elapsed() > most {
            return Ok(names.into_iter().map(|name| (name.clone(), is_ready(&name))).collect());
        } else if wait.elapsed() > QUIET {
            notices.say(format!(
                "waiting up to {} s for workers at {}",
                most.as_secs_f64(),
                presence.address
            ));
        }
        wait.pause()?;
    }
    Ok(plan.names.iter().map(|name| (name.clone(), true)).collect())
}

/// Calls those of `names` that can be called, and waits for them up to the run's deadline.
fn ask(
    plan: &Plan,
    session: &mut dyn Session,
    names: &[(String, bool)],
    config: Dict,
) -> Result<HashMap<String, ClientCheck>> {
    let (model, extra, clients, call, limit) =
        (Model::default(), Value::None, None, <_>::default(), None);
    let shared = Arc::new(
        RoundInput { round: 0, model, extra, config, clients, call, limit, compress: None }
            .into_value(false),
    );
    let ready = names.iter().enumerate().filter(|(_, (_, is_ready))| *is_ready);
    let mut open: BTreeMap<_, _> = ready.map(|(id, (name, _))| (id, name.clone())).collect();
    let calls = open.iter().map(|(&id, name)| {
        let (target, shared, limit) =
            (name.clone(), shared.clone(), ReplyLimit { sent: 0, max_reply: 0 });
        Call { id, target, function: CHECK, argument: Value::None, shared, model: None, limit }
    });
    let calls: Vec<_> = calls.collect();
    while plan.simulates && !session.ready(&calls, TICK)? {
        interrupt::check()?;
    }
    calls.into_iter().try_for_each(|call| session.submit(call))?;
    let (start, mut found) = (Instant::now(), HashMap::new());
    let mut notices = Notices::new(plan.notify.clone());
    while !open.is_empty() {
        interrupt::check()?;
        if let Some(reply) = session.poll(TICK)? {
            found.extend(
                open.remove(&reply.call.id).map(|name| (name, ClientCheck::of_reply(reply))),
            );
            continue;
        }
        let deadline = plan.settings.deadline.filter(|it| start.elapsed() > *it && !plan.simulates);
        let are_gone = session.are_all_absent(&|_| true);
        open.retain(|_, name| {
            let late = || deadline.map(|it| ClientCheck::after(2, Some(Fault::missed(it).detail)));
            let row = session.obstacle(name).map(ClientCheck::of_obstacle);
            let row = row.or_else(|| are_gone.then(ClientCheck::absent)).or_else(late);
            row.map(|row| found.insert(name.clone(), row)).is_none()
        });
        if start.elapsed() > TO_SETTLE && !open.is_empty() {
            let names: Vec<_> = open.values().collect();
            notices.say(format!("waiting for {} to set up", text::some_of(&names)));
        }
    }
    session.cancel(&|_| true)?;
    Ok(found)
}
