//! Follows edits of the configuration's files while a service runs.
//!
//! An edit that is broken grants nothing, but whatever access it takes away is taken away all the
//! same.

use icelock_base::{Digest, Error, ErrorKind, Result};
use icelock_changes::{Configuration, policy};
use icelock_ledger::{Action, State};
use icelock_site::{EditedAccess, SETTINGS, Site, Source};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Gate;

/// The reason why the configuration's files differ from the configuration that is in force.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Unapplied {
    Broken,
    AwaitingReview,
}

/// An edit of the configuration that could not be put in force.
#[derive(Clone)]
pub(crate) struct BrokenEdit {
    cause: Error,
    /// The digest of the edited files, if they are invalid in themselves. It saves compiling their
    /// scan rules again for every call.
    invalid_digest: Option<Digest>,
    stopped: Stopped,
}

/// How much of the site's work a broken edit stops, from least to most.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stopped {
    Nothing,
    /// Deliveries wait in the inbox, because one that was refused over a typing mistake would have
    /// to be sent again.
    Intake,
    Everything,
}

impl Gate {
    /// Reads the files again. If they are broken, this returns the reason, and the gate carries on
    /// under the last good version, less whatever access the files take away.
    pub fn reload(&mut self) -> Result<()> {
        let on_disk = Site::load(&self.site().layout);
        let digest = on_disk.as_ref().ok().map(|site| site.digest);
        let outcome = on_disk.and_then(|site| self.reconfigure_if_changed(site));
        let Err(cause) = outcome else { return Ok(()) };

        let stopped = self.fall_back().unwrap_or(Stopped::Everything);
        let invalid_digest = if cause.kind == ErrorKind::Invalid {
            digest
        } else {
            None
        };
        self.broken_edit = Some(BrokenEdit {
            cause: cause.clone(),
            invalid_digest,
            stopped,
        });
        Err(cause.at(stopped.explanation()))
    }

    /// Puts another version of the configuration in force. If any part of it is broken, the present
    /// one stays.
    pub fn reconfigure(&mut self, site: Site) -> Result<()> {
        let next = Configuration::read(site, &self.ledger, &self.vault, &self.lakehouse)?;
        next.share_rules_of(&self.configuration);
        self.validate(&next)?;

        self.configuration = next.into();
        self.broken_edit = None;
        Ok(())
    }

    /// Returns the reason why the files are not in force, or `None` if they are.
    pub fn unapplied(&self) -> Option<Unapplied> {
        if self.broken_edit.is_some() {
            Some(Unapplied::Broken)
        } else if self.configuration.awaiting.is_some() {
            Some(Unapplied::AwaitingReview)
        } else {
            None
        }
    }

    /// Returns whether the files have an edit that needs review, and the last change of policy was
    /// rejected.
    pub fn is_edit_rejected(&self) -> Result<bool> {
        let last_change = self.ledger.read()?.changes(Action::Policy, None)?.pop();
        let was_rejected = last_change.is_some_and(|change| change.state == State::Rejected);
        Ok(self.configuration.awaiting.is_some() && was_rejected)
    }

    /// Fails if a broken edit has made the people unreadable. The error does not quote the files,
    /// because whoever gets it may not be signed in.
    pub fn require_people(&self) -> Result<()> {
        self.require_not_stopped(
            Stopped::Everything,
            "so nothing is admitted, decided or shown",
        )
    }

    /// Fails if a broken edit has made the feeds' signers unreadable.
    pub(crate) fn require_signers(&self) -> Result<()> {
        self.require_not_stopped(Stopped::Intake, "so deliveries wait in the inbox")
    }

    /// Fails if a broken edit stops at least as much as `level`.
    fn require_not_stopped(&self, level: Stopped, consequence: &str) -> Result<()> {
        let is_stopped = self
            .broken_edit
            .as_ref()
            .is_some_and(|edit| edit.stopped >= level);
        if is_stopped {
            return Err(Error::fault(format!(
                "an edit of the configuration is not in force: it does not say who may do what, \
                 {consequence}"
            ))
            .hint("have the administrator mend it; `icelock init` says where it is broken"));
        }
        Ok(())
    }

    /// Puts `on_disk` in force, unless it is in force already or is known to be invalid.
    fn reconfigure_if_changed(&mut self, on_disk: Site) -> Result<()> {
        if let Some(edit) = &self.broken_edit
            && edit.invalid_digest == Some(on_disk.digest)
        {
            return Err(edit.cause.clone());
        }
        if self.is_in_force(&on_disk) {
            return Ok(());
        }
        self.reconfigure(on_disk)
    }

    /// Returns whether reading `on_disk` would give the configuration that is in force. The same
    /// files can give another one, if a change has been approved since they were read.
    fn is_in_force(&self, on_disk: &Site) -> bool {
        let has_same_files = on_disk.digest == self.site().written_digest();
        let is_provisional = self
            .configuration
            .feeds
            .unresolved
            .iter()
            .flat_map(|(_, unresolved)| unresolved)
            .any(|unresolved| unresolved.is_provisional);
        has_same_files && self.broken_edit.is_none() && !is_provisional && self.is_current()
    }

    /// Puts the last good configuration in force, less whatever access the broken files take away.
    /// Returns how much work must stop.
    fn fall_back(&mut self) -> Result<Stopped> {
        // The last good version comes from the ledger, because another process may have put a later
        // one in force than this process has seen.
        let recorded = policy::last_recorded(self.site(), &mut self.ledger.read()?, &self.vault)?;
        let mut next = Configuration::read(recorded, &self.ledger, &self.vault, &self.lakehouse)?;
        next.share_rules_of(&self.configuration);

        // Whatever the edited settings take away applies at once.
        let EditedAccess {
            site: edited,
            has_unreadable_signers,
            unlabelled,
        } = next.site.with_access_on_disk()?;
        next.site = policy::restricted(&next.site, edited);
        for table in &unlabelled {
            next.hold_back(table, SETTINGS);
        }

        // So does whatever the edited metric files tighten.
        let read_from_disk =
            |source: &Source| Source::read(self.site().layout.root(), source.name.as_ref()).ok();
        let edited_metric_files =
            Vec::from_iter(next.site.metrics.iter().filter_map(read_from_disk));
        next.metrics.tighten(&edited_metric_files, &next.site);

        // So do the classifications that the edited contracts raise.
        let mut edited_contracts = Vec::new();
        for feed in next.site.feeds.clone().values() {
            edited_contracts
                .extend(next.edited_contract(feed, read_from_disk(&feed.contract).as_ref()));
        }
        let last_commits = self.ledger.read()?.last_commits()?;
        next.feeds.apply_raised_classifications(
            &next.site,
            edited_contracts,
            &last_commits,
            &self.lakehouse,
        )?;

        self.configuration = next.into();
        Ok(if has_unreadable_signers {
            Stopped::Intake
        } else {
            Stopped::Nothing
        })
    }
}

impl Stopped {
    fn explanation(self) -> &'static str {
        match self {
            Self::Nothing => {
                "the changed configuration is broken, so the last good one stays in force, less \
                 what the edit takes away"
            }
            Self::Intake => {
                "the changed configuration is broken where it names signers, so deliveries wait \
                 in the inbox"
            }
            Self::Everything => {
                "the changed configuration is broken, and its people cannot be read, so nothing \
                 is admitted, decided or shown"
            }
        }
    }
}
