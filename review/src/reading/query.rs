//! Runs a person's query over what they may read, and records it.

use std::collections::BTreeSet;

use arrow::datatypes::SchemaRef;
use icelock_base::{Context, Error, Result, text};
use icelock_exporter::Sheet;
use icelock_lakehouse::reading::{
    Answer, Form, Job, Outcome, Source, Staged, WrittenName, described_table, tables_in,
};
use icelock_lakehouse::string_literal;
use icelock_ledger::{Entry, Request, RequestId, TableRead, Via};
use icelock_site::TableName;
use icelock_trust::Label;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::as_of::choose_snapshot;
use super::permit::{Permit, may_read, readable_tables, require_reader, unknown_table};
use super::staged::{delivery_to_query, staged_source};
use super::{NewRead, Principal, record};
use crate::Gate;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QueryBody {
    /// One `SELECT`, or `DESCRIBE` and a table.
    pub sql: String,
    /// A time, or a hold or a snapshot that each of the query's tables has. Without it, main is
    /// read.
    pub as_of: Option<String>,
    /// A waiting delivery that the caller reviews. The query can then name `staged`, `main` and
    /// `result`.
    pub request: Option<RequestId>,
}

/// The result of a query that is on the ledger. It is Arrow for Flight SQL, and otherwise JSON.
pub struct Answered {
    pub answer: Answer,
    entry: u64,
    banner: Label,
    warnings: Vec<String>,
}

/// A query's result.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct QueryView {
    /// The position of the query's entry on the ledger, by which it is attached to a decision.
    pub entry: u64,
    /// The highest label of what the query read.
    pub banner: String,
    /// The masks and the row filters that may have changed the result.
    pub warnings: Vec<String>,
    pub columns: Vec<ColumnOfAnswer>,
    /// An array of values for each row.
    #[schemars(with = "Vec<Vec<serde_json::Value>>")]
    pub rows: Box<RawValue>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ColumnOfAnswer {
    pub name: String,
    /// The column's type, as Arrow names it.
    #[serde(rename = "type")]
    pub kind: String,
}

/// What one of a query's names stands for.
pub(super) struct Resolved {
    pub permit: Permit,
    pub snapshot: Option<i64>,
    pub staged: Option<Staged>,
}

/// A query whose names have been resolved.
struct Prepared {
    job: Job,
    permits: Vec<Permit>,
    delivery: Option<Request>,
}

/// Runs a query. It is recorded even if it fails, because an error can quote a value.
pub fn query(
    gate: &Gate,
    principal: &Principal<'_>,
    body: &QueryBody,
    via: Via,
) -> Result<Answered> {
    let began_at = gate.ledger().read()?.size()?;
    let Prepared {
        mut job,
        permits,
        delivery,
    } = prepare(gate, principal, body)?;
    if via == Via::Flight {
        job.form = Form::Arrow;
    }
    let snapshots = Vec::from_iter(job.sources.iter().map(|source| source.snapshot));
    let Outcome {
        fields_read,
        answer,
    } = gate.lakehouse().run_query(job, gate.monitor())?;

    let mut label = gate.site().labels.lowest();
    let mut banner = label.clone();
    let mut tables = Vec::new();
    let mut warnings = Vec::new();
    for ((permit, snapshot), fields) in permits.iter().zip(snapshots).zip(&fields_read) {
        label = label.join(&permit.label);
        banner = banner.join(&permit.label);
        let mut columns = Vec::new();
        for column in &permit.columns {
            // A query that could not be planned may have named any column.
            if fields.contains(&column.field) || answer.is_err() {
                label = label.join(&column.label);
            }
            if fields.contains(&column.field) && !column.is_masked {
                banner = banner.join(&column.label);
                columns.push(column.name.clone());
            }
        }
        warnings.extend(warnings_on(permit, fields));
        tables.push(TableRead {
            table: permit.table.name.clone(),
            snapshot,
            history_until: None,
            columns,
            masked: permit.masked(),
            is_filtered: !permit.filters.is_empty(),
        });
    }
    warnings.sort();
    warnings.dedup();

    let read = NewRead {
        began_at,
        via,
        tables,
        sql: Some(&body.sql),
        delivery: delivery.as_ref(),
        label,
    };
    let entry = record(gate, principal, read)?;
    Ok(Answered {
        answer: answer?,
        entry,
        banner,
        warnings,
    })
}

