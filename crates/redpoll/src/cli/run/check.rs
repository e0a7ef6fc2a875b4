//! `redpoll run --check`: prints how far each client has got.

use redpoll_sys::text;
use redpoll_worker::apps::short_digest;

use crate::ClientCheck;
use crate::cli::Result;
use crate::cli::output::{self, counted};

/// Fails if any client is not ready, so that a script can tell.
pub(super) fn show(clients: &[ClientCheck]) -> Result {
    let name = |it: &ClientCheck| it.client.as_deref().map_or("(others)".into(), text::line);
    let row = |it: &ClientCheck| {
        let steps = [Some(it.is_there), it.has_code, it.accepts_terms, it.sets_up];
        let [there, code, terms, setup] =
            steps.map(|step| step.map_or("-", |yes| if yes { "yes" } else { "no" }).into());
        [
            name(it),
            there,
            code,
            terms,
            setup,
            it.digest.as_deref().map(short_digest).unwrap_or_default(),
        ]
    };
    output::table(
        ["client", "there", "code", "terms", "setup", "digest"],
        &[],
        clients.iter().map(row),
    );
    let problem = |it: &ClientCheck| {
        Some(format!("\n  {}: {}", name(it), it.problem.as_ref()?.replace('\n', "\n    ")))
    };
    match clients.iter().filter_map(problem).collect::<String>() {
        none if none.is_empty() => {
            output::print(format!("ready: {}", counted(clients.len(), "client")))
        }
        problems => return Err(format!("not all clients are ready:{problems}").into()),
    }
    Ok(())
}
