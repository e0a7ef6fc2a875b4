//! Task graphs: sorting, culling, fusing, ordering and running them.
//!
//! A [`Graph`] knows its tasks by number, so keys are hashed once, when the tasks are numbered. Nothing
//! here recurses on a graph's depth, and ties are broken by number, never by a hash.

mod chains;
mod execution;
mod fuse;
mod graph;
mod kind;
mod memory;
mod names;
mod order;
mod schedule;
mod task_graph;
mod throttle;
mod walk;

pub use execution::{Execution, ExecutionThread};
pub use fuse::FuseLimits;
pub use graph::{Graph, TaskId};
pub use kind::TaskKind;
pub use names::fused_name;
pub use order::TaskOrder;
pub use schedule::Schedule;
pub use task_graph::{Error, TaskGraph};
pub use walk::Cycle;
