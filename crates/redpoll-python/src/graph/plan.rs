//! Shows a schedule to Python, which follows it step by step for callbacks, a cache or a pool.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use redpoll_graph::{Schedule, TaskId};

use super::compile::compile_and_schedule;
use super::keys::{Keys, Object};
use super::size::size_of;

/// Steps are numbered in the order of the first plan. Plain values are finished from the start.
#[pyclass(name = "Plan", module = "redpoll._native")]
pub(crate) struct StepwiseSchedule {
    schedule: Schedule,
    /// Each step's key, the steps that it reads, and whether it is a plain value.
    #[pyo3(get)]
    steps: Vec<(Py<PyAny>, Vec<TaskId>, bool)>,
}

#[pymethods]
impl StepwiseSchedule {
    /// The caller has the values of `given`, which are not in `graph`.
    #[new]
    fn new<'py>(
        graph: &Bound<'py, PyDict>,
        outputs: Vec<Object<'py>>,
        given: Vec<Object<'py>>,
    ) -> PyResult<Self> {
        let (mut keys, values) = Keys::sorted(graph)?;
        given.into_iter().try_for_each(|key| keys.intern(key).map(drop))?;
        let (programs, mut schedule) = compile_and_schedule(graph.py(), &keys, &values, &outputs)?;
        let is_data = |task| programs.is_data(task);
        schedule.provide(is_data);
        let steps = (0..).zip(schedule.tasks()).map(|(step, &task)| {
            (keys.get(task).clone().unbind(), schedule.inputs(step).to_vec(), is_data(task))
        });
        Ok(Self { steps: steps.collect(), schedule })
    }

    /// The ready step of the lowest rank, which now counts as running.
    fn start(&mut self) -> Option<TaskId> {
        self.schedule.start()
    }

    /// How many plans have been made. The ranks change only when this count does.
    #[getter]
    fn plans(&self) -> usize {
        self.schedule.plans()
    }

    /// The rank of each step that has not finished.
    fn ranks(&self) -> Vec<TaskId> {
        self.schedule.ranks().to_vec()
    }

    /// Ends a running step with its `result`, and returns the steps whose results can be freed.
    fn finish(&mut self, step: TaskId, result: &Object<'_>) -> PyResult<Vec<TaskId>> {
        let mut released = Vec::new();
        self.schedule.finish(step, Some(size_of(result)?), |input| released.push(input));
        Ok(released)
    }
}
