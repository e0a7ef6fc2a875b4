//! What this release's workers can do that the first release's can't.
//!
//! A worker announces these names, in its profile or in its claim in a store. An older worker ignores
//! what it does not know in a request, so a run that needs a capability must not call one without it.

use redpoll_sys::text;

use crate::client::details::{CUSTOM_EVALUATE, CUSTOM_TRAIN, QUERY};

/// The worker keeps a client's state in the slot that the run names, and stamps it.
const STATE_SLOTS: &str = "state-slots";
/// The worker seeds the hooks' generators from secret entropy when the run's opening asks for that.
pub const SECRET_SEED: &str = "secret-seed";
/// The worker answers queries, and takes extras, models of any shape or form, and several calls in a round.
pub const CUSTOM_CALLS: &str = "custom-calls";
/// The worker applies a run's privacy terms: it masks its replies, and adds noise to them.
pub const PRIVACY: &str = "privacy";
/// The worker says which code it runs, can take shipped apps, and answers `check`.
pub const SITES: &str = "sites";

/// The worker compresses its updates when a call asks for that.
pub const COMPRESS: &str = "compress";

/// The worker goes on with a call and its transfers after its line is cut, and keeps the last model.
pub const RESUME: &str = "resume";

/// The capabilities of this release.
pub fn own() -> Vec<String> {
    [STATE_SLOTS, SECRET_SEED, CUSTOM_CALLS, PRIVACY, SITES, COMPRESS, RESUME]
        .map(String::from)
        .into()
}

/// The capabilities without which a worker is not sent a call of `function`. It may serve the rest of
/// the run all the same.
pub fn needed_for(function: &str) -> &'static [&'static str] {
    match function {
        CUSTOM_TRAIN | CUSTOM_EVALUATE | QUERY => &[CUSTOM_CALLS],
        crate::CHECK => &[SITES],
        _ => &[],
    }
}

/// Why a worker that has `announced` these can't serve a run with such `needs`.
pub fn shortfall(needs: &[&str], announced: &[String]) -> Option<String> {
    let is_lacking = |need: &&&str| !announced.iter().any(|name| name == **need);
    let lacking: Vec<_> = needs.iter().filter(is_lacking).collect();
    (!lacking.is_empty()).then(|| {
        let lacking = text::some_of(&lacking);
        format!("the run needs {lacking}, which its Redpoll lacks: upgrade it, and its manager")
    })
}
