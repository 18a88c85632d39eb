//! Exporting a table for another site, whole or as an update. This is the one way in which rows
//! leave as they are.

use std::collections::BTreeMap;
use std::path::Path;

use icelock_base::{Check, Error, FileDigest, Finding, Report, Result, Task, text};
use icelock_ledger::{DocumentKind, Entry, Event, ExportDossier, Kind, RequestFilter, State};
use icelock_site::{Destination, TableName};
use icelock_trust::{Label, Person, TABLE_SUFFIX};

use crate::freeze::{Content, Draft};
use crate::pipeline::Order;
use crate::table_update::Cargo;
use crate::{Exporter, Extent, Question};

/// A table for whose every column the requester and the destination are cleared.
pub(crate) struct PermittedTable<'a> {
    name: &'a TableName,
    destination: &'a Destination,
    label: Label,
    classified: BTreeMap<String, Label>,
    /// The number of entries that the ledger had before the table was read.
    ledger_size: u64,
}

impl<'a> Exporter<'a> {
    /// Checks that a table may leave whole, with this requester and for this destination.
    pub(crate) fn permit_table(
        &self,
        name: &'a TableName,
        order: &Order<'_>,
    ) -> Result<PermittedTable<'a>> {
        let requester = order.requester;
        let destination = self.destination(order.destination)?;
        let classified = self.classified.get(name).cloned().unwrap_or_default();
        let labels = self
            .site
            .feeds_of(name)
            .map(|feed| &feed.label)
            .chain(classified.values());
        let label = self.site.labels.highest(labels.map(ToString::to_string));

        if !destination.raw_tables {
            return Err(Error::refused(format!(
                "the destination {} takes only aggregates",
                destination.name
            ))
            .hint("choose one that has `raw_tables = true`"));
        }
        if !destination.label.covers(&label) || !requester.clearance.covers(&label) {
            return Err(Error::refused(format!(
                "with all its columns {name} is labelled {label}, which both your clearance \
                 and the destination's label must cover"
            ))
            .hint("choose another destination, or have someone else ask"));
        }
        self.require_unfiltered(name, requester, destination)?;

