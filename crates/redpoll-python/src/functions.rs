//! Python's functions and files, as a worker serves them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use redpoll::{Device, Measurement, Timing, Value};
use redpoll_sys::seconds::{self, BadSeconds};
use redpoll_worker::Fault;
use redpoll_worker::functions::{self, Action, Arguments, Function, Invocation, Module};

use crate::errors::{BadValue, Raise, users_code};
use crate::values;
use crate::values::duration;

pub(crate) struct PyCallable(pub(crate) Py<PyAny>);

fn to_python(
    py: Python<'_>,
    arguments: Arguments,
) -> PyResult<(Bound<'_, PyTuple>, Bound<'_, PyDict>)> {
    let positional = values::to_python(py, Value::Tuple(arguments.positional))?;
    Ok((positional.cast_into()?, values::to_python(py, arguments.named.into())?.cast_into()?))
}

impl Function for PyCallable {
    fn call(&self, arguments: Arguments, _: Device) -> Result<Value, Fault> {
        Ok(users_code(|py| {
            let (positional, named) = to_python(py, arguments)?;
            let result = self.0.bind(py).call(positional, Some(&named))?;
            values::from_python(&result, "the result").map_err(|error| {
                match error.is_instance_of::<PyTypeError>(py) {
                    true => BadValue::new_err(error.value(py).to_string()),
                    false => error,
                }
            })
        })?)
    }

    fn time(&self, arguments: Arguments, _: Device, timing: &Timing) -> Result<Vec<f64>, Fault> {
        Ok(users_code(|py| {
            let ((positional, named), function) = (to_python(py, arguments)?, self.0.bind(py));
            let wait = py.import("redpoll._functions")?.getattr("wait_for_device")?;
            timing.measure(|count| {
                (0..count).try_for_each(|_| function.call(&positional, Some(&named)).map(drop))?;
                wait.call0().map(drop)
            })
        })?)
    }
}

/// A dict of functions by name.
struct UploadedModule(Py<PyDict>);

impl Module for UploadedModule {
    fn function(&self, name: &str) -> Option<Arc<dyn Function>> {
        Python::attach(|py| {
            Some(Arc::new(PyCallable(self.0.bind(py).get_item(name).ok()??.unbind())) as _)
        })
    }
}

pub(crate) fn import(path: &Path) -> Result<Box<dyn Module>, Fault> {
    let functions = users_code(|py| {
        Ok(py
            .import("redpoll._loading")?
            .call_method1("functions", (path.as_os_str(),))?
            .cast_into::<PyDict>()?
            .unbind())
    })?;
    Ok(Box::new(UploadedModule(functions)))
}

#[pyfunction]
pub(crate) fn current_device() -> String {
    functions::current_device()
}

/// A device's kind, DLPack's code for that kind, and the device's index.
#[pyfunction]
pub(crate) fn parse_device(name: &str) -> PyResult<(&'static str, i32, u16)> {
    let device: Device = name.parse().map_err(Raise::raise)?;
    Ok((device.kind(), device.code(), device.index()))
}

pub(crate) fn arguments(
    positional: &Bound<'_, PyTuple>,
    named: Option<&Bound<'_, PyAny>>,
) -> PyResult<Arguments> {
    let positional = positional.iter().enumerate();
    let positional = positional
        .map(|(index, item)| values::from_python(&item, &format!("argument {}", index + 1)));
    let named = named.map(|named| values::dict_from_python(named, "the arguments"));
    Ok(Arguments {
        positional: positional.collect::<PyResult<_>>()?,
        named: named.transpose()?.unwrap_or_default(),
    })
}

/// How a function is called: its timeout, its device, and whether it is timed.
#[pyclass(frozen, module = "redpoll._native")]
pub(crate) struct CallOptions {
    pub(crate) timeout: Option<Duration>,
    pub(crate) device: Option<Device>,
    pub(crate) timing: Option<Timing>,
}

#[pymethods]
impl CallOptions {
    #[new]
    fn new(
        timeout: Option<f64>,
        device: Option<&str>,
        timing: Option<(u64, u64, f64, f64)>,
    ) -> PyResult<Self> {
        let milliseconds = |name: &str, given: f64| {
            seconds::duration(given / 1e3).map_err(|cause| {
                BadValue::new_err(match cause {
                    BadSeconds::Negative => format!("{name} must be 0 or more, not {given:?}"),
                    BadSeconds::TooLong => {
                        format!("{name} of {given:?} is too long: give less than 2**64 seconds")
                    }
                })
            })
        };
        let timing = timing.map(|(number, repeat, min_repeat, cooldown_interval)| {
            let mut timing = Timing::default();
            (timing.number, timing.repeat) = (number, repeat);
            timing.min_repeat = milliseconds("min_repeat_ms", min_repeat)?;
            timing.cooldown_interval = milliseconds("cooldown_interval_ms", cooldown_interval)?;
            timing.check().map(|()| timing).map_err(Raise::raise)
        });
        Ok(Self {
            timeout: duration("timeout", timeout)?,
            device: device.map(str::parse).transpose().map_err(Raise::raise)?,
            timing: timing.transpose()?,
        })
    }
}

impl CallOptions {
    pub(crate) fn invocation(&self, name: &str, arguments: Arguments) -> Invocation {
        let (action, timeout) =
            (self.timing.clone().map_or(Action::Call, Action::Time), self.timeout);
        Invocation { name: name.into(), action, arguments, timeout, ..Invocation::default() }
    }

    /// The function's result, or a `redpoll.Measurement` if the call was timed.
    pub(crate) fn result<'py>(
        &self,
        py: Python<'py>,
        answer: Value,
    ) -> PyResult<Bound<'py, PyAny>> {
        if self.timing.is_none() {
            return values::to_python(py, answer);
        }
        let Measurement { results, mean, median, min, max, std, .. } =
            Measurement::from_value(answer).map_err(Raise::raise)?;
        py.import("redpoll._functions")?.getattr("Measurement")?.call1((
            PyTuple::new(py, results)?,
            mean,
            median,
            min,
            max,
            std,
        ))
    }
}
