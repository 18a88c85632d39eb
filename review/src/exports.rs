//! Asking for an export, and the ways in which one ends without a decision.

use chrono::{DateTime, TimeDelta, Utc};
use icelock_base::{Error, ErrorKind, Result, text};
use icelock_exporter::{Ask, MetricView, pipeline};
use icelock_ledger::{Entry, Event, Kind, Request, RequestId, State};
use icelock_site::TableName;
use icelock_trust::Role;
use icelock_validators::RuleSet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::recovery::give_up;
use crate::{Caller, Gate, Viewer, Writer};

/// Where a document or a whole table is to go, through review.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sending {
    pub destination: String,
    pub purpose: String,
}

pub fn metrics(gate: &Gate, viewer: Viewer<'_>) -> Result<Vec<MetricView>> {
    gate.exporter().catalogue(&|label| viewer.sees_metrics() && viewer.covers(gate.site(), label))
}

pub fn metric(gate: &Gate, viewer: Viewer<'_>, name: &str) -> Result<MetricView> {
    match gate.exporter().describe(name, &|label| viewer.sees_metrics() && viewer.covers(gate.site(), label)) {
        Err(error) if error.kind == ErrorKind::Refused => {
            gate.refuse(viewer, "metrics show", error.with_kind(ErrorKind::Unknown))
        }
        described => described,
    }
}

/// One that is not allowed makes no request, only a denial on the ledger.
pub fn export(gate: &Writer<'_>, caller: &Caller<'_>, ask: &Ask) -> Result<RequestId> {
    let (rules, exporter, person) = (begin_export(gate, &ask.purpose)?, gate.exporter(), caller.person);
    let metrics = ask.query.metrics.iter().map(|metric| text::clipped(metric)).collect();
    let frozen = match person.is(Role::Analyst) {
        true => exporter.permit(person, &ask.query, Some(&ask.destination)).and_then(|permitted| {
            pipeline::export_aggregates(
                &exporter,
                permitted,
                ask.format,
                &caller.order(&ask.destination, &ask.purpose),
                rules,
            )
        }),
        false => Err(Error::refused(format!("{} does not have the role analyst", person.name))
            .hint("have an analyst ask for the export")),
    };
    gate.logging_denial("export", person, frozen, |entry| Entry { metrics, ..entry })
}

/// Whoever asks must be cleared for every column, and two others must approve.
pub fn export_table(gate: &Writer<'_>, caller: &Caller<'_>, table: &TableName, sending: &Sending) -> Result<RequestId> {
    let (rules, person) = (begin_export(gate, &sending.purpose)?, caller.person);
    let is_cleared = gate.site().feeds_of(table).any(|feed| person.clearance.covers(&feed.label));
    let frozen = match (is_cleared, [Role::Analyst, Role::Auditor].into_iter().any(|role| person.is(role))) {
        (_, false) => Err(Error::refused(format!("{} is neither an analyst nor an auditor", person.name))
            .hint("have one of them ask")),
        (false, _) => Err(Error::unknown(format!("there is no table {table} that you may see"))
            .hint("name a feed's table within your clearance")),
        _ => pipeline::export_table(
            &gate.exporter(),
            table,
            &caller.order(&sending.destination, &sending.purpose),
            rules,
        ),
    };
    gate.logging_denial("table export", person, frozen, |entry| Entry { table: Some(table.clone()), ..entry })
}

pub fn withdraw(gate: &Writer<'_>, caller: &Caller<'_>, id: RequestId) -> Result<()> {
    let (request, person) = (gate.visible(caller.viewer(), id, "withdraw")?, caller.person);
    let withdrawn = gate.write(|transaction| match transaction.request(id)? {
        request if !can_be_withdrawn(id.kind) || !request.is_by(person) => {
            Err(Error::refused(format!("{id} is not an export or a change that {} asked for", person.name))
                .hint("a reviewer can reject it"))
        }
        request if request.state != State::Pending => {
            Err(Error::refused(format!("{id} is {}, and only a pending request can be withdrawn", request.state))
                .hint(format!("see `icelock show {id}`")))
        }
        request => {
            give_up(gate, transaction, &request)?;
            transaction.append(Entry::about(&request, Event::Withdrawn).by(&person.name))
        }
    });
    gate.logging_denial("withdraw", person, withdrawn, |entry| Entry::about(&request, entry.event).by(&person.name))
}

/// Requires a purpose, and returns the rules by which the export will be scanned.
pub fn begin_export<'g>(gate: &'g Writer<'_>, purpose: &str) -> Result<&'g RuleSet> {
    if purpose.trim().is_empty() {
        return Err(Error::invalid("an export needs a purpose").hint("say with --purpose what it is for"));
    }
    gate.configuration().rules()
}

/// When a pending export stops waiting for its reviewers.
pub(crate) fn expiry(gate: &Gate, request: &Request) -> Option<DateTime<Utc>> {
    let destination =
        gate.site().destinations.get(request.destination().filter(|_| request.state == State::Pending)?)?;
    request.created_at.checked_add_signed(TimeDelta::from_std(destination.expires_after).ok()?)
}

/// A delivery has a signed manifest and a sequence number, so only a reviewer can turn it away.
fn can_be_withdrawn(kind: Kind) -> bool {
    match kind {
        Kind::Export | Kind::Change => true,
        Kind::Import => false,
    }
}
