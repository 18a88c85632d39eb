//! Counts findings by kind and keeps a few examples of each, from which it writes the report on the
//! rows.

use std::collections::BTreeMap;

use icelock_base::{
    Check, Digest, Finding, MAX_REJECTED_ROWS, Reason, RejectedRow, Report, Severity, text,
};
use icelock_contracts::{Contract, Measure};

use crate::protocol::Rejections;

/// The number of findings of one kind that are reported in full. The rest are only counted.
pub const MAX_EXAMPLES: usize = 5;

/// Findings grouped by kind, so that a million bad rows make a short report.
#[derive(Default)]
pub struct Tally {
    /// The number of rows that were read, including those that were set aside.
    pub rows: u64,
    groups: BTreeMap<Kind, Group>,
    /// The findings on the rows that are set aside.
    rejections: BTreeMap<Kind, Group>,
    /// Each reason for setting a row of one block aside, until the block's rows are sorted out.
    reasons: Vec<(usize, Reason)>,
    pub rejected: Vec<RejectedRow>,
    /// The number of rows that were set aside, which stays when those are taken.
    rejected_count: u64,
}

/// The kind by which findings are grouped. Columns and rules are given by their position in the
/// contract.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A scan rule or a marking matched.
    Matched(Check, Severity),
    /// A row's own label is unknown, or the delivery's label does not cover it.
    RowLabel,
    /// A value of this column was read in another spelling than the standard one.
    Respelt(usize),
    /// A value of this column looks like a null, but the contract does not declare it as one.
    UndeclaredNull(usize),
    /// A line that the contract skips reads as a row.
    SkippedRow,
    /// A file or a record could not be split into fields.
    Unreadable(Check),
    /// A pattern ran out of budget on a value.
    OverBudget,
    /// A file's columns are not those of the contract.
    Columns,
    /// A record's keys are not the contract's columns. In JSON, each record names its own columns.
    Keys,
    /// A value does not fit this column's type.
    Misfit(usize),
    /// A required value is missing in this column.
    Required(usize),
    /// A value breaks a constraint. The numbers are those of the column, the part of it, and the
    /// constraint.
    Constraint(usize, usize, usize),
    /// A record breaks a keyword of its JSON Schema. The digest is that of the keyword's place in
    /// the schema.
    Keyword(Digest),
    /// A value counts towards this quality rule.
    Rule(usize),
}

#[derive(Default)]
struct Group {
    count: u64,
    examples: Vec<Finding>,
}

impl Tally {
    /// Counts one finding. `describe` is called only if the finding is kept as an example.
    #[inline]
    pub fn note(&mut self, kind: Kind, describe: impl FnOnce() -> Finding) {
        let group = self.groups.entry(kind).or_default();
        group.count += 1;
        if group.examples.len() < kind.max_examples() {
            group.examples.push(describe());
        }
    }

    /// Notes a reason for setting a row of this block aside.
    pub fn note_rejection(&mut self, kind: Kind, row: usize, finding: Finding) {
        self.reasons.push((row, Reason::from(&finding)));
        let group = self.rejections.entry(kind).or_default();
        group.count += 1;
        if group.examples.len() < kind.max_examples() {
            group.examples.push(finding);
        }
    }

    pub fn take_reasons(&mut self) -> Vec<(usize, Reason)> {
        std::mem::take(&mut self.reasons)
    }

    pub fn has_too_many_rejections(&self) -> bool {
        self.rejected_count > MAX_REJECTED_ROWS
    }

    pub fn kept_rows(&self) -> u64 {
        self.rows - self.rejected_count
    }

    pub fn take_rejections(&mut self) -> Rejections {
        Rejections {
            rows: std::mem::take(&mut self.rejected),
            findings: examples_and_remainders(std::mem::take(&mut self.rejections).into_values()),
        }
    }

    /// Counts findings without keeping an example.
    pub fn count(&mut self, kind: Kind, count: u64) {
        self.groups.entry(kind).or_default().count += count;
    }

    /// Adds the tally of the rows that follow.
    pub fn merge(&mut self, later: Tally) {
        self.rows += later.rows;
        self.rejected_count += later.rejected.len() as u64;
        self.rejected.extend(later.rejected);
        merge_groups(&mut self.groups, later.groups);
        merge_groups(&mut self.rejections, later.rejections);
    }

    /// Returns whether some row could not be given its types.
    pub fn is_incomplete(&self) -> bool {
        self.has_unread_rows()
            || self
                .groups
                .keys()
                .any(|kind| matches!(kind, Kind::Misfit(_) | Kind::Required(_)))
    }

    /// Returns whether a pattern has run out of budget. Each further value could cost a whole
    /// budget, so no more values are matched against patterns after that.
    pub fn is_over_budget(&self) -> bool {
        self.groups.contains_key(&Kind::OverBudget)
    }

