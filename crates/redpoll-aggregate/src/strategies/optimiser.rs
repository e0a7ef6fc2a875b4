//! Server optimisers, which treat the mean's distance from the model as a gradient.
//!
//! FedAvgM: Hsu et al. 2019, "Measuring the Effects of Non-Identical Data Distribution for
//! Federated Visual Classification". FedAdam, FedYogi and FedAdagrad: Reddi et al. 2021, "Adaptive
//! Federated Optimization". DiLoCo: Douillard et al. 2023, "DiLoCo: Distributed Low-Communication
//! Training of Language Models".

use redpoll_sys::text;
use redpoll_tensor::{Data, Dict, Key, Model, Spec, Tensor, Value};

use super::RoundContext;
use super::mean::{self, BLOCK, Sums, Weights};
use crate::kernel::{Rule, moment_dtype};
use crate::output::{Output, Unwritten};
use crate::pass::{Block, Buffers, Pass};
use crate::{Error, Result, threads};

/// Elements stepped at a time, few enough for the next step's memory to wait in a core's cache.
const STEP: usize = 4 << 10;

/// One tensor's first and second moment, or as much as is kept of them.
type MomentPair<T> = [Option<T>; 2];

/// What the state calls the moments that `rule` keeps.
fn names(rule: Rule) -> MomentPair<&'static str> {
    match rule {
        Rule::Momentum { .. } | Rule::Nesterov { .. } => [Some("u"), None],
        Rule::Adagrad { .. } => [None, Some("v")],
        Rule::Adam { .. } | Rule::Yogi { .. } => [Some("m"), Some("v")],
    }
}

