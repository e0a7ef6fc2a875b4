//! What came of a call, and its one encoding: from a child, through a cluster or through a store.

use redpoll_sys::text;
use redpoll_tensor::{Value, record};
use serde::{Deserialize, Serialize};

use crate::{CallError, Error, Fault, Result};

/// What came of a call.
pub enum Outcome {
    /// The function's result.
    Returned(Value),
    /// The function failed.
    Raised(Fault),
    /// Its process ended, in the way described.
    Crashed(String),
}

/// As `docs/formats.md` gives it for a store's replies. Only the fields of one outcome are there.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct OutcomeRecord {
    #[serde(with = "record::raw", skip_serializing_if = "Option::is_none")]
    returned: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    raised: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    disk_error: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    public: Option<Box<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    crashed: Option<String>,
}

/// What a real worker says of a reply, for the run's history.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// The digest of the app that has made it.
    pub code: Option<String>,
    /// Whether the worker's audit has its hash.
    pub is_audited: bool,
    /// The hash of the model that the worker already had, if that has spared it the call's whole model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_model: Option<String>,
}

impl Outcome {
    /// The form in which it travels.
    pub fn into_value(self) -> Value {
        let none = OutcomeRecord::default();
        record::to_value(&match self {
            Self::Returned(value) => OutcomeRecord { returned: Some(value), ..none },
            Self::Raised(Fault { kind, detail, disk_error, public, .. }) => OutcomeRecord {
                raised: Some(kind),
                detail: Some(detail),
                disk_error,
                public,
                ..none
            },
            Self::Crashed(how) => OutcomeRecord { crashed: Some(how), ..none },
        })
    }

    /// Reads what [`Outcome::into_value`] gave. A value of another form is a failure of its call.
    pub fn from_value(value: Value) -> Self {
        match record::from_value(value) {
            Ok(OutcomeRecord { raised: Some(kind), detail, disk_error, public, .. }) => {
                Self::Raised(Fault {
                    disk_error,
                    public,
                    ..Fault::new(kind, &detail.unwrap_or_default())
                })
            }
            Ok(OutcomeRecord { crashed: Some(how), .. }) => {
                Self::Crashed(Fault::new("", &how).detail)
            }
            Ok(OutcomeRecord { returned, .. }) => Self::Returned(returned.unwrap_or_default()),
            Err(error) => Self::Raised(error.into()),
        }
    }

    /// The result of the function called `name`.
    pub fn into_result(self, name: &str) -> Result<Value, CallError> {
        match self {
            Self::Returned(value) => Ok(value),
            Self::Raised(fault) => Err(fault.into()),
            Self::Crashed(how) => {
                Err(CallError::Crashed(format!("{} crashed: {how}", text::line(name))))
            }
        }
    }

    /// The result of loading or preparing a service, without which nothing can go on.
    pub fn into_started(self) -> Result<Value> {
        match self {
            Self::Returned(value) => Ok(value),
            Self::Raised(fault) => Err(Error::Start(fault)),
            Self::Crashed(how) => Err(Error::Start(Fault::new("Crash", &how))),
        }
    }
}

impl From<Result<Value, Fault>> for Outcome {
    fn from(result: Result<Value, Fault>) -> Self {
        result.map_or_else(Self::Raised, Self::Returned)
    }
}
