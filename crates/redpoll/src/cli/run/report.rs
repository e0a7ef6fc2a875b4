//! Plays a run's rounds, with a line for each and a progress bar.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use redpoll_aggregate::metrics::first_metrics;
use redpoll_sys::text;
use tracing::{info, warn};

use crate::cli::Result;
use crate::cli::log::is_json;
use crate::cli::output::{counted, number};
use crate::{Round, Run};

/// The most metrics in a round's line of text. The history has them all.
const MOST_SHOWN: usize = 40;

pub(super) fn play(run: &mut Run, last: u64) -> Result {
    // indicatif draws the bar only on a terminal.
    let bar =
        ProgressBar::new(last).with_position(run.round()).with_finish(ProgressFinish::AndClear);
    bar.set_style(ProgressStyle::with_template(
        "{bar:30} {pos}/{len} rounds  {elapsed}, {eta} left  {wide_msg}",
    )?);
    bar.reset_eta();
    if is_json() {
        bar.set_draw_target(ProgressDrawTarget::hidden());
    }
    crate::cli::output::print_above(&bar);
    run.on_warning(|warning| warn!("{warning}"));
    if !bar.is_hidden() {
        let bar = bar.clone();
        bar.enable_steady_tick(Duration::from_millis(200));
        run.on_progress(move |at| {
            bar.set_message(format!("{} {}/{} clients", at.phase.name(), at.done, at.calls))
        });
    }
    for round in run.rounds(last) {
        let round = round?;
        bar.set_position(round.number);
        show(&round, &format!("/{last}"));
    }
    bar.finish_and_clear();
    Ok(())
}

pub(super) fn show(round: &Round, after_number: &str) {
    let metric =
        |(name, value): (&String, &f64)| format!("  {} {}", text::line(name), number(*value));
    let mut metrics: String =
        first_metrics(&round.metrics, MOST_SHOWN).into_iter().map(metric).collect();
    if let more @ 1.. = round.metrics.len().saturating_sub(MOST_SHOWN) {
        metrics += &format!("  (and {more} more)");
    }
    let clients = round.replying_clients();
    let (count, seconds) = (counted(clients, "client"), round.seconds);
    let clock = round.clock.map_or(String::new(), |clock| format!("  clock {} s", number(clock)));
    let Round { number, samples, metrics: named, failures, .. } = round;
    info!(
        round = number,
        seconds,
        clock = round.clock,
        clients,
        failures = failures.len(),
        samples,
        json.metrics = is_json().then(|| serde_json::json!(named).to_string()),
        "round {number}{after_number}  {count}  {seconds:.2} s{clock}{metrics}"
    );
    round.warnings().iter().for_each(|warning| warn!("{warning}"));
}
