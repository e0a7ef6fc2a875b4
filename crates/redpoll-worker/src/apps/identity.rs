//! What a run and a worker say of their apps, and the rule that picks the one which is to serve.
//!
//! Both sides apply the rule: the worker to enforce it, and the run to know whom it is waiting for.

use std::fmt;

use redpoll_sys::text;
use serde::{Deserialize, Serialize};

/// What tells one app from another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AppIdentity {
    /// The study's name.
    pub name: Option<String>,
    #[allow(missing_docs)]
    pub version: String,
    /// The hash of its manifest, if its files are known.
    pub digest: Option<String>,
}

impl AppIdentity {
    /// The identity with each text cut to the length that a site stores.
    pub(crate) fn shortened(&self) -> Self {
        let [name, digest] = [&self.name, &self.digest].map(|it| it.as_deref().map(shortened));
        Self { name, version: shortened(&self.version), digest }
    }
}

/// The start of a `label` that a run has chosen, so that a long one can't fill a site's disk.
pub(crate) fn shortened(label: &str) -> String {
    label.chars().take(200).collect()
}

/// What a run says of itself with each request.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunHeader {
    /// The coordinator's app.
    pub app: AppIdentity,
    /// Whether it offers that app's files.
    pub ships: bool,
    /// Whether it turns away a worker whose app has another digest.
    pub same_code: bool,
    /// The ids of the runs whose clients' state it goes on from, its parent first.
    pub forked_from: Vec<String>,
    /// Whether each reply is to say which code has made it. The first release does not ask.
    pub wants_origin: bool,
}

impl RunHeader {
    /// The header of a run of the first release, which gives only its app's `version`.
    pub fn of_version(version: &str) -> Self {
        let app = AppIdentity { version: version.into(), ..AppIdentity::default() };
        Self { app, ..Self::default() }
    }
}

/// The apps with which a worker can serve runs.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServedApps {
    /// The apps that it was started with.
    pub own: Vec<AppIdentity>,
    /// Whether it takes offers.
    pub takes_offers: bool,
    /// The digests of the shipped apps that it may run.
    pub approved: Vec<String>,
    /// How many offers wait. When that falls, a run makes its offer again: it may have been removed, or
    /// refused for lack of room.
    pub waiting: u32,
}

/// The app that is to serve a run.
#[derive(Clone, PartialEq)]
pub enum AppChoice {
    /// The one at this index of [`ServedApps::own`].
    Own(usize),
    /// The shipped one with this digest.
    Shipped(String),
}

/// Why a worker does not serve a run.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    /// It waits for the approval of the shipped app with this digest.
    Unapproved(String),
    /// It has another app, or can't take the shipped one, for this reason.
    Code(String),
    /// It refuses the run's terms, or can't apply them, for this reason.
    Terms(String),
}

impl Obstacle {
    /// What the run's user is told of `worker`.
    pub fn notice(&self, worker: &str) -> String {
        match (self, text::line(worker)) {
            (Self::Unapproved(digest), worker) => {
                format!("worker {worker} has yet to approve app {}", short_digest(digest))
            }
            (_, worker) => format!("worker {worker} is turned away: {self}"),
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unapproved(digest) => {
                write!(f, "it has not approved app {}", short_digest(digest))
            }
            Self::Code(why) | Self::Terms(why) => f.write_str(why),
        }
    }
}

/// The first 16 digits of a digest, which people compare with each other.
pub fn short_digest(digest: &str) -> String {
    text::line(&digest.chars().take(16).collect::<String>())
}

impl ServedApps {
    /// The apps of a worker of the first release, which gives only its app's `version`.
    pub fn of_version(version: &str) -> Self {
        Self { own: vec![RunHeader::of_version(version).app], ..Self::default() }
    }

    /// The app for `run`: one with the run's own digest, or else the one with its name.
    pub fn choose(&self, run: &RunHeader) -> Result<AppChoice, Obstacle> {
        if let Some(digest) = &run.app.digest {
            if let Some(index) = self.own.iter().position(|own| *own == run.app) {
                return Ok(AppChoice::Own(index));
            } else if self.approved.contains(digest) {
                return Ok(AppChoice::Shipped(digest.clone()));
            } else if run.ships && self.takes_offers {
                return Err(Obstacle::Unapproved(digest.clone()));
            }
        }
        self.choose_by_name(run).map(AppChoice::Own).map_err(Obstacle::Code)
    }

    /// Whether its worker should wait for another run, once it has been turned away from `run`. One that has
    /// only the wrong version of the run's app, or refuses the run's terms, has nothing to wait for.
    pub fn waits_after(&self, run: &RunHeader) -> bool {
        let has_its_version = |index: usize| self.own[index].version == run.app.version;
        let is_for_other_runs = self.by_name(&run.app).is_none_or(has_its_version);
        self.takes_offers || !self.own.is_empty() && self.choose(run).is_err() && is_for_other_runs
    }

    fn by_name(&self, wanted: &AppIdentity) -> Option<usize> {
        let named = |name: &Option<String>| self.own.iter().position(|own| own.name == *name);
        let only = || (self.own.len() == 1 && wanted.name.is_none()).then_some(0);
        named(&wanted.name).or_else(|| named(&None)).or_else(only)
    }

    fn choose_by_name(
        &self,
        RunHeader { app: wanted, same_code, .. }: &RunHeader,
    ) -> Result<usize, String> {
        let Some(index) = self.by_name(wanted) else {
            let names: Vec<_> = self.own.iter().filter_map(|own| own.name.as_ref()).collect();
            return Err(match (&wanted.name, text::some_of(&names)) {
                _ if names.is_empty() && self.takes_offers => {
                    "it has no app of its own, and the run ships none: give the run --ship".into()
                }
                _ if names.is_empty() => {
                    "it has no app with a train hook, and takes no shipped one without --apps"
                        .into()
                }
                (Some(name), names) => {
                    format!("it serves {names}, and the run's app is called {}", text::line(name))
                }
                (None, names) => format!("it serves {names}, and the run's app has no name"),
            });
        };
        let AppIdentity { version, digest, .. } = &self.own[index];
        if *version != wanted.version {
            let other = &wanted.version;
            return Err(format!("its app has version {version:?}, and the run's has {other:?}"));
        }
        if *same_code && *digest != wanted.digest {
            let [own, other] = [digest, &wanted.digest]
                .map(|digest| digest.as_deref().map_or("unknown".into(), short_digest));
            return Err(format!(
                "the run has --same-code, but its app's digest is {own}, and the run's is {other}"
            ));
        }
        Ok(index)
    }
}
