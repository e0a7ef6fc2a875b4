//! `redpoll report`: which code, settings, sites and privacy terms have made which model.

mod audit;
mod facts;
mod provenance;
mod run;
mod served;
mod show;
mod worker;

use std::path::{Path, PathBuf};

use redpoll_run::watch::RunEvidence;
use redpoll_sys::text;
use redpoll_worker::served_runs::ServedRun;
use serde_json::json;

pub(super) use show::rounded_up;

use super::{Result, log, output};
use audit::AuditCheck;
use provenance::Provenance;

/// The version of the JSON.
const FORMAT: u64 = 1;

#[derive(clap::Args)]
pub(super) struct ReportArguments {
    /// A run's --out, or a worker's --dir. The run or the worker may be running
    folder: PathBuf,
    /// Check a site's --audit file against the run, and fail if they disagree
    #[arg(long, value_name = "FILE")]
    audit: Vec<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(ReportArguments { folder, audit, json }: ReportArguments) -> Result {
    log::keep_stdout_for_the_result();
    if let Some(privacy) = run::report(&folder)?
        && let Some(evidence) = RunEvidence::of(&folder)?
    {
        return of_a_run(&folder, evidence, privacy, &audit, json);
    }
    // A site's run keeps its worker's files in a folder of their own.
    let dir =
        [folder.clone(), folder.join("site")].into_iter().find(|dir| worker::is_a_worker(dir));
    let name = text::path(&folder);
    let dir =
        dir.ok_or_else(|| format!("{name} holds neither a run's round nor a worker's files"))?;
    if !audit.is_empty() {
        return Err(
            format!("--audit is checked against a run's folder, and {name} is a worker's").into()
        );
    }
    let (runs, privacy) = (ServedRun::all(&dir)?, worker::report(&dir)?);
    if json {
        let runs: Vec<_> = runs.iter().map(served::json).collect();
        return output::json(
            &json!({"format": FORMAT, "kind": "worker", "runs": runs, "privacy": privacy}),
        );
    }
    output::print(format!("The worker in {name}\n{}", served::text(&runs)));
    output::print(format!(
        "Privacy of the worker in {name}, over all its runs\n{}",
        show::text(&privacy)
    ));
    Ok(())
}

fn of_a_run(
    folder: &Path,
    evidence: RunEvidence,
    privacy: facts::PrivacyReport,
    audits: &[PathBuf],
    as_json: bool,
) -> Result {
    let (provenance, name) = (Provenance::of(&evidence)?, text::path(folder));
    let checks = audits.iter().map(|path| AuditCheck::of(path, &evidence, &provenance));
    let checks = checks.collect::<Result<Vec<_>>>()?;
    if as_json {
        output::json(
            &json!({"format": FORMAT, "kind": "run", "run": provenance, "privacy": privacy, "audits": checks}),
        )?;
    } else {
        output::print(format!("The run in {name}\n{}", provenance.text()));
        output::print(format!(
            "Privacy of the run in {name}, up to round {}\n{}",
            evidence.round,
            show::text(&privacy)
        ));
        checks.iter().for_each(|check| output::print(check.text().trim_end()));
    }
    match checks.iter().find(|check| !check.problems.is_empty()) {
        Some(check) => Err(format!(
            "{} does not check against the run: {}",
            text::line(&check.file),
            check.problems[0]
        )
        .into()),
        None => Ok(()),
    }
}
