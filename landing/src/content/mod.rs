//! The checks on what files contain. The site and a sender's `icelock check` run this same code.

mod keys;
mod queries;
mod references;

use arrow::array::RecordBatch;

use icelock_contracts::{Contract, Measure};
use icelock_lakehouse::{DataWriter, Design, Rows, Sql, Table, Written};
use icelock_trust::{Check, Digest, Finding, Report, Result, text};
use icelock_validators::{InputFile, Inspector, Landmarks, limit};

use self::keys::Keys;
pub use self::queries::require_sound_queries;
pub use self::references::Referenced;

/// Starts a query session. Contracts that need none do not pay for one.
pub type NewSql<'a> = &'a dyn Fn() -> Result<Sql>;

pub struct Content<'a> {
    pub contract: &'a Contract,
    pub design: &'a Design,
    pub table: &'a Table,
    /// `None` on the sender's side, where what depends on the site's tables is listed as not run.
    pub referenced: Option<&'a [Referenced]>,
    pub delivery: &'a str,
    pub folder: &'a str,

    pub inspector: Inspector<'a>,
    pub sql: NewSql<'a>,
}

pub struct Outcome {
    pub checked: Option<Checked>,
    pub rows: Option<u64>,
    pub landmarks: Landmarks,
    pub sandboxed: bool,
    pub clamav: Option<(String, Digest)>,
}

/// Data files whose rows passed every check on content. Only these can be staged.
pub struct Checked(Written);

/// A delivery's typed rows, for the checks that need all of them at once.
struct Delivered<'a> {
    contract: &'a Contract,
    rows: Rows,
    count: u64,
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
        let mut writer = DataWriter::new(
            self.table,
            self.design,
            self.folder,
            self.delivery,
            self.inspector.scratch,
            most_partitions,
        )?;
        let inspection = self
            .inspector
            .inspect(files, Some(self.contract), |batch| observe(&batch).and_then(|()| writer.write(&batch)))?;
        report.extend(inspection.report);
        let mut outcome = Outcome {
            checked: None,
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
        let delivered = Delivered {
            contract: self.contract,
            rows: self.table.written_rows(&written)?,
            count: rows,
            main: (self.referenced.is_some() && needs_main(self.contract))
                .then(|| self.table.rows(self.table.main()))
                .transpose()?,
            landmarks: &inspection.landmarks,
            sql: self.sql,
        };
        let mut keys = Keys::new(&delivered);
        keys.check_within(report)?;
        keys.check_against_main(report)?;
        references::check(&delivered, &self.table.name, self.referenced, report)?;
        queries::check(&delivered, |_| true, report)?;
        for rule in &self.contract.quality {
            if let Measure::Text { description } = &rule.measure {
                report.ran(
                    Check::Quality,
                    format!("{}: prose, for the reviewer", rule.name),
                    [rule.finding(format!("rule {} is for you to judge: {description}", rule.name))],
                );
            }
        }
        outcome.landmarks = inspection.landmarks.abridged();
        outcome.checked = (!report.has_errors()).then_some(Checked(written));
        Ok(outcome)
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

impl Checked {
    pub fn written(&self) -> &Written {
        &self.0
    }
}

/// Repeats the checks whose result depends on main.
pub fn recheck_against_main(
    contract: &Contract,
    table: &Table,
    written: &Written,
    sql: NewSql<'_>,
) -> Result<Vec<Finding>> {
    if !needs_main(contract) {
        return Ok(Vec::new());
    }
    let (rows, main) = (table.written_rows(written)?, Some(table.rows(table.main())?));
    let delivered = Delivered { contract, rows, count: written.rows, main, landmarks: &Landmarks::default(), sql };
    let mut report = Report::default();
    Keys::new(&delivered).check_against_main(&mut report)?;
    queries::check(&delivered, queries::reads_table, &mut report)?;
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
        report.ran(Check::Checksum, format!("the manifest's count of {}", text::counted(stated, "row")), miscount);
    }
    if rows == 0 {
        report.ran(Check::Contract, "rows", [Finding::warning(Check::Contract, "the delivery has no rows")]);
    }
}

impl Delivered<'_> {
    /// Gives a finding the file and line of a record, where those are known.
    fn locate(&self, finding: Finding, record: u64) -> Finding {
        match self.landmarks.locate(record) {
            Some((file, line)) => finding.in_file(file).on_line(line),
            None => Finding { problem: format!("{} (record {record})", finding.problem), ..finding },
        }
    }
}
