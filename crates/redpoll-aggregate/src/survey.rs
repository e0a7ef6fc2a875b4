//! Measures models: their values that are not finite, their distances from each other, and
//! outliers.

use redpoll_tensor::{DType, Data, Model, Spec};

use crate::reader::BlockReader;
use crate::{Error, Result, kernel, threads};

/// The bytes of a tensor whose squared differences are summed before they join the tensor's total.
/// The last bits of a distance depend on it.
pub(crate) const SEGMENT: usize = 64 << 10;

/// How many values are NaN, and how many are infinite.
pub fn non_finite(spec: &Spec, data: &Data) -> Result<(usize, usize)> {
    let (backend, dtype) = (kernel::fastest(), spec.dtype());
    let (mut nans, mut infinities) = (0, 0);
    data.for_each_chunk(|_, chunk| {
        if !backend.all_finite(dtype, chunk) {
            let mut values = vec![0.0; chunk.len() / dtype.size()];
            backend.widen(dtype, chunk, &mut values);
            nans += values.iter().filter(|value| value.is_nan()).count();
            infinities += values.iter().filter(|value| value.is_infinite()).count();
        }
        Ok::<_, Error>(())
    })?;
    Ok((nans, infinities))
}

/// A test of whether a tensor of `model` is part of distances. Integers are left out if the model
/// has floats, since counters would outweigh the weights.
pub fn is_a_weight(model: &Model) -> impl Fn(&Spec) -> bool + use<> {
    let any_float = model.layout().iter().any(|(_, spec)| spec.dtype().is_float());
    move |spec| !any_float || spec.dtype().is_float()
}

/// For each tensor of `centre`, the squared distance of `model`'s from it. Infinities are skipped.
pub fn squared_distances(centre: &Model, model: &Model) -> Result<Vec<f64>> {
    let theirs =
        model.paired_with(centre.layout()).map_err(|how| Error::Invalid(how.to_string()))?;
    let (mut readers, tensors) =
        (DistanceReaders::default(), centre.layout().iter().zip(centre.data()).zip(&theirs));
    tensors.map(|(((_, spec), ours), theirs)| readers.squared(spec.dtype(), ours, theirs)).collect()
}

/// The Euclidean distance of each update's weights from those of `centre`, whose layout they have.
pub(crate) fn distances(centre: &Model, updates: &[&[Data]]) -> Result<Vec<f64>> {
    let (mut found, counts) = (vec![0.0_f64; updates.len()], is_a_weight(centre));
    let threads = threads::count(None, centre.layout().bytes().saturating_mul(updates.len()));
    let jobs = updates.iter().zip(&mut found).collect();
    threads::run(threads, jobs, |readers: &mut DistanceReaders, (update, distance)| {
        let tensors = centre.layout().iter().zip(centre.data()).zip(*update);
        let tensors = tensors.filter(|(((_, spec), _), _)| counts(spec));
        let tensors: Vec<_> =
            tensors.map(|(((_, spec), ours), theirs)| (spec.dtype(), ours, theirs)).collect();
        for (dtype, ours, theirs) in &tensors {
            *distance += readers.squared(*dtype, ours, theirs)?;
        }
        *distance = distance.sqrt();
        if distance.is_infinite() {
            *distance = readers.scaled_distance(&tensors)?;
        }
        Ok::<_, Error>(())
    })?;
    Ok(found)
}

/// Measures one tensor against another, with a reader for each.
#[derive(Default)]
struct DistanceReaders([BlockReader; 2]);

impl DistanceReaders {
    fn squared(&mut self, dtype: DType, ours: &Data, theirs: &Data) -> Result<f64> {
        let (backend, mut total) = (kernel::fastest(), 0.0);
        for start in (0..ours.len()).step_by(SEGMENT) {
            redpoll_sys::interrupt::check()?;
            let (range, [one, other]) = (start..ours.len().min(start + SEGMENT), &mut self.0);
            let (centre, row) = (one.read(ours, range.clone())?, other.read(theirs, range)?);
            let mut square = [0.0];
            backend.squares_from(dtype, centre, &[row], &mut square);
            total += square[0];
        }
        Ok(total)
    }

    /// The distance between pairs of tensors whose differences are too large to square, above about 1e154.
    fn scaled_distance(&mut self, tensors: &[(DType, &Data, &Data)]) -> Result<f64> {
        let (backend, scale, mut total) = (kernel::fastest(), 0.5_f64.powi(600), 0.0);
        for (dtype, ours, theirs) in tensors {
            for start in (0..ours.len()).step_by(SEGMENT) {
                redpoll_sys::interrupt::check()?;
                let range = start..ours.len().min(start + SEGMENT);
                let [mut centre, mut row] = [(); 2].map(|()| vec![0.0; range.len() / dtype.size()]);
                backend.widen(*dtype, self.0[0].read(ours, range.clone())?, &mut centre);
                backend.widen(*dtype, self.0[1].read(theirs, range)?, &mut row);
                let gaps = centre.iter().zip(&row).map(|(a, b)| a * scale - b * scale);
                total += gaps.filter(|gap| gap.is_finite()).map(|gap| gap * gap).sum::<f64>();
            }
        }
        Ok(total.sqrt() / scale)
    }
}

/// The indices of the largest `sizes`, if they are over a thousand times the median. Less extreme
/// ones are no outliers: a result may be finite with them.
pub(crate) fn outliers(sizes: &[f64]) -> Vec<usize> {
    const FACTOR: f64 = 1000.0;
    let mut ordered = sizes.to_vec();
    ordered.sort_by(f64::total_cmp);
    let Some(largest) = ordered.last() else { return Vec::new() };
    // The median counts as at least 1. Otherwise, if most clients changed nothing, every honest one
    // would be an outlier.
    let usual = ordered[(ordered.len() - 1) / 2].max(1.0);
    let limit = (FACTOR * usual).max((largest / FACTOR).min(f64::MAX));
    let is_usual = |index: &usize| sizes[*index] <= limit;
    (0..sizes.len()).filter(|index| !is_usual(index)).collect()
}
