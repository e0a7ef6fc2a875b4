//! Adds arrays side by side, a block at a time, so that memory does not grow with the count of
//! arrays.

use redpoll_sys::memory::zeroed;
use redpoll_tensor::{Spec, Tensor};

use crate::fold::{Fold, Op};
use crate::reader::BlockReader;
use crate::{Error, Result, kernel, threads};

/// Elements summed at a time: their sums stay in a core's cache, and the reads are long.
const BLOCK: usize = 16 << 10;

/// The sum of `arrays`, in their order. All have the shape of `spec`. Floats have its dtype too,
/// and their sum is rounded once. Integers and bools may have any dtypes, and their sum is `int64`.
/// An [`Error::Round`] says that the sum is not finite, or does not fit.
pub(crate) fn sum_arrays(spec: &Spec, arrays: &[Tensor]) -> Result<Tensor> {
    let result = spec.of_sums()?;
    let dtype = result.dtype();
    let mut bytes = zeroed(result.bytes())?;
    let blocks = bytes.chunks_mut(BLOCK * dtype.size()).enumerate().collect();
    let threads = threads::count(None, spec.bytes().saturating_mul(arrays.len()));
    threads::run(threads, blocks, |(fold, reader): &mut (Fold, BlockReader), (block, out)| {
        let (start, len) = (block * BLOCK, out.len() / dtype.size());
        fold.start(Op::Sum, dtype, len);
        for array in arrays {
            let own = array.spec().dtype();
            let range = start * own.size()..(start + len) * own.size();
            fold.add_as(own, 0, reader.read(array.data(), range)?);
        }
        if fold.finish(1, out).is_err() || !kernel::fastest().all_finite(dtype, out) {
            return Err(Error::Round(format!(" overflows {dtype}")));
        }
        Ok(())
    })?;
    Ok(Tensor::from_data(result, bytes.into())?)
}
