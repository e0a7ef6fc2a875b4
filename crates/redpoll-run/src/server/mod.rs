//! What a round calls its clients through. A run's rounds, its `init` and a site use the same [`Server`].
//!
//! `Server` and `Replies` are handles that users' code may keep. What they work on is a `ServerCore`,
//! which is taken from them when its round ends.
//!
//! An asynchronous round is in `step`. Its calls outlast it: `replacement` begins them, `training` sends them
//! and polls for their replies, and `under_way` keeps them until a step takes them.

mod accept;
mod attendance;
mod calls;
mod clock;
mod collect;
mod combine;
mod contribute;
mod delivery;
mod downlink;
mod handle;
mod input;
mod payload;
mod protected;
mod replacement;
mod replies;
mod request;
mod results;
mod roster;
mod shared_core;
mod state;
mod step;
mod strategies;
mod training;
mod under_way;

pub(crate) use downlink::Downlink;
pub use handle::{AppRound, Server};
pub(crate) use handle::{RoundHook, StartServer};
pub use replies::Replies;
pub use request::ServerCall;
pub(crate) use state::{Occasion, RoundEnd, RoundStart, ServerTools};
pub(crate) use strategies::RunStrategies;
pub(crate) use under_way::{SMALL_MODEL, UnderWay};
