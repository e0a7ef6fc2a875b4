//! The last step on a real worker: a failure goes to its log, and only its type and any public text leave.

use redpoll_sys::notice::Notify;
use redpoll_sys::{Error, text};

use crate::{Fault, Outcome};

pub(crate) struct Redaction {
    /// Whether a failure's text may leave too, although it may hold private data.
    pub(crate) send_tracebacks: bool,
    pub(crate) log: Notify,
}

impl Redaction {
    /// Logs a failure of `what`, and gives as much of it as may leave the device.
    pub(crate) fn apply(&self, what: &str, outcome: Outcome) -> Outcome {
        const MORE: &str = "the worker's log has more";
        match outcome {
            Outcome::Returned(_) => outcome,
            Outcome::Raised(fault) => {
                (self.log)(&format!("{what} failed: {fault}"));
                let Fault { kind, detail, public, .. } = fault;
                let detail = match public {
                    Some(text) if kind == Fault::REFUSED => text.into(),
                    // A site may pass a safe error on to a larger run, so it has no traceback.
                    Some(text) if kind == Fault::SAFE || !self.send_tracebacks => {
                        format!("{what} raised {kind}: {text}")
                    }
                    _ if self.send_tracebacks => detail,
                    _ => format!("{what} raised {kind}; {MORE}"),
                };
                Outcome::Raised(Fault::new(kind, &detail))
            }
            Outcome::Crashed(how) => {
                (self.log)(&format!("{what} crashed: {}", text::block(&how)));
                let first_line = || format!("{}; {MORE}", how.lines().next().unwrap_or_default());
                Outcome::Crashed(if self.send_tracebacks { how.clone() } else { first_line() })
            }
        }
    }

    /// Logs trouble with the worker's own files, and gives as much of it as may leave the device.
    /// `None` if `error` is of another kind.
    pub(crate) fn file_trouble(&self, error: &Error) -> Option<String> {
        let cause = match error {
            Error::Io { cause, .. } => cause.kind().to_string(),
            Error::BadFile { .. } => "it is damaged".into(),
            _ => return None,
        };
        (self.log)(&error.to_string());
        Some(match self.send_tracebacks {
            true => error.to_string(),
            false => format!("the worker can't use a file: {cause}; its log has more"),
        })
    }
}
