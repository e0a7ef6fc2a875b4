//! What a worker's report says of the runs that it has served.

use redpoll_worker::WorkerPolicy;
use redpoll_worker::served_runs::{ServedRun, ServedWith};
use serde_json::{Value as Json, json};

use super::provenance::describe_app;
use super::show::section;
use crate::cli::output::{counted, date};

pub(super) fn json(run: &ServedRun) -> Json {
    let period = |(since, with): &(f64, ServedWith)| {
        let config: Json = serde_json::from_str(&with.config).unwrap_or_default();
        json!({"since": since, "app": with.app, "shipped": with.is_shipped, "config": config, "policy": with.policy})
    };
    let served: Vec<_> = run.served_with.iter().map(period).collect();
    json!({"id": run.id, "served": served, "counted_trainings": run.trainings, "delivered": run.delivered})
}

fn describe_policy(policy: &WorkerPolicy) -> String {
    let list = |flag, names: &Option<Vec<String>>| {
        Some(format!("--{flag} {:?}", names.as_ref()?.join(",")))
    };
    let flags = [
        list("allow-config", &policy.allow_config),
        list("allow-queries", &policy.allow_queries),
        policy.min_samples.map(|count| format!("--min-samples {count}")),
        policy.max_rounds.map(|count| format!("--max-rounds {count}")),
    ];
    let flags: Vec<_> = flags.into_iter().flatten().collect();
    if flags.is_empty() { "none".into() } else { flags.join(" ") }
}

pub(super) fn text(runs: &[ServedRun]) -> String {
    let run_section = |run: &ServedRun| {
        let mut lines = vec![format!("id         {}", run.id)];
        for (since, with) in &run.served_with {
            let source = if with.is_shipped { "shipped and approved" } else { "the site's own" };
            lines.push(format!("since      {}", date(*since)));
            lines.push(format!("  code     {}; {source}", describe_app(&with.app)));
            lines.push(format!("  config   {}", with.config));
            lines.push(format!("  policy   {}", describe_policy(&with.policy)));
        }
        let trainings = counted(run.trainings, "time");
        lines.extend(
            (run.trainings > 0).then(|| format!("trained    {trainings} under --max-rounds")),
        );
        let model = run.delivered.as_ref();
        lines.extend(model.map(|it| {
            format!("model      of round {}, sha256 {}, saved as {}", it.round, it.sha256, it.path)
        }));
        section("Run", lines)
    };
    if runs.is_empty() { section("Runs", []) } else { runs.iter().map(run_section).collect() }
}
