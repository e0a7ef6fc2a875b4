//! What every back end can do, and the types that its kernels take.

use redpoll_tensor::DType;

use super::network::Network;

/// The bytes of one peer that are sorted side by side.
pub(crate) const TILE: usize = 256;
/// The elements whose squared differences are summed, in four lanes, before they join a total.
pub(crate) const STRIP: usize = 512;

/// What a sum starts from. Unlike +0, −0 keeps the sign of a sum of negative zeros.
pub(crate) const EMPTY_SUM: f64 = -0.0;

/// One row of a tile.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct TileRow(pub(crate) [u8; TILE]);

/// One step of a server optimiser, on one element.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    Momentum { lr: f64, momentum: f64 },
    Nesterov { lr: f64, momentum: f64 },
    Adam { lr: f64, beta1: f64, beta2: f64, tau: f64 },
    Yogi { lr: f64, beta1: f64, beta2: f64, tau: f64 },
    Adagrad { lr: f64, tau: f64 },
}

impl Rule {
    /// Moves `x` towards `mean`, and the moments `m` and `v` with it. An infinite `x` becomes the mean.
    #[inline(always)]
    pub(super) fn apply(self, mean: f64, x: &mut f64, m: &mut f64, v: &mut f64) {
        let delta = if x.is_finite() { mean - *x } else { 0.0 };
        let square = delta * delta;
        *x = if x.is_finite() { *x } else { mean };
        match self {
            Self::Momentum { lr, momentum } => {
                *m = momentum * *m - delta;
                *x -= lr * *m;
            }
            Self::Nesterov { lr, momentum } => {
                *m = momentum * *m + delta;
                *x += lr * (delta + momentum * *m);
            }
            Self::Adam { lr, beta1, beta2, tau } => {
                *m = beta1 * *m + (1.0 - beta1) * delta;
                *v = beta2 * *v + (1.0 - beta2) * square;
                *x += lr * *m / (v.sqrt() + tau);
            }
            Self::Yogi { lr, beta1, beta2, tau } => {
                let sign =
                    if *v > square { 1.0 } else { 0.0 } - if *v < square { 1.0 } else { 0.0 };
                *m = beta1 * *m + (1.0 - beta1) * delta;
                *v -= (1.0 - beta2) * square * sign;
                *x += lr * *m / (v.sqrt() + tau);
            }
            Self::Adagrad { lr, tau } => {
                *v += square;
                *x += lr * delta / (v.sqrt() + tau);
            }
        }
    }
}

/// Whether some rows are the first of a mean, the last, or both.
pub(crate) struct Ends<'a> {
    /// These rows are the first, so the sums' old values are ignored.
    pub(crate) starts: bool,
    /// If the rows are the last: the total weight, and where the rounded mean goes. The sums are
    /// then left in no useful state.
    pub(crate) mean: Option<(f64, &'a mut [u8])>,
}

impl Ends<'_> {
    /// [`Backend::add_rows`], as one loop for each of its steps.
    pub(super) fn add_in_steps(
        self,
        backend: &dyn Backend,
        dtype: DType,
        rows: &[&[u8]],
        weights: &[f64],
        sums: &mut [f64],
    ) {
        if self.starts {
            sums.fill(EMPTY_SUM);
        }
        backend.accumulate(dtype, rows, weights, sums);
        if let Some((total, out)) = self.mean {
            backend.divide(sums, total);
            backend.round(dtype, sums, out);
        }
    }
}

/// The kernels, for one instruction set.
pub(crate) trait Backend: Sync {
    /// Whether `bytes` has no NaN and no infinity.
    fn all_finite(&self, dtype: DType, bytes: &[u8]) -> bool;

    /// Adds each row times its weight to `sums`, in order.
    fn accumulate(&self, dtype: DType, rows: &[&[u8]], weights: &[f64], sums: &mut [f64]);

    /// As [`Backend::accumulate`] with weights that are counts, and starts or ends a mean too.
    fn add_rows(
        &self,
        dtype: DType,
        rows: &[&[u8]],
        weights: &[f64],
        sums: &mut [f64],
        ends: Ends<'_>,
    );

    /// Divides each of `values` by `divisor`.
    fn divide(&self, values: &mut [f64], divisor: f64);

    /// Sets `values` to the elements of `bytes`.
    fn widen(&self, dtype: DType, bytes: &[u8], values: &mut [f64]);

    /// Rounds each of `values` once, to the nearest, with ties to even.
    fn round(&self, dtype: DType, values: &[f64], bytes: &mut [u8]);

    /// Applies `rule` to each element. `old` and `new` are the model, which holds floats, and its two
    /// moments, in [`moment_dtype`]. A moment that is empty counts as zero, or is not kept.
    fn optimise(
        &self,
        rule: Rule,
        dtype: DType,
        mean: &[f64],
        old: [&[u8]; 3],
        new: [&mut [u8]; 3],
    );

    /// Orders each column of `tile`, which has no NaN, at least in the ranks that `network` wants.
    fn sort(&self, dtype: DType, network: &Network, tile: &mut [TileRow]);

    /// Adds the squared distance of each two `strips` a > b to `totals[a * (a - 1) / 2 + b]`.
    /// Each has the same length, a multiple of four.
    fn distances(&self, strips: &[&[f64]], totals: &mut [f64]);

    /// Sets `squares` to the squared distance of each of `rows` from `centre`, with infinities as 0.
    ///
    /// `f32` is summed in 16 lanes of `f32`, which is quick and has digits enough for people to read.
    /// If that sum is not finite, and for other dtypes, it is summed in four lanes of `f64`.
    fn squares_from(&self, dtype: DType, centre: &[u8], rows: &[&[u8]], squares: &mut [f64]);
}

/// The dtype of an optimiser's moments for a tensor of `dtype`.
pub(crate) fn moment_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

/// The index of the distance between two different peers, in a triangular table.
pub(crate) fn pair(a: usize, b: usize) -> usize {
    let (a, b) = (a.max(b), a.min(b));
    a * (a - 1) / 2 + b
}
