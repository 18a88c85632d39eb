//! Checks typed values against their columns' constraints, and whole records against their JSON
//! Schema.

use arrow::array::{Array, AsArray, StringArray};
use icelock_base::{Check, Digest, Finding, Result};
use icelock_contracts::{
    Breach, Cell, Column, ColumnType, Constraint, DELIVERY_COLUMN, JsonSchema, OverBudget,
    RECORD_COLUMN, RecentCache, each_cell, json_of, show_value,
};
use serde_json::{Map, Value};

use crate::block::{Block, Reader};
use crate::builder::TypedColumn;
use crate::columns::column_named;
use crate::tally::{Kind, Tally};
use crate::{json, limit};

// These are a constraint's results for a text, as `RecentCache` remembers them.
const HOLDS: u32 = 0;
const BREACHED: u32 = 1;
const UNDECIDED: u32 = 2;

/// A column, or a field nested in it.
pub struct Part<'a> {
    pub column: &'a Column,
    pub array: &'a dyn Array,
    /// The names of the fields that lead to it.
    path: Vec<&'a str>,
    /// The row in the block of each of a nested field's values, or `None` for a value under a null.
    rows: Option<Vec<Option<usize>>>,
}

/// The checks on one part of one column of a block.
struct PartChecker<'a> {
    reader: &'a Reader<'a>,
    /// The column's position in the contract.
    position: usize,
    /// The part's position in [`Part::all`], where 0 is the column itself.
    part_number: usize,
    column: &'a Column,
    part: &'a Part<'a>,
    /// The line on which each row begins.
    lines: &'a [u64],
}

impl<'a> Part<'a> {
    /// Returns the column first, and then all that is nested in it, level by level.
    pub fn all(column: &'a Column, array: &'a dyn Array) -> Vec<Self> {
        let mut parts = vec![Self {
            column,
            array,
            path: Vec::new(),
            rows: None,
        }];
        let mut next = 0;
        while next < parts.len() {
            let children = parts[next].children();
            parts.extend(children);
            next += 1;
        }
        parts
    }

    /// Returns the row that holds the value at `index`, or `None` if the value lies under a null.
    #[inline]
    pub fn row(&self, index: usize) -> Option<usize> {
        match &self.rows {
            Some(rows) => rows[index],
            None => Some(index),
        }
    }

    /// Returns the row of each value, or `None` for one that is null or lies under a null.
    fn rows_of_valid_values(&self) -> impl Iterator<Item = Option<usize>> {
        (0..self.array.len()).map(move |index| {
            if self.array.is_valid(index) {
                self.row(index)
            } else {
                None
            }
        })
    }

    fn children(&self) -> Vec<Self> {
        if let Some(lists) = self.array.as_list_opt::<i32>() {
            let mut rows = Vec::new();
            for (row, length) in self.rows_of_valid_values().zip(lists.offsets().lengths()) {
                rows.extend(std::iter::repeat_n(row, length));
            }
            let column = &self.column.children[0];
            return vec![Self {
                column,
                array: lists.values(),
                path: self.path.clone(),
                rows: Some(rows),
            }];
        }

        let Some(structs) = self.array.as_struct_opt() else {
            return Vec::new();
        };
        let mut fields = Vec::new();
        for (column, array) in self.column.children.iter().zip(structs.columns()) {
            let mut path = self.path.clone();
            path.push(column.name.as_str());
            fields.push(Self {
                column,
                array,
                path,
                rows: Some(self.rows_of_valid_values().collect()),
            });
        }
        fields
    }
}

