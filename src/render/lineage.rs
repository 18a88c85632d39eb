//! From rows and deliveries to the releases that drew on them.

use icelock_audit::lineage::{Release, Trace, TracedDelivery, TracedRow};
use icelock_audit::rescan::{Rescan, Rescanned};
use icelock_base::CheckRecord;
use icelock_base::text::{
    counted, {self},
};

use super::{facts, findings, headed, indented, or_blank, sections};

pub fn trace(trace: &Trace) -> String {
    let traced: usize = trace.deliveries.iter().map(|delivery| delivery.rows.len()).sum();
    let cut = ((traced as u64) < trace.matches).then(|| format!(" The first {traced} are traced."));
    let row = |row: &TracedRow| {
        [row.record.to_string(), or_blank(row.member.as_ref()), or_blank(row.line), or_blank(row.sha256)]
    };
    let delivery = |delivery: &TracedDelivery| {
        let known = facts([
            ("Came there as", Some(delivery.origin.clone()).filter(|origin| origin.contains(':'))),
            ("Signed by", Some(text::list(delivery.signer.iter().chain(&delivery.signer_key)))),
            ("Checks", Some(outcomes(&delivery.checks))),
            ("Approved by", Some(text::list(&delivery.approvers))),
            ("Snapshot", delivery.snapshot.map(|snapshot| snapshot.to_string())),
            ("Releases", Some(releases(&delivery.releases))),
        ]);
        (
            format!("From {}", name(delivery.id, delivery.feed.as_ref(), delivery.sequence)),
            known
                + &indented(&headed(
                    ["RECORD", "FILE", "LINE", "DELIVERED FILE'S DIGEST"],
                    delivery.rows.iter().map(row),
                )),
        )
    };
    format!("Main of {} has {}.{}\n", trace.table, counted(trace.matches, "such row"), or_blank(cut))
        + &sections(trace.deliveries.iter().map(delivery))
}

pub fn rescan(rescan: &Rescan) -> String {
    let found = |found: &Rescanned| {
        (
            name(found.id, found.feed.as_ref(), found.sequence),
            findings(&found.findings, usize::MAX, "") + &facts([("Releases", Some(releases(&found.releases)))]),
        )
    };
    let (matching, all) = (rescan.matching.len(), counted(rescan.deliveries, "published delivery"));
    format!("Today's rules ({}) object to {matching} of {all}.\n", rescan.rules_digest.short())
        + &sections(rescan.matching.iter().map(found))
}

fn name(id: impl std::fmt::Display, feed: Option<&String>, sequence: Option<u64>) -> String {
    format!("{id} ({}, sequence {})", or_blank(feed), or_blank(sequence))
}

fn releases(releases: &[Release]) -> String {
    let named = releases.iter().map(|release| format!("{} to {}", release.id, or_blank(release.destination.as_ref())));
    if releases.is_empty() { "none has read it".to_owned() } else { text::list(named) }
}

fn outcomes(checks: &[CheckRecord]) -> String {
    let mut outcomes = Vec::from_iter(checks.iter().map(|record| format!("{} {}", record.check, record.outcome)));
    outcomes.dedup();
    text::list(outcomes)
}
