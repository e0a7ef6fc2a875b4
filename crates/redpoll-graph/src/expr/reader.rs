//! The trait through which this crate reads the caller's expressions.

use crate::TaskId;

/// What an expression of type `V` stands for.
pub enum ExprForm<V> {
    /// A function and its arguments.
    Call,
    /// A task's result, by its bare key.
    Key(TaskId),
    /// A plain list.
    List,
    /// A dict.
    Dict,
    /// Any other tuple, a set, or a subclass of a list.
    Container,
    /// An object that lists the keys it reads, such as Dask's `GraphNode`.
    Node,
    /// An explicit reference to this key, which need not be in the graph.
    Reference(V),
    /// Anything else.
    Literal,
}

/// Takes apart the expressions of one graph. Keys are of the type `V` too.
///
/// A method that names a form is called only with expressions of that form.
pub trait ExprReader<V> {
    /// Why an expression could not be read.
    type Error;

    /// What `expr` stands for.
    fn form(&self, expr: &V) -> Result<ExprForm<V>, Self::Error>;

    /// The number of the task under `key`, if there is one.
    fn find(&self, key: &V) -> Result<Option<TaskId>, Self::Error>;

    /// Whether `expr` is of a type that [`ExprReader::form`] looks up as a bare key.
    fn has_key_type(&self, expr: &V) -> bool;

    /// Whether some key of the graph is not of such a type.
    fn has_other_keys(&self) -> bool;

    /// The function of a call, and then its arguments.
    fn call_parts(&self, call: &V) -> Result<impl ExactSizeIterator<Item = V>, Self::Error>;

    /// The items of a list.
    fn list_items(&self, list: &V) -> Result<impl ExactSizeIterator<Item = V>, Self::Error>;

    /// The values of a dict.
    fn dict_values(&self, dict: &V) -> Result<impl Iterator<Item = V>, Self::Error>;

    /// The items of a container.
    fn container_items(&self, container: &V) -> Result<Vec<V>, Self::Error>;

    /// The keys that a node reads.
    fn node_inputs(
        &self,
        node: &V,
    ) -> Result<impl Iterator<Item = Result<V, Self::Error>>, Self::Error>;

    /// A number that no other live expression has.
    fn address(&self, expr: &V) -> usize;

    /// The error for an expression that contains itself.
    fn contains_itself(&self) -> Self::Error;

    /// Fails if the user has asked to stop. A long walk calls it now and then.
    fn check_interrupt(&self) -> Result<(), Self::Error>;
}
