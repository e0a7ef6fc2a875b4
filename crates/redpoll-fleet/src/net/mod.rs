//! Sockets, and TLS on them.

mod dial;
pub(crate) mod flow;
mod http2_server;
pub(crate) mod listen;
pub(crate) mod tls;
mod turns;
mod watched;

pub(crate) use dial::dial;
pub(crate) use http2_server::serve_http2;
pub(crate) use listen::{Listener, bind};
pub(crate) use turns::ReadTurns;
pub(crate) use watched::Watched;
