//! Following the configuration's files while a service runs. An edit that is broken grants nothing, and whatever it
//! takes away is taken all the same.

use icelock_base::{Digest, Error, ErrorKind, Result};
use icelock_changes::{Configuration, policy};
use icelock_ledger::{Action, State};
use icelock_site::{EditedAccess, SETTINGS, Site, Source};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Gate;

/// Why the files are not what is in force.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Unapplied {
    Broken,
    AwaitingReview,
}

#[derive(Clone)]
pub(crate) struct BrokenEdit {
    cause: Error,
    /// Set for a version that is wrong in itself, so that its rules are not compiled again for every call.
    digest: Option<Digest>,
    stopped: Stopped,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stopped {
    Nothing,
    /// Deliveries wait in the inbox. One that was refused for a slip of the pen would have to be sent again.
    Intake,
    Everything,
}

impl Gate {
    /// Reads the files again. If they are broken, this returns why, and goes on under the last good version, less
    /// whatever they take away.
    pub fn reload(&mut self) -> Result<()> {
        let written = Site::load(&self.site().layout);
        let digest = written.as_ref().ok().map(|site| site.digest);
        let known = self.broken.as_ref().filter(|broken| broken.digest.is_some() && broken.digest == digest);
        let outcome = match (written, known) {
            (Err(cause), _) => Err(cause),
            (Ok(_), Some(broken)) => Err(broken.cause.clone()),
            (Ok(site), None) if self.is_under(&site) => Ok(()),
            (Ok(site), None) => self.reconfigure(site),
        };
        let Err(cause) = outcome else { return Ok(()) };
        let stopped = self.fall_back().unwrap_or(Stopped::Everything);
        let digest = digest.filter(|_| cause.kind == ErrorKind::Invalid);
        self.broken = Some(BrokenEdit { cause: cause.clone(), digest, stopped });
        Err(cause.at(match stopped {
            Stopped::Nothing => "the changed configuration is broken, so the last good one stays in force, less what the edit takes away",
            Stopped::Intake => "the changed configuration is broken where it names signers, so deliveries wait in the inbox",
            Stopped::Everything => "the changed configuration is broken, and its people cannot be read, so nothing is admitted, decided or shown",
        }))
    }

    /// Puts another version of the configuration in force. If any part of it is broken, the present one stays.
    pub fn reconfigure(&mut self, site: Site) -> Result<()> {
        let next = Configuration::read(site, &self.ledger, &self.vault, &self.lakehouse)?;
        next.share_rules_of(&self.configuration);
        self.validate(&next)?;
        self.configuration = next.into();
        self.broken = None;
        Ok(())
    }

    pub fn unapplied(&self) -> Option<Unapplied> {
        let awaiting = self.configuration.awaiting.as_ref().map(|_| Unapplied::AwaitingReview);
        self.broken.as_ref().map(|_| Unapplied::Broken).or(awaiting)
    }

    pub fn is_edit_rejected(&self) -> Result<bool> {
        let last = self.ledger.read()?.changes(Action::Policy, None)?.pop();
        Ok(self.configuration.awaiting.is_some() && last.is_some_and(|change| change.state == State::Rejected))
    }

    /// Whoever is told of this may not be signed in, so it does not quote the files.
    pub fn require_people(&self) -> Result<()> {
        self.require_not_stopped(Stopped::Everything, "so nothing is admitted, decided or shown")
    }

    pub(crate) fn require_signers(&self) -> Result<()> {
        self.require_not_stopped(Stopped::Intake, "so deliveries wait in the inbox")
    }

    fn require_not_stopped(&self, at: Stopped, consequence: &str) -> Result<()> {
        if self.broken.as_ref().is_none_or(|broken| broken.stopped < at) {
            return Ok(());
        }
        Err(Error::fault(format!(
            "an edit of the configuration is not in force: it does not say who may do what, {consequence}"
        ))
        .hint("have the administrator mend it; `icelock init` says where it is broken"))
    }

    /// Whether `written` would be read to what is in force here. A change that was approved since can alter that.
    fn is_under(&self, written: &Site) -> bool {
        let is_provisional = self.configuration.feeds.unplaced.iter().any(|(_, unplaced)| unplaced.is_provisional);
        written.digest == self.site().written_digest() && self.broken.is_none() && !is_provisional && self.is_current()
    }

    /// From the ledger's version, since another process may have put a later one in force than this one has seen.
    fn fall_back(&mut self) -> Result<Stopped> {
        let recorded = policy::last_recorded(self.site(), &mut self.ledger.read()?, &self.vault)?;
        let mut next = Configuration::read(recorded, &self.ledger, &self.vault, &self.lakehouse)?;
        next.share_rules_of(&self.configuration);
        let EditedAccess { site: edited, has_unreadable_signers, unlabelled } = next.site.with_access_on_disk()?;
        next.site = policy::restricted(&next.site, edited);
        unlabelled.iter().for_each(|table| next.hold_back(table, SETTINGS));

        let on_disk = |source: &Source| Source::read(self.site().layout.root(), source.name.as_ref()).ok();
        next.metrics.tighten(&Vec::from_iter(next.site.metrics.iter().filter_map(on_disk)), &next.site);
        let mut contracts = Vec::new();
        for feed in next.site.feeds.clone().values() {
            contracts.extend(next.edited_contract(feed, on_disk(&feed.contract).as_ref()));
        }
        let last = self.ledger.read()?.last_commits()?;
        next.feeds.classify_at_once(&next.site, contracts, &last, &self.lakehouse)?;
        self.configuration = next.into();
        Ok(if has_unreadable_signers { Stopped::Intake } else { Stopped::Nothing })
    }
}