impl Reader<'_> {
    /// Checks the column at `position` in the contract, and all that is nested in it.
    pub(crate) fn check_values(
        &self,
        position: usize,
        typed: &TypedColumn,
        block: &mut Block,
    ) -> Result<()> {
        self.note_misfits(position, typed, block);

        let column = &self.contract.columns[position];
        for (part_number, part) in Part::all(column, &typed.array).iter().enumerate() {
            let checker = PartChecker {
                reader: self,
                position,
                part_number,
                column,
                part,
                lines: &block.lines,
            };
            checker.check(typed, &mut block.tally)?;
        }
        Ok(())
    }

    /// Adds the values that did not fit the column's type to the tally.
    fn note_misfits(&self, position: usize, typed: &TypedColumn, block: &mut Block) {
        let column = &self.contract.columns[position];
        for refused in &typed.misfits {
            let Some((written, misfit)) = &refused.example else {
                if self.contract.leniency.sets_rows_aside {
                    let problem =
                        format!("has a value that does not fit its type, {}", column.kind);
                    let finding = self.finding(Check::Contract, block.lines[refused.row], problem);
                    block.tally.note_rejection(
                        Kind::Misfit(position),
                        refused.row,
                        finding.in_column(&column.name),
                    );
                } else {
                    block.tally.count(Kind::Misfit(position), 1);
                }
                continue;
            };
            let line = block.lines[refused.row];

            if misfit == json::TOO_MANY_VALUES {
                let finding = json::too_many_values()
                    .in_file(&self.file.name)
                    .on_line(line);
                block.tally.note(Kind::Unreadable(Check::Limit), || {
                    finding.in_column(&column.name)
                });
                continue;
            }

            let problem = with_field_path(misfit, refused.path.iter().rev().map(String::as_str));
            self.note_breach(
                &mut block.tally,
                Kind::Misfit(position),
                refused.row,
                || {
                    // A merged cell or a formula without a result has nothing to quote.
                    if written.is_empty() && self.is_sheet() {
                        self.finding(Check::Contract, line, format!("this cell {problem}"))
                            .in_column(&column.name)
                    } else {
                        self.finding(Check::Contract, line, problem)
                            .of_cell(&column.name, written)
                    }
                },
            );
        }
    }

    /// Returns the finding for a value on which a pattern ran out of budget. Its problem continues
    /// a sentence that begins with the value.
    pub(crate) fn over_budget(&self, line: u64) -> Finding {
        self.finding(
            Check::Limit,
            line,
            "takes too many steps to match against its pattern",
        )
        .hint(
            "correct the value, or have the pattern written without look-ahead, \
                 look-behind and back-references",
        )
    }

    /// Checks each row against the contract's JSON Schema, as the JSON that the row stands for.
    /// This serves the formats that are not JSON.
    pub fn check_records(&self, columns: &[TypedColumn], block: &mut Block) -> Result<()> {
        let Some(schema) = &self.contract.record_schema else {
            return Ok(());
        };
        for (row, line) in block.lines.iter().enumerate() {
            if columns.iter().any(|typed| has_misfit(typed, row)) {
                continue;
            }
            let record = self.row_as_json(columns, row)?;
            self.check_record(schema, Some(record), row, *line, &mut block.tally);
        }
        Ok(())
    }

    fn row_as_json(&self, columns: &[TypedColumn], row: usize) -> Result<Value> {
        let mut record = Map::new();
        for (column, typed) in self.contract.columns.iter().zip(columns) {
            let is_origin = [DELIVERY_COLUMN, RECORD_COLUMN].contains(&column.name.as_str());
            if !is_origin && (typed.array.is_valid(row) || column.is_kept_as_null) {
                record.insert(column.name.clone(), json_of(column, &typed.array, row)?);
            }
        }
        Ok(Value::Object(record))
    }

    /// Checks one record against the schema. `record` is `None` if it is beyond what the validator
    /// can hold.
    pub fn check_record(
        &self,
        schema: &JsonSchema,
        record: Option<Value>,
        row: usize,
        line: u64,
        tally: &mut Tally,
    ) {
        if tally.is_over_budget() {
            return;
        }
        let Some(record) = record else {
            let problem = "this record has a number too large, or is nested too deeply, to be \
                 held to the schema";
            tally.note(Kind::Keys, || self.finding(Check::Contract, line, problem));
            return;
        };

        if let Some(members) = record.as_object() {
            self.check_key_spelling(members, line, tally);
        }

        for breach in schema.breaches(&record) {
            if breach.is_over_budget {
                tally.note(Kind::OverBudget, || self.schema_finding(breach, line));
                return;
            }
            let kind = Kind::Keyword(Digest::of(&breach.keyword));
            self.note_breach(tally, kind, row, || self.schema_finding(breach, line));
        }
    }

    /// The schema knows a property by its exact name, and would skip the rules of one that is spelt
    /// otherwise.
    fn check_key_spelling(&self, members: &Map<String, Value>, line: u64, tally: &mut Tally) {
        for (key, value) in members {
            let is_exact = self
                .contract
                .column(key)
                .is_some_and(|column| has_exact_keys(column, value));
            if !is_exact && let Some(position) = column_named(&self.contract.columns, key) {
                let problem = "a key is not spelt exactly as in the schema";
                tally.note(Kind::Keys, || {
                    self.finding(Check::Contract, line, problem)
                        .in_column(&self.contract.columns[position].name)
                });
            }
        }
    }

    /// Returns the finding for a breach of the schema. It quotes the value if the breach lies in a
    /// column.
    fn schema_finding(&self, breach: Breach, line: u64) -> Finding {
        let column = breach
            .path
            .first()
            .and_then(|name| self.contract.column(name));
        let finding = if breach.is_over_budget {
            self.over_budget(line)
        } else if column.is_some() {
            self.finding(Check::Contract, line, breach.problem)
        } else {
            self.finding(
                Check::Contract,
                line,
                format!("this record {}", breach.problem),
            )
        };

        match column {
            Some(column) => finding
                .in_column(&column.name)
                .quoting(breach.value, vec![column.name.clone()]),
            None => finding,
        }
    }
}

