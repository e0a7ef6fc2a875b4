//! Numbers, sorts, classifies and names the keys of a graph, whatever their type.

mod kind;
mod names;
mod sort;
mod table;

pub use kind::TaskKind;
pub use names::fused_name;
pub use sort::KeySorter;
pub use table::{KeyHash, KeyTable};
