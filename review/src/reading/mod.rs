//! Governed reading: who may read which rows, by SQL or through an engine of their own.
//!
//! ```text
//! person -> permit -> published snapshots only, masked -> recorded -> shown
//! ```
//!
//! Every way of reading a table begins with a [`Permit`](permit::Permit), which only `permit.rs`
//! makes. Nothing reaches the person before [`record`] has put the read on the ledger.

mod as_of;
pub mod catalog;
pub mod clients;
mod fetch;
mod permit;
mod query;
mod staged;

use icelock_base::{Error, Result};
pub use icelock_lakehouse::reading::{Answer, worker as query_worker};
use icelock_ledger::{Entry, Event, Read, Request, TableRead, Via};
use icelock_site::TableName;
use icelock_trust::Label;

pub(crate) use self::fetch::may_fetch;
pub use self::fetch::{Fetched, fetch, list_files};
pub(crate) use self::permit::validate_row_filters;
pub use self::permit::{readable_schema, readable_tables};
pub use self::query::{Answered, ColumnOfAnswer, QueryBody, QueryView, describe, query};
pub(crate) use self::staged::may_query;
use crate::{Caller, Gate};

/// A person who reads, and the client credentials through which they do, if any.
pub struct Principal<'a> {
    pub caller: Caller<'a>,
    pub client: Option<String>,
}

/// A read that is about to be recorded.
struct NewRead<'a> {
    /// The size of the ledger before anything was looked at.
    began_at: u64,
    via: Via,
    tables: Vec<TableRead>,
    sql: Option<&'a str>,
    /// The delivery whose staged rows were queried.
    delivery: Option<&'a Request>,
    label: Label,
}

impl<'a> From<Caller<'a>> for Principal<'a> {
    fn from(caller: Caller<'a>) -> Self {
        Self {
            caller,
            client: None,
        }
    }
}

/// Puts a read on the ledger, and returns its position. Fails if one of its tables was closed while
/// the query ran.
fn record(gate: &Gate, principal: &Principal<'_>, read: NewRead<'_>) -> Result<u64> {
    let mut names = Vec::<TableName>::new();
    for own in &read.tables {
        if !names.contains(&own.table) {
            names.push(own.table.clone());
        }
    }

    gate.recorder()?.write(|transaction| {
        for name in &names {
            permit::require_open(transaction, name)?;
            if transaction.is_cleansed_since(name, read.began_at)? {
                return Err(Error::refused(format!(
                    "rows of {name} were deleted while it was being read"
                ))
                .hint("try again"));
            }
        }
        let request = read.delivery.map(|delivery| delivery.id);
        if let Some(before) = read.delivery {
            let now = transaction.request(before.id)?;
            staged::require_not_concealed(&now)?;
            if now.lacks_originals && !before.lacks_originals {
                return Err(Error::refused(format!(
                    "rows of {} were erased while it was being read",
                    now.id
                ))
                .hint(format!("see `icelock show {}`", now.id)));
            }
        }

        let query = match read.sql {
            Some(sql) => Some(transaction.attach(request, &sql)?),
            None => None,
        };
        let snapshot = read.tables.first().and_then(|first| first.snapshot);
        let event = Event::Read(Box::new(Read {
            via: read.via,
            client: principal.client.clone(),
            tables: read.tables,
            query,
            label: read.label.to_string(),
            file: None,
        }));

        let position = transaction.size()?;
        transaction.append(Entry {
            request,
            feed: read.delivery.and_then(Request::feed).cloned(),
            table: names.first().cloned(),
            more_tables: names.iter().skip(1).cloned().collect(),
            snapshot,
            ..Entry::new(event).by(&principal.caller.person.name)
        })?;
        Ok(position)
    })
}
