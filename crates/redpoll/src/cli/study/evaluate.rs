//! `redpoll evaluate`: scores a model on an app's clients.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use redpoll_sys::text;
use serde_json::json;
use tracing::warn;

use super::flags::StudyFlags;
use super::show;
use crate::cli::output::{self, number};
use crate::cli::run::settings::open_model;
use crate::cli::{CommandHost, Result};
use crate::metrics::Pooled;
use crate::{CrossEvaluation, Metrics, Replies, RunError};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(in crate::cli) struct EvaluateArguments {
    /// The Python file of the app, or FILE:NAME if it has several
    app: OsString,
    /// The model's file; a bare name is also looked for in the run's folder
    model: PathBuf,
    /// Also have each client train the model, and score each result on each client's data
    #[arg(long)]
    cross: bool,
    /// The framework whose tensors the hooks get [default: as the app's init gives them, or as the file
    /// has them]
    #[arg(long, value_parser = ["numpy", "torch", "jax"])]
    framework: Option<String>,
    #[command(flatten)]
    flags: StudyFlags,
}

pub(in crate::cli) fn evaluate(arguments: EvaluateArguments, host: &dyn CommandHost) -> Result {
    let (given, in_run) =
        (&arguments.model, arguments.flags.out_of(&arguments.app).join(&arguments.model));
    let is_in_run = given.file_name() == Some(given.as_os_str()) && in_run.is_file();
    if is_in_run && given.exists() && given.canonicalize().ok() != in_run.canonicalize().ok() {
        let (given, in_run) = (text::path(given), text::path(&in_run));
        let why = format!("there is both {given} and {in_run}: give a whole path");
        return Err(RunError::Invalid(why).into());
    }
    let path = if is_in_run { &in_run } else { given };
    let model = open_model(path, arguments.framework.as_deref(), host)?;
    let as_json = arguments.flags.json;
    let mut run = arguments.flags.open(&arguments.app, arguments.framework.is_none(), host)?;
    match arguments.cross {
        true => print_cross(&run.cross_evaluate(Some(model))?, as_json),
        false => print_scores(&run.evaluate(Some(model))?, as_json),
    }
}

fn line_of(metrics: &Metrics) -> String {
    let metric =
        |(name, value): (&String, &f64)| format!("{} {}", text::line(name), number(*value));
    metrics.iter().map(metric).collect::<Vec<_>>().join("  ")
}

fn print_scores(replies: &Replies, as_json: bool) -> Result {
    let mut scores = Vec::new();
    let single = if replies.has_only_sums()? { Vec::new() } else { replies.clients()? };
    for client in single {
        scores.extend(replies.score(&client)?.map(|score| (client, score.samples, score.metrics)));
    }
    let (samples, metrics) = (replies.samples()?, replies.metrics()?);
    let pooled = replies.pooled()?;
    for (name, metric) in &pooled {
        if let Pooled::Auc(auc) = metric
            && auc.error() > 0.01
        {
            let (name, error) = (text::line(name), number(auc.error()));
            warn!(
                "{name} may be off by {error}, since many scores share a bin: give AUC more bins, unless they are true ties"
            );
        }
    }
    if as_json {
        let pooled = pooled.iter().map(|(name, it)| (name, show::json(&Pooled::to_value(it))));
        let own = scores.iter().map(|(client, _, metrics)| (client, metrics));
        return output::json(&json!({
            "samples": samples,
            "metrics": metrics,
            "pooled": pooled.collect::<BTreeMap<_, _>>(),
            "client_metrics": own.collect::<BTreeMap<_, _>>(),
            "failures": replies.failures()?,
        }));
    }
    scores.push(("(all)".into(), samples, metrics));
    let row = |(client, samples, metrics): &(String, u64, Metrics)| {
        [text::line(client), samples.to_string(), line_of(metrics)]
    };
    output::table(["client", "samples", "metrics"], &[1], scores.iter().map(row));
    Ok(())
}

fn print_cross(table: &CrossEvaluation, as_json: bool) -> Result {
    if as_json {
        return output::json(table);
    }
    let rows = table.iter().flat_map(|(model, scores)| {
        scores
            .iter()
            .map(|(client, metrics)| [text::line(model), text::line(client), line_of(metrics)])
    });
    output::table(["model of", "data of", "metrics"], &[], rows);
    Ok(())
}
