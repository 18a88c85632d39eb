//! Checking a delivery that is another site's whole table, with its history.
//!
//! Its rows pass through the same inspector as any others, and are written anew. None of its
//! metadata is taken over, except what the [`Shipment`] says.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use icelock_base::{Check, Digest, Finding, Report, Result, text};
use icelock_columns::Profiler;
use icelock_contracts::{Contract, DELIVERY_COLUMN};
use icelock_lakehouse::{DataWriter, Shipment, Table, Transfer, Written};
use icelock_ledger::Transferred;
use icelock_trust::TABLE_SUFFIX;
use icelock_validators::{InputFile, Inspector, Landmarks};

use super::keys::KeyChecker;
use super::update::CheckSuccession;
use super::{ContentChecker, Delivered, Linked, LinkedTables, Outcome, Passed, TableOutcome};

const MAX_DESCRIPTION_BYTES: u64 = 256 << 20;
const MAX_SITE_NAME_BYTES: usize = 200;

impl ContentChecker<'_> {
    /// Checks a whole table or an update to one, and writes its data files.
    pub fn check_transfer(
        &self,
        files: &[InputFile],
        linked: LinkedTables,
        check_succession: CheckSuccession<'_>,
        report: &mut Report,
    ) -> Result<Outcome> {
        // The table's description is among the attachments, which are scanned before it is parsed.
        let (data, attachments): (Vec<_>, Vec<_>) =
            files.iter().cloned().partition(|file| file.holds_rows);
        let scanned = self.inspector.inspect(&attachments, None, |_| Ok(()))?;
        let mut outcome = Outcome {
            sandboxed: scanned.sandboxed,
            clamav: scanned.clamav,
            ..Outcome::default()
        };
        report.extend(scanned.report);
        if report.has_errors() {
            return Ok(outcome);
        }

        match read_description(&attachments, &data)? {
            Ok(Transfer::Whole(shipment)) => outcome
                .tables
                .push(self.check_whole(shipment, &data, linked, report)?),
            Ok(Transfer::Update(update)) => outcome.tables.push(self.check_update(
                &update,
                &data,
                linked,
                check_succession,
                report,
            )?),
            Err(problem) => fail_as_incomplete(report, &problem),
        }
        Ok(outcome)
    }

    fn check_whole(
        &self,
        shipment: Shipment,
        data: &[InputFile],
        linked: LinkedTables,
        report: &mut Report,
    ) -> Result<TableOutcome> {
        let mut obstacle = self.table.check_can_receive_transfer();
        if !self.blocklist.is_empty() {
            let problem = "this is a whole table, whose history cannot be checked against the keys that are \
                 blocked here";
            obstacle = Some(
                Finding::error(Check::Contract, problem)
                    .hint("have it sent with `icelock table export --all-rows`"),
            );
        }
        let detail = format!("a whole table, for {}", self.table.name);
        if !report.record_check(Check::Contract, detail, obstacle) {
            return Ok(TableOutcome::default());
        }

        let mut profiler = Profiler::new(self.contract);
        let mut origins = Origins::of(&shipment.site);
        let mut write = |batch: &RecordBatch, writer: &mut DataWriter<'_>| {
            profiler.add(batch)?;
            origins.write(batch, writer)
        };
        let Some(written) = self.rewrite_history(&shipment, data, report, &mut write)? else {
            return Ok(TableOutcome::default());
        };

        let (table, staging) = self
            .table
            .stage_whole(&shipment.history, self.folder, written)?;
        let snapshots = text::counted(shipment.history.snapshot_count(), "snapshot");
        let detail = format!(
            "the log and every file of {snapshots} of {} from {}",
            shipment.table, shipment.site
        );
        report.record_check(Check::Checksum, detail, []);
        let rows = table.main_info().and_then(|main| main.total_rows);

        // Older snapshots may have rows that were retracted for breaking a rule, so only main must
        // meet the rules.
        self.check_counting_rules(&files_of_main(&shipment, data), report)?;
        self.check_main(&table, rows.unwrap_or(0), linked, report)?;
        let mut own = TableOutcome {
            rows,
            profile: profiler.finish(),
            ..TableOutcome::default()
        };
        if !report.has_errors() {
            let transfer = Transferred {
                table: shipment.table,
                is_update: false,
                blocked_rows: 0,
                origins: origins.into_set(),
            };
            own.transfer = Some((shipment.site, transfer));
            own.passed = Some(Passed::Table(Box::new(staging)));
        }
        Ok(own)
    }

    /// Checks and writes anew every data file of the table's history. Returns `None` if a check
    /// fails.
    fn rewrite_history(
        &self,
        shipment: &Shipment,
        data: &[InputFile],
        report: &mut Report,
        write: &mut impl FnMut(&RecordBatch, &mut DataWriter<'_>) -> Result<()>,
    ) -> Result<Option<Vec<Written>>> {
        let mut all_written = Vec::new();
        for digests in &shipment.files {
            let files = files_with_digests(data, digests);
            let Some(written) = self.rewrite_files(&files, report, write)? else {
                return Ok(None);
            };
            all_written.push(written);
        }

        let row_counts: Vec<u64> = all_written.iter().map(|written| written.rows).collect();
        if let Some(problem) = shipment.history.find_problem(&row_counts) {
            fail_as_incomplete(report, &problem);
            return Ok(None);
        }

        let rows = text::counted(row_counts.iter().sum::<u64>(), "row");
        let files = text::counted(data.len(), "file");
        report.record_check(
            Check::Format,
            format!("{rows} in {files}, scanned and read"),
            [],
        );
        Ok(Some(all_written))
    }

    /// Checks and writes anew the delivered files that make up one data file of the history.
    /// Returns `None` if a check fails.
    fn rewrite_files(
        &self,
        files: &[InputFile],
        report: &mut Report,
        write: &mut impl FnMut(&RecordBatch, &mut DataWriter<'_>) -> Result<()>,
    ) -> Result<Option<Written>> {
        let mut writer = DataWriter::rewriting(self.table, self.folder, self.inspector.scratch)?;
        let contract = Contract {
            quality: Vec::new(),
            ..self.contract.clone().for_stored_rows()
        };
        let mut inspection = self
            .inspector
            .inspect(files, Some(&contract), |batch| write(&batch, &mut writer))?;

        for finding in inspection
            .report
            .findings
            .iter_mut()
            .filter(|finding| finding.check == Check::Contract)
        {
            let hint = "older snapshots must fit too: loosen this feed's contract, then run \
                 `icelock recheck`";
            finding.hint = Some(hint.to_owned());
        }

        // One line for each check of each of thousands of files would hide the few that matter.
        let is_first = !report
            .checks
            .iter()
            .any(|record| record.check == Check::Format);
        if is_first || !inspection.report.findings.is_empty() {
            report.extend(inspection.report);
        }

        if inspection.rows.is_none() || report.has_errors() {
            return Ok(None);
        }
        Ok(Some(writer.finish_rewrite()?))
    }

    /// Runs the quality rules that count rows, which need all of main's files at once. The files
    /// have passed every other check already, so those checks are not reported again unless one
    /// fails.
    fn check_counting_rules(&self, files: &[InputFile], report: &mut Report) -> Result<()> {
        if self.contract.quality.is_empty() {
            return Ok(());
        }

        let contract = self.contract.clone().for_stored_rows();
        let inspector = Inspector {
            rules: None,
            labelling: None,
            ..self.inspector
        };
        let mut counted = inspector
            .inspect(files, Some(&contract), |_| Ok(()))?
            .report;
        if counted
            .failed()
            .iter()
            .all(|check| *check == Check::Quality)
        {
            counted
                .checks
                .retain(|record| record.check == Check::Quality);
            counted
                .findings
                .retain(|finding| finding.check == Check::Quality);
        }
        report.extend(counted);
        Ok(())
    }

    /// Checks the keys, relationships and SQL rules of the table's main, as if it were one delivery
    /// to an empty table.
    fn check_main(
        &self,
        table: &Table,
        row_count: u64,
        mut linked: LinkedTables,
        report: &mut Report,
    ) -> Result<()> {
        let landmarks = Landmarks::default();
        let mut delivered = Delivered::new(
            self.contract,
            table.rows(table.main())?,
            row_count,
            &landmarks,
            self.sql,
        );
        KeyChecker::new(&delivered).check_within_delivery(report)?;

        delivered.main = Some(table.rows(None)?);
        if let Some(own) = linked.0.get_mut(&table.name) {
            own.rows = delivered.rows.clone();
            own.has_delivery = true;
        }
        delivered.linked = Some(Linked {
            links: self.links,
            tables: &linked,
        });
        super::references::check(&delivered, report)?;
        delivered.check_rules(report)
    }
}

/// Parses the table's description, and compares it with the data files that came. The inner error
/// says what is wrong with the delivery.
fn read_description(
    attachments: &[InputFile],
    data: &[InputFile],
) -> Result<Result<Transfer, String>> {
    let descriptions: Vec<_> = attachments
        .iter()
        .filter(|file| file.name.ends_with(TABLE_SUFFIX))
        .collect();
    let description = match descriptions[..] {
        [only] if only.bytes <= MAX_DESCRIPTION_BYTES => only,
        _ => {
            return Ok(Err(
                "it must have one description, of at most 256 MiB".to_owned()
            ));
        }
    };

    let transfer = match Transfer::parse(&fs_err::read(&description.path)?) {
        Ok(transfer) => transfer,
        Err(error) => return Ok(Err(error.at(&description.name).message)),
    };
    match find_description_problem(&transfer, data) {
        Some(problem) => Ok(Err(problem)),
        None => Ok(Ok(transfer)),
    }
}

/// Returns a problem unless the description names exactly the data files that came, and names its
/// site plainly.
fn find_description_problem(transfer: &Transfer, data: &[InputFile]) -> Option<String> {
    let named = transfer.files();
    let delivered: BTreeSet<Digest> = data.iter().filter_map(|file| file.delivered).collect();

    let missing = named.difference(&delivered).count();
    if missing > 0 {
        return Some(format!(
            "it lacks {} that its snapshots read",
            text::counted(missing, "file")
        ));
    }
    let extra = delivered.difference(&named).count();
    if extra > 0 {
        return Some(format!(
            "it has {} that no snapshot reads",
            text::counted(extra, "file")
        ));
    }

    let site = transfer.site();
    if site.is_empty() || site.len() > MAX_SITE_NAME_BYTES || text::printable(site) != site {
        return Some("it does not name its site in plain text".to_owned());
    }
    None
}

/// Returns the delivered files that hold the rows of the table's main.
fn files_of_main(shipment: &Shipment, data: &[InputFile]) -> Vec<InputFile> {
    let mut files = Vec::new();
    for position in shipment.history.files_of_main() {
        if let Some(digests) = shipment.files.get(position) {
            files.extend(files_with_digests(data, digests));
        }
    }
    files
}

/// Returns the delivered files that have these digests, in the order of the digests.
fn files_with_digests(data: &[InputFile], digests: &[Digest]) -> Vec<InputFile> {
    digests
        .iter()
        .filter_map(|digest| data.iter().find(|file| file.delivered == Some(*digest)))
        .cloned()
        .collect()
}

/// The origins of the rows that another site has sent.
pub(super) struct Origins<'a> {
    site: &'a str,
    seen: BTreeSet<String>,
}

