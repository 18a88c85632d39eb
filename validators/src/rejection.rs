//! Setting aside the rows that break a constraint, where the feed allows that.

use std::collections::BTreeMap;

use arrow::array::BooleanArray;
use icelock_base::{Context, Finding, Reason, RejectedRow, Result};
use icelock_contracts::{Measure, each_cell};

use crate::block::{Block, Reader};
use crate::builder::TypedColumn;
use crate::tally::{Kind, Tally};

impl Reader<'_> {
    /// Notes that a row of the block breaks a constraint. That is an error, unless such rows are
    /// set aside.
    #[inline]
    pub fn note_breach(
        &self,
        tally: &mut Tally,
        kind: Kind,
        row: usize,
        describe: impl FnOnce() -> Finding,
    ) {
        if self.contract.leniency.sets_rows_aside {
            tally.note_rejection(kind, row, describe());
        } else {
            tally.note(kind, describe);
        }
    }

    /// Returns whether the rows that count towards the quality rule of this number are set aside.
    pub fn sets_aside_for_rule(&self, number: usize) -> bool {
        self.contract.leniency.sets_rows_aside && self.contract.quality[number].allows_no_breach()
    }

    /// Notes each row that lacks a value which a quality rule demands of every row.
    pub fn note_missing_values(
        &self,
        number: usize,
        typed: &TypedColumn,
        block: &mut Block,
    ) -> Result<()> {
        let rule = &self.contract.quality[number];
        let mut is_missing =
            Vec::from_iter((0..block.lines.len()).map(|row| typed.array.is_null(row)));
        if let Measure::Missing { values, .. } = &rule.measure {
            each_cell(&typed.array, |row, cell| {
                is_missing[row] = values.contains(cell)
            })?;
        }
        // A misfit is stored as a null, and has its own reason.
        for misfit in &typed.misfits {
            is_missing[misfit.row] = false;
        }
        for row in (0..is_missing.len()).filter(|row| is_missing[*row]) {
            let finding = rule.finding(format!(
                "has no value, which the rule {} demands",
                rule.name
            ));
            let finding = finding.in_file(&self.file.name).on_line(block.lines[row]);
            block.tally.note_rejection(Kind::Rule(number), row, finding);
        }
        Ok(())
    }

    /// Takes the rows that have a breach out of the block, and lists them in its tally.
    pub fn set_rows_aside(&self, columns: &mut [TypedColumn], block: &mut Block) -> Result<()> {
        let mut reasons_by_row = BTreeMap::<usize, Vec<Reason>>::new();
        for (row, reason) in block.tally.take_reasons() {
            let reasons = reasons_by_row.entry(row).or_default();
            if !reasons.contains(&reason) {
                reasons.push(reason);
            }
        }
        if reasons_by_row.is_empty() {
            return Ok(());
        }

        let is_kept =
            Vec::from_iter((0..block.lines.len()).map(|row| !reasons_by_row.contains_key(&row)));
        for (row, reasons) in reasons_by_row {
            block.tally.rejected.push(RejectedRow {
                file: self.file.name.clone(),
                line: Some(block.lines[row]),
                record: None,
                reasons,
            });
        }
        let lines = block
            .lines
            .iter()
            .zip(&is_kept)
            .filter(|(_, is_kept)| **is_kept);
        block.lines = lines.map(|(line, _)| *line).collect();
        let mask = BooleanArray::from(is_kept);
        for typed in columns {
            typed.array =
                arrow::compute::filter(&typed.array, &mask).or_fault("cannot set rows aside")?;
            typed.misfits.clear();
        }
        Ok(())
    }
}
