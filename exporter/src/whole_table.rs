//! The exception: a whole table with its history, for another site.

use std::collections::BTreeMap;

use icelock_base::{Check, Context, Error, FileDigest, Finding, Report, Result, text};
use icelock_ledger::{DocumentKind, Entry, Event, ExportDossier, Kind, RequestFilter, State};
use icelock_site::{Destination, TableName};
use icelock_trust::{Label, Person, TABLE_SUFFIX};

use crate::freeze::{Content, Draft};
use crate::pipeline::Order;
use crate::{Exporter, Question, Sheet};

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
    pub(crate) fn permit_table(&self, name: &'a TableName, order: &Order<'_>) -> Result<PermittedTable<'a>> {
        let requester = order.requester;
        let destination = self.destination(order.destination)?;
        let classified = self.classified.get(name).cloned().unwrap_or_default();
        let labels = self.site.feeds_of(name).map(|feed| &feed.label).chain(classified.values());
        let label = self.site.labels.highest(labels.map(ToString::to_string));
        if !destination.raw_tables {
            return Err(Error::refused(format!("the destination {} takes only aggregates", destination.name))
                .hint("choose one that has `raw_tables = true`"));
        } else if !destination.label.covers(&label) || !requester.clearance.covers(&label) {
            return Err(Error::refused(format!("with all its columns {name} is labelled {label}, which both your clearance and the destination's label must cover"))
                .hint("choose another destination, or have someone else ask"));
        }
        self.require_unfiltered(name, requester, destination)?;
        let ledger_size = self.ledger.read()?.size()?;
        Ok(PermittedTable { name, destination, label, classified, ledger_size })
    }

    /// Copies the table's files into the vault, so that nothing that happens to the table during the review changes what
    /// leaves.
    pub(crate) fn draft_table(&self, permitted: PermittedTable<'_>, order: &Order<'_>) -> Result<Draft<'static>> {
        let PermittedTable { name, destination, label, classified, ledger_size } = permitted;
        let Order { requester, key, purpose, .. } = *order;
        self.require_open([name])?;
        let turn = self.lakehouse.begin(name, self.ledger, self.monitor)?;
        let (main, turn) = turn.and_then(|turn| Some((turn.table.main()?, turn))).ok_or_else(|| {
            Error::refused(format!("nothing has been published to {name} yet")).hint("ask again once it has data")
        })?;
        let folder = tempfile::tempdir_in(self.site.layout.scratch())?;
        let ((shipment, data), table) = (turn.ship(&self.site.name, folder.path())?, turn.table.clone());
        drop(turn);
        let description = serde_json::to_vec(&shipment).or_fault("cannot describe the table")?;
        self.vault.put(&description)?;
        let (mut table_files, task) = (
            vec![FileDigest::of(TABLE_SUFFIX, &description)],
            self.monitor.task("copying to the vault", data.iter().map(|file| file.bytes).sum()),
        );
        for (file, number) in data.into_iter().zip(1..) {
            self.vault.copy_in(fs_err::File::open(folder.path().join(&file.name))?, false, &task)?.keep()?;
            table_files.push(FileDigest { name: format!(".{number:06}.parquet"), ..file });
        }
        let snapshots = table.history().into_iter().map(|snapshot| {
            [
                snapshot.id.to_string(),
                text::time(snapshot.time),
                snapshot.operation,
                text::or_blank(snapshot.total_rows),
            ]
        });
        let csv = Sheet::new(["snapshot", "time", "operation", "rows"], snapshots).to_csv();
        let size = format!(
            "{}, {}",
            text::counted(table_files.len() - 1, "data file"),
            text::counted(table_files.iter().map(|file| file.bytes).sum::<u64>(), "byte")
        );
        let about = [("table", name.to_string()), ("columns", text::list(table.columns())), ("size", size)];
        let question = Question {
            site: self.site.name.clone(),
            purpose: purpose.to_owned(),
            definition: format!("The table {name}"),
            about: about.map(|(what, value)| (what.to_owned(), value)).into(),
            ..Question::default()
        };
        let mut report = Report::default();
        report.record_check(
            Check::Label,
            format!("{label}, covered by {} and by the destination {}", requester.name, destination.name),
            self.warnings(name)?,
        );

        let opening =
            Event::Requested { key, destination: destination.name.clone(), label: label.to_string(), is_raw: true };
        Ok(Draft {
            opening: Entry::on(name, opening).by(&requester.name).at_snapshot(main),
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
            classified: classified.iter().map(|(column, label)| (column.clone(), label.to_string())).collect(),
            content: Content::Table(csv),
            report,
        })
    }

    fn warnings(&self, name: &TableName) -> Result<Vec<Finding>> {
        let filter =
            RequestFilter { kind: Some(Kind::Import), state: Some(State::Retracted), ..RequestFilter::default() };
        let retracted =
            self.ledger.read()?.requests(&filter)?.into_iter().filter(|request| request.table.as_ref() == Some(name));
        let retracted = Some(text::list(retracted.map(|request| request.id))).filter(|ids| !ids.is_empty());
        let problems =
            ["every row of every snapshot leaves as it is, with no disclosure control".to_owned()].into_iter();
        let problems = problems.chain(
            retracted.map(|ids| format!("older snapshots may hold rows of the retracted {}", text::clipped(&ids))),
        );
        Ok(problems.map(|problem| Finding::warning(Check::Label, problem)).collect())
    }

    /// A whole table would bring the very rows that a row filter keeps back.
    pub(crate) fn require_unfiltered(&self, table: &TableName, requester: &Person, to: &Destination) -> Result<()> {
        let Some(file) = self.metrics.filtering(table, requester, to) else { return Ok(()) };
        Err(Error::refused(format!(
            "{file} keeps some rows of {table} from {} or from the destination {}, so it cannot leave whole",
            requester.name, to.name
        ))
        .hint("choose another destination, have someone else ask, or have that row filter removed"))
    }
}
