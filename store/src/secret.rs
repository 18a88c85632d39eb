//! Passwords, keys and tokens, which are read from a file or an environment variable.

use std::path::PathBuf;

use icelock_base::{Error, Result};

/// The location of a secret. The secret is read anew each time, so that it can be replaced while a
/// service runs.
#[derive(Debug, Clone, PartialEq)]
pub struct Secret {
    pub file: Option<PathBuf>,
    /// The key of `icelock.toml` that names the file, with its section, for messages.
    pub setting: &'static str,
    /// The environment variable that is read if no file is named.
    pub variable: &'static str,
}

impl Secret {
    /// Reads the secret, or returns `None` if it is unset or empty.
    pub fn find(&self) -> Result<Option<String>> {
        let text = match &self.file {
            Some(file) => fs_err::read_to_string(file).map_err(|cause| {
                Error::fault(format!(
                    "cannot read the secret of {}: {cause}",
                    self.setting
                ))
                .hint("put it there, readable by this account alone")
                .caused_by(cause)
            })?,
            None => std::env::var(self.variable).unwrap_or_default(),
        };

        let secret = text
            .trim_start_matches('\u{feff}')
            .trim_end_matches(['\r', '\n']);
        if secret.contains(char::is_control) {
            return Err(Error::fault(format!(
                "the secret of {} is not one line of text",
                self.setting
            ))
            .hint("save it as UTF-8, with nothing else in the file"));
        }
        if secret.is_empty() {
            return Ok(None);
        }
        Ok(Some(secret.to_owned()))
    }

    /// Reads the secret, and fails if it is unset or empty.
    pub fn require(&self) -> Result<String> {
        self.find()?.ok_or_else(|| {
            Error::invalid(format!(
                "a secret is missing: neither {} nor {} gives it",
                self.setting, self.variable
            ))
            .hint("set one of them; icelock looks nowhere else")
        })
    }
}
