//! Walks through *expressions*: the values of a graph in Dask's format, with calls nested in them.
//!
//! The caller keeps the expressions in its own type, and shows them through an [`ExprReader`].

mod inline;
mod mentions;
mod reach;
mod reader;
mod stack;
#[cfg(test)]
mod tests;

pub use inline::{Fusion, Sequence};
pub use mentions::MentionFinder;
pub use reach::{reach, search_limit};
pub use reader::{ExprForm, ExprReader};
pub use stack::ExprStack;
