//! What a run's report says of its code, its settings, its sites and its models. `--json` prints these types.

use std::collections::{BTreeMap, BTreeSet};

use redpoll_run::watch::{EvidenceLine, RunEvidence};
use redpoll_worker::apps::{AppIdentity, short_digest};
use serde::Serialize;
use serde_json::{Map, Value as Json, json};

use super::show::section;
use crate::cli::Result;
use crate::cli::output::counted;

/// The text lists at most so many sites or changes. The JSON has them all.
const MOST_LINES: usize = 100;

#[derive(Serialize)]
pub(super) struct Provenance {
    id: String,
    round: u64,
    forked_from: Option<Json>,
    code: Vec<CodeReport>,
    /// The settings of the last round.
    settings: Json,
    /// For each round that has any, what has changed, as the history has it.
    changes: BTreeMap<u64, Map<String, Json>>,
    /// `None` under privacy.
    sites: Option<BTreeMap<String, SiteReport>>,
    /// The SHA-256 of each round's model.
    pub(super) models: BTreeMap<u64, String>,
    files: Vec<ModelFile>,
    best: Option<u64>,
    kept: Vec<u64>,
    /// The seed and the strategy so far, which only a fork changes.
    #[serde(skip)]
    fixed: Map<String, Json>,
}

#[derive(Serialize)]
struct CodeReport {
    from_round: u64,
    #[serde(flatten)]
    app: AppIdentity,
    /// Each file's SHA-256.
    files: Option<Json>,
    /// The folder in the run's that has those files.
    shipped: Option<String>,
}

#[derive(Default, Serialize)]
struct SiteReport {
    /// In how many rounds its update was combined.
    rounds: u64,
    /// In how many rounds the history has the hashes of its audit.
    audited_rounds: u64,
    code: Vec<SiteCode>,
}

/// What a site has run from some round on.
#[derive(Serialize)]
struct SiteCode {
    from_round: u64,
    digest: String,
    /// Whether the run had that digest too.
    is_the_runs: bool,
}

impl SiteReport {
    /// Records the site's code in `round`: the digest `new`, or else the same as before. `runs` is the
    /// digest of the run's own code in that round.
    fn note_code(&mut self, round: u64, new: Option<String>, runs: Option<&String>) {
        let last = self.code.last();
        let Some(digest) = new.or_else(|| last.map(|it| it.digest.clone())) else { return };
        let is_the_runs = runs == Some(&digest);
        if last.is_none_or(|it| (&it.digest, it.is_the_runs) != (&digest, is_the_runs)) {
            self.code.push(SiteCode { from_round: round, digest, is_the_runs });
        }
    }

    fn describe(&self, name: &str) -> String {
        let mut line = format!("{name}: in {}", counted(self.rounds, "round"));
        if self.audited_rounds > 0 {
            line += &format!(", {} audited", self.audited_rounds);
        }
        for SiteCode { from_round, digest, is_the_runs } in &self.code {
            let whose = if *is_the_runs { "the run's code" } else { "other code than the run's" };
            line += &format!("; from round {from_round} {whose}, {}", short_digest(digest));
        }
        line
    }
}

#[derive(Serialize)]
struct ModelFile {
    name: &'static str,
    sha256: String,
    /// The round whose model the file is, by its hash.
    round: Option<u64>,
}

pub(super) fn describe_app(AppIdentity { name, version, digest }: &AppIdentity) -> String {
    let name = name.as_ref().map_or(String::new(), |name| format!("{name}, "));
    format!("{name}version {version}, digest {}", digest.as_deref().unwrap_or("unknown"))
}

impl Provenance {
    pub(super) fn of(evidence: &RunEvidence) -> Result<Self> {
        let code = evidence.apps.iter().map(|(from_round, app)| {
            let shipped = app.digest.as_deref().and_then(|digest| evidence.shipped_copy(digest));
            CodeReport { from_round: *from_round, app: app.clone(), files: None, shipped }
        });
        let mut report = Self {
            id: evidence.id.clone(),
            round: evidence.round,
            forked_from: evidence
                .forked_from
                .as_ref()
                .map(|(run, round)| json!({"run": run, "round": round})),
            code: code.collect(),
            settings: evidence.settings.clone(),
            changes: BTreeMap::new(),
            sites: (!evidence.is_private).then(BTreeMap::new),
            models: BTreeMap::new(),
            files: Vec::new(),
            best: evidence.best,
            kept: evidence.kept.clone(),
            fixed: Map::new(),
        };
        // The files come first: a live run writes a round's line just after its model.
        let files = evidence.model_files()?;
        evidence.for_each_line(|line| report.add(line))?;
        for (name, sha256) in files {
            let rounds =
                report.models.iter().filter(|(_, hash)| **hash == sha256).map(|(round, _)| *round);
            let best = evidence.best.filter(|_| name.starts_with("best"));
            let round = rounds.max_by_key(|round| (Some(*round) == best, *round));
            report.files.push(ModelFile { name, sha256, round });
        }
        Ok(report)
    }

