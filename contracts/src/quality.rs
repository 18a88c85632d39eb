use std::collections::HashSet;
use std::fmt;

use icelock_trust::{Check, Finding, Severity, text};

use crate::{Cell, Pattern};

/// A rule from a contract's `quality` lists: a measure of the whole delivery, and what it must be.
#[derive(Debug, Clone)]
pub struct QualityRule {
    pub name: String,
    /// `file:line` in the contract.
    pub place: String,
    pub severity: Severity,
    /// The column under which it is declared.
    pub column: Option<String>,
    pub measure: Measure,
    pub(crate) in_percent: bool,
    pub(crate) expectations: Vec<Expectation>,
}

/// Columns are given by their position in the contract.
#[derive(Debug, Clone)]
pub enum Measure {
    RowCount,
    Nulls {
        column: usize,
    },
    /// Nulls, and the listed values.
    Missing {
        column: usize,
        values: ValueSet,
    },
    /// Values, other than nulls, that are not listed or do not match.
    Invalid {
        column: usize,
        valid: Option<ValueSet>,
        pattern: Option<Pattern>,
    },
    /// Rows beyond the first with the same values. A row whose values are all null repeats nothing.
    Duplicates {
        columns: Vec<usize>,
    },
    Sql {
        query: String,
    },
    /// Prose, which only the reviewer can judge.
    Text {
        description: String,
    },
}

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
    pub fn accepts(&self, measured: f64) -> bool {
        !measured.is_nan() && self.expectations.iter().all(|expectation| expectation.accepts(measured))
    }

    /// `must be less than 6%`.
    pub fn requirement(&self) -> String {
        let unit = if self.in_percent { "%" } else { "" };
        let each = self.expectations.iter().map(|expectation| expectation.describe(unit));
        format!("must {}", each.collect::<Vec<_>>().join(" and "))
    }

    pub fn finding(&self, problem: impl Into<String>) -> Finding {
        Finding { column: self.column.clone(), ..Finding::new(Check::Quality, self.severity, problem) }
    }

    /// Judges a measure that counts rows. Returns the result in words, and a finding if the rule is broken.
    pub fn judge_count(&self, count: u64, rows: u64) -> (String, Option<Finding>) {
        let noun = match self.measure {
            Measure::Nulls { .. } => "null",
            Measure::Missing { .. } => "missing value",
            Measure::Invalid { .. } => "invalid value",
            Measure::Duplicates { .. } => "duplicate",
            _ => "row",
        };
        let percent = count as f64 * 100.0 / rows.max(1) as f64;
        let share = if self.in_percent { format!(" ({percent:.2}%)") } else { String::new() };
        let result = format!("{}: {}{share}; {}", self.name, text::counted(count, noun), self.requirement());
        let holds = self.accepts(if self.in_percent { percent } else { count as f64 });
        let finding = (!holds).then(|| self.finding(format!("rule {result}")));
        (result, finding)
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
            Self::Between(low, high) => format!("be more than {low}{unit} and less than {high}{unit}"),
            Self::NotBetween(low, high) => format!("be at most {low}{unit} or at least {high}{unit}"),
        }
    }
}

/// Values of one column's type.
#[derive(Debug, Clone, Default)]
pub struct ValueSet {
    texts: HashSet<String>,
    numbers: HashSet<i128>,
}

impl ValueSet {
    pub fn contains(&self, cell: Cell<'_>) -> bool {
        match Self::key(cell) {
            Ok(number) => self.numbers.contains(&number),
            Err(text) => self.texts.contains(text),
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
            Ok(number) => self.numbers.insert(number),
            Err(text) => self.texts.insert(text.to_owned()),
        };
    }

    fn key(cell: Cell<'_>) -> Result<i128, &str> {
        match cell {
            Cell::Whole(number) => Ok(number),
            Cell::Float(number) if number.is_nan() => Ok(-1),
            // Adding zero turns -0.0 into 0.0.
            Cell::Float(number) => Ok((number + 0.0).to_bits().into()),
            Cell::Text(text) => Err(text),
            // No value of bytes can be listed, so their sets are empty.
            Cell::Bytes(_) => Ok(0),
        }
    }
}
