//! Findings, which say what is wrong with a delivery or an export, and the report that collects
//! them check by check.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Digest, text, word_enum};

word_enum! {
    /// The checks, in the order in which they run.
    Check {
        Signature = "signature",
        Sequence = "sequence",
        Label = "label",
        Checksum = "checksum",
        Scan = "scan",
        Format = "format",
        Contract = "contract",
        Quality = "quality",
        Limit = "limit",
        Disclosure = "disclosure",
        Change = "change",
    }
}

word_enum! {
    /// How serious a finding is. The more serious one sorts first.
    Severity {
        /// The finding quarantines the delivery.
        Error = "error",
        /// The finding is shown to the reviewer.
        Warning = "warning",
    }
}

word_enum! {
    /// The result of one check.
    Outcome { Passed = "passed", Warned = "warned", Failed = "failed", NotRun = "not_run" }
}

/// Something that is wrong with a delivery or an export.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub check: Check,
    pub severity: Severity,
    /// What is wrong, in words that hold no cell value. If there is a quote, this continues the
    /// sentence that the quote begins.
    pub problem: String,
    pub quote: Option<Quote>,
    pub file: Option<String>,
    pub line: Option<u64>,
    pub column: Option<String>,
    /// Whether the column's name is the sender's own text, which may well be a value that landed in
    /// the header.
    pub is_undeclared: bool,
    /// The position of a match, in bytes from the start of the file.
    pub offset: Option<u64>,
    /// The rule that matched, by the name under which it can be waived. A finding without one
    /// cannot be waived.
    pub rule: Option<String>,
    /// The digest of the delivered file in which the rule matched, either directly or in something
    /// that it contains.
    pub file_digest: Option<Digest>,
    pub hint: Option<String>,
    /// The number of occurrences that this finding stands for.
    pub count: u64,
    /// Whether this is a finding on disclosure that says how the check was made, and nothing about
    /// any row.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_about_method: bool,
    /// The finding is about a file that the vault does not keep, so checking the delivery again
    /// from the vault would not find it again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_resend: bool,
    /// The table that the finding is about, if its delivery fills several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<String>,
}

/// The data that a finding quotes. It is kept apart so that it can be masked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quote {
    pub text: String,
    /// The columns that the text comes from.
    pub columns: Vec<String>,
    /// Whether the text is the result of a query that read nothing but the delivery.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_from_delivery: bool,
    /// The wording that replaces the finding's problem wherever the text is masked. It is set if
    /// the problem names a pattern or a bound of those columns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub masked_problem: Option<String>,
}

impl Finding {
    pub fn new(check: Check, severity: Severity, problem: impl Into<String>) -> Self {
        let problem = problem.into();
        Self {
            check,
            severity,
            problem,
            quote: None,
            file: None,
            line: None,
            column: None,
            is_undeclared: false,
            offset: None,
            rule: None,
            file_digest: None,
            hint: None,
            count: 1,
            is_about_method: false,
            needs_resend: false,
            table: None,
        }
    }

    pub fn error(check: Check, problem: impl Into<String>) -> Self {
        Self::new(check, Severity::Error, problem)
    }

    pub fn warning(check: Check, problem: impl Into<String>) -> Self {
        Self::new(check, Severity::Warning, problem)
    }

    pub fn in_file(mut self, file: impl Into<String>) -> Self {
        self.file = Some(file.into());
        self
    }

    pub fn on_line(mut self, line: u64) -> Self {
        self.line = Some(line);
        self
    }

    pub fn in_column(mut self, column: impl Into<String>) -> Self {
        self.column = Some(column.into());
        self
    }

    /// Quotes the value of one cell.
    pub fn of_cell(self, column: &str, value: &str) -> Self {
        let quoted = format!("{:?}", text::clipped(value));
        self.in_column(column)
            .quoting(quoted, vec![column.to_owned()])
    }

    /// Quotes a text that comes from these columns.
    pub fn quoting(mut self, text: String, columns: Vec<String>) -> Self {
        self.quote = Some(Quote {
            text,
            columns,
            is_from_delivery: false,
            masked_problem: None,
        });
        self
    }

