//! Runs a [`Schedule`] on the calling thread.

use crate::{Schedule, TaskId};

impl Schedule {
    /// Runs all steps, and returns the first output. Other results are dropped after their last
    /// use.
    ///
    /// `results` has an entry for each task of the graph, and a task that has a result there is not
    /// run. `run` gets a task, and `results` with the task's inputs filled in.
    pub fn run_serially<V, E>(
        mut self,
        mut results: Vec<Option<V>>,
        mut run: impl FnMut(TaskId, &[Option<V>]) -> Result<V, E>,
    ) -> Result<V, E> {
        let tasks = self.tasks().to_vec();
        while let Some(step) = self.start() {
            let task = tasks[step as usize];
            if results[task as usize].is_none() {
                results[task as usize] = Some(run(task, &results)?);
            }
            self.finish(step, None, |input| results[tasks[input as usize] as usize] = None);
        }
        let output = tasks[self.outputs()[0] as usize];
        Ok(results.swap_remove(output as usize).expect("an output is never released"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Graph;

    #[test]
    fn a_given_result_is_not_made_again_and_is_freed_like_any_other() {
        let chain: Graph = [None, Some(0), Some(1)].into_iter().collect();
        let schedule = Schedule::new(&chain, &[2], &[]).unwrap();
        let output = schedule.run_serially(vec![Some(10), None, None], |task, results| {
            assert_eq!(results.iter().flatten().count(), 1);
            results[task as usize - 1].map(|input| input + 1).ok_or(())
        });
        assert_eq!(output, Ok(12));
    }
}
