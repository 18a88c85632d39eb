//! Lists metrics and opens exports. It also has the two ways in which an export ends without a
//! decision, which are withdrawal and expiry.

use chrono::{DateTime, TimeDelta, Utc};
use icelock_base::{Error, ErrorKind, Result, text};
use icelock_exporter::{ExportParameters, Extent, MetricView, pipeline};
use icelock_ledger::{Entry, Event, Kind, Request, RequestId, State, Transaction};
use icelock_site::TableName;
use icelock_trust::{Person, Role};
use icelock_validators::RuleSet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::recovery::give_up;
use crate::{Caller, Gate, Viewer, Writer};

/// The destination and the purpose of a document or a whole table that is to be exported through
/// review.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sending {
    pub destination: String,
    pub purpose: String,
}

/// A request to transfer a table. After the first transfer to a destination, only what has changed
/// is sent.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TransferBody {
    pub destination: String,
    pub purpose: String,
    /// Sends the table with its history, for a new table at the other site.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub whole: bool,
    /// Sends every row of main as an update, for a site that has missed one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub all_rows: bool,
}

/// Returns the metrics that the viewer may see.
pub fn list_metrics(gate: &Gate, viewer: Viewer<'_>) -> Result<Vec<MetricView>> {
    gate.exporter()
        .catalogue(&|label| sees_metric_labelled(gate, viewer, label))
}

/// Returns one metric. A metric that the viewer may not see is reported as unknown, and the attempt
/// is recorded.
pub fn describe_metric(gate: &Gate, viewer: Viewer<'_>, name: &str) -> Result<MetricView> {
    match gate
        .exporter()
        .describe(name, &|label| sees_metric_labelled(gate, viewer, label))
    {
        Err(error) if error.kind == ErrorKind::Refused => {
            gate.refuse(viewer, "metrics show", error.with_kind(ErrorKind::Unknown))
        }
        described => described,
    }
}

/// Opens an export of metrics. An export that is not allowed opens no request, and leaves only a
/// denial on the ledger.
pub fn request_export(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    ask: &ExportParameters,
) -> Result<RequestId> {
    let rules = begin_export(gate, &ask.purpose)?;
    let opened = export_if_permitted(gate, caller, ask, rules);

    let metrics = ask
        .query
        .metrics
        .iter()
        .map(|metric| text::clipped(metric))
        .collect();
    gate.record_if_refused("export", caller.person, opened, |entry| Entry {
        metrics,
        ..entry
    })
}

/// Opens an export of a whole table. The requester must be cleared for every column, and two other
/// people must approve.
pub fn request_table_export(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    table: &TableName,
    sending: &TransferBody,
) -> Result<RequestId> {
    let rules = begin_export(gate, &sending.purpose)?;
    let person = caller.person;

    let has_role = person.is(Role::Analyst) || person.is(Role::Auditor);
    let is_cleared = gate
        .site()
        .feeds_of(table)
        .any(|feed| person.clearance.covers(&feed.label));
    let extent = match (sending.whole, sending.all_rows) {
        (false, false) => Extent::WhatIsNew,
        (false, true) => Extent::AllRows,
        (true, false) => Extent::Whole,
        (true, true) => {
            return Err(
                Error::invalid("`whole` and `all_rows` exclude each other").hint("give only one")
            );
        }
    };
    let opened = if !has_role {
        Err(Error::refused(format!(
            "{} is neither an analyst nor an auditor",
            person.name
        ))
        .hint("have one of them ask"))
    } else if !is_cleared {
        Err(
            Error::unknown(format!("there is no table {table} that you may see"))
                .hint("name a feed's table within your clearance"),
        )
    } else {
        let order = caller.order(&sending.destination, &sending.purpose);
        pipeline::export_table(&gate.exporter(), table, extent, &order, rules)
    };
    gate.record_if_refused("table export", person, opened, |entry| Entry {
        table: Some(table.clone()),
        ..entry
    })
}

/// Withdraws a pending export or change that the caller asked for.
pub fn withdraw(gate: &Writer<'_>, caller: &Caller<'_>, id: RequestId) -> Result<()> {
    let request = gate.visible_request(caller.viewer(), id, "withdraw")?;
    let person = caller.person;

    let withdrawn = gate.write(|transaction| record_withdrawal(gate, transaction, person, id));
    gate.record_if_refused("withdraw", person, withdrawn, |entry| {
        Entry::about(&request, entry.event).by(&person.name)
    })
}

/// Requires a purpose, and returns the rules by which the export will be scanned.
pub fn begin_export<'g>(gate: &'g Writer<'_>, purpose: &str) -> Result<&'g RuleSet> {
    if purpose.trim().is_empty() {
        return Err(Error::invalid("an export needs a purpose")
            .hint("say with --purpose what it is for")
            .in_field("purpose"));
    }
    gate.rules()
}

/// Returns the time at which a pending or returned export stops waiting for its reviewers, or `None` for any
/// other request.
pub(crate) fn expiry(gate: &Gate, request: &Request) -> Option<DateTime<Utc>> {
    if !matches!(request.state, State::Pending | State::Returned) {
        return None;
    }
    let destination = gate.site().destinations.get(request.destination()?)?;
    let expires_after = TimeDelta::from_std(destination.expires_after).ok()?;
    request.created_at.checked_add_signed(expires_after)
}

pub(crate) fn sees_metric_labelled(gate: &Gate, viewer: Viewer<'_>, label: &str) -> bool {
    viewer.sees_metrics() && viewer.sees_values_labelled(gate.site(), label)
}

pub(crate) fn require_analyst(person: &Person) -> Result<()> {
    if person.is(Role::Analyst) {
        return Ok(());
    }
    Err(
        Error::refused(format!("{} does not have the role analyst", person.name))
            .hint("have an analyst ask for the export"),
    )
}

fn export_if_permitted(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    ask: &ExportParameters,
    rules: &RuleSet,
) -> Result<RequestId> {
    let person = caller.person;
    require_analyst(person)?;

    let exporter = gate.exporter();
    let permitted = exporter.permit(person, &ask.query, Some(&ask.destination))?;
    let order = caller.order(&ask.destination, &ask.purpose);
    pipeline::export_aggregates(&exporter, permitted, ask.format, &order, rules)
}

fn record_withdrawal(
    gate: &Gate,
    transaction: &mut Transaction<'_>,
    person: &Person,
    id: RequestId,
) -> Result<()> {
    let request = transaction.request(id)?;
    if !can_be_withdrawn(id.kind) || !request.is_by(person) {
        return Err(Error::refused(format!(
            "{id} is not an export or a change that {} asked for",
            person.name
        ))
        .hint("a reviewer can reject it"));
    }
    if !matches!(request.state, State::Pending | State::Returned) {
        return Err(Error::refused(format!(
            "{id} is {}, and only a pending request can be withdrawn",
            request.state
        ))
        .hint(format!("see `icelock show {id}`")));
    }

    give_up(gate, transaction, &request)?;
    transaction.append(Entry::about(&request, Event::Withdrawn).by(&person.name))
}

/// A delivery has a signed manifest and a sequence number, so only a reviewer can turn it away.
fn can_be_withdrawn(kind: Kind) -> bool {
    match kind {
        Kind::Export | Kind::Change => true,
        Kind::Import => false,
    }
}
