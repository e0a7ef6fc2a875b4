//! Replies as vectors of 64-bit integers, whose sums depend neither on their order nor on masks.

mod layout;
mod model;
mod reply;
mod sum;
mod values;
mod wide;

pub use layout::ReplyLayout;
pub(crate) use model::{BlockScratch, ModelWords};
pub use reply::{ReplyEncoding, ReplySum};
pub(crate) use sum::CHECK_WORDS;
pub use sum::{ListSum, WordSum};
