//! The two proofs that writing needs, so that no operation can forget to prepare for it.
//!
//! A [`Gate`] is enough for reading. A [`Recorder`] can also add entries to the ledger, such as
//! views and sign-ins. A [`Writer`] can also open and decide requests, and change tables.

use std::ops::Deref;

use icelock_base::Result;
use icelock_ledger::{RequestId, Transaction};

use crate::Gate;
use crate::recovery::{self, Recovery};

/// A gate whose configuration is on the ledger, so that each further entry can be verified against
/// it.
pub struct Recorder<'a> {
    gate: &'a Gate,
}

/// A gate on which [recovery](crate::recovery) has run, so that nothing is left half done by a
/// process that died.
pub struct Writer<'a> {
    recorder: Recorder<'a>,
    /// What the recovery did, and what it could not do.
    pub recovery: Recovery,
}

impl Gate {
    /// Prepares for adding entries to the ledger, which includes recording the configuration that
    /// is in force.
    pub fn recorder(&self) -> Result<Recorder<'_>> {
        self.require_people()?;
        self.site().close_warehouse()?;
        // A service may lack the right to change a file's group. `init` and `doctor` report that,
        // and the warehouse stays closed until it is put right.
        let _ = self.site().share_warehouse();

        if self.scratch_claim.get().is_none() {
            self.adopt_claim(self.site().layout.claim_scratch()?);
        }
        self.update_clock()?;
        self.ledger.record_configuration(
            self.site(),
            &self.vault,
            self.configuration.ledger_version,
        )?;
        Ok(Recorder { gate: self })
    }

    /// Prepares for changing requests and tables, which includes running recovery on every request.
    pub fn writer(&self) -> Result<Writer<'_>> {
        self.recorder()?.recover_except(|_| false)
    }
}

impl<'a> Recorder<'a> {
    /// Runs recovery on every request but those that `is_skipped` names.
    pub fn recover_except(&self, is_skipped: impl Fn(RequestId) -> bool) -> Result<Writer<'a>> {
        let recovery = recovery::recover(self, is_skipped)?;
        Ok(Writer {
            recorder: Recorder { gate: self.gate },
            recovery,
        })
    }

    /// Runs `change` in one transaction of the ledger.
    #[expect(
        clippy::disallowed_methods,
        reason = "this is the one way to write, and it has been prepared for"
    )]
    pub fn write<T>(&self, change: impl FnOnce(&mut Transaction<'_>) -> Result<T>) -> Result<T> {
        self.gate.ledger.write(change)
    }
}

impl Deref for Recorder<'_> {
    type Target = Gate;

    fn deref(&self) -> &Gate {
        self.gate
    }
}

impl<'a> Deref for Writer<'a> {
    type Target = Recorder<'a>;

    fn deref(&self) -> &Recorder<'a> {
        &self.recorder
    }
}
