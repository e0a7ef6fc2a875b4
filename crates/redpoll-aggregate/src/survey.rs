//! Measures models, for people who wonder which of them to trust.

use redpoll_tensor::{DType, Data, Model, Spec};

use crate::{Error, Result, kernel, threads};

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

/// Whether distances count a tensor of `model`. Counters would drown out the weights.
pub fn is_a_weight(model: &Model) -> impl Fn(&Spec) -> bool + use<> {
    let any_float = model.layout().iter().any(|(_, spec)| spec.dtype().is_float());
    move |spec| !any_float || spec.dtype().is_float()
}

/// For each tensor of `centre`, the squared distance of `model`'s from it. Infinities are skipped.
pub fn squared_distances(centre: &Model, model: &Model) -> Result<Vec<f64>> {
    let theirs =
        model.paired_with(centre.layout()).map_err(|how| Error::Invalid(how.to_string()))?;
    let (mut ruler, tensors) =
        (Ruler::default(), centre.layout().iter().zip(centre.data()).zip(&theirs));
    tensors.map(|(((_, spec), ours), theirs)| ruler.squared(spec.dtype(), ours, theirs)).collect()
}

/// The Euclidean distance of each update's weights from those of `centre`, whose layout they have.
pub(crate) fn distances(centre: &Model, updates: &[&[Data]]) -> Result<Vec<f64>> {
    let (mut found, counts) = (vec![0.0_f64; updates.len()], is_a_weight(centre));
    let threads = threads::count(None, centre.layout().bytes().saturating_mul(updates.len()));
    let jobs = updates.iter().zip(&mut found).collect();
    threads::run(threads, jobs, |ruler: &mut Ruler, (update, distance)| {
        let tensors = centre.layout().iter().zip(centre.data()).zip(*update);
        for (((_, spec), ours), theirs) in tensors.filter(|(((_, spec), _), _)| counts(spec)) {
            *distance += ruler.squared(spec.dtype(), ours, theirs)?;
        }
        *distance = distance.sqrt();
        Ok::<_, Error>(())
    })?;
    Ok(found)
}

#[derive(Default)]
struct Ruler {
    scratch: [Vec<u8>; 2],
    wide: [Vec<f64>; 2],
}

impl Ruler {
    fn squared(&mut self, dtype: DType, ours: &Data, theirs: &Data) -> Result<f64> {
        const BLOCK: usize = 64 << 10;
        let (backend, mut total) = (kernel::fastest(), [0.0]);
        for start in (0..ours.len()).step_by(BLOCK) {
            redpoll_sys::interrupt::check()?;
            let (range, [one, other]) = (start..ours.len().min(start + BLOCK), &mut self.scratch);
            let rows = [ours.view(range.clone(), one)?, theirs.view(range, other)?];
            if let Some(sum) =
                (dtype == DType::F32).then(|| narrow(rows)).filter(|sum| sum.is_finite())
            {
                total[0] += f64::from(sum);
                continue;
            }
            let len = rows[0].len() / dtype.size();
            for (row, values) in rows.into_iter().zip(&mut self.wide) {
                values.resize(len, 0.0);
                backend.widen(dtype, row, values);
                values.resize(len.next_multiple_of(4), 0.0);
                values
                    .iter_mut()
                    .for_each(|value| *value = if value.is_infinite() { 0.0 } else { *value });
            }
            backend.distances(&[&self.wide[0], &self.wide[1]], &mut total);
        }
        Ok(total[0])
    }
}

/// In f32, which is several times as quick and gives people enough digits, unless it is out of range.
fn narrow(rows: [&[u8]; 2]) -> f32 {
    const LANES: usize = 16;
    let [(ours, our_rest), (theirs, their_rest)] =
        rows.map(|row| row.as_chunks::<4>().0.as_chunks::<LANES>());
    let mut sums = [0.0_f32; LANES];
    let mut add = |ours: &[[u8; 4]], theirs: &[[u8; 4]]| {
        for ((sum, a), b) in sums.iter_mut().zip(ours).zip(theirs) {
            let gap = f32::from_le_bytes(*a) - f32::from_le_bytes(*b);
            *sum += gap * gap;
        }
    };
    ours.iter().zip(theirs).for_each(|(ours, theirs)| add(ours, theirs));
    add(our_rest, their_rest);
    sums.iter().sum()
}
