//! The checks that need all of a table's delivered rows at once. They read the rows from the data
//! files that were written.

use std::cell::RefCell;

use icelock_base::{Check, Report, Result};
use icelock_contracts::{Contract, Measure};
use icelock_lakehouse::{Correction, Rows, Table};
use icelock_ledger::Upsert;
use icelock_validators::Landmarks;

use super::keys::{self, KeyChecker};
use super::queries::{self, Rules};
use super::rejections::Rejected;
use super::{Linked, NewSql, references};

/// A delivery's typed rows for one table.
#[derive(Clone)]
pub struct Delivered<'a> {
    pub(super) contract: &'a Contract,
    /// The delivered rows. Of a stream of changes, these are only the ones that main gains.
    pub(super) rows: Rows,
    pub(super) count: u64,
    /// Every row of a stream of changes, with its deletions and its superseded rows.
    pub(super) changes: Option<Rows>,
    /// The delivered rows that main gains. In a correction, these are only the new and the changed
    /// ones.
    pub(super) fresh: Rows,
    /// The columns in which the fresh rows have main's values, because their files lack them.
    pub(super) kept_columns: Vec<String>,
    /// The rows of main that stay. This is `None` if main is not available or not needed.
    pub(super) main: Option<Rows>,
    /// This is `None` on the sender's side, where the checks that depend on the site's tables are
    /// listed as not run.
    pub linked: Option<Linked<'a>>,
    /// The sorted sets of columns in which no value repeats, and that so need no query.
    pub(super) distinct_keys: &'a [Vec<usize>],
    /// Where the rows that break a key or a relationship are listed, if they may be set aside.
    pub(super) breaches: Option<&'a RefCell<Rejected>>,
    pub(super) landmarks: &'a Landmarks,
    pub(super) sql: NewSql<'a>,
}

impl<'a> Delivered<'a> {
    pub fn new(
        contract: &'a Contract,
        rows: Rows,
        count: u64,
        landmarks: &'a Landmarks,
        sql: NewSql<'a>,
    ) -> Self {
        Self {
            contract,
            fresh: rows.clone(),
            rows,
            count,
            changes: None,
            kept_columns: Vec::new(),
            main: None,
            linked: None,
            distinct_keys: &[],
            breaches: None,
            landmarks,
            sql,
        }
    }

    /// Makes main available to the checks, as it would be after `correction`.
    pub fn attach_main(
        &mut self,
        table: &Table,
        correction: Option<&Correction>,
        upsert: Option<&Upsert>,
    ) -> Result<()> {
        let Some(correction) = correction else {
            if self.needs_main() {
                self.main = Some(table.rows(table.main())?);
            }
            return Ok(());
        };
        self.main = Some(correction.kept.clone());
        self.fresh = correction.fresh.clone();
        let Some(upsert) = upsert else {
            return Ok(());
        };
        self.kept_columns = table.columns();
        self.kept_columns.retain(|column| {
            table
                .field_id(column)
                .is_some_and(|id| upsert.kept_columns.contains(&id))
        });

        // A stream of changes can remove keys, or have one key twice.
        if upsert.delete_when.is_some() || upsert.order_by.is_some() {
            self.changes = Some(std::mem::replace(&mut self.rows, correction.fresh.clone()));
            self.count = correction.effect.added + correction.effect.changed;
        }
        Ok(())
    }

    /// Checks the keys and the relationships. `order_column` tells apart the changes to one key.
    pub(super) fn check_constraints(
        &self,
        order_column: Option<usize>,
        report: &mut Report,
    ) -> Result<()> {
        if let Some(changes) = &self.changes {
            let all = Self {
                rows: changes.clone(),
                ..self.clone()
            };
            let mut columns = self.contract.primary_key.clone();
            columns.extend(order_column);
            let term = if order_column.is_some() {
                "primary key and order"
            } else {
                "primary key"
            };
            KeyChecker::new(&all).check_unique(term, &columns, report)?;
        }
        KeyChecker::new(self).check_within_delivery(report)?;
        self.check_keys_against_main(report)?;
        references::check(self, report)
    }

    /// Runs the SQL rules, and passes the rules in prose on to the reviewer.
    pub(super) fn check_rules(&self, report: &mut Report) -> Result<()> {
        queries::check(self, Rules::All, report)?;
        for rule in &self.contract.quality {
            if let Measure::Text { description } = &rule.measure {
                let finding = rule.finding(format!(
                    "rule {} is for you to judge: {description}",
                    rule.name
                ));
                report.record_check(
                    Check::Quality,
                    format!("{}: prose, for the reviewer", rule.name),
                    [finding],
                );
            }
        }
        Ok(())
    }

    /// Repeats the checks whose result depends on main alone.
    pub fn recheck_against_main(&self, report: &mut Report) -> Result<()> {
        self.check_keys_against_main(report)?;
        queries::check(self, Rules::OnMain, report)
    }

    /// Repeats the checks whose result depends on the linked tables.
    pub fn recheck_links(&self, report: &mut Report) -> Result<()> {
        references::check(self, report)?;
        queries::check(self, Rules::OnOtherTables, report)
    }

    /// Compares only the fresh rows with main, because a row that a correction leaves unchanged is
    /// on main already.
    fn check_keys_against_main(&self, report: &mut Report) -> Result<()> {
        let only_fresh = Self {
            rows: self.fresh.clone(),
            ..self.clone()
        };
        KeyChecker::new(&only_fresh).check_against_main(report)
    }

    /// Returns whether any of the contract's checks reads main: a unique key, or a SQL rule that
    /// uses `{table}`.
    fn needs_main(&self) -> bool {
        let reads_table = |measure: &Measure| matches!(measure, Measure::Sql { query } if queries::reads_table(query));
        !keys::unique_keys(self.contract).is_empty()
            || self
                .contract
                .quality
                .iter()
                .any(|rule| reads_table(&rule.measure))
    }
}
