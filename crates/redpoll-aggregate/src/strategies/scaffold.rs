//! SCAFFOLD, option II: Karimireddy et al. 2020, "SCAFFOLD: Stochastic Controlled Averaging for
//! Federated Learning".
//!
//! The server's control is the mean of all clients' controls. Clients get it as their extra. Each
//! update's extra is the change of that client's own control. The model is FedAvg's.

use std::collections::BTreeMap;

use redpoll_sys::memory::zeroed;
use redpoll_sys::text;
use redpoll_tensor::{Data, Dict, Model, Spec, Value};

use super::{RoundContext, mean};
use crate::pass::Pass;
use crate::sums::sum_arrays;
use crate::threads::float_mode::Ieee;
use crate::update::Peer;
use crate::{BadUpdate, Error, Result, survey};

/// The state after a first round.
struct ControlState {
    /// In the order of the model.
    control: Vec<Data>,
    /// How many clients the control is the mean of.
    clients: u64,
    /// How many clients each site has, of the sites that have trained.
    sites: BTreeMap<String, u64>,
}

impl ControlState {
    /// `None` before the first round.
    fn read(model: &Model, state: &Dict) -> Result<Option<Self>> {
        let read = || {
            let mut state = Value::Dict(state.clone());
            let control = Model::from_value(state.take("control").ok()?).ok()?;
            let control = control.tensors_paired_with(model.layout()).ok()?;
            Some(Self {
                control,
                clients: state.take("clients").ok()?,
                sites: state.take("sites").ok()?,
            })
        };
        let other =
            "the saved state is of another model, or of a strategy of your own called scaffold";
        (!state.is_empty()).then(|| read().ok_or_else(|| Error::Invalid(other.into()))).transpose()
    }
}

pub(super) fn check_state(model: &Model, state: &Dict) -> Result<()> {
    ControlState::read(model, state).map(drop)
}

/// The control in `state`, in the form of `model`. It is zero before the first round.
pub(super) fn control(model: &Model, state: &Dict) -> Result<Model> {
    let zeros = || model.data().iter().map(|data| Ok(zeroed(data.len())?.into())).collect();
    let saved = ControlState::read(model, state)?.map(|state| Ok::<_, Error>(state.control));
    Ok(model.with_data(saved.unwrap_or_else(zeros)?))
}

/// The change of the client's control, whose tensors are some or all of the model's.
pub(super) fn change_of(peer: &Peer, model: &Model) -> Result<Model, BadUpdate> {
    let refuse = |why: String| {
        let need = "scaffold needs the change of the client's control as the update's extra";
        BadUpdate::new(&peer.label, format!("{need}, in the model's form: {why}"))
    };
    if peer.extra == Value::None {
        return Err(refuse("there is none".into()));
    }
    let change = Model::from_value(peer.extra.clone()).map_err(|why| refuse(why.to_string()))?;
    // Integers, such as batch norm's count, have no control.
    let has_control = |name| model.get(name).is_none_or(|it| it.spec().dtype().is_float());
    for (name, spec) in change.layout().iter().filter(|(name, _)| has_control(*name)) {
        let expected = model.get(name).ok_or_else(|| "is not in the model".to_owned());
        if let Some(how) = expected.map_or_else(Some, |it| spec.difference_from(it.spec())) {
            return Err(refuse(format!("tensor {} {how}", text::line(name))));
        }
    }
    Ok(change)
}

pub(super) fn step(pass: Pass<'_>, context: RoundContext<'_>) -> Result<(Vec<Data>, Dict)> {
    let Some(roster) = context.roster else {
        return Err(Error::Invalid(
            "scaffold sends a control to clients, so it needs a run".into(),
        ));
    };
    let model = &pass.reference.model;
    let changes = pass.peers.iter().map(|peer| change_of(peer, model));
    let changes = changes.collect::<Result<Vec<_>, _>>()?;
    let saved = ControlState::read(model, context.state)?;
    let clients_before = saved.as_ref().map(|state| state.clients);
    let mut sites = saved.map(|state| state.sites).unwrap_or_default();
    for peer in pass.peers.iter().filter(|peer| peer.site_clients > 1) {
        sites.insert(peer.label.name(), peer.site_clients);
    }
    let clients = sites.values().fold(roster as u64, |sum, more| sum + more.saturating_sub(1));
    // Clients that have come since bring controls of zero, which shrink the mean.
    let scale = clients_before.map_or(1.0, |before| before as f64 / clients as f64);

    let old = control(model, context.state)?;
    let tensors = old.iter().map(|(name, old)| {
        let rows: Vec<_> = changes.iter().filter_map(|change| change.get(name)).collect();
        if !old.spec().dtype().is_float() {
            return Ok(old.into_parts().1);
        }
        let new = sum_arrays(old.spec(), &rows).and_then(|sum| {
            moved(&pass, old.spec(), (old.data(), scale), (sum.into_parts().1, clients as f64))
        });
        new.map_err(|error| match error {
            Error::Round(_) => overflow(&pass, &changes, name),
            other => other,
        })
    });
    let control = old.with_data(tensors.collect::<Result<_>>()?);
    let sites = sites.into_iter().map(|(site, count)| (site, Value::Int(count as i64)));
    let state = [
        ("control".into(), control.to_value()),
        ("clients".into(), Value::Int(clients as i64)),
        ("sites".into(), Value::dict(sites)),
    ];
    Ok((mean::weighted(pass)?, state.into()))
}

/// `old · scale + sum / clients`. The quotient is rounded to the dtype first, so that the bits are those
/// of `c + replies.sum() / n` in a round that is written by hand.
fn moved(
    pass: &Pass<'_>,
    spec: &Spec,
    (old, scale): (&Data, f64),
    (sum, clients): (Data, f64),
) -> Result<Data> {
    let (backend, dtype, _mode) = (pass.backend, spec.dtype(), Ieee::enter());
    let (mut bytes, mut wide) = (sum.into_vec()?, Vec::new());
    old.for_each_chunk(|start, old| {
        let out = &mut bytes[start..][..old.len()];
        wide.resize(old.len() / dtype.size(), 0.0);
        backend.widen(dtype, out, &mut wide);
        backend.divide(&mut wide, clients);
        backend.round(dtype, &wide, out);
        backend.widen(dtype, out, &mut wide);
        backend.accumulate(dtype, &[old], &[scale], &mut wide);
        backend.round(dtype, &wide, out);
        backend.all_finite(dtype, out).then_some(()).ok_or_else(|| Error::Round(String::new()))
    })?;
    Ok(bytes.into())
}

/// The error for a control whose tensor `name` would not be finite: it names the first client whose
/// change is not finite, if there is one.
fn overflow(pass: &Pass<'_>, changes: &[Model], name: &str) -> Error {
    let is_bad = |change: &Model| {
        let found = change.get(name).map(|it| survey::non_finite(it.spec(), it.data()));
        found.is_some_and(|found| found.is_ok_and(|counts| counts != (0, 0)))
    };
    match changes.iter().position(is_bad) {
        Some(peer) => {
            let fault = "of its extra holds a NaN or an infinity";
            BadUpdate::in_tensor(&pass.peers[peer].label, name, fault).into()
        }
        None => Error::Round(format!("the control's tensor {} would overflow", text::line(name))),
    }
}
