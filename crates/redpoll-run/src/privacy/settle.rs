//! Settles a run's privacy terms, and refuses the settings that can't go with them.

use redpoll_aggregate::Strategy;
use redpoll_privacy::terms::{Participation, PrivacyTerms};
use redpoll_sys::text;
use redpoll_worker::App;

use crate::shares::{quorum_of, share_of};
use crate::{Error, Result, Roster, Settings};

/// What the terms depend on, beside the settings.
#[derive(Default)]
pub(crate) struct TermsContext {
    /// Those of the run that is resumed.
    pub(crate) stored: PrivacyTerms,
    /// The last round that is to be run, if that is known.
    pub(crate) last_round: Option<u64>,
}

/// The terms of a run of `app` with the checked `settings`.
pub(crate) fn settle(
    settings: &Settings,
    app: &App,
    context: &TermsContext,
) -> Result<PrivacyTerms> {
    let roster = settings.clients.len();
    let picked = share_of(settings.fraction, roster);
    let clients = Participation {
        roster,
        fraction: settings.fraction,
        picked,
        quorum: quorum_of(settings.quorum, picked),
        is_online: matches!(settings.clients, Roster::Online { .. }),
        rounds: context.last_round,
    };
    let given = (settings.secure.as_ref(), settings.privacy.as_ref());
    let terms = PrivacyTerms::settle(given, &clients, &context.stored)?;
    check_strategy(&settings.strategy, &terms)?;
    conflict(settings, app, &terms).map_or(Ok(terms), |why| Err(Error::Invalid(why)))
}

/// Fails unless `strategy` can work with what `terms` let the coordinator see.
pub(crate) fn check_strategy(strategy: &Strategy, terms: &PrivacyTerms) -> Result<()> {
    let (name, setting) =
        (strategy.name(), if terms.secure.is_some() { "secure" } else { "privacy" });
    let why = if terms.any() && strategy.needs_each_update() {
        format!("{name} needs each client's update, but {setting} gives it only their mean")
    } else if terms.privacy.is_some() && strategy.sends_an_extra() {
        format!("{name} needs the updates' extras, which privacy withholds")
    } else if terms.privacy.is_some() && strategy.is_fednova() {
        format!("{name} needs the clients' samples and steps, which privacy withholds")
    } else {
        return Ok(());
    };
    Err(Error::Invalid(why))
}

fn conflict(settings: &Settings, app: &App, terms: &PrivacyTerms) -> Option<String> {
    let Some(privacy) = &terms.privacy else {
        let evaluating = share_of(settings.evaluate_fraction, settings.clients.len());
        let evaluates = app.evaluate.is_some() && settings.evaluate_every > 0 && evaluating > 0;
        let min = terms.secure.filter(|it| evaluates && evaluating < it.min)?.min;
        return Some(format!(
            "secure: min is {min}, but evaluate_fraction picks {evaluating} clients"
        ));
    };
    let goal = settings.keep_best.as_ref()?;
    let why = match goal.rsplit_once(':')?.0.split_once('.')? {
        ("evaluate", _) => "calls no evaluate: use the app's test",
        ("train", name) if !privacy.metrics.contains_key(name) => {
            "withholds the metrics whose range it is not given"
        }
        _ => return None,
    };
    Some(format!("keep_best is {}, but privacy {why}", text::line(goal)))
}
