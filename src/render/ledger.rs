use icelock_audit::search::AuditEntry;
use icelock_audit::verify::Audit;
use icelock_base::text::{
    counted, thousands, {self},
};
use icelock_review::tables::{SnapshotView, TableView};

use super::{headed, or_blank, time};

pub fn entries(entries: &[AuditEntry]) -> String {
    let row = |found: &AuditEntry| {
        let (recorded, entry) = (&found.recorded, &found.recorded.entry);
        [
            recorded.position.to_string(),
            time(recorded.time),
            or_blank(entry.request),
            entry.event.kind().to_string(),
            or_blank(entry.actor.as_ref()),
            found.detail.clone(),
        ]
    };
    headed(["#", "TIME", "REQUEST", "EVENT", "ACTOR", "DETAIL"], entries.iter().map(row))
}

pub fn audit(audit: &Audit) -> String {
    let parts = [
        counted(audit.entries, "ledger entry"),
        counted(audit.checkpoints, "checkpoint"),
        counted(audit.decisions, "signed decision"),
        counted(audit.snapshots, "snapshot"),
        counted(audit.data_files, "data file"),
        counted(audit.vault_files, "vault file"),
    ];
    format!("Verified: {}.\n", text::list(parts))
}

pub fn tables(tables: &[TableView]) -> String {
    let row = |table: &TableView| {
        [
            table.table.to_string(),
            or_blank(table.label.as_ref()),
            or_blank(table.rows.map(thousands)),
            or_blank(table.files.map(thousands)),
            table.small_files.to_string(),
            or_blank(table.bytes.map(indicatif::HumanBytes)),
            table.snapshots.to_string(),
            table.holds.len().to_string(),
            indicatif::HumanBytes(table.metadata_bytes).to_string(),
            table.pending.to_string(),
            or_blank(table.updated_at.map(time)),
        ]
    };
    headed(
        ["TABLE", "LABEL", "ROWS", "FILES", "SMALL", "SIZE", "SNAPSHOTS", "HOLDS", "METADATA", "PENDING", "UPDATED"],
        tables.iter().map(row),
    )
}

pub fn snapshots(snapshots: &[SnapshotView]) -> String {
    let row = |snapshot: &SnapshotView| {
        [
            snapshot.snapshot.to_string(),
            time(snapshot.time),
            snapshot.request.map(String::from).or(snapshot.event.clone()).unwrap_or("NOT ON THE LEDGER".to_owned()),
            or_blank(snapshot.feed.as_ref()),
            or_blank(snapshot.sequence),
            or_blank(snapshot.added_rows.map(thousands)),
            or_blank(snapshot.total_rows.map(thousands)),
            text::list(&snapshot.approvers),
            text::list(snapshot.is_main.then_some("main").into_iter().chain(snapshot.holds.iter().map(String::as_str))),
        ]
    };
    headed(
        ["SNAPSHOT", "TIME", "REQUEST", "FEED", "SEQ", "ADDED", "TOTAL", "APPROVED BY", "KEPT AS"],
        snapshots.iter().map(row),
    )
}
