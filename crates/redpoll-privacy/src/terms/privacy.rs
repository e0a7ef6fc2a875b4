//! The terms of differential privacy for whole clients: as a run is given them, and as it settles them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use redpoll_sys::text;
use serde::{Deserialize, Serialize};

use super::options::split;
use crate::accounting::{self, Charge, DEFAULT_DELTA};
use crate::error::{Error, Result, invalid};

pub(crate) const CLIPS: std::ops::RangeInclusive<f64> = 1e-30..=1e30;

pub(crate) fn check_clip(clip: f64) -> Result<()> {
    if CLIPS.contains(&clip) {
        return Ok(());
    }
    invalid(format!("clip must be from {:e} to {:e}, not {clip}", CLIPS.start(), CLIPS.end()))
}

const MAX_METRICS: usize = 100;

/// The norm to which an update is clipped.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Clip {
    /// A fixed norm.
    Norm(f64),
    /// A norm that follows the median of the updates' norms.
    Auto,
}

/// Differential privacy for whole clients. Make it with [`Privacy::new`] and set `epsilon` and
/// `rounds`, or `noise`; or parse `epsilon=8,delta=1e-5,clip=1,rounds=100`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Privacy {
    /// The budget. The run stops before the release that would exceed it.
    pub epsilon: Option<f64>,
    /// The δ that goes with each ε; 1e-5 by default.
    pub delta: f64,
    /// The norm to which an update is clipped.
    pub clip: Clip,
    /// How many releases the budget is to pay for. Each call of `train` is one.
    pub rounds: Option<u64>,
    /// The noise multiplier, in place of the one that `epsilon` and `rounds` give.
    pub noise: Option<f64>,
    /// Whether each site adds all of the noise.
    pub local: bool,
    /// The metrics of `train` that are released too, each with its lowest and highest value.
    pub metrics: BTreeMap<String, (f64, f64)>,
}

impl Privacy {
    /// Terms that still need `epsilon` or `noise`.
    pub fn new(clip: Clip) -> Self {
        let (epsilon, rounds, noise, local, metrics) = Default::default();
        Self { epsilon, delta: DEFAULT_DELTA, clip, rounds, noise, local, metrics }
    }

    /// The terms for a run that samples at this `rate`. One that is resumed has `stored` ones, and a
    /// new one may know how many rounds are `planned`.
    pub(super) fn settle(
        &self,
        rate: f64,
        stored: Option<&NoiseTerms>,
        planned: Option<u64>,
    ) -> Result<NoiseTerms> {
        let Self { epsilon, delta, local, .. } = *self;
        let clip = if let Clip::Norm(norm) = self.clip { Some(norm) } else { None };
        let rounds = self.rounds.or(stored.and_then(|it| it.rounds)).or(planned);
        let (rounds, metrics) = (rounds.filter(|_| self.noise.is_none()), self.metrics.clone());
        let mut terms =
            NoiseTerms { noise: 1.0, epsilon, delta, clip, rounds, local, rate, metrics };
        terms.check()?;
        let same = stored.filter(|it| NoiseTerms { noise: it.noise, ..terms.clone() } == **it);
        terms.noise = match (self.noise.or(same.map(|it| it.noise)), epsilon, rounds) {
            (_, None, _) if self.noise.is_none() => {
                return invalid("privacy needs epsilon or noise");
            }
            (Some(noise), ..) => noise,
            (_, Some(epsilon), Some(rounds)) => accounting::noise(epsilon, rate, rounds, delta)?,
            _ => return invalid("privacy needs rounds: how many releases its epsilon pays for"),
        };
        terms.check()?;
        match terms.spent_after(1) {
            Err(Error::BudgetSpent(why)) => {
                invalid(format!("privacy can't pay for one round: {why}"))
            }
            other => other.map(|_| terms),
        }
    }
}

