//! Checks a site's audit against a run's history: its updates, its code, and what it was sent.
//!
//! The site has hashed what it sent, and the run what it received. So where they agree, neither
//! record has been changed alone.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use redpoll_run::watch::{EvidenceLine, RunEvidence};
use redpoll_sys::{Error, IoContext, text};
use redpoll_worker::apps::short_digest;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::provenance::Provenance;
use super::show::section;
use crate::cli::Result;
use crate::cli::output::counted;

/// The messages that a site sends in the course of a `train`.
const OF_TRAIN: [&str; 3] = ["train", "mask", "open"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct AuditLine {
    format: u64,
    message: String,
    run: Option<String>,
    worker: Option<String>,
    round: Json,
    sha256: String,
    code: Option<String>,
    asked: Asked,
    failure: Option<serde::de::IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Asked {
    config: Option<Json>,
    model_sha256: Option<String>,
}

/// What the check has found. `--json` prints it as it is.
#[derive(Default, Serialize)]
pub(super) struct AuditCheck {
    pub(super) file: String,
    site: Option<String>,
    /// The rounds whose hashes of this site's replies are all in the audit.
    matched_rounds: Vec<u64>,
    /// How many of the models that the site was sent are the models of the run's rounds.
    matched_models: usize,
    /// Where the two contradict each other. It is empty if the audit checks.
    pub(super) problems: Vec<String>,
    /// What has an ordinary explanation, but should be known.
    notes: Vec<String>,
}

/// The lines in `path` that are about `run`.
fn read(path: &Path, run: &str) -> Result<Vec<AuditLine>> {
    let mut found = Vec::new();
    for (number, line) in
        (1..).zip(BufReader::new(File::open(path).cannot("open", path)?).split(b'\n'))
    {
        let line = line.cannot("read", path)?;
        let line = String::from_utf8_lossy(&line);
        let line = line.trim_start_matches('\u{feff}').trim();
        let refuse = |why: &str| Error::invalid(format!("line {number} {why}")).in_file(path);
        match serde_json::from_str::<AuditLine>(line) {
            _ if line.is_empty() => {}
            Ok(line) if line.format > redpoll_worker::audit::FORMAT => {
                return Err(refuse(&format!("has version {}: upgrade Redpoll", line.format)).into());
            }
            Ok(line) if line.format > 0 => {
                found.extend((line.run.as_deref() == Some(run)).then_some(line))
            }
            // A power cut has torn the line, so its message was never sent.
            Err(error) if error.is_eof() && line.starts_with('{') => {}
            _ => return Err(refuse("is not a line of an audit, in UTF-8").into()),
        }
    }
    Ok(found)
}

/// Adds the entries of `value` to `flat`, under the names that the history's `changes` give them.
fn flatten(name: &str, value: &Json, flat: &mut BTreeMap<String, Json>) {
    flat.retain(|key, _| {
        key != name && !key.strip_prefix(name).is_some_and(|rest| rest.starts_with('.'))
    });
    match value {
        Json::Object(entries) => {
            entries.iter().for_each(|(key, it)| flatten(&format!("{name}.{key}"), it, flat))
        }
        Json::Null => {}
        other => drop(flat.insert(name.into(), other.clone())),
    }
}

fn rounds(rounds: &BTreeSet<u64>) -> String {
    let numbers: Vec<_> = rounds.iter().map(u64::to_string).collect();
    format!("round{} {}", if numbers.len() == 1 { "" } else { "s" }, text::first_of(&numbers, 10))
}

/// The history and one site's audit, as they are walked round by round.
#[derive(Default)]
struct AuditWalk<'a> {
    site: &'a str,
    /// The site's replies in the course of a `train`, by the rounds in which their calls began.
    replies: BTreeMap<u64, Vec<&'a AuditLine>>,
    /// The site's code, as the history has it so far.
    code: Option<String>,
    /// The run's config, from each round on in which it has changed.
    configs: BTreeMap<u64, BTreeMap<String, Json>>,
    /// The rounds for which the history has no hash, although it names the site.
    unhashed: BTreeSet<u64>,
    /// The rounds in which the site has sent a reply that the history does not have.
    unused: BTreeSet<u64>,
    /// The rounds whose config is not the history's, and the keys that differ.
    other_config: (BTreeSet<u64>, BTreeSet<String>),
}

impl<'a> AuditWalk<'a> {
    fn step(&mut self, line: EvidenceLine, own_id: &str, check: &mut AuditCheck) {
        let first = line.settings.get("config").map(|it| ("config", it));
        let changes = line.changes.iter().filter(|(name, _)| name.starts_with("config."));
        for (name, value) in
            first.into_iter().chain(changes.map(|(name, how)| (&**name, &how["to"])))
        {
            let last = self.configs.values().next_back().cloned().unwrap_or_default();
            flatten(name, value, self.configs.entry(line.round).or_insert(last));
        }
        self.code = line.code.get(self.site).cloned().or(self.code.take());
        // A fork's first lines are those of its parent.
        if line.run.as_deref().is_some_and(|id| id != own_id) {
            return;
        }
        let (round, hashes) =
            (line.round, line.updates.get(self.site).map_or(&[][..], Vec::as_slice));
        let sent = self.take_replies(&line, hashes);
        let (used, unused): (Vec<&AuditLine>, Vec<_>) =
            sent.iter().partition(|it| hashes.contains(&it.sha256));
        if hashes.is_empty() && line.clients.iter().any(|name| name == self.site) {
            // A worker that audits says so with each reply, and the run then records the hash.
            match sent.is_empty() {
                true => drop(self.unhashed.insert(round)),
                false => check.problems.push(format!(
                    "round {round} has the site's update, but not the hash that the audit has"
                )),
            }
        } else if unused.iter().any(|it| it.message == "train") {
            self.unused.insert(round);
        }
        if let Some(hash) = hashes.iter().find(|hash| !used.iter().any(|it| it.sha256 == **hash)) {
            let hash = short_digest(hash);
            return check
                .problems
                .push(format!("round {round} has the reply {hash}, which the audit lacks"));
        }
        let mut codes = used.iter().filter_map(|it| it.code.as_ref()).peekable();
        if let Some(&code) = codes.peek()
            && !codes.any(|code| Some(code) == self.code.as_ref())
        {
            let (own, other) =
                (short_digest(code), self.code.as_deref().map_or("none".into(), short_digest));
            return check.problems.push(format!(
                "in round {round} the site has run {own}, and the history has {other}"
            ));
        }
        let asked =
            used.iter().filter_map(|it| Some((it.round.as_u64()?, it.asked.config.as_ref()?)));
        for (began, config) in asked.collect::<BTreeMap<_, _>>() {
            self.compare_config(began, config);
        }
        check.matched_rounds.extend((!hashes.is_empty()).then_some(round));
    }

    /// Takes out the replies that belong to `line`, which has these `hashes` of the site. An asynchronous
    /// round has some from earlier rounds' calls, and leaves those of its own to later rounds.
    fn take_replies(&mut self, line: &EvidenceLine, hashes: &[String]) -> Vec<&'a AuditLine> {
        if line.staleness.is_empty() {
            return self.replies.remove(&line.round).unwrap_or_default();
        }
        let own = line.clients.iter().zip(&line.staleness).filter(|(name, _)| *name == self.site);
        let began = own.map(|(_, staleness)| line.round.saturating_sub(*staleness));
        let mut taken = Vec::new();
        if hashes.is_empty() {
            taken.extend(began.filter_map(|round| self.replies.remove(&round)).flatten());
        }
        for hash in hashes {
            let mut earlier = self.replies.range_mut(..=line.round).rev().map(|(_, sent)| sent);
            taken.extend(
                earlier.find_map(|sent| sent.extract_if(.., |it| it.sha256 == *hash).next()),
            );
        }
        taken
    }

    fn compare_config(&mut self, round: u64, asked: &Json) {
        let (mut flat, none) = (BTreeMap::new(), BTreeMap::new());
        flatten("config", asked, &mut flat);
        let config = self.configs.range(..=round).next_back().map_or(&none, |(_, config)| config);
        for key in flat.keys().chain(config.keys()).filter(|key| flat.get(*key) != config.get(*key))
        {
            self.other_config.0.insert(round);
            self.other_config.1.insert(key.clone());
        }
    }

    fn notes(mut self) -> Vec<String> {
        let uncommitted =
            self.replies.iter().filter(|(_, sent)| sent.iter().any(|it| it.message == "train"));
        self.unused.extend(uncommitted.map(|(round, _)| *round));
        let keys: Vec<_> = self.other_config.1.iter().collect();
        let notes = [
            (&self.unhashed, "can't be checked: the history names the site, but has no hash from it, as when it kept no audit then".into()),
            (&self.unused, "the site has also sent updates that the history does not have, as after a crash, a deadline or the end of an asynchronous run".into()),
            (&self.other_config.0, format!("the site was sent another {} than the history has, as a strategy or a round hook may do", text::some_of(&keys))),
        ];
        let notes = notes.into_iter().filter(|(which, _)| !which.is_empty());
        notes.map(|(which, note): (_, String)| format!("{}: {note}", rounds(which))).collect()
    }
}

