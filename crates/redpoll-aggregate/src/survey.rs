//! Measures models, for people who wonder which of them to trust.

use redpoll_tensor::{Data, Model, Spec};

use crate::{Error, Result, kernel};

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

/// For each tensor of `centre`, the squared distance of `model`'s from it. Infinities are skipped.
pub fn squared_distances(centre: &Model, model: &Model) -> Result<Vec<f64>> {
    let backend = kernel::fastest();
    let theirs =
        model.paired_with(centre.layout()).map_err(|how| Error::Setting(how.to_string()))?;
    let (mut scratch, mut wide) = (Vec::new(), [Vec::new(), Vec::new()]);
    let tensors = centre.layout().iter().zip(centre.data()).zip(theirs);
    let distances = tensors.map(|(((_, spec), ours), theirs)| {
        let mut total = [0.0];
        theirs.for_each_chunk(|start, chunk| {
            let rows = [chunk, ours.view(start..start + chunk.len(), &mut scratch)?];
            let len = chunk.len() / spec.dtype().size();
            for (row, values) in rows.into_iter().zip(&mut wide) {
                values.resize(len, 0.0);
                backend.widen(spec.dtype(), row, values);
                values.resize(len.next_multiple_of(4), 0.0);
                values
                    .iter_mut()
                    .for_each(|value| *value = if value.is_infinite() { 0.0 } else { *value });
            }
            backend.distances(&[&wide[0], &wide[1]], &mut total);
            Ok::<_, Error>(())
        })?;
        Ok(total[0])
    });
    distances.collect()
}
