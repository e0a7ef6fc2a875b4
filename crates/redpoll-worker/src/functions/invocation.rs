//! One use of a function, on its way to the process that has it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use redpoll_sys::{Result, text};
use redpoll_tensor::{Dict, Value, record};
use serde::{Deserialize, Serialize};

use super::Timing;
use crate::child::{IsWanted, Supervisor};
use crate::service::INVOKE;
use crate::{CallError, Fault, Outcome};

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

    /// Reads what [`Arguments::into_value`] gave.
    pub fn from_value(mut value: Value) -> Result<Self> {
        Ok(Self { positional: value.take("positional")?, named: value.take("named")? })
    }

    /// The positional arguments, in memory. Fails if there are named ones.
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
    /// How long the call may take before its process is ended.
    pub timeout: Option<Duration>,
    /// What to compute on, as PyTorch names it; if empty, what its process has been given.
    pub device: String,
    /// Its working folder.
    pub folder: Option<PathBuf>,
    /// The module that has the function; `None` for the app's own.
    pub module: Option<PathBuf>,
}

/// An invocation on its way to the child. An empty path stands for none.
#[derive(Serialize, Deserialize)]
struct InvocationRecord {
    name: String,
    is_a_search: bool,
    /// `number`, `repeat`, `min_repeat` and `cooldown_interval`.
    timing: Option<(u64, u64, Duration, Duration)>,
    #[serde(with = "record::raw")]
    arguments: Value,
    device: String,
    #[serde(with = "record::path")]
    folder: PathBuf,
    #[serde(with = "record::path")]
    module: PathBuf,
}

impl Invocation {
    fn into_value(self) -> Value {
        let timing = match &self.action {
            Action::Time(it) => Some((it.number, it.repeat, it.min_repeat, it.cooldown_interval)),
            _ => None,
        };
        record::to_value(&InvocationRecord {
            name: self.name,
            is_a_search: matches!(self.action, Action::Find),
            timing,
            arguments: self.arguments.into_value(),
            device: self.device,
            folder: self.folder.unwrap_or_default(),
            module: self.module.unwrap_or_default(),
        })
    }

    pub(super) fn from_value(value: Value) -> Result<Self> {
        let InvocationRecord { name, is_a_search, timing, arguments, device, folder, module } =
            record::from_value(value)?;
        let action = match timing {
            _ if is_a_search => Action::Find,
            Some((number, repeat, min_repeat, cooldown_interval)) => {
                Action::Time(Timing { number, repeat, min_repeat, cooldown_interval })
            }
            None => Action::Call,
        };
        let given = |path: PathBuf| (!path.as_os_str().is_empty()).then_some(path);
        let (folder, module, arguments) =
            (given(folder), given(module), Arguments::from_value(arguments)?);
        Ok(Self { name, action, arguments, timeout: None, device, folder, module })
    }

    /// Has the loaded `service` perform the invocation. `None` if its answer was no longer wanted.
    pub fn perform(
        self,
        service: &mut Supervisor,
        is_wanted: IsWanted<'_>,
    ) -> crate::Result<Option<Outcome>> {
        let (start, timeout, name) = (Instant::now(), self.timeout, text::line(&self.name));
        let overdue = || timeout.filter(|timeout| start.elapsed() >= *timeout);
        let mut goes_on = || overdue().is_none() && is_wanted();
        let outcome = service.call("", INVOKE, self.into_value(), None, &mut goes_on)?;
        // A call that ended after its timeout, but before the next check, has still timed out.
        if let Some(seconds) = overdue().map(|timeout| timeout.as_secs_f64()) {
            let message = format!("{name} took longer than its timeout of {seconds} s");
            return Err(CallError::Timeout(message).into());
        }
        Ok(outcome)
    }
}
