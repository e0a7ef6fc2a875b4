//! Copies and compares whole models on all cores. A round hook needs both, since it may change its arrays.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, Ordering};

use redpoll_sys::{Error, Result};
use redpoll_tensor::{Data, Model};

use crate::threads;

/// As [`Model::copied`], on all cores.
pub fn copied(model: &Model) -> Result<Model> {
    if model.any_value().is_some() {
        return model.copied();
    }
    let mut data = model.data().to_vec();
    let mut jobs: Vec<_> = data.iter_mut().collect();
    jobs.sort_by_key(|data| Reverse(data.len()));
    threads::run(threads::count(None, model.layout().bytes()), jobs, |(): &mut (), data| {
        data.to_vec().map(|copy| *data = Data::from(copy))
    })?;
    Ok(model.with_data(data))
}

/// Whether `model == other`.
pub fn are_equal(model: &Model, other: &Model) -> Result<bool> {
    // Gives both models the same bytes, so that `!=` compares everything but the bytes.
    if !model.layout().is_identical_to(other.layout())
        || other.with_data(model.data().to_vec()) != *model
    {
        return Ok(false);
    }
    let mut jobs: Vec<_> = model.data().iter().zip(other.data()).collect();
    jobs.sort_by_key(|(data, _)| Reverse(data.len()));
    let differs = AtomicBool::new(false);
    threads::run(threads::count(None, model.layout().bytes()), jobs, |(): &mut (), (a, b)| {
        if !differs.load(Ordering::Relaxed) && a != b {
            differs.store(true, Ordering::Relaxed);
        }
        Ok::<_, Error>(())
    })?;
    Ok(!differs.into_inner())
}
