//! Classifies tasks by their keys, since tasks of one kind tend to have results of one size.

/// Tasks that do the same to different data. The numbers count from 0, and tell kinds apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskKind {
    /// The chunks of one array, or the partitions of one table.
    Layer(u32),
    /// The calls of one function.
    Function(u32),
    /// A value that the graph itself holds, so that freeing it gains nothing.
    Data,
}
