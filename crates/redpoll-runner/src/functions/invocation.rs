//! One use of a function, on its way to the process that has it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use redpoll_sys::{Result, text};
use redpoll_tensor::{Dict, Value};

use super::Timing;
use crate::child::{IsWanted, Supervised, path_value, take_path};
use crate::{Fault, Outcome};

/// The name under which a service is called with an invocation.
pub(crate) const VERB: &str = "invoke";

/// What a function is called with.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Arguments {
    pub positional: Vec<Value>,
    pub named: Dict,
}

impl Arguments {
    /// The form in which they travel.
    pub fn into_value(self) -> Value {
        Value::dict([("positional", Value::List(self.positional)), ("named", self.named.into())])
    }

    /// The way back.
    pub fn from_value(mut value: Value) -> Result<Self> {
        Ok(Self { positional: value.take("positional")?, named: value.take("named")? })
    }

    /// In memory, for a function that knows no names.
    pub(super) fn into_positional(self) -> Result<Vec<Value>, Fault> {
        if !self.named.is_empty() {
            return Err(Fault::new("TypeError", "the function takes no arguments by name"));
        }
        Ok(self.positional.into_iter().map(Value::copied).collect::<Result<_>>()?)
    }
}

/// What to do with a function.
#[derive(Clone, Debug, Default)]
pub enum Action {
    /// Say whether it exists.
    Find,
    /// Give its result.
    #[default]
    Call,
    /// Give a list of the seconds that it takes.
    Time(Timing),
}

/// One use of a function.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Invocation {
    pub name: String,
    pub action: Action,
    pub arguments: Arguments,
    /// When its process is ended.
    pub timeout: Option<Duration>,
    /// What to compute on, as PyTorch names it; if empty, what its process has been given.
    pub device: String,
    /// Its working folder.
    pub folder: Option<PathBuf>,
    /// The file that has it, unless the app does.
    pub module: Option<PathBuf>,
}

impl Invocation {
    fn into_value(self) -> Value {
        let (is_a_search, timing) = match self.action {
            Action::Find => (true, None),
            Action::Call => (false, None),
            Action::Time(timing) => (false, Some(timing.to_value())),
        };
        let path = |path: Option<PathBuf>| path_value(&path.unwrap_or_default());
        Value::dict([
            ("name", self.name.into()),
            ("find", is_a_search.into()),
            ("timing", timing.into()),
            ("arguments", self.arguments.into_value()),
            ("device", self.device.into()),
            ("folder", path(self.folder)),
            ("module", path(self.module)),
        ])
    }

    pub(super) fn from_value(mut value: Value) -> Result<Self> {
        let action = match (value.take("find")?, value.take("timing")?) {
            (true, _) => Action::Find,
            (_, Some(timing)) => Action::Time(Timing::from_value(timing)?),
            (_, None) => Action::Call,
        };
        let given = |path: PathBuf| (!path.as_os_str().is_empty()).then_some(path);
        Ok(Self {
            name: value.take("name")?,
            action,
            arguments: Arguments::from_value(value.take("arguments")?)?,
            timeout: None,
            device: value.take("device")?,
            folder: given(take_path(&mut value, "folder")?),
            module: given(take_path(&mut value, "module")?),
        })
    }

    /// Has `service`, which is up, do it. `None` if that was no longer wanted.
    pub(crate) fn perform(
        self,
        service: &mut Supervised,
        is_wanted: IsWanted<'_>,
    ) -> crate::Result<Option<Outcome>> {
        let (start, timeout, name) = (Instant::now(), self.timeout, text::line(&self.name));
        let overdue = || timeout.filter(|timeout| start.elapsed() >= *timeout);
        let mut goes_on = || overdue().is_none() && is_wanted();
        let outcome = service.call("", VERB, self.into_value(), None, &mut goes_on)?;
        // One that has ended between two looks was still too slow.
        if let Some(seconds) = overdue().map(|timeout| timeout.as_secs_f64()) {
            let message = format!("{name} took longer than its timeout of {seconds} s");
            return Err(CallError::Timeout(message).into());
        }
        Ok(outcome)
    }
}

/// Why a function gave no result.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// It raised an exception, or returned an error.
    #[error("{}", text::block(detail))]
    #[non_exhaustive]
    Raised {
        /// The exception's type.
        type_name: String,
        /// As much of its text as the worker sends.
        detail: String,
    },
    /// Its process ended, in the way described.
    #[error("{}", text::block(.0))]
    Crashed(String),
    /// It ran past its timeout.
    #[error("{}", text::block(.0))]
    Timeout(String),
}

impl From<Fault> for CallError {
    fn from(fault: Fault) -> Self {
        Self::Raised { type_name: fault.kind, detail: fault.detail }
    }
}

impl Outcome {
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
}
