//! Evaluates a single task, or a small graph, on the calling thread.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::compile::{compile, compile_and_schedule};
use super::evaluator::ObjectEvaluator;
use super::keys::{Keys, Object};

/// The result of a graph's `value`, given the results of its inputs.
#[pyfunction]
pub(crate) fn evaluate<'py>(
    value: Object<'py>,
    inputs: &Bound<'py, PyDict>,
) -> PyResult<Object<'py>> {
    let (py, (keys, results)) = (value.py(), Keys::of(inputs)?);
    let programs = compile(py, &keys, &[value])?.into_programs();
    programs.run(&ObjectEvaluator { py, wrapper: None }, 0, |input| results[input as usize].clone())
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
    let (programs, schedule) = compile_and_schedule(py, &keys, &values, &[output])?;
    let evaluator = ObjectEvaluator { py, wrapper: None };
    schedule.run_serially(results, |task, results| {
        let input = |input| results[input as usize].clone().expect("an input outlives its readers");
        programs.run(&evaluator, task, input)
    })
}
