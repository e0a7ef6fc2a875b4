//! Server optimisers, which treat the mean's distance from the model as a gradient.
//!
//! FedAvgM: Hsu et al. 2019, "Measuring the Effects of Non-Identical Data Distribution for
//! Federated Visual Classification". FedAdam, FedYogi and FedAdagrad: Reddi et al. 2021, "Adaptive
//! Federated Optimization".

use redpoll_tensor::{DType, Data, Dict, Key, Model, Spec, Tensor, Value, text, zeroed};

use super::Turn;
use super::mean::{self, BLOCK, Sums, Weights};
use crate::kernel::Rule;
use crate::pass::{Block, Buffers, Pass};
use crate::{Error, Result, threads};

/// Elements stepped at a time, all within the first cache.
const STEP: usize = 512;

/// One tensor's first and second moment, or as much as is kept of them.
type Pair<T> = [Option<T>; 2];

/// What the state calls the moments that `rule` keeps.
fn names(rule: Rule) -> Pair<&'static str> {
    match rule {
        Rule::Momentum { .. } => [Some("u"), None],
        Rule::Adagrad { .. } => [None, Some("v")],
        Rule::Adam { .. } | Rule::Yogi { .. } => [Some("m"), Some("v")],
    }
}

fn state_dtype(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

/// Each tensor's moments in `state`. Before the first round there are none, and they count as zero.
pub(super) fn moments(
    rule: Rule,
    model: &Model,
    buffers: &[bool],
    state: &Dict,
) -> Result<Vec<Pair<Data>>> {
    let tensors = model.layout().iter().zip(buffers);
    let moments = tensors.map(|((name, spec), is_buffer)| {
        let find = |moment: Option<&str>| {
            let Some(moment) = moment.filter(|_| !state.is_empty()) else { return Ok(None) };
            let saved = match state.get(moment) {
                Some(Value::Dict(tensors)) => tensors.get(name),
                _ => None,
            };
            let expected = (state_dtype(spec.dtype()), spec.shape());
            match saved {
                None if *is_buffer => Ok(None),
                Some(Value::Tensor(saved))
                    if !is_buffer && (saved.spec().dtype(), saved.spec().shape()) == expected =>
                {
                    Ok(Some(saved.data().clone()))
                }
                _ => Err(Error::Setting(format!(
                    "the saved state is of another model or other buffers: it does not fit tensor {}",
                    text::line(name)
                ))),
            }
        };
        let [first, second] = names(rule).map(find);
        Ok([first?, second?])
    });
    moments.collect()
}

/// `base` to the power of `exponent`, by multiplications alone: `pow` differs between systems.
fn power(mut base: f64, mut exponent: u64) -> f64 {
    let mut result = 1.0;
    while exponent > 0 {
        result *= if exponent % 2 == 1 { base } else { 1.0 };
        (base, exponent) = (base * base, exponent / 2);
    }
    result
}

/// The new moments go to new buffers, so that a round that fails changes no state.
pub(super) fn step(mut rule: Rule, pass: Pass<'_>, turn: Turn<'_>) -> Result<(Vec<Data>, Dict)> {
    if let Rule::Adam { lr, beta1, beta2, .. } = &mut rule {
        // Flower's correction, which counts one round more than the paper's.
        let t = turn.round + 1;
        *lr = *lr * (1.0 - power(*beta2, t)).sqrt() / (1.0 - power(*beta1, t));
    }
    let old = moments(rule, &pass.reference.model, turn.buffers, turn.state)?;
    let mut outputs = pass.outputs()?;
    let mut new = Vec::new();
    for tensor in pass.tensors() {
        let len = tensor.bytes_as(state_dtype(tensor.dtype())).len();
        let kept = names(rule).map(|name| name.filter(|_| !turn.buffers[tensor.place]));
        let [first, second] = kept.map(|name| name.map(|_| zeroed(len)).transpose());
        new.push([first?, second?]);
    }

    let span = pass.span();
    let mut jobs = Vec::new();
    for ((tensor, x), moments) in pass.tensors().zip(&mut outputs).zip(&mut new) {
        let moments = moments.each_mut().map(Option::as_deref_mut);
        jobs.extend(Outputs { block: tensor, x, moments }.split(span));
    }
    let weights = Weights::by_samples(&pass);
    threads::run(pass.threads, jobs, |scratch, span| {
        span.split(BLOCK).try_for_each(|out| match turn.buffers[out.block.place] {
            true => mean::of_block(&pass, &weights, scratch, &out.block, out.x),
            false => step_block(rule, &pass, &weights, &old[out.block.place], scratch, out),
        })
    })?;

    let mut state = Dict::new();
    for (which, moment) in names(rule).into_iter().enumerate() {
        let Some(moment) = moment else { continue };
        let mut tensors = Dict::new();
        for (tensor, moments) in pass.tensors().zip(&mut new) {
            if let Some(bytes) = moments[which].take() {
                let spec = Spec::new(state_dtype(tensor.dtype()), tensor.spec.shape())?;
                tensors
                    .insert(Key::from(tensor.name), Tensor::from_data(spec, bytes.into())?.into());
            }
        }
        state.insert(moment.into(), tensors.into());
    }
    Ok((outputs.into_iter().map(Data::from).collect(), state))
}

/// Where a block's new values and moments go.
struct Outputs<'a> {
    block: Block<'a>,
    x: &'a mut [u8],
    moments: Pair<&'a mut [u8]>,
}

