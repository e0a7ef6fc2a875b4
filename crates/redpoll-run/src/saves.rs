//! Which state of each client belongs to a run's history, and where the client is to put its next.
//!
//! State stays with the client, in files called slots. The run chooses the slot of each save and gives
//! it a random stamp, and its checkpoint has the accepted save of each client. So a client can tell
//! whether a slot still holds what this history put there, and a slot is used again only when neither
//! the last commit nor a recent backup needs it. A copy of a run has slots of its own: its branch.

use std::collections::BTreeMap;

use redpoll_store::Id;
use redpoll_tensor::{FromValue, Value};

use crate::Result;

/// The accepted save of each client that has one.
pub(crate) type Saves = BTreeMap<String, Save>;

/// One writing of a client's state.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Save {
    /// Its number among the client's accepted saves, from 1.
    pub(crate) number: u64,
    /// The end of its file's name.
    pub(crate) slot: String,
    pub(crate) stamp: Option<Stamp>,
}

/// What tells a save from those of other histories. The first release has none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stamp {
    pub(crate) round: u64,
    random: i64,
}

impl Stamp {
    pub(crate) fn new(round: u64) -> Result<Self> {
        let digits = random_digits(15)?;
        Ok(Self { round, random: i64::from_str_radix(&digits, 16).unwrap_or_default() })
    }
}

/// So many random hexadecimal digits, up to 32.
pub(crate) fn random_digits(count: usize) -> Result<String> {
    let id = Id::new().map_err(redpoll_runner::Error::from)?;
    Ok(id.to_string().chars().take(count).collect())
}

impl Save {
    /// A save as the first release makes it, in one of two slots that take turns.
    pub(crate) fn unstamped(number: u64) -> Self {
        Self { number, slot: (number % 2).to_string(), stamp: None }
    }

    pub(crate) fn to_value(&self) -> Value {
        let number = Value::Int(self.number as i64);
        let Some(Stamp { round, random }) = self.stamp else { return number };
        Value::List(vec![
            number,
            self.slot.as_str().into(),
            Value::Int(round as i64),
            random.into(),
        ])
    }
}

impl FromValue for Save {
    fn from_value(value: Value) -> Option<Self> {
        let Value::List(fields) = value else { return u64::from_value(value).map(Self::unstamped) };
        let [number, Value::Str(slot), round, Value::Int(random)] =
            <[_; 4]>::try_from(fields).ok()?
        else {
            return None;
        };
        // A coordinator chooses it, and it goes into a path.
        let is_plain =
            slot.len() <= 32 && slot.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
        let stamp = Some(Stamp { round: u64::from_value(round)?, random });
        is_plain.then_some(Self { number: u64::from_value(number)?, slot, stamp })
    }
}

pub(crate) fn to_value(saves: &Saves) -> Value {
    Value::dict(saves.iter().map(|(client, save)| (client.as_str(), save.to_value())))
}

/// Chooses the slots of a round's saves.
pub(crate) struct Slots<'a> {
    /// What the names of this history's slots start with.
    pub(crate) branch: &'a str,
    /// The saves that must not be overwritten.
    pub(crate) kept: Vec<&'a Saves>,
}

impl Slots<'_> {
    /// The save of `client` that is to follow its `accepted` one.
    pub(crate) fn next(&self, client: &str, accepted: Option<&Save>, stamp: Stamp) -> Save {
        let in_use = || self.kept.iter().filter_map(|saves| saves.get(client)).chain(accepted);
        let mut slots = (0..).map(|index: u32| format!("{}{index}", self.branch));
        let slot = slots.find(|slot| in_use().all(|save| save.slot != *slot)).unwrap_or_default();
        Save { number: accepted.map_or(0, |save| save.number) + 1, slot, stamp: Some(stamp) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_that_leads_out_of_its_folder_is_refused() {
        let save = |slot: &str| Save { number: 1, slot: slot.into(), stamp: Stamp::new(1).ok() };
        let plain = save("3f9a-2");
        assert_eq!(Save::from_value(plain.to_value()), Some(plain));
        assert_eq!(Save::from_value(save("0/../../x").to_value()), None);
    }
}
