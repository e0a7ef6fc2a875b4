//! Federated learning and computing for fleets of devices.
//!
//! This is the only crate of the workspace whose API is promised, and only what these pages show. That
//! leaves out the traits of `prost` and `tonic` on its types. [`Dict`] is of `indexmap` 2, and [`struct@f16`]
//! of `half` 2.
//!
//! # Combining models
//!
//! [`aggregate`] borrows all of a round's updates. An [`Aggregator`] takes them as they come, and
//! keeps a server optimiser's state from round to round.
//!
//! ```
//! use redpoll::{Model, Strategy, Tensor, Update};
//!
//! let model = |x: f32| Model::new([("weight", Tensor::new(&[2], vec![x, -x])?)]);
//! let updates = [Update::new(model(1.0)?, 120), Update::new(model(6.0)?, 80)];
//!
//! let mean = redpoll::aggregate(&updates, "fedavg".parse::<Strategy>()?)?;
//! assert_eq!(mean.samples, 200);
//! assert_eq!(mean.model.get("weight").unwrap().to_vec::<f32>()?, [3.0, -3.0]);
//! # Ok::<(), redpoll::UserError>(())
//! ```
//!
//! # Sharing values
//!
//! Devices that open a [`Mapper`] of one name, in one directory or Redis, see each other's values.
//!
//! ```
//! use redpoll::{Mapper, Op, Value};
//!
//! # let folder = tempfile::tempdir()?;
//! # let store = folder.path();
//! Mapper::new("visits", store)?.with_key("north")?.map(&Value::Int(120))?;
//! Mapper::new("visits", store)?.with_key("south")?.map(&Value::Int(80))?;
//! assert_eq!(Mapper::new("visits", store)?.reduce(Op::Sum, None)?, Value::Int(200));
//! # Ok::<(), redpoll::UserError>(())
//! ```
//!
//! # Training
//!
//! A [`Run`] calls an [`App`]'s hooks through a [`Runner`], and commits each round to a folder.
//! `examples/line.rs` is a whole program, with worker processes.
//!
//! ```
//! use redpoll::{App, LocalRunner, Model, Roster, Run, Settings, Tensor, Update};
//!
//! let scalar = |x: f64| Model::new([("x", Tensor::new(&[], vec![x])?)]);
//! let app = App::new("1").init(move |_| Ok(scalar(0.0)?)).train(move |model, ctx| {
//!     let x = model.get("x").ok_or("no x")?.to_f64()?[0];
//!     Ok(Some(Update::new(scalar(x + ctx.index.unwrap_or(0) as f64)?, 10)))
//! });
//!
//! let mut run = Run::new(app, Settings::new(Roster::Count(3)), LocalRunner::default().workers(0))?;
//! for round in run.rounds(5) {
//!     println!("{:?}", round?.metrics);
//! }
//! assert_eq!(run.model(), &scalar(5.0)?);
//! # Ok::<(), redpoll::UserError>(())
//! ```
//!
//! # Your own round, and queries
//!
//! [`AppRound::round`] gives an app a round of its own, which calls clients through a [`Server`]. A query
//! can also be asked outside of rounds. `examples/scaffold.rs` is a whole program.
//!
//! ```
//! use redpoll::metrics::{Moments, Pooled};
//! use redpoll::{App, LocalRunner, Roster, Run, Settings, Value};
//!
//! let app = App::new("1").query("ages", |_, ctx| {
//!     let ages = [[30.0, 40.0], [50.0, 80.0]][ctx.index.unwrap_or(0)];
//!     Ok(Moments::new(&ages).into())
//! });
//!
//! let mut run = Run::new(app, Settings::new(Roster::Count(2)), LocalRunner::default().workers(0))?;
//! let ages = Pooled::from_value(run.ask("ages", Value::None)?.sum()?)?;
//! assert_eq!(ages.headline(), 50.0);
//! # Ok::<(), redpoll::UserError>(())
//! ```
//!
//! # Privacy
//!
//! With [`Secure`] the coordinator learns only sums, and with [`Privacy`] those have noise. A [`Worker`]
//! can demand either.
//!
//! ```
//! use redpoll::{App, LocalRunner, Model, Roster, Run, RunError, Secure, Settings, Tensor, Update};
//!
//! let scalar = |x: f64| Model::new([("x", Tensor::new(&[], vec![x])?)]);
//! let app = App::new("1").init(move |_| Ok(scalar(0.0)?));
//! let app = app.train(|model, _| Ok(Some(Update::new(model, 10))));
//!
//! let mut settings = Settings::new(Roster::Count(100));
//! settings.secure = Some(Secure::default());
//! settings.privacy = Some("epsilon=2,clip=1,rounds=3".parse()?);
//! let mut run = Run::new(app, settings, LocalRunner::default().workers(0))?;
//! let spent = run.rounds(3).last().unwrap()?.epsilon.unwrap();
//! assert!(1.9 < spent && spent <= 2.0);
//! assert!(matches!(run.rounds(4).next(), Some(Err(RunError::BudgetSpent(_)))));
//! # Ok::<(), redpoll::UserError>(())
//! ```
//!
//! # A fleet
//!
//! A [`Manager`] leases its workers out, and a [`WorkerSession`] calls their functions. A worker is an
//! [`App`] that a [`Venue`] serves; `examples/worker.rs` is a whole one.
//!
//! ```
//! use redpoll::{App, Endpoint, LeaseRequest, Listen, Manager, ManagerSession, Value, Venue, Worker};
//!
//! # let folder = tempfile::tempdir()?;
//! # let dir = folder.path();
//! let _manager = Manager::start(&Listen::new("127.0.0.1:0"), dir, |line| println!("{line}"))?;
//!
//! let app = App::new("1").function("count", |arguments| Ok(Value::Int(arguments.len() as i64)));
//! let (mut worker, venue) = (Worker::new("pi-7"), Venue::Join(Endpoint::new(dir.join("join.url"))?));
//! (worker.dir, worker.in_process) = (dir.join("pi-7"), true);
//! std::thread::spawn(move || venue.serve(&app, &worker));
//!
//! let manager = ManagerSession::connect(Endpoint::new(dir.join("admin.url"))?)?;
//! let mut leased = manager.request(&LeaseRequest::new("pi-7"))?;
//! let count = leased.get_function("count")?;
//! assert_eq!(leased.call(&count, vec!["a".into(), "b".into()])?, Value::Int(2));
//! # Ok::<(), redpoll::UserError>(())
//! ```
//!
//! # Task graphs
//!
//! A [`TaskGraph`] runs closures on threads, and drops each result after its last use.
//!
//! ```
//! let mut graph = redpoll::TaskGraph::new();
//! graph.add("a", [], |_| Ok(20)).add("b", [], |_| Ok(22));
//! graph.add("sum", ["a", "b"], |inputs| Ok(inputs[0] + inputs[1]));
//! assert_eq!(*graph.run(&["sum"], 2)?[0], 42);
//! # Ok::<(), redpoll::UserError>(())
//! ```

