//! `redpoll._native`: converts between Python's objects and the other crates' types.

mod aggregate;
mod app;
mod cli;
mod dask;
mod errors;
mod files;
mod functions;
mod gil;
mod graph;
mod mapper;
mod models;
mod partition;
mod run;
mod runners;
mod sessions;
mod strategy;
mod tensors;
mod updates;
mod values;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        aggregate::{Aggregator, aggregate},
        app::serve,
        cli::cli,
        dask::Host,
        files::{load, save},
        functions::{Manner, current_device, parse_device},
        graph::{
            fuse::{fuse, fuse_nodes},
            plan::Plan,
            serial::{evaluate, evaluate_subgraph},
            structure::{cull, cull_nodes, order, toposort},
            threads::{cores, get},
        },
        mapper::{Mapper, show_store},
        models::HeldModel,
        partition::{dirichlet, iid, shards},
        run::{Run, history},
        runners::Caller,
        sessions::{HeldEndpoint, HeldFunction, HeldModule, ManagerSession, WorkerSession},
        strategy::{HeldUpdates, check_strategy, register_strategy},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
