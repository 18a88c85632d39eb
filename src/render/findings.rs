use icelock_base::{Check, CheckRecord, Outcome, Severity, text};
use icelock_ledger::{Kind, State};
use icelock_review::view::{FindingView, RequestView};

use super::{columns, or_blank, title};
use crate::terminal;

const IN_A_MESSAGE: usize = 5;

/// At most `limit` findings. `see_more` says where the rest are.
pub fn findings(findings: &[FindingView], limit: usize, see_more: &str) -> String {
    let row = |finding: &FindingView| {
        let place =
            format!("{}{}", or_blank(finding.file.as_ref()), or_blank(finding.line.map(|line| format!(":{line}"))));
        [place, or_blank(finding.column.as_ref()), finding.message.clone()]
    };
    let rest: u64 = findings.iter().skip(limit).map(|finding| finding.count).sum();
    let more = (rest > 0).then(|| format!("  ... and {} more: {see_more}\n", text::thousands(rest)));
    columns("  ", findings.iter().take(limit).map(row)) + &more.unwrap_or_default()
}

pub fn checks(checks: &[CheckRecord]) -> String {
    let row = |record: &CheckRecord| {
        [outcome_word(record.outcome).to_owned(), record.check.to_string(), record.detail.clone()]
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

/// Why these findings quarantine, in a few words and with no cell value.
pub fn cause(findings: &[FindingView]) -> String {
    let errors = || findings.iter().filter(|finding| finding.severity == Severity::Error);
    let Some(first) = errors().next() else { return String::new() };
    let alike = || errors().filter(|finding| finding.check == first.check);
    let count: u64 = alike().map(|finding| finding.count).sum();
    match first.check {
        Check::Signature => "its signature is not accepted",
        Check::Sequence => "its sequence number is not accepted",
        Check::Label => "its label is not accepted",
        Check::Checksum => "it is not what was signed for",
        Check::Scan => "it did not pass the scan",
        Check::Format => "it cannot be read",

        Check::Contract => return format!("it breaks the contract in {}", text::counted(count, "place")),
        Check::Quality => "it did not pass a quality check",
        Check::Limit => "it is beyond a limit",
        Check::Change => "it cannot be carried out",
        Check::Disclosure => "it would disclose too much",
    }
    .to_owned()
}

pub fn first_hint(findings: &[FindingView]) -> Option<&str> {
    let first = findings.first()?;
    findings
        .iter()
        .take_while(|finding| (finding.check, finding.severity) == (first.check, first.severity))
        .find_map(|finding| finding.hint.as_deref())
}

/// Tells, on standard error, why a request is quarantined or what its reviewers are warned about.
pub fn report_findings(view: &RequestView) {
    let _span = crate::logging::enter_request(view.id);
    let (errors, warnings): (Vec<_>, Vec<_>) =
        view.findings.iter().cloned().partition(|finding| finding.severity == Severity::Error);
    let see_more = format!("icelock show {}", view.id);
    if view.state == State::Quarantined {
        let what = view.sequence.map_or("them".to_owned(), |sequence| format!("sequence {sequence}"));
        let resend = format!("correct the files and send {what} again; `icelock check` finds these before sending");
        let hint = first_hint(&errors).or(Some(resend.as_str()).filter(|_| view.kind == Kind::Import));
        terminal::error_with_details(&headline(view), &findings(&errors, IN_A_MESSAGE, &see_more), hint);
    } else if !warnings.is_empty() {
        terminal::warning(
            &format!("{} has {}", title(view), text::counted(warnings.len(), "warning")),
            &findings(&warnings, IN_A_MESSAGE, &see_more),
            None,
        );
    }
}

fn headline(view: &RequestView) -> String {
    format!("{} is quarantined: {}", title(view), cause(&view.findings))
}
