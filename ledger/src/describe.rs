//! Describing each entry in a few words, for people to read.

use chrono::{DateTime, Utc};
use icelock_base::text::{self, counted, or_blank};

use crate::{Decision, Elsewhere, Entry, Erasure, Event, Read};

/// Describes an entry in a few words. `explanation` is the reason that the entry keeps in an annex,
/// such as that of a denial.
pub fn describe(entry: &Entry, explanation: Option<&str>) -> String {
    let table = text::list(entry.tables());
    let snapshot = or_blank(entry.snapshot);

    match &entry.event {
        Event::Created { key } => format!("site key {}", key.fingerprint()),
        Event::KeyRotated { previous, key, .. } => {
            format!(
                "site key {}, in place of {}",
                key.fingerprint(),
                previous.fingerprint()
            )
        }
        Event::Moved { parts } => text::list(parts),
        Event::Configured { digest, files, .. } => {
            format!("{} ({})", counted(files.len(), "file"), digest.short())
        }
        Event::Received {
            manifest,
            media,
            without_manifest,
            ..
        } => {
            let place = media
                .as_ref()
                .map_or("the inbox".to_owned(), ToString::to_string);
            let is_unsigned = without_manifest
                .as_ref()
                .is_some_and(|files| files.is_unsigned);
            let suffix = if is_unsigned { ", unsigned" } else { "" };
            format!("{} from {place}{suffix}", manifest.name)
        }
        Event::Reconsidered { .. } => or_blank(explanation),
        Event::Requested {
            destination,
            is_raw: true,
            ..
        } => format!("the whole of {table}, to {destination}"),
        Event::Requested {
            destination,
            label,
            report: Some(run),
            ..
        } => {
            let occasion = if run.is_scheduled {
                ", by its schedule"
            } else {
                ""
            };
            format!(
                "the report {} for {} at snapshot {snapshot}, {label}, to {destination}{occasion}",
                run.name, run.period
            )
        }
        Event::Submitted { files, .. } => text::counted(files.len(), "file"),
        Event::Voted(vote) if vote.change.is_some() => format!("{} must change", vote.file.name),
        Event::Voted(vote) => format!("{} is accepted", vote.file.name),
        Event::Returned { .. } => "for changes".to_owned(),
        Event::Copied { folder } => format!("to {folder}"),
        Event::Read(read) if let Some(file) = &read.file => format!("fetched {}", file.name),
        Event::Commented { .. } => "a message".to_owned(),
        Event::Requested { destination, .. } if entry.metrics.is_empty() => {
            format!("a document, to {destination}")
        }
        Event::Requested {
            destination, label, ..
        } => {
            format!(
                "{} at snapshot {snapshot}, {label}, to {destination}",
                text::list(&entry.metrics)
            )
        }
        Event::SignedIn { sign_in, .. } => format!("by {sign_in}"),
        Event::Called { tool, status, .. } => {
            let metrics = text::list(&entry.metrics);
            let mut parts = vec![
                tool.as_str(),
                metrics.as_str(),
                status.as_str(),
                explanation.unwrap_or_default(),
            ];
            parts.retain(|part| !part.is_empty());
            parts.join(": ")
        }
        Event::Viewed { what, .. } => what.clone(),
        Event::Read(read) => describe_read(read, explanation),
        Event::ClientIssued {
            client,
            name,
            until,
            ..
        } => format!("{client} ({name}), until {}", text::time(*until)),
        Event::ClientRenewed { client, until } => format!("{client}, until {}", text::time(*until)),
        Event::ClientRevoked { client } => client.clone(),
        Event::Dropped { until } => format!("{table}, kept until {}", text::time(*until)),
        Event::Rescanned {
            deliveries,
            matching,
            ..
        } => {
            format!(
                "{} of {} match",
                matching.len(),
                counted(*deliveries, "delivery")
            )
        }
        Event::Staged { staging, .. } => {
            let place = match &staging.branch {
                Some(branch) => format!("on {branch}"),
                None => "as the whole".to_owned(),
            };
            format!(
                "{} {place} of {table}",
                counted(staging.data_files.len(), "data file")
            )
        }
        Event::Frozen { digest } => format!("digest {}", digest.short()),
        Event::Quarantined { failed, .. } => format!("failed: {}", text::list(failed)),
        Event::Duplicate { of, .. } => format!("of {of}"),
        Event::Decided(decision) => describe_decision(decision),
        Event::Waived(waiver) => format!("{} on file {}", waiver.rule, waiver.file.short()),
        Event::Approved { approvers, .. } => format!("by {}", text::list(approvers)),
        Event::Lapsed { cause } => cause.clone(),
        Event::Published if entry.snapshot.is_none() => table,
        Event::Published => format!("snapshot {snapshot} of {table}"),
        Event::Proposed { action, .. } => {
            let mut parts = vec![action.as_str().replace('_', " ")];
            if entry.table.is_some() {
                parts.push(table);
            }
            text::list(parts)
        }
        Event::Retracted { by } | Event::Purged { by } => format!("by {by}"),
        Event::Concealed { by } => format!("until {by} is decided"),
        Event::Revealed { by } => format!("since {by} has ended"),
        Event::Erased(erasure) => describe_erasure(erasure),
        Event::Cleansed { replaced, .. } => {
            let deleted = entry
                .commit
                .as_ref()
                .map_or(0, |commit| commit.expired.len());
            format!(
                "{} of {table} deleted, and {} of those written anew",
                counted(deleted, "snapshot"),
                replaced.len()
            )
        }
        Event::Listed(elsewhere) => describe_elsewhere(elsewhere),
        Event::Held { name, .. } => {
            let until =
                or_blank(end_of_hold(entry, name).map(|end| format!(" until {}", text::time(end))));
            let reason = or_blank(explanation.map(|reason| format!(": {reason}")));
            format!("{name}: snapshot {snapshot} of {table}{until}{reason}")
        }
        Event::Repaired {
            replaced,
            set_aside,
            lost,
        } => {
            let mut parts = vec![table];
            let mut add = |count: usize, noun: &str, outcome: &str| {
                if count > 0 {
                    parts.push(format!("{} {outcome}", counted(count, noun)));
                }
            };
            add(set_aside.len(), "foreign file", "set aside");
            add(replaced.len(), "snapshot", "left without some rows");
            add(lost.len(), "original", "given up");
            text::list(parts)
        }
        Event::ClockConfirmed { counted, .. } => {
            format!(
                "in place of {}: {}",
                text::time(*counted),
                or_blank(explanation)
            )
        }
        Event::Described
        | Event::Relocated
        | Event::Redated
        | Event::Undropped
        | Event::Deleted => table,
        Event::Maintained(done) => format!("{table}: {done}"),
        Event::BackedUp { path } => format!("to {path}"),
        Event::Restored { path } => format!("from {path}"),
        Event::Reconciled { accepted: None, .. } => {
            "every release since the backup was found".to_owned()
        }
        Event::Reconciled { .. } => format!(
            "accepted that releases may be forgotten: {}",
            or_blank(explanation)
        ),
        Event::Recalled { name, .. } => name.clone(),
        Event::Numbered { sequence } => format!("release {sequence}"),
        Event::Released { files } => or_blank(
            files
                .first()
                .map(|file| format!("{} ({})", file.name, file.digest.short())),
        ),
        Event::Denied { action, .. } => format!("{action}: {}", or_blank(explanation)),
        Event::SetAside { name, kept_at, .. } => format!("{name} to {kept_at}"),
        Event::Rejected
        | Event::Withdrawn
        | Event::Expired
        | Event::Reopened
        | Event::Rechecked => String::new(),
    }
}

