//! Tracing rows back to the files in which they came.

use std::collections::BTreeMap;

use icelock_base::{CheckRecord, Digest, Error, FileDigest, Result, text};
use icelock_contracts::{ColumnType, DELIVERY_COLUMN, RECORD_COLUMN, show_cell};
use icelock_exporter::Filter;
use icelock_lakehouse::{QueryFailure, Sql, Table, quoted};
use icelock_ledger::{Entry, Event, EventKind, Reader, RequestId};
use icelock_review::sight::{Marking, Sight};
use icelock_review::tables::visible_table;
use icelock_review::{Gate, Viewer};
use icelock_site::TableName;
use icelock_validators::Landmarks;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Release, releases_with_delivery};

const MAX_TRACED_ROWS: usize = 100;

/// The rows that meet some conditions, grouped by the delivery that brought them.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Trace {
    pub table: TableName,
    pub banner: String,
    /// The snapshot of main that was searched.
    pub snapshot: Option<i64>,
    /// The number of rows that match. Only the first hundred are traced.
    pub matches: u64,
    pub deliveries: Vec<TracedDelivery>,
    /// The table's purged deliveries that someone could have read. Their rows are gone, so no one
    /// can tell whether they matched.
    #[serde(default)]
    pub purged: Vec<PurgedDelivery>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct PurgedDelivery {
    pub id: RequestId,
    pub readers: Vec<Reader>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TracedDelivery {
    pub id: RequestId,
    /// The rows' value of `_delivery`. In a table that was transferred, it is the other site's name
    /// and that site's id for the delivery.
    pub origin: String,
    pub feed: Option<String>,
    pub sequence: Option<u64>,
    /// The signer's name, or `unsigned`.
    pub signer: Option<String>,
    pub signer_key: Option<String>,
    pub checks: Vec<CheckRecord>,
    pub approvers: Vec<String>,
    /// The snapshot that added the delivery's rows.
    pub snapshot: Option<i64>,
    pub rows: Vec<TracedRow>,
    /// The releases that read a snapshot with these rows in it.
    pub releases: Vec<Release>,
    /// The people who could have read the delivery's rows.
    #[serde(default)]
    pub readers: Vec<Reader>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TracedRow {
    pub record: u64,
    /// The name of the delivered file.
    pub file: Option<String>,
    /// The SHA-256 digest of the delivered file.
    pub sha256: Option<Digest>,
    /// The file that holds the row, which may be inside the delivered file.
    pub member: Option<String>,
    pub line: Option<u64>,
}

/// The rows of main that meet a trace's conditions.
#[derive(Default)]
struct Matches {
    count: usize,
    /// The record numbers of the first [`MAX_TRACED_ROWS`] rows, grouped by the rows' `_delivery`.
    records_by_origin: BTreeMap<String, Vec<u64>>,
}

/// Finds the rows of main that meet every filter, and follows them back to their files and on to
/// releases.
pub fn trace(
    gate: &Gate,
    viewer: Viewer<'_>,
    name: &TableName,
    filters: &[Filter],
) -> Result<Trace> {
    let table = visible_table(gate, viewer, name, "trace")?;
    if filters.is_empty() {
        return Err(Error::invalid("a trace needs a condition").hint("give one like COLUMN=VALUE"));
    }

    let sight = Sight::new(gate.site(), viewer);
    let columns = table.as_ref().map(Table::columns).unwrap_or_default();
    require_cleared_for_filters(gate, &sight, name, &columns, filters)?;

    let matches = match &table {
        Some(table) => find_matches(gate, table, filters)?,
        None => Matches::default(),
    };

    let what = format!(
        "a trace by {}",
        text::clipped(&text::list(filters.iter().map(|filter| &filter.dimension)))
    );
    let snapshot = table.and_then(|table| table.main());
    gate.record_view(viewer, &what, |event| {
        vec![Entry {
            table: Some(name.clone()),
            snapshot,
            ..Entry::new(event)
        }]
    })?;

    let mut deliveries = Vec::new();
    for (origin, records) in matches.records_by_origin {
        deliveries.push(trace_delivery(gate, &sight, name, origin, records)?);
    }
    deliveries.sort_by_key(|delivery| delivery.id);

    let purged = purged_deliveries(gate, &sight, name)?;

    let banner = sight.banner().to_string();
    Ok(Trace {
        table: name.clone(),
        banner,
        snapshot,
        matches: matches.count as u64,
        deliveries,
        purged,
    })
}

fn purged_deliveries(
    gate: &Gate,
    sight: &Sight<'_>,
    table: &TableName,
) -> Result<Vec<PurgedDelivery>> {
    let mut session = gate.ledger().read()?;
    let mut purged = Vec::new();
    for recorded in session.all(EventKind::Purged, Some(table))? {
        let Some(id) = recorded.entry.request else {
            continue;
        };
        let delivery = session.request(id)?;
        let readers = Reader::of(&session.reads_reaching(&delivery)?);
        if !readers.is_empty() {
            let marking = Marking::of_request(gate.site(), &delivery);
            purged.extend(sight.reveal(marking.attach_to(PurgedDelivery { id, readers })));
        }
    }
    Ok(purged)
}

/// Refuses a filter on a column that is above the viewer's clearance, because the rows that match
/// reveal its values.
fn require_cleared_for_filters(
    gate: &Gate,
    sight: &Sight<'_>,
    table: &TableName,
    columns: &[String],
    filters: &[Filter],
) -> Result<()> {
    let table_marking = Marking::of(gate.site().label_of_table(table));
    for filter in filters {
        let column = find_column(columns, &filter.dimension).unwrap_or(&filter.dimension);
        let labels = gate.configuration().feeds.labels_of(table, column);
        let marking = table_marking
            .clone()
            .join_stored_labels(&gate.site().labels, labels);

        if sight.reveal(marking.attach_to(())).is_none() {
            let refusal = Error::refused(format!(
                "{column} is classified above your clearance, so you cannot filter on it"
            ));
            return gate.refuse(
                sight.viewer,
                "trace",
                refusal.hint("trace by other columns"),
            );
        }
    }
    Ok(())
}

/// Returns the column with this name, whatever its case.
fn find_column<'a>(columns: &'a [String], name: &str) -> Option<&'a String> {
    columns
        .iter()
        .find(|column| column.to_lowercase() == name.to_lowercase())
}

