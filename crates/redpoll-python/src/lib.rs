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
mod held_metric;
mod mapper;
mod metrics;
mod model_reader;
mod models;
mod partition;
mod privacy;
mod python_types;
mod round;
mod run;
mod runners;
mod server;
mod sessions;
mod signals;
mod strategy;
mod tensors;
mod updates;
mod value_writer;
mod values;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        aggregate::{PyAggregator, aggregate},
        app::serve,
        cli::cli,
        dask::{PyHost, PyLiveHosts, PyTransferLock},
        files::{load, save},
        functions::{CallOptions, current_device, parse_device},
        graph::{
            fuse::{fuse, fuse_nodes},
            plan::StepwiseSchedule,
            serial::{evaluate, evaluate_subgraph},
            structure::{cull, cull_nodes, order, toposort},
            threads::{cores, get},
        },
        held_metric::HeldMetric,
        mapper::{PyMapper, show_store},
        metrics::PyMetrics,
        models::HeldModel,
        partition::{dirichlet, iid, shards},
        privacy::{PyPrivateSteps, PyPrivateTraining, privacy_epsilon, privacy_noise},
        run::{PyRun, history},
        runners::PyCaller,
        server::{PyReplies, PyServer, PyServerStart},
        sessions::{HeldEndpoint, HeldFunction, HeldModule, PyManagerSession, PyWorkerSession},
        strategy::{HeldUpdates, check_strategy, register_strategy, strategy_default},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
