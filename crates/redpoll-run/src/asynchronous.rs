//! The setting that makes a run's rounds asynchronous, and its text.

use std::fmt;
use std::str::FromStr;

use redpoll_privacy::terms::options;

use crate::{Error, Result};

/// The most updates in a step, and the most calls at once.
const MOST: usize = 1_000_000;

/// FedBuff: no client waits for another, and a round is one step after `every` updates. It is also parsed
/// from `every=10,concurrency=100`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Asynchronous {
    /// How many updates a step takes.
    pub every: usize,
    /// How many clients train at once. One that finishes is replaced.
    pub concurrency: usize,
    /// An update that began τ steps ago weighs (1 + τ)^−power of a fresh one; 0.5 by default.
    pub power: f64,
    /// An update that began more steps ago is dropped; 20 by default.
    pub max_staleness: u64,
}

impl Asynchronous {
    /// The setting with the default `power` and `max_staleness`.
    pub fn new(every: usize, concurrency: usize) -> Self {
        Self { every, concurrency, power: 0.5, max_staleness: 20 }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let counts = [("every", self.every), ("concurrency", self.concurrency)];
        let why = match counts.iter().find(|(_, count)| !(1..=MOST).contains(count)) {
            Some((name, count)) => format!("{name} must be from 1 to {MOST}, not {count}"),
            None if self.power >= 0.0 && self.power.is_finite() => return Ok(()),
            None => format!("power must be a finite number, 0 or more, not {}", self.power),
        };
        Err(Error::Invalid(format!("asynchronous: {why}")))
    }

    /// What is left of the weight of an update that is `staleness` steps old.
    pub(crate) fn discount(&self, staleness: u64) -> f64 {
        // The system's `pow` differs between machines.
        libm::pow(1.0 + staleness as f64, -self.power)
    }
}

impl FromStr for Asynchronous {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        let (mut setting, mut every, mut concurrency) = (Self::new(0, 0), None, None);
        for option in options::split("asynchronous", given)? {
            match option.key {
                "every" => every = Some(option.count()?),
                "concurrency" => concurrency = Some(option.count()?),
                "power" => setting.power = option.number()?,
                "max_staleness" => setting.max_staleness = option.count()?,
                _ => option.unknown("every, concurrency, power, max_staleness")?,
            }
        }
        (setting.every, setting.concurrency) = every.zip(concurrency).ok_or_else(|| {
            Error::Invalid(
                "asynchronous needs every and concurrency, as in every=10,concurrency=100".into(),
            )
        })?;
        setting.check().map(|()| setting)
    }
}

impl fmt::Display for Asynchronous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { every, concurrency, power, max_staleness } = self;
        write!(
            f,
            "every={every},concurrency={concurrency},power={power},max_staleness={max_staleness}"
        )
    }
}
