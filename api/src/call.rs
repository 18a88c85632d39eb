//! One call of an operation: the site, and who is calling.

use icelock_base::{Error, Result};
use icelock_ledger::RequestId;
use icelock_review::view::{
    RequestView, {self},
};
use icelock_review::{Caller, Gate, Viewer};

use crate::Who;
use crate::output::{LARGEST_PAGE, USUAL_PAGE};

pub struct Call<'a> {
    pub gate: &'a Gate,
    /// This is `None` for the administrator.
    caller: Option<&'a Caller<'a>>,
    is_over_http: bool,
}

impl<'a> Call<'a> {
    /// Makes a call on the site's own machine. Without a `caller`, it is the administrator's.
    pub fn local(gate: &'a Gate, caller: Option<&'a Caller<'a>>) -> Self {
        Self { gate, caller, is_over_http: false }
    }

    /// Makes a call for someone who has signed in to the server. The administrator never comes this way.
    pub fn over_http(gate: &'a Gate, caller: &'a Caller<'a>) -> Self {
        Self { gate, caller: Some(caller), is_over_http: true }
    }

    pub(crate) fn authorize(&self, who: Who, command: &str) -> Result<()> {
        let (needs_person, needs_auditor) = match who {
            Who::Anyone => (false, false),
            Who::Person => (true, false),
            Who::AuditorOrAdministrator => (false, true),
            Who::Auditor => (true, true),
        };
        if needs_person && self.caller.is_none() {
            return Err(key_is_needed(&format!("run `{command}`")));
        }
        if needs_auditor {
            self.gate.require_auditor(self.viewer(), command)?;
        }
        Ok(())
    }

    pub(crate) fn viewer(&self) -> Viewer<'a> {
        match self.caller {
            Some(caller) => caller.viewer(),
            None => Viewer::Administrator,
        }
    }

    pub(crate) fn caller(&self) -> Result<&'a Caller<'a>> {
        self.caller.ok_or_else(|| key_is_needed("do this"))
    }

    /// Returns where a request stands now. Each operation that changes a request answers with this.
    pub(crate) fn standing(&self, id: RequestId) -> Result<RequestView> {
        view::standing(self.gate, Some(self.viewer()), id)?.ok_or_else(|| id.unknown())
    }

    /// Returns how many items to list. Over HTTP a list comes in pages, and on the site's machine it need not.
    pub(crate) fn page_size(&self, limit: Option<u64>) -> Option<u64> {
        if self.is_over_http { Some(limit.unwrap_or(USUAL_PAGE).clamp(1, LARGEST_PAGE)) } else { limit }
    }
}

/// Returns the error for a command that was run without `--key`. `to` says what the key is needed for.
pub fn key_is_needed(to: &str) -> Error {
    Error::invalid(format!("a personal key is needed to {to}")).hint("give your private key with --key or ICELOCK_KEY")
}