    /// Removes the findings of one check. Returns their examples in file order, followed by the
    /// counts of the rest.
    pub fn take(&mut self, check: Check) -> Vec<Finding> {
        let groups = self.groups.extract_if(.., |kind, _| kind.check() == check);
        examples_and_remainders(groups.map(|(_, group)| group))
    }

    /// Adds the checks of format, limits, contract and quality to `report`. `formats` says how each
    /// file was read.
    pub fn write_report(mut self, contract: &Contract, formats: &[String], report: &mut Report) {
        let all_read = !self.has_unread_rows();

        let unreadable = self.take(Check::Format);
        let read_as = if formats.is_empty() || unreadable.iter().any(Finding::is_error) {
            "records and fields".to_owned()
        } else {
            list_formats(formats)
        };
        report.record_check(Check::Format, read_as, unreadable);

        let limits = self.take(Check::Limit);
        if !limits.is_empty() {
            report.record_check(Check::Limit, "the size of records and values", limits);
        }

        let breaches = self.take(Check::Contract);
        if all_read || !breaches.is_empty() {
            let columns = text::counted(contract.columns.len(), "column");
            let rows = text::counted(self.rows, "row");
            let detail =
                format!("{columns} in {rows}: names, types, required values and constraints");
            report.record_check(Check::Contract, detail, breaches);
        }

        for (number, rule) in contract.quality.iter().enumerate() {
            let group = self.groups.remove(&Kind::Rule(number)).unwrap_or_default();
            let count = match rule.measure {
                Measure::RowCount => self.kept_rows(),
                Measure::Nulls { .. } | Measure::Missing { .. } | Measure::Invalid { .. } => {
                    group.count
                }
                // These cannot be measured block by block, so they are left to the caller.
                Measure::Duplicates { .. } | Measure::Sql { .. } | Measure::Text { .. } => continue,
            };
            if !all_read {
                report.not_run(
                    Check::Quality,
                    format!("{}: not every row could be read", rule.name),
                );
                continue;
            }

            let (result, breach) = rule.evaluate_count(count, self.kept_rows());
            let mut findings = Vec::new();
            if let Some(breach) = breach {
                findings.push(breach);
                findings.extend(group.examples);
            }
            report.record_check(Check::Quality, result, findings);
        }
    }

    fn has_unread_rows(&self) -> bool {
        self.has_too_many_rejections()
            || self.groups.keys().any(|kind| {
                matches!(
                    kind,
                    Kind::Unreadable(_) | Kind::OverBudget | Kind::Columns | Kind::Keys
                )
            })
    }
}

impl Kind {
    fn check(self) -> Check {
        match self {
            Self::RowLabel => Check::Label,
            Self::Respelt(_) | Self::UndeclaredNull(_) | Self::SkippedRow => Check::Format,
            Self::OverBudget => Check::Limit,
            Self::Matched(check, _) | Self::Unreadable(check) => check,
            Self::Columns
            | Self::Keys
            | Self::Misfit(_)
            | Self::Required(_)
            | Self::Constraint(..)
            | Self::Keyword(_) => Check::Contract,
            Self::Rule(_) => Check::Quality,
        }
    }

    /// Each wrong column needs a remedy of its own, so more of those are reported in full.
    fn max_examples(self) -> usize {
        match self {
            Self::Columns => 50,
            Self::Respelt(_) | Self::UndeclaredNull(_) => 1,
            Self::Matched(..)
            | Self::RowLabel
            | Self::SkippedRow
            | Self::Unreadable(_)
            | Self::OverBudget
            | Self::Keys
            | Self::Misfit(_)
            | Self::Required(_)
            | Self::Constraint(..)
            | Self::Keyword(_)
            | Self::Rule(_) => MAX_EXAMPLES,
        }
    }
}

fn merge_groups(groups: &mut BTreeMap<Kind, Group>, later: BTreeMap<Kind, Group>) {
    for (kind, later) in later {
        let group = groups.entry(kind).or_default();
        group.count += later.count;
        group.examples.extend(later.examples);
        group.examples.truncate(kind.max_examples());
    }
}

/// Returns the groups' examples in file order, followed by the counts of the rest.
fn examples_and_remainders(groups: impl Iterator<Item = Group>) -> Vec<Finding> {
    let mut examples = Vec::new();
    let mut remainders = Vec::new();
    for group in groups {
        let rest = group.count - group.examples.len() as u64;
        if rest > 0
            && let Some(last) = group.examples.last()
        {
            remainders.push(last.and_more(rest));
        }
        examples.extend(group.examples);
    }
    examples.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
    examples.extend(remainders);
    examples
}

/// Lists how the first few files were read, and counts the others.
fn list_formats(formats: &[String]) -> String {
    const MAX_LISTED: usize = 5;
    let mut listed: Vec<String> = formats.iter().take(MAX_LISTED).cloned().collect();
    if formats.len() > MAX_LISTED {
        listed.push(format!("and {} more", formats.len() - MAX_LISTED));
    }
    text::list(listed)
}
