//! Why a value is not the record that was expected.

use std::fmt;

#[derive(Debug)]
pub(super) enum RecordError {
    /// The value is of another kind. The dict that holds it adds the field's name.
    WrongKind,
    /// The whole message, which names a field.
    InField(String),
}

impl RecordError {
    pub(super) fn in_field(self, name: impl fmt::Display, kind: &str) -> Self {
        match self {
            Self::WrongKind => {
                Self::InField(redpoll_sys::text::line(&format!("{name} can't be {kind}")))
            }
            named => named,
        }
    }
}

impl fmt::Display for RecordError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WrongKind => f.write_str("a value is of the wrong kind"),
            Self::InField(message) => f.write_str(message),
        }
    }
}

impl std::error::Error for RecordError {}

impl serde::de::Error for RecordError {
    // serde's own text would repeat the value, which may be private or very long.
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self::WrongKind
    }

    fn missing_field(name: &'static str) -> Self {
        Self::WrongKind.in_field(name, "None")
    }
}

impl serde::ser::Error for RecordError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::InField(message.to_string())
    }
}