impl FromStr for Privacy {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        let (mut privacy, mut clip) = (Self::new(Clip::Auto), None);
        for option in split("privacy", given)? {
            match (option.key, option.key.strip_prefix("metrics.")) {
                ("epsilon", _) => privacy.epsilon = Some(option.number()?),
                ("delta", _) => privacy.delta = option.number()?,
                ("clip", _) if option.value == "auto" => clip = Some(Clip::Auto),
                ("clip", _) => clip = Some(Clip::Norm(option.number()?)),
                ("rounds", _) => privacy.rounds = Some(option.count()?),
                ("noise", _) => privacy.noise = Some(option.number()?),
                ("local", _) => {
                    let flag = option.value.to_ascii_lowercase().parse();
                    privacy.local = flag.or_else(|_| option.needs("true or false"))?;
                }
                (_, Some(name)) => {
                    let number = |end: &str| end.trim().parse().ok();
                    let range = option.value.split_once(':');
                    let range = range.and_then(|(low, high)| number(low).zip(number(high)));
                    let range = range.map_or_else(|| option.needs("LOW:HIGH"), Ok)?;
                    privacy.metrics.insert(name.into(), range);
                }
                _ => option.unknown("epsilon, delta, clip, rounds, noise, local, metrics.NAME")?,
            }
        }
        match clip {
            Some(clip) => Ok(Self { clip, ..privacy }),
            None => invalid("privacy needs clip: the norm to which an update is cut, or auto"),
        }
    }
}

/// [`Privacy`], with its noise multiplier and the rate of its sampling.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct NoiseTerms {
    pub noise: f64,
    pub epsilon: Option<f64>,
    pub delta: f64,
    /// `None` if it follows the median.
    pub clip: Option<f64>,
    /// `None` if `noise` was given.
    pub rounds: Option<u64>,
    pub local: bool,
    /// The chance of each client's secret lot; 1 if there are no lots.
    pub rate: f64,
    pub metrics: BTreeMap<String, (f64, f64)>,
}

impl NoiseTerms {
    pub(super) fn check(&self) -> Result<()> {
        self.charge(1).check()?;
        accounting::check_delta(self.delta)?;
        self.epsilon.map(accounting::check_epsilon).transpose()?;
        self.clip.map(check_clip).transpose()?;
        if self.metrics.len() > MAX_METRICS {
            return invalid(format!("privacy takes at most {MAX_METRICS} metrics"));
        }
        let is_bad = |(low, high): &(f64, f64)| !(low < high && (high - low).is_finite());
        match self.metrics.iter().find(|(_, range)| is_bad(range)) {
            Some((name, (low, high))) => invalid(format!(
                "privacy: metric {} needs a finite range from low to high, not {low} to {high}",
                text::line(name)
            )),
            None => Ok(()),
        }
    }

    /// What so many `releases` cost.
    pub fn charge(&self, releases: u64) -> Charge {
        Charge { noise: self.noise, rate: self.rate, count: releases }
    }

    /// The ε of so many `releases`. Fails if that is past the budget.
    pub fn spent_after(&self, releases: u64) -> Result<f64> {
        let spent = accounting::epsilon_of(&[self.charge(releases)], self.delta);
        match self.epsilon {
            Some(allowed) if spent > allowed => Err(Error::BudgetSpent(format!(
                "release {releases} at noise {} would take epsilon to {spent:.4}, and the budget is {allowed}",
                self.noise
            ))),
            _ => Ok(spent),
        }
    }
}

impl fmt::Display for NoiseTerms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.epsilon.iter().try_for_each(|epsilon| write!(f, "epsilon={epsilon},"))?;
        let clip = self.clip.map_or("auto".into(), |clip| clip.to_string());
        write!(f, "delta={:e},clip={clip}", self.delta)?;
        match self.rounds {
            Some(rounds) => write!(f, ",rounds={rounds}")?,
            None => write!(f, ",noise={}", self.noise)?,
        }
        f.write_str(if self.local { ",local=true" } else { "" })?;
        for (name, (low, high)) in &self.metrics {
            write!(f, ",metrics.{}={low}:{high}", text::line(name))?;
        }
        if self.rate < 1.0 { write!(f, " with fraction {}", self.rate) } else { Ok(()) }
    }
}

#[doc(hidden)]
impl From<NoiseTerms> for Privacy {
    fn from(terms: NoiseTerms) -> Self {
        let NoiseTerms { epsilon, delta, rounds, local, metrics, .. } = terms;
        let (clip, noise) = (terms.clip.map_or(Clip::Auto, Clip::Norm), Some(terms.noise));
        Self {
            epsilon,
            delta,
            clip,
            rounds,
            noise: noise.filter(|_| rounds.is_none()),
            local,
            metrics,
        }
    }
}
