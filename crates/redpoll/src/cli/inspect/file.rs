//! One checkpoint, and what `redpoll inspect` has found out about it.

use redpoll_aggregate::survey;
use serde_json::{Value as Json, json};

use crate::Model;
use crate::cli::Result;

pub(super) struct InspectedFile {
    pub(super) name: String,
    pub(super) model: Model,
    /// Each tensor's counts of NaNs and of infinities.
    pub(super) non_finite: Vec<(usize, usize)>,
    pub(super) distance: Option<f64>,
    pub(super) note: String,
}

impl InspectedFile {
    pub(super) fn new(name: String, model: Model) -> Result<Self> {
        let tensors = model.layout().iter().zip(model.data());
        let non_finite = tensors
            .map(|((_, spec), data)| survey::non_finite(spec, data))
            .collect::<Result<_, _>>()?;
        Ok(Self { name, model, non_finite, distance: None, note: String::new() })
    }

    pub(super) fn to_json(&self) -> Json {
        let tensors = self.model.layout().iter().zip(&self.non_finite).map(
            |((name, spec), (nans, infinities))| {
                json!({
                    "name": name,
                    "dtype": spec.outer_dtype(),
                    "shape": spec.outer_shape(),
                    "bytes": spec.bytes(),
                    "nans": nans,
                    "infinities": infinities,
                })
            },
        );
        json!({
            "file": self.name,
            "bytes": self.model.layout().bytes(),
            "metadata": self.model.metadata().iter().map(|(key, text)| (key, text.as_str())).collect::<Json>(),
            "tensors": tensors.collect::<Json>(),
            "distance": self.distance,
            "note": self.note,
        })
    }

    pub(super) fn elements(&self) -> usize {
        self.model
            .layout()
            .iter()
            .map(|(_, spec)| spec.outer_shape().iter().product::<usize>())
            .sum()
    }
}
