//! A run's terms as a whole: settling them when it starts, and which mode they make.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::privacy::{NoiseTerms, Privacy};
use super::secure::{Secure, SecureTerms};
use crate::error::{Result, invalid};

/// `clip=auto` needs so many clients in a round for each unit of noise, or its estimate is mostly noise.
const CLIENTS_FOR_AUTO_CLIP: f64 = 20.0;

/// How many clients a run has, and how it picks them.
pub struct Participation {
    /// The size of the roster.
    pub roster: usize,
    /// The run's `fraction`.
    pub fraction: f64,
    /// How many clients a round picks.
    pub picked: usize,
    /// How many of them must succeed.
    pub quorum: usize,
    /// Whether the roster is whoever is online, so that the three counts are only the least.
    pub is_online: bool,
    /// The last round that the run is to reach, if that is known.
    pub rounds: Option<u64>,
}

/// What a run promises. A resume must keep it. The default is no promise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct PrivacyTerms {
    pub secure: Option<SecureTerms>,
    pub privacy: Option<NoiseTerms>,
}

impl PrivacyTerms {
    /// The terms of a run with these settings. What they leave open comes from the `stored` terms of a
    /// run that is resumed, or else from `clients`.
    pub fn settle(
        (secure, privacy): (Option<&Secure>, Option<&Privacy>),
        clients: &Participation,
        stored: &Self,
    ) -> Result<Self> {
        let secure = secure.map(|given| {
            let usual = if privacy.is_some() { clients.quorum } else { clients.picked / 2 + 1 };
            match stored.secure.filter(|it| given.min.is_none() && given.with_min(it.min) == *it) {
                Some(stored) => stored,
                None => given.settle(clients.roster, usual),
            }
        });
        secure.iter().try_for_each(|terms| check_reach(terms, clients))?;
        let privacy = privacy.map(|given| {
            // A lot that the coordinator draws is no secret from it.
            let has_lots = secure.is_none() && !given.local && !clients.is_online;
            let rate = if has_lots { clients.fraction } else { 1.0 };
            let terms = given.settle(rate, stored.privacy.as_ref(), clients.rounds)?;
            check_auto_clip(&terms, clients.picked).map(|()| terms)
        });
        Ok(Self { secure, privacy: privacy.transpose()? })
    }

    /// Fails if a term is out of its range, as one from another party may be.
    pub fn check(&self) -> Result<()> {
        self.secure.iter().try_for_each(|terms| terms.check("secure"))?;
        self.privacy.iter().try_for_each(NoiseTerms::check)
    }

    /// Whether the run has secure aggregation or privacy.
    pub fn any(&self) -> bool {
        self.secure.is_some() || self.privacy.is_some()
    }

    /// Whether sites encode their replies themselves, to mask them or to add noise.
    pub fn are_applied_at_sites(&self) -> bool {
        self.secure.is_some() || self.privacy.as_ref().is_some_and(|it| it.local)
    }

    /// How many parties' noise it takes to make up the whole variance.
    pub fn noise_shares(&self) -> usize {
        match (&self.secure, &self.privacy) {
            (Some(secure), Some(privacy)) if !privacy.local => secure.min - secure.colluders,
            _ => 1,
        }
    }
}

fn check_reach(terms: &SecureTerms, clients: &Participation) -> Result<()> {
    terms.check("secure")?;
    let (SecureTerms { min, colluders, group, .. }, picked) = (*terms, clients.picked);
    if min > picked {
        let why = match min == colluders + 2 {
            true => format!("colluders={colluders} needs at least {min} sites in a sum"),
            false => format!("min is {min}"),
        };
        return invalid(format!(
            "secure: {why}, but a round picks {picked} of the roster's {} clients",
            clients.roster
        ));
    }
    if picked > group && 2 * min > group + 1 {
        return invalid(format!(
            "secure: min is {min}, but {picked} clients are cut into lists that may hold only half of group={group}: lower min, or raise group"
        ));
    }
    Ok(())
}

fn check_auto_clip(terms: &NoiseTerms, picked: usize) -> Result<()> {
    let least = CLIENTS_FOR_AUTO_CLIP * terms.noise;
    // If each client adds all of the noise, the sum's grows by the root of their count.
    let least = if terms.local { least * least } else { least }.ceil();
    if terms.clip.is_none() && (picked as f64) < least {
        return invalid(format!(
            "privacy: clip=auto needs {least} clients in a round at noise {}, and a round picks {picked}: give clip a number",
            terms.noise
        ));
    }
    Ok(())
}

impl fmt::Display for PrivacyTerms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.secure, &self.privacy) {
            (None, None) => f.write_str("neither secure nor privacy"),
            (Some(secure), None) => write!(f, "secure {secure}"),
            (None, Some(privacy)) => write!(f, "privacy {privacy}"),
            (Some(secure), Some(privacy)) => write!(f, "secure {secure} and privacy {privacy}"),
        }
    }
}