impl AuditCheck {
    pub(super) fn of(path: &Path, evidence: &RunEvidence, provenance: &Provenance) -> Result<Self> {
        let mut check = Self { file: path.to_string_lossy().into(), ..Self::default() };
        let lines = read(path, &evidence.id)?;
        let sites: BTreeSet<_> = lines.iter().filter_map(|line| line.worker.as_deref()).collect();
        let sites: Vec<_> = sites.into_iter().collect();
        let [site] = sites[..] else {
            check.problems.push(match (lines.is_empty(), sites.is_empty()) {
                (true, _) => format!("it has no line about run {}", text::line(&evidence.id)),
                (_, true) => {
                    "its worker's Redpoll is too old to have given the run any hash".into()
                }
                _ => format!("it has the lines of several workers: {}", text::some_of(&sites)),
            });
            return Ok(check);
        };
        check.site = Some(site.into());
        check.compare_models(&lines, provenance);
        if evidence.is_private {
            check.notes.push(
                "its updates can't be checked: the history of a private run has no hashes of them"
                    .into(),
            );
        } else {
            let mut walk = AuditWalk { site, ..AuditWalk::default() };
            for line in
                lines.iter().filter(|it| OF_TRAIN.contains(&&*it.message) && it.failure.is_none())
            {
                walk.replies.entry(line.round.as_u64().unwrap_or_default()).or_default().push(line);
            }
            evidence.for_each_line(|line| walk.step(line, &evidence.id, &mut check))?;
            check.notes.extend(walk.notes());
        }
        // With a round hook of its own, a private run may send no model that its history has.
        if check.problems.is_empty() && !check.has_matches() && !evidence.is_private {
            check
                .problems
                .push("none of its updates and none of its models is in the history".into());
        }
        Ok(check)
    }

