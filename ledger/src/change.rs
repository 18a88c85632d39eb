//! What the reviewers of a change, or of a correction, vouch for.

use std::collections::BTreeMap;

use icelock_base::{Digest, text, word_enum};
use icelock_site::Mode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::RequestId;

word_enum! {
    Action {
        /// Alters a table's columns, partitioning or labels.
        Alter = "alter",
        Retract = "retract",
        Rollback = "rollback",
        Purge = "purge",
        LiftHold = "lift_hold",
        /// Brings into force an edit of the configuration that widens access.
        Policy = "policy",
        /// Returns a table to what the ledger recorded.
        Repair = "repair",
        /// Removes the rows with one key from every copy of a table.
        Erase = "erase",
        /// Lets a key that an erasure has blocked come in again.
        Unblock = "unblock",
        /// Closes a table, and has its rows deleted after a time.
        Drop = "drop",
        Undrop = "undrop",
    }
}

/// What the reviewers of a change decide on.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ChangeDossier {
    /// The things that the change would do, in words.
    pub points: Vec<Point>,
    /// The difference between the configuration's files and the version that is in force.
    pub diff: Vec<String>,
    /// The label of each file in the diff, in either version.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub file_labels: BTreeMap<String, String>,
    /// The deliveries that the change retracts or purges, or whose originals an erasure deletes.
    pub deliveries: Vec<RequestId>,
    /// The number of rows that leave main.
    pub rows: Option<u64>,
    /// The snapshot to which main returns, that the hold keeps, or that the delivery became.
    pub snapshot: Option<i64>,
    pub hold: Option<String>,
    /// The digest of the configuration that would come into force.
    pub configuration_wanted: Option<Digest>,
    #[serde(flatten)]
    pub elsewhere: Elsewhere,
    /// The digest of an annex with the requester's reason.
    pub reason: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<ErasedKey>,
    /// The erasure whose block is lifted, or the drop that is reversed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undoes: Option<RequestId>,
    /// The number of seconds for which a dropped table can be brought back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_for: Option<u64>,
}

/// The key whose rows an erasure removes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ErasedKey {
    /// The key's columns, as they were called when the erasure was asked for.
    pub columns: Vec<String>,
    /// The digest of an annex with the key's values. The erasure's last step erases it.
    pub values: Digest,
    /// The digest of an annex with a salted hash of the key, if the key is to be kept out.
    pub block: Option<Digest>,
}

/// One thing that a change would do.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Point {
    pub text: String,
    /// Whether the people who read the table may have to change their queries.
    pub breaks: bool,
    /// The label of this point. It is set in a change of policy, because that request itself has
    /// the lowest label.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

/// The other places that hold a delivery's rows, or in which they have appeared.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Elsewhere {
    pub releases: Vec<RequestId>,
    /// Exports that read the rows and have not left. They can then only be rejected or withdrawn.
    #[serde(default)]
    pub pending_exports: Vec<RequestId>,
    pub holds: Vec<String>,
    pub backups: Vec<String>,
    /// Other deliveries that brought the same files or rows.
    pub also_in: Vec<RequestId>,
    /// The people who could have read the rows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub readers: Vec<String>,
}

/// What a correction does to main.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Effect {
    pub mode: Mode,
    pub added: u64,
    pub changed: u64,
    pub removed: u64,
    pub unchanged: u64,
    /// The number of rows of each earlier delivery that the correction changes or removes.
    pub overwrites: BTreeMap<String, u64>,
    /// The number of rows of each earlier delivery that the correction repeats unchanged. Those
    /// rows keep their origin.
    pub repeats: BTreeMap<String, u64>,
    /// The number of delivered rows that only remove their key, whether or not main has it.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub deletions: u64,
    /// The number of delivered rows that are left out, because their key has a later change.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub superseded: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Point {
    pub fn new(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            breaks: false,
            label: None,
        }
    }

    pub fn breaking(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            breaks: true,
            label: None,
        }
    }
}

impl Effect {
    /// Adds up the numbers of rows in several effects. Returns `None` if there are none.
    pub fn sum<'a>(mut effects: impl Iterator<Item = &'a Self>) -> Option<Self> {
        let mut sum = Self {
            overwrites: BTreeMap::new(),
            repeats: BTreeMap::new(),
            ..effects.next()?.clone()
        };
        for effect in effects {
            sum.added += effect.added;
            sum.changed += effect.changed;
            sum.removed += effect.removed;
            sum.unchanged += effect.unchanged;
            sum.deletions += effect.deletions;
            sum.superseded += effect.superseded;
        }
        Some(sum)
    }
}

impl std::fmt::Display for Effect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let added = text::counted(self.added, "row");
        let changed = text::thousands(self.changed);
        let removed = text::thousands(self.removed);
        let unchanged = text::thousands(self.unchanged);
        write!(
            f,
            "{added} added, {changed} changed, {removed} removed, {unchanged} unchanged"
        )?;
        if self.superseded > 0 {
            write!(f, ", {} superseded", text::thousands(self.superseded))?;
        }
        Ok(())
    }
}