impl PartChecker<'_> {
    fn check(&self, typed: &TypedColumn, tally: &mut Tally) -> Result<()> {
        self.check_required(typed, tally);
        self.check_sizes(tally)?;
        let over_budget_index = self.check_constraints(tally)?;
        self.check_shapes(tally)?;

        if let Some(index) = over_budget_index
            && let Some(row) = self.part.row(index)
        {
            tally.note(Kind::OverBudget, || {
                self.with_value(self.reader.over_budget(self.lines[row]), index)
            });
        }
        Ok(())
    }

    fn check_required(&self, typed: &TypedColumn, tally: &mut Tally) {
        let array = self.part.array;
        if !self.part.column.required || array.null_count() == 0 {
            return;
        }

        let problem = if self.part_number == 0 {
            "has no value, and one is required"
        } else {
            "lacks a required value"
        };
        for index in 0..array.len() {
            // A misfit is stored as a null, and has been reported already.
            if array.is_null(index)
                && let Some(row) = self.part.row(index)
                && !has_misfit(typed, row)
            {
                self.reader
                    .note_breach(tally, Kind::Required(self.position), row, || {
                        self.breach(row, problem).in_column(&self.column.name)
                    });
            }
        }
    }

    fn check_sizes(&self, tally: &mut Tally) -> Result<()> {
        let max_bytes = self.reader.limits.cell_size;
        if self.part.array.get_buffer_memory_size() as u64 <= max_bytes {
            return Ok(());
        }

        each_cell(self.part.array, |index, cell| {
            let length = match cell {
                Cell::Text(text) => text.len(),
                Cell::Bytes(bytes) => bytes.len(),
                Cell::Integer(_) | Cell::Float(_) => 0,
            };
            if length as u64 > max_bytes
                && let Some(row) = self.part.row(index)
            {
                let overlong = limit(
                    "cell_size",
                    format!(
                        "this value is longer than {}",
                        bytesize::ByteSize(max_bytes)
                    ),
                );
                tally.note(Kind::Unreadable(Check::Limit), || {
                    overlong
                        .in_file(&self.reader.file.name)
                        .on_line(self.lines[row])
                        .in_column(&self.column.name)
                });
            }
        })
    }

    /// Returns the index of a value on which a pattern ran out of budget, if there is one.
    fn check_constraints(&self, tally: &mut Tally) -> Result<Option<usize>> {
        let array = self.part.array;
        let mut over_budget_index = None;

        for (number, constraint) in self.part.column.constraints.iter().enumerate() {
            if constraint.is_met_by_extremes(array) {
                continue;
            }

            if constraint.is_costly()
                && let Some(texts) = array.as_string_opt::<i32>()
            {
                over_budget_index = self
                    .check_costly_constraint(number, constraint, texts, tally)
                    .or(over_budget_index);
                continue;
            }

            each_cell(array, |index, cell| {
                if !constraint.holds(cell) {
                    self.note_breach(
                        number,
                        index,
                        &constraint.breach,
                        constraint.masked_breach(),
                        tally,
                    );
                }
            })?;
        }
        Ok(over_budget_index)
    }

    /// Stops at the first value on which a pattern runs out of budget and returns its index,
    /// because each further value could cost a whole budget too.
    fn check_costly_constraint(
        &self,
        number: usize,
        constraint: &Constraint,
        texts: &StringArray,
        tally: &mut Tally,
    ) -> Option<usize> {
        // A column of codes has few distinct texts, so each is judged about once in a block.
        let mut verdicts = RecentCache::new(texts.len().min(1024));

        for index in (0..texts.len()).filter(|index| texts.is_valid(*index)) {
            let judge = || match constraint.check_text(texts.value(index)) {
                Ok(true) => HOLDS,
                Ok(false) => BREACHED,
                Err(OverBudget) => UNDECIDED,
            };
            match verdicts.get_or_compute_for_row(texts, index, judge) {
                BREACHED => self.note_breach(
                    number,
                    index,
                    &constraint.breach,
                    constraint.masked_breach(),
                    tally,
                ),
                UNDECIDED if self.part.row(index).is_some() => return Some(index),
                _ => {}
            }
        }
        None
    }

    /// Checks the constraints on nested values as a whole, such as the number of a list's items.
    fn check_shapes(&self, tally: &mut Tally) -> Result<()> {
        if !self.part.column.kind.is_nested() {
            return Ok(());
        }

        let array = self.part.array;
        for index in (0..array.len()).filter(|&index| array.is_valid(index)) {
            if let Some(problem) = self.part.column.shape_breach(array, index)? {
                self.note_breach(0, index, &problem, None, tally);
            }
        }
        Ok(())
    }

    /// Notes that the value at `index` breaks the constraint of this number, unless the value lies
    /// under a null. `masked` replaces `problem` for those who may not see the column's values.
    fn note_breach(
        &self,
        number: usize,
        index: usize,
        problem: &str,
        masked: Option<&str>,
        tally: &mut Tally,
    ) {
        let Some(row) = self.part.row(index) else {
            return;
        };
        let kind = Kind::Constraint(self.position, self.part_number, number);
        self.reader.note_breach(tally, kind, row, || {
            self.with_value(self.breach(row, problem), index)
                .masked_as(masked)
        });
    }

    fn breach(&self, row: usize, problem: &str) -> Finding {
        let problem = with_field_path(problem, self.part.path.iter().copied());
        self.reader
            .finding(Check::Contract, self.lines[row], problem)
    }

    fn with_value(&self, finding: Finding, index: usize) -> Finding {
        quote_cell(
            finding,
            self.column,
            self.part.column,
            self.part.array,
            index,
        )
    }
}

