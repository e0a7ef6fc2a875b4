//! Combines updates into one model.
//!
//! [`aggregate`] borrows a round's updates all at once; an [`Aggregator`] takes them one by one.
//! Both hand them to a [`Combiner`], which runs the [`Strategy`] over the model block by block. A run keeps
//! its updates itself, and checks them against a [`Baseline`].

mod aggregator;
mod baseline;
pub mod buffers;
mod combiner;
pub mod compression;
pub mod copies;
mod distances;
pub mod elements;
mod error;
pub mod fold;
mod folders;
mod integers;
mod kernel;
mod label;
pub mod metrics;
pub mod output;
mod pass;
pub mod pooled;
mod reader;
mod reference;
mod snapshot;
mod strategies;
pub mod sums;
pub mod survey;
pub mod threads;
mod update;

pub use aggregator::Aggregator;
pub use baseline::Baseline;
pub use combiner::{Combiner, Options, aggregate};
pub use error::{BadUpdate, Error, Result, UserError};
pub use label::Label;
pub use snapshot::check_state;
pub use strategies::fedbuff::UpdateStart;
pub use strategies::{Step, Strategy, register_strategy};
pub use update::{Metrics, Update, samples_from_value, weighted_metrics};
