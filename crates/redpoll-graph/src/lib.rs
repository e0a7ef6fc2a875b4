//! Task graphs: sorting, culling, fusing, ordering and running them.
//!
//! A [`Graph`] knows its tasks by number, so keys are hashed once, when the tasks are numbered.
//! Nothing here recurses on a graph's depth, and ties are broken by number, never by a hash.
//!
//! [`TaskGraph`] runs Rust's closures. A binding runs the graphs of another language by
//! implementing [`ExprReader`], [`Evaluator`] and [`ExecutionThread`].

mod chains;
mod execution;
mod expr;
mod fuse;
mod graph;
mod keys;
mod memory;
mod order;
mod program;
mod schedule;
mod serial;
mod size;
mod task_graph;
mod throttle;
mod walk;

pub use execution::{Execution, ExecutionThread, input_of};
pub use expr::{
    ExprForm, ExprReader, ExprStack, Fusion, MentionFinder, Sequence, reach, search_limit,
};
pub use fuse::FuseLimits;
pub use graph::{Graph, TaskId};
pub use keys::{KeyHash, KeySorter, KeyTable, TaskKind, fused_name};
pub use order::TaskOrder;
pub use program::{CompiledGraph, Evaluator, Instruction, Programs, ScheduleError};
pub use schedule::Schedule;
pub use size::{ValueContents, estimate_size};
pub use task_graph::{Error, TaskGraph};
pub use walk::Cycle;