impl<'a> Origins<'a> {
    pub fn of(site: &'a str) -> Self {
        Self {
            site,
            seen: BTreeSet::new(),
        }
    }

    /// Writes rows with the other site's name before each delivery id, so that no row can pass for
    /// one that came through this site's own gate.
    pub fn write(&mut self, batch: &RecordBatch, writer: &mut DataWriter<'_>) -> Result<()> {
        let ids = batch
            .column_by_name(DELIVERY_COLUMN)
            .and_then(|column| column.as_string_opt::<i32>());
        let prefix = |id: Option<&str>| id.map(|id| format!("{}:{id}", self.site));
        let prefixed: StringArray = ids.into_iter().flatten().map(prefix).collect();
        for origin in prefixed.iter().flatten() {
            if !self.seen.contains(origin) {
                self.seen.insert(origin.to_owned());
            }
        }
        let prefixed: ArrayRef = Arc::new(prefixed);
        writer.write_columns(|name| match name {
            DELIVERY_COLUMN => ids.map(|_| prefixed.clone()),
            _ => batch.column_by_name(name).cloned(),
        })
    }

    pub fn into_set(self) -> BTreeSet<String> {
        self.seen
    }
}

fn fail_as_incomplete(report: &mut Report, problem: &str) {
    let finding = Finding::error(
        Check::Checksum,
        format!("this is no complete table: {problem}"),
    )
    .hint("have the release of `icelock table export` sent again, whole and unchanged");
    report.fail("the table's history", finding);
}
