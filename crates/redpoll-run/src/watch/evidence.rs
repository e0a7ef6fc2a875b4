//! What a run's folder says of the code, the settings and the sites that have made its models.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::{Path, PathBuf};

use redpoll_sys::{Error as DataError, IoContext, sha256};
use redpoll_tensor::Data;
use redpoll_tensor::json::to_json;
use redpoll_worker::apps::AppIdentity;
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use crate::Result;
use crate::code::SHIPPED;
use crate::evidence::KnownCode;
use crate::folder::{BEST, HISTORY, MODEL, RunFolder, kept};

/// The fields of a history's line that a report uses. An earlier release's lack some, and a private run's most.
#[derive(Default, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct EvidenceLine {
    pub round: u64,
    pub run: Option<String>,
    pub model_sha256: Option<String>,
    pub clients: Vec<String>,
    pub staleness: Vec<u64>,
    pub settings: Map<String, Json>,
    pub changes: Map<String, Json>,
    pub fork: Map<String, Json>,
    pub app: Map<String, Json>,
    pub code: BTreeMap<String, String>,
    pub updates: BTreeMap<String, Vec<String>>,
}

/// Hands `visit` each whole line of the history in `out` that is not blank, with its number.
fn for_each_line(out: &Path, mut visit: impl FnMut(usize, &str) -> Result<()>) -> Result<()> {
    let path = out.join(HISTORY);
    let mut reader = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => BufReader::new(other.cannot("open", &path)?),
    };
    let mut line = String::new();
    for number in 1.. {
        line.clear();
        if reader.read_line(&mut line).cannot("read", &path)? == 0 || !line.ends_with('\n') {
            break;
        } else if !line.trim().is_empty() {
            visit(number, line.trim_start_matches('\u{feff}'))?;
        }
    }
    Ok(())
}

/// What the history in `out` has last recorded of each client's code.
pub(crate) fn known_code(out: &Path) -> Result<KnownCode> {
    let mut known = KnownCode::new();
    for_each_line(out, |_, line| {
        let parsed = line.contains("\"code\":").then(|| serde_json::from_str::<EvidenceLine>(line));
        known.extend(parsed.into_iter().flatten().flat_map(|line| line.code));
        Ok(())
    })?;
    Ok(known)
}

/// What the checkpoint and the files of a run say. Its history is read line by line.
pub struct RunEvidence {
    out: PathBuf,
    #[allow(missing_docs)]
    pub id: String,
    /// The last committed round.
    pub round: u64,
    /// The id and the round of the run that it is a fork of.
    pub forked_from: Option<(String, u64)>,
    /// Whether it protects whole clients, so that a report must not tell of any.
    pub is_private: bool,
    /// Each app that the coordinator has had, with its first round.
    pub apps: Vec<(u64, AppIdentity)>,
    /// The settings of the last round.
    pub settings: Json,
    /// The best round by `keep_best`.
    pub best: Option<u64>,
    /// The rounds that are kept whole.
    pub kept: Vec<u64>,
}

impl RunEvidence {
    /// The evidence of the run in `out`, if there is a run.
    pub fn of(out: &Path) -> Result<Option<Self>> {
        let Some(checkpoint) = RunFolder::unlocked(out).checkpoint()? else { return Ok(None) };
        let is_private = checkpoint.terms().privacy.is_some();
        let mut settings = checkpoint.settings;
        if is_private {
            settings.shift_remove("clients");
        }
        let mut settings = to_json(&settings.into());
        (settings["seed"], settings["strategy"]) =
            (checkpoint.seed.into(), checkpoint.strategy.into());
        Ok(Some(Self {
            out: out.into(),
            id: checkpoint.id.unwrap_or_default(),
            round: checkpoint.round,
            forked_from: checkpoint.forked_from.first().cloned(),
            is_private,
            apps: checkpoint.apps,
            settings,
            best: checkpoint.best.map(|best| best.round),
            kept: kept::rounds(out),
        }))
    }

    /// Hands `visit` each line of the history. Fails at one that is damaged.
    pub fn for_each_line(&self, mut visit: impl FnMut(EvidenceLine)) -> Result<()> {
        for_each_line(&self.out, |number, line| {
            let damaged = |error: serde_json::Error| {
                let why = format!("line {number} is damaged at column {}", error.column());
                DataError::invalid(why).in_file(&self.out.join(HISTORY))
            };
            Ok(serde_json::from_str(line).map(&mut visit).map_err(damaged)?)
        })
    }

    /// The name and the SHA-256 of the last and the best model's files, as they are now.
    pub fn model_files(&self) -> Result<Vec<(&'static str, String)>> {
        let hash = |name| {
            let (path, data) = (self.out.join(name), Data::open(&self.out.join(name))?);
            Ok((name, sha256::of_written(|hash| data.write_to(hash)).cannot("read", &path)?))
        };
        [MODEL, BEST].into_iter().filter(|name| self.out.join(name).exists()).map(hash).collect()
    }

    /// The folder, within the run's, that has the files of the app with `digest`, if the run has shipped it.
    pub fn shipped_copy(&self, digest: &str) -> Option<String> {
        let folder = format!("{SHIPPED}/{digest}");
        (sha256::is_a_hash(digest) && self.out.join(&folder).is_dir()).then_some(folder)
    }
}
