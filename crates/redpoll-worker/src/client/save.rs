//! One save of a client's state: its number, the slot that holds it, and the stamp that proves it.

use redpoll_sys::{Result, random};
use redpoll_tensor::{Value, record};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// One writing of a client's state. It travels as `[number, slot, round, random]`, or as its number
/// alone if it has no stamp.
#[derive(Clone, Debug, PartialEq)]
pub struct Save {
    /// Its number among the client's accepted saves, from 1.
    pub number: u64,
    /// The end of its file's name.
    pub slot: String,
    /// The first release has none.
    pub stamp: Option<Stamp>,
}

/// What tells a save from those of other histories of the same run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    /// The round in which the save was made.
    pub round: u64,
    random: i64,
}

impl Stamp {
    /// A new one, for `round`.
    pub fn new(round: u64) -> Result<Self> {
        Ok(Self { round, random: (u64::from_le_bytes(random::bytes()?) >> 4) as i64 })
    }
}

impl Save {
    /// A save as the first release makes it, in one of two slots that take turns.
    pub fn unstamped(number: u64) -> Self {
        Self { number, slot: (number % 2).to_string(), stamp: None }
    }

    fn from_value(value: Value) -> Option<Self> {
        if let Value::Int(number) = value {
            return number.try_into().ok().map(Self::unstamped);
        }
        let (number, slot, round, random): (_, String, _, _) = record::from_value(value).ok()?;
        // A coordinator chooses the slot, and it goes into a path.
        let is_plain =
            slot.len() <= 32 && slot.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
        is_plain.then_some(Self { number, slot, stamp: Some(Stamp { round, random }) })
    }
}

impl Serialize for Save {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.stamp {
            Some(stamp) => {
                (self.number, &self.slot, stamp.round, stamp.random).serialize(serializer)
            }
            None => self.number.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Save {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_value(record::raw::deserialize(deserializer)?)
            .ok_or_else(|| de::Error::custom("it is no save"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_that_leads_out_of_its_folder_is_refused() {
        let save = |slot: &str| Save { number: 1, slot: slot.into(), stamp: Stamp::new(1).ok() };
        let plain = save("3f9a-2");
        assert_eq!(Save::from_value(record::to_value(&plain)), Some(plain));
        assert_eq!(Save::from_value(record::to_value(&save("0/../../x"))), None);
    }
}