/// `sql` is the query's text, if it may be shown.
fn describe_read(read: &Read, sql: Option<&str>) -> String {
    let mut tables = Vec::new();
    for own in &read.tables {
        let mut description = own.table.to_string();
        if let Some(snapshot) = own.snapshot {
            description += &format!(" at snapshot {snapshot}");
        }
        if !own.masked.is_empty() {
            description += &format!(", masking {}", text::list(&own.masked));
        }
        if own.is_filtered {
            description += ", under a row filter";
        }
        if !tables.contains(&description) {
            tables.push(description);
        }
    }
    if tables.is_empty() {
        tables.push("no table".to_owned());
    }
    let client = or_blank(read.client.as_ref().map(|id| format!(" as {id}")));
    let sql = or_blank(sql.map(|sql| format!(": {sql}")));
    format!("{}, by {}{client}{sql}", tables.join("; "), read.via)
}

fn describe_decision(decision: &Decision) -> String {
    let mut description = format!("{} digest {}", decision.verdict, decision.digest.short());
    if !decision.queries.is_empty() {
        description += &format!(
            ", with the queries at entries {}",
            text::list(&decision.queries)
        );
    }
    if decision.message.is_some() {
        description += ", with a message for the sender";
    }
    if let Some(countersigned) = &decision.countersigned {
        description += &format!(", countersigned after sign-in by {}", countersigned.sign_in);
    }
    description
}

fn describe_erasure(erasure: &Erasure) -> String {
    let records = counted(erasure.annexes.len() + erasure.replaced.len(), "record");
    let files = counted(erasure.vault.len(), "file");
    let cause = match erasure.by {
        Some(purge) => format!("by {purge}"),
        None => "as the vault's retention ended".to_owned(),
    };
    format!("{records} and {files} in the vault, {cause}")
}

fn describe_elsewhere(elsewhere: &Elsewhere) -> String {
    text::list([
        counted(elsewhere.releases.len(), "release"),
        counted(elsewhere.holds.len(), "hold"),
        counted(elsewhere.backups.len(), "backup"),
        counted(elsewhere.also_in.len(), "other delivery"),
    ])
}

/// Returns the time at which the named hold ends, if the entry's commit gave it an end.
fn end_of_hold(entry: &Entry, name: &str) -> Option<DateTime<Utc>> {
    let commit = entry.commit.as_ref()?;
    let hold = commit.holds.get(name)?.as_ref()?;
    hold.until
}
