//! The checks on what files contain. The site and a sender's `icelock check` run this same code.

mod fingerprints;
mod keys;
mod queries;
mod references;
mod whole_table;

use arrow::array::RecordBatch;
use icelock_base::{Check, Digest, Finding, Report, Result, text};
use icelock_contracts::{Contract, Measure};
use icelock_lakehouse::{Correction, DataWriter, Rows, Sql, Table, Written};
use icelock_ledger::Staging;
use icelock_site::Mode;
use icelock_validators::{InputFile, Inspector, Landmarks, limit};

use self::fingerprints::Fingerprints;
use self::keys::KeyChecker;
pub use self::queries::require_sound_queries;
pub use self::references::Referenced;

/// A function that starts a query session. It is called only when a query must run, so a contract
/// that needs none does not pay for a session.
pub type NewSql<'a> = &'a dyn Fn(QueryPurpose) -> Result<Sql>;

/// What a query session is for, which decides its engine.
#[derive(Clone, Copy)]
pub enum QueryPurpose {
    /// Our own queries on keys, which always run in the built-in engine.
    Keys,
    /// A contract's SQL rules, which run in the engine that the site has chosen.
    Rules,
}

/// Everything that is needed to check the content of one delivery.
pub struct ContentChecker<'a> {
    pub contract: &'a Contract,
    pub mode: Mode,
    pub table: &'a Table,
    /// The other end of each of the contract's relationships. This is `None` on the sender's side,
    /// where the checks that depend on the site's tables are listed as not run.
    pub referenced: Option<&'a [Referenced]>,
    /// The delivery's id, which is written into each of its rows.
    pub delivery: &'a str,
    /// The folder under the table's `data/` in which the data files are written.
    pub folder: &'a str,
    pub inspector: Inspector<'a>,
    pub sql: NewSql<'a>,
}

/// The result of checking a delivery's content, apart from the findings.
#[derive(Default)]
pub struct Outcome {
    /// This is `None` if a check failed.
    pub passed: Option<Passed>,
    /// The number of rows, if they could all be read.
    pub rows: Option<u64>,
    pub landmarks: Landmarks,
    pub sandboxed: bool,
    /// The name of the second scanner and the digest of its rules, if ClamAV was used.
    pub clamav: Option<(String, Digest)>,
}

/// What a delivery that passed every check on its content has become.
pub enum Passed {
    /// Data files that no snapshot lists yet, and what they would do to main if the delivery is a
    /// correction.
    Rows(Written, Option<Box<Correction>>),
    /// A whole table from another site.
    Table { site: String, staging: Box<Staging> },
}

/// A delivery's typed rows, for the checks that need all of them at once.
#[derive(Clone)]
struct Delivered<'a> {
    contract: &'a Contract,
    rows: Rows,
    count: u64,
    /// The delivered rows that main gains. In a correction, these are only the new and the changed
    /// ones.
    fresh: Rows,
    /// The rows of main that stay. This is `None` if main is not available or not needed.
    main: Option<Rows>,
    landmarks: &'a Landmarks,
    sql: NewSql<'a>,
}

impl ContentChecker<'_> {
    /// Scans and reads the files, checks their rows, and writes the rows as data files. `observe`
    /// is given each batch of rows.
    pub fn check(
        &self,
        files: &[InputFile],
        stated_rows: Option<u64>,
        report: &mut Report,
        mut observe: impl FnMut(&RecordBatch) -> Result<()>,
    ) -> Result<Outcome> {
        require_sound_queries(self.contract, self.table, self.sql)?;

        // The inspector checks each row by itself. Meanwhile, the rows are written and their keys
        // are hashed.
        let max_partitions = self.inspector.settings.limits.partitions;
        let mut writer = DataWriter::new(
            self.table,
            self.folder,
            self.inspector.scratch,
            max_partitions,
        )?;
        let mut fingerprints = Fingerprints::new(self.contract, self.inspector.scratch);
        let inspection = self
            .inspector
            .inspect(files, Some(self.contract), |batch| {
                observe(&batch)?;
                fingerprints.add(&batch)?;
                writer.write(&batch, self.delivery)
            })?;
        report.extend(inspection.report);

        let mut outcome = Outcome {
            passed: None,
            rows: inspection.rows,
            sandboxed: inspection.sandboxed,
            clamav: inspection.clamav,
            landmarks: Landmarks::default(),
        };
        let Some(row_count) = inspection.rows else {
            self.record_skipped_checks(report);
            return Ok(outcome);
        };
        let Some(written) = writer.finish()? else {
            let problem = format!(
                "the rows fall into more than {}",
                text::counted(max_partitions, "partition")
            );
            report.fail("partitions", limit("partitions", problem));
            self.record_skipped_checks(report);
            return Ok(outcome);
        };
        check_row_count(row_count, stated_rows, report);

        // The remaining checks need all the rows at once, and read them from the files that were
        // just written.
        let correction = self.plan_correction(&written)?;
        let rows = self.table.written_rows(&written)?;
        let mut delivered = Delivered::new(
            self.contract,
            rows,
            row_count,
            &inspection.landmarks,
            self.sql,
        );
        if self.referenced.is_some() && needs_main(self.contract) {
            delivered.attach_main(self.table, correction.as_ref())?;
        }
        delivered.check_keys(fingerprints, report)?;
        self.check_rules(&delivered, report)?;

        outcome.landmarks = inspection.landmarks.abridged();
        if !report.has_errors() {
            outcome.passed = Some(Passed::Rows(written, correction.map(Box::new)));
        }
        Ok(outcome)
    }

    /// Works out what the written rows would do to main. Returns `None` if the feed only appends.
    fn plan_correction(&self, written: &Written) -> Result<Option<Correction>> {
        if self.mode == Mode::Append {
            return Ok(None);
        }
        let key = self.contract.names(&self.contract.primary_key);
        let correction = self.table.correct(
            written,
            self.mode,
            &key,
            self.inspector.scratch,
            self.inspector.monitor,
        )?;
        Ok(Some(correction))
    }

    /// Checks the relationships and the SQL rules, and passes the rules in prose on to the
    /// reviewer.
    fn check_rules(&self, delivered: &Delivered<'_>, report: &mut Report) -> Result<()> {
        references::check(delivered, &self.table.name, self.referenced, report)?;
        queries::check(delivered, |_| true, report)?;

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

    /// Lists as not run the checks that need all the rows.
    fn record_skipped_checks(&self, report: &mut Report) {
        let reason = "not every row could be read";
        if !self.contract.primary_key.is_empty() {
            report.not_run(Check::Contract, format!("primary key: {reason}"));
        }
        for rule in &self.contract.quality {
            if matches!(
                rule.measure,
                Measure::Duplicates { .. } | Measure::Sql { .. }
            ) {
                report.not_run(Check::Quality, format!("{}: {reason}", rule.name));
            }
        }
    }
}

