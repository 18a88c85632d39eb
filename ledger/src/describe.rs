//! Each entry in a few words, for people to read.

use icelock_base::text::{
    counted, or_blank, {self},
};

use crate::{Elsewhere, Entry, Event};

/// An entry in a few words. `explanation` is a denial's reason.
pub fn describe(entry: &Entry, explanation: Option<&str>) -> String {
    let (table, snapshot) = (or_blank(entry.table.as_ref()), or_blank(entry.snapshot));
    match &entry.event {
        Event::Created { key } => format!("site key {}", key.fingerprint()),
        Event::KeyRotated { previous, key, .. } => {
            format!("site key {}, in place of {}", key.fingerprint(), previous.fingerprint())
        }
        Event::Moved { parts } => text::list(parts),
        Event::Configured { digest, files, .. } => format!("{} ({})", counted(files.len(), "file"), digest.short()),
        Event::Received { manifest, media: None, .. } => format!("{} from the inbox", manifest.name),
        Event::Received { manifest, media: Some(media), .. } => format!("{} from {media}", manifest.name),
        Event::Requested { destination, is_raw: true, .. } => format!("the whole of {table}, to {destination}"),
        Event::Requested { destination, .. } if entry.metrics.is_empty() => format!("a document, to {destination}"),
        Event::Requested { destination, label, .. } => {
            format!("{} at snapshot {snapshot}, {label}, to {destination}", text::list(&entry.metrics))
        }
        Event::SignedIn { sign_in, .. } => format!("by {sign_in}"),
        Event::Called { tool, status, .. } => {
            let said = [tool.clone(), text::list(&entry.metrics), status.clone()]
                .into_iter()
                .chain(explanation.map(str::to_owned));
            Vec::from_iter(said.filter(|part| !part.is_empty())).join(": ")
        }
        Event::Viewed { what, .. } => what.clone(),
        Event::Rescanned { deliveries, matching, .. } => {
            format!("{} of {} match", matching.len(), counted(*deliveries, "delivery"))
        }
        Event::Staged { staging, .. } => {
            let place = staging.branch.as_ref().map_or("as the whole".to_owned(), |branch| format!("on {branch}"));
            format!("{} {place} of {table}", counted(staging.data_files.len(), "data file"))
        }
        Event::Frozen { digest } => format!("digest {}", digest.short()),
        Event::Quarantined { failed, .. } => format!("failed: {}", text::list(failed)),
        Event::Duplicate { of, .. } => format!("of {of}"),
        Event::Decided(decision) => {
            let how = decision
                .countersigned
                .as_ref()
                .map(|countersigned| format!(", countersigned after sign-in by {}", countersigned.sign_in));
            format!("{} digest {}{}", decision.verdict, decision.digest.short(), or_blank(how))
        }
        Event::Waived(waiver) => format!("{} on file {}", waiver.rule, waiver.file.short()),
        Event::Approved { approvers, .. } => format!("by {}", text::list(approvers)),
        Event::Lapsed { cause } => cause.clone(),
        Event::Published if entry.snapshot.is_none() => table,
        Event::Published => format!("snapshot {snapshot} of {table}"),
        Event::Proposed { action, .. } => text::list(
            [action.as_str().replace('_', " ")].into_iter().chain(entry.table.as_ref().map(ToString::to_string)),
        ),
        Event::Retracted { by } | Event::Purged { by } => format!("by {by}"),
        Event::Concealed { by } => format!("until {by} is decided"),
        Event::Revealed { by } => format!("since {by} has ended"),
        Event::Erased(erasure) => {
            let why = erasure.by.map_or("as the vault's retention ended".to_owned(), |by| format!("by {by}"));
            format!(
                "{} and {} in the vault, {why}",
                counted(erasure.annexes.len() + erasure.replaced.len(), "record"),
                counted(erasure.vault.len(), "file")
            )
        }
        Event::Cleansed { replaced, .. } => {
            let deleted = entry.commit.as_ref().map_or(0, |commit| commit.expired.len());
            format!("{} of {table} deleted, and {} of those written anew", counted(deleted, "snapshot"), replaced.len())
        }
        Event::Listed(elsewhere) => {
            let Elsewhere { releases, holds, backups, also_in, .. } = elsewhere;
            text::list(
                [
                    (releases.len(), "release"),
                    (holds.len(), "hold"),
                    (backups.len(), "backup"),
                    (also_in.len(), "other delivery"),
                ]
                .map(|(count, noun)| counted(count, noun)),
            )
        }
        Event::Held { name, .. } => {
            let until = entry
                .commit
                .as_ref()
                .and_then(|commit| commit.holds.get(name)?.as_ref()?.until)
                .map(|until| format!(" until {}", text::time(until)));
            format!(
                "{name}: snapshot {snapshot} of {table}{}{}",
                or_blank(until),
                or_blank(explanation.map(|reason| format!(": {reason}")))
            )
        }
        Event::Repaired { replaced, set_aside, lost } => {
            let parts = [
                (set_aside.len(), "foreign file", "set aside"),
                (replaced.len(), "snapshot", "left without some rows"),
                (lost.len(), "original", "given up"),
            ];
            let parts = parts
                .iter()
                .filter(|(count, ..)| *count > 0)
                .map(|(count, noun, what)| format!("{} {what}", counted(*count, noun)));
            text::list([table].into_iter().chain(parts))
        }
        Event::ClockConfirmed { counted, .. } => {
            format!("in place of {}: {}", text::time(*counted), or_blank(explanation))
        }
        Event::Described | Event::Relocated | Event::Redated => table,
        Event::Maintained(done) => format!("{table}: {done}"),
        Event::BackedUp { path } => format!("to {path}"),
        Event::Restored { path } => format!("from {path}"),
        Event::Reconciled { accepted: None, .. } => "every release since the backup was found".to_owned(),
        Event::Reconciled { .. } => format!("accepted that releases may be forgotten: {}", or_blank(explanation)),
        Event::Recalled { name, .. } => name.clone(),
        Event::Numbered { sequence } => format!("release {sequence}"),
        Event::Released { files } => {
            or_blank(files.first().map(|file| format!("{} ({})", file.name, file.digest.short())))
        }
        Event::Denied { action, .. } => format!("{action}: {}", or_blank(explanation)),
        Event::SetAside { name, kept_at, .. } => format!("{name} to {kept_at}"),
        Event::Rejected | Event::Withdrawn | Event::Expired | Event::Reopened | Event::Rechecked => String::new(),
    }
}
