//! Rust's errors as Python's exceptions, and the user's exceptions as faults.

use std::io;

use pyo3::exceptions::{
    PyFileNotFoundError, PyKeyboardInterrupt, PyMemoryError, PyOSError, PyRuntimeError,
};
use pyo3::prelude::*;
use redpoll::shared_run::SharedRunError;
use redpoll::{AggregateError, CallError, DataError, RunnerError, UserError};
use redpoll_sys::exclusive::Reentered;
use redpoll_worker::Fault;

use crate::signals;

pyo3::import_exception!(redpoll._errors, BadFile);
pyo3::import_exception!(redpoll._errors, BadUpdate);
pyo3::import_exception!(redpoll._errors, BadValue);
pyo3::import_exception!(redpoll._errors, BudgetSpent);
pyo3::import_exception!(redpoll._errors, CannotResume);
pyo3::import_exception!(redpoll._errors, RoundFailed);
pyo3::import_exception!(redpoll._errors, RunError);
pyo3::import_exception!(redpoll._errors, SafeError);
pyo3::import_exception!(redpoll._errors, KeyInUse);
pyo3::import_exception!(redpoll._errors, StoreError);
pyo3::import_exception!(redpoll._errors, Timeout);
pyo3::import_exception!(redpoll._errors, AccessDenied);
pyo3::import_exception!(redpoll._errors, CannotConnect);
pyo3::import_exception!(redpoll._errors, FleetError);
pyo3::import_exception!(redpoll._errors, RemoteError);
pyo3::import_exception!(redpoll._errors, WorkerCrashed);
pyo3::import_exception!(redpoll._errors, WorkerLost);
pyo3::import_exception!(bdb, BdbQuit);

/// An error that Python has an exception for.
pub(crate) trait Raise: Send {
    fn raise(self) -> PyErr;
}

impl Raise for std::convert::Infallible {
    fn raise(self) -> PyErr {
        match self {}
    }
}

impl Raise for DataError {
    fn raise(self) -> PyErr {
        let message = self.to_string();
        match self {
            Self::Io { cause, .. } => match cause.raw_os_error() {
                // The number picks the subclass, such as FileNotFoundError.
                Some(code) => {
                    let bare = message.strip_suffix(&format!(" (os error {code})"));
                    PyOSError::new_err((code, bare.unwrap_or(&message).to_owned()))
                }
                None => std::io::Error::new(cause.kind(), message).into(),
            },
            Self::BadFile { path, .. } => BadFile::new_err((message, path)),
            Self::Interrupted => PyKeyboardInterrupt::new_err(()),
            _ => BadValue::new_err(message),
        }
    }
}

impl Raise for redpoll::BadUpdate {
    fn raise(self) -> PyErr {
        let (peer, tensor) = (self.peer().to_owned(), self.tensor().map(str::to_owned));
        BadUpdate::new_err((self.to_string(), peer, tensor, self.cause().to_owned()))
    }
}

impl Raise for AggregateError {
    fn raise(self) -> PyErr {
        let message = self.to_string();
        match self {
            Self::BadUpdate(bad) => bad.raise(),
            Self::Strategy(error) => original(error.into(), message),
            Self::Data(error) => error.raise(),
            _ => BadValue::new_err(message),
        }
    }
}

impl Raise for redpoll::StoreError {
    fn raise(self) -> PyErr {
        let message = self.to_string();
        match self {
            Self::Invalid(_) | Self::Reduce(_) => BadValue::new_err(message),
            Self::KeyInUse { key, .. } => KeyInUse::new_err((message, key)),
            Self::Misfit(misfit) => {
                let (key, cause) = (misfit.key().to_owned(), misfit.cause().to_owned());
                BadUpdate::new_err((message, key, None::<String>, cause))
            }
            Self::Timeout { arrived, .. } => Timeout::new_err((message, arrived)),
            Self::Data(error) => error.raise(),
            _ => StoreError::new_err(message),
        }
    }
}

impl Raise for redpoll::RunError {
    fn raise(self) -> PyErr {
        let message = self.to_string();
        match self {
            Self::Invalid(_) | Self::NoSum(_) | Self::Runner(RunnerError::Invalid(_)) => {
                BadValue::new_err(message)
            }
            Self::BudgetSpent(_) => BudgetSpent::new_err(message),
            Self::CannotResume { .. } => CannotResume::new_err(message),
            Self::RoundFailed(failed) => {
                RoundFailed::new_err((message, failed.round, failed.failures))
            }
            Self::Hook { fault, .. }
            | Self::Runner(RunnerError::Start(fault) | RunnerError::Cluster(fault)) => {
                original(fault, message)
            }
            Self::Runner(RunnerError::Disk(fault)) => {
                PyOSError::new_err((fault.disk_error, message))
            }
            Self::Aggregate(error) => error.raise(),
            Self::Runner(RunnerError::Store(error)) => error.raise(),
            Self::Runner(RunnerError::Fleet(error)) => {
                match error.downcast::<redpoll::FleetError>() {
                    Ok(error) => error.raise(),
                    Err(_) => FleetError::new_err(message),
                }
            }
            Self::Data(error) | Self::Runner(RunnerError::Data(error)) => error.raise(),
            _ => RunError::new_err(message),
        }
    }
}

