//! Why a run stops.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use redpoll_sys::text;
use redpoll_worker::Fault;

/// Whose failure it is when `test` fails.
pub(crate) const COORDINATOR: &str = "coordinator";

/// Why a run stopped. The rounds that it had committed are still in its folder.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is not valid, or does not suit the app.
    #[error("{0}")]
    Invalid(String),
    /// The run can't be resumed from what its folder holds.
    #[error("cannot resume the run in {}: {reason}", text::path(out))]
    #[non_exhaustive]
    CannotResume {
        /// The folder.
        out: PathBuf,
        /// What does not match.
        reason: String,
    },
    /// Another run is using the folder.
    #[error("another run is using {}: wait for it, or choose another folder", text::path(.0))]
    InUse(PathBuf),
    /// Too few clients succeeded.
    #[error(transparent)]
    RoundFailed(#[from] RoundFailed),
    /// One more release would exceed the run's privacy budget, or that of workers which it needs.
    #[error("{0}")]
    BudgetSpent(String),
    /// The replies of a call have no sum, as when they are text.
    #[error("{0}")]
    NoSum(String),
    /// A hook failed on the coordinator.
    #[error("the app's {hook} failed: {fault}")]
    #[non_exhaustive]
    Hook {
        /// The hook's name.
        hook: &'static str,
        /// What the hook raised or returned as its error.
        fault: Fault,
    },
    /// The updates could not be combined.
    #[error(transparent)]
    Aggregate(#[from] redpoll_aggregate::Error),
    /// The runner could not go on.
    #[error(transparent)]
    Runner(#[from] redpoll_runner::Error),
    /// A file could not be read or written.
    #[error(transparent)]
    Data(#[from] redpoll_sys::Error),
}

impl Error {
    /// The failure of `hook`. If the hook has only passed on an error of its `Server`, that error is
    /// given.
    pub(crate) fn of_hook(hook: &'static str, mut fault: Fault) -> Self {
        match fault.original.take().map(|error| error.downcast::<Self>()) {
            Some(Ok(error)) => *error,
            other => {
                Self::Hook { hook, fault: Fault { original: other.and_then(Result::err), ..fault } }
            }
        }
    }
}

impl From<redpoll_privacy::Error> for Error {
    fn from(error: redpoll_privacy::Error) -> Self {
        match error {
            redpoll_privacy::Error::BudgetSpent(why) => {
                Self::BudgetSpent(format!("the privacy budget is spent: {why}"))
            }
            redpoll_privacy::Error::Data(error) => Self::Data(error),
            other => Self::Invalid(other.to_string()),
        }
    }
}

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A round, or a call outside of one, that ended without enough replies.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RoundFailed {
    /// The round's number.
    pub round: u64,
    /// Why the replies were not enough.
    pub reason: String,
    /// Each failed client's cause.
    pub failures: BTreeMap<String, String>,
    /// What has failed, such as "round 3" or "the query describe".
    pub(crate) subject: String,
}

impl RoundFailed {
    /// What has failed and why, without the clients' causes.
    pub(crate) fn headline(&self) -> String {
        format!("{} failed: {}", self.subject, self.reason)
    }
}

impl fmt::Display for RoundFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.headline(), describe_failures(&self.failures))
    }
}

impl std::error::Error for RoundFailed {}

/// Indented lines that give each cause once, under the clients that had it.
pub(crate) fn describe_failures(failures: &BTreeMap<String, String>) -> String {
    const MOST_CAUSES: usize = 10;
    let mut by_cause = BTreeMap::<&str, Vec<&str>>::new();
    for (client, cause) in failures {
        by_cause.entry(cause).or_default().push(client);
    }
    let mut groups: Vec<_> = by_cause.into_iter().collect();
    groups.sort_by_key(|(_, clients)| text::name_order(clients[0]));
    let mut lines = String::new();
    for (cause, clients) in groups.iter().take(MOST_CAUSES) {
        let who = match clients.as_slice() {
            [COORDINATOR] => COORDINATOR.to_owned(),
            _ => clients_named(clients),
        };
        lines += &format!("\n  {who}: {}", text::block(cause).replace('\n', "\n    "));
    }
    let others: usize = groups.iter().skip(MOST_CAUSES).map(|(_, clients)| clients.len()).sum();
    if others > 0 {
        lines += &format!("\n  (and {others} more)");
    }
    lines
}

/// "client a", "7 clients (a, b, c, d, e, ...)".
pub(crate) fn clients_named<S: AsRef<str>>(clients: &[S]) -> String {
    match clients {
        [client] => format!("client {}", text::line(client.as_ref())),
        _ => format!("{} clients ({})", clients.len(), text::some_of(clients)),
    }
}
