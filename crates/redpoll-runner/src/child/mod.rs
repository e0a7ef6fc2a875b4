//! The long-lived process in which users' code runs, and its parent's hold on it.
//!
//! The two talk over a socket that is the child's standard input. The parent sends a hello, which
//! the child answers once it is prepared; then come calls, one at a time, each with one answer. Both
//! ends are the same build, so the messages carry no version.

mod channel;
mod process;
mod serve;

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use redpoll_tensor::{Data, Result, Value};

pub(crate) use process::{Child, Event, Launch};
pub use serve::{Start, is_unprepared_child, serve};

use crate::Fault;

/// Holds the parent's process id in a child.
const PARENT: &str = "REDPOLL_PARENT";

/// How to start a process that calls [`serve`].
#[derive(Clone, Debug)]
pub struct Program {
    /// The executable and its arguments.
    pub command: Vec<OsString>,
    /// What that process needs to make its service.
    pub payload: Value,
}

fn path_value(path: &Path) -> Value {
    Value::Bytes(path.as_os_str().as_bytes().to_vec().into())
}

fn take_path(message: &mut Value, name: &str) -> Result<PathBuf> {
    Ok(OsString::from_vec(message.take::<Data>(name)?.to_vec()?).into())
}

fn answer(result: Result<Value, Fault>) -> Value {
    match result {
        Ok(value) => Value::dict([("value", value)]),
        Err(fault) => Value::dict([("kind", fault.kind.into()), ("detail", fault.detail.into())]),
    }
}

fn read_answer(mut answer: Value) -> Result<Result<Value, Fault>> {
    Ok(match answer.take::<Option<String>>("kind")? {
        Some(kind) => Err(Fault::new(kind, &answer.take::<String>("detail")?)),
        None => Ok(answer.take("value")?),
    })
}
