//! What a round calls its clients through. A run's rounds, its `init` and a site use the same [`Server`].
//!
//! `Server` and `Replies` are handles that users' code may keep. What they work on is a `ServerCore`,
//! which is taken from them when its round ends.

mod accept;
mod calls;
mod clock;
mod collect;
mod combine;
mod contribute;
mod delivery;
mod handle;
mod input;
mod protected;
mod replies;
mod request;
mod results;
mod roster;
mod shared_core;
mod state;
mod strategies;

pub use handle::{AppRound, Server};
pub(crate) use handle::{RoundHook, StartServer};
pub use replies::Replies;
pub use request::ServerCall;
pub(crate) use state::{Occasion, RoundEnd, RoundStart, ServerTools};
pub(crate) use strategies::RunStrategies;
