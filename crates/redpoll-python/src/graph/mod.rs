//! `redpoll.graph`: converts Dask's graphs for `redpoll-graph`, and its answers back.

mod classes;
mod compile;
mod evaluator;
pub(crate) mod fuse;
mod gc;
mod keys;
pub(crate) mod plan;
mod reader;
pub(crate) mod serial;
mod size;
pub(crate) mod structure;
mod subgraph;
pub(crate) mod threads;
