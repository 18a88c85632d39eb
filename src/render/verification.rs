//! Renders what `verify` learns from evidence and from receipts.

use icelock_audit::documents::{EvidenceSummary, Reconciled};
use icelock_base::text::{self, counted};
use icelock_ledger::UNSIGNED;

use super::{facts, or_blank, text_table};

pub fn evidence(evidence: &EvidenceSummary) -> String {
    let proved = format!(
        "{} and {}, in a ledger of {}",
        counted(evidence.entries, "entry"),
        counted(evidence.decisions, "signed decision"),
        text::thousands(evidence.ledger_size)
    );
    facts([
        (
            "Evidence for",
            Some(format!("{}, which is {}", evidence.request, evidence.state)),
        ),
        (
            "Signed by",
            if evidence.unsigned {
                Some(UNSIGNED.to_owned())
            } else {
                evidence.signed_by.clone()
            },
        ),
        ("Approved by", Some(text::list(&evidence.approvers))),
        ("Proved", Some(proved)),
    ])
}

/// Renders the comparison of a feed's receipt with the sender's log.
pub fn reconciled(deliveries: &[Reconciled]) -> String {
    let table = text_table(
        ["FEED", "SEQ", "AT THE SITE", "SETTLED", "REASONS"],
        deliveries.iter().map(reconciled_row),
    );
    format!("\n{table}")
}

fn reconciled_row(delivery: &Reconciled) -> [String; 5] {
    let settled = if delivery.needs_action { "NO" } else { "yes" };
    [
        delivery.feed.clone(),
        or_blank(delivery.sequence),
        delivery.state.clone(),
        settled.to_owned(),
        or_blank(delivery.reasons.as_ref()),
    ]
}
