//! Keeps users' own strategies by name, and calls them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use redpoll_sys::memory::zeroed;
use redpoll_sys::process::{in_the_original, lock};
use redpoll_sys::text;
use redpoll_tensor::{DType, Data, Dict, Model, Spec, Tensor, Value, codec};

use super::RoundContext;
use crate::pass::Pass;
use crate::{Error, Label, Result, Update, UserError};

/// What a strategy of your own works with.
#[non_exhaustive]
pub struct Step<'a> {
    /// The current model, if the aggregator was given one.
    pub model: Option<&'a Model>,
    /// The checked updates, in the order of their peers. Those on disk are read when they are used.
    pub updates: &'a [Update],
    /// The strategy's own state between rounds. It is saved in snapshots and checkpoints. If the
    /// step fails, its changes are dropped.
    pub state: &'a mut Dict,
    /// The round, from 1.
    pub round: u64,
    /// The values of the options, in the order in which they were registered.
    pub options: &'a [(String, f64)],
}

pub(super) type StepFn = Arc<dyn Fn(Step<'_>) -> Result<Model, UserError> + Send + Sync>;
type Registered = (Vec<(String, f64)>, StepFn);

pub(super) fn registry() -> MutexGuard<'static, BTreeMap<String, Registered>> {
    static REGISTRY: Mutex<BTreeMap<String, Registered>> = Mutex::new(BTreeMap::new());
    lock(&REGISTRY)
}

pub(super) fn find(name: &str) -> Option<Registered> {
    registry().get(name).cloned()
}

pub(super) fn names() -> Vec<String> {
    registry().keys().cloned().collect()
}

pub(super) fn step(
    step: &StepFn,
    options: &[(String, f64)],
    pass: Pass<'_>,
    context: RoundContext<'_>,
) -> Result<(Vec<Data>, Dict)> {
    let reference = pass.reference;
    let model = matches!(reference.label, Label::Model).then_some(&reference.model);
    let mut updates = Vec::new();
    let scanned = (!pass.checked).then(|| reference.clone().scanned(pass.backend)).transpose()?;
    for peer in pass.peers {
        if let Some(reference) = &scanned {
            reference.check_values(pass.backend, peer)?;
        }
        updates.push(peer.to_update(&reference.model));
    }
    let mut state = context.state.clone();
    let given = Step { model, updates: &updates, state: &mut state, round: context.round, options };
    let result = in_the_original(|| step(given));
    let result = Update::new(to_dtypes(&pass, &result.map_err(Error::Strategy)?)?, 1);
    // A state that can't be saved is refused now, not when the round is over.
    codec::Encoded::new(&Value::Dict(state.clone()))?;

    // Wrong names or shapes are the strategy's fault, and so `Invalid`. An overflow may come from a
    // huge update, and so only fails the round.
    let blame = |kind: fn(String) -> Error| {
        move |error| match error {
            Error::BadUpdate(bad) => kind(refusal(bad.cause())),
            other => other,
        }
    };
    let peer = reference.pair(Label::Index(0), &result).map_err(blame(Error::Invalid))?;
    reference.check_values(pass.backend, &peer).map_err(blame(Error::Round))?;
    let data = peer.data.iter().map(|data| data.to_vec().map(Data::from));
    Ok((data.collect::<Result<_, _>>()?, state))
}

fn refusal(cause: &str) -> String {
    format!("the strategy's result is refused\n  {cause}")
}

/// `model` in the reference's dtypes: a mean of counters, say, comes as floats.
fn to_dtypes(pass: &Pass<'_>, model: &Model) -> Result<Model> {
    let tensors = model.iter().map(|(name, tensor)| {
        let wanted = pass.reference.model.get(name).map(|expected| expected.spec().dtype());
        let is_other =
            |dtype: &DType| *dtype != tensor.spec().dtype() && !tensor.spec().is_complex();
        let Some(dtype) = wanted.filter(is_other) else { return Ok((name, tensor)) };
        let values = tensor.to_f64()?;
        let mut bytes = zeroed(values.len() * dtype.size())?;
        pass.backend.round(dtype, &values, &mut bytes);
        let rounded = Tensor::from_data(Spec::new(dtype, tensor.spec().shape())?, bytes.into())?;
        if !dtype.is_float() {
            let fits = |(value, rounded): &(&f64, f64)| (*value - rounded).abs() <= 0.5;
            if let Some((value, _)) = values.iter().zip(rounded.to_f64()?).find(|pair| !fits(pair))
            {
                let name = text::line(name);
                let cause = format!("tensor {name} holds {value}, which is no {dtype}");
                return Err(Error::Round(refusal(&cause)));
            }
        }
        Ok((name, rounded))
    });
    let rounded = Model::new(tensors.collect::<Result<Vec<_>>>()?)?;
    match model.layout().tree() {
        Some(tree) => Ok(rounded.in_tree(tree.clone())?),
        None => Ok(rounded),
    }
}