/// Returns the columns that a query would give. No row is read, so nothing is recorded.
pub fn describe(gate: &Gate, principal: &Principal<'_>, body: &QueryBody) -> Result<SchemaRef> {
    let job = Job {
        form: Form::Schema,
        ..prepare(gate, principal, body)?.job
    };
    Ok(gate
        .lakehouse()
        .run_query(job, gate.monitor())?
        .answer?
        .into_batches()?
        .schema())
}

/// Resolves a query's names, and records a refusal.
fn prepare(gate: &Gate, principal: &Principal<'_>, body: &QueryBody) -> Result<Prepared> {
    let gate = &gate.recorder()?;
    let person = principal.caller.person;
    let delivery = match body.request {
        Some(id) => Some(gate.visible_request(principal.caller.viewer(), id, "sql")?),
        None => None,
    };

    let prepared = resolve_all(gate, principal, body, delivery.clone());
    gate.record_if_refused("sql", person, prepared, |entry| match &delivery {
        Some(delivery) => Entry::about(delivery, entry.event).by(&person.name),
        None => entry,
    })
}

fn resolve_all(
    gate: &Gate,
    principal: &Principal<'_>,
    body: &QueryBody,
    delivery: Option<Request>,
) -> Result<Prepared> {
    let person = principal.caller.person;
    match &delivery {
        Some(_) if body.as_of.is_some() => {
            return Err(Error::invalid("a delivery is queried against today's main")
                .hint("leave out --as-of"));
        }
        Some(delivery) => delivery_to_query(gate, person, delivery)?,
        None => require_reader(person)?,
    }

    let readable = readable_tables(gate, person)?;
    let mut sources = Vec::new();
    let mut permits = Vec::new();
    let described = described_table(&body.sql);
    let names = match &described {
        Some(name) => vec![name.clone()],
        None => tables_in(&body.sql)?,
    };
    for written in names {
        let mut resolved = None;
        if let Some(delivery) = &delivery {
            resolved = staged_source(gate, person, delivery, &written)?;
        }
        let Resolved {
            permit,
            snapshot,
            staged,
        } = match resolved {
            Some(resolved) => resolved,
            None if written.is_table_function() && matching(&readable, &written).is_empty() => {
                continue;
            }
            None if delivery.is_some() && matching(&readable, &written).is_empty() => {
                return Err(unknown_table(&written)
                    .hint("a delivery's query reads `staged`, `main` and `result`"));
            }
            None => published_source(gate, principal, &readable, &written, body.as_of.as_deref())?,
        };

        let visible = permit.columns.iter().filter(|column| !column.is_masked);
        sources.push(Source {
            name: written,
            table: permit.table.name.clone(),
            snapshot,
            staged,
            visible: visible.map(|column| column.field).collect(),
            filters: permit.filters.clone(),
        });
        permits.push(permit);
    }

    let limits = &gate.site().reading;
    let sql = match permits.first() {
        Some(permit) if described.is_some() => description_query(permit),
        _ => body.sql.clone(),
    };
    let job = Job {
        sql,
        sources,
        form: Form::Json,
        timeout: limits.timeout,
        memory: limits.memory,
        max_rows: limits.max_rows,
    };
    Ok(Prepared {
        job,
        permits,
        delivery,
    })
}

/// Returns a query whose rows describe a table's columns.
fn description_query(permit: &Permit) -> String {
    let mut rows = Vec::new();
    for column in &permit.columns {
        let kind = permit.table.type_of(column.field).unwrap_or_default();
        rows.push(format!(
            "({}, {}, {})",
            string_literal(&column.name),
            string_literal(&kind),
            column.is_masked
        ));
    }
    format!(
        "SELECT * FROM (VALUES {}) AS described (name, type, masked)",
        rows.join(", ")
    )
}

