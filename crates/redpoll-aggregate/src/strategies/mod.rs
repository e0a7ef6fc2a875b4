//! The rules that turn a round's updates into the next model.

mod context;
mod custom;
pub(crate) mod fedbuff;
mod fednova;
mod krum;
mod mean;
mod optimiser;
mod ranks;
mod register;
mod scaffold;
mod spec;

use redpoll_tensor::{Data, Dict, Model, Value};

pub(crate) use context::RoundContext;
pub use custom::Step;
pub use register::register_strategy;
pub use spec::Strategy;

use crate::pass::Pass;
use crate::update::Peer;
use crate::{BadUpdate, Result};
use spec::Kind;

/// The next model's tensors, and the next state.
pub(crate) fn step(
    strategy: &Strategy,
    pass: Pass<'_>,
    context: RoundContext<'_>,
) -> Result<(Vec<Data>, Dict)> {
    let count = pass.peers.len();
    let data = match &strategy.kind {
        Kind::Mean => mean::weighted(pass),
        Kind::Optimiser(rule) => return optimiser::step(*rule, pass, context),
        Kind::Scaffold => return scaffold::step(pass, context),
        Kind::FedNova => fednova::step(pass, context.buffers),
        Kind::Median => ranks::mean_of(pass, (count - 1) / 2..count / 2 + 1),
        Kind::TrimmedMean { trim } => {
            // 0.29 is a little less than 29/100, and the user meant the latter.
            let cut = ((trim * count as f64 * (1.0 + f64::EPSILON)) as usize).min((count - 1) / 2);
            ranks::mean_of(pass, cut..count - cut)
        }
        Kind::Krum { faulty, keep } => krum::krum(pass, *faulty, *keep),
        Kind::Bulyan { faulty } => krum::bulyan(pass, *faulty),
        Kind::Custom(step) => return custom::step(step, &strategy.options, pass, context),
    };
    Ok((data?, Dict::new()))
}

/// Fails if the update of `peer` lacks what `strategy` needs beside the `model`.
pub(crate) fn check_peer(strategy: &Strategy, model: &Model, peer: &Peer) -> Result<(), BadUpdate> {
    match &strategy.kind {
        Kind::Scaffold => scaffold::change_of(peer, model).map(drop),
        Kind::FedNova => fednova::steps_of(peer).map(drop),
        _ => Ok(()),
    }
}

/// Fails unless `strategy` can go on from `state` with `model`.
pub(crate) fn check_state(
    strategy: &Strategy,
    model: &Model,
    buffers: &[bool],
    state: &Dict,
) -> Result<()> {
    match &strategy.kind {
        Kind::Optimiser(rule) => optimiser::moments(*rule, model, buffers, state).map(drop),
        Kind::Scaffold => scaffold::check_state(model, state),
        _ => Ok(()),
    }
}

/// What `strategy`, with this `state`, sends to clients beside `model`.
pub(crate) fn extra_for(strategy: &Strategy, model: &Model, state: &Dict) -> Result<Option<Value>> {
    let control = strategy.sends_an_extra().then(|| scaffold::control(model, state)).transpose()?;
    Ok(control.map(|control| control.to_value()))
}
