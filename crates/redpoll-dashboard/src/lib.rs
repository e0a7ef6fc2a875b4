//! A web page that shows runs and a fleet, and their metrics for Prometheus.
//!
//! It only reads: runs from their folders, and the fleet from its manager. The files in `page` are built
//! in, and ask the routes under `api/` for JSON. Those routes are the page's own, and no promise.

mod gate;
mod metrics;
mod routes;
mod runs;
mod server;

pub use server::{Dashboard, Sources};
