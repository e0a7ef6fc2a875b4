//! The model that updates are checked against.

use std::ops::Range;

use redpoll_sys::{interrupt, text};
use redpoll_tensor::{DType, Element, Model, Spec, Value, with_element};

use crate::kernel::Backend;
use crate::reader::BlockReader;
use crate::update::Peer;
use crate::{BadUpdate, Error, Label, Result, Update, samples_from_value};

/// The bytes of an update that are read and checked at a time. They fit a core's second-level cache.
const CHECKED_AT_ONCE: usize = 256 << 10;

#[derive(Clone)]
pub(crate) struct Reference {
    pub(crate) label: Label,
    pub(crate) model: Model,
    /// Which tensors hold infinities. Known once the model has been scanned.
    masks: Option<Vec<bool>>,
    /// Whether the strategy takes one update whole, and so does no harm to quantised weights.
    pub(crate) picks_one_update: bool,
}

impl Reference {
    pub(crate) fn new(label: Label, model: Model) -> Self {
        Self { label, model, masks: None, picks_one_update: false }
    }

    /// The reference over a copy of its tensors, or over others with no new infinities.
    pub(crate) fn with_model(&self, model: Model) -> Self {
        Self { label: self.label.clone(), model, masks: self.masks.clone(), ..*self }
    }

    /// Looks at every value, so that a NaN is found now and each later check is quick.
    pub(crate) fn scanned(mut self, backend: &dyn Backend) -> Result<Self> {
        let mut masks = Vec::new();
        for ((name, spec), data) in self.model.layout().iter().zip(self.model.data()) {
            let mut masked = false;
            data.for_each_chunk(|start, chunk| {
                if !backend.all_finite(spec.dtype(), chunk) {
                    masked = true;
                    self.compare(&self.label, (name, spec), start, chunk, chunk)?;
                }
                Ok::<_, Error>(())
            })?;
            masks.push(masked);
        }
        self.masks = Some(masks);
        Ok(self)
    }

    /// Checks all of `update` but its values.
    pub(crate) fn pair(&self, label: Label, update: &Update) -> Result<Peer> {
        let count = Value::Int(update.samples.try_into().unwrap_or(i64::MAX));
        let samples = samples_from_value(&count).map_err(|cause| BadUpdate::new(&label, cause))?;
        update.model.check_tensors().map_err(|cause| BadUpdate::new(&label, cause))?;
        let data = update.model.paired_with(self.model.layout());
        let data = data.map_err(|mismatch| BadUpdate::mismatch(&label, &self.label, &mismatch))?;
        match self.model.obstacle_to_a_mean(&update.model, &data).filter(|_| !self.picks_one_update)
        {
            Some((Some(tensor), fault)) => {
                return Err(BadUpdate::in_tensor(&label, tensor, &fault).into());
            }
            Some((None, cause)) => {
                return Err(BadUpdate::new(&label, cause).beside(&label, &self.label).into());
            }
            None => {}
        }
        let client = match &label {
            Label::Peer(name) => Some(name.clone()),
            _ => update.client.clone(),
        };
        let (metrics, pooled) = (update.metrics.clone(), update.pooled.clone());
        let (extra, site_clients) = (update.extra.clone(), update.site_clients);
        Ok(Peer { label, data, samples, metrics, pooled, extra, client, site_clients })
    }

    /// [`Reference::pair`] for each of `updates`, labelled by its client.
    pub(crate) fn pair_clients(&self, updates: &[Update]) -> Result<Vec<Peer>> {
        updates.iter().map(|update| self.pair(update.client_label(), update)).collect()
    }

    /// Checks every value of `peer`.
    pub(crate) fn check_values(&self, backend: &dyn Backend, peer: &Peer) -> Result<()> {
        let (mut reader, mut scratch) = (BlockReader::default(), Vec::new());
        for (index, (name, spec)) in self.model.layout().iter().enumerate() {
            let (dtype, data) = (spec.dtype(), &peer.data[index]);
            if !dtype.is_float() {
                continue;
            }
            for start in (0..data.len()).step_by(CHECKED_AT_ONCE) {
                interrupt::check()?;
                let range = start..data.len().min(start + CHECKED_AT_ONCE);
                let found = reader.read(data, range.clone())?;
                let is_finite = backend.all_finite(dtype, found);
                if is_finite && !self.may_be_masked(index) {
                    continue;
                }
                let expected = self.view(index, range, &mut scratch)?;
                if !is_finite || !backend.all_finite(dtype, expected) {
                    self.compare(&peer.label, (name, spec), start, expected, found)?;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn may_be_masked(&self, index: usize) -> bool {
        self.masks.as_ref().is_none_or(|masks| masks[index])
    }

    pub(crate) fn view<'a>(
        &'a self,
        index: usize,
        bytes: Range<usize>,
        scratch: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        Ok(self.model.data()[index].view(bytes, scratch)?)
    }

    /// Fails if `found`, which is `label`'s bytes from `start`, has a [fault](Reference::first_fault).
    pub(crate) fn compare(
        &self,
        label: &Label,
        (name, spec): (&str, &Spec),
        start: usize,
        expected: &[u8],
        found: &[u8],
    ) -> Result<()> {
        let Some((index, expected, found)) = self.first_fault(spec.dtype(), expected, found) else {
            return Ok(());
        };
        let at = position(spec, start / spec.dtype().size() + index);
        let fault = match found.is_nan() {
            true => format!("holds a NaN{at}"),
            false => format!("holds {found:?}{at}, where {} holds {expected:?}", self.label),
        };
        Err(match label {
            Label::Model => {
                Error::Invalid(format!("the model's tensor {} {fault}", text::line(name)))
            }
            _ => BadUpdate::in_tensor(label, name, &fault).into(),
        })
    }

    /// The first index at which `found` has a NaN, or an infinity that `expected` lacks.
    ///
    /// A model's infinity may become finite, as the range of an observer does in training. If the
    /// reference is a round's first update, its infinities must stay, or the order of arrival would
    /// decide whether a round is accepted.
    pub(crate) fn first_fault(
        &self,
        dtype: DType,
        expected: &[u8],
        found: &[u8],
    ) -> Option<(usize, f64, f64)> {
        let is_a_model = matches!(self.label, Label::Model);
        let fits = |a: f64, b: f64| {
            a == b || b.is_finite() && (a.is_finite() || is_a_model && a.is_infinite())
        };
        with_element!(dtype, T => {
            let values = |bytes| <[u8]>::chunks_exact(bytes, size_of::<T>()).map(|x| T::read(x).widen());
            let mut pairs = values(expected).zip(values(found)).enumerate();
            let fault = pairs.find(|(_, (a, b))| !fits(*a, *b));
            fault.map(|(index, (expected, found))| (index, expected, found))
        })
    }
}

/// " at [2, 7]", or nothing for a scalar.
pub(crate) fn position(spec: &Spec, mut element: usize) -> String {
    let mut coordinates = spec.shape().to_vec();
    for length in coordinates.iter_mut().rev() {
        (element, *length) = (element / *length, element % *length);
    }
    if coordinates.is_empty() { String::new() } else { format!(" at {coordinates:?}") }
}