    /// Sets the wording of the problem for wherever the quote is masked. It does nothing unless the
    /// finding already has its quote.
    pub fn masked_as(mut self, problem: Option<&str>) -> Self {
        if let Some(quote) = &mut self.quote {
            quote.masked_problem = problem.map(str::to_owned);
        }
        self
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Returns a finding that stands for `count` further occurrences of this kind, which are not
    /// listed.
    pub fn and_more(&self, count: u64) -> Self {
        let problem = format!("and {} more of this kind", text::thousands(count));
        Self {
            column: self.column.clone(),
            count,
            ..Self::new(self.check, self.severity, problem)
        }
    }

    /// Returns whether [`Finding::and_more`] made this finding.
    pub fn is_remainder(&self) -> bool {
        self.problem == self.and_more(self.count).problem
    }

    /// Keeps the first few of some findings of one kind, and replaces the rest by one finding that
    /// counts them.
    pub fn first_few(mut findings: Vec<Self>) -> Vec<Self> {
        const FEW: usize = 5;

        if let Some(first_omitted) = findings.get(FEW) {
            let summary = first_omitted.and_more((findings.len() - FEW) as u64);
            findings.truncate(FEW);
            findings.push(summary);
        }
        findings
    }

    /// Returns whether the quote may be a value from another delivery. That is so for the result of
    /// a query, which belongs to no file, unless the query read nothing but this delivery.
    pub fn may_quote_the_table(&self) -> bool {
        self.check == Check::Quality
            && self.file.is_none()
            && self
                .quote
                .as_ref()
                .is_some_and(|quote| !quote.is_from_delivery)
    }

    /// Replaces the quoted text, if the finding has a quote.
    pub fn replace_quote(&mut self, text: &str) {
        if let Some(quote) = &mut self.quote {
            quote.text = text.to_owned();
        }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    /// Returns the finding in words, with whatever it quotes.
    pub fn message(&self) -> String {
        match (&self.quote, self.offset) {
            (Some(quote), _) => format!("{} {}", quote.text, self.problem),
            (None, Some(offset)) => {
                format!("{}, at byte {}", self.problem, text::thousands(offset))
            }
            (None, None) => self.problem.clone(),
        }
    }
}

/// The record of one check and its outcome. It holds no cell value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CheckRecord {
    pub check: Check,
    pub outcome: Outcome,
    pub detail: String,
}

/// The checks that have run so far, and their findings.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Report {
    pub checks: Vec<CheckRecord>,
    pub findings: Vec<Finding>,
}

impl Report {
    /// Records a check that ran. Its outcome follows from its findings. Returns whether work may
    /// continue, which it may unless the check failed.
    pub fn record_check(
        &mut self,
        check: Check,
        detail: impl Into<String>,
        findings: impl IntoIterator<Item = Finding>,
    ) -> bool {
        let findings: Vec<Finding> = findings.into_iter().collect();
        let worst_severity = findings.iter().map(|finding| finding.severity).min();
        let outcome = match worst_severity {
            Some(Severity::Error) => Outcome::Failed,
            Some(Severity::Warning) => Outcome::Warned,
            None => Outcome::Passed,
        };

        self.checks.push(CheckRecord {
            check,
            outcome,
            detail: detail.into(),
        });
        self.findings.extend(findings);
        outcome != Outcome::Failed
    }

    /// Merges in the warnings of another report, for a check that ran in two parts. It does nothing
    /// unless the outcome of that check in the other report is a warning.
    pub fn add_warnings(&mut self, check: Check, other: Report) {
        let is_warning =
            |record: &CheckRecord| record.check == check && record.outcome == Outcome::Warned;
        let Some(theirs) = other.checks.into_iter().find(is_warning) else {
            return;
        };

        match self.checks.iter_mut().find(|record| record.check == check) {
            Some(ours) if ours.outcome == Outcome::Passed => ours.outcome = Outcome::Warned,
            Some(_) => {}
            None => self.checks.push(theirs),
        }

        // The other report's findings go in front of ours.
        let their_findings = other
            .findings
            .into_iter()
            .filter(|finding| finding.check == check);
        self.findings.splice(..0, their_findings);
    }

    /// Records a check that ended with this one finding.
    pub fn fail(&mut self, detail: impl Into<String>, finding: Finding) {
        self.record_check(finding.check, detail, [finding]);
    }

    /// Records that a check did not run. `detail` says why.
    pub fn not_run(&mut self, check: Check, detail: impl Into<String>) {
        self.checks.push(CheckRecord {
            check,
            outcome: Outcome::NotRun,
            detail: detail.into(),
        });
    }

    /// Completes the report: lists as not run each of `expected` that was never reached, and sorts
    /// checks and findings.
    pub fn close(&mut self, expected: &[Check]) {
        for &check in expected {
            if !self.checks.iter().any(|record| record.check == check) {
                self.not_run(check, "an earlier check ended the inspection");
            }
        }

        self.checks.sort_by_key(|record| record.check);
        self.findings
            .sort_by_key(|finding| (finding.severity, finding.check));
    }

    pub fn extend(&mut self, other: Report) {
        self.checks.extend(other.checks);
        self.findings.extend(other.findings);
    }

    /// Returns the checks that found an error.
    pub fn failed(&self) -> BTreeSet<Check> {
        self.findings
            .iter()
            .filter(|finding| finding.is_error())
            .map(|finding| finding.check)
            .collect()
    }

    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(Finding::is_error)
    }
}
