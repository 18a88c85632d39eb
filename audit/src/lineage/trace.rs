//! From rows back to the files that they came in.

use std::collections::BTreeMap;

use icelock_base::{CheckRecord, Digest, Error, FileDigest, Result, text};
use icelock_contracts::{ColumnType, DELIVERY_COLUMN, RECORD_COLUMN, show_cell};
use icelock_exporter::Filter;
use icelock_lakehouse::{QueryFailure, Sql, Table, quoted};
use icelock_ledger::{Entry, Event, EventKind, RequestId};
use icelock_review::sight::{Marking, Sight};
use icelock_review::tables::visible_table;
use icelock_review::{Gate, Viewer};
use icelock_site::TableName;
use icelock_validators::Landmarks;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Release;
use crate::lineage::releases_after;

const MOST_ROWS: usize = 100;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Trace {
    pub table: TableName,
    pub banner: String,
    /// Main, as it was searched.
    pub snapshot: Option<i64>,
    /// How many rows match. Only the first hundred are traced.
    pub matches: u64,
    pub deliveries: Vec<TracedDelivery>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TracedDelivery {
    pub id: RequestId,
    /// The rows' `_delivery`. For a table that was transferred, the other site's name and its own id.
    pub origin: String,
    pub feed: Option<String>,
    pub sequence: Option<u64>,
    pub signer: Option<String>,
    pub signer_key: Option<String>,
    pub checks: Vec<CheckRecord>,
    pub approvers: Vec<String>,
    /// The one that added its rows.
    pub snapshot: Option<i64>,
    pub rows: Vec<TracedRow>,
    /// Those that read a snapshot with these rows in it.
    pub releases: Vec<Release>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TracedRow {
    pub record: u64,
    /// The delivered file, and its SHA-256.
    pub file: Option<String>,
    pub sha256: Option<Digest>,
    /// Where the row stands, which may be inside that file.
    pub member: Option<String>,
    pub line: Option<u64>,
}

pub fn trace(gate: &Gate, viewer: Viewer<'_>, name: &TableName, filters: &[Filter]) -> Result<Trace> {
    let table = visible_table(gate, viewer, name, "trace")?;
    if filters.is_empty() {
        return Err(Error::invalid("a trace needs a condition").hint("give one like COLUMN=VALUE"));
    }
    let sight = Sight::new(gate.site(), viewer);
    let of_table = Marking::of(gate.site().label_of_table(name));
    let columns = table.as_ref().map(Table::columns).unwrap_or_default();
    for filter in filters {
        let column = columns.iter().find(|column| column.to_lowercase() == filter.dimension.to_lowercase());
        let column = column.unwrap_or(&filter.dimension);
        let labels = gate.configuration().feeds.labels_of(name, column);
        // Which rows match tells their values.
        if sight.reveal(of_table.clone().and_written(&gate.site().labels, labels).on(())).is_none() {
            let refusal =
                Error::refused(format!("{column} is classified above your clearance, so you cannot filter on it"));
            return gate.refuse(viewer, "trace", refusal.hint("trace by other columns"));
        }
    }
    let (matches, records) =
        table.as_ref().map(|table| matching(gate, table, filters)).transpose()?.unwrap_or_default();
    let what = format!("a trace by {}", text::clipped(&text::list(filters.iter().map(|filter| &filter.dimension))));
    let snapshot = table.and_then(|table| table.main());
    gate.record_view(viewer, &what, |event| vec![Entry { table: Some(name.clone()), snapshot, ..Entry::new(event) }])?;
    let mut deliveries = records
        .into_iter()
        .map(|(origin, records)| trace_delivery(gate, &sight, name, origin, records))
        .collect::<Result<Vec<_>>>()?;
    deliveries.sort_by_key(|delivery| delivery.id);
    Ok(Trace { table: name.clone(), banner: sight.banner().to_string(), snapshot, matches, deliveries })
}

fn matching(gate: &Gate, table: &Table, filters: &[Filter]) -> Result<(u64, BTreeMap<String, Vec<u64>>)> {
    let site = gate.site();
    let mut sql =
        Sql::new(gate.lakehouse().runtime(), &site.layout.scratch(), site.inspection.timeout, gate.monitor())?;
    sql.register("rows", &table.rows(table.main())?)?;
    let failed = |failure| match failure {
        QueryFailure::Internal(error) => error,
        QueryFailure::Query(_) => {
            Error::fault(format!("{} could not be searched", table.name)).hint("try again with fewer conditions")
        }
    };
    let (columns, mut conditions) = (table.columns(), Vec::new());
    for filter in filters {
        let column = columns
            .iter()
            .find(|column| column.to_lowercase() == filter.dimension.to_lowercase())
            .ok_or_else(|| {
                Error::invalid(format!("{} has no column {}", table.name, text::clipped(&filter.dimension)))
                    .hint(text::suggest(&filter.dimension, columns.iter().map(String::as_str)))
            })?;
        let schema = sql.describe(&format!("SELECT {} FROM \"rows\"", quoted(column))).map_err(failed)?;
        let kind = ColumnType::from_arrow(schema.field(0).data_type()).ok_or_else(|| {
            Error::invalid(format!("{column} is nested, or holds bytes")).hint("trace by a plain column")
        })?;
        conditions.push(filter.to_sql(&quoted(column), kind)?);
    }
    let (mut matches, mut records) = (0, BTreeMap::<String, Vec<u64>>::new());
    let query = format!("SELECT {DELIVERY_COLUMN}, {RECORD_COLUMN} FROM \"rows\" WHERE {}", conditions.join(" AND "));
    sql.run(&query, |batch| {
        for row in 0..batch.num_rows().min(MOST_ROWS.saturating_sub(matches)) {
            let [delivery, record] =
                [0, 1].map(|column| show_cell(batch.column(column), row).map(Option::unwrap_or_default));
            records.entry(delivery?).or_default().extend(record?.parse::<u64>());
        }
        matches += batch.num_rows();
        Ok(())
    })
    .map_err(failed)?;
    Ok((matches as u64, records))
}

fn trace_delivery(
    gate: &Gate,
    sight: &Sight<'_>,
    table: &TableName,
    origin: String,
    mut records: Vec<u64>,
) -> Result<TracedDelivery> {
    // Rows that bear another site's name came with the whole table, which was the first thing to be published to it.
    let whole = || {
        gate.ledger()
            .read()?
            .all(EventKind::Published, Some(table))?
            .first()
            .and_then(|first| first.entry.request)
            .ok_or_else(|| Error::refused(format!("the ledger does not account for the rows of {origin}")))
    };
    let id = if origin.contains(':') { whole() } else { origin.parse() }?;
    let request = gate.visible(sight.viewer, id, "trace")?;
    let mut session = gate.ledger().read()?;
    let dossier = session.dossier(&request)?;
    let (files, landmarks) = dossier.import().map_or((&[][..], None), |import| (&import.files[..], import.landmarks));
    let of_names = gate.contents(&mut session, &request)?.of_names();
    let landmarks = landmarks.map(|annex| sight.open::<Landmarks>(&mut session, of_names.on(annex)));
    let landmarks = landmarks.transpose()?.flatten().unwrap_or_default();
    let row = |record| {
        let member = landmarks.file_of(record);
        let holds = |file: &&FileDigest| {
            member
                .and_then(|member| member.strip_prefix(&file.name))
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let file = files.iter().filter(holds).max_by_key(|file| file.name.len());
        TracedRow {
            record,
            file: file.map(|file| file.name.clone()),
            sha256: file.map(|file| file.digest),
            member: member.map(str::to_owned),
            line: landmarks.locate(record).map(|(_, line)| line),
        }
    };
    records.sort_unstable();
    Ok(TracedDelivery {
        rows: records.into_iter().map(row).collect(),
        approvers: Event::last_approvers(&session.history(id)?).to_vec(),
        releases: releases_after(gate, &mut session, sight, &request)?,
        checks: dossier.checks.clone(),
        signer_key: request.by_key.map(|key| key.fingerprint()),
        id,
        feed: request.feed().cloned(),
        sequence: request.sequence(),
        signer: request.by,
        origin,
        snapshot: request.snapshot,
    })
}