#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod shared_run;

pub use redpoll_graph::{Error as GraphError, TaskGraph};

pub use redpoll_fleet::{
    AppProfile, Endpoint, Error as FleetError, FleetRunner, LeaseRequest, LeaseStatus, Listen,
    Manager, ManagerSession, Profile, RemoteFunction, RemoteModule, RequestStatus, Summary, Venue,
    WorkerSession, WorkerStatus,
};
pub use redpoll_worker::CallError;
pub use redpoll_worker::functions::{Measurement, Timing};

pub use redpoll_aggregate::fold::Op;
pub use redpoll_store::{Error as StoreError, Mapper, Misfit};

pub use half::{bf16, f16};
pub use redpoll_aggregate::compression::Compression;
pub use redpoll_aggregate::{
    Aggregator, BadUpdate, Error as AggregateError, Metrics, Options, Step, Strategy, Update,
    UserError, aggregate, register_strategy,
};

/// Metrics that pool: counts or sums that each client makes of its own data, and that add up to those
/// of all the data.
pub mod metrics {
    pub use redpoll_aggregate::pooled::{
        Auc, Confusion, Counts, Histogram, Moments, Pooled, PooledMetrics, Sum, Survival,
    };
}

pub use redpoll_privacy::Error as PrivacyError;
pub use redpoll_privacy::terms::{
    Clip, MinSites, Privacy, PrivacyBudget, RequireSecure, Secure, Unit,
};

/// From noise to ε and back, and the steps of DP-SGD that [`Context::private_steps`] starts.
pub mod privacy {
    pub use redpoll_privacy::accounting::{epsilon, noise};
    pub use redpoll_privacy::noise::{DpSgd, PrivateSteps};
}

pub use redpoll_run::watch::Record;
pub use redpoll_run::{
    AppRound, Asynchronous, ClientCheck, CrossEvaluation, Deliver, Error as RunError, Replies,
    Roster, Round, RoundFailed, Rounds, Run, Server, ServerCall, Settings, partition,
};
pub use redpoll_runner::{Error as RunnerError, LocalRunner, Runner, StoreRunner};
pub use redpoll_sys::Error as DataError;
pub use redpoll_tensor::{
    DType, Data, Device, Dict, Element, Key, Layout, Model, Spec, Tensor, Value,
};
pub use redpoll_worker::{App, Context, Score};
pub use redpoll_worker::{Fault, SafeError, Worker};
