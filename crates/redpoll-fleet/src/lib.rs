//! A manager, its workers and their users, over gRPC and TLS.
//!
//! `fleet.proto` is the protocol. A session is a pair of streams of frames, a `Link`, which the manager
//! passes on between a user and a worker. An end in the manager's own process has a link in memory, so
//! a worker that listens is a manager with that one worker. Sockets are served by tokio; everything
//! that this crate exports blocks, but for [`serving`].

mod access;
mod apps;
mod body;
mod checks;
mod error;
mod grpc;
mod link;
mod manager;
mod net;
mod partial;
mod proxy;
mod runner;
mod runtime;
mod session;
mod url;
mod wire;
mod worker;

pub use error::{Error, Result};
pub use manager::{Listen, Manager};
pub use proxy::Proxy;
pub use runner::{Caller, FleetRunner};
pub use session::{LeaseRequest, ManagerSession, RemoteFunction, RemoteModule, WorkerSession};
pub use url::Endpoint;
pub use wire::{AppProfile, LeaseStatus, Profile, RequestStatus, Summary, Token, WorkerStatus};
pub use worker::Venue;

/// What another server needs, to listen as a manager does.
pub mod serving {
    pub use crate::net::listen::{Listener, bind};
    pub use crate::net::tls::sha256;
    pub use crate::runtime::{Threads, wait};
    pub use crate::url::HostPort;
}
