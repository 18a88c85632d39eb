//! The events that the ledger can record.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, NaiveDate, Utc};
use icelock_base::{Check, Digest, FileDigest};
use icelock_trust::{PublicKey, Role, passkey};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Action, Decision, Elsewhere, Erasure, Maintained, Policy, Read, Recorded, RequestId, SignIn,
    SignatureRecord, Staging, Via, Vote, Waiver, WithoutManifest,
};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// The ledger was created, with this site key.
    Created {
        key: PublicKey,
    },
    /// The site signs with another key from here on.
    KeyRotated {
        previous: PublicKey,
        key: PublicKey,
        /// The digest of an annex with the reason.
        reason: Digest,
    },
    /// These parts of the site were moved from `state/` to the servers that `[storage]` names.
    Moved {
        parts: Vec<String>,
    },
    /// A version of the configuration came into force. The vault keeps its files.
    Configured {
        site: String,
        digest: Digest,
        files: Vec<FileDigest>,
        /// The previous version, if these files await review. This version then grants nothing
        /// beyond that one.
        limited_by: Option<Digest>,
        #[serde(flatten)]
        policy: Policy,
    },
    /// A delivery arrived, which opens an import. If its manifest was not authenticated, only the
    /// manifest's name and digest are known.
    Received {
        manifest: FileDigest,
        signature: Option<Digest>,
        key: Option<PublicKey>,
        sequence: Option<u64>,
        label: Option<String>,
        /// The label that applies to the names in the delivery, if the feed's label does not cover
        /// it. It may not be a valid label.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        declared: Option<String>,
        /// The media from which the delivery was read, if it did not come through the inbox.
        media: Option<Media>,
        /// The date in the delivery's name, if its feed's `match` takes one.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        date: Option<NaiveDate>,
        /// This is left out for an Ed25519 or OpenSSH signature over a manifest.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        signing: Option<Box<SignatureRecord>>,
        /// If this is set, `manifest` is the site's own statement of what was delivered, under the
        /// delivery's name.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        without_manifest: Option<Box<WithoutManifest>>,
    },
    /// Someone asked for an export, which opens the request.
    Requested {
        key: Option<PublicKey>,
        destination: String,
        label: String,
        /// Whether the export is of a whole table.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_raw: bool,
        /// The saved report that the export is a run of.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        report: Option<Box<ReportRun>>,
        /// Whether one of its metrics is a percentile or a standard deviation.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_statistics: bool,
    },
    /// Someone asked for a change, which opens the request.
    Proposed {
        key: Option<PublicKey>,
        action: Action,
        label: String,
    },
    /// A delivery passed its checks, and its rows were staged for review.
    Staged {
        digest: Digest,
        files: Vec<FileDigest>,
        staging: Staging,
        /// Whether the rows list files that are kept as they are.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        lists_files: bool,
        /// Whether the rows update a table that another site has transferred here.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_update: bool,
    },
    /// Someone handed in files to be released, for the first time or as a new version.
    Submitted {
        files: Vec<FileDigest>,
        /// The label that the request has from here on.
        label: String,
    },
    Voted(Vote),
    /// A reviewer sent submitted files back for changes.
    Returned {
        /// The digest of an annex with the reason.
        reason: Digest,
    },
    /// A published delivery's files are about to appear in their feed's folder.
    Copied {
        folder: String,
    },
    /// An export or a change was stored for review under this digest.
    Frozen {
        digest: Digest,
    },
    /// The request failed these checks.
    Quarantined {
        digest: Digest,
        failed: BTreeSet<Check>,
        files: Vec<FileDigest>,
    },
    /// The delivery repeats an earlier delivery.
    Duplicate {
        digest: Digest,
        of: RequestId,
        files: Vec<FileDigest>,
    },
    /// A delivery is to be checked again from the vault.
    Rechecked,
    /// A reviewer reopened a rejected delivery, which is then checked again.
    Reconsidered {
        /// The digest of an annex with the reason.
        reason: Digest,
    },
    Decided(Decision),
    Waived(Waiver),
    /// A reviewer wrote to a request's author, or its author wrote back.
    Commented {
        /// The digest of an annex with the text.
        text: Digest,
        /// The reviewer whose conversation this belongs to. It is null for a message from the
        /// author to all the reviewers.
        reviewer: Option<String>,
    },
    /// The quorum is complete.
    Approved {
        /// The version of the configuration that set the quorum.
        configuration: Digest,
        approvers: Vec<String>,
    },
    Rejected,
    /// The requester withdrew the request, or icelock did because later events had overtaken it.
    Withdrawn,
    /// No one decided in time.
    Expired,
    /// What was approved can no longer be carried out as it stands.
    Lapsed {
        cause: String,
    },
    /// The request went back to its reviewers unchanged.
    Reopened,
    Published,
    Retracted {
        by: RequestId,
    },
    /// The delivery's values are shown to no one while a purge awaits review.
    Concealed {
        by: RequestId,
    },
    /// The purge that concealed the delivery's values has ended, so they are shown again.
    Revealed {
        by: RequestId,
    },
    Purged {
        by: RequestId,
    },
    Erased(Erasure),
    /// A purge has taken rows out of the table's snapshots.
    Cleansed {
        /// Pairs of a snapshot that is still needed and its replacement, which lacks the purged
        /// rows.
        replaced: Vec<[i64; 2]>,
        /// The replaced snapshots that had none of the purged rows, and only named their
        /// partitions.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        whole: Vec<i64>,
    },
    /// A repair has returned the table to the state that the ledger recorded.
    Repaired {
        /// Pairs of a snapshot that is still needed but has lost rows for good, and its
        /// replacement.
        replaced: Vec<[i64; 2]>,
        /// Other engines' data files, by their names under `state/set-aside/`.
        set_aside: Vec<FileDigest>,
        /// Files that the vault has lost for good.
        lost: Vec<Digest>,
    },
    /// A wrong clock had dated the table's snapshots in the future. They now have the time of this
    /// entry.
    Redated,
    /// The administrator has vouched for the clock.
    ClockConfirmed {
        /// The time that the site had counted until then.
        counted: DateTime<Utc>,
        /// The digest of an annex with the reason.
        reason: Digest,
    },
    /// A retraction or a purge listed the other places that its rows have reached, for people to
    /// deal with.
    Listed(Elsewhere),
    /// A hold was placed on a snapshot.
    Held {
        name: String,
        /// The digest of an annex with the reason.
        reason: Option<Digest>,
    },
    /// A table's descriptions and properties followed the configuration, or a label was raised.
    Described,
    Maintained(Maintained),
    /// A table's metadata was rewritten for its new location, after a restore or a move.
    Relocated,
    BackedUp {
        path: String,
    },
    /// The ledger goes on from a backup. Whatever the original recorded after that is forgotten.
    Restored {
        path: String,
    },
    /// Exports may go on after a restore.
    Reconciled {
        /// The digest of an annex with the administrator's reason for accepting that releases may
        /// be forgotten.
        accepted: Option<Digest>,
        /// The number of the last release that was found for each destination.
        sequences: BTreeMap<String, u64>,
    },
    /// A release was found that the restored ledger had forgotten.
    Recalled {
        name: String,
        /// The digest of an annex with the release's cells, for the release history.
        told: Digest,
    },
    /// The release is about to leave. From here on it has its number, and so its name.
    Numbered {
        sequence: u64,
    },
    Released {
        files: Vec<FileDigest>,
    },
    /// An action was not allowed.
    Denied {
        action: String,
        /// The key, if it was the key itself that was refused.
        key: Option<PublicKey>,
        /// The digest of an annex with the reason, which may repeat what was typed.
        reason: Digest,
        /// The label of the reason, which is the clearance of the person for whom it was worded.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        label: Option<String>,
    },
    SignedIn {
        #[serde(flatten)]
        sign_in: SignIn,
        /// The digest that identifies the link or the challenge, which is good for one sign-in.
        once: Option<Digest>,
    },
    /// Someone was shown data, or was handed a record of it.
    Viewed {
        what: String,
        /// Whether an export's figures were shown to someone who may not see the rows behind them.
        /// If so, the release history keeps them, whatever becomes of the export.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        disclosed: Option<bool>,
    },
    /// An agent called a tool.
    Called {
        tool: String,
        /// The call's outcome: `answered`, `refused`, `invalid` or `failed`.
        status: String,
        /// The digest of an annex with the arguments, the SQL and what the policy decided about
        /// them.
        call: Digest,
        /// The digest of an annex with the cells that the agent was given, for the release history.
        told: Option<Digest>,
        /// The number of those cells that count against the agent's budget.
        cells: u64,
        /// Whether the query was run and returned no cell, which reveals something too.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        was_fruitless: bool,
    },
    /// Someone queried rows, or an engine loaded a table in their name.
    Read(Box<Read>),
    /// Someone made client credentials, with which their engines read in their name.
    ClientIssued {
        client: String,
        name: String,
        sign_in: SignIn,
        until: DateTime<Utc>,
    },
    ClientRenewed {
        client: String,
        until: DateTime<Utc>,
    },
    ClientRevoked {
        client: String,
    },
    /// No one reads the table from here on.
    Dropped {
        /// The time until which it can be brought back.
        until: DateTime<Utc>,
    },
    Undropped,
    /// The rows of a dropped table were deleted for good.
    Deleted,
    /// The current scan rules were run over the published deliveries.
    Rescanned {
        rules_digest: Digest,
        deliveries: u64,
        matching: Vec<RequestId>,
    },
    /// A file that no manifest claimed leaves the inbox.
    SetAside {
        name: String,
        /// The file's digest. It is null for a link or a device, which is never opened.
        digest: Option<Digest>,
        kept_at: String,
        /// The highest label that any feed had, since the file may have been meant for any feed.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        label: Option<String>,
    },
}

