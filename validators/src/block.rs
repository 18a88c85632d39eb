//! What every format's reader shares: matching columns by name, and checking a block of typed rows.

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::StreamWriter;
use icelock_contracts::{Column, Contract, Measure, each_cell, show_cell};
use icelock_trust::{Check, Context, Finding, Result, normal_name, text};

use crate::InputFile;
use crate::builder::Typed;
use crate::scan::Scan;
use crate::tally::{Kind, Tally};

/// How a file was read, in words, or why it could not be read at all.
pub type FileRead = Result<String, Vec<Finding>>;

/// One file being read against a contract.
pub struct Reader<'a> {
    pub file: &'a InputFile,
    pub contract: &'a Contract,
    pub schema: SchemaRef,
    pub scan: Option<&'a Scan>,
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

impl Reader<'_> {
    /// The contract's column that a file means by `name`. Case and surrounding spaces do not matter.
    pub fn column_named(&self, name: &str) -> Option<usize> {
        let fold = |name: &str| normal_name(name.trim()).to_lowercase();
        let (name, columns) = (fold(name), &self.contract.columns);
        let by_physical_name =
            || columns.iter().position(|column| column.physical_name.as_deref().map(fold).as_ref() == Some(&name));
        columns.iter().position(|column| fold(&column.name) == name).or_else(by_physical_name)
    }

    /// For each of the file's columns, its position in the contract. Both must have exactly the same columns.
    pub fn match_columns(&self, names: &[String]) -> Result<Vec<usize>, Vec<Finding>> {
        let columns = &self.contract.columns;
        let found: Vec<Option<usize>> = names.iter().map(|name| self.column_named(name)).collect();
        let problem = |problem: String| Finding::error(Check::Contract, problem);
        if found.iter().flatten().count() * 2 < names.len().min(columns.len()) || found.iter().all(Option::is_none) {
            // These names are not repeated, because they may be a row of data.
            let expected = text::clipped(&text::list(columns.iter().map(|column| &column.name)));
            let hint = format!("begin the file with a header that names them: {expected}");
            return Err(vec![problem("the file names few or none of the contract's columns".into()).hint(hint)]);
        }
        let missing: Vec<&str> = (0..columns.len())
            .filter(|position| !found.contains(&Some(*position)))
            .map(|position| &*columns[position].name)
            .collect();
        let (mut problems, mut seen) = (Vec::new(), vec![false; columns.len()]);
        for ((name, position), number) in names.iter().zip(&found).zip(1..) {
            match position {
                Some(position) if std::mem::replace(&mut seen[*position], true) => {
                    problems.push(
                        problem("this column stands twice".into())
                            .in_column(&columns[*position].name)
                            .hint("remove one"),
                    );
                }
                Some(_) => {}
                None if name.trim().is_empty() => {
                    problems
                        .push(problem(format!("column {number} has no name")).hint("remove it, or give it its name"));
                }
                None => problems.push(
                    problem("this column is not in the contract".into()).in_column(text::clipped(name)).hint(
                        match text::nearest(name, missing.iter().copied()) {
                            Some(meant) => format!("did you mean `{meant}`?"),
                            None => "remove the column, or have it added to the contract".to_owned(),
                        },
                    ),
                ),
            }
        }
        let absent = |name| {
            problem("the file lacks this column".into())
                .in_column(name)
                .hint("send every column of the contract, also an empty one")
        };
        problems.extend(missing.into_iter().map(absent));
        if problems.is_empty() { Ok(found.into_iter().flatten().collect()) } else { Err(problems) }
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
                        let unmatched = pattern.as_ref().filter(
                            |pattern| !matches!(cell, icelock_contracts::Cell::Text(text) if pattern.matches(text)),
                        );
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
