//! Holding typed values to their columns' constraints, and whole records to their schema.

use arrow::array::{Array, AsArray};
use icelock_contracts::{
    Cell, Column, ColumnType, DELIVERY_COLUMN, JsonSchema, OverBudget, RECORD_COLUMN, Recent, each_cell, json_of,
    show_value,
};
use icelock_trust::{Check, Digest, Finding, Result};
use serde_json::Value;

use crate::block::{Block, Reader};
use crate::builder::Typed;
use crate::columns::column_named;
use crate::tally::{Kind, Tally};
use crate::{json, limit};

// A constraint's verdict on a text, as `Recent` remembers it.
const HOLDS: u32 = 0;
const BREACHED: u32 = 1;
const UNDECIDED: u32 = 2;

/// A column, or a field nested in it.
pub struct Part<'a> {
    pub column: &'a Column,
    pub array: &'a dyn Array,
    /// The names of the fields that lead to it.
    path: Vec<&'a str>,
    /// For each of a nested field's values, its row in the block, or `None` under a null.
    rows: Option<Vec<Option<usize>>>,
}

impl<'a> Part<'a> {
    /// The column first, and then all that is nested in it.
    pub fn all(column: &'a Column, array: &'a dyn Array) -> Vec<Self> {
        let mut parts = vec![Self { column, array, path: Vec::new(), rows: None }];
        for done in 0.. {
            let Some(part) = parts.get(done) else { break };
            parts.extend(part.children());
        }
        parts
    }

    #[inline]
    pub fn row(&self, value: usize) -> Option<usize> {
        self.rows.as_ref().map_or(Some(value), |rows| rows[value])
    }

    fn children(&self) -> Vec<Self> {
        let rows = || (0..self.array.len()).map(|value| self.row(value).filter(|_| self.array.is_valid(value)));
        if let Some(lists) = self.array.as_list_opt::<i32>() {
            let rows = rows().zip(lists.offsets().lengths()).flat_map(|(row, length)| std::iter::repeat_n(row, length));
            return vec![Self {
                column: &self.column.children[0],
                array: lists.values(),
                path: self.path.clone(),
                rows: Some(rows.collect()),
            }];
        }
        let fields = self
            .column
            .children
            .iter()
            .zip(self.array.as_struct_opt().into_iter().flat_map(|structs| structs.columns()));
        let field = |(column, array): (&'a Column, &'a arrow::array::ArrayRef)| Self {
            column,
            array,
            path: [&self.path[..], &[&column.name]].concat(),
            rows: Some(rows().collect()),
        };
        fields.map(field).collect()
    }
}

