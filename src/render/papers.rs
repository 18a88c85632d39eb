use icelock_audit::papers::{EvidenceSummary, Reconciled};
use icelock_base::text::{
    counted, {self},
};

use super::{facts, headed, or_blank};

pub fn evidence(evidence: &EvidenceSummary) -> String {
    facts([
        ("Evidence for", Some(format!("{}, which is {}", evidence.request, evidence.state))),
        ("Approved by", Some(text::list(&evidence.approvers))),
        (
            "Proved",
            Some(format!(
                "{} and {}, in a ledger of {}",
                counted(evidence.entries, "entry"),
                counted(evidence.decisions, "signed decision"),
                text::thousands(evidence.ledger_size)
            )),
        ),
    ])
}

pub fn reconciled(deliveries: &[Reconciled]) -> String {
    let row = |row: &Reconciled| {
        [
            row.feed.clone(),
            or_blank(row.sequence),
            row.state.clone(),
            if row.needs_action { "NO" } else { "yes" }.to_owned(),
            or_blank(row.reasons.as_ref()),
        ]
    };
    format!("\n{}", headed(["FEED", "SEQ", "AT THE SITE", "SETTLED", "REASONS"], deliveries.iter().map(row)))
}
