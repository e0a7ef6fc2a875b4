//! A web page that shows runs and a fleet, and their metrics for Prometheus.
//!
//! It only reads: runs from their folders, and the fleet from its manager. The files in `page` are
//! built in, and ask the routes under `api/` for JSON. Those routes are not a public API.

mod auth;
mod http_error;
mod metrics;
mod page_data;
mod page_files;
mod pooled;
mod routes;
mod runs;
mod server;
mod sources;

pub use server::Dashboard;
pub use sources::Sources;
