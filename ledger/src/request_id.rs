//! The kinds of request, and the ids that name requests.

use std::fmt;
use std::str::FromStr;

use icelock_base::{Error, Result, word_enum};
use icelock_store::LockName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

word_enum! { Kind { Import = "import", Export = "export", Change = "change" } }

/// A request's id, such as `I-12` for a delivery, `E-3` for an export or `C-4` for a change.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(into = "String", try_from = "String")]
pub struct RequestId {
    pub kind: Kind,
    pub number: u32,
}

impl Kind {
    /// Returns the letter with which the ids of this kind begin.
    fn letter(self) -> &'static str {
        match self {
            Self::Import => "I",
            Self::Export => "E",
            Self::Change => "C",
        }
    }

    /// Returns what the author of such a request did, for use in messages.
    pub(crate) fn authors_verb(self) -> &'static str {
        match self {
            Self::Import => "sent",
            Self::Export | Self::Change => "asked for",
        }
    }
}

impl RequestId {
    /// Names the lock that is held while this request is checked, decided or carried out.
    pub fn lock_name(self) -> LockName {
        match self.kind {
            Kind::Import => LockName::Import(self.number),
            Kind::Export => LockName::Export(self.number),
            Kind::Change => LockName::Change(self.number),
        }
    }

    /// Returns the error for a request that does not exist. A request that the caller may not see
    /// gets the same one.
    pub fn unknown(self) -> Error {
        Error::unknown(format!("there is no request {self} that you may see"))
            .hint("`icelock list` shows yours")
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.kind.letter(), self.number)
    }
}

impl FromStr for RequestId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((letter, number)) = text.split_once('-')
            && let Some(&kind) = Kind::ALL
                .iter()
                .find(|kind| kind.letter().eq_ignore_ascii_case(letter))
            && let Ok(number) = number.parse()
        {
            return Ok(Self { kind, number });
        }
        Err(Error::invalid(format!(
            "{text:?} is not a request's id, such as I-12, E-3 or C-4"
        )))
    }
}

impl TryFrom<String> for RequestId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<RequestId> for String {
    fn from(id: RequestId) -> Self {
        id.to_string()
    }
}
