//! Tensors, models, checkpoint files and the [`Value`] codec.
//!
//! Everything is checked once, where it is made: a [`Tensor`] holds exactly the bytes that its
//! shape asks for, so the code that computes on it checks nothing.

#[cfg(target_endian = "big")]
compile_error!("Redpoll lends little-endian tensors without converting them");

pub mod checkpoint;
pub mod codec;
mod container;
mod data;
mod device;
mod dtype;
pub mod file_pool;
pub mod float8;
pub mod json;
pub mod kept_folders;
mod layout;
mod model;
mod model_record;
mod module_versions;
mod obstacles;
mod pairing;
mod quantised;
pub mod record;
mod retention;
mod source;
mod spool;
mod tensor;
mod ties;
mod tree;
mod typed;
mod value;

pub use container::Container;
pub use data::{ComputedBytes, Data};
pub use device::Device;
pub use dtype::{DType, Element};
pub use layout::Layout;
pub use model::Model;
pub use pairing::Mismatch;
pub use retention::{KeptValue, Retention};
pub use spool::Spool;
pub use tensor::{Home, Spec, Tensor};
pub use typed::Typed;
pub use value::{Dict, FromValue, Key, Value};
