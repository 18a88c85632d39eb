//! A delivery that is another site's table, with its history. Its rows pass the same inspector as any others, and
//! are written anew; of its metadata, only what [`Shipment`] says is taken over.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use icelock_base::{Check, Digest, Finding, Report, Result, text};
use icelock_contracts::{Contract, DELIVERY_COLUMN};
use icelock_lakehouse::{DataWriter, Shipment, Written};
use icelock_trust::TABLE_SUFFIX;
use icelock_validators::{InputFile, Inspector, Landmarks};

use super::keys::Keys;
use super::{Content, Delivered, Outcome, Passed};

const LARGEST_DESCRIPTION: u64 = 256 << 20;

impl Content<'_> {
    pub fn check_table(
        &self,
        files: &[InputFile],
        report: &mut Report,
        mut observe: impl FnMut(&RecordBatch) -> Result<()>,
    ) -> Result<Outcome> {
        let (data, attachments): (Vec<_>, Vec<_>) = files.iter().cloned().partition(|file| file.holds_rows);
        let scanned = self.inspector.inspect(&attachments, None, |_| Ok(()))?;
        let mut outcome = Outcome { sandboxed: scanned.sandboxed, clamav: scanned.clamav, ..Outcome::default() };
        report.extend(scanned.report);
        if report.has_errors()
            || !report.record_check(
                Check::Contract,
                format!("a whole table, for {}", self.table.name),
                self.table.objection_to_transfer(),
            )
        {
            return Ok(outcome);
        }
        let shipment = match read_shipment(&attachments, &data)? {
            Ok(shipment) => shipment,
            Err(problem) => return Ok(refuse(report, problem, outcome)),
        };
        let files_of = |group: &[Digest]| {
            let delivered = group.iter().filter_map(|digest| data.iter().find(|file| file.delivered == Some(*digest)));
            Vec::from_iter(delivered.cloned())
        };
        let mut written = Vec::new();
        for group in &shipment.files {
            let Some(one) = self.take_in(&files_of(group), &shipment.site, report, &mut observe)? else {
                return Ok(outcome);
            };
            written.push(one);
        }
        let rows = Vec::from_iter(written.iter().map(|written| written.rows));
        if let Some(problem) = shipment.history.flaw(&rows) {
            return Ok(refuse(report, problem, outcome));
        }
        let read = format!(
            "{} in {}, scanned and read",
            text::counted(rows.iter().sum::<u64>(), "row"),
            text::counted(data.len(), "file")
        );
        report.record_check(Check::Format, read, []);
        let (table, staging) = self.table.stage_whole(&shipment.history, self.folder, written)?;
        let snapshots = text::counted(shipment.history.snapshots(), "snapshot");
        report.record_check(
            Check::Checksum,
            format!("the log and every file of {snapshots} of {} from {}", shipment.table, shipment.site),
            [],
        );
        outcome.rows = table.main_info().and_then(|main| main.total_rows);

        // Older snapshots may have rows that were retracted for breaking a rule, so the rules are held against main.
        let groups = shipment.history.files_of_main().into_iter().filter_map(|place| shipment.files.get(place));
        self.count_for_rules(&Vec::from_iter(groups.flat_map(|group| files_of(group))), report)?;
        let landmarks = Landmarks::default();
        let main =
            Delivered::new(self.contract, table.rows(table.main())?, outcome.rows.unwrap_or(0), &landmarks, self.sql);
        Keys::new(&main).check_within(report)?;
        self.check_rules(&Delivered { main: Some(table.rows(None)?), ..main }, report)?;
        if !report.has_errors() {
            outcome.passed = Some(Passed::Table { site: shipment.site, staging: staging.into() });
        }
        Ok(outcome)
    }

    /// The rules that count rows need all of main's files at once. These have passed every other check.
    fn count_for_rules(&self, files: &[InputFile], report: &mut Report) -> Result<()> {
        if self.contract.quality.is_empty() {
            return Ok(());
        }
        let contract = self.contract.clone().for_stored_rows();
        let inspector = Inspector { rules: None, labelling: None, ..self.inspector };
        let mut counted = inspector.inspect(files, Some(&contract), |_| Ok(()))?.report;
        if counted.failed().iter().all(|check| *check == Check::Quality) {
            counted.checks.retain(|record| record.check == Check::Quality);
            counted.findings.retain(|finding| finding.check == Check::Quality);
        }
        report.extend(counted);
        Ok(())
    }

    /// `None` if they fail a check.
    fn take_in(
        &self,
        files: &[InputFile],
        site: &str,
        report: &mut Report,
        observe: &mut impl FnMut(&RecordBatch) -> Result<()>,
    ) -> Result<Option<Written>> {
        let mut writer = DataWriter::rewriting(self.table, self.folder, self.inspector.scratch)?;
        // So that no row can pass for one that came through this site's own gate.
        let from_there = |origins: &ArrayRef| -> Option<ArrayRef> {
            Some(Arc::new(
                origins
                    .as_string_opt::<i32>()?
                    .iter()
                    .map(|id| Some(format!("{site}:{}", id?)))
                    .collect::<StringArray>(),
            ))
        };
        let contract = Contract { quality: Vec::new(), ..self.contract.clone().for_stored_rows() };
        let mut inspection = self.inspector.inspect(files, Some(&contract), |batch| {
            observe(&batch)?;
            writer.write_columns(|name| {
                if name == DELIVERY_COLUMN {
                    from_there(batch.column_by_name(name)?)
                } else {
                    batch.column_by_name(name).cloned()
                }
            })
        })?;
        for finding in inspection.report.findings.iter_mut().filter(|finding| finding.check == Check::Contract) {
            finding.hint = Some(
                "older snapshots must fit too: loosen this feed's contract, then run `icelock recheck`".to_owned(),
            );
        }
        // One line for each check of each of thousands of files would bury the few that matter.
        if !inspection.report.findings.is_empty() || !report.checks.iter().any(|record| record.check == Check::Format) {
            report.extend(inspection.report);
        }
        inspection.rows.filter(|_| !report.has_errors()).map(|_| writer.finish_rewrite()).transpose()
    }
}

