//! Finds what some keys need by asking the dict itself. For each task that is slower than numbering
//! all keys, but the time does not depend on the rest of the graph.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::form::{Form, Reader, Walk, dependencies};
use super::keys::{Keys, Object};

/// The part of `graph` that `outputs` may need, if it is so small that finding it saves time.
pub(super) fn small_part<'py>(
    graph: &Bound<'py, PyDict>,
    outputs: &[Object<'py>],
) -> PyResult<Option<Bound<'py, PyDict>>> {
    let limit = graph.len() / 64;
    let part =
        (outputs.len() < limit).then(|| reach(graph, outputs.to_vec(), limit)).transpose()?;
    Ok(part.filter(|part| part.len() < limit))
}

/// The entries of `graph` under `keys`, and under all that those mention, but at most `limit`. Their
/// order changes with the hash seed.
pub(super) fn reach<'py>(
    graph: &Bound<'py, PyDict>,
    keys: Vec<Object<'py>>,
    limit: usize,
) -> PyResult<Bound<'py, PyDict>> {
    let (py, none) = (graph.py(), Keys::new(Vec::new())?);
    let (reader, part) = (Reader::new(py, &none)?, PyDict::new(py));
    let (mut keys, mut walk) = (keys, Walk::new());
    while let Some(key) = keys.pop().filter(|_| part.len() < limit) {
        let value = match graph.get_item(&key) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => None,
            value => value?,
        };
        let (Some(value), before) = (value, part.len()) else { continue };
        part.set_item(key, &value)?;
        if part.len() > before {
            walk.then(value);
        }
        while let Some(object) = walk.next(py)? {
            match reader.form(&object)? {
                Form::Call(call) => walk.enter(&object, call.iter().skip(1))?,
                Form::List(list) => walk.enter(&object, list)?,
                Form::Dict(dict) => walk.enter(&object, dict.values())?,
                Form::Reference(key) => keys.push(key),
                Form::Node(_) => keys.extend(dependencies(&object)?.collect::<PyResult<Vec<_>>>()?),
                Form::Container => {
                    walk.enter(&object, object.try_iter()?.collect::<PyResult<Vec<_>>>()?)?;
                    keys.push(object);
                }
                Form::Key(_) | Form::Literal => keys.push(object),
            }
        }
    }
    Ok(part)
}
