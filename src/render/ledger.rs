//! Renders ledger entries, the result of an audit, and the lists of tables and of their snapshots.

use icelock_audit::search::AuditEntry;
use icelock_audit::verify::Audit;
use icelock_base::text::{self, counted, thousands};
use icelock_review::tables::{SnapshotView, TableView};

use super::{or_blank, text_table, time};

pub fn entries(entries: &[AuditEntry]) -> String {
    text_table(
        ["#", "TIME", "REQUEST", "EVENT", "ACTOR", "DETAIL"],
        entries.iter().map(entry_row),
    )
}

/// Renders what an audit has verified. It renders nothing for an audit that failed, whose problems
/// are logged instead.
pub fn audit(audit: &Audit) -> String {
    if !audit.verified {
        return String::new();
    }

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
    text_table(
        [
            "TABLE",
            "LABEL",
            "ROWS",
            "FILES",
            "SMALL",
            "SIZE",
            "SNAPSHOTS",
            "HOLDS",
            "METADATA",
            "PENDING",
            "UPDATED",
            "",
        ],
        tables.iter().map(table_row),
    )
}

pub fn snapshots(snapshots: &[SnapshotView]) -> String {
    text_table(
        [
            "SNAPSHOT",
            "TIME",
            "REQUEST",
            "FEED",
            "SEQ",
            "ADDED",
            "TOTAL",
            "APPROVED BY",
            "KEPT AS",
        ],
        snapshots.iter().map(snapshot_row),
    )
}

fn entry_row(found: &AuditEntry) -> [String; 6] {
    let recorded = &found.recorded;
    [
        recorded.position.to_string(),
        time(recorded.time),
        or_blank(recorded.entry.request),
        recorded.entry.event.kind().to_string(),
        or_blank(recorded.entry.actor.as_ref()),
        found.detail.clone(),
    ]
}

fn table_row(table: &TableView) -> [String; 12] {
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
        table.remark(),
    ]
}

fn snapshot_row(snapshot: &SnapshotView) -> [String; 9] {
    let made_by = match (snapshot.request, &snapshot.event) {
        (Some(request), _) => String::from(request),
        (None, Some(event)) => event.clone(),
        (None, None) => "NOT ON THE LEDGER".to_owned(),
    };

    let mut kept_as = Vec::new();
    if snapshot.is_main {
        kept_as.push("main");
    }
    kept_as.extend(snapshot.holds.iter().map(String::as_str));

    [
        snapshot.snapshot.to_string(),
        time(snapshot.time),
        made_by,
        or_blank(snapshot.feed.as_ref()),
        or_blank(snapshot.sequence),
        or_blank(snapshot.added_rows.map(thousands)),
        or_blank(snapshot.total_rows.map(thousands)),
        text::list(&snapshot.approvers),
        text::list(kept_as),
    ]
}
