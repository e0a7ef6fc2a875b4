//! Task graphs: sorting, culling, fusing, ordering and running them.
//!
//! A [`Graph`] knows its tasks by number, so keys are hashed once, by whoever numbers them. Nothing
//! here recurses on a graph's depth, and ties are broken by number, never by a hash.

mod chains;
mod execution;
mod fuse;
mod graph;
mod kind;
mod memory;
mod names;
mod order;
mod pace;
mod schedule;
mod tasks;
mod walk;

pub use execution::{Execution, Worker};
pub use fuse::Limits;
pub use graph::{Graph, Id};
pub use kind::Kind;
pub use names::fused_name;
pub use order::Order;
pub use schedule::Schedule;
pub use tasks::{Error, TaskGraph};
pub use walk::Cycle;