fn published_source(
    gate: &Gate,
    principal: &Principal<'_>,
    readable: &[TableName],
    written: &WrittenName,
    as_of: Option<&str>,
) -> Result<Resolved> {
    let name = match matching(readable, written)[..] {
        [only] => only.clone(),
        // The permit tells a person who may read a dropped table what has become of it.
        [] => match matching(gate.site().labelled_tables(), written)[..] {
            [only] if may_read(gate.site(), principal.caller.person, only) => only.clone(),
            _ => return Err(unknown_table(written)),
        },
        ref several => {
            let problem = format!("{written} could be any of {}", text::list(several));
            return Err(Error::invalid(problem).hint("write the table's name with its namespace"));
        }
    };

    let permit = Permit::for_reader(gate, principal.caller.person, &name)?;
    let snapshot = choose_snapshot(gate, &permit.table, as_of)?;
    if let Some(off_limits) = &permit.off_limits {
        off_limits.require_none_in(&permit.table, snapshot)?;
    }
    Ok(Resolved {
        permit,
        snapshot,
        staged: None,
    })
}

/// Returns the tables that a name may mean. Case does not count, and the namespace may be left out.
pub(super) fn matching<'t>(
    tables: impl IntoIterator<Item = &'t TableName>,
    written: &WrittenName,
) -> Vec<&'t TableName> {
    let written = written.to_string();
    let is_meant = |table: &&TableName| {
        written.eq_ignore_ascii_case(&table.to_string())
            || written.eq_ignore_ascii_case(table.name())
    };
    tables.into_iter().filter(is_meant).collect()
}

fn warnings_on(permit: &Permit, fields_read: &BTreeSet<i32>) -> Vec<String> {
    let table = &permit.table.name;
    let masked = permit
        .columns
        .iter()
        .filter(|column| column.is_masked && fields_read.contains(&column.field));
    let masked = text::list(masked.map(|column| &column.name));

    let mut warnings = Vec::new();
    if !masked.is_empty() {
        warnings.push(format!("masked in {table}, and read as NULL: {masked}"));
    }
    if !permit.filters.is_empty() {
        warnings.push(format!(
            "you read only those rows of {table} that your row filter admits"
        ));
    }
    warnings
}

impl Answered {
    pub fn into_view(self) -> Result<QueryView> {
        #[derive(Deserialize)]
        struct Written {
            columns: Vec<ColumnOfAnswer>,
            rows: Box<RawValue>,
        }

        let Written { columns, rows } = self.answer.into_json()?;
        Ok(QueryView {
            entry: self.entry,
            banner: self.banner.to_string(),
            warnings: self.warnings,
            columns,
            rows,
        })
    }
}

impl QueryView {
    /// Returns each value of the first `max_rows` rows as JSON.
    pub fn values(&self, max_rows: usize) -> Result<Vec<Vec<&RawValue>>> {
        const UNREADABLE: &str = "cannot read a query's result";
        let rows: Vec<&RawValue> = serde_json::from_str(self.rows.get()).or_fault(UNREADABLE)?;
        rows.into_iter()
            .take(max_rows)
            .map(|row| serde_json::from_str(row.get()).or_fault(UNREADABLE))
            .collect()
    }

    /// Returns each value of the first `max_rows` rows as text.
    pub fn to_sheet(&self, max_rows: usize) -> Result<Sheet> {
        let as_text = |value: &&RawValue| {
            let is_text_or_null = value.get().starts_with(['"', 'n']);
            if is_text_or_null {
                serde_json::from_str(value.get()).unwrap_or_default()
            } else {
                Some(value.get().to_owned())
            }
        };
        Ok(Sheet {
            columns: self
                .columns
                .iter()
                .map(|column| column.name.clone())
                .collect(),
            rows: self
                .values(max_rows)?
                .iter()
                .map(|row| row.iter().map(as_text).collect())
                .collect(),
        })
    }
}