fn read_shipment(attachments: &[InputFile], data: &[InputFile]) -> Result<Result<Shipment, String>> {
    let described = Vec::from_iter(attachments.iter().filter(|file| file.name.ends_with(TABLE_SUFFIX)));
    let shipment = match described[..] {
        [only] if only.bytes <= LARGEST_DESCRIPTION => {
            Shipment::parse(&fs_err::read(&only.path)?).map_err(|error| error.at(&only.name).message)
        }
        _ => Err("it must have one description, of at most 256 MiB".to_owned()),
    };
    Ok(shipment.and_then(|shipment| {
        let named = BTreeSet::<Digest>::from_iter(shipment.files.iter().flatten().copied());
        let come = BTreeSet::from_iter(data.iter().filter_map(|file| file.delivered));
        match (named.difference(&come).count(), come.difference(&named).count()) {
            (0, 0)
                if !shipment.site.is_empty()
                    && shipment.site.len() <= 200
                    && text::printable(&shipment.site) == shipment.site =>
            {
                Ok(shipment)
            }
            (0, 0) => Err("it does not name its site in plain text".to_owned()),
            (0, extra) => Err(format!("it has {} that no snapshot reads", text::counted(extra, "file"))),
            (missing, _) => Err(format!("it lacks {} that its snapshots read", text::counted(missing, "file"))),
        }
    }))
}

fn refuse(report: &mut Report, problem: String, outcome: Outcome) -> Outcome {
    let finding = Finding::error(Check::Checksum, format!("this is no complete table: {problem}"));
    report.fail(
        "the table's history",
        finding.hint("have the release of `icelock table export` sent again, whole and unchanged"),
    );
    outcome
}
