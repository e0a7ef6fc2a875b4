//! The result of a step of `all_reduce`, which one peer publishes for all.

use redpoll_tensor::{Value, record};
use serde::{Deserialize, Serialize};

use crate::{Error, Id, Misfit, Result};

const VERSION: i64 = 1;

pub(super) struct StepResult {
    pub(super) op: String,
    /// The token of each peer's claim, and the id of its contribution.
    pub(super) members: Vec<(Id, Id)>,
    /// An error here is one that the values themselves cause.
    pub(super) outcome: Result<Value>,
}

/// The stored form, which has one of `value`, `misfit` and `error`.
#[derive(Default, Serialize, Deserialize)]
struct StepRecord {
    #[serde(skip_deserializing)]
    version: i64,
    op: String,
    tokens: Vec<String>,
    contributions: Vec<String>,
    #[serde(default, with = "record::raw", skip_serializing_if = "Option::is_none")]
    value: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    misfit: Option<[String; 3]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl StepResult {
    pub(super) fn to_value(&self) -> Value {
        let mut stored = StepRecord { version: VERSION, op: self.op.clone(), ..<_>::default() };
        (stored.tokens, stored.contributions) =
            self.members.iter().map(|(token, id)| (token.to_string(), id.to_string())).unzip();
        match &self.outcome {
            Ok(value) => stored.value = Some(value.clone()),
            Err(Error::Misfit(Misfit { key, headline, cause })) => {
                stored.misfit = Some([key, headline, cause].map(String::clone));
            }
            Err(other) => stored.error = Some(other.to_string()),
        }
        record::to_value(&stored)
    }

    pub(super) fn from_value(mut value: Value) -> Result<Self> {
        match value.take("version")? {
            VERSION => {}
            version => return Err(Error::too_new("the step's result", version)),
        }
        let stored: StepRecord = record::from_value(value)?;
        let members = stored.tokens.iter().zip(&stored.contributions);
        let members = members.map(|(token, id)| Ok((token.parse()?, id.parse()?)));
        let outcome = match (stored.misfit, stored.error) {
            (Some([key, headline, cause]), _) => Err(Misfit { key, headline, cause }.into()),
            (_, Some(error)) => Err(Error::Reduce(error)),
            _ => Ok(stored.value.unwrap_or_default()),
        };
        Ok(Self { op: stored.op, members: members.collect::<Result<_>>()?, outcome })
    }
}
