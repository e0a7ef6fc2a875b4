//! What every other crate needs of the operating system. It knows nothing of tensors or runs.

pub mod atomic;
mod eager_writer;
mod error;
pub mod exclusive;
pub mod folder;
pub mod interrupt;
pub mod lock;
pub mod memory;
pub mod names;
pub mod notice;
pub mod process;
pub mod random;
pub mod seconds;
pub mod sha256;
pub mod text;
pub mod tls;
pub mod vectors;
pub mod wait;

pub use error::{Error, IoContext, Result, is_full};
