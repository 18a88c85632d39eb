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
use self::keys::Keys;
pub use self::queries::require_sound_queries;
pub use self::references::Referenced;

/// Starts a query session. Contracts that need none do not pay for one.
pub type NewSql<'a> = &'a dyn Fn(Querying) -> Result<Sql>;

/// Only a contract's own rules run in the engine that the site has chosen.
#[derive(Clone, Copy)]
pub enum Querying {
    Keys,
    Rules,
}

pub struct Content<'a> {
    pub contract: &'a Contract,
    pub mode: Mode,
    pub table: &'a Table,
    /// `None` on the sender's side, where what depends on the site's tables is listed as not run.
    pub referenced: Option<&'a [Referenced]>,
    pub delivery: &'a str,
    pub folder: &'a str,

    pub inspector: Inspector<'a>,
    pub sql: NewSql<'a>,
}

#[derive(Default)]
pub struct Outcome {
    /// This is `None` if a check failed.
    pub passed: Option<Passed>,
    pub rows: Option<u64>,
    pub landmarks: Landmarks,
    pub sandboxed: bool,
    pub clamav: Option<(String, Digest)>,
}

/// What a delivery that passed every check on its content has become.
pub enum Passed {
    Rows(Written, Option<Box<Correction>>),
    Table { site: String, staging: Box<Staging> },
}

/// A delivery's typed rows, for the checks that need all of them at once.
#[derive(Clone)]
struct Delivered<'a> {
    contract: &'a Contract,
    rows: Rows,
    count: u64,
    /// Those of them that main gains.
    fresh: Rows,
    /// What stays of it.
    main: Option<Rows>,
    landmarks: &'a Landmarks,
    sql: NewSql<'a>,
}