fn has_misfit(typed: &TypedColumn, row: usize) -> bool {
    typed
        .misfits
        .binary_search_by_key(&row, |refused| refused.row)
        .is_ok()
}

/// Returns whether each key in `value` that means a field of the column is spelt exactly as that
/// field is.
fn has_exact_keys(column: &Column, value: &Value) -> bool {
    match (column.kind, value) {
        (ColumnType::Struct, Value::Object(members)) => members.iter().all(|(key, value)| {
            let Some(position) = column_named(&column.children, key) else {
                return true;
            };
            let field = &column.children[position];
            field.name == *key && has_exact_keys(field, value)
        }),
        (ColumnType::Map, Value::Object(members)) => members
            .values()
            .all(|value| has_exact_keys(&column.children[0].children[1], value)),
        (ColumnType::List, Value::Array(items)) => items
            .iter()
            .all(|item| has_exact_keys(&column.children[0], item)),
        _ => true,
    }
}

/// Adds the value at `index` to a finding about `column`. `part` is the column itself, or the field
/// of it that `array` holds.
pub fn quote_cell(
    finding: Finding,
    column: &Column,
    part: &Column,
    array: &dyn Array,
    index: usize,
) -> Finding {
    let shown = show_value(part, array, index)
        .ok()
        .flatten()
        .unwrap_or_default();
    finding.of_cell(&column.name, &shown)
}

/// Adds to a problem the path of the nested field in which it lies, if there is one.
fn with_field_path<'a>(problem: &str, fields: impl Iterator<Item = &'a str>) -> String {
    let path = Vec::from_iter(fields).join(".");
    if path.is_empty() {
        problem.to_owned()
    } else {
        format!("{problem} (in {path})")
    }
}
