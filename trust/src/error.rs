use std::fmt::{self, Display};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A job that was not done. What is wrong with a delivery is a [`crate::Finding`], not an error.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    pub hint: Option<String>,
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
        Self { kind: ErrorKind::Refused, message: message.into(), hint: None }
    }

    pub fn unknown(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Unknown, message: message.into(), hint: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Invalid, message: message.into(), hint: None }
    }

    pub fn fault(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Fault, message: message.into(), hint: None }
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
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

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let hint = match error.kind() {
            StorageFull | QuotaExceeded => "free some disk space, then run the command again",
            PermissionDenied | ReadOnlyFilesystem => {
                "give this account access to that path, then run the command again"
            }
            _ => "run the command again once the cause is mended",
        };
        Self::fault(error.to_string()).hint(hint)
    }
}

/// Turns a library's error into ours, saying what we were doing.
pub trait Context<T> {
    fn or_fault(self, doing: impl Display) -> Result<T>;
    fn or_invalid(self, doing: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn or_fault(self, doing: impl Display) -> Result<T> {
        self.map_err(|cause| Error::fault(format!("{doing}: {cause}")))
    }

    fn or_invalid(self, doing: impl Display) -> Result<T> {
        self.map_err(|cause| Error::invalid(format!("{doing}: {cause}")))
    }
}

/// Every stored format carries a version; one from a later icelock must not be guessed at.
pub fn refuse_newer(what: impl Display, found: i64, supported: i64) -> Result<()> {
    if found <= supported {
        return Ok(());
    }
    Err(Error::invalid(format!("{what} has format version {found}, and this icelock reads up to version {supported}"))
        .hint("use the icelock that wrote it, or a later one"))
}
