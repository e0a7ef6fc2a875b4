//! Checkpoint files, and PyTorch as the reader and writer of its own.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use pyo3::exceptions::{PyImportError, PyOSError};
use pyo3::prelude::*;
use redpoll::{DataError, Model};
use redpoll_tensor::Home;
use redpoll_tensor::checkpoint::{Files, Torch};

use crate::errors::{BadValue, is_a_stop};
use crate::gil::detached;
use crate::{models, signals};

pub(crate) struct TorchFiles;

/// Runs `work` with the module of helpers; `None` if PyTorch is not installed.
fn with_torch<T>(work: impl FnOnce(&Bound<'_, PyModule>) -> PyResult<T>) -> io::Result<Option<T>> {
    Python::attach(|py| {
        let result = match py.import("redpoll._torch_files") {
            Err(error) if error.is_instance_of::<PyImportError>(py) => return Ok(None),
            helpers => helpers.and_then(|helpers| work(&helpers)),
        };
        result.map(Some).map_err(|error| {
            let code = error.value(py).getattr("errno").and_then(|code| code.extract());
            match code {
                Ok(code) if error.is_instance_of::<PyOSError>(py) => {
                    io::Error::from_raw_os_error(code)
                }
                _ if is_a_stop(py, &error) => {
                    signals::stop_with(error);
                    DataError::Interrupted.into()
                }
                _ => DataError::Invalid(error.value(py).to_string()).into(),
            }
        })
    })
}

impl Torch for TorchFiles {
    fn is_installed(&self) -> bool {
        Python::attach(|py| {
            let found = py
                .import("importlib.util")
                .and_then(|util| util.call_method1("find_spec", ("torch",)));
            !found.is_ok_and(|found| found.is_none())
        })
    }

    fn load(&self, path: &Path, entry: Option<&str>) -> io::Result<Option<Model>> {
        with_torch(|helpers| models::from_python(&helpers.call_method1("load", (path, entry))?))
    }

    fn save(&self, model: &Model, file: &File) -> io::Result<Option<()>> {
        with_torch(|helpers| {
            // `torch.save` keeps the ties of tensors that share their memory.
            let ties: Vec<_> = model.ties().into_iter().collect();
            let model = model.clone().rehomed(|_, _| Home::Torch(None));
            let model = models::to_python(helpers.py(), model)?;
            helpers.call_method1("save", (model, ties, file.as_raw_fd())).map(drop)
        })
    }
}

pub(crate) fn files(spill_dir: Option<PathBuf>) -> Files {
    Files::new(Some(&TorchFiles), spill_dir)
}

#[pyfunction]
pub(crate) fn load<'py>(
    py: Python<'py>,
    path: PathBuf,
    framework: Option<&str>,
    entry: Option<String>,
) -> PyResult<Bound<'py, PyAny>> {
    let unknown = |name| {
        BadValue::new_err(format!("framework is \"numpy\", \"torch\" or \"jax\", not {name:?}"))
    };
    let home =
        framework.map(|name| Home::of_framework(name).ok_or_else(|| unknown(name))).transpose()?;
    let model = detached(py, || files(None).with_entry(entry).open(&path)?.copied())?;
    models::to_python(py, model.rehomed(|_, own| home.as_ref().unwrap_or(own).clone()))
}

#[pyfunction]
pub(crate) fn save(
    model: &Bound<'_, PyAny>,
    path: PathBuf,
    metadata: Option<BTreeMap<String, String>>,
) -> PyResult<()> {
    let (py, mut files) = (model.py(), files(None));
    let model = metadata.into_iter().fold(models::given(model, &mut files)?, Model::with_metadata);
    detached(py, || files.save(&model, &path))
}
