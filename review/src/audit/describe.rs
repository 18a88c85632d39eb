use icelock_ledger::{Entry, Event};
use icelock_trust::text::{self, counted, or_blank};

/// An entry in a few words. `explanation` is a denial's reason.
pub fn describe(entry: &Entry, explanation: Option<&str>) -> String {
    let (table, snapshot) = (or_blank(entry.table.as_ref()), or_blank(entry.snapshot));
    match &entry.event {
        Event::Created { key } => format!("site key {}", key.fingerprint()),
        Event::Configured { digest, files, .. } => format!("{} ({})", counted(files.len(), "file"), digest.short()),
        Event::Received { manifest, media: None, .. } => format!("{} from the inbox", manifest.name),
        Event::Received { manifest, media: Some(media), .. } => format!("{} from {media}", manifest.name),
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
        Event::Viewed { what } => what.clone(),
        Event::Rescanned { deliveries, matching, .. } => {
            format!("{} of {} match", matching.len(), counted(*deliveries, "delivery"))
        }
        Event::Staged { staging, .. } => {
            format!("{} on {} of {table}", counted(staging.data_files.len(), "data file"), staging.branch)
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
        Event::Published { .. } => format!("snapshot {snapshot} of {table}"),
        Event::Numbered { sequence } => format!("release {sequence}"),
        Event::Released { files } => {
            or_blank(files.first().map(|file| format!("{} ({})", file.name, file.digest.short())))
        }
        Event::Denied { action, .. } => format!("{action}: {}", or_blank(explanation)),
        Event::SetAside { name, kept_at, .. } => format!("{name} to {kept_at}"),
        Event::Rejected | Event::Withdrawn | Event::Expired | Event::Reopened | Event::Rechecked => String::new(),
    }
}
