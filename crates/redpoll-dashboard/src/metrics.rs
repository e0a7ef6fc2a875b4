//! What Prometheus scrapes. `docs/dashboard.md` lists it.

use std::collections::BTreeMap;

use prometheus::{Gauge, GaugeVec, Opts, Registry, Result, TextEncoder};
use redpoll_aggregate::metrics::first_metrics;
use redpoll_fleet::Summary;
use redpoll_run::watch::{Record, RunOverview};

use crate::page_data::MAX_METRICS;

fn last(run: &RunOverview) -> Option<&Record> {
    run.last.as_ref().ok()?.as_ref()
}

/// The count with this `name` in the run's last round, unless privacy withholds it.
fn count(run: &RunOverview, name: &str) -> Option<f64> {
    last(run)?.counts().find(|(found, _)| *found == name).map(|(_, value)| value)
}

struct Gauges(Registry);

impl Gauges {
    fn family(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        let family = GaugeVec::new(Opts::new(name, help).namespace("redpoll"), labels)?;
        self.0.register(Box::new(family.clone())).map(|()| family)
    }

    fn one(&self, name: &str, help: &str) -> Result<Gauge> {
        Ok(self.family(name, help, &[])?.with_label_values::<&str>(&[]))
    }

    fn add_runs(&self, runs: &BTreeMap<String, RunOverview>) -> Result<()> {
        type Field = fn(&RunOverview) -> Option<f64>;
        let fields: [(&str, &str, Field); 12] = [
            ("run_live", "Whether the run is running.", |run| Some(run.live.is_some().into())),
            ("run_round", "The last committed round.", |run| Some(last(run)?.round as f64)),
            ("run_last_round", "The round that it is to reach.", |run| {
                Some(run.last_round? as f64)
            }),
            ("run_epsilon", "The epsilon that it has spent.", |run| run.epsilon),
            ("run_epsilon_budget", "The most epsilon that it may spend.", |run| run.epsilon_budget),
            ("round_timestamp_seconds", "When the last round was committed.", |run| {
                last(run).filter(|last| !last.is_private()).map(|last| last.time)
            }),
            ("round_duration_seconds", "How long it took.", |run| count(run, "seconds")),
            ("round_clients", "The clients whose updates it combined.", |run| {
                count(run, "clients")
            }),
            ("round_samples", "The samples of those updates.", |run| count(run, "samples")),
            ("round_failures", "The clients that failed in it.", |run| count(run, "failures")),
            ("round_up_bytes", "The bytes that clients sent in it.", |run| count(run, "bytes_up")),
            ("round_down_bytes", "The bytes that they were sent.", |run| count(run, "bytes_down")),
        ];
        for (name, help, field) in fields {
            let family = self.family(name, help, &["run"])?;
            for (run, value) in runs.iter().filter_map(|(name, run)| Some((name, field(run)?))) {
                family.with_label_values(&[run]).set(value);
            }
        }
        let states =
            self.family("run_state", "1 for the state that the run is in.", &["run", "state"])?;
        let metrics =
            self.family("round_metric", "The last round's metrics.", &["run", "metric"])?;
        for (name, run) in runs {
            let state = serde_json::json!(run.state);
            states.with_label_values(&[name, state.as_str().unwrap_or_default()]).set(1.0);
            let own = last(run).into_iter().flat_map(|it| first_metrics(&it.metrics, MAX_METRICS));
            own.for_each(|(metric, value)| metrics.with_label_values(&[name, metric]).set(*value));
        }
        Ok(())
    }

    fn add_fleet(&self, summary: &Summary) -> Result<()> {
        let mut kinds = BTreeMap::<&str, [u32; 2]>::new();
        for worker in &summary.workers {
            let kind = worker.profile.as_ref().map_or("", |profile| &profile.kind);
            kinds.entry(kind).or_default()[usize::from(worker.leased)] += 1;
        }
        let workers = self.family("workers", "The connected workers.", &["kind", "state"])?;
        for (kind, counts) in kinds {
            for (state, count) in ["free", "leased"].into_iter().zip(counts) {
                workers.with_label_values(&[kind, state]).set(count.into());
            }
        }
        self.one("workers_offline", "The known workers that are not connected.")?
            .set(summary.offline.len() as f64);
        self.one("requests_waiting", "The requests that have no worker yet.")?
            .set(summary.waiting.len() as f64);
        let longest = summary.waiting.iter().map(|request| request.seconds).fold(0.0, f64::max);
        self.one("longest_wait_seconds", "How long the oldest of them has waited.")?.set(longest);
        Ok(())
    }
}

pub(crate) fn text(
    runs: &BTreeMap<String, RunOverview>,
    fleet: Option<redpoll_fleet::Result<Summary>>,
) -> Result<String> {
    let gauges = Gauges(Registry::new());
    gauges.add_runs(runs)?;
    if let Some(fleet) = fleet {
        gauges.one("manager_up", "Whether the manager answers.")?.set(fleet.is_ok().into());
        fleet.iter().try_for_each(|summary| gauges.add_fleet(summary))?;
    }
    TextEncoder::new().encode_to_string(&gauges.0.gather())
}