/// One run of a saved report.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReportRun {
    pub name: String,
    /// The period that it covers, such as `2026-03`.
    pub period: String,
    /// Whether the report's schedule asked for it, in the requester's name.
    pub is_scheduled: bool,
}

/// A disk or a tape, as the person who read it in described it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Media {
    pub id: Option<String>,
    pub brought_by: Option<String>,
}

impl std::fmt::Display for Media {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("media")?;
        if let Some(id) = &self.id {
            write!(f, " {id}")?;
        }
        if let Some(name) = &self.brought_by {
            write!(f, ", brought by {name}")?;
        }
        Ok(())
    }
}

impl Event {
    /// Returns the lowest version of the entries' format that can hold this event, so that an older
    /// icelock refuses only what it cannot read.
    pub(crate) fn format(&self) -> i64 {
        if self.needs_format_6() {
            return 6;
        }
        if self.needs_format_5() {
            return 5;
        }
        if self.needs_format_4() {
            return 4;
        }
        if self.keys().iter().any(|key| !key.is_ed25519()) {
            return 3;
        }
        match self {
            Self::Received { date: Some(_), .. }
            | Self::Received {
                signing: Some(_), ..
            }
            | Self::Received {
                without_manifest: Some(_),
                ..
            }
            | Self::Reconsidered { .. } => 3,
            Self::Proposed {
                action: Action::Repair,
                ..
            }
            | Self::Repaired { .. }
            | Self::Redated
            | Self::Received {
                declared: Some(_), ..
            }
            | Self::Viewed {
                disclosed: Some(true),
                ..
            }
            | Self::ClockConfirmed { .. } => 2,
            _ => 1,
        }
    }

