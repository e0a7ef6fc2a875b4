//! The instructions of a task's program, and the loop that runs them.

use std::vec::Drain;

use crate::TaskId;

/// Pops as many values as its count says, and pushes one. `C` is the type of constants.
pub enum Instruction<C> {
    /// Pushes a constant.
    Constant(C),
    /// Pushes a task's result.
    Input(TaskId),
    /// Calls the first value with the others.
    Call(u32),
    /// As `Call`, but the last value is a dict of keyword arguments.
    CallWithKeywords(u32),
    /// Builds a list.
    List(u32),
    /// Builds a dict, from keys and values in turn.
    Dict(u32),
    /// Builds a container of the same type as the constant.
    Container(u32, C),
}

/// Carries out instructions that have constants of type `C`, on values of type `V`.
pub trait Evaluator<C, V> {
    /// Why a task failed.
    type Error;

    /// The value of `constant`.
    fn constant(&self, constant: &C) -> V;

    /// Calls the first of `parts` with the others, and with the dict `keywords`.
    fn call(&self, parts: Drain<'_, V>, keywords: Option<V>) -> Result<V, Self::Error>;

    /// A list of `items`.
    fn list(&self, items: Drain<'_, V>) -> Result<V, Self::Error>;

    /// A dict of `entries`.
    fn dict(&self, entries: impl Iterator<Item = (V, V)>) -> Result<V, Self::Error>;

    /// A container of `items`, of the same type as `original`.
    fn container(&self, original: &C, items: Drain<'_, V>) -> Result<V, Self::Error>;
}

/// The programs of a graph's tasks.
pub struct Programs<C> {
    pub(super) instructions: Vec<Instruction<C>>,
    /// The program of task `i` is `instructions[starts[i]..starts[i + 1]]`.
    pub(super) starts: Vec<usize>,
}

impl<C> Programs<C> {
    pub(super) fn of(&self, task: TaskId) -> &[Instruction<C>] {
        &self.instructions[self.starts[task as usize]..self.starts[task as usize + 1]]
    }

    /// Whether `task` is a plain value, or has no program because the caller gives its result.
    pub fn is_data(&self, task: TaskId) -> bool {
        use Instruction::{Call, CallWithKeywords, Input};
        let computes = |next: &_| matches!(next, Input(_) | Call(_) | CallWithKeywords(_));
        task as usize + 1 >= self.starts.len() || !self.of(task).iter().any(computes)
    }

    /// Runs `task`. `input` returns the result of each task that it reads.
    pub fn run<V, E: Evaluator<C, V>>(
        &self,
        evaluator: &E,
        task: TaskId,
        input: impl Fn(TaskId) -> V,
    ) -> Result<V, E::Error> {
        #[inline(always)]
        fn pop<V>(stack: &mut Vec<V>, count: u32) -> Drain<'_, V> {
            stack.drain(stack.len() - count as usize..)
        }
        let mut stack = Vec::with_capacity(8);
        for instruction in self.of(task) {
            let result = match instruction {
                Instruction::Constant(constant) => evaluator.constant(constant),
                Instruction::Input(task) => input(*task),
                Instruction::Call(count) => evaluator.call(pop(&mut stack, *count), None)?,
                Instruction::CallWithKeywords(count) => {
                    let keywords = stack.pop();
                    evaluator.call(pop(&mut stack, count - 1), keywords)?
                }
                Instruction::List(count) => evaluator.list(pop(&mut stack, *count))?,
                Instruction::Dict(count) => {
                    let mut parts = pop(&mut stack, *count);
                    evaluator.dict(std::iter::from_fn(|| parts.next().zip(parts.next())))?
                }
                Instruction::Container(count, original) => {
                    evaluator.container(original, pop(&mut stack, *count))?
                }
            };
            stack.push(result);
        }
        Ok(stack.swap_remove(0))
    }
}
