//! Adds arrays side by side, a block at a time, so that memory follows one array and not their count.

use redpoll_sys::memory::zeroed;
use redpoll_tensor::{DType, Data, Spec, Tensor};

use crate::fold::{Fold, Op};
use crate::reader::BlockReader;
use crate::{Error, Result, kernel, threads};

/// Elements summed at a time: their sums stay in a core's cache, and the reads are long.
const BLOCK: usize = 16 << 10;

/// The sum of `arrays`, which all have `spec`, in their order and rounded once. Bools are counted, as
/// `int64`. An [`Error::Round`] says that the sum is not finite, or does not fit the dtype.
pub(crate) fn sum_arrays(spec: &Spec, arrays: &[Data]) -> Result<Tensor> {
    let dtype = spec.dtype();
    let result = match dtype {
        DType::Bool => Spec::new(DType::I64, spec.shape())?.at_home(spec.home().clone()),
        _ => spec.clone(),
    };
    let mut bytes = zeroed(result.bytes())?;
    let blocks = bytes.chunks_mut(BLOCK * result.dtype().size()).enumerate().collect();
    let threads = threads::count(None, spec.bytes().saturating_mul(arrays.len()));
    threads::run(threads, blocks, |(fold, reader): &mut (Fold, BlockReader), (block, out)| {
        let (start, len) = (block * BLOCK, out.len() / result.dtype().size());
        fold.start(Op::Sum, dtype, len);
        for array in arrays {
            fold.add(0, reader.read(array, start * dtype.size()..(start + len) * dtype.size())?);
        }
        if dtype == DType::Bool {
            for (count, out) in fold.integers().iter().zip(out.chunks_exact_mut(size_of::<i64>())) {
                out.copy_from_slice(&(*count as i64).to_le_bytes());
            }
        } else if fold.finish(1, out).is_err() || !kernel::fastest().all_finite(dtype, out) {
            return Err(Error::Round(format!("overflows {dtype}")));
        }
        Ok(())
    })?;
    Ok(Tensor::from_data(result, bytes.into())?)
}
