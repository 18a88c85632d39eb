//! One call of an operation: the site, and who is calling.

use icelock_base::{Error, Result};
use icelock_ledger::RequestId;
use icelock_review::submissions::Upload;
use icelock_review::view::{self, RequestView};
use icelock_review::{Caller, Gate, Viewer};

use crate::Who;
use crate::output::{DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE};

/// The site on which an operation runs, and the person in whose name it runs.
pub struct Call<'a> {
    pub gate: &'a Gate,
    /// The person who is calling. It is `None` for the administrator.
    caller: Option<&'a Caller<'a>>,
    is_over_http: bool,
    /// The files that came with the call.
    pub(crate) uploads: Vec<Upload>,
}

impl<'a> Call<'a> {
    /// Makes a call on the site's own machine. Without a `caller`, it is the administrator's.
    pub fn local(gate: &'a Gate, caller: Option<&'a Caller<'a>>) -> Self {
        Self {
            gate,
            caller,
            is_over_http: false,
            uploads: Vec::new(),
        }
    }

    /// Makes a call for someone who has signed in to the server. The administrator never comes this
    /// way.
    pub fn over_http(gate: &'a Gate, caller: &'a Caller<'a>) -> Self {
        Self {
            gate,
            caller: Some(caller),
            is_over_http: true,
            uploads: Vec::new(),
        }
    }

    pub fn with_uploads(self, uploads: Vec<Upload>) -> Self {
        Self { uploads, ..self }
    }

    /// Fails unless the caller is among those whom `who` allows. `command` names the operation in a
    /// refusal.
    pub(crate) fn authorize(&self, who: Who, command: &str) -> Result<()> {
        let (needs_person, needs_auditor) = match who {
            Who::Anyone => (false, false),
            Who::Person => (true, false),
            Who::AuditorOrAdministrator => (false, true),
            Who::Auditor => (true, true),
        };

        if needs_person && self.caller.is_none() {
            return Err(missing_key_error(&format!("run `{command}`")));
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

    /// Returns the person who is calling. Fails for the administrator.
    pub(crate) fn caller(&self) -> Result<&'a Caller<'a>> {
        self.caller.ok_or_else(|| missing_key_error("do this"))
    }

    /// Returns where a request stands now. Each operation that changes a request answers with this.
    pub(crate) fn request_view(&self, id: RequestId) -> Result<RequestView> {
        view::summary_or_state(self.gate, Some(self.viewer()), id)?.ok_or_else(|| id.unknown())
    }

    /// Returns how many items to list. Over HTTP a list comes in pages, and on the site's machine
    /// it need not.
    pub(crate) fn page_size(&self, limit: Option<u64>) -> Option<u64> {
        if self.is_over_http {
            Some(limit.unwrap_or(DEFAULT_PAGE_SIZE).clamp(1, MAX_PAGE_SIZE))
        } else {
            limit
        }
    }
}

/// Returns the error for a command that was run without `--key`. `action` says what the key is
/// needed for.
pub fn missing_key_error(action: &str) -> Error {
    Error::invalid(format!("a personal key is needed to {action}"))
        .hint("give your private key with --key or ICELOCK_KEY")
}
