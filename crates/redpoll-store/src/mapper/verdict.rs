//! What one peer of a step publishes for all: who took part, and what came of it.

use redpoll_tensor::Value;

use crate::{Error, Id, Misfit, Result};

const VERSION: i64 = 1;

pub(super) struct Verdict {
    pub(super) op: String,
    /// The token of each peer's claim, and the id of its contribution.
    pub(super) members: Vec<(Id, Id)>,
    /// An error here is one that the values themselves cause.
    pub(super) outcome: Result<Value>,
}

impl Verdict {
    pub(super) fn to_value(&self) -> Value {
        let ids = |id: fn(&(Id, Id)) -> Id| {
            Value::List(self.members.iter().map(|member| id(member).to_string().into()).collect())
        };
        let outcome = match &self.outcome {
            Ok(value) => ("value", value.clone()),
            Err(Error::Misfit(Misfit { key, headline, cause })) => (
                "misfit",
                Value::List([key, headline, cause].map(|text| text.as_str().into()).into()),
            ),
            Err(other) => ("error", other.to_string().into()),
        };
        Value::dict([
            ("version", VERSION.into()),
            ("op", self.op.as_str().into()),
            ("tokens", ids(|member| member.0)),
            ("contributions", ids(|member| member.1)),
            outcome,
        ])
    }

    pub(super) fn from_value(mut value: Value) -> Result<Self> {
        match value.take("version")? {
            VERSION => {}
            version => return Err(Error::too_new("the step's result", version)),
        }
        let mut ids = |name: &str| -> Result<Vec<Id>> {
            Ok(value
                .take::<Vec<String>>(name)?
                .iter()
                .map(|id| id.parse())
                .collect::<Result<_, _>>()?)
        };
        let members = ids("tokens")?.into_iter().zip(ids("contributions")?).collect();
        let misfit = value.take::<Option<Vec<String>>>("misfit")?.map(<[String; 3]>::try_from);
        let outcome = match (misfit, value.take("error")?) {
            (Some(Ok([key, headline, cause])), _) => Err(Misfit { key, headline, cause }.into()),
            (_, Some(error)) => Err(Error::Reduce(error)),
            _ => Ok(value.take("value")?),
        };
        Ok(Self { op: value.take("op")?, members, outcome })
    }
}