/// Each tensor's moments in `state`. Before the first round there are none, and they count as zero.
pub(super) fn moments(
    rule: Rule,
    model: &Model,
    buffers: &[bool],
    state: &Dict,
) -> Result<Vec<MomentPair<Data>>> {
    let tensors = model.layout().iter().zip(buffers);
    let moments = tensors.map(|((name, spec), is_buffer)| {
        let find = |moment: Option<&str>| {
            let Some(moment) = moment.filter(|_| !state.is_empty()) else { return Ok(None) };
            let saved = match state.get(moment) {
                Some(Value::Dict(tensors)) => tensors.get(name),
                _ => None,
            };
            let expected = (moment_dtype(spec.dtype()), spec.shape());
            match saved {
                None if *is_buffer => Ok(None),
                Some(Value::Tensor(saved))
                    if !is_buffer && (saved.spec().dtype(), saved.spec().shape()) == expected =>
                {
                    Ok(Some(saved.data().clone()))
                }
                _ => Err(Error::Invalid(format!(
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
pub(super) fn step(
    mut rule: Rule,
    pass: Pass<'_>,
    mut context: RoundContext<'_>,
) -> Result<(Vec<Data>, Dict)> {
    if let Rule::Adam { lr, beta1, beta2, .. } = &mut rule {
        // Flower's correction, which counts one round more than the paper's.
        let t = context.round + 1;
        *lr = *lr * (1.0 - power(*beta2, t)).sqrt() / (1.0 - power(*beta1, t));
    }
    let old = moments(rule, &pass.reference.model, context.buffers, context.state)?;
    let mut outputs = pass.outputs()?;
    let mut new = Vec::new();
    for tensor in pass.tensors() {
        let len = tensor.bytes_as(moment_dtype(tensor.dtype())).len();
        let kept = names(rule).map(|name| name.filter(|_| !context.buffers[tensor.index]));
        let mut output = |moment: &str| {
            let spare =
                context.spare.get_mut(moment).map(|tensors| tensors.take::<Tensor>(tensor.name));
            Output::reusing(spare.and_then(|spare| spare.ok()?.into_parts().1.into_vec().ok()), len)
        };
        let [first, second] = kept.map(|name| name.map(&mut output).transpose());
        new.push([first?, second?]);
    }

    let span = pass.span();
    let mut jobs = Vec::new();
    for ((tensor, x), moments) in pass.tensors().zip(outputs.unwritten()).zip(&mut new) {
        let (dtype, span) = (tensor.dtype(), span(tensor.dtype()));
        let mut moments = moments.each_mut().map(|moment| moment.as_mut().map(Output::unwritten));
        for (block, x) in tensor.split(span).zip(x.chunks(span * dtype.size())) {
            jobs.push((split_off(&mut moments, &block), block, x));
        }
    }
    let weights = Weights::by_samples(&pass);
    threads::run(pass.threads, jobs, |(sums, buffers): &mut (Sums, _), (mut new, span, x)| {
        pass.fill_span(&span, BLOCK, x, buffers, |buffers, block, x| {
            if context.buffers[block.index] {
                return mean::of_block(&pass, &weights, sums, buffers, block, x);
            }
            let mean = sums.unrounded_mean(&pass, block, &weights, buffers)?;
            step_block(rule, &pass, block, mean, &old[block.index], (x, &mut new), buffers)
        })
    })?;

    let mut state = Dict::new();
    for (which, moment) in names(rule).into_iter().enumerate() {
        let Some(moment) = moment else { continue };
        let mut tensors = Dict::new();
        for (tensor, moments) in pass.tensors().zip(&mut new) {
            if let Some(bytes) = moments[which].take() {
                let spec = Spec::new(moment_dtype(tensor.dtype()), tensor.spec.shape())?;
                tensors.insert(
                    Key::from(tensor.name),
                    Tensor::from_data(spec, bytes.finish())?.into(),
                );
            }
        }
        state.insert(moment.into(), tensors.into());
    }
    Ok((outputs.finish(), state))
}

/// Takes the room for the moments of `block` from the front of `moments`.
fn split_off<'a>(
    moments: &mut MomentPair<Unwritten<'a>>,
    block: &Block<'_>,
) -> MomentPair<Unwritten<'a>> {
    let len = block.bytes_as(moment_dtype(block.dtype())).len();
    moments.each_mut().map(|moment| moment.as_mut().map(|bytes| bytes.split_off(len)))
}

/// Steps `block` of the model towards `mean`. Its values go to `out`, and its moments to `new`.
fn step_block(
    rule: Rule,
    pass: &Pass<'_>,
    block: &Block<'_>,
    mean: &[f64],
    old: &MomentPair<Data>,
    (out, new): (&mut [u8], &mut MomentPair<Unwritten<'_>>),
    buffers: &mut Buffers,
) -> Result<()> {
    let (backend, dtype, kept_as) = (pass.backend, block.dtype(), moment_dtype(block.dtype()));
    let mut state_is_finite = true;
    let mut scratch = [Vec::new(), Vec::new()];
    let parts = block.split(STEP).zip(out.chunks_mut(STEP * dtype.size()));
    for ((part, x), mean) in parts.zip(mean.chunks(STEP)) {
        let bytes = part.bytes_as(kept_as);
        let mut moments = old.iter().zip(&mut scratch).map(|(old, scratch)| {
            old.as_ref().map_or(Ok(&[][..]), |old| old.view(bytes.clone(), scratch))
        });
        let mut moment = || moments.next().transpose().map(Option::unwrap_or_default);
        let old = [pass.expected(&part, buffers)?, moment()?, moment()?];
        let [m, v] = split_off(new, &part).map(|new| new.map(Unwritten::zero).unwrap_or_default());
        backend.optimise(rule, dtype, mean, old, [x, m, v]);
        pass.check_inputs_by_result(&part, x, backend.all_finite(dtype, x), buffers)?;
        state_is_finite &= backend.all_finite(kept_as, m) && backend.all_finite(kept_as, v);
    }
    if !state_is_finite {
        return Err(Error::Round(format!(
            "the optimiser's state for tensor {} would overflow: the updates are too far from the model",
            text::line(block.name)
        )));
    }
    Ok(())
}
