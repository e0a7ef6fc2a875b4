//! Enforces a site's privacy terms on a real worker, outside the app's process.
//!
//! `admit` lets a call reach its hook, and `release` turns the hook's answer into what may leave. The
//! `phases` that follow a ticket need no hook. What must outlast a kill is in the `journal` and in the
//! `ledger_file`, and is synced before the message that depends on it.

mod admit;
mod journal;
pub mod keys;
pub mod ledger_file;
mod phases;
mod release;
mod site;

pub(crate) use admit::Admission;
pub(crate) use site::{Guard, GuardError};
