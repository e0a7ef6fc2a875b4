//! Runs the rounds, with a line for each and a progress bar.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use redpoll_aggregate::metrics::first_metrics;
use redpoll_sys::text;
use tracing::{info, warn};

use crate::cli::Result;
use crate::cli::log::is_json;
use crate::cli::output::{self, counted};
use crate::cli::report::rounded_up;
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
    output::print_above(&bar);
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

pub(super) fn show_terms(run: &Run) {
    let terms = run.terms();
    if terms.any() {
        let calibrated = terms.privacy.as_ref().filter(|it| it.rounds.is_some());
        let noise = calibrated
            .map_or(String::new(), |it| format!(": the noise multiplier is {}", it.noise));
        info!("the run has {terms}{noise}");
    }
}

pub(super) fn show(round: &Round, after_number: &str) {
    let metric = |(name, value): (&String, &f64)| {
        format!("  {} {}", text::line(name), output::number(*value))
    };
    let mut metrics: String =
        first_metrics(&round.metrics, MOST_SHOWN).into_iter().map(metric).collect();
    if let more @ 1.. = round.metrics.len().saturating_sub(MOST_SHOWN) {
        metrics += &format!("  (and {more} more)");
    }
    let (number, epsilon) = (round.number, round.epsilon);
    let spent = epsilon.map_or(String::new(), |it| format!("  epsilon {}", rounded_up(it)));
    let named = is_json().then(|| serde_json::json!(round.metrics).to_string());
    if round.is_private {
        info!(
            round = number,
            epsilon,
            json.metrics = named,
            "round {number}{after_number}{spent}{metrics}"
        );
        return round.warnings().iter().for_each(|warning| warn!("{warning}"));
    }
    let clients = round.replying_clients();
    let noun = if round.staleness.is_empty() { "client" } else { "update" };
    let (count, seconds) = (counted(clients, noun), round.seconds);
    let clock =
        round.clock.map_or(String::new(), |clock| format!("  clock {} s", output::number(clock)));
    let Round { samples, failures, bytes_up, bytes_down, .. } = round;
    let [up, down] = [bytes_up, bytes_down].map(|bytes| output::size(*bytes as usize));
    let traffic =
        if round.is_compressed { format!("  up {up}  down {down}") } else { String::new() };
    info!(
        round = number,
        seconds,
        clock = round.clock,
        clients,
        failures = failures.len(),
        samples,
        bytes_up,
        bytes_down,
        epsilon,
        json.metrics = named,
        "round {number}{after_number}  {count}  {seconds:.2} s{clock}{traffic}{spent}{metrics}"
    );
    round.warnings().iter().for_each(|warning| warn!("{warning}"));
}
