//! Checks a block of typed rows against the contract. The readers of all formats share this step.

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use icelock_base::{Check, Context, Finding, Result};
use icelock_contracts::{
    Cell, Contract, DOES_NOT_MATCH, Measure, OverBudget, Pattern, QualityRule, ValueSet, each_cell,
};
use icelock_site::Limits;

use crate::InputFile;
use crate::batch_codec::PackedBatch;
use crate::builder::TypedColumn;
use crate::constraints::quote_cell;
use crate::partitions::PartitionValue;
use crate::protocol::Made;
use crate::screen::Screen;
use crate::tally::{Kind, Tally};

/// How a file was read, or why it could not be read at all.
pub type FileRead = Result<ReadSummary, Vec<Finding>>;

/// What the reviewer is told about how a file was read.
pub struct ReadSummary {
    /// The format and its dialect, in words.
    pub how: String,
    /// Warnings about what was inferred, where the reviewer should know of it.
    pub warnings: Vec<Finding>,
}

impl ReadSummary {
    pub fn without_warnings(how: &str) -> Self {
        Self {
            how: how.to_owned(),
            warnings: Vec::new(),
        }
    }
}

/// Everything that is needed to read one file against a contract.
pub struct Reader<'a> {
    pub file: &'a InputFile,
    pub contract: &'a Contract,
    pub schema: SchemaRef,
    pub screen: &'a Screen<'a>,
    pub made: &'a Made,
    pub partitions: &'a [PartitionValue],
    pub limits: &'a Limits,
    pub threads: usize,
}

/// Consecutive rows of a file, and the results of checking them.
#[derive(Default)]
pub struct Block {
    /// The rows, if there are any and all could be typed.
    pub encoded: Option<PackedBatch>,
    /// The line on which each row begins.
    pub lines: Vec<u64>,
    pub tally: Tally,
    /// The positions of the columns that the block does not name at all.
    pub absent: Vec<usize>,
    /// The number of the file's bytes that the block stands for, by which progress is measured.
    pub source_bytes: u64,
    /// The number of bytes to which columnar rows, and archives in cells, have expanded.
    pub decoded_bytes: u64,
}

/// A quality rule that counts the values of a column that are not listed or do not match a pattern.
struct ValidityRule<'a> {
    /// The rule's position in the contract.
    number: usize,
    rule: &'a QualityRule,
    /// The column's position in the contract.
    column: usize,
    allowed: Option<&'a ValueSet>,
    pattern: Option<&'a Pattern>,
}

impl Block {
    /// Returns the block for a stretch of a file that could not be read.
    pub fn refused(finding: Finding) -> Self {
        let mut block = Self::default();
        block
            .tally
            .note(Kind::Unreadable(finding.check), || finding);
        block
    }
}

