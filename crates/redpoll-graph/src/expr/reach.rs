//! Finds what some keys need, without numbering the whole graph.
//!
//! That is slower for each task, but the time does not depend on the size of the rest of the graph.

use super::reader::{ExprForm, ExprReader};
use super::stack::ExprStack;

/// A search saves time only if it finds less than one in this many of a graph's tasks.
const SMALL_PART: usize = 64;

/// The `limit` for a [`reach`] that is meant to save time, or `None` if there are too many
/// `outputs`.
pub fn search_limit(tasks: usize, outputs: usize) -> Option<usize> {
    Some(tasks / SMALL_PART).filter(|limit| outputs < *limit)
}

/// Calls `visit` with `keys`, and with all that their expressions may mention. `visit` returns the
/// expression under a key, unless there is none or it has returned that one before.
///
/// Returns whether fewer than `limit` tasks were found. If not, the search has stopped early.
///
/// `reader` must know no keys, so that it leaves each look-up to `visit`.
pub fn reach<V, R: ExprReader<V>>(
    reader: &R,
    mut keys: Vec<V>,
    limit: usize,
    mut visit: impl FnMut(V) -> Result<Option<V>, R::Error>,
) -> Result<bool, R::Error> {
    let (mut stack, mut found) = (ExprStack::default(), 0);
    while let Some(key) = keys.pop().filter(|_| found < limit) {
        let Some(expr) = visit(key)? else { continue };
        found += 1;
        stack.push(expr);
        while let Some(expr) = stack.pop(reader)? {
            match reader.form(&expr)? {
                ExprForm::Call => stack.enter(reader, &expr, reader.call_parts(&expr)?.skip(1))?,
                ExprForm::List => stack.enter(reader, &expr, reader.list_items(&expr)?)?,
                ExprForm::Dict => stack.enter(reader, &expr, reader.dict_values(&expr)?)?,
                ExprForm::Reference(key) => keys.push(key),
                ExprForm::Node => {
                    for key in reader.node_inputs(&expr)? {
                        keys.push(key?);
                    }
                }
                ExprForm::Container => {
                    stack.enter(reader, &expr, reader.container_items(&expr)?)?;
                    keys.push(expr);
                }
                ExprForm::Key(_) | ExprForm::Literal => keys.push(expr),
            }
        }
    }
    Ok(found < limit)
}
