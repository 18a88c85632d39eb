//! A contract's quality rules, each of which measures a whole delivery and says what the result
//! must be.

use std::collections::HashSet;
use std::fmt;

use icelock_base::{Check, Finding, Severity, text};

use crate::{Cell, Pattern};

/// A rule from a contract's `quality` lists: a measure of the whole delivery, and what it must be.
#[derive(Debug, Clone)]
pub struct QualityRule {
    pub name: String,
    /// The `file:line` at which the contract declares the rule.
    pub place: String,
    pub severity: Severity,
    /// The column under which the rule is declared, if any.
    pub column: Option<String>,
    pub measure: Measure,
    /// Whether the expectations are about a percentage of the rows, and not about a count.
    pub(crate) in_percent: bool,
    pub(crate) expectations: Vec<Expectation>,
}

/// The quantity that a rule measures. Columns are given by their position in the contract.
#[derive(Debug, Clone)]
pub enum Measure {
    RowCount,
    Nulls {
        column: usize,
    },
    /// The number of values that are null or listed.
    Missing {
        column: usize,
        values: ValueSet,
    },
    /// The number of values, other than nulls, that are not listed or do not match.
    Invalid {
        column: usize,
        valid: Option<ValueSet>,
        pattern: Option<Pattern>,
    },
    /// The number of rows beyond the first with the same values. A row whose values are all null
    /// repeats nothing.
    Duplicates {
        columns: Vec<usize>,
    },
    Sql {
        query: String,
    },
    /// A rule in prose, which only the reviewer can judge.
    Text {
        description: String,
    },
}

/// A condition on a measured number.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Expectation {
    Be(f64),
    NotBe(f64),
    Above(f64),
    AtLeast(f64),
    Below(f64),
    AtMost(f64),
    /// ODCS defines this as "greater than" and "less than" together, so the ends are excluded.
    Between(f64, f64),
    NotBetween(f64, f64),
}

impl QualityRule {
    /// Returns whether a measured number meets all of the rule's expectations.
    pub fn accepts(&self, measured: f64) -> bool {
        !measured.is_nan()
            && self
                .expectations
                .iter()
                .all(|expectation| expectation.accepts(measured))
    }

    /// Returns whether a single row that counts towards this rule fails the delivery. The rule is
    /// then a constraint on each row.
    pub fn allows_no_breach(&self) -> bool {
        let least_breach = if self.in_percent {
            f64::MIN_POSITIVE
        } else {
            1.0
        };
        self.severity == Severity::Error && self.accepts(0.0) && !self.accepts(least_breach)
    }

    /// Returns the expectations in words, such as `must be less than 6%`.
    pub fn requirement(&self) -> String {
        let unit = if self.in_percent { "%" } else { "" };
        let phrases = self
            .expectations
            .iter()
            .map(|expectation| expectation.describe(unit));
        format!("must {}", phrases.collect::<Vec<_>>().join(" and "))
    }

    /// Builds a finding that has the rule's column and severity.
    pub fn finding(&self, problem: impl Into<String>) -> Finding {
        Finding {
            column: self.column.clone(),
            ..Finding::new(Check::Quality, self.severity, problem)
        }
    }

    /// Evaluates a measure that counts rows. Returns the result in words, and a finding if the rule
    /// is broken.
    pub fn evaluate_count(&self, count: u64, rows: u64) -> (String, Option<Finding>) {
        let noun = match self.measure {
            Measure::Nulls { .. } => "null",
            Measure::Missing { .. } => "missing value",
            Measure::Invalid { .. } => "invalid value",
            Measure::Duplicates { .. } => "duplicate",
            Measure::RowCount | Measure::Sql { .. } | Measure::Text { .. } => "row",
        };
        let percent = count as f64 * 100.0 / rows.max(1) as f64;
        let share = if self.in_percent {
            format!(" ({percent:.2}%)")
        } else {
            String::new()
        };
        let result = format!(
            "{}: {}{share}; {}",
            self.name,
            text::counted(count, noun),
            self.requirement()
        );

        let measured = if self.in_percent {
            percent
        } else {
            count as f64
        };
        if self.accepts(measured) {
            return (result, None);
        }
        let finding = self.finding(format!("rule {result}"));
        (result, Some(finding))
    }
}

impl Expectation {
    fn accepts(self, measured: f64) -> bool {
        match self {
            Self::Be(value) => measured == value,
            Self::NotBe(value) => measured != value,
            Self::Above(value) => measured > value,
            Self::AtLeast(value) => measured >= value,
            Self::Below(value) => measured < value,
            Self::AtMost(value) => measured <= value,
            Self::Between(low, high) => low < measured && measured < high,
            Self::NotBetween(low, high) => measured <= low || high <= measured,
        }
    }

    fn describe(self, unit: impl fmt::Display) -> String {
        match self {
            Self::Be(value) => format!("be {value}{unit}"),
            Self::NotBe(value) => format!("not be {value}{unit}"),
            Self::Above(value) => format!("be more than {value}{unit}"),
            Self::AtLeast(value) => format!("be at least {value}{unit}"),
            Self::Below(value) => format!("be less than {value}{unit}"),
            Self::AtMost(value) => format!("be at most {value}{unit}"),
            Self::Between(low, high) => {
                format!("be more than {low}{unit} and less than {high}{unit}")
            }
            Self::NotBetween(low, high) => {
                format!("be at most {low}{unit} or at least {high}{unit}")
            }
        }
    }
}

/// A set of values of one column's type.
#[derive(Debug, Clone, Default)]
pub struct ValueSet {
    texts: HashSet<String>,
    numbers: HashSet<i128>,
}

/// The form in which a [`ValueSet`] keeps a value.
enum SetKey<'a> {
    Number(i128),
    Text(&'a str),
}

impl ValueSet {
    pub fn contains(&self, cell: Cell<'_>) -> bool {
        match Self::key(cell) {
            SetKey::Number(number) => self.numbers.contains(&number),
            SetKey::Text(text) => self.texts.contains(text),
        }
    }

    pub(crate) fn is_subset(&self, other: &Self) -> bool {
        self.texts.is_subset(&other.texts) && self.numbers.is_subset(&other.numbers)
    }

    pub fn count(&self) -> usize {
        self.texts.len() + self.numbers.len()
    }

    pub(crate) fn insert(&mut self, cell: Cell<'_>) {
        match Self::key(cell) {
            SetKey::Number(number) => self.numbers.insert(number),
            SetKey::Text(text) => self.texts.insert(text.to_owned()),
        };
    }

    fn key(cell: Cell<'_>) -> SetKey<'_> {
        match cell {
            Cell::Integer(number) => SetKey::Number(number),
            // All NaNs share a key that the bits of no float can equal.
            Cell::Float(number) if number.is_nan() => SetKey::Number(-1),
            // Adding zero turns -0.0 into 0.0.
            Cell::Float(number) => SetKey::Number((number + 0.0).to_bits().into()),
            Cell::Text(text) => SetKey::Text(text),
            // A contract cannot list bytes, so their sets are empty and any key will do.
            Cell::Bytes(_) => SetKey::Number(0),
        }
    }
}
