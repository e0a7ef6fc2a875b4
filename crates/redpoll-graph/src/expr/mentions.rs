//! Finds the keys that an expression mentions.
//!
//! Dask has two readings of an old-style task: its schedulers look into tuples and sets, and its
//! graph algorithms into dicts. A mention is a key under either, so no answer changes by culling.

use super::reader::{ExprForm, ExprReader};
use super::stack::ExprStack;
use crate::{Graph, TaskId};

#[derive(Clone, Copy)]
struct Mention {
    task: TaskId,
    /// Whether the task's own expression could replace the key, under both readings.
    is_replaceable: bool,
}

/// Finds mentions in one expression after another, and reuses its buffers.
pub struct MentionFinder<'a, V, R> {
    reader: &'a R,
    stack: ExprStack<(V, bool)>,
    found: Vec<Mention>,
}

impl<'a, V: Clone, R: ExprReader<V>> MentionFinder<'a, V, R> {
    /// A finder for the keys that `reader` knows.
    pub fn new(reader: &'a R) -> Self {
        Self { reader, stack: ExprStack::default(), found: Vec::new() }
    }

    /// The graph in which task `i` reads what `exprs[i]` mentions.
    pub fn graph(self, exprs: &[V]) -> Result<Graph, R::Error> {
        self.graph_with(exprs, |_| Ok(()))
    }

    /// As [`MentionFinder::graph`], and shows `visit` the mentions of each expression: from left to
    /// right, with repeats.
    pub fn graph_with(
        mut self,
        exprs: &[V],
        mut visit: impl FnMut(&[TaskId]) -> Result<(), R::Error>,
    ) -> Result<Graph, R::Error> {
        let (mut graph, mut tasks) = (Graph::default(), Vec::new());
        for expr in exprs {
            tasks.clear();
            tasks.extend(self.find(expr)?.iter().map(|mention| mention.task));
            visit(&tasks)?;
            graph.push(tasks.iter().copied());
        }
        Ok(graph)
    }

    /// As [`MentionFinder::graph`], and for each task whether it is *movable*: it is not `kept`,
    /// and its expression could replace its only mention.
    pub fn graph_and_movable(
        mut self,
        exprs: &[V],
        kept: &[bool],
    ) -> Result<(Graph, Vec<bool>), R::Error> {
        let (mut graph, mut counts) = (Graph::default(), vec![0_u8; exprs.len()]);
        for expr in exprs {
            let found = self.find(expr)?;
            for mention in found {
                let count = &mut counts[mention.task as usize];
                *count = count.saturating_add(if mention.is_replaceable { 1 } else { 2 });
            }
            graph.push(found.iter().map(|mention| mention.task));
        }
        // Only tuples, strings and numbers move. Arrays and the like stay under their keys, so that
        // nothing copies them along with a task.
        let tasks = exprs.iter().zip(counts).zip(kept);
        let movable = tasks
            .map(|((expr, count), kept)| count == 1 && !kept && self.reader.has_key_type(expr));
        Ok((graph, movable.collect()))
    }

    /// From left to right, with repeats. Keys that are not in the graph are left out.
    fn find(&mut self, expr: &V) -> Result<&[Mention], R::Error> {
        let (reader, stack, found) = (self.reader, &mut self.stack, &mut self.found);
        let look_up = |key: &V| -> Result<_, R::Error> {
            Ok(reader.find(key)?.map(|task| Mention { task, is_replaceable: false }))
        };
        found.clear();
        stack.push((expr.clone(), true));
        while let Some((expr, is_replaceable)) = stack.pop(reader)? {
            let (inherit, fixed) = (|part| (part, is_replaceable), |part| (part, false));
            match reader.form(&expr)? {
                ExprForm::Key(task) => found.push(Mention { task, is_replaceable }),
                ExprForm::Call => {
                    stack.enter(reader, &expr, reader.call_parts(&expr)?.skip(1).map(inherit))?
                }
                ExprForm::List => {
                    stack.enter(reader, &expr, reader.list_items(&expr)?.map(inherit))?
                }
                ExprForm::Dict => {
                    stack.enter(reader, &expr, reader.dict_values(&expr)?.map(fixed))?
                }
                ExprForm::Reference(key) => found.extend(look_up(&key)?),
                ExprForm::Node => {
                    let start = found.len();
                    for key in reader.node_inputs(&expr)? {
                        found.extend(look_up(&key?)?);
                    }
                    // A node keeps its inputs in a set, whose order changes with the hash seed.
                    found[start..].sort_unstable_by_key(|mention| mention.task);
                }
                form @ (ExprForm::Container | ExprForm::Literal) => {
                    if reader.has_other_keys() && !reader.has_key_type(&expr) {
                        found.extend(look_up(&expr)?);
                    }
                    if let ExprForm::Container = form {
                        let items = reader.container_items(&expr)?;
                        stack.enter(reader, &expr, items.into_iter().map(fixed))?;
                    }
                }
            }
        }
        Ok(found)
    }
}