impl Reader<'_> {
    pub fn is_sheet(&self) -> bool {
        matches!(self.made, Made::Sheet { .. })
    }

    /// Checks a block's columns, which are in the contract's order, and packs its rows if all could
    /// be typed.
    pub fn check(&self, mut columns: Vec<TypedColumn>, mut block: Block) -> Result<Block> {
        block.tally.rows = block.lines.len() as u64;
        for (position, typed) in columns.iter().enumerate() {
            self.check_values(position, typed, &mut block)?;
        }
        self.check_row_labels(&columns, &mut block);

        // The rules that set rows aside come first, so that the others count only the rows that
        // stay.
        let rules = 0..self.contract.quality.len();
        let (strict, counting): (Vec<_>, Vec<_>) =
            rules.partition(|number| self.sets_aside_for_rule(*number));
        self.apply_quality_rules(&strict, &columns, &mut block)?;
        self.set_rows_aside(&mut columns, &mut block)?;
        self.apply_quality_rules(&counting, &columns, &mut block)?;

        if !block.lines.is_empty() && !block.tally.is_incomplete() {
            let arrays = columns.into_iter().map(|typed| typed.array).collect();
            let batch =
                RecordBatch::try_new(self.schema.clone(), arrays).or_fault("cannot encode rows")?;
            block.encoded = Some(PackedBatch::new(&batch));
        }
        Ok(block)
    }

    /// Returns an error finding at a line of this file.
    pub fn finding(&self, check: Check, line: u64, problem: impl Into<String>) -> Finding {
        Finding::error(check, problem)
            .in_file(&self.file.name)
            .on_line(line)
    }

    /// Adds this block's counts for the quality rules of these numbers, as far as they can be
    /// measured block by block.
    fn apply_quality_rules(
        &self,
        numbers: &[usize],
        columns: &[TypedColumn],
        block: &mut Block,
    ) -> Result<()> {
        // A misfit is stored as a null, but does not count as one.
        let nulls = |column: usize| {
            (columns[column].array.null_count() - columns[column].misfits.len()) as u64
        };

        for &number in numbers {
            let rule = &self.contract.quality[number];
            match &rule.measure {
                Measure::Nulls { column } | Measure::Missing { column, .. }
                    if self.predates(*column, block) => {}
                Measure::Nulls { column } | Measure::Missing { column, .. }
                    if self.sets_aside_for_rule(number) =>
                {
                    self.note_missing_values(number, &columns[*column], block)?;
                }
                Measure::Nulls { column } => block.tally.count(Kind::Rule(number), nulls(*column)),
                Measure::Missing { column, values } => {
                    let mut missing = nulls(*column);
                    each_cell(&columns[*column].array, |_, cell| {
                        missing += u64::from(values.contains(cell))
                    })?;
                    block.tally.count(Kind::Rule(number), missing);
                }
                Measure::Invalid {
                    column,
                    valid,
                    pattern,
                } => {
                    let validity = ValidityRule {
                        number,
                        rule,
                        column: *column,
                        allowed: valid.as_ref(),
                        pattern: pattern.as_ref(),
                    };
                    self.count_invalid_values(validity, columns[*column].array.as_ref(), block)?;
                }
                Measure::RowCount
                | Measure::Duplicates { .. }
                | Measure::Sql { .. }
                | Measure::Text { .. } => {}
            }
        }
        Ok(())
    }

    fn count_invalid_values(
        &self,
        validity: ValidityRule<'_>,
        array: &dyn Array,
        block: &mut Block,
    ) -> Result<()> {
        let ValidityRule {
            number,
            rule,
            column,
            allowed,
            pattern,
        } = validity;
        let Block { tally, lines, .. } = block;
        let column = &self.contract.columns[column];

        let mut over_budget_row = None;
        each_cell(array, |row, cell| {
            // Once a value has used up the pattern's budget, each further value could cost a whole
            // budget too.
            if over_budget_row.is_some() {
                return;
            }

            let matched = match (pattern, cell) {
                (Some(pattern), Cell::Text(text)) => pattern.matches(text),
                _ => Ok(false),
            };
            let unmatched_pattern = match matched {
                Ok(true) => None,
                Ok(false) => pattern,
                Err(OverBudget) => {
                    over_budget_row = Some(row);
                    return;
                }
            };
            let is_unlisted = allowed.is_some_and(|allowed| !allowed.contains(cell));
            if !is_unlisted && unmatched_pattern.is_none() {
                return;
            }

            let describe = || {
                let (problem, masked_problem) = match unmatched_pattern {
                    Some(pattern) => (format!("does not match {pattern}"), Some(DOES_NOT_MATCH)),
                    None => {
                        let count = allowed.map_or(0, |allowed| allowed.count());
                        (format!("is not one of the {count} allowed values"), None)
                    }
                };
                let finding = rule
                    .finding(problem)
                    .in_file(&self.file.name)
                    .on_line(lines[row]);
                quote_cell(finding, column, column, array, row).masked_as(masked_problem)
            };
            if self.sets_aside_for_rule(number) {
                tally.note_rejection(Kind::Rule(number), row, describe());
            } else {
                tally.note(Kind::Rule(number), describe);
            }
        })?;

        if let Some(row) = over_budget_row {
            tally.note(Kind::OverBudget, || {
                quote_cell(self.over_budget(lines[row]), column, column, array, row)
            });
        }
        Ok(())
    }
}
