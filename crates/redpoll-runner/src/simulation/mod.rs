//! What simulations share, on this machine and on a cluster.

mod process;
mod start_times;

pub(crate) use process::{ClientProcess, ProcessEvent};
pub(crate) use start_times::{StartTimes, overdue_notice};
