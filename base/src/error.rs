//! The one error type, which says what was not done and what to do about it.

use std::fmt::{self, Display};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

type Cause = dyn std::error::Error + Send + Sync;

/// A job that was not done. What is wrong with a delivery is a [`crate::Finding`], not an error.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    pub hint: Option<String>,
    /// The input that is at fault, by its name in the API. A form shows the error beside it.
    #[serde(skip)]
    pub field: Option<&'static str>,
    /// The error of the library or the system that led to this one. It stays in this process.
    #[serde(skip)]
    source: Option<Arc<Cause>>,
}

/// What the caller should do next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// Accept it: policy or evidence says no.
    Refused,
    /// Accept it: there is no such thing, or none that the caller may know of.
    Unknown,
    /// Correct the command or the configuration.
    Invalid,
    /// Try again later.
    Fault,
}

impl Error {
    pub fn refused(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Refused, message.into())
    }

    pub fn unknown(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unknown, message.into())
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message.into())
    }

    pub fn fault(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Fault, message.into())
    }

    fn new(kind: ErrorKind, message: String) -> Self {
        Self {
            kind,
            message,
            hint: None,
            field: None,
            source: None,
        }
    }

    /// Keeps `cause` as this error's [source](std::error::Error::source). The message stays as it
    /// is.
    pub fn caused_by(mut self, cause: impl Into<Box<Cause>>) -> Self {
        self.source = Some(Arc::from(cause.into()));
        self
    }

    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.kind = kind;
        self
    }

    /// Says how the user can put the problem right.
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Names the input that is at fault.
    pub fn in_field(mut self, field: &'static str) -> Self {
        self.field = Some(field);
        self
    }

    /// Puts the place (a file and line, a feed) before the cause.
    pub fn at(mut self, place: impl Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let cause = self.source.as_deref()?;
        Some(cause)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{
            PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull,
        };
        let hint = match error.kind() {
            StorageFull | QuotaExceeded => "free some disk space, then run the command again",
            PermissionDenied | ReadOnlyFilesystem => {
                "give this account access to that path, then run the command again"
            }
            _ => "run the command again once the cause is mended",
        };
        Self::fault(error.to_string()).hint(hint).caused_by(error)
    }
}

/// Turns a library's error into ours, saying what we were doing.
pub trait Context<T> {
    fn or_fault(self, doing: impl Display) -> Result<T>;
    fn or_invalid(self, doing: impl Display) -> Result<T>;
}

impl<T, E: Display + Into<Box<Cause>>> Context<T> for std::result::Result<T, E> {
    fn or_fault(self, doing: impl Display) -> Result<T> {
        self.map_err(|cause| Error::fault(format!("{doing}: {cause}")).caused_by(cause))
    }

    fn or_invalid(self, doing: impl Display) -> Result<T> {
        self.map_err(|cause| Error::invalid(format!("{doing}: {cause}")).caused_by(cause))
    }
}

/// Refuses a stored format whose version is newer than this icelock knows, instead of guessing at
/// it.
pub fn refuse_newer(what: impl Display, found: i64, supported: i64) -> Result<()> {
    if found <= supported {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{what} has format version {found}, and this icelock reads up to version {supported}"
    ))
    .hint("use the icelock that wrote it, or a later one"))
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::num::ParseIntError;

    use super::Context;

    #[test]
    fn an_error_keeps_its_source_and_leaves_it_out_of_its_json() {
        let error = "x"
            .parse::<u8>()
            .or_invalid("cannot read the count")
            .unwrap_err()
            .at("line 3");

        assert!(error.source().unwrap().is::<ParseIntError>());
        assert_eq!(
            serde_json::to_value(&error).unwrap(),
            serde_json::json!({
                "kind": "invalid",
                "message": "line 3: cannot read the count: invalid digit found in string",
                "hint": null,
            })
        );
    }
}