impl Content<'_> {
    pub fn check(
        &self,
        files: &[InputFile],
        stated_rows: Option<u64>,
        report: &mut Report,
        mut observe: impl FnMut(&RecordBatch) -> Result<()>,
    ) -> Result<Outcome> {
        require_sound_queries(self.contract, self.table, self.sql)?;
        let most_partitions = self.inspector.settings.limits.partitions;
        let mut writer = DataWriter::new(self.table, self.folder, self.inspector.scratch, most_partitions)?;
        let mut fingerprints = Fingerprints::new(self.contract, self.inspector.scratch);
        let inspection = self.inspector.inspect(files, Some(self.contract), |batch| {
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
        let Some(rows) = inspection.rows else {
            self.leave_unchecked(report);
            return Ok(outcome);
        };
        let Some(written) = writer.finish()? else {
            report.fail(
                "partitions",
                limit(
                    "partitions",
                    format!("the rows fall into more than {}", text::counted(most_partitions, "partition")),
                ),
            );
            self.leave_unchecked(report);
            return Ok(outcome);
        };
        check_row_count(rows, stated_rows, report);
        let (key, inspector) = (self.contract.names(&self.contract.primary_key), &self.inspector);
        let correct = || self.table.correct(&written, self.mode, &key, inspector.scratch, inspector.monitor);
        let correction = (self.mode != Mode::Append).then(correct).transpose()?;
        let mut delivered =
            Delivered::new(self.contract, self.table.written_rows(&written)?, rows, &inspection.landmarks, self.sql);
        if self.referenced.is_some() && needs_main(self.contract) {
            delivered = delivered.beside(self.table, correction.as_ref())?;
        }
        Keys::new(&delivered).knowing(fingerprints.distinct()?).check_within(report)?;
        delivered.check_keys_against_main(report)?;
        self.check_rules(&delivered, report)?;
        outcome.landmarks = inspection.landmarks.abridged();
        if !report.has_errors() {
            outcome.passed = Some(Passed::Rows(written, correction.map(Box::new)));
        }
        Ok(outcome)
    }

    /// The relationships, and the rules in SQL and in prose.
    fn check_rules(&self, delivered: &Delivered<'_>, report: &mut Report) -> Result<()> {
        references::check(delivered, &self.table.name, self.referenced, report)?;
        queries::check(delivered, |_| true, report)?;
        for rule in &self.contract.quality {
            if let Measure::Text { description } = &rule.measure {
                report.record_check(
                    Check::Quality,
                    format!("{}: prose, for the reviewer", rule.name),
                    [rule.finding(format!("rule {} is for you to judge: {description}", rule.name))],
                );
            }
        }
        Ok(())
    }

    fn leave_unchecked(&self, report: &mut Report) {
        let why = "not every row could be read";
        if !self.contract.primary_key.is_empty() {
            report.not_run(Check::Contract, format!("primary key: {why}"));
        }
        for rule in self
            .contract
            .quality
            .iter()
            .filter(|rule| matches!(rule.measure, Measure::Duplicates { .. } | Measure::Sql { .. }))
        {
            report.not_run(Check::Quality, format!("{}: {why}", rule.name));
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
    let (landmarks, mut report) = (Landmarks::default(), Report::default());
    let delivered = Delivered::new(contract, table.written_rows(written)?, written.rows, &landmarks, sql)
        .beside(table, correction)?;
    delivered.check_keys_against_main(&mut report)?;
    queries::check(&delivered, queries::reads_table, &mut report)?;
    Ok(report.findings)
}

/// Repeats the relationships, since the rows that they refer to may have gone.
pub fn recheck_relationships(
    contract: &Contract,
    table: &Table,
    written: &Written,
    referenced: &[Referenced],
    sql: NewSql<'_>,
) -> Result<Vec<Finding>> {
    let landmarks = Landmarks::default();
    let delivered = Delivered::new(contract, table.written_rows(written)?, written.rows, &landmarks, sql);
    let mut report = Report::default();
    references::check(&delivered, &table.name, Some(referenced), &mut report)?;
    Ok(report.findings)
}

fn needs_main(contract: &Contract) -> bool {
    let reads_table = |measure: &Measure| matches!(measure, Measure::Sql { query } if queries::reads_table(query));
    !keys::declared(contract).is_empty() || contract.quality.iter().any(|rule| reads_table(&rule.measure))
}

fn check_row_count(rows: u64, stated: Option<u64>, report: &mut Report) {
    if let Some(stated) = stated {
        let problem = format!(
            "the manifest states {}, and the files hold {}",
            text::counted(stated, "row"),
            text::thousands(rows)
        );
        let miscount = (stated != rows).then(|| {
            Finding::error(Check::Checksum, problem)
                .hint("correct `# Rows:`, which does not count header lines, or send the missing rows")
        });
        report.record_check(
            Check::Checksum,
            format!("the manifest's count of {}", text::counted(stated, "row")),
            miscount,
        );
    }
    if rows == 0 {
        report.record_check(Check::Contract, "rows", [Finding::warning(Check::Contract, "the delivery has no rows")]);
    }
}

impl<'a> Delivered<'a> {
    fn new(contract: &'a Contract, rows: Rows, count: u64, landmarks: &'a Landmarks, sql: NewSql<'a>) -> Self {
        Self { contract, fresh: rows.clone(), rows, count, main: None, landmarks, sql }
    }

    fn beside(self, table: &Table, correction: Option<&Correction>) -> Result<Self> {
        Ok(match correction {
            Some(Correction { kept, fresh, .. }) => Self { main: Some(kept.clone()), fresh: fresh.clone(), ..self },
            None => Self { main: Some(table.rows(table.main())?), ..self },
        })
    }

    fn check_keys_against_main(&self, report: &mut Report) -> Result<()> {
        Keys::new(&Self { rows: self.fresh.clone(), ..self.clone() }).check_against_main(report)
    }

    /// Gives a finding the file and line of a record, where those are known.
    fn locate(&self, finding: Finding, record: u64) -> Finding {
        match self.landmarks.locate(record) {
            Some((file, line)) => finding.in_file(file).on_line(line),
            None => Finding { problem: format!("{} (record {record})", finding.problem), ..finding },
        }
    }
}
