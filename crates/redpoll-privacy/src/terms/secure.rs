//! The terms of secure aggregation: as a run is given them, as it settles them, and as a worker demands them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::options::split;
use crate::error::{Error, Result, invalid};

const MAX_GROUP: usize = 1024;
const MAX_PRECISION: u32 = 56;

/// The fewest sites in a sum.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum MinSites {
    /// This many sites.
    Count(usize),
    /// For a run, its whole roster. For a worker, all of its peers.
    All,
}

/// Secure aggregation: the coordinator learns only sums of several sites' replies. Start from the
/// default, or parse `min=4,colluders=1`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Secure {
    /// The fewest sites in a sum. By default it is a majority of the picked clients (under privacy, the
    /// quorum), but at most half of `group`. It is never below `colluders + 2`.
    pub min: Option<MinSites>,
    /// How many sites may side with the coordinator; 1 by default.
    pub colluders: usize,
    /// The most sites in one sum; 64 by default.
    pub group: usize,
    /// The binary digits that a number keeps after its point; 28 by default.
    pub precision: u32,
}

impl Default for Secure {
    fn default() -> Self {
        Self { min: None, colluders: 1, group: 64, precision: 28 }
    }
}

impl Secure {
    fn parse(setting: &'static str, given: &str) -> Result<Self> {
        let mut secure = Self::default();
        for option in split(setting, given)? {
            match option.key {
                "min" if option.value == "all" => secure.min = Some(MinSites::All),
                "min" => {
                    let count = option.count().or_else(|_| option.needs("a count, or all"))?;
                    secure.min = Some(MinSites::Count(count));
                }
                "colluders" => secure.colluders = option.count()?,
                "group" => secure.group = option.count()?,
                "precision" => secure.precision = option.count()?,
                _ => option.unknown("min, colluders, group, precision")?,
            }
        }
        secure.with_min(secure.given_min(0)).check(setting).map(|()| secure)
    }

    /// `min`, where there are `all` sites. Without one, the least that `colluders` allows.
    fn given_min(&self, all: usize) -> usize {
        let least = self.colluders.saturating_add(2);
        match self.min {
            Some(MinSites::Count(count)) => count,
            Some(MinSites::All) => all.max(least),
            None => least,
        }
    }

    pub(super) fn with_min(&self, min: usize) -> SecureTerms {
        let Self { colluders, group, precision, .. } = *self;
        SecureTerms { min, colluders, group, precision }
    }

    /// The terms for a `roster` of so many, of which `usual` is the default for `min`.
    pub(super) fn settle(&self, roster: usize, usual: usize) -> SecureTerms {
        let by_default = self.min.is_none().then(|| usual.min(self.group / 2));
        self.with_min(self.given_min(roster).max(by_default.unwrap_or(0)))
    }
}

impl FromStr for Secure {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        Self::parse("secure", given)
    }
}

/// [`Secure`], with `min` as a number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct SecureTerms {
    pub min: usize,
    pub colluders: usize,
    pub group: usize,
    pub precision: u32,
}

impl SecureTerms {
    pub(super) fn check(&self, setting: &str) -> Result<()> {
        let Self { min, colluders, group, precision } = *self;
        let least = colluders.saturating_add(2);
        let broken = if !(2..=MAX_GROUP).contains(&group) {
            format!("group must be from 2 to {MAX_GROUP}, not {group}")
        } else if precision > MAX_PRECISION {
            format!("precision must be at most {MAX_PRECISION}, not {precision}")
        } else if min < least {
            format!("min is {min}, but colluders={colluders} needs at least {least}")
        } else if min > group {
            format!("a sum needs {min} sites, but group is {group}: raise group")
        } else {
            return Ok(());
        };
        invalid(format!("{setting}: {broken}"))
    }

    /// Whether they are at least as strong as a worker's `floor`. A coordinator that could vary `group` or
    /// `precision` could measure an update by when it overflows.
    pub fn meets(&self, floor: &Self) -> bool {
        self.min >= floor.min
            && self.colluders >= floor.colluders
            && (self.group, self.precision) == (floor.group, floor.precision)
    }

    /// The magnitude that a word must stay below, so that `group` of them can't overflow.
    pub(crate) fn word_limit(&self) -> i64 {
        ((1_u64 << 63) / self.group as u64) as i64
    }
}

impl fmt::Display for SecureTerms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { min, colluders, group, precision } = self;
        write!(f, "min={min},colluders={colluders},group={group},precision={precision}")
    }
}

#[doc(hidden)]
impl From<SecureTerms> for Secure {
    fn from(SecureTerms { min, colluders, group, precision }: SecureTerms) -> Self {
        Self { min: Some(MinSites::Count(min)), colluders, group, precision }
    }
}

/// The weakest secure aggregation that a worker takes part in: a run needs at least this `min` and
/// these `colluders`, and exactly this `group` and `precision`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequireSecure(pub Secure);

impl RequireSecure {
    /// The demand of a worker that has so many `peers`, itself included.
    pub(crate) fn floor(&self, peers: usize) -> SecureTerms {
        self.0.with_min(self.0.given_min(peers))
    }
}

impl FromStr for RequireSecure {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        Secure::parse("require-secure", given).map(Self)
    }
}
