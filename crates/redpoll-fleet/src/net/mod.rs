//! Sockets, and TLS on them.

mod dial;
pub(crate) mod flow;
pub(crate) mod listen;
pub(crate) mod tls;
mod turns;
mod watched;

pub(crate) use dial::dial;
pub(crate) use listen::{Listener, bind};
pub(crate) use turns::ReadTurns;
pub(crate) use watched::Watched;
