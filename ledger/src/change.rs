//! What the reviewers of a change, or of a correction, vouch for.

use std::collections::BTreeMap;

use icelock_base::{Digest, text, word_enum};
use icelock_site::Mode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::RequestId;

word_enum! {
    Action {
        /// A table's columns, partitioning or labels.
        Alter = "alter",
        Retract = "retract",
        Rollback = "rollback",
        Purge = "purge",
        LiftHold = "lift_hold",
        /// An edit of the configuration that widens access.
        Policy = "policy",
        /// Returns a table to what the ledger recorded.
        Repair = "repair",
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ChangeDossier {
    /// What it would do, in words.
    pub points: Vec<Point>,
    /// Of the configuration's files, against those in force.
    pub diff: Vec<String>,
    /// The label of each of those files, in either version.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub file_labels: BTreeMap<String, String>,
    /// The deliveries that it retracts or purges.
    pub deliveries: Vec<RequestId>,
    /// How many rows leave main.
    pub rows: Option<u64>,
    /// The one to which main returns, that the hold keeps, or that the delivery became.
    pub snapshot: Option<i64>,
    pub hold: Option<String>,
    /// Of the configuration that would come into force.
    pub configuration_wanted: Option<Digest>,
    #[serde(flatten)]
    pub elsewhere: Elsewhere,
    /// An annex with the requester's reason.
    pub reason: Option<Digest>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Point {
    pub text: String,
    /// Whoever reads the table may have to change their queries.
    pub breaks: bool,
    /// Set in a change of policy, whose own label is the lowest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

/// Where else the rows of a delivery are, or have shown.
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
}

/// What a correction does to main.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Effect {
    pub mode: Mode,
    pub added: u64,
    pub changed: u64,
    pub removed: u64,
    pub unchanged: u64,
    /// How many rows of each earlier delivery it changes or removes.
    pub overwrites: BTreeMap<String, u64>,
    /// How many of each it brings again as they are. They keep their origin.
    pub repeats: BTreeMap<String, u64>,
}

impl Point {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), breaks: false, label: None }
    }

    pub fn breaking(text: impl Into<String>) -> Self {
        Self { text: text.into(), breaks: true, label: None }
    }
}

impl std::fmt::Display for Effect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [changed, removed, unchanged] = [self.changed, self.removed, self.unchanged].map(text::thousands);
        let added = text::counted(self.added, "row");
        write!(f, "{added} added, {changed} changed, {removed} removed, {unchanged} unchanged")
    }
}
