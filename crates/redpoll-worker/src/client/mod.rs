//! A client of a run: its messages, its state, and the call of its hook.

pub mod answer;
mod call;
pub mod details;
pub mod export;
mod hooks;
pub mod loss;
pub mod messages;
pub mod protected;
pub mod save;
pub mod state;

pub use call::{ClientService, service};
pub use hooks::{Hooks, guarded};