impl Raise for redpoll::PrivacyError {
    fn raise(self) -> PyErr {
        redpoll::RunError::from(self).raise()
    }
}

impl Raise for Reentered {
    fn raise(self) -> PyErr {
        RunError::new_err(self.to_string())
    }
}

impl Raise for SharedRunError {
    fn raise(self) -> PyErr {
        match self {
            Self::Run(error) => error.raise(),
            other => RunError::new_err(other.to_string()),
        }
    }
}

impl Raise for redpoll::FleetError {
    fn raise(self) -> PyErr {
        let message = self.to_string();
        match self {
            Self::Invalid(_) => BadValue::new_err(message),
            Self::AccessDenied(_) => AccessDenied::new_err(message),
            Self::Untrusted(_) | Self::Unreachable(_) => CannotConnect::new_err(message),
            Self::Lost(_) => WorkerLost::new_err(message),
            Self::Timeout(_) | Self::Call(CallError::Timeout(_)) => Timeout::new_err(message),
            Self::NoSuchFile(_) => PyFileNotFoundError::new_err(message),
            Self::Call(CallError::Raised { type_name, .. }) => {
                RemoteError::new_err((message, type_name))
            }
            Self::Call(_) => WorkerCrashed::new_err((message, "Crash")),
            Self::Runner(error) => redpoll::RunError::from(error).raise(),
            Self::Data(error) => error.raise(),
            _ => FleetError::new_err(message),
        }
    }
}

/// The exception behind `fault`, if it was raised in this process.
fn original(fault: Fault, message: String) -> PyErr {
    let Some(original) = fault.original.and_then(|error| error.downcast::<PyErr>().ok()) else {
        return RunError::new_err(message);
    };
    if let Some(note) = fault.note {
        let _ = Python::attach(|py| original.add_note(py, note));
    }
    *original
}

/// The name of the exception's class. A lack of memory has one name, however a library reports it.
fn kind_of(py: Python<'_>, error: &PyErr) -> String {
    let is_torchs = error.is_instance_of::<PyRuntimeError>(py)
        && error.to_string().contains("DefaultCPUAllocator");
    if is_torchs || error.is_instance_of::<PyMemoryError>(py) {
        return "MemoryError".into();
    }
    if error.is_instance_of::<SafeError>(py) {
        return Fault::SAFE.into();
    }
    error.get_type(py).name().map(|name| name.to_string()).unwrap_or_default()
}

/// The system's error for a full disk, if that is behind `error` or an exception that led to it.
fn full_disk(py: Python<'_>, error: &PyErr) -> Option<io::Error> {
    /// The messages for a full disk from libraries that set no `errno`: those in Rust, NumPy, and
    /// `torch.save`.
    const SIGNS: [&str; 6] = [
        "No space left on device",
        "Disk quota exceeded",
        "Not enough free space to write",
        "PytorchStreamWriter failed writing",
        "] . unexpected pos ",
        "basic_ios::clear: iostream error",
    ];
    const LONGEST_CHAIN: usize = 8;
    /// The same on Linux and macOS.
    const ENOSPC: i32 = 28;
    let earlier = |error: &PyErr| error.cause(py).or_else(|| error.context(py));
    let chain = std::iter::successors(Some(error.clone_ref(py)), earlier);
    chain.take(LONGEST_CHAIN).find_map(|error| {
        let errno = || error.value(py).cast::<PyOSError>().ok()?.getattr("errno").ok();
        let number = errno().and_then(|number| number.extract().ok()).or_else(|| {
            let text = error.to_string();
            let is_short_write = text.starts_with("OSError: ") && text.ends_with(" written");
            (is_short_write || SIGNS.iter().any(|sign| text.contains(sign))).then_some(ENOSPC)
        });
        number.map(io::Error::from_raw_os_error).filter(redpoll_sys::is_full)
    })
}

/// Whether `error` means that the user wants to stop, not that some code failed.
pub(crate) fn is_a_stop(py: Python<'_>, error: &PyErr) -> bool {
    error.is_instance_of::<PyKeyboardInterrupt>(py) || error.is_instance_of::<BdbQuit>(py)
}

/// Runs the user's code from Rust. Its exception becomes a fault with the traceback.
pub(crate) fn users_code<T>(code: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, UserError> {
    Python::attach(|py| {
        code(py).map_err(|error| {
            if is_a_stop(py, &error) {
                signals::stop_with(error.clone_ref(py));
            }
            let text_by = |function: &str| -> PyResult<String> {
                let errors = py.import("redpoll._errors")?;
                errors.call_method1(function, (error.clone_ref(py),))?.extract()
            };
            let described = text_by("describe").unwrap_or_else(|_| error.to_string());
            let fault = Fault::new(kind_of(py, &error), &described)
                .caused_by(full_disk(py, &error).as_ref());
            let fault =
                text_by("public_text").iter().fold(fault, |fault, text| fault.with_public(text));
            Fault { original: Some(error.into()), ..fault }.into()
        })
    })
}
