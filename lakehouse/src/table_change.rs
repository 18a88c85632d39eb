//! The change that a table transaction commits, and the only changes that may move main.

use std::collections::BTreeSet;

use iceberg::TableUpdate;
use iceberg::spec::MAIN_BRANCH;
use icelock_base::{Error, FileDigest, Result, text};
use icelock_ledger::{Approved, Entry};

use crate::snapshot::{DIGEST, PreparedSnapshot, REQUEST, move_branch};
use crate::{Edit, Maintenance, Table};

/// What one commit does to a table, and how it is recorded.
#[derive(Default)]
pub struct TableChange {
    pub(crate) updates: Vec<TableUpdate>,
    /// The files that were written for the commit.
    pub(crate) files: Vec<FileDigest>,
    /// The older files that went into the new ones. Each is verified against its digest. Otherwise
    /// an alteration that bypassed the ledger would come out of the commit as ours.
    pub(crate) copied: BTreeSet<String>,
    /// The entries to append to the ledger. The record of the commit is attached to the last of
    /// them.
    pub entries: Vec<Entry>,
    /// The snapshots that the ledger has and that the table has lost for good. The holds on them
    /// end too.
    pub lost_snapshots: BTreeSet<i64>,
    /// Whether the commit may move main. Only the functions that demand an
    /// [authority](crate::authority) set this.
    pub(crate) may_move_main: bool,
}

impl Table {
    /// Returns the change that gives main a new snapshot, for an approved request.
    /// `extra_properties` go into the snapshot's summary.
    pub fn advance(
        &self,
        approved: &Approved,
        folder: &str,
        edit: &Edit,
        extra_properties: &[(&str, String)],
    ) -> Result<TableChange> {
        let request = approved.request();
        let mut properties = vec![
            (REQUEST, request.id.to_string()),
            (DIGEST, text::or_blank(request.digest)),
        ];
        properties.extend_from_slice(extra_properties);

        let prepared = self.prepare(self.main(), folder, edit, &properties)?;
        Ok(TableChange::from_snapshot(prepared, edit, MAIN_BRANCH).allow_moving_main())
    }

    /// Returns the change that gives main a new snapshot with the same rows in other files.
    pub fn maintain(&self, maintenance: &Maintenance) -> Result<TableChange> {
        let prepared = self.prepare(self.main(), &maintenance.folder, &maintenance.edit, &[])?;
        Ok(
            TableChange::from_snapshot(prepared, &maintenance.edit, MAIN_BRANCH)
                .allow_moving_main(),
        )
    }

    /// Returns the change that moves main back to the snapshot that an approved rollback names.
    pub fn roll_back(&self, approved: &Approved) -> Result<TableChange> {
        let Some(snapshot) = approved
            .dossier()
            .change()
            .and_then(|change| change.snapshot)
        else {
            return Err(Error::fault(format!(
                "{} names no snapshot",
                approved.request().id
            )));
        };
        Ok(TableChange::from_updates(vec![move_branch(MAIN_BRANCH, snapshot)]).allow_moving_main())
    }
}

impl TableChange {
    /// Sets the entries with which the change is recorded on the ledger.
    pub fn recorded_as(self, entries: impl IntoIterator<Item = Entry>) -> Self {
        Self {
            entries: entries.into_iter().collect(),
            ..self
        }
    }

    /// Adds the updates and files of another change to this one. The other's entries and lost
    /// snapshots are not taken.
    pub fn and(mut self, other: Self) -> Self {
        self.updates.extend(other.updates);
        self.files.extend(other.files);
        self.copied.extend(other.copied);
        self.may_move_main |= other.may_move_main;
        self
    }

    pub(crate) fn allow_moving_main(self) -> Self {
        Self {
            may_move_main: true,
            ..self
        }
    }

    pub(crate) fn from_updates(updates: Vec<TableUpdate>) -> Self {
        Self {
            updates,
            ..Self::default()
        }
    }

    /// Returns the change that adds a snapshot which was prepared from `edit`, and points `branch`
    /// at it.
    pub(crate) fn from_snapshot(prepared: PreparedSnapshot, edit: &Edit, branch: &str) -> Self {
        let updates = prepared.updates(branch);
        let mut files = prepared.files;
        files.extend_from_slice(&edit.written);
        Self {
            updates,
            files,
            copied: prepared.copied,
            ..Self::default()
        }
    }
}