/// Repeats the checks whose result depends on main.
pub fn recheck_against_main(
    contract: &Contract,
    table: &Table,
    written: &Written,
    correction: Option<&Correction>,
    sql: NewSql<'_>,
) -> Result<Vec<Finding>> {
    if !needs_main(contract) {
        return Ok(Vec::new());
    }

    let landmarks = Landmarks::default();
    let mut delivered = Delivered::new(
        contract,
        table.written_rows(written)?,
        written.rows,
        &landmarks,
        sql,
    );
    delivered.attach_main(table, correction)?;

    let mut report = Report::default();
    delivered.check_keys_against_main(&mut report)?;
    queries::check(&delivered, queries::reads_table, &mut report)?;
    Ok(report.findings)
}

/// Checks the relationships again, because the rows that they refer to may have gone.
pub fn recheck_relationships(
    contract: &Contract,
    table: &Table,
    written: &Written,
    referenced: &[Referenced],
    sql: NewSql<'_>,
) -> Result<Vec<Finding>> {
    let landmarks = Landmarks::default();
    let delivered = Delivered::new(
        contract,
        table.written_rows(written)?,
        written.rows,
        &landmarks,
        sql,
    );

    let mut report = Report::default();
    references::check(&delivered, &table.name, Some(referenced), &mut report)?;
    Ok(report.findings)
}

/// Returns whether any of a contract's checks reads main: a unique key, or a SQL rule that uses
/// `{table}`.
fn needs_main(contract: &Contract) -> bool {
    let reads_table = |measure: &Measure| matches!(measure, Measure::Sql { query } if queries::reads_table(query));
    !keys::unique_keys(contract).is_empty()
        || contract
            .quality
            .iter()
            .any(|rule| reads_table(&rule.measure))
}

/// Compares the number of rows with the one that the manifest states, and warns about a delivery
/// without rows.
fn check_row_count(rows: u64, stated: Option<u64>, report: &mut Report) {
    if let Some(stated) = stated {
        let stated_text = text::counted(stated, "row");
        let mut findings = Vec::new();
        if stated != rows {
            let problem = format!(
                "the manifest states {stated_text}, and the files hold {}",
                text::thousands(rows)
            );
            let hint =
                "correct `# Rows:`, which does not count header lines, or send the missing rows";
            findings.push(Finding::error(Check::Checksum, problem).hint(hint));
        }
        report.record_check(
            Check::Checksum,
            format!("the manifest's count of {stated_text}"),
            findings,
        );
    }

    if rows == 0 {
        report.record_check(
            Check::Contract,
            "rows",
            [Finding::warning(
                Check::Contract,
                "the delivery has no rows",
            )],
        );
    }
}

impl<'a> Delivered<'a> {
    fn new(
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
            main: None,
            landmarks,
            sql,
        }
    }

    /// Makes main available to the checks, as it would be after `correction`.
    fn attach_main(&mut self, table: &Table, correction: Option<&Correction>) -> Result<()> {
        match correction {
            Some(correction) => {
                self.main = Some(correction.kept.clone());
                self.fresh = correction.fresh.clone();
            }
            None => self.main = Some(table.rows(table.main())?),
        }
        Ok(())
    }

    /// Checks the keys within the delivery and against main. `fingerprints` saves the query for a
    /// key that it proves distinct.
    fn check_keys(&self, fingerprints: Fingerprints<'_>, report: &mut Report) -> Result<()> {
        let mut checker = KeyChecker::new(self);
        checker.assume_distinct(fingerprints.into_distinct_keys()?);
        checker.check_within_delivery(report)?;
        self.check_keys_against_main(report)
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

    /// Gives a finding the file and line of a record, or its number if those are unknown.
    fn locate(&self, finding: Finding, record: u64) -> Finding {
        match self.landmarks.locate(record) {
            Some((file, line)) => finding.in_file(file).on_line(line),
            None => Finding {
                problem: format!("{} (record {record})", finding.problem),
                ..finding
            },
        }
    }
}
