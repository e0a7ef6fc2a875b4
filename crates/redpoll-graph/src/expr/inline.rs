//! Rewrites expressions, so that each merged task's expression replaces its key.

use super::reader::{ExprForm, ExprReader};
use super::stack::ExprStack;
use crate::{Cycle, FuseLimits, Graph, TaskId};

/// What to build from rewritten parts.
#[derive(Clone, Copy)]
pub enum Sequence {
    /// A call, whose first part is the function.
    Call,
    /// A plain list.
    List,
}

enum InlineStep<V> {
    Rewrite(V),
    /// Replaces this many rewritten parts with one expression.
    Build(Sequence, usize),
    /// Records that this task has been inlined.
    Member(TaskId),
}

/// A graph, and which of its tasks are merged into their readers.
pub struct Fusion {
    graph: Graph,
    merged: Vec<bool>,
}

impl Fusion {
    /// Merges the `movable` tasks of `graph`, as far as `limits` allow.
    pub fn new(graph: Graph, movable: &[bool], limits: FuseLimits) -> Result<Self, Cycle> {
        Ok(Self { merged: graph.fuse(movable, limits)?, graph })
    }

    /// Whether no task is merged.
    pub fn changes_nothing(&self) -> bool {
        !self.merged.contains(&true)
    }

    /// The tasks that are not merged into another.
    #[inline]
    pub fn remaining(&self) -> impl Iterator<Item = TaskId> {
        self.graph.ids().filter(|task| !self.merged[*task as usize])
    }

    /// Whether some task is merged into `task`.
    #[inline]
    pub fn has_members(&self, task: TaskId) -> bool {
        self.graph.of(task).iter().any(|input| self.merged[*input as usize])
    }

    /// The remaining tasks that `members` read, with repeats.
    #[inline]
    pub fn inputs(&self, members: &[TaskId]) -> impl Iterator<Item = TaskId> {
        let inputs = members.iter().flat_map(|member| self.graph.of(*member)).copied();
        inputs.filter(|input| !self.merged[*input as usize])
    }

    /// The expression of `task` with the merged tasks inside it. Appends the tasks that it is made
    /// of to `members`: innermost first, and `task` last.
    pub fn inline<V: Clone, R: ExprReader<V>>(
        &self,
        reader: &R,
        exprs: &[V],
        task: TaskId,
        members: &mut Vec<TaskId>,
        build: impl Fn(Sequence, std::vec::Drain<'_, V>) -> Result<V, R::Error>,
    ) -> Result<V, R::Error> {
        let (mut stack, mut done) = (ExprStack::default(), Vec::new());
        stack.push(InlineStep::Rewrite(exprs[task as usize].clone()));
        while let Some(step) = stack.pop(reader)? {
            match step {
                InlineStep::Member(member) => members.push(member),
                InlineStep::Build(sequence, count) => {
                    let built = build(sequence, done.drain(done.len() - count..))?;
                    done.push(built);
                }
                InlineStep::Rewrite(expr) => match reader.form(&expr)? {
                    ExprForm::Key(member) if self.merged[member as usize] => {
                        stack.push(InlineStep::Member(member));
                        stack.push(InlineStep::Rewrite(exprs[member as usize].clone()));
                    }
                    ExprForm::Call => {
                        let mut parts = reader.call_parts(&expr)?;
                        stack.push(InlineStep::Build(Sequence::Call, parts.len()));
                        done.extend(parts.next());
                        stack.enter(reader, &expr, parts.map(InlineStep::Rewrite))?;
                    }
                    ExprForm::List => {
                        let items = reader.list_items(&expr)?;
                        stack.push(InlineStep::Build(Sequence::List, items.len()));
                        stack.enter(reader, &expr, items.map(InlineStep::Rewrite))?;
                    }
                    _ => done.push(expr),
                },
            }
        }
        members.push(task);
        Ok(done.swap_remove(0))
    }
}
