//! The long-lived process in which users' code runs, and its parent's hold on it.
//!
//! The two talk over a socket that is the child's standard input. The parent sends a hello, which
//! the child answers with its service's description; then calls and at most one opening, each with one
//! answer. A hello may hold the opening, and then has only that answer. Both ends are the same build,
//! so the messages carry no version.

mod channel;
mod parcel;
mod process;
mod serve;
mod supervised;
mod tree;

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use redpoll_sys::Result;
use redpoll_tensor::{Data, Value};

use crate::{Error, Fault, Place, Seeding, Service};

pub use parcel::Parcel;
pub(crate) use process::{Child, Event, GRACE, Launch, hash_seed};
pub use serve::{Start, is_unprepared_child, serve};
pub(crate) use supervised::Supervised;
pub use supervised::{Code, IsWanted};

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

/// Fails in a child that is still loading the code that it is to serve.
pub(crate) fn refuse_while_loading() -> crate::Result<()> {
    if is_unprepared_child() {
        return Err(Error::Invalid(
            "loading the app starts a run, so each worker would start one too. In Python, put \
             the run under `if __name__ == \"__main__\":`; in Rust, call `App::serve_if_worker` first"
                .into(),
        ));
    }
    Ok(())
}

pub(crate) fn check_threads(threads: usize) -> crate::Result<()> {
    match threads {
        0 => Err(Error::Invalid("threads must be at least 1".into())),
        _ => Ok(()),
    }
}

fn description(service: &dyn Service) -> Value {
    let functions = Value::List(service.functions().into_iter().map(Value::Str).collect());
    Value::dict([
        ("version", service.version().into()),
        ("functions", functions),
        ("trains", service.trains().into()),
    ])
}

fn preparation(place: &Place, opening: &Value) -> Value {
    Value::dict([
        ("opening", opening.clone()),
        ("dir", path_value(&place.dir)),
        ("device", place.device.as_str().into()),
        ("overrides", place.overrides.clone().into()),
        ("seeding", place.seeding.name().into()),
    ])
}

fn read_preparation(message: Value) -> Result<(Place, Value)> {
    let mut message = message.copied()?;
    let (dir, device) = (take_path(&mut message, "dir")?, message.take("device")?);
    let seeding = Seeding::named(&message.take::<String>("seeding")?);
    let place =
        Place { dir, device, threads: None, overrides: message.take("overrides")?, seeding };
    Ok((place, message.take("opening")?))
}

pub(crate) fn path_value(path: &Path) -> Value {
    Value::Bytes(path.as_os_str().as_bytes().to_vec().into())
}

pub(crate) fn take_path(message: &mut Value, name: &str) -> Result<PathBuf> {
    Ok(OsString::from_vec(message.take::<Data>(name)?.to_vec()?).into())
}

pub(crate) fn answer(result: Result<Value, Fault>) -> Value {
    match result {
        Ok(value) => Value::dict([("value", value)]),
        Err(fault) => Value::dict([
            ("kind", fault.kind.into()),
            ("detail", fault.detail.into()),
            ("disk_error", fault.disk_error.map(i64::from).into()),
        ]),
    }
}

pub(crate) fn read_answer(mut answer: Value) -> Result<Result<Value, Fault>> {
    Ok(match answer.take::<Option<String>>("kind")? {
        Some(kind) => Err(Fault {
            disk_error: answer.take::<Option<i64>>("disk_error")?.map(|number| number as i32),
            ..Fault::new(kind, &answer.take::<String>("detail")?)
        }),
        None => Ok(answer.take("value")?),
    })
}