    fn needs_format_6(&self) -> bool {
        match self {
            Self::Submitted { .. }
            | Self::Voted(_)
            | Self::Returned { .. }
            | Self::Copied { .. } => true,
            Self::Staged {
                lists_files,
                is_update,
                ..
            } => *lists_files || *is_update,
            Self::Read(read) => read.via == Via::Fetch,
            _ => false,
        }
    }

    fn needs_format_5(&self) -> bool {
        match self {
            Self::Commented { .. } => true,
            Self::Requested {
                report,
                has_statistics,
                ..
            } => report.is_some() || *has_statistics,
            Self::Decided(decision) => {
                decision.message.is_some() || passkey::is_signature(&decision.signature)
            }
            Self::Waived(waiver) => {
                waiver.countersigned.is_some() || passkey::is_signature(&waiver.signature)
            }
            _ => false,
        }
    }

    fn needs_format_4(&self) -> bool {
        match self {
            Self::Read(_)
            | Self::ClientIssued { .. }
            | Self::ClientRenewed { .. }
            | Self::ClientRevoked { .. }
            | Self::Dropped { .. }
            | Self::Undropped
            | Self::Deleted => true,
            Self::Proposed { action, .. } => matches!(
                action,
                Action::Erase | Action::Unblock | Action::Drop | Action::Undrop
            ),
            Self::Decided(decision) => !decision.queries.is_empty(),
            Self::Configured { policy, .. } => policy.people.values().any(|person| {
                person.roles.contains(&Role::Reader)
                    || person.lent.iter().any(|lent| lent.role == Role::Reader)
            }),
            _ => false,
        }
    }

