//! How a run stands: its state, its last round, its settings and the privacy that it has spent.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use redpoll_privacy::accounting::epsilon_of;

use super::live::{LiveStatus, live_status};
use super::{History, Record, SpentPrivacy};
use crate::folder::status::{RunCondition, StatusRecord};
use crate::folder::{CHECKPOINT, RESUME, RunFolder};
use crate::privacy::LEDGER;
use crate::shown_settings::shown_settings;

/// How a run stands. Under privacy it has nothing that tells of clients.
pub struct RunOverview {
    #[allow(missing_docs)]
    pub state: RunCondition,
    /// Why it has failed, or has ended before `last_round`.
    pub cause: Option<String>,
    /// The causes of the clients that have made it fail.
    pub failures: BTreeMap<String, String>,
    /// How many clients have made it fail. `failures` may hold fewer.
    pub failure_count: usize,
    /// The round that it was asked to reach.
    pub last_round: Option<u64>,
    /// Its last committed round, or why the history can't be read.
    pub last: Result<Option<Record>, String>,
    /// What it is doing, if it is running.
    pub live: Option<LiveStatus>,
    /// The settings of its last committed round or, before any commit, those that it was started with.
    pub settings: BTreeMap<String, String>,
    /// Whether it protects whole clients.
    pub is_private: bool,
    /// The ε that it has spent. Once it has ended, that includes a round which was not committed.
    pub epsilon: Option<f64>,
    /// The most ε that it may spend.
    pub epsilon_budget: Option<f64>,
}

impl RunOverview {
    /// Whether it is running, or its status says so and this user may not check that.
    pub fn may_be_running(&self) -> bool {
        self.state == RunCondition::Running
            || self.state == RunCondition::Unknown && self.last_round.is_some()
    }
}

/// What a checkpoint says.
struct CommittedFacts {
    settings: BTreeMap<String, String>,
    is_private: bool,
    epsilon_budget: Option<f64>,
}

/// Watches one run's folder, and reads its larger files again only when they have changed.
pub struct RunWatcher {
    out: PathBuf,
    history: History,
    /// When the checkpoint was written, and what it says.
    committed: (Option<SystemTime>, Option<CommittedFacts>),
    /// When the ledger was written, and the ε that it comes to.
    charged: (Option<SystemTime>, Option<f64>),
}

impl RunWatcher {
    /// Watches the run in `out`.
    pub fn new(out: &Path) -> Self {
        let (committed, charged) = Default::default();
        Self { out: out.into(), history: History::of(out), committed, charged }
    }

    /// How the run stands now.
    pub fn overview(&mut self) -> RunOverview {
        // The state is read first, so that a run which is shown as ended has its last round too.
        let (mut status, live) = status_of(&self.out);
        let last = self.history.last().map_err(|error| error.to_string());
        let record = last.as_ref().ok().and_then(Option::as_ref);
        match record.map(|it| it.round).zip(status.last_round).filter(|_| live.is_none()) {
            // A release that does not write the status has gone on with the run.
            Some((round, last)) if round > last => status = StatusRecord::default(),
            Some((round, last)) if round == last && status.state == RunCondition::Killed => {
                status.state = RunCondition::Finished
            }
            _ => {}
        }
        let StatusRecord { state, last_round, cause, failures, failure_count, .. } = status;
        let started = CommittedFacts {
            settings: status.settings,
            is_private: status.is_private,
            epsilon_budget: status.epsilon_budget,
        };
        let facts = self.committed().unwrap_or(&started);
        let (settings, epsilon_budget) = (facts.settings.clone(), facts.epsilon_budget);
        let is_private = facts.is_private
            || record.is_some_and(Record::is_private)
            || live.as_ref().is_some_and(|it| it.is_private);
        let may_have_spent_more =
            is_private && !matches!(state, RunCondition::Running | RunCondition::Finished);
        let charged = may_have_spent_more.then(|| self.charged()).flatten();
        let epsilon = charged.or(record.and_then(|it| it.epsilon));
        RunOverview {
            state,
            cause,
            failures,
            failure_count,
            last_round,
            last,
            live,
            settings,
            is_private,
            epsilon,
            epsilon_budget,
        }
    }

    /// When the file with this `name` in `resume/` was written.
    fn written(&self, name: &str) -> Option<SystemTime> {
        let found = self.out.join(RESUME).join(name).metadata().ok();
        found.filter(|it| it.is_file())?.modified().ok()
    }

    fn committed(&mut self) -> Option<&CommittedFacts> {
        let written = self.written(CHECKPOINT);
        if written != self.committed.0 {
            let checkpoint =
                written.and_then(|_| RunFolder::unlocked(&self.out).checkpoint().ok()?);
            let facts = checkpoint.filter(|it| it.is_committed()).map(|it| {
                let terms = it.terms();
                CommittedFacts {
                    settings: shown_settings(&it.settings, it.seed, &it.strategy, &terms),
                    is_private: terms.privacy.is_some(),
                    epsilon_budget: terms.privacy.and_then(|privacy| privacy.epsilon),
                }
            });
            self.committed = (written, facts);
        }
        self.committed.1.as_ref()
    }

    /// The ε of all that the run's ledger has released.
    fn charged(&mut self) -> Option<f64> {
        let written = self.written(LEDGER);
        if written != self.charged.0 {
            let spent = written.and_then(|_| SpentPrivacy::of(&self.out).ok()?);
            let epsilon = |spent: SpentPrivacy| {
                let terms = spent.terms.privacy?;
                Some(epsilon_of(&[terms.charge(spent.releases)], terms.delta))
            };
            self.charged = (written, spent.and_then(epsilon));
        }
        self.charged.1
    }
}

/// What `status.json` says, corrected by whether a process has the run.
fn status_of(out: &Path) -> (StatusRecord, Option<LiveStatus>) {
    let look = || (StatusRecord::of(out).unwrap_or_default(), live_status(out));
    let seems_killed = |(status, live): &(StatusRecord, std::io::Result<Option<LiveStatus>>)| {
        status.state == RunCondition::Running && matches!(live, Ok(None))
    };
    // The run may have ended in good order between the two reads.
    let (status, live) = Some(look()).filter(|it| !seems_killed(it)).unwrap_or_else(look);
    match (live, status.state) {
        (Ok(Some(live)), _) => {
            let (state, (cause, failures, failure_count)) =
                (RunCondition::Running, Default::default());
            (StatusRecord { state, cause, failures, failure_count, ..status }, Some(live))
        }
        (live, RunCondition::Running) => {
            let state = if live.is_ok() { RunCondition::Killed } else { RunCondition::Unknown };
            (StatusRecord { state, ..status }, None)
        }
        _ => (status, None),
    }
}
