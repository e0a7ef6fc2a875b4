//! The long-lived process in which users' code runs, and the supervisor that keeps it.
//!
//! The two talk over a socket that is the child's standard input. Large values travel in files.

mod channel;
mod launch;
mod messages;
mod process;
mod ranks;
mod serve;
mod staged;
mod supervisor;
mod tree;

pub use launch::{Code, Launch, Program, check_processes, check_threads, hash_seed};
pub use messages::ChildInput;
pub(crate) use serve::is_unprepared_child;
pub use serve::{refuse_while_loading, serve};
pub use staged::StagedValue;
pub use supervisor::{Activity, IsWanted, LOOK, Supervisor};
