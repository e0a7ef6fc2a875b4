//! Runs a graph on Python's threads, while the calling one listens for Ctrl-C.

use std::time::{Duration, Instant};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use redpoll_graph::{Execution, ExecutionThread, TaskId};

use super::keys::{Keys, Object};
use super::program::{Compiled, Programs};
use super::reach::small_part;
use super::size::size_of;

/// How long a thread keeps the GIL at most. Python takes it from functions written in Python, but
/// a graph of built-in ones would never let go.
const TURN: Duration = Duration::from_millis(20);

/// Tasks that take less spend most of it with the GIL, or in passing it on.
const QUICK: Duration = Duration::from_micros(100);

/// What each thread calls.
#[pyclass(frozen)]
struct Work {
    execution: Execution<Py<PyAny>, PyErr>,
    programs: Programs,
    /// The caller's context variables. Each task gets a copy.
    context: Py<PyAny>,
    /// A `redpoll.graph._threads.Crew`.
    crew: Py<PyAny>,
}

#[pymethods]
impl Work {
    fn __call__(work: &Bound<'_, Self>) {
        work.get().execution.work(&mut Thread { work, since: Instant::now() });
    }
}

struct Thread<'a, 'py> {
    work: &'a Bound<'py, Work>,
    /// When it last let go of the GIL by itself.
    since: Instant,
}

impl ExecutionThread for Thread<'_, '_> {
    type Value = Py<PyAny>;
    type Error = PyErr;

    fn share(&self, value: &Py<PyAny>) -> Py<PyAny> {
        value.clone_ref(self.work.py())
    }

    fn run(&mut self, task: TaskId, inputs: &[(TaskId, Py<PyAny>)]) -> PyResult<Py<PyAny>> {
        if self.since.elapsed() > TURN {
            self.idle(|| ());
        }
        let (py, Work { programs, context, .. }) = (self.work.py(), self.work.get());
        let context = context.bind(py).call_method0(intern!(py, "copy"))?;
        let caller = context.getattr(intern!(py, "run"))?;
        let input = |task| inputs[inputs.partition_point(|(id, _)| *id < task)].1.bind(py).clone();
        programs.run(py, task, input, Some(&caller)).map(Bound::unbind)
    }

    fn measure(&self, value: &Py<PyAny>) -> Option<usize> {
        // No Ctrl-C is lost here: Python raises it only in the main thread, which runs no task.
        size_of(value.bind(self.work.py())).ok()
    }

    fn spawn(&mut self) {
        let _ = self.work.get().crew.call_method1(self.work.py(), "spawn", (self.work,));
    }

    fn idle(&mut self, wait: impl FnOnce() + Send) {
        self.work.py().detach(wait);
        self.since = Instant::now();
    }
}

/// The results of `outputs`.
#[pyfunction]
pub(crate) fn get<'py>(
    graph: &Bound<'py, PyDict>,
    outputs: Vec<Object<'py>>,
    threads: usize,
    context: Py<PyAny>,
    crew: Object<'py>,
) -> PyResult<Vec<Py<PyAny>>> {
    let py = graph.py();
    let (schedule, programs) = {
        let (keys, values) = Keys::sorted(small_part(graph, &outputs)?.as_ref().unwrap_or(graph))?;
        let compiled = Compiled::new(py, &keys, &values)?;
        (compiled.schedule(&keys, &outputs)?, compiled.programs)
    };
    let execution = Execution::new(schedule, threads, QUICK);
    let work = Bound::new(py, Work { execution, programs, context, crew: crew.clone().unbind() })?;
    let execution = &work.get().execution;
    let mut waited = crew.call_method1("spawn", (&work,)).map(drop);
    while waited.is_ok() && !py.detach(|| execution.wait(TURN)) {
        waited = py.check_signals().and_then(|()| crew.call_method0("check").map(drop));
    }
    let outcome = execution.end(|value| value.clone_ref(py));
    waited.and_then(|()| outcome.expect("only this thread ends an execution early"))
}

/// How many cores this process may use, within its container's quota too.
#[pyfunction]
pub(crate) fn cores() -> usize {
    static CORES: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *CORES.get_or_init(redpoll_runner::hardware::cores)
}
