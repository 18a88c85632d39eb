//! Renders the results of `trace` and `rescan`, which both link deliveries to the releases that
//! read them.

use icelock_audit::lineage::{Release, Trace, TracedDelivery, TracedRow};
use icelock_audit::rescan::{Rescan, Rescanned};
use icelock_base::CheckRecord;
use icelock_base::text::{self, counted};
use icelock_ledger::Reader;

use super::{facts, findings, indented, or_blank, sections, text_table};

pub fn trace(trace: &Trace) -> String {
    let traced: usize = trace
        .deliveries
        .iter()
        .map(|delivery| delivery.rows.len())
        .sum();
    let is_partial = (traced as u64) < trace.matches;
    let limit_note = if is_partial {
        format!(" The first {traced} are traced.")
    } else {
        String::new()
    };

    let headline = format!(
        "Main of {} has {}.{limit_note}\n",
        trace.table,
        counted(trace.matches, "such row")
    );
    let purged = trace
        .purged
        .iter()
        .map(|delivery| [delivery.id.to_string(), reader_list(&delivery.readers)]);
    let purged = (
        "Who could have read its purged deliveries".to_owned(),
        super::columns("  ", purged),
    );
    headline + &sections(trace.deliveries.iter().map(traced_section).chain([purged]))
}

pub fn rescan(rescan: &Rescan) -> String {
    let matching = rescan.matching.len();
    let scanned = counted(rescan.deliveries, "published delivery");

    let headline = format!(
        "Today's rules ({}) object to {matching} of {scanned}.\n",
        rescan.rules_digest.short()
    );
    headline + &sections(rescan.matching.iter().map(rescanned_section))
}

/// Returns the heading and the body for a delivery that traced rows came from.
fn traced_section(delivery: &TracedDelivery) -> (String, String) {
    let heading = format!(
        "From {}",
        delivery_name(delivery.id, delivery.feed.as_ref(), delivery.sequence)
    );

    // An origin has a colon if the rows came in at another site, and were transferred here.
    let foreign_origin = if delivery.origin.contains(':') {
        Some(delivery.origin.clone())
    } else {
        None
    };
    let summary = facts([
        ("Came there as", foreign_origin),
        (
            "Signed by",
            Some(text::list(
                delivery.signer.iter().chain(&delivery.signer_key),
            )),
        ),
        ("Checks", Some(check_outcomes(&delivery.checks))),
        ("Approved by", Some(text::list(&delivery.approvers))),
        (
            "Snapshot",
            delivery.snapshot.map(|snapshot| snapshot.to_string()),
        ),
        ("Releases", Some(release_list(&delivery.releases))),
        ("Readers", Some(reader_list(&delivery.readers))),
    ]);
    let rows = text_table(
        ["RECORD", "FILE", "LINE", "DELIVERED FILE'S DIGEST"],
        delivery.rows.iter().map(traced_row),
    );

    (heading, summary + &indented(&rows))
}

fn reader_list(readers: &[Reader]) -> String {
    text::list(readers.iter().map(|reader| {
        format!(
            "{} ({}, last at {})",
            reader.person,
            counted(reader.reads, "read"),
            text::time(reader.last)
        )
    }))
}

fn traced_row(row: &TracedRow) -> [String; 4] {
    [
        row.record.to_string(),
        or_blank(row.member.as_ref()),
        or_blank(row.line),
        or_blank(row.sha256),
    ]
}

/// Returns the heading and the body for a delivery that the current scan rules match.
fn rescanned_section(delivery: &Rescanned) -> (String, String) {
    let heading = delivery_name(delivery.id, delivery.feed.as_ref(), delivery.sequence);
    let body = findings(&delivery.findings)
        + &facts([("Releases", Some(release_list(&delivery.releases)))]);
    (heading, body)
}

fn delivery_name(
    id: impl std::fmt::Display,
    feed: Option<&String>,
    sequence: Option<u64>,
) -> String {
    match sequence {
        Some(sequence) => format!("{id} ({}, sequence {sequence})", or_blank(feed)),
        None => format!("{id} ({})", or_blank(feed)),
    }
}

fn release_list(releases: &[Release]) -> String {
    if releases.is_empty() {
        return "none has read it".to_owned();
    }
    text::list(releases.iter().map(|release| {
        format!(
            "{} to {}",
            release.id,
            or_blank(release.destination.as_ref())
        )
    }))
}

fn check_outcomes(checks: &[CheckRecord]) -> String {
    let mut outcomes: Vec<String> = checks
        .iter()
        .map(|record| format!("{} {}", record.check, record.outcome))
        .collect();
    outcomes.dedup();
    text::list(outcomes)
}
