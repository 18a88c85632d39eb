use std::collections::BTreeMap;

use icelock_contracts::{Contract, Measure};
use icelock_trust::{Check, Digest, Finding, Report, Severity, text};

/// How many findings of one kind are spelt out. The rest are counted.
pub const EXAMPLES: usize = 5;

/// Findings grouped by kind, so that a million bad rows make a short report.
#[derive(Default)]
pub struct Tally {
    pub rows: u64,
    groups: BTreeMap<Kind, Group>,
}

/// Columns and rules are given by their position in the contract.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// By a scan rule, or as a marking.
    Matched(Check, Severity),
    RowLabel,
    Respelt(usize),
    UndeclaredNull(usize),
    /// A line that the contract skips, and that reads as a row.
    SkippedRow,
    /// A file or a record could not be split into fields.
    Unreadable(Check),
    /// A pattern ran out of budget on a value.
    OverBudget,
    Columns,
    /// In JSON, each record names its own columns.
    Keys,
    Misfit(usize),
    Required(usize),
    /// The column, the part of it, and the constraint.
    Constraint(usize, usize, usize),
    /// Of a place in a JSON Schema.
    Keyword(Digest),
    Rule(usize),
}

#[derive(Default)]
struct Group {
    count: u64,
    examples: Vec<Finding>,
}

impl Tally {
    #[inline]
    pub fn note(&mut self, kind: Kind, describe: impl FnOnce() -> Finding) {
        let group = self.groups.entry(kind).or_default();
        group.count += 1;
        if group.examples.len() < kind.examples() {
            group.examples.push(describe());
        }
    }

    pub fn count(&mut self, kind: Kind, count: u64) {
        self.groups.entry(kind).or_default().count += count;
    }

    pub fn merge(&mut self, later: Tally) {
        self.rows += later.rows;
        for (kind, later) in later.groups {
            let group = self.groups.entry(kind).or_default();
            group.count += later.count;
            group.examples.extend(later.examples);
            group.examples.truncate(kind.examples());
        }
    }

    /// Whether some row could not be given its types.
    pub fn is_incomplete(&self) -> bool {
        self.has_unread_rows() || self.groups.keys().any(|kind| matches!(kind, Kind::Misfit(_) | Kind::Required(_)))
    }

    /// Each further value could cost a whole budget, so after one no more are held against patterns.
    pub fn is_over_budget(&self) -> bool {
        self.groups.contains_key(&Kind::OverBudget)
    }

    /// Removes the findings of one check, in file order.
    pub fn take(&mut self, check: Check) -> Vec<Finding> {
        let (mut examples, mut remainders) = (Vec::new(), Vec::new());
        for (_, group) in self.groups.extract_if(.., |kind, _| kind.check() == check) {
            let rest = group.count - group.examples.len() as u64;
            remainders.extend(group.examples.last().filter(|_| rest > 0).map(|last| last.and_more(rest)));
            examples.extend(group.examples);
        }
        examples.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
        examples.extend(remainders);
        examples
    }

    /// `formats` says how each file was read.
    pub fn report(mut self, contract: &Contract, formats: &[String], report: &mut Report) {
        let all_read = !self.has_unread_rows();
        let unreadable = self.take(Check::Format);
        let read_as = if !unreadable.iter().any(Finding::is_error) && !formats.is_empty() {
            text::list(
                formats
                    .iter()
                    .take(5)
                    .cloned()
                    .chain((formats.len() > 5).then(|| format!("and {} more", formats.len() - 5))),
            )
        } else {
            "records and fields".into()
        };
        report.ran(Check::Format, read_as, unreadable);
        let limits = self.take(Check::Limit);
        if !limits.is_empty() {
            report.ran(Check::Limit, "the size of records and values", limits);
        }
        let breaches = self.take(Check::Contract);
        if all_read || !breaches.is_empty() {
            let (columns, rows) = (text::counted(contract.columns.len(), "column"), text::counted(self.rows, "row"));
            report.ran(
                Check::Contract,
                format!("{columns} in {rows}: names, types, required values and constraints"),
                breaches,
            );
        }
        for (number, rule) in contract.quality.iter().enumerate() {
            let group = self.groups.remove(&Kind::Rule(number)).unwrap_or_default();
            let count = match rule.measure {
                Measure::Duplicates { .. } | Measure::Sql { .. } | Measure::Text { .. } => continue,
                _ if !all_read => {
                    report.not_run(Check::Quality, format!("{}: not every row could be read", rule.name));
                    continue;
                }
                Measure::RowCount => self.rows,
                _ => group.count,
            };
            let (result, broken) = rule.judge_count(count, self.rows);
            let examples = if broken.is_some() { group.examples } else { Vec::new() };
            report.ran(Check::Quality, result, broken.into_iter().chain(examples));
        }
    }

    fn has_unread_rows(&self) -> bool {
        self.groups
            .keys()
            .any(|kind| matches!(kind, Kind::Unreadable(_) | Kind::OverBudget | Kind::Columns | Kind::Keys))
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

    /// Each wrong column needs a remedy of its own, so more of those are spelt out.
    fn examples(self) -> usize {
        match self {
            Self::Columns => 50,
            Self::Respelt(_) | Self::UndeclaredNull(_) => 1,
            _ => EXAMPLES,
        }
    }
}
