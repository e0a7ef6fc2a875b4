//! Values that devices share through a directory or Redis.
//!
//! A back end keeps checksummed chunks behind the private `Store` trait. A [`Space`] reads and writes
//! whole values on any of them; a [`Claim`] says that a device is alive; the [`Mapper`] is what users
//! see.

mod address;
mod chunk;
mod claim;
mod directory;
mod error;
mod full;
mod mapper;
mod reader;
mod redis;
mod reduce;
mod space;
mod store;

pub use address::{Address, url_in_file};
pub use claim::{Claim, Holder, RENEWAL};
pub use error::{Error, Misfit, Result};
pub use mapper::Mapper;
pub use space::Space;
pub use store::{Condition, Entry, Id, Listing, Terms};
