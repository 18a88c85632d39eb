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
    Severity {
        /// Quarantines.
        Error = "error",
        /// Goes to the reviewer.
        Warning = "warning",
    }
}

word_enum! {
    Outcome { Passed = "passed", Warned = "warned", Failed = "failed", NotRun = "not_run" }
}

/// Something that is wrong with a delivery or an export.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub check: Check,
    pub severity: Severity,
    /// Holds no cell value. With a quote, it continues the sentence that the quote begins.
    pub problem: String,
    pub quote: Option<Quote>,
    pub file: Option<String>,
    pub line: Option<u64>,
    pub column: Option<String>,
    /// The column's name is the sender's own text, which may well be a value that landed in the header.
    pub is_undeclared: bool,
    /// Of a match, in bytes from the start of the file.
    pub offset: Option<u64>,
    /// The rule that matched, by the name under which it can be waived. Nothing else can be.
    pub rule: Option<String>,
    /// Of the delivered file in which, or inside which, it matched.
    pub file_digest: Option<Digest>,
    pub hint: Option<String>,
    /// How many occurrences this finding stands for.
    pub count: u64,
    /// Set for a finding on disclosure that says how the check was made, and nothing about any row.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_about_method: bool,
}

/// Data quoted by a finding. It is kept apart so that it can be masked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quote {
    pub text: String,
    /// The columns that the text comes from.
    pub columns: Vec<String>,
    /// Set for the result of a query that read nothing but the delivery.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_from_delivery: bool,
    /// Stands for the problem wherever the text is masked, if that names a pattern or a bound of those columns.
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
        self.in_column(column).quoting(format!("{:?}", text::clipped(value)), vec![column.to_owned()])
    }

    pub fn quoting(mut self, text: String, columns: Vec<String>) -> Self {
        self.quote = Some(Quote { text, columns, is_from_delivery: false, masked_problem: None });
        self
    }

    /// For a finding that has its quote already.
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

    /// Stands for further occurrences of this kind that are not spelt out.
    pub fn and_more(&self, count: u64) -> Self {
        let problem = format!("and {} more of this kind", text::thousands(count));
        Self { column: self.column.clone(), count, ..Self::new(self.check, self.severity, problem) }
    }

    /// Findings of one kind, with all but the first few only counted.
    pub fn first_few(mut findings: Vec<Self>) -> Vec<Self> {
        const FEW: usize = 5;
        let more = findings.get(FEW).map(|next| next.and_more((findings.len() - FEW) as u64));
        findings.truncate(FEW);
        findings.extend(more);
        findings
    }

    /// The result of a query belongs to no file, and may be a value from another delivery.
    pub fn may_quote_the_table(&self) -> bool {
        self.check == Check::Quality
            && self.file.is_none()
            && self.quote.as_ref().is_some_and(|quote| !quote.is_from_delivery)
    }

    pub fn requote(&mut self, text: &str) {
        self.quote.iter_mut().for_each(|quote| quote.text = text.to_owned());
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    /// The finding in words, with whatever it quotes.
    pub fn message(&self) -> String {
        match (&self.quote, self.offset) {
            (Some(quote), _) => format!("{} {}", quote.text, self.problem),
            (None, Some(offset)) => format!("{}, at byte {}", self.problem, text::thousands(offset)),
            (None, None) => self.problem.clone(),
        }
    }
}

/// That a check ran, and what came of it. Holds no cell value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CheckRecord {
    pub check: Check,
    pub outcome: Outcome,
    pub detail: String,
}

/// What was checked so far, and what was found.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Report {
    pub checks: Vec<CheckRecord>,
    pub findings: Vec<Finding>,
}

impl Report {
    /// Records a check that ran. Its outcome follows from its findings. Returns whether work may go on.
    pub fn ran(
        &mut self,
        check: Check,
        detail: impl Into<String>,
        findings: impl IntoIterator<Item = Finding>,
    ) -> bool {
        let findings: Vec<Finding> = findings.into_iter().collect();
        let outcome = match findings.iter().map(|finding| finding.severity).min() {
            Some(Severity::Error) => Outcome::Failed,
            Some(Severity::Warning) => Outcome::Warned,
            None => Outcome::Passed,
        };
        self.checks.push(CheckRecord { check, outcome, detail: detail.into() });
        self.findings.extend(findings);
        outcome != Outcome::Failed
    }

    /// Takes in the warnings of another report on a check that ran in two parts.
    pub fn add_warnings(&mut self, check: Check, other: Report) {
        let Some(theirs) =
            other.checks.into_iter().find(|record| record.check == check && record.outcome == Outcome::Warned)
        else {
            return;
        };
        match self.checks.iter_mut().find(|record| record.check == check) {
            Some(ours) if ours.outcome == Outcome::Passed => ours.outcome = Outcome::Warned,
            Some(_) => {}
            None => self.checks.push(theirs),
        }
        self.findings.splice(..0, other.findings.into_iter().filter(|finding| finding.check == check));
    }

    pub fn fail(&mut self, detail: impl Into<String>, finding: Finding) {
        self.ran(finding.check, detail, [finding]);
    }

    pub fn not_run(&mut self, check: Check, detail: impl Into<String>) {
        self.checks.push(CheckRecord { check, outcome: Outcome::NotRun, detail: detail.into() });
    }

    /// Lists as not run each of `expected` that was never reached.
    pub fn close(&mut self, expected: &[Check]) {
        for &check in expected {
            if !self.checks.iter().any(|record| record.check == check) {
                self.not_run(check, "an earlier check ended the inspection");
            }
        }
        self.checks.sort_by_key(|record| record.check);
        self.findings.sort_by_key(|finding| (finding.severity, finding.check));
    }

    pub fn extend(&mut self, other: Report) {
        self.checks.extend(other.checks);
        self.findings.extend(other.findings);
    }

    pub fn failed(&self) -> BTreeSet<Check> {
        self.findings.iter().filter(|finding| finding.is_error()).map(|finding| finding.check).collect()
    }

    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(Finding::is_error)
    }
}
