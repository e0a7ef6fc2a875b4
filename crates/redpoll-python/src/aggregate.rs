//! `redpoll.aggregate` and `redpoll.Aggregator`.

use std::convert::Infallible;
use std::num::NonZero;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use redpoll::{AggregateError, Data, Options};
use redpoll_aggregate::{Combiner, Label};
use redpoll_sys::IoContext;

use crate::errors::Raise;
use crate::files::files;
use crate::gil::{Guarded, detached};
use crate::model_reader::ModelReader;
use crate::models::{self, HeldModel};
use crate::updates;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct GivenOptions<'py> {
    strategy: String,
    model: Option<Bound<'py, PyAny>>,
    buffers: Vec<String>,
    threads: Option<NonZero<usize>>,
    memory: Option<usize>,
    spill_dir: Option<PathBuf>,
}

impl GivenOptions<'_> {
    fn into_options(self) -> PyResult<Options> {
        let mut options = Options::default();
        options.strategy = self.strategy.parse().map_err(AggregateError::raise)?;
        let mut files = files(self.spill_dir.clone());
        options.model =
            self.model.map(|model| models::given_to_combine(&model, &mut files)).transpose()?;
        (options.buffers, options.threads, options.spill_dir) =
            (self.buffers, self.threads, self.spill_dir);
        options.memory = self.memory.unwrap_or(options.memory);
        Ok(options)
    }
}

/// The aggregate of `given`, and the warnings about the options and the metrics.
#[pyfunction]
pub(crate) fn aggregate<'py>(
    given: &Bound<'py, PyAny>,
    options: GivenOptions<'py>,
) -> PyResult<(Bound<'py, PyAny>, Vec<String>)> {
    let (py, mut files) = (given.py(), files(options.spill_dir.clone()));
    let mut combiner = Combiner::new(options.into_options()?).map_err(Raise::raise)?;
    let (mut labelled, mut reader) = (Vec::new(), ModelReader::default());
    for (index, update) in given.try_iter()?.enumerate() {
        let label = Label::Index(index);
        let parts =
            updates::parts(&update?).map_err(|error| updates::refusal(py, &label, error))?;
        let (label, model) = match models::as_path(&parts.model)? {
            Some(path) => (Label::File(path), models::given_to_combine(&parts.model, &mut files)),
            None => (label, reader.read(&parts.model)),
        };
        let update = model.and_then(|model| updates::from_parts(&parts, model));
        labelled.push((update.map_err(|error| updates::refusal(py, &label, error))?, label));
    }
    let mut warnings = combiner.warnings().to_vec();
    warnings.extend(labelled.iter().filter_map(|(update, label)| updates::warning(label, update)));
    // The closure drops the combiner, so that nothing shares the result and it needs no copy.
    let (result, doubts) = detached(py, move || {
        let result =
            combiner.combine(labelled.iter().map(|(update, label)| (label.clone(), update)));
        result.map(|result| (result, combiner.doubts().to_vec()))
    })?;
    warnings.extend(doubts);
    Ok((updates::to_python(py, result)?, warnings))
}

#[pyclass(frozen, name = "Aggregator", module = "redpoll._native")]
pub(crate) struct PyAggregator {
    inner: Guarded<redpoll::Aggregator>,
    spill_dir: Option<PathBuf>,
}

#[pymethods]
impl PyAggregator {
    #[new]
    fn new(
        py: Python<'_>,
        options: GivenOptions<'_>,
        snapshot: Option<PyBackedBytes>,
    ) -> PyResult<Self> {
        let mut options = options.into_options()?;
        let spill_dir = options.spill_dir.clone();
        let inner = detached(py, || match snapshot {
            Some(snapshot) => redpoll::Aggregator::restore(&Data::from_owner(snapshot), options),
            None => {
                options.model = options.model.map(|model| model.copied()).transpose()?;
                redpoll::Aggregator::new(options)
            }
        })?;
        Ok(Self { inner: Guarded::new(inner), spill_dir })
    }

    fn warnings(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.inner.with(py, |inner| Ok::<_, Infallible>(inner.combiner().warnings().to_vec()))
    }

    /// Gives the warnings about the update.
    fn contribute(
        &self,
        py: Python<'_>,
        peer: &str,
        update: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<String>> {
        let label = Label::Peer(peer.to_owned());
        let update = updates::parts(update)
            .and_then(|parts| {
                let mut files = files(self.spill_dir.clone());
                updates::from_parts(&parts, models::given_to_combine(&parts.model, &mut files)?)
            })
            .map_err(|error| updates::refusal(py, &label, error))?;
        self.inner.with(py, |inner| inner.contribute(peer, &update))?;
        Ok(updates::warning(&label, &update).into_iter().collect())
    }

    fn aggregate<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        updates::to_python(py, self.inner.with(py, redpoll::Aggregator::aggregate)?)
    }

    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        self.inner.with(py, |inner| {
            inner.clear();
            Ok::<_, Infallible>(())
        })
    }

    fn peers(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.inner.with(py, |inner| Ok::<_, Infallible>(inner.peers().map(str::to_owned).collect()))
    }

    fn model(&self, py: Python<'_>) -> PyResult<Option<HeldModel>> {
        self.inner.with(py, |inner| Ok::<_, Infallible>(inner.model().cloned().map(HeldModel)))
    }

    fn snapshot(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        self.inner.with(py, |inner| {
            let mut bytes = Vec::new();
            inner.snapshot(&mut bytes).cannot("write", "the snapshot".as_ref()).map(|()| bytes)
        })
    }
}
