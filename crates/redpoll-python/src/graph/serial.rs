//! Runs small graphs on the calling thread.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::keys::{Keys, Object};
use super::program::Compiled;

/// The result of a graph's `value`, given those of its inputs.
#[pyfunction]
pub(crate) fn evaluate<'py>(
    value: Object<'py>,
    inputs: &Bound<'py, PyDict>,
) -> PyResult<Object<'py>> {
    let (py, (keys, results)) = (value.py(), Keys::of(inputs)?);
    let programs = Compiled::new(py, &keys, &[value])?.programs;
    programs.run(py, 0, |input| results[input as usize].clone(), None)
}

/// What one of Dask's fused tasks does: the `output` of `graph`, where `names` stand for `given`.
#[pyfunction(signature = (graph, output, names, *given))]
pub(crate) fn evaluate_subgraph<'py>(
    graph: &Bound<'py, PyDict>,
    output: Object<'py>,
    names: Vec<Object<'py>>,
    given: &Bound<'py, PyTuple>,
) -> PyResult<Object<'py>> {
    let (py, (mut keys, values)) = (graph.py(), Keys::of(graph)?);
    let mut results = vec![None; values.len() + names.len()];
    for (name, value) in names.into_iter().zip(given) {
        results[keys.intern(name)? as usize] = Some(value);
    }
    let compiled = Compiled::new(py, &keys, &values)?;
    let mut schedule = compiled.schedule(&keys, &[output])?;
    let tasks = schedule.tasks().to_vec();
    while let Some(step) = schedule.start() {
        let task = tasks[step as usize];
        if results[task as usize].is_none() {
            let input =
                |input| results[input as usize].clone().expect("an input outlives its readers");
            results[task as usize] = Some(compiled.programs.run(py, task, input, None)?);
        }
        schedule.finish(step, None, |input| results[tasks[input as usize] as usize] = None);
    }
    let output = tasks[schedule.outputs()[0] as usize];
    Ok(results.swap_remove(output as usize).expect("an output is never released"))
}