        let ledger_size = self.ledger.read()?.size()?;
        Ok(PermittedTable {
            name,
            destination,
            label,
            classified,
            ledger_size,
        })
    }

    /// Copies the table's files into the vault, so that nothing that happens to the table during
    /// the review changes what leaves.
    pub(crate) fn draft_table(
        &self,
        permitted: PermittedTable<'_>,
        extent: Extent,
        order: &Order<'_>,
    ) -> Result<Draft<'static>> {
        let PermittedTable {
            name,
            destination,
            label,
            classified,
            ledger_size,
        } = permitted;
        let Order {
            requester,
            key,
            purpose,
            ..
        } = *order;
        self.require_exports_allowed([name])?;

        let unpublished = || {
            Error::refused(format!("nothing has been published to {name} yet"))
                .hint("ask again once it has data")
        };
        let transaction = self
            .lakehouse
            .begin(name, self.ledger, self.monitor)?
            .ok_or_else(unpublished)?;
        let main = transaction.table.main().ok_or_else(unpublished)?;
        let folder = tempfile::tempdir_in(self.site.layout.scratch())?;
        let Cargo {
            description,
            data_files,
            definition,
            summary,
            has_history,
        } = self.load_cargo(&transaction, &destination.name, extent, folder.path())?;
        let table = transaction.table.clone();
        drop(transaction);

        self.vault.put(&description)?;
        let mut table_files = vec![FileDigest::of(TABLE_SUFFIX, &description)];
        let task = self.monitor.task(
            "copying to the vault",
            data_files.iter().map(|file| file.bytes).sum(),
        );
        table_files.extend(self.copy_to_vault(data_files, folder.path(), &task)?);

        let question = Question {
            site: self.site.name.clone(),
            purpose: purpose.to_owned(),
            definition,
            about: BTreeMap::from([
                ("table".to_owned(), name.to_string()),
                ("columns".to_owned(), text::list(table.columns())),
                ("size".to_owned(), describe_size(&table_files)),
            ]),
            ..Question::default()
        };

        let mut report = Report::default();
        report.record_check(
            Check::Label,
            format!(
                "{label}, covered by {} and by the destination {}",
                requester.name, destination.name
            ),
            if has_history {
                self.whole_table_warnings(name)?
            } else {
                vec![Finding::warning(
                    Check::Label,
                    "these rows leave as they are, with no disclosure control",
                )]
            },
        );

        let opening = Event::Requested {
            key,
            destination: destination.name.clone(),
            label: label.to_string(),
            is_raw: true,
            report: None,
            has_statistics: false,
        };
        Ok(Draft {
            opening: Entry::on(name, opening)
                .by(&requester.name)
                .at_snapshot(main),
            export: ExportDossier {
                document: Some(DocumentKind::Table),
                snapshot: Some(main),
                columns: BTreeMap::from([(name.clone(), table.columns().into_iter().collect())]),
                table_files,
                source_label: Some(label.to_string()),
                ledger_size: Some(ledger_size),
                ..ExportDossier::to(destination.name.clone(), label.to_string())
            },
            question,
            classified: classified
                .iter()
                .map(|(column, label)| (column.clone(), label.to_string()))
                .collect(),
            content: Content::Table(summary.to_csv()),
            report,
        })
    }

    /// Fails if a row filter applies, because a whole table would include the very rows that the
    /// filter keeps back.
    pub(crate) fn require_unfiltered(
        &self,
        table: &TableName,
        requester: &Person,
        destination: &Destination,
    ) -> Result<()> {
        let Some(file) = self
            .metrics
            .file_with_row_filter(table, requester, destination)
        else {
            return Ok(());
        };
        Err(Error::refused(format!(
            "{file} keeps some rows of {table} from {} or from the destination {}, so it cannot \
             leave whole",
            requester.name, destination.name
        ))
        .hint("choose another destination, have someone else ask, or have that row filter removed"))
    }

    /// Copies a table's data files from `folder` into the vault. Returns them, each named by the
    /// suffix that it will have in the release.
    fn copy_to_vault(
        &self,
        data_files: Vec<FileDigest>,
        folder: &Path,
        task: &Task,
    ) -> Result<Vec<FileDigest>> {
        let mut copies = Vec::new();
        for (file, number) in data_files.into_iter().zip(1..) {
            self.vault
                .copy_in(fs_err::File::open(folder.join(&file.name))?, false, task)?
                .keep()?;
            copies.push(FileDigest {
                name: format!(".{number:06}.parquet"),
                ..file
            });
        }
        Ok(copies)
    }

    fn whole_table_warnings(&self, name: &TableName) -> Result<Vec<Finding>> {
        let mut warnings = vec![Finding::warning(
            Check::Label,
            "every row of every snapshot leaves as it is, with no disclosure control",
        )];

        let filter = RequestFilter {
            kind: Some(Kind::Import),
            state: Some(State::Retracted),
            ..RequestFilter::default()
        };
        let mut retracted = self.ledger.read()?.requests(&filter)?;
        retracted.retain(|request| request.has_table(name));
        if !retracted.is_empty() {
            let ids = text::list(retracted.iter().map(|request| request.id));
            let problem = format!(
                "older snapshots may hold rows of the retracted {}",
                text::clipped(&ids)
            );
            warnings.push(Finding::warning(Check::Label, problem));
        }
        Ok(warnings)
    }
}

fn describe_size(table_files: &[FileDigest]) -> String {
    // The first file is the table's description.
    let data_files = table_files.len() - 1;
    let bytes: u64 = table_files.iter().map(|file| file.bytes).sum();
    format!(
        "{}, {}",
        text::counted(data_files, "data file"),
        text::counted(bytes, "byte")
    )
}
