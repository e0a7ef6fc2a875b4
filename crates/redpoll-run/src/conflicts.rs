//! Refuses what can't go with compression, or with asynchronous rounds.

use redpoll_aggregate::Strategy;
use redpoll_worker::App;

use crate::{Error, Result, Settings};

pub(crate) fn check_conflicts(settings: &Settings, app: &App) -> Result<()> {
    check_compression_for(&settings.strategy, settings)?;
    settings.asynchronous.iter().try_for_each(|it| it.check())?;
    let why = with_compression(settings).or_else(|| with_asynchronous(settings, app));
    why.map_or(Ok(()), |why| Err(Error::Invalid(why)))
}

/// Fails unless `strategy` can combine the run's compressed updates.
pub(crate) fn check_compression_for(strategy: &Strategy, settings: &Settings) -> Result<()> {
    match settings.compress.filter(|it| it.is_sparse() && strategy.ranks_elements()) {
        Some(compression) => Err(Error::Invalid(format!(
            "compress is {compression}, under which {} would see mostly zeros: use int8 or int4",
            strategy.name()
        ))),
        None => Ok(()),
    }
}

fn with_compression(settings: &Settings) -> Option<String> {
    settings.compress?;
    let why = if settings.secure.is_some() {
        "secure, whose masked updates look random and don't shrink"
    } else if settings.privacy.as_ref()?.local {
        "privacy with local=true, whose noised updates must arrive exactly"
    } else {
        return None;
    };
    Some(format!("compress can't go with {why}. compress_down can"))
}

fn with_asynchronous(settings: &Settings, app: &App) -> Option<String> {
    settings.asynchronous?;
    let (strategy, name) = (&settings.strategy, settings.strategy.name());
    let why = if app.round_hook.is_some() {
        "the app's round hook, which makes its calls itself and waits for them".into()
    } else if strategy.needs_each_update() {
        format!("{name}, which compares updates that have started from one model")
    } else if strategy.sends_an_extra() || strategy.is_fednova() {
        format!("{name}, which needs more of each update than its difference")
    } else if settings.secure.is_some() {
        "secure, whose masks cancel only among updates of one call".into()
    } else if settings.privacy.is_some() {
        "privacy, whose account counts on each client's adding one update to a step".into()
    } else if settings.fraction != 1.0 {
        "fraction: its concurrency says how many clients train".into()
    } else {
        return None;
    };
    Some(format!("asynchronous can't go with {why}"))
}