    fn add(&mut self, mut line: EvidenceLine) {
        let round = line.round;
        self.models.extend(line.model_sha256.map(|hash| (round, hash)));
        for name in ["seed", "strategy"] {
            let Some(new) = line.settings.get(name).or(line.fork.get(name)) else { continue };
            if let Some(old) = self.fixed.insert(name.into(), new.clone()).filter(|old| old != new)
            {
                line.changes.insert(name.into(), json!({"from": old, "to": new}));
            }
        }
        self.changes.extend((!line.changes.is_empty()).then_some((round, line.changes)));
        if let Some(code) = self.code.iter_mut().find(|code| code.from_round == round) {
            code.files = line.app.remove("files");
        }
        let Some(sites) = &mut self.sites else { return };
        let runs = self.code.iter().rfind(|code| code.from_round <= round);
        let runs = runs.and_then(|code| code.app.digest.as_ref());
        for (name, digest) in line.code {
            sites.entry(name).or_default().note_code(round, Some(digest), runs);
        }
        // In an asynchronous round a client can come more than once.
        for name in BTreeSet::from_iter(line.clients) {
            let site = sites.entry(name).or_default();
            site.rounds += 1;
            site.note_code(round, None, runs);
        }
        line.updates
            .into_keys()
            .for_each(|name| sites.entry(name).or_default().audited_rounds += 1);
    }

    pub(super) fn text(&self) -> String {
        let mut run = vec![format!("id         {}", self.id), format!("round      {}", self.round)];
        let parent = self.forked_from.as_ref();
        run.extend(parent.map(|it| {
            format!(
                "fork       of round {} of run {}",
                it["round"],
                it["run"].as_str().unwrap_or("")
            )
        }));
        let settings =
            self.settings.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let settings = settings.map(|(name, value)| format!("{name:18} {value}"));
        let changes = self.changes.iter().flat_map(|(round, changes)| {
            changes.iter().map(move |(name, how)| {
                format!("in round {round}, {name} went from {} to {}", how["from"], how["to"])
            })
        });
        let sites = match &self.sites {
            Some(sites) => first_of(sites.iter().map(|(name, site)| site.describe(name))),
            None => vec!["withheld, since the run protects whole clients".into()],
        };
        [
            section("Run", run),
            section("Code", self.code.iter().flat_map(CodeReport::lines)),
            section("Settings of the last round", settings.chain(first_of(changes))),
            section("Sites", sites),
            section("Models", self.model_lines()),
        ]
        .concat()
    }

    fn model_lines(&self) -> Vec<String> {
        let file = |ModelFile { name, sha256, round }: &ModelFile| {
            let round = round
                .map_or("the model of NO round that the history has a hash of".into(), |it| {
                    format!("round {it}")
                });
            format!("{name}: {round}, sha256 {sha256}")
        };
        let kept = self.kept.iter().map(|round| {
            format!(
                "kept/{round}: sha256 {}",
                self.models.get(round).map_or("unknown", String::as_str)
            )
        });
        self.files.iter().map(file).chain(first_of(kept)).collect()
    }
}

impl CodeReport {
    fn lines(&self) -> Vec<String> {
        let mut lines =
            vec![format!("from round {}: {}", self.from_round, describe_app(&self.app))];
        lines.extend(
            self.shipped.as_ref().map(|folder| format!("  shipped; the files are in {folder}")),
        );
        let files = self.files.iter().filter_map(Json::as_object).flatten();
        lines
            .extend(files.map(|(name, hash)| format!("  {}  {name}", hash.as_str().unwrap_or(""))));
        lines
    }
}

fn first_of(mut lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut shown: Vec<_> = lines.by_ref().take(MOST_LINES).collect();
    if let more @ 1.. = lines.count() {
        shown.push(format!("(and {more} more, which --json has)"));
    }
    shown
}
