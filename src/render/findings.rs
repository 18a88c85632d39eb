//! Renders checks and their findings, and logs the findings of a request that has just been
//! checked.

use icelock_base::{Check, CheckRecord, Outcome, Severity, text};
use icelock_ledger::{Kind, RequestId, State};
use icelock_review::view::{FindingView, RequestView};

use super::{columns, or_blank, title};
use crate::terminal;

/// The most findings that a message about a request lists. `icelock show` lists them all.
const MAX_FINDINGS_IN_MESSAGE: usize = 5;

/// Renders each finding on one line, with its file, line and column.
pub fn findings(findings: &[FindingView]) -> String {
    columns("  ", findings.iter().map(finding_row))
}

/// Renders each check on one line, with its outcome.
pub fn checks(checks: &[CheckRecord]) -> String {
    let row = |record: &CheckRecord| {
        [
            outcome_word(record.outcome).to_owned(),
            record.check.to_string(),
            record.detail.clone(),
        ]
    };
    columns("  ", checks.iter().map(row))
}

pub(super) fn outcome_word(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Passed => "passed",
        Outcome::Warned => "WARNING",
        Outcome::Failed => "FAILED",
        Outcome::NotRun => "not run",
    }
}

/// Says in a few words why a request is quarantined. The first error decides, and no
/// value is quoted.
pub fn quarantine_cause(view: &RequestView) -> String {
    let first = view
        .findings
        .iter()
        .find(|finding| finding.severity == Severity::Error);
    match first.map(|finding| finding.check) {
        Some(Check::Checksum) if view.unsigned => {
            "it is not what its checksum file states".to_owned()
        }
        Some(Check::Checksum) if view.feed.is_none() => "its feed is not known".to_owned(),
        Some(Check::Format) if view.file_count.is_some() => {
            "a file is not acceptable as it is".to_owned()
        }
        Some(Check::Contract) if view.file_count.is_some() => {
            "its feed does not allow these files".to_owned()
        }
        _ => failure_cause(&view.findings),
    }
}

/// Says in a few words what the first error among these findings is.
pub fn failure_cause(findings: &[FindingView]) -> String {
    let is_error = |finding: &FindingView| finding.severity == Severity::Error;
    let Some(first) = findings.iter().find(|finding| is_error(finding)) else {
        return String::new();
    };

    let cause = match first.check {
        Check::Signature => "its signature is not accepted",
        Check::Sequence => "its sequence number is not accepted",
        Check::Label => "its label is not accepted",

        Check::Checksum => "it is not what was signed for",
        Check::Scan => "it did not pass the scan",
        Check::Format => "it cannot be read",
        Check::Contract => {
            let breaches = findings
                .iter()
                .filter(|finding| is_error(finding) && finding.check == Check::Contract);
            let count: u64 = breaches.map(|finding| finding.count).sum();
            return format!(
                "it breaks the contract in {}",
                text::counted(count, "place")
            );
        }
        Check::Quality => "it did not pass a quality check",
        Check::Limit => "it is beyond a limit",
        Check::Change => "it cannot be carried out",
        Check::Disclosure => "it would disclose too much",
    };
    cause.to_owned()
}

/// Returns the first hint among the leading findings that have the same check and severity as the
/// first.
pub fn first_hint(findings: &[FindingView]) -> Option<&str> {
    let first = findings.first()?;
    findings
        .iter()
        .take_while(|finding| finding.check == first.check && finding.severity == first.severity)
        .find_map(|finding| finding.hint.as_deref())
}

/// Logs why a request is quarantined, or else what its reviewers are warned about.
pub fn report_findings(view: &RequestView) {
    let _span = crate::logging::enter_request(view.id);
    let (errors, warnings): (Vec<_>, Vec<_>) = view
        .findings
        .iter()
        .cloned()
        .partition(|finding| finding.severity == Severity::Error);

    if view.state == State::Quarantined {
        let headline = format!("{} is quarantined: {}", title(view), quarantine_cause(view));
        let default_hint = default_quarantine_hint(view);
        let hint = first_hint(&errors).or(default_hint.as_deref());
        terminal::error_with_details(&headline, &first_findings(&errors, view.id), hint);
    } else if !warnings.is_empty() {
        let headline = format!(
            "{} has {}",
            title(view),
            text::counted(warnings.len(), "warning")
        );
        let hint = first_hint(&warnings).filter(|_| view.state == State::Duplicate);
        terminal::warning(&headline, &first_findings(&warnings, view.id), hint);
    }
}

/// Returns the hint for a quarantined request whose findings give none.
fn default_quarantine_hint(view: &RequestView) -> Option<String> {
    match view.kind {
        Kind::Import => {
            let what = match view.sequence {
                Some(sequence) => format!("sequence {sequence}"),
                None => "them".to_owned(),
            };
            Some(format!(
                "correct the files and send {what} again; `icelock check` finds these before \
                 sending"
            ))
        }
        Kind::Export | Kind::Change => None,
    }
}

/// Renders the first few findings of a request, and says how to see the rest.
fn first_findings(all: &[FindingView], id: RequestId) -> String {
    let (listed, rest) = all.split_at(all.len().min(MAX_FINDINGS_IN_MESSAGE));
    let unlisted: u64 = rest.iter().map(|finding| finding.count).sum();

    let mut output = findings(listed);
    if unlisted > 0 {
        output += &format!(
            "  ... and {} more: icelock show {id}\n",
            text::thousands(unlisted)
        );
    }
    output
}

fn finding_row(finding: &FindingView) -> [String; 3] {
    [
        finding.place(),
        or_blank(finding.column.as_ref()),
        finding.message.clone(),
    ]
}