    fn has_matches(&self) -> bool {
        !self.matched_rounds.is_empty() || self.matched_models > 0
    }

    fn compare_models(&mut self, lines: &[AuditLine], provenance: &Provenance) {
        let known: HashSet<_> = provenance.models.values().collect();
        let (mut matched, mut others) = (HashSet::new(), BTreeSet::new());
        for (line, hash) in
            lines.iter().filter_map(|line| Some((line, line.asked.model_sha256.as_ref()?)))
        {
            let round = line.round.as_u64().unwrap_or_default();
            if known.contains(hash) {
                matched.insert(hash);
            } else if line.message == "end" && provenance.models.contains_key(&round) {
                self.problems.push(format!(
                    "the model that it was given at the end, {}, is not in the history",
                    short_digest(hash)
                ));
            } else if round > 1 || round == 1 && line.message != "train" {
                // The first model is in the history only if it was scored.
                others.insert(round);
            }
        }
        self.matched_models = matched.len();
        self.notes.extend((!others.is_empty()).then(|| {
            format!("{}: the site was sent a model that is not in the history, as after a crash or from a round hook", rounds(&others))
        }));
    }

    pub(super) fn text(&self) -> String {
        let verdict = match (self.problems.is_empty(), self.has_matches()) {
            (true, true) => "it checks against the run",
            (true, false) => "it does not contradict the run, but the two have no hash in common",
            (false, _) => "it does NOT check against the run",
        };
        let (rounds, models) =
            (counted(self.matched_rounds.len(), "round"), counted(self.matched_models, "model"));
        let mut lines = vec![
            verdict.into(),
            match self.matched_rounds.is_empty() {
                // A run under privacy keeps no hashes of updates.
                true => format!("matched    {models} that it was sent, and no updates"),
                false => {
                    format!("matched    its updates of {rounds}, and {models} that it was sent")
                }
            },
        ];
        lines.extend(self.problems.iter().take(20).map(|it| format!("problem    {it}")));
        let more = self.problems.get(20..).filter(|rest| !rest.is_empty());
        lines.extend(more.map(|it| format!("problem    and {} more, which --json has", it.len())));
        lines.extend(self.notes.iter().map(|it| format!("note       {it}")));
        let site =
            self.site.as_deref().map_or(String::new(), |it| format!(" of {}", text::visible(it)));
        section(&format!("Audit{site}, in {}", text::line(&self.file)), lines)
    }
}
