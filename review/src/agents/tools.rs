//! What each tool does. None takes SQL, gives a row of a table, or decides anything.

use icelock_base::{Context, Error, Result, text};
use icelock_exporter::{Freshness, MetricView, Permitted, pipeline};
use icelock_ledger::{Event, EventKind, Kind, Recorded, RequestFilter, Search, State};
use icelock_site::{Agent, Tool};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::arguments::{ExportBody, Named, NoArguments, Queried};
use super::{CallRecord, Visit};

const SNAPSHOTS_TOLD: u64 = 20;

/// What an agent has had so far.
#[derive(Default)]
struct Spending {
    cells: u64,
    /// Queries that gave no cell, or too many. Each still tells something of the rows, so they are limited too.
    fruitless: u64,
    /// This same query was answered on the same rows before.
    is_repeat: bool,
}

impl Visit<'_> {
    pub fn run(&mut self, tool: Tool, agent: &Agent) -> Result<Value> {
        match tool {
            Tool::ListMetrics => self.list(),
            Tool::DescribeMetric => serde_json::to_value(self.describe()?).or_fault("cannot encode the metric"),
            Tool::QueryMetric => self.query(agent),
            Tool::Lineage => self.lineage(),
            Tool::RequestExport => self.export(agent),
        }
    }

    fn list(&self) -> Result<Value> {
        let NoArguments {} = self.arguments()?;
        let brief = |view: MetricView| {
            json!({
                "name": view.name, "file": view.file, "description": view.definition.description.unwrap_or(view.formula), "label": view.label,
                "dimensions": Vec::from_iter(view.dimensions.into_iter().map(|dimension| dimension.name)),
            })
        };
        let views = self.gate.exporter().catalogue(&|label| self.covers(label))?;
        Ok(json!({ "metrics": Vec::from_iter(views.into_iter().map(brief)) }))
    }

    fn describe(&mut self) -> Result<MetricView> {
        let Named { metric } = self.arguments()?;
        self.entry.metrics = vec![text::clipped(&metric)];
        let view = self.gate.exporter().describe(&metric, &|label| self.covers(label))?;
        (self.entry.table, self.entry.snapshot) =
            (Some(view.table.clone()), view.freshness.as_ref().map(|freshness| freshness.snapshot));
        self.record.decisions.push(format!("its label, {}, is covered", view.label));
        Ok(view)
    }

    /// Who sent and who approved is no business of an agent's.
    fn lineage(&mut self) -> Result<Value> {
        let view = self.describe()?;
        let published = Search {
            table: Some(view.table.to_string()),
            event: Some(EventKind::Published),
            limit: Some(SNAPSHOTS_TOLD),
            ..Search::default()
        };
        let mut snapshots = Vec::new();
        for recorded in self.gate.ledger().read()?.search(&published)? {
            let feed = recorded.entry.feed.as_ref().and_then(|feed| self.gate.site().feeds.get(feed));
            let feed = feed.filter(|feed| self.caller.person.clearance.covers(&feed.label)).map(|feed| &feed.name);
            snapshots.push(json!({ "snapshot": recorded.entry.snapshot, "time": recorded.time, "feed": feed, "delivery": feed.and(recorded.entry.request) }));
        }
        Ok(
            json!({ "metric": view.name, "file": view.file, "formula": view.formula, "table": view.table, "freshness": view.freshness, "snapshots": snapshots }),
        )
    }

    fn query(&mut self, agent: &Agent) -> Result<Value> {
        let (query, exporter) = (self.arguments::<Queried>()?.query()?, self.gate.exporter());
        self.entry.metrics = query.metrics.iter().map(|metric| text::clipped(metric)).collect();
        self.gate.recover_except(|_| false)?;
        let permitted = exporter.permit(self.caller.person, &query, None)?;
        let source = self.require_fresh(&permitted, true)?;
        let Spending { cells, fruitless, is_repeat } = self.spending(&source)?;
        let left = agent.cells.saturating_sub(cells);
        // Before any row is read, so that the refusal cannot depend on what is there.
        if left == 0 && !is_repeat {
            return Err(Error::refused("nothing is left of your budget")
                .hint("request an export, or repeat an earlier query on a table that has not changed since"));
        } else if fruitless >= agent.cells && !is_repeat {
            return Err(Error::refused("as many of your queries have given no cell as your budget has cells")
                .hint("request an export, or repeat an earlier query on a table that has not changed since"));
        }
        self.has_run = true;
        let computed = exporter.compute(&permitted)?;
        let checks = computed
            .report
            .checks
            .iter()
            .map(|record| format!("{} {}: {}", record.check, record.outcome, record.detail));
        self.record.decisions.extend(checks);
        let sheet = computed
            .sheet()
            .cloned()
            .ok_or_else(|| Error::refused("the query fails for some row").hint("tell whoever keeps the metric file"))?;
        if computed.needs_review {
            return Err(Error::refused(
                "a snapshot that an earlier release read has expired or lost rows, so a person must judge this",
            )
            .hint("request an export, whose reviewers are told which release it is, and how to end this"));
        }
        let needed = if is_repeat { 0 } else { sheet.rows.len() as u64 };
        if needed > left {
            return Err(Error::refused(format!(
                "this has more cells than the {} left of your budget",
                text::thousands(left)
            ))
            .hint("ask for fewer dimensions, or request an export"));
        }
        self.record.decisions.push(format!(
            "{} of the {} left of its budget",
            text::counted(needed, "cell"),
            text::thousands(left)
        ));
        (self.computed, self.cells) = (Some(computed), needed);
        Ok(json!({
            "columns": sheet.columns, "rows": sheet.rows, "label": permitted.label().to_string(), "snapshot": source.snapshot, "as_of": source.as_of,
            "cells_left": left - needed, "note": "An absent cell is empty or withheld. These figures must stay inside this site.",
        }))
    }

    #[expect(clippy::disallowed_methods, reason = "the agent's own SQL is only compared")]
    fn spending(&self, source: &Freshness) -> Result<Spending> {
        let mut session = self.gate.ledger().read()?;
        let mut spending = Spending::default();
        for Recorded { entry, .. } in session.search(&self.own_calls())? {
            let Event::Called { cells, call, was_fruitless, .. } = entry.event else { continue };
            spending.cells += cells;
            spending.fruitless += u64::from(was_fruitless);
            if cells > 0 && entry.snapshot == Some(source.snapshot) {
                spending.is_repeat |= session.annex::<CallRecord>(&call)?.sql == self.record.sql;
            }
        }
        Ok(spending)
    }

    /// Its pending exports hold their cells as anyone's do, so it may have only a few.
    fn export(&mut self, agent: &Agent) -> Result<Value> {
        let (ask, exporter) = (self.arguments::<ExportBody>()?.ask()?, self.gate.exporter());
        self.entry.metrics = ask.query.metrics.iter().map(|metric| text::clipped(metric)).collect();
        let writer = self.gate.recover_except(|_| false)?;
        let rules = crate::exports::begin_export(&writer, &ask.purpose)?;
        let pending =
            RequestFilter { state: Some(State::Pending), kind: Some(Kind::Export), ..RequestFilter::default() };
        if self
            .gate
            .ledger()
            .read()?
            .requests(&pending)?
            .iter()
            .filter(|request| request.is_by(self.caller.person))
            .count()
            >= agent.pending_exports
        {
            return Err(Error::refused(format!(
                "you may have {} pending",
                text::counted(agent.pending_exports, "export")
            ))
            .hint("wait until one is decided"));
        }
        let permitted = exporter.permit(self.caller.person, &ask.query, Some(&ask.destination))?;
        self.require_fresh(&permitted, ask.query.as_of.is_none())?;
        let label = permitted.label().to_string();
        let order = self.caller.order(&ask.destination, &ask.purpose);
        let id = pipeline::export_aggregates(&exporter, permitted, ask.format, &order, rules)?;
        self.entry.request = Some(id);
        self.record.decisions.push(format!("its label, {label}, is covered, also by {}", ask.destination));
        Ok(json!({ "id": id, "state": self.gate.ledger().read()?.request(id)?.state, "label": label }))
    }

    /// Also notes what it reads. A person is only warned of stale data, but an agent would pass it on as current.
    fn require_fresh(&mut self, permitted: &Permitted<'_>, is_current: bool) -> Result<Freshness> {
        let source = permitted.sources()[0].clone();
        (self.entry.table, self.entry.snapshot, self.record.sql) =
            (Some(source.table.clone()), Some(source.snapshot), Some(permitted.sql()));
        if source.is_stale && is_current {
            return Err(Error::refused(format!(
                "the data is stale: {} last changed at {}",
                source.table,
                text::time(source.as_of)
            ))
            .hint("ask again after its next delivery"));
        }
        self.record.decisions.push(format!("the data is as of {}", text::time(source.as_of)));
        Ok(source)
    }

    fn covers(&self, label: &str) -> bool {
        self.caller.viewer().covers(self.gate.site(), label)
    }

    fn arguments<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.record.arguments).map_err(|cause| {
            Error::invalid(format!("the arguments cannot be read: {}", text::clipped(&cause.to_string())))
                .hint("follow the tool's schema")
        })
    }
}