fn find_matches(gate: &Gate, table: &Table, filters: &[Filter]) -> Result<Matches> {
    let site = gate.site();
    let mut sql = Sql::new(
        gate.lakehouse().runtime(),
        &site.layout.scratch(),
        site.inspection.timeout,
        gate.monitor(),
    )?;
    sql.register("rows", &table.rows(table.main())?)?;

    let columns = table.columns();
    let mut conditions = Vec::new();
    for filter in filters {
        let Some(column) = find_column(&columns, &filter.dimension) else {
            return Err(Error::invalid(format!(
                "{} has no column {}",
                table.name,
                text::clipped(&filter.dimension)
            ))
            .hint(text::suggest(
                &filter.dimension,
                columns.iter().map(String::as_str),
            )));
        };

        let select_column = format!("SELECT {} FROM \"rows\"", quoted(column));
        let schema = sql
            .describe(&select_column)
            .map_err(|failure| search_error(table, failure))?;
        let Some(column_type) = ColumnType::from_arrow(schema.field(0).data_type()) else {
            return Err(
                Error::invalid(format!("{column} is nested, or holds bytes"))
                    .hint("trace by a plain column"),
            );
        };
        conditions.push(filter.to_sql(&quoted(column), column_type)?);
    }

    let mut matches = Matches::default();
    let query = format!(
        "SELECT {DELIVERY_COLUMN}, {RECORD_COLUMN} FROM \"rows\" WHERE {}",
        conditions.join(" AND ")
    );
    let outcome = sql.run(&query, |batch| {
        let still_wanted = MAX_TRACED_ROWS.saturating_sub(matches.count);
        for row in 0..batch.num_rows().min(still_wanted) {
            let origin = show_cell(batch.column(0), row)?.unwrap_or_default();
            let record = show_cell(batch.column(1), row)?.unwrap_or_default();

            let records = matches.records_by_origin.entry(origin).or_default();
            if let Ok(number) = record.parse::<u64>() {
                records.push(number);
            }
        }
        matches.count += batch.num_rows();
        Ok(())
    });
    outcome.map_err(|failure| search_error(table, failure))?;
    Ok(matches)
}

