//! A report's privacy as text.

use redpoll_privacy::accounting::Charge;
use redpoll_sys::text;

use super::facts::{BudgetReport, PrivacyReport};
use crate::Unit;
use crate::cli::output::counted;

/// `epsilon` with four decimals, never rounded down.
pub(in crate::cli) fn rounded_up(epsilon: f64) -> String {
    format!("{:.4}", (epsilon * 1e4).ceil() / 1e4)
}

/// A heading, and its `lines` with their control characters escaped.
pub(super) fn section(title: &str, lines: impl IntoIterator<Item = String>) -> String {
    let lines: String =
        lines.into_iter().map(|line| format!("\n  {}", text::visible(&line))).collect();
    format!("\n{title}{}\n", if lines.is_empty() { "\n  nothing" } else { &lines })
}

fn budget(it: &BudgetReport) -> String {
    let (protects, release) = match it.unit {
        Unit::Client => ("all of one client's data", "release"),
        _ => ("one record, added or removed", "step"),
    };
    let allowed = it.epsilon_allowed.map_or(", with no limit".into(), |most| format!(" of {most}"));
    let mut lines = vec![
        format!("unit       {}: {protects}", it.unit),
        format!("trusted    {}", it.trusted),
        format!("epsilon    {} spent{allowed}", rounded_up(it.epsilon_spent)),
        format!("delta      {:e}", it.delta),
    ];
    let auto = if it.clip_is_auto { ", following the median norm" } else { "" };
    lines.extend(it.clip.map(|clip| format!("clip       {clip}{auto}")));
    lines.extend(it.releases.iter().map(|Charge { noise, rate, count }| {
        let sampling =
            if *rate < 1.0 { format!("Poisson sampling at {rate}") } else { "no sampling".into() };
        format!("noise      multiplier {noise} in {}, with {sampling}", counted(*count, release))
    }));
    lines.push("To recompute epsilon in Python:".into());
    lines.extend(it.dp_accounting.lines().map(|line| format!("    {line}")));
    let name =
        it.name.as_deref().map_or(String::new(), |name| format!(", budget {}", text::line(name)));
    section(&format!("Differential privacy{name}"), lines)
}

pub(super) fn text(report: &PrivacyReport) -> String {
    let (terms, keys) = match report.peers_are_verified {
        None => ("terms", "as the coordinator has seen them"),
        Some(true) => ("demands", "from --peers"),
        Some(false) => ("demands", "pinned when they were first seen"),
    };
    let mut secure = vec![format!("{terms:10} {}", report.secure.as_deref().unwrap_or("none"))];
    secure.extend((!report.peers.is_empty()).then(|| format!("keys       {keys}:")));
    secure.extend(report.peers.iter().map(|(name, key)| format!("    {name} {key}")));
    let mut shown = section("Secure aggregation", secure);
    shown.extend(report.budgets.iter().map(budget));
    if report.budgets.is_empty() {
        let none = match report.peers_are_verified {
            None => {
                "none that the run knows of. Under --secure, sites don't tell it what they spend through ctx.private: see each worker's report"
            }
            Some(_) => "none",
        };
        shown += &section("Differential privacy", [none.into()]);
    }
    for total in &report.totals {
        let line =
            format!("epsilon {} at delta {:e}", rounded_up(total.epsilon_spent), total.delta);
        shown += &section(&format!("All budgets for a {} together", total.unit), [line]);
    }
    let exception =
        report.allow_unnoised.then(|| "(--allow-unnoised lets evaluate and queries out)".into());
    shown += &section("Left without noise", report.without_noise.iter().cloned().chain(exception));
    shown += &section("Not covered", report.not_covered.iter().map(|it| it.to_string()));
    shown.trim_end().into()
}
