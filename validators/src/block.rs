//! What every format's reader shares: checking a block of typed rows.

use arrow::array::{Array as _, RecordBatch};
use arrow::datatypes::SchemaRef;
use icelock_contracts::{Cell, Contract, Measure, OverBudget, each_cell};
use icelock_site::Limits;
use icelock_trust::{Check, Context, Finding, Result};

use crate::InputFile;
use crate::builder::Typed;
use crate::partitions::PartitionValue;
use crate::protocol::Made;
use crate::rows::Packed;
use crate::screen::Screen;
use crate::tally::{Kind, Tally};
use crate::values::quote;

/// How a file was read, or why it could not be read at all.
pub type FileRead = Result<Read, Vec<Finding>>;

pub struct Read {
    pub how: String,
    /// What was inferred, where the reviewer should know.
    pub warnings: Vec<Finding>,
}

impl Read {
    pub fn plainly(how: &str) -> Self {
        Self { how: how.to_owned(), warnings: Vec::new() }
    }
}

/// One file being read against a contract.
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

/// Consecutive rows, checked.
#[derive(Default)]
pub struct Block {
    /// The rows, if there are any and all could be typed.
    pub encoded: Option<Packed>,
    /// The line on which each row begins.
    pub lines: Vec<u64>,
    pub tally: Tally,
    pub source_bytes: u64,
    /// What columnar rows, and archives in cells, have expanded to.
    pub decoded_bytes: u64,
}

impl Block {
    /// For a stretch of a file that could not be read.
    pub fn refused(finding: Finding) -> Self {
        let mut block = Self::default();
        block.tally.note(Kind::Unreadable(finding.check), || finding);
        block
    }
}

impl Reader<'_> {
    pub fn is_sheet(&self) -> bool {
        matches!(self.made, Made::Sheet { .. })
    }

    /// Completes a block from its columns, which are in the contract's order.
    pub fn check(&self, columns: Vec<Typed>, mut block: Block) -> Result<Block> {
        block.tally.rows = block.lines.len() as u64;
        for (position, typed) in columns.iter().enumerate() {
            self.check_values(position, typed, &mut block)?;
        }
        self.check_row_labels(&columns, &mut block);
        self.measure(&columns, &mut block)?;
        if block.tally.rows > 0 && !block.tally.is_incomplete() {
            let batch =
                RecordBatch::try_new(self.schema.clone(), columns.into_iter().map(|typed| typed.array).collect());
            block.encoded = Some(Packed::of(&batch.or_fault("cannot encode rows")?));
        }
        Ok(block)
    }

    pub fn finding(&self, check: Check, line: u64, problem: impl Into<String>) -> Finding {
        Finding::error(check, problem).in_file(&self.file.name).on_line(line)
    }

    /// Counts, for the quality rules that can be measured block by block.
    fn measure(&self, columns: &[Typed], block: &mut Block) -> Result<()> {
        let Block { tally, lines, .. } = block;
        let nulls = |column: usize| (columns[column].array.null_count() - columns[column].misfits.len()) as u64;
        for (number, rule) in self.contract.quality.iter().enumerate() {
            match &rule.measure {
                Measure::Nulls { column } => tally.count(Kind::Rule(number), nulls(*column)),
                Measure::Missing { column, values } => {
                    let mut missing = nulls(*column);
                    each_cell(&columns[*column].array, |_, cell| missing += u64::from(values.contains(cell)))?;
                    tally.count(Kind::Rule(number), missing);
                }
                Measure::Invalid { column, valid, pattern } => {
                    let array = columns[*column].array.as_ref();
                    let mut undecided = None;
                    each_cell(array, |row, cell| {
                        let is_match = match (pattern, cell) {
                            // Each further value could cost a whole budget too.
                            _ if undecided.is_some() => return,
                            (Some(pattern), Cell::Text(text)) => pattern.matches(text),
                            _ => Ok(false),
                        };
                        if is_match == Err(OverBudget) {
                            undecided = Some(row);
                            return;
                        }
                        let unlisted = valid.as_ref().filter(|valid| !valid.contains(cell));
                        let unmatched = pattern.as_ref().filter(|_| is_match == Ok(false));
                        if unlisted.is_some() || unmatched.is_some() {
                            tally.note(Kind::Rule(number), || {
                                let problem = match unmatched {
                                    Some(pattern) => format!("does not match {pattern}"),
                                    None => format!(
                                        "is not one of the {} allowed values",
                                        unlisted.map_or(0, |valid| valid.count())
                                    ),
                                };
                                let finding = rule.finding(problem).in_file(&self.file.name).on_line(lines[row]);
                                let column = &self.contract.columns[*column];
                                quote(finding, column, column, array, row)
                                    .masked_as(unmatched.map(|_| icelock_contracts::DOES_NOT_MATCH))
                            });
                        }
                    })?;
                    if let Some(row) = undecided {
                        let column = &self.contract.columns[*column];
                        tally
                            .note(Kind::OverBudget, || quote(self.over_budget(lines[row]), column, column, array, row));
                    }
                }
                Measure::RowCount | Measure::Duplicates { .. } | Measure::Sql { .. } | Measure::Text { .. } => {}
            }
        }
        Ok(())
    }
}