fn search_error(table: &Table, failure: QueryFailure) -> Error {
    match failure {
        QueryFailure::Internal(error) => error,
        QueryFailure::Query(_) => Error::fault(format!("{} could not be searched", table.name))
            .hint("try again with fewer conditions"),
    }
}

fn trace_delivery(
    gate: &Gate,
    sight: &Sight<'_>,
    table: &TableName,
    origin: String,
    mut records: Vec<u64>,
) -> Result<TracedDelivery> {
    let id = delivery_of_origin(gate, table, &origin)?;
    let request = gate
        .visible_request(sight.viewer, id, "trace")?
        .for_table(table);

    let mut session = gate.ledger().read()?;
    let dossier = session.dossier(&request)?;
    let marking = gate.contents(&mut session, &request)?.names_marking();

    let mut files: &[FileDigest] = &[];
    let mut landmarks = Landmarks::default();
    if let Some(import) = dossier.import() {
        files = &import.files;
        if let Some(annex) = import.landmarks {
            landmarks = sight
                .reveal_annex::<Landmarks>(&mut session, marking.attach_to(annex))?
                .unwrap_or_default();
        }
    }

    records.sort_unstable();
    Ok(TracedDelivery {
        rows: records
            .into_iter()
            .map(|record| trace_row(record, &landmarks, files))
            .collect(),
        approvers: Event::last_approvers(&session.history(id)?).to_vec(),
        releases: releases_with_delivery(gate, &mut session, sight, &request)?,
        readers: Reader::of(&session.reads_reaching(&request)?),
        checks: dossier.checks.clone(),
        signer_key: request.by_key.map(|key| key.fingerprint()),
        id,
        feed: request.feed().cloned(),
        sequence: request.sequence(),
        signer: request.author_name().map(str::to_owned),
        origin,
        snapshot: request.snapshot,
    })
}

/// Returns the delivery that brought the rows whose `_delivery` is `origin`.
fn delivery_of_origin(gate: &Gate, table: &TableName, origin: &str) -> Result<RequestId> {
    let names_another_site = origin.contains(':');
    if !names_another_site {
        return origin.parse();
    }

    // Such rows came with the last transfer that lists their origin. A whole table that an earlier
    // version took in lists none, and was the first thing to be published.
    let mut session = gate.ledger().read()?;
    let published = session.all(EventKind::Published, Some(table))?;
    let mut transfer = published.first().and_then(|first| first.entry.request);
    for id in published
        .iter()
        .rev()
        .filter_map(|recorded| recorded.entry.request)
    {
        let request = session.request(id)?;
        let dossier = session.dossier(&request)?;
        let brought = dossier.import().and_then(|import| import.transfer.as_ref());
        if brought.is_some_and(|brought| brought.origins.contains(origin)) {
            transfer = Some(id);
            break;
        }
    }
    transfer.ok_or_else(|| {
        Error::refused(format!(
            "the ledger does not account for the rows of {origin}"
        ))
    })
}

fn trace_row(record: u64, landmarks: &Landmarks, files: &[FileDigest]) -> TracedRow {
    let member = landmarks.file_of(record);
    let file = member.and_then(|member| delivered_file_of(member, files));
    TracedRow {
        record,
        file: file.map(|file| file.name.clone()),
        sha256: file.map(|file| file.digest),
        member: member.map(str::to_owned),
        line: landmarks.locate(record).map(|(_, line)| line),
    }
}

/// Returns the delivered file that is `member` itself, or that contains it. If several fit, the
/// longest name wins.
fn delivered_file_of<'a>(member: &str, files: &'a [FileDigest]) -> Option<&'a FileDigest> {
    let contains_member = |file: &&FileDigest| {
        member
            .strip_prefix(file.name.as_str())
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    };
    files
        .iter()
        .filter(contains_member)
        .max_by_key(|file| file.name.len())
}