impl<'a> Outputs<'a> {
    fn split(self, len: usize) -> impl Iterator<Item = Outputs<'a>> {
        let dtype = self.block.dtype();
        let size = state_dtype(dtype).size();
        let mut moments =
            self.moments.map(|moment| moment.map(|bytes| bytes.chunks_mut(len * size)));
        self.block.split(len).zip(self.x.chunks_mut(len * dtype.size())).map(move |(block, x)| {
            let moments = moments.each_mut().map(|chunks| chunks.as_mut().and_then(Iterator::next));
            Outputs { block, x, moments }
        })
    }
}

fn step_block(
    rule: Rule,
    pass: &Pass<'_>,
    weights: &Weights,
    old: &Pair<Data>,
    (sums, buffers): &mut (Sums, Buffers),
    Outputs { block, x: result, moments }: Outputs<'_>,
) -> Result<()> {
    let (backend, dtype) = (pass.backend, block.dtype());
    let kept_as = state_dtype(dtype);
    sums.add_peers(pass, &block, weights, buffers)?;
    let mean = sums.mean(backend, weights);
    // Where the model is infinite the step ignores the mean, which may be bad all the same.
    let mut finite = backend.all_finite(DType::F64, bytemuck::cast_slice(mean));
    let mut state_is_finite = true;

    let model = pass.expected(&block, buffers)?.chunks(STEP * dtype.size());
    let steps = Outputs { block: block.clone(), x: result, moments }.split(STEP);
    let (mut x, mut wide, mut scratch) = ([0.0; STEP], [[0.0; STEP]; 2], Vec::new());
    for ((out, mean), model) in steps.zip(mean.chunks(STEP)).zip(model) {
        let x = &mut x[..mean.len()];
        let mut wide = wide.each_mut().map(|moment| &mut moment[..mean.len()]);
        backend.widen(dtype, model, x);
        for (old, wide) in old.iter().zip(&mut wide) {
            match old {
                Some(old) => backend.widen(
                    kept_as,
                    old.view(out.block.bytes_as(kept_as), &mut scratch)?,
                    wide,
                ),
                None => wide.fill(0.0),
            }
        }
        let [m, v] = &mut wide;
        backend.optimise(rule, mean, x, m, v);
        backend.round(dtype, x, out.x);
        finite &= backend.all_finite(dtype, out.x);
        for (new, wide) in out.moments.into_iter().zip(wide) {
            if let Some(new) = new {
                backend.round(kept_as, wide, new);
                state_is_finite &= backend.all_finite(kept_as, new);
            }
        }
    }
    pass.vouch(&block, result, finite, buffers)?;
    if !state_is_finite {
        return Err(Error::Round(format!(
            "the optimiser's state for tensor {} would overflow: the updates are too far from the model",
            text::line(block.name)
        )));
    }
    Ok(())
}
