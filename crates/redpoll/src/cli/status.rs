//! `redpoll status`: shows a manager's workers, leases and waiting requests.

use redpoll_sys::text;
use tracing::info;

use super::Result;
use super::network::ManagerFlags;
use super::output::{counted, json, size, table, time};
use crate::Summary;

#[derive(clap::Args)]
pub(super) struct StatusArguments {
    #[command(flatten)]
    manager: ManagerFlags,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: StatusArguments) -> Result {
    let summary = arguments.manager.connect()?.summary()?;
    if arguments.json {
        return json(&summary);
    }
    let Summary { workers, leases, waiting, offline, .. } = summary;
    let (count, leased) =
        (counted(workers.len(), "worker"), workers.iter().filter(|w| w.leased).count());
    info!("{count}, {leased} leased; {} waiting", counted(waiting.len(), "request"));
    let workers = workers.into_iter().map(|worker| {
        let profile = worker.profile.unwrap_or_default();
        [
            text::line(&profile.name),
            text::line(&profile.kind),
            if worker.leased { "leased" } else { "free" }.into(),
            text::first_of(&profile.devices, 9),
            profile.cores.to_string(),
            size(profile.memory as usize),
            text::line(&worker.address),
            time(worker.seconds),
        ]
    });
    section(
        ["worker", "kind", "state", "devices", "cores", "memory", "from", "for"],
        &[4, 5, 7],
        workers,
    );
    let leases = leases.into_iter().map(|lease| {
        let left = lease.seconds_left.map(time).unwrap_or_default();
        [text::line(&lease.worker), text::line(&lease.user), time(lease.seconds), left]
    });
    section(["lease on", "user", "for", "left"], &[2, 3], leases);
    let waiting = waiting.into_iter().map(|request| {
        let wanted = if request.wanted.is_empty() {
            "any worker".into()
        } else {
            text::line(&request.wanted)
        };
        let (user, reason) = (text::line(&request.user), text::line(&request.reason));
        [wanted, user, request.priority.to_string(), time(request.seconds), reason]
    });
    section(["request for", "user", "priority", "for", "why it waits"], &[2, 3], waiting);
    if !offline.is_empty() {
        info!("\n{} offline: {}", counted(offline.len(), "worker"), text::first_of(&offline, 20));
    }
    Ok(())
}

fn section<const N: usize>(
    header: [&str; N],
    numeric: &[usize],
    rows: impl ExactSizeIterator<Item = [String; N]>,
) {
    if rows.len() > 0 {
        info!("");
        table(header, numeric, rows);
    }
}
