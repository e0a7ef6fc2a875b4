//! What Prometheus scrapes. `docs/operations.md` lists it.

use std::collections::BTreeMap;

use prometheus::{Gauge, GaugeVec, Opts, Registry, Result, TextEncoder};
use redpoll_aggregate::metrics::first_metrics;
use redpoll_fleet::Summary;
use redpoll_run::watch::Record;

use crate::runs::{MAX_METRICS, RunOverview, unless_private};

struct Gauges(Registry);

impl Gauges {
    fn family(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        let family = GaugeVec::new(Opts::new(name, help).namespace("redpoll"), labels)?;
        self.0.register(Box::new(family.clone())).map(|()| family)
    }

    fn one(&self, name: &str, help: &str) -> Result<Gauge> {
        Ok(self.family(name, help, &[])?.with_label_values::<&str>(&[]))
    }

    fn add_runs(&self, runs: &[RunOverview]) -> Result<()> {
        type Field = fn(&Record) -> f64;
        let fields: [(&str, &str, Field); 6] = [
            ("run_round", "The last committed round.", |last| last.round as f64),
            ("round_timestamp_seconds", "When it was committed.", |last| last.time),
            ("round_duration_seconds", "How long it took.", |last| last.seconds),
            ("round_clients", "The clients whose updates it combined.", |last| last.clients as f64),
            ("round_samples", "The samples of those updates.", |last| last.samples as f64),
            ("round_failures", "The clients that failed in it.", |last| last.failures as f64),
        ];
        let lasts =
            || runs.iter().filter_map(|run| Some((&run.name, run.last.as_ref().ok()?.as_ref()?)));
        for (name, help, field) in fields {
            let family = self.family(name, help, &["run"])?;
            let known =
                lasts().filter(|(_, last)| name == "run_round" || unless_private(last).is_some());
            known.for_each(|(run, last)| family.with_label_values(&[run]).set(field(last)));
        }
        let epsilon = self.family("run_epsilon", "The epsilon that it has spent.", &["run"])?;
        for (run, spent) in lasts().filter_map(|(run, last)| Some((run, last.epsilon?))) {
            epsilon.with_label_values(&[run]).set(spent);
        }
        let metrics = self.family("round_metric", "Its metrics.", &["run", "metric"])?;
        for (run, last) in lasts() {
            for (name, value) in first_metrics(&last.metrics, MAX_METRICS) {
                metrics.with_label_values(&[run, name]).set(*value);
            }
        }
        let live = self.family("run_live", "Whether the run is playing its rounds.", &["run"])?;
        runs.iter()
            .for_each(|run| live.with_label_values(&[&run.name]).set(run.live.is_some().into()));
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
    runs: &[RunOverview],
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
