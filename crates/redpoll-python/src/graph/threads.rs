//! Connects an execution to Python's threads, its GIL and Ctrl-C.

use std::time::Duration;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use redpoll_graph::{Execution, ExecutionThread, Programs, TaskId, input_of};

use super::compile::compile_and_schedule;
use super::evaluator::ObjectEvaluator;
use super::keys::{Keys, Object};
use super::size::size_of;
use super::subgraph::small_subgraph;

/// How often the calling thread checks for Ctrl-C.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// Quicker tasks spend most of their time holding the GIL or handing it over, so they run one at a
/// time.
const QUICK: Duration = Duration::from_micros(100);

/// The state that the threads share. Each thread calls this object to run tasks until none is left.
#[pyclass(frozen)]
struct SharedExecution {
    execution: Execution<Py<PyAny>, PyErr>,
    programs: Programs<Py<PyAny>>,
    /// The caller's context variables. Each task gets a copy.
    context: Py<PyAny>,
    /// A `redpoll.graph._threads.ThreadGroup`.
    group: Py<PyAny>,
}

#[pymethods]
impl SharedExecution {
    fn __call__(shared: &Bound<'_, Self>) {
        shared.get().execution.work(&mut AttachedThread(shared));
    }
}

/// A thread that holds the GIL, except while it is idle.
struct AttachedThread<'a, 'py>(&'a Bound<'py, SharedExecution>);

impl ExecutionThread<Py<PyAny>> for AttachedThread<'_, '_> {
    type Error = PyErr;

    // Python takes the GIL from functions written in Python, but a graph of built-in functions
    // would never release it.
    const TIME_SLICE: Duration = Duration::from_millis(20);

    fn share(&self, value: &Py<PyAny>) -> Py<PyAny> {
        value.clone_ref(self.0.py())
    }

    fn run(&mut self, task: TaskId, inputs: &[(TaskId, Py<PyAny>)]) -> PyResult<Py<PyAny>> {
        let (py, SharedExecution { programs, context, .. }) = (self.0.py(), self.0.get());
        let context = context.bind(py).call_method0(intern!(py, "copy"))?;
        let evaluator = ObjectEvaluator { py, wrapper: Some(context.getattr(intern!(py, "run"))?) };
        let input = |input| input_of(inputs, input).bind(py).clone();
        programs.run(&evaluator, task, input).map(Bound::unbind)
    }

    fn measure(&self, value: &Py<PyAny>) -> Option<usize> {
        // No Ctrl-C is lost here: Python raises it only in the main thread, which runs no task.
        size_of(value.bind(self.0.py())).ok()
    }

    fn spawn(&mut self) -> PyResult<()> {
        self.0.get().group.call_method1(self.0.py(), "spawn", (self.0,)).map(drop)
    }

    fn idle(&mut self, wait: impl FnOnce() + Send) {
        self.0.py().detach(wait);
    }
}

/// The results of `outputs`.
#[pyfunction]
pub(crate) fn get<'py>(
    graph: &Bound<'py, PyDict>,
    outputs: Vec<Object<'py>>,
    threads: usize,
    context: Py<PyAny>,
    group: Object<'py>,
) -> PyResult<Vec<Py<PyAny>>> {
    let py = graph.py();
    let (programs, schedule) = {
        let (keys, values) =
            Keys::sorted(small_subgraph(graph, &outputs)?.as_ref().unwrap_or(graph))?;
        compile_and_schedule(py, &keys, &values, &outputs)?
    };
    let execution = Execution::new(schedule, threads, QUICK);
    let shared = SharedExecution { execution, programs, context, group: group.clone().unbind() };
    let shared = Bound::new(py, shared)?;
    shared.get().execution.supervise(&mut AttachedThread(&shared), CHECK_INTERVAL, || {
        py.check_signals().and_then(|()| group.call_method0("check").map(drop))
    })
}

/// How many cores this process may use, within its container's quota too.
#[pyfunction]
pub(crate) fn cores() -> usize {
    static CORES: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *CORES.get_or_init(redpoll_worker::hardware::cores)
}
