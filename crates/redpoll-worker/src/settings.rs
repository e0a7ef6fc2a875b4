//! The settings of a real worker.

use std::path::{Path, PathBuf};

use redpoll_privacy::masking::PublicKey;
use redpoll_privacy::terms::{PrivacyBudget, RequireSecure};
use redpoll_sys::names::file_name;
use redpoll_tensor::{Device, Dict};

/// A worker's settings. Make it with [`Worker::new`] and set what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Worker {
    /// Its name, which is also its client's name in a run.
    pub name: String,
    /// The kind of device under which a fleet's users can ask for it; by default its processor's.
    pub kind: String,
    /// Hardware to report to a fleet, beside what it finds itself.
    pub hardware: Vec<Device>,
    /// Whether a fleet's users may have it load the code that they upload.
    pub allow_code: bool,
    /// The most bytes that one lease may have uploaded, or one call may send; 64 GiB by default.
    pub max_upload: u64,
    /// Whether the app runs in this process, as when many workers share one. A crash then ends them
    /// all, a timeout stops nothing, and the working folder stays as it is.
    pub in_process: bool,
    /// Where it keeps its identity and that client's state; by default `.redpoll/NAME`.
    pub dir: PathBuf,
    /// What it computes on. Several processes may each have their own, as in `cuda:0,cuda:1`.
    pub device: String,
    /// The threads of its math libraries, whose sums depend on it; by default all.
    pub threads: Option<usize>,
    /// How many processes its client is. Several get the environment that `torchrun` gives, and each runs the hooks.
    pub processes: usize,
    /// Entries that override the run's config, and never leave the device.
    pub set: Dict,
    /// Whether the coordinator hears a failure's text, which may hold private data, or only its type.
    pub send_tracebacks: bool,
    /// Whether Python's, NumPy's and PyTorch's global generators are filled from secret entropy before
    /// `train` and `evaluate`, so that the coordinator can't repeat the noise that they draw.
    pub secret_seed: bool,
    /// Whether it stops once a run has ended.
    pub once: bool,
    /// Whether it refuses a fleet's users all but training: no files, and no functions.
    pub train_only: bool,
    /// A file that gets a line for each message, before that is sent.
    pub audit: Option<PathBuf>,
    /// Where to write a run's final model: a checkpoint, or else a folder for the app's `export`. The path may have `{run}`, `{app}` and `{round}`.
    pub save_model: Option<PathBuf>,
    /// A file with the line that `redpoll identity` prints at each site. Without one, a site's key is
    /// pinned when it is first seen. This and the next two imply `train_only`.
    pub peers: Option<PathBuf>,
    /// The weakest secure aggregation that it takes part in. It then refuses every unmasked call.
    pub require_secure: Option<RequireSecure>,
    /// The ε that it may spend, over all runs.
    pub budget: Option<PrivacyBudget>,
    /// Whether it answers `evaluate` and queries, which get no noise, although it has a budget.
    pub allow_unnoised: bool,
    /// The only keys that a run's config may have. This and the next three imply `train_only`.
    pub allow_config: Option<Vec<String>>,
    /// The only queries that it answers.
    pub allow_queries: Option<Vec<String>>,
    /// It sends no update, score or pooled metric that rests on fewer samples.
    pub min_samples: Option<u64>,
    /// How often it trains for one run at most, restarts included.
    pub max_rounds: Option<u64>,
    /// Globs of more files in its app's folder that count towards the app's digest.
    pub include: Vec<String>,
    /// The folder for shipped apps, which implies `train_only`. Those are Python, so only the command sets it.
    #[doc(hidden)]
    pub apps: Option<PathBuf>,
    /// The keys whose signature approves a shipped app.
    #[doc(hidden)]
    pub approve_from: Vec<PublicKey>,
}

impl Worker {
    /// A worker on the CPU that serves run after run.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        let is_plain = (1..=100).contains(&name.len())
            && !name.starts_with('.')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        Self {
            dir: Path::new(".redpoll").join(if is_plain { name.clone() } else { file_name(&name) }),
            name,
            kind: std::env::consts::ARCH.into(),
            hardware: Vec::new(),
            allow_code: false,
            max_upload: 64 << 30,
            in_process: false,
            device: "cpu".into(),
            threads: None,
            processes: 1,
            set: Dict::new(),
            send_tracebacks: false,
            secret_seed: false,
            once: false,
            train_only: false,
            audit: None,
            save_model: None,
            peers: None,
            require_secure: None,
            budget: None,
            allow_unnoised: false,
            allow_config: None,
            allow_queries: None,
            min_samples: None,
            max_rounds: None,
            include: Vec::new(),
            apps: None,
            approve_from: Vec::new(),
        }
    }

    /// Whether its owner has given it peers, terms or a budget.
    #[doc(hidden)]
    pub fn has_privacy_terms(&self) -> bool {
        self.peers.is_some() || self.require_secure.is_some() || self.budget.is_some()
    }

    /// Whether it serves no files and no functions, through which data could get around its terms.
    #[doc(hidden)]
    pub fn only_trains(&self) -> bool {
        let has_lists = self.allow_config.is_some() || self.allow_queries.is_some();
        let has_limits = self.min_samples.is_some() || self.max_rounds.is_some();
        let has_a_policy = has_lists || has_limits || self.apps.is_some();
        self.train_only || self.has_privacy_terms() || has_a_policy
    }

    /// The folder for its temporary files, which is removed when it stops.
    #[doc(hidden)]
    pub fn scratch(&self) -> PathBuf {
        let scratch = self.dir.join("redpoll-scratch");
        std::path::absolute(&scratch).unwrap_or(scratch)
    }
}
