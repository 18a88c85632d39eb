use std::path::PathBuf;

use icelock_trust::{Error, Result};

/// Where a secret is to be found. It is read anew each time, so that it can be replaced under a running service.
#[derive(Debug, Clone, PartialEq)]
pub struct Secret {
    pub file: Option<PathBuf>,
    /// The key that names the file, and its section.
    pub setting: &'static str,
    pub variable: &'static str,
}

impl Secret {
    pub fn find(&self) -> Result<Option<String>> {
        let text = match &self.file {
            Some(file) => fs_err::read_to_string(file).map_err(|cause| {
                Error::fault(format!("cannot read the secret of {}: {cause}", self.setting))
                    .hint("put it there, readable by this account alone")
            })?,
            None => std::env::var(self.variable).unwrap_or_default(),
        };
        let secret = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        if secret.contains(char::is_control) {
            return Err(Error::fault(format!("the secret of {} is not one line of text", self.setting))
                .hint("save it as UTF-8, with nothing else in the file"));
        }
        Ok(Some(secret.to_owned()).filter(|secret| !secret.is_empty()))
    }

    pub fn require(&self) -> Result<String> {
        self.find()?.ok_or_else(|| {
            Error::invalid(format!("a secret is missing: neither {} nor {} gives it", self.setting, self.variable))
                .hint("set one of them; icelock looks nowhere else")
        })
    }
}
