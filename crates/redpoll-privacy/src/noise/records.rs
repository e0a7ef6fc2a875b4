//! Protects records: the batches and the noise of DP-SGD, and the count of its steps.
//!
//! Abadi et al. 2016, "Deep Learning with Differential Privacy". All that is public comes from the
//! declared count of records, and never from the data set's length.

use std::sync::{Arc, Mutex};

use redpoll_sys::process::lock;
use serde::{Deserialize, Serialize};

use super::keys::wins;
use super::sampler::{WIDTH, add_noise};
use crate::accounting::Charge;
use crate::bytes::Digest;
use crate::error::{Result, invalid};
use crate::hashing::FieldHasher;
use crate::keystream::RandomWords;
use crate::terms::check_clip;

/// The share of the clip that is left for floats: one record more in a batch changes how the others'
/// gradients are rounded.
const FLOAT_MARGIN: f64 = 1e-3;

/// The settings of DP-SGD.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DpSgd {
    /// The norm to which each record's gradient is clipped.
    pub clip: f64,
    /// The noise's deviation, divided by the clip.
    pub noise: f64,
    /// How many records the site declares. This number is public, so round it.
    pub records: u64,
    /// How many of the declared records a batch has on average.
    pub batch: u64,
}

impl DpSgd {
    fn rate(&self) -> f64 {
        (self.batch as f64 / self.records as f64).min(1.0)
    }
}

/// How much one [`PrivateSteps`] has been used.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct RecordUse {
    pub settings: DpSgd,
    pub batches: u64,
    pub steps: u64,
}

impl RecordUse {
    /// What its steps cost.
    pub fn charge(&self) -> Charge {
        Charge { noise: self.settings.noise, rate: self.settings.rate(), count: self.steps }
    }
}

/// The private steps of one call of `train`. The default is that of any other hook, which has none.
#[derive(Clone, Default)]
pub struct PrivateTraining(Option<Arc<Mutex<StepLog>>>);

struct StepLog {
    /// `None` once the call has ended.
    key: Option<Digest>,
    uses: Vec<RecordUse>,
}

impl PrivateTraining {
    /// For a call that has this secret `key`.
    pub fn new(key: Digest) -> Self {
        Self(Some(Arc::new(Mutex::new(StepLog { key: Some(key), uses: Vec::new() }))))
    }

    /// Starts one optimiser's steps.
    pub fn start(&self, settings: DpSgd) -> Result<PrivateSteps> {
        let Some(log) = &self.0 else {
            return invalid(
                "only train can take private steps, and only in a client that is one process",
            );
        };
        if settings.records == 0 || settings.batch == 0 || settings.records > 1 << 53 {
            return invalid("records and the size of a batch must be from 1 to 2^53");
        }
        let unused = RecordUse { settings, batches: 0, steps: 0 };
        check_clip(settings.clip).and(unused.charge().check())?;
        let uses = &mut lock(log).uses;
        uses.push(unused);
        Ok(PrivateSteps { log: log.clone(), index: uses.len() - 1, settings })
    }

    /// Ends the call, and gives what it has used.
    pub fn finish(&self) -> Vec<RecordUse> {
        let Some(log) = &self.0 else { return Vec::new() };
        let mut log = lock(log);
        log.key = None;
        log.uses.clone()
    }
}

/// The batches and the noise of one optimiser. They can be drawn until the call of `train` ends, and the
/// steps are charged with that call's update.
pub struct PrivateSteps {
    log: Arc<Mutex<StepLog>>,
    index: usize,
    settings: DpSgd,
}

impl PrivateSteps {
    /// How many batches go through the declared records once.
    pub fn batches_per_epoch(&self) -> u64 {
        self.settings.records.div_ceil(self.settings.batch)
    }

    /// The hasher for the key of the next batch or step, which `count` counts.
    fn next(&self, purpose: &str, count: fn(&mut RecordUse) -> Result<u64>) -> Result<FieldHasher> {
        let StepLog { key: Some(key), uses } = &mut *lock(&self.log) else {
            return invalid(
                "these private steps belong to an earlier call of train: start new ones in each",
            );
        };
        Ok(FieldHasher::new(purpose)
            .bytes(key)
            .number(self.index as u64)
            .number(count(&mut uses[self.index])?))
    }

    /// The indices of the next batch, in a data set that really has `len` records. It may be empty.
    pub fn batch(&self, len: usize) -> Result<Vec<usize>> {
        let key = self.next("batch", |used| {
            used.batches += 1;
            Ok(used.batches)
        })?;
        let (mut random, rate) = (RandomWords::new(&key.key()), self.settings.rate());
        Ok((0..len).filter(|_| wins(random.word(), rate)).collect())
    }

    /// Turns the `sum` of one batch's clipped gradients into their noised mean. Each step needs a batch
    /// of its own, and an empty batch needs its step too.
    pub fn step(&self, sum: &mut [f64]) -> Result<()> {
        let DpSgd { clip, noise, records, batch } = self.settings;
        // Rounding moves each of two neighbouring sums by up to half a unit in each coordinate.
        let (limit, rounding) = ((WIDTH / noise).floor(), (sum.len() as f64).sqrt());
        if rounding > 0.5 * limit {
            return invalid(format!("noise {noise} is too much for {} parameters", sum.len()));
        }
        let key = self.next("step", |used| {
            if used.steps >= used.batches {
                return invalid("each private step needs a new batch from its loader");
            }
            used.steps += 1;
            Ok(used.steps)
        })?;
        let scale = (limit - rounding) * (1.0 - FLOAT_MARGIN) / clip;
        let mut words: Vec<_> =
            sum.iter().map(|x| ((x * scale).round() as i64).to_le_bytes()).collect();
        add_noise(&mut words, &key.digest())?;
        let unit = 1.0 / (scale * batch.min(records) as f64);
        sum.iter_mut().zip(words).for_each(|(x, word)| *x = i64::from_le_bytes(word) as f64 * unit);
        Ok(())
    }
}
