//! Collects the programs of a graph's tasks, and schedules those that some outputs need.

use hashbrown::HashMap;

use super::instructions::{Instruction, Programs};
use crate::{Cycle, Graph, Schedule, TaskId, TaskKind};

/// Why a [`CompiledGraph`] can't compute its outputs.
#[derive(Debug, PartialEq)]
pub enum ScheduleError<'a, C> {
    /// The tasks that are needed form a cycle.
    Cycle(Cycle),
    /// This task only stands for itself, and so has no value.
    SelfAlias(TaskId),
    /// This task reads this key, which is not in the graph.
    MissingInput(TaskId, &'a C),
}

/// A graph whose edges follow from its tasks' programs. It is written one task after another.
pub struct CompiledGraph<C> {
    programs: Programs<C>,
    graph: Graph,
    /// For each task that reads keys which are not in the graph, the first such key.
    missing: HashMap<TaskId, C>,
}

impl<C> Default for CompiledGraph<C> {
    fn default() -> Self {
        let programs = Programs { instructions: Vec::new(), starts: vec![0] };
        Self { programs, graph: Graph::default(), missing: HashMap::new() }
    }
}

impl<C> CompiledGraph<C> {
    /// Appends `instruction` to the current task's program.
    #[inline]
    pub fn emit(&mut self, instruction: Instruction<C>) {
        self.programs.instructions.push(instruction);
    }

    /// Appends an [`Instruction::Container`]. If all `count` items are constants, it appends
    /// `original` itself in their stead, which all runs then share.
    pub fn emit_or_reuse(&mut self, count: u32, original: C) {
        let instructions = &mut self.programs.instructions;
        let start = instructions.len() - count as usize;
        if instructions[start..].iter().all(|item| matches!(item, Instruction::Constant(_))) {
            instructions.truncate(start);
            instructions.push(Instruction::Constant(original));
        } else {
            instructions.push(Instruction::Container(count, original));
        }
    }

    /// Appends `placeholder` for a `key` that is not in the graph. That is an error only if an
    /// output needs the current task.
    pub fn emit_missing(&mut self, key: C, placeholder: C) {
        self.missing.entry(self.graph.len() as TaskId).or_insert(key);
        self.emit(Instruction::Constant(placeholder));
    }

    /// Ends the current task's program.
    pub fn end_task(&mut self) {
        self.programs.starts.push(self.programs.instructions.len());
        let program = self.programs.of(self.graph.len() as TaskId);
        self.graph.push(program.iter().filter_map(|instruction| match instruction {
            Instruction::Input(input) => Some(*input),
            _ => None,
        }));
    }

    /// Ends the graph, which has `len` tasks. The caller gives the results of those without a
    /// program.
    pub fn end_graph(&mut self, len: usize) {
        self.graph.pad(len);
    }

    /// The tasks' programs.
    pub fn into_programs(self) -> Programs<C> {
        self.programs
    }

    /// Plans the tasks that `outputs` need. `kinds` is by task, and may end early.
    pub fn schedule(
        &self,
        outputs: &[TaskId],
        kinds: &[TaskKind],
    ) -> Result<Schedule, ScheduleError<'_, C>> {
        let kind = |task: TaskId| match kinds.get(task as usize) {
            _ if self.programs.is_data(task) => TaskKind::Data,
            kind => kind.copied().unwrap_or(TaskKind::Function(0)),
        };
        let kinds: Vec<_> = self.graph.ids().map(kind).collect();
        let schedule = Schedule::new(&self.graph, outputs, &kinds).map_err(|cycle| {
            match (&cycle.0[..], self.programs.of(cycle.0[0])) {
                (&[task, _], [Instruction::Input(_)]) => ScheduleError::SelfAlias(task),
                _ => ScheduleError::Cycle(cycle),
            }
        })?;
        let mut tasks = schedule.tasks().iter().filter(|_| !self.missing.is_empty());
        match tasks.find_map(|task| self.missing.get_key_value(task)) {
            Some((task, key)) => Err(ScheduleError::MissingInput(*task, key)),
            None => Ok(schedule),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Instruction::{Constant, Container, Input};
    use super::*;

    #[test]
    fn only_a_container_of_constants_is_reused() {
        let mut compiled = CompiledGraph::default();
        for item in [Constant("item"), Input(0)] {
            compiled.emit(item);
            compiled.emit_or_reuse(1, "tuple");
            compiled.end_task();
        }
        let programs = compiled.into_programs();
        assert!(matches!(programs.of(0), [Constant("tuple")]));
        assert!(matches!(programs.of(1), [Input(0), Container(1, "tuple")]));
        assert_eq!([0, 1, 2].map(|task| programs.is_data(task)), [true, false, true]);
    }

    #[test]
    fn a_faulty_task_is_an_error_only_where_it_is_needed() {
        let mut compiled = CompiledGraph::default();
        compiled.emit_missing("first", "none");
        compiled.emit_missing("second", "none");
        compiled.end_task();
        for input in [1, 3, 2, 5] {
            compiled.emit(Input(input));
            compiled.end_task();
        }
        compiled.end_graph(6);
        let error = |output| compiled.schedule(&[output], &[]).err();
        assert_eq!(error(0), Some(ScheduleError::MissingInput(0, &"first")));
        assert_eq!(error(1), Some(ScheduleError::SelfAlias(1)));
        assert_eq!(error(2), Some(ScheduleError::Cycle(Cycle(vec![2, 3, 2]))));
        assert_eq!(error(4), None);
    }
}
