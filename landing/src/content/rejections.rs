//! The rows that are set aside because they break a constraint.
//!
//! The inspector sets aside each row that is wrong by itself. Whether a row breaks a key or a
//! relationship is known only once all rows are written, so those rows are listed by a query, and
//! the files are then read again without them.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use icelock_base::{
    Check, Finding, MAX_REJECTED_ROWS, Reason, RejectedRow, Report, Result, Severity, text,
};
use icelock_contracts::Contract;
use icelock_lakehouse::{QueryFailure, Rows};
use icelock_ledger::RequestId;
use icelock_site::Mode;
use icelock_validators::Landmarks;

use super::keys::key_aliases;
use super::{Delivered, QueryPurpose};

/// The rows of one table that were set aside.
#[derive(Default, Clone)]
pub struct Rejected {
    /// The rows that the inspector set aside, which have no record number.
    unnumbered: Vec<RejectedRow>,
    numbered: BTreeMap<u64, Vec<Reason>>,
    /// The errors that these rows would otherwise have been.
    findings: Vec<Finding>,
}

/// A query for all the delivered rows that break a key or a relationship.
pub(super) struct BreachSearch<'a> {
    /// A query with the key's columns under their aliases, and with `record`, which is null in a
    /// row that was not delivered.
    pub source: &'a str,
    /// The rows that `source` knows as `published`.
    pub published: Option<&'a Rows>,
    pub columns: &'a [usize],
    /// The condition on `delivered_rows` and `all_rows`, which count the rows that have one key.
    pub condition: &'a str,
    pub problem: String,
}

impl Rejected {
    pub fn by_inspector(rejections: icelock_validators::Rejections) -> Self {
        Self {
            unnumbered: rejections.rows,
            numbered: BTreeMap::new(),
            findings: rejections.findings,
        }
    }

    pub fn count(&self) -> u64 {
        (self.unnumbered.len() + self.numbered.len()) as u64
    }

    pub fn records(&self) -> BTreeSet<u64> {
        self.numbered.keys().copied().collect()
    }

    pub fn extend(&mut self, more: Self) {
        self.unnumbered.extend(more.unnumbered);
        self.numbered.extend(more.numbered);
        self.findings.extend(more.findings);
    }

    /// Adds the records that lack the required values at these positions.
    pub fn add_incomplete(
        &mut self,
        incomplete: BTreeMap<u64, Vec<usize>>,
        contract: &Contract,
        landmarks: &Landmarks,
    ) {
        let mut findings = Vec::new();
        for (record, positions) in incomplete {
            for column in contract.names(&positions) {
                let finding = Finding::error(Check::Contract, "a required value is missing")
                    .in_column(column);
                self.numbered
                    .entry(record)
                    .or_default()
                    .push(Reason::from(&finding));
                findings.push(super::locate(landmarks, finding, record));
            }
        }
        self.findings.extend(Finding::first_few(findings));
    }

    /// Adds the records whose key an erasure has blocked.
    pub fn add_blocked(&mut self, blocked: BTreeMap<u64, RequestId>, landmarks: &Landmarks) {
        let mut findings = Vec::new();
        for (record, erasure) in blocked {
            let finding = Finding::error(
                Check::Contract,
                format!("this row has a key that {erasure} erased and blocked"),
            )
            .hint(format!(
                "have the sender leave it out, and run `icelock erase` again to delete this file; \
                 `icelock unblock {erasure}` asks to let the key in"
            ));
            self.numbered
                .entry(record)
                .or_default()
                .push(Reason::from(&finding));
            findings.push(super::locate(landmarks, finding, record));
        }
        self.findings.extend(Finding::first_few(findings));
    }

    /// Records these rows as errors, since they cannot be set aside.
    pub fn report_as_errors(&self, report: &mut Report) {
        self.report(
            "rows that break a constraint",
            self.findings.clone(),
            report,
        );
    }