impl Reader<'_> {
    pub(crate) fn check_values(&self, position: usize, typed: &Typed, block: &mut Block) -> Result<()> {
        let (column, Block { tally, lines, .. }) = (&self.contract.columns[position], block);
        for refused in &typed.misfits {
            let Some((written, misfit)) = &refused.example else {
                tally.count(Kind::Misfit(position), 1);
                continue;
            };
            if misfit == json::TOO_MANY_VALUES {
                let crowded = json::too_many_values().in_file(&self.file.name).on_line(lines[refused.row]);
                tally.note(Kind::Unreadable(Check::Limit), || crowded.in_column(&column.name));
                continue;
            }
            let problem = within(misfit, refused.path.iter().rev().map(String::as_str));
            tally.note(Kind::Misfit(position), || {
                let finding = |problem| self.finding(Check::Contract, lines[refused.row], problem);
                match written.as_str() {
                    // A merged cell or a formula without a result has nothing to quote.
                    "" if self.is_sheet() => finding(format!("this cell {problem}")).in_column(&column.name),
                    _ => finding(problem).of_cell(&column.name, written),
                }
            });
        }
        let was_refused = |row| typed.misfits.binary_search_by_key(&row, |refused| refused.row).is_ok();
        for (number, part) in Part::all(column, &typed.array).iter().enumerate() {
            let (array, longest) = (part.array, self.limits.cell_size);
            let breach = |row: usize, problem: &str| {
                self.finding(Check::Contract, lines[row], within(problem, part.path.iter().copied()))
            };
            if part.column.required && array.null_count() > 0 {
                let problem = if number == 0 { "has no value, and one is required" } else { "lacks a required value" };
                for row in (0..array.len()).filter(|&value| array.is_null(value)).filter_map(|value| part.row(value)) {
                    if !was_refused(row) {
                        tally.note(Kind::Required(position), || breach(row, problem).in_column(&column.name));
                    }
                }
            }
            if array.get_buffer_memory_size() as u64 > longest {
                each_cell(array, |value, cell| {
                    let length = match cell {
                        Cell::Text(text) => text.len(),
                        Cell::Bytes(bytes) => bytes.len(),
                        _ => 0,
                    };
                    if let Some(row) = part.row(value).filter(|_| length as u64 > longest) {
                        let overlong =
                            limit("cell_size", format!("this value is longer than {}", bytesize::ByteSize(longest)));
                        tally.note(Kind::Unreadable(Check::Limit), || {
                            overlong.in_file(&self.file.name).on_line(lines[row]).in_column(&column.name)
                        });
                    }
                })?;
            }
            let mut undecided = None;
            let mut note = |rule: usize, value: usize, problem: &str, masked: Option<&str>| {
                if let Some(row) = part.row(value) {
                    tally.note(Kind::Constraint(position, number, rule), || {
                        quote(breach(row, problem), column, part.column, array, value).masked_as(masked)
                    });
                }
            };
            for (rule, constraint) in part.column.constraints.iter().enumerate() {
                if constraint.is_met_by_extremes(array) {
                    continue;
                }
                if let Some(texts) = array.as_string_opt::<i32>().filter(|_| constraint.is_costly()) {
                    // A column of codes has few, so each is judged about once in a block.
                    let mut verdicts = Recent::new(texts.len().min(1024));
                    for value in (0..texts.len()).filter(|value| texts.is_valid(*value)) {
                        let judge = || match constraint.judge(texts.value(value)) {
                            Ok(true) => HOLDS,
                            Ok(false) => BREACHED,
                            Err(OverBudget) => UNDECIDED,
                        };
                        match verdicts.or_ask_about(texts, value, judge) {
                            BREACHED => note(rule, value, &constraint.breach, constraint.masked_breach()),
                            // Each further value could cost a whole budget too.
                            UNDECIDED if part.row(value).is_some() => {
                                undecided = Some(value);
                                break;
                            }
                            _ => {}
                        }
                    }
                    continue;
                }
                each_cell(array, |value, cell| {
                    if !constraint.holds(cell) {
                        note(rule, value, &constraint.breach, constraint.masked_breach());
                    }
                })?;
            }
            for value in
                (0..if part.column.kind.is_nested() { array.len() } else { 0 }).filter(|&value| array.is_valid(value))
            {
                part.column.shape_breach(array, value)?.iter().for_each(|problem| note(0, value, problem, None));
            }
            if let Some(value) = undecided
                && let Some(row) = part.row(value)
            {
                tally.note(Kind::OverBudget, || quote(self.over_budget(lines[row]), column, part.column, array, value));
            }
        }
        Ok(())
    }

    /// It continues a sentence that begins with the value.
    pub(crate) fn over_budget(&self, line: u64) -> Finding {
        self.finding(Check::Limit, line, "takes too many steps to match against its pattern")
            .hint("correct the value, or have the pattern written without look-ahead, look-behind and back-references")
    }

    /// For formats that are not JSON: each row, as the JSON that it stands for.
    pub fn check_records(&self, columns: &[Typed], block: &mut Block) -> Result<()> {
        let Some(schema) = &self.contract.record_schema else { return Ok(()) };
        let was_refused =
            |row| columns.iter().any(|typed| typed.misfits.binary_search_by_key(&row, |refused| refused.row).is_ok());
        for (row, line) in block.lines.iter().enumerate().filter(|(row, _)| !was_refused(*row)) {
            let cells = self
                .contract
                .columns
                .iter()
                .zip(columns)
                .filter(|(column, _)| ![DELIVERY_COLUMN, RECORD_COLUMN].contains(&&*column.name));
            let present = cells.filter(|(column, typed)| typed.array.is_valid(row) || column.is_kept_as_null);
            let record = present.map(|(column, typed)| Ok((column.name.clone(), json_of(column, &typed.array, row)?)));
            self.check_record(schema, Some(record.collect::<Result<_>>()?), *line, &mut block.tally);
        }
        Ok(())
    }

    /// `record` is `None` if it is beyond what the validator can hold.
    pub fn check_record(&self, schema: &JsonSchema, record: Option<Value>, line: u64, tally: &mut Tally) {
        if tally.is_over_budget() {
            return;
        }
        let Some(record) = record else {
            let problem = "this record has a number too large, or is nested too deeply, to be held to the schema";
            return tally.note(Kind::Keys, || self.finding(Check::Contract, line, problem));
        };
        // The schema knows a property by its exact name, and would skip the rules of one that is spelt otherwise.
        let keys = record.as_object().into_iter().flat_map(|record| record.iter());
        for (key, value) in keys {
            let is_exact = self.contract.column(key).is_some_and(|column| has_exact_keys(column, value));
            if let Some(position) = column_named(&self.contract.columns, key).filter(|_| !is_exact) {
                let problem = "a key is not spelt exactly as in the schema";
                tally.note(Kind::Keys, || {
                    self.finding(Check::Contract, line, problem).in_column(&self.contract.columns[position].name)
                });
            }
        }
        for breach in schema.breaches(&record) {
            if breach.is_over_budget {
                let finding = match breach.path.first().and_then(|name| self.contract.column(name)) {
                    Some(column) => {
                        self.over_budget(line).in_column(&column.name).quoting(breach.value, vec![column.name.clone()])
                    }
                    None => self.over_budget(line),
                };
                return tally.note(Kind::OverBudget, || finding);
            }
            tally.note(Kind::Keyword(Digest::of(&breach.keyword)), || {
                match breach.path.first().and_then(|name| self.contract.column(name)) {
                    Some(column) => self
                        .finding(Check::Contract, line, breach.problem)
                        .in_column(&column.name)
                        .quoting(breach.value, vec![column.name.clone()]),
                    None => self.finding(Check::Contract, line, format!("this record {}", breach.problem)),
                }
            });
        }
    }
}

fn has_exact_keys(column: &Column, value: &Value) -> bool {
    match (column.kind, value) {
        (ColumnType::Struct, Value::Object(members)) => members.iter().all(|(key, value)| {
            column_named(&column.children, key)
                .map(|position| &column.children[position])
                .is_none_or(|field| field.name == *key && has_exact_keys(field, value))
        }),
        (ColumnType::Map, Value::Object(members)) => {
            members.values().all(|value| has_exact_keys(&column.children[0].children[1], value))
        }
        (ColumnType::List, Value::Array(items)) => items.iter().all(|item| has_exact_keys(&column.children[0], item)),
        _ => true,
    }
}

/// `part` is the column itself, or the field of it that `array` holds.
pub fn quote(finding: Finding, column: &Column, part: &Column, array: &dyn Array, row: usize) -> Finding {
    finding.of_cell(&column.name, &show_value(part, array, row).ok().flatten().unwrap_or_default())
}

fn within<'a>(problem: &str, path: impl Iterator<Item = &'a str>) -> String {
    match Vec::from_iter(path).join(".") {
        path if path.is_empty() => problem.to_owned(),
        path => format!("{problem} (in {path})"),
    }
}
