//! The ε that a site's owner allows over all runs.

use std::fmt;
use std::str::FromStr;

use redpoll_sys::names::check_name;
use redpoll_sys::text;
use serde::{Deserialize, Serialize};

use super::options::split;
use crate::accounting::{self, DEFAULT_DELTA};
use crate::error::{Error, Result, invalid};

/// What differential privacy protects.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "&str")]
#[non_exhaustive]
pub enum Unit {
    /// All of a client's data.
    Client,
    /// One record of a client's data.
    Record,
}

impl From<Unit> for &str {
    fn from(unit: Unit) -> Self {
        ["client", "record"][unit as usize]
    }
}

impl TryFrom<String> for Unit {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, &'static str> {
        let known = [Self::Client, Self::Record].into_iter().find(|it| it.to_string() == name);
        known.ok_or("client or record")
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str((*self).into())
    }
}

/// What a worker may spend, over all runs. Make it with [`PrivacyBudget::new`], or parse
/// `epsilon=8,delta=1e-5,unit=record`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PrivacyBudget {
    /// The highest ε that the worker may spend.
    pub epsilon: f64,
    /// The δ at which ε is measured; 1e-5 by default.
    pub delta: f64,
    /// Whether the budget protects the whole client or each record.
    pub unit: Unit,
    /// The budget's name. A new name starts a new budget, which adds to the earlier ones. Changing the
    /// values under the same name keeps what has been spent.
    pub name: String,
}

impl PrivacyBudget {
    /// What is spent without a budget counts against the budget of this name.
    pub(crate) const DEFAULT_NAME: &str = "default";

    /// The budget with the default name.
    pub fn new(epsilon: f64, unit: Unit) -> Self {
        Self { epsilon, delta: DEFAULT_DELTA, unit, name: Self::DEFAULT_NAME.into() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        accounting::check_epsilon(self.epsilon)?;
        accounting::check_delta(self.delta)?;
        check_name("a budget's name", &self.name).or_else(invalid)
    }
}

impl FromStr for PrivacyBudget {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        let (mut budget, mut epsilon) = (Self::new(0.0, Unit::Client), None);
        for option in split("budget", given)? {
            match option.key {
                "epsilon" => epsilon = Some(option.number()?),
                "delta" => budget.delta = option.number()?,
                "unit" => {
                    let unit = option.value.to_owned().try_into();
                    budget.unit = unit.or_else(|known| option.needs(known))?;
                }
                "name" => budget.name = option.value.into(),
                _ => option.unknown("epsilon, delta, unit, name")?,
            }
        }
        budget.epsilon = epsilon.map_or_else(|| invalid("budget needs epsilon"), Ok)?;
        budget.check().map(|()| budget)
    }
}

impl fmt::Display for PrivacyBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "epsilon={},delta={:e},unit={}", self.epsilon, self.delta, self.unit)?;
        if self.name == Self::DEFAULT_NAME {
            return Ok(());
        }
        write!(f, ",name={}", text::line(&self.name))
    }
}