    /// Records these rows as set aside, from a table that has `kept` other rows.
    pub fn report_as_set_aside(&self, kept: u64, mode: Mode, report: &mut Report) {
        if self.count() == 0 {
            return;
        }
        let delivered = text::counted(kept + self.count(), "row");
        let detail = format!("{} of {delivered} set aside", text::thousands(self.count()));
        let consequence = match mode {
            Mode::Append => {
                "they will not be published; the sender can correct them, and send them in \
                 another delivery"
            }
            Mode::Upsert => {
                "they will not be published, so their keys stay as an earlier change left them"
            }
            Mode::ReplacePartitions => {
                "they will not be published, so a partition that has other delivered rows loses \
                 them, and one that has none stays as it is"
            }
            Mode::Replace => {
                "they will not be published, so any version of them that main has now is removed"
            }
        };
        let summary = Finding::warning(
            Check::Contract,
            format!("{detail} for breaking a constraint"),
        )
        .hint(consequence);
        let examples = self.findings.iter().map(|finding| Finding {
            severity: Severity::Warning,
            hint: None,
            ..finding.clone()
        });
        self.report(
            &detail,
            std::iter::once(summary).chain(examples).collect(),
            report,
        );
    }

    /// Returns every row with its place, in the order of the files' names and lines.
    pub fn into_list(self, landmarks: &Landmarks) -> Vec<RejectedRow> {
        let mut rows = self.unnumbered;
        for (record, reasons) in self.numbered {
            rows.push(RejectedRow {
                file: landmarks.file_of(record).unwrap_or_default().to_owned(),
                line: landmarks.locate(record).map(|(_, line)| line),
                record: Some(record),
                reasons,
            });
        }
        rows.sort_by(|one, other| (&one.file, one.line).cmp(&(&other.file, other.line)));
        rows
    }

    fn report(&self, detail: &str, mut findings: Vec<Finding>, report: &mut Report) {
        findings.sort_by_key(|finding| finding.check);
        for run in findings.chunk_by(|one, other| one.check == other.check) {
            report.record_check(run[0].check, detail, run.to_vec());
        }
    }
}

impl Delivered<'_> {
    /// Lists the rows behind these findings, if the delivery may have rows set aside. If the query
    /// does not finish, the findings stay errors.
    pub(super) fn list_breaches(
        &self,
        search: BreachSearch<'_>,
        findings: &[Finding],
    ) -> Result<()> {
        let Some(breaches) = self.breaches else {
            return Ok(());
        };
        if !findings.iter().any(Finding::is_error) {
            return Ok(());
        }

        let mut sql = (self.sql)(QueryPurpose::Keys)?;
        sql.register("delivered", &self.rows)?;
        if let Some(published) = search.published {
            sql.register("published", published)?;
        }
        let BreachSearch {
            source, condition, ..
        } = search;
        let aliases = key_aliases(search.columns.len());
        let query = format!(
            "SELECT record FROM (
                 SELECT record,
                     count(record) OVER (PARTITION BY {aliases}) AS delivered_rows,
                     count(*) OVER (PARTITION BY {aliases}) AS all_rows
                 FROM ({source})
             ) WHERE record IS NOT NULL AND {condition} LIMIT {}",
            MAX_REJECTED_ROWS + 1
        );
        let mut records = Vec::new();
        let outcome = sql.run(&query, |batch| {
            let numbers = batch.column(0).as_primitive::<Int64Type>();
            records.extend(numbers.values().iter().map(|record| record.unsigned_abs()));
            Ok(())
        });
        match outcome {
            Ok(()) => {}
            Err(QueryFailure::Query(_)) => return Ok(()),
            Err(QueryFailure::Internal(error)) => return Err(error),
        }

        let column = text::list(self.contract.names(search.columns));
        let reason = Reason {
            column: Some(column),
            problem: search.problem,
            masked_problem: None,
        };
        let mut breaches = breaches.borrow_mut();
        let known = breaches.count();
        for record in records {
            let reasons = breaches.numbered.entry(record).or_default();
            if !reasons
                .iter()
                .any(|earlier| earlier.column == reason.column)
            {
                reasons.push(reason.clone());
            }
        }
        // A contract often states its key twice, and the same rows need no second report.
        if breaches.count() > known {
            breaches.findings.extend_from_slice(findings);
        }
        Ok(())
    }
}
