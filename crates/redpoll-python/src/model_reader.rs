//! Converts many models of one form, such as a round's updates, and builds their layout only once.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyFloat, PyInt, PyList, PyMapping, PyString, PyTuple, PyType};
use redpoll::{Data, Model, Value};

use crate::tensors::TensorReader;
use crate::{held_metric, models, python_types, values};

/// Reads a round's updates. Their tensors are later paired by name, so their order does not matter.
///
/// A model that has the first one's containers, keys, constants and specs shares the first one's
/// layout, order of keys and `_metadata`. Any other model is converted in full, so that errors can
/// name its faults.
#[derive(Default)]
pub(crate) struct ModelReader {
    first: Option<(Form, Model)>,
}

impl ModelReader {
    /// The model that `object` is, borrowing its arrays. A `TypeError` says why it is none.
    pub(crate) fn read(&mut self, object: &Bound<'_, PyAny>) -> PyResult<Model> {
        let model = match &self.first {
            Some((form, first)) => match like_the_first(object, form, first)? {
                Some(model) => model,
                None => models::without_ties(object)?,
            },
            None => {
                // The conversion checks the depth and the size, before `Form::of` walks the object.
                let model = models::without_ties(object)?;
                self.first = Some((Form::of(object)?, model.clone()));
                model
            }
        };
        Ok(model.with_ties_in_memory())
    }
}

fn like_the_first(
    object: &Bound<'_, PyAny>,
    form: &Form,
    first: &Model,
) -> PyResult<Option<Model>> {
    let (mut reader, mut specs) = (TensorReader::default(), first.layout().iter());
    let mut data: Vec<Data> = Vec::with_capacity(specs.len());
    let fits = form.fits(object, &mut |array| {
        let Some((tensor, _)) = reader.read(array)? else { return Ok(false) };
        let (spec, elements) = tensor.into_parts();
        data.push(elements);
        Ok(specs.next().is_some_and(|(_, expected)| *expected == spec))
    });
    match fits {
        Ok(fits) => Ok((fits && specs.len() == 0).then(|| first.with_data(data))),
        Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => Ok(None),
        Err(error) => Err(error),
    }
}

/// A model's containers and constants, as Python has them.
enum Form {
    Dict(Py<PyType>, Vec<(Py<PyAny>, Self)>),
    Sequence(Py<PyType>, Vec<Self>),
    Constant(Value),
    Array,
    /// A pooled metric, or a mapping that may run code of its own when it is read. Nothing fits it.
    Other,
}

fn is_constant(object: &Bound<'_, PyAny>) -> bool {
    object.is_none()
        || object.is_instance_of::<PyInt>()
        || object.is_instance_of::<PyString>()
        || object.is_instance_of::<PyBytes>()
        || object.is_exact_instance_of::<PyFloat>()
}

impl Form {
    fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let class = object.get_type();
        let is_ordered = class.is(python_types::ordered_dict(object.py())?);
        Ok(if object.is_exact_instance_of::<PyDict>() || is_ordered {
            let entries = values::entries(object)?.unwrap_or_default().into_iter();
            let entries = entries.map(|(key, item)| Ok((key.unbind(), Self::of(&item)?)));
            Self::Dict(class.unbind(), entries.collect::<PyResult<_>>()?)
        } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            let items = object.try_iter()?.map(|item| Self::of(&item?));
            Self::Sequence(class.unbind(), items.collect::<PyResult<_>>()?)
        } else if is_constant(object) {
            Self::Constant(values::model_from_python(object)?)
        } else if object.cast::<PyMapping>().is_ok() || held_metric::from_python(object).is_some() {
            Self::Other
        } else {
            Self::Array
        })
    }

    /// Whether `object` has this form, and `take` accepts each of its arrays, in order.
    fn fits(
        &self,
        object: &Bound<'_, PyAny>,
        take: &mut impl FnMut(&Bound<'_, PyAny>) -> PyResult<bool>,
    ) -> PyResult<bool> {
        let has = |class: &Py<PyType>, len| {
            PyResult::Ok(object.get_type().is(class) && object.len()? == len)
        };
        match self {
            Self::Dict(class, entries) if has(class, entries.len())? => {
                let dict = object.cast::<PyDict>()?;
                for (key, form) in entries {
                    let Some(item) = dict.get_item(key)? else { return Ok(false) };
                    if !form.fits(&item, take)? {
                        return Ok(false);
                    }
                }
                Ok(true)
            }
            Self::Sequence(class, forms) if has(class, forms.len())? => {
                for (form, item) in forms.iter().zip(object.try_iter()?) {
                    if !form.fits(&item?, take)? {
                        return Ok(false);
                    }
                }
                Ok(true)
            }
            Self::Constant(value) if is_constant(object) => {
                Ok(values::model_from_python(object)?.is_identical(value))
            }
            Self::Array => take(object),
            _ => Ok(false),
        }
    }
}