    /// Returns the keys of people that this event names.
    fn keys(&self) -> Vec<PublicKey> {
        match self {
            Self::Configured { policy, .. } => policy
                .people
                .values()
                .flat_map(|person| &person.keys)
                .map(|held| held.key)
                .collect(),
            Self::Received { key, .. }
            | Self::Requested { key, .. }
            | Self::Proposed { key, .. }
            | Self::Denied { key, .. } => Vec::from_iter(*key),
            Self::Decided(decision) => {
                let sign_in = decision
                    .countersigned
                    .as_ref()
                    .map(|signed| &signed.sign_in);
                sign_in
                    .and_then(SignIn::key)
                    .into_iter()
                    .chain([decision.key])
                    .collect()
            }
            Self::Waived(waiver) => vec![waiver.key],
            Self::SignedIn { sign_in, .. } => Vec::from_iter(sign_in.key()),
            _ => Vec::new(),
        }
    }

    /// Returns the snapshots that this event replaced, each paired with its replacement.
    pub fn replaced(&self) -> &[[i64; 2]] {
        match self {
            Self::Cleansed { replaced, .. } | Self::Repaired { replaced, .. } => replaced,
            _ => &[],
        }
    }

    /// Returns the delivered files, if this event records a delivery's disposition, or the arrival
    /// of one without a manifest. For a submission, it returns the submitted ones.
    pub fn delivered(&self) -> &[FileDigest] {
        match self {
            Self::Staged { files, .. }
            | Self::Submitted { files, .. }
            | Self::Quarantined { files, .. }
            | Self::Duplicate { files, .. } => files,
            Self::Received {
                without_manifest: Some(delivered),
                ..
            } => &delivered.files,
            _ => &[],
        }
    }

    /// Returns the dossier's digest, if this event ends a request's checks.
    pub fn dossier(&self) -> Option<Digest> {
        match self {
            Self::Staged { digest, .. }
            | Self::Frozen { digest }
            | Self::Quarantined { digest, .. }
            | Self::Duplicate { digest, .. } => Some(*digest),
            _ => None,
        }
    }

    /// Returns the names of the reviewers who made up the last quorum in a request's history.
    pub fn last_approvers(history: &[Recorded]) -> &[String] {
        for recorded in history.iter().rev() {
            if let Self::Approved { approvers, .. } = &recorded.entry.event {
                return approvers;
            }
        }
        &[]
    }

    /// Returns whether this event is a step in its request's life. A denial, a view, a read, a
    /// copy, a comment or a call may name a request, but does not change it.
    pub fn is_step(&self) -> bool {
        !matches!(
            self,
            Self::Denied { .. }
                | Self::Viewed { .. }
                | Self::Called { .. }
                | Self::Read(_)
                | Self::Commented { .. }
                | Self::Copied { .. }
        )
    }
}
