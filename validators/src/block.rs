//! What every format's reader shares: checking a block of typed rows.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::StreamWriter;
use icelock_contracts::{Cell, Column, Contract, Measure, each_cell, show_cell};
use icelock_site::Limits;
use icelock_trust::{Check, Context, Finding, Result};

use crate::builder::Typed;
use crate::protocol::Made;
use crate::scan::Scan;
use crate::tally::{Kind, Tally};
use crate::{InputFile, limit};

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
    pub scan: Option<&'a Scan>,
    pub made: &'a Made,
    pub limits: &'a Limits,
    pub threads: usize,
}

/// Consecutive rows, checked.
#[derive(Default)]
pub struct Block {
    /// The rows as an Arrow IPC stream, if there are any and all could be typed.
    pub encoded: Option<Vec<u8>>,
    /// The line on which each row begins.
    pub lines: Vec<u64>,
    pub tally: Tally,
    pub source_bytes: u64,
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

    /// For formats that keep text from a scan of the raw file, by compressing or escaping it.
    pub fn scan_cells(&self, columns: &[Typed], block: &mut Block) {
        for (typed, column) in columns.iter().zip(&self.contract.columns) {
            for (row, finding) in
                self.scan.zip(typed.array.as_string_opt()).map(|(scan, cells)| scan.cells(cells)).unwrap_or_default()
            {
                let line = block.lines[row];
                block.tally.note(Kind::Matched(finding.severity), || {
                    finding.in_file(&self.file.name).on_line(line).in_column(&column.name)
                });
            }
        }
    }

    /// Completes a block from its columns, which are in the contract's order.
    pub fn check(&self, columns: Vec<Typed>, mut block: Block) -> Result<Block> {
        block.tally.rows = block.lines.len() as u64;
        for (position, typed) in columns.iter().enumerate() {
            self.check_values(position, typed, &mut block)?;
        }
        self.measure(&columns, &mut block)?;
        if block.tally.rows > 0 && !block.tally.is_incomplete() {
            let encode = || {
                let batch =
                    RecordBatch::try_new(self.schema.clone(), columns.into_iter().map(|typed| typed.array).collect())?;
                let mut writer =
                    StreamWriter::try_new(Vec::with_capacity(batch.get_array_memory_size() + 4096), &self.schema)?;
                writer.write(&batch)?;
                writer.into_inner()
            };
            block.encoded = Some(encode().or_fault("cannot encode rows")?);
        }
        Ok(block)
    }

    pub fn finding(&self, check: Check, line: u64, problem: impl Into<String>) -> Finding {
        Finding::error(check, problem).in_file(&self.file.name).on_line(line)
    }

    fn check_values(&self, position: usize, typed: &Typed, block: &mut Block) -> Result<()> {
        let (column, array) = (&self.contract.columns[position], typed.array.as_ref());
        let Block { tally, lines, .. } = block;
        for refused in &typed.misfits {
            tally.note(Kind::Misfit(position), || {
                let (written, misfit) = refused.example.clone().unwrap_or_default();
                self.finding(Check::Contract, lines[refused.row], misfit).of_cell(&column.name, &written)
            });
        }
        if column.required && array.null_count() > typed.misfits.len() {
            let was_refused = |row| typed.misfits.binary_search_by_key(&row, |refused| refused.row).is_ok();
            for row in (0..array.len()).filter(|&row| array.is_null(row) && !was_refused(row)) {
                let absent = || self.finding(Check::Contract, lines[row], "has no value, and one is required");
                tally.note(Kind::Required(position), || absent().in_column(&column.name));
            }
        }
        let longest = self.limits.cell_size;
        if let Some(cells) = array.as_string_opt::<i32>().filter(|cells| cells.value_data().len() as u64 > longest) {
            for row in (0..cells.len()).filter(|&row| cells.value(row).len() as u64 > longest) {
                let overlong =
                    || limit("cell_size", format!("this value is longer than {}", bytesize::ByteSize(longest)));
                tally.note(Kind::Unreadable(Check::Limit), || {
                    overlong().in_file(&self.file.name).on_line(lines[row]).in_column(&column.name)
                });
            }
        }
        for (number, constraint) in column.constraints.iter().enumerate() {
            each_cell(array, |row, cell| {
                if !constraint.holds(cell) {
                    let breach = || self.finding(Check::Contract, lines[row], &constraint.breach);
                    tally.note(Kind::Constraint(position, number), || quote(breach(), column, array, row));
                }
            })?;
        }
        Ok(())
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
                    each_cell(array, |row, cell| {
                        let unlisted = valid.as_ref().filter(|valid| !valid.contains(cell));
                        let unmatched = pattern
                            .as_ref()
                            .filter(|pattern| !matches!(cell, Cell::Text(text) if pattern.matches(text)));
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
                                quote(finding, &self.contract.columns[*column], array, row)
                            });
                        }
                    })?;
                }
                Measure::RowCount | Measure::Duplicates { .. } | Measure::Sql { .. } | Measure::Text { .. } => {}
            }
        }
        Ok(())
    }
}

fn quote(finding: Finding, column: &Column, array: &dyn Array, row: usize) -> Finding {
    finding.of_cell(&column.name, &show_cell(array, row).ok().flatten().unwrap_or_default())
}
