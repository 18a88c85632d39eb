//! The tools that an agent can call. None of them takes SQL, returns a row of a table, or decides
//! anything.

use icelock_base::{Context, Error, Result, text};
use icelock_exporter::{Computed, Freshness, MetricView, Permitted, Sheet, pipeline};
use icelock_ledger::{Event, EventKind, Kind, Recorded, RequestFilter, Search, State};
use icelock_site::{Agent, Tool};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::arguments::{ExportBody, Named, NoArguments, Queried};
use super::{CallRecord, ToolCall};

/// The most snapshots that the lineage tool lists.
const MOST_SNAPSHOTS: u64 = 20;

/// How much of its budget an agent has used so far.
#[derive(Default)]
struct BudgetUsage {
    cells: u64,
    /// The number of queries that gave no cell, or too many. Each still reveals something about the
    /// rows, so these are limited too.
    fruitless_queries: u64,
    /// Whether the present query has been answered before, on the same rows. A repeat costs
    /// nothing.
    is_repeat: bool,
}

/// What a query reads, which decides whether stale data is acceptable.
#[derive(Clone, Copy, PartialEq)]
enum Reads {
    CurrentData,
    ChosenSnapshot,
}

impl ToolCall<'_> {
    /// Runs a tool that the agent has been admitted to, and returns its answer.
    pub(super) fn run(&mut self, tool: Tool, agent: &Agent) -> Result<Value> {
        match tool {
            Tool::ListMetrics => self.list_metrics(),
            Tool::DescribeMetric => {
                serde_json::to_value(self.describe_metric()?).or_fault("cannot encode the metric")
            }
            Tool::QueryMetric => self.query_metric(agent),
            Tool::Lineage => self.lineage(),
            Tool::RequestExport => self.request_export(agent),
        }
    }

    fn list_metrics(&self) -> Result<Value> {
        let NoArguments {} = self.parse_arguments()?;
        let views = self
            .gate
            .exporter()
            .catalogue(&|label| self.is_cleared_for(label))?;

        let mut metrics = Vec::new();
        for view in views {
            let dimensions =
                Vec::from_iter(view.dimensions.into_iter().map(|dimension| dimension.name));
            metrics.push(json!({
                "name": view.name,
                "file": view.file,
                "description": view.definition.description.unwrap_or(view.formula),
                "label": view.label,
                "dimensions": dimensions,
            }));
        }
        Ok(json!({ "metrics": metrics }))
    }

    fn describe_metric(&mut self) -> Result<MetricView> {
        let Named { metric } = self.parse_arguments()?;
        self.entry.metrics = vec![text::clipped(&metric)];

        let view = self
            .gate
            .exporter()
            .describe(&metric, &|label| self.is_cleared_for(label))?;
        self.entry.table = Some(view.table.clone());
        self.entry.snapshot = view.freshness.as_ref().map(|freshness| freshness.snapshot);
        self.record
            .decisions
            .push(format!("its label, {}, is covered", view.label));
        Ok(view)
    }

    /// Lists the snapshots and deliveries behind a metric. An agent is not told who sent or
    /// approved them.
    fn lineage(&mut self) -> Result<Value> {
        let view = self.describe_metric()?;
        let published = Search {
            table: Some(view.table.to_string()),
            event: Some(EventKind::Published),
            limit: Some(MOST_SNAPSHOTS),
            ..Search::default()
        };

        let mut snapshots = Vec::new();
        for Recorded { entry, time, .. } in self.gate.ledger().read()?.search(&published)? {
            // The feed and the delivery are named only if the agent is cleared for the feed.
            let feed = entry
                .feed
                .as_ref()
                .and_then(|name| self.gate.site().feeds.get(name));
            let (feed_name, delivery) = match feed {
                Some(feed) if self.caller.person.clearance.covers(&feed.label) => {
                    (Some(&feed.name), entry.request)
                }
                _ => (None, None),
            };
            snapshots.push(json!({
                "snapshot": entry.snapshot,
                "time": time,
                "feed": feed_name,
                "delivery": delivery,
            }));
        }

        Ok(json!({
            "metric": view.name,
            "file": view.file,
            "formula": view.formula,
            "table": view.table,
            "freshness": view.freshness,
            "snapshots": snapshots,
        }))
    }

    /// Computes one metric's protected figures, and charges their cells to the agent's budget.
    fn query_metric(&mut self, agent: &Agent) -> Result<Value> {
        let query = self.parse_arguments::<Queried>()?.into_query()?;
        self.entry.metrics = query
            .metrics
            .iter()
            .map(|metric| text::clipped(metric))
            .collect();

        self.gate.recover_except(|_| false)?;
        let exporter = self.gate.exporter();
        let permitted = exporter.permit(self.caller.person, &query, None)?;
        let source = self.record_source_and_require_fresh(&permitted, Reads::CurrentData)?;

        // The budget is checked before any row is read, so that this refusal cannot depend on the
        // data.
        let usage = self.budget_usage(&source)?;
        let cells_left = agent.cells.saturating_sub(usage.cells);
        usage.require_room_for_query(agent)?;

        self.has_run_query = true;
        let computed = exporter.compute(&permitted)?;
        for record in &computed.report.checks {
            self.record.decisions.push(format!(
                "{} {}: {}",
                record.check, record.outcome, record.detail
            ));
        }
        let sheet = sheet_for_agent(&computed)?;

        let cost = if usage.is_repeat {
            0
        } else {
            sheet.rows.len() as u64
        };
        if cost > cells_left {
            return Err(Error::refused(format!(
                "this has more cells than the {} left of your budget",
                text::thousands(cells_left)
            ))
            .hint("ask for fewer dimensions, or request an export"));
        }
        self.record.decisions.push(format!(
            "{} of the {} left of its budget",
            text::counted(cost, "cell"),
            text::thousands(cells_left)
        ));
        self.computed = Some(computed);
        self.charged_cells = cost;

        Ok(json!({
            "columns": sheet.columns,
            "rows": sheet.rows,
            "label": permitted.label().to_string(),
            "snapshot": source.snapshot,
            "as_of": source.as_of,
            "cells_left": cells_left - cost,
            "note": "An absent cell is empty or withheld. These figures must stay inside this \
                 site.",
        }))
    }

    /// Opens an export for people to review. The agent is given its id, and no figures.
    fn request_export(&mut self, agent: &Agent) -> Result<Value> {
        let ask = self.parse_arguments::<ExportBody>()?.ask()?;
        self.entry.metrics = ask
            .query
            .metrics
            .iter()
            .map(|metric| text::clipped(metric))
            .collect();

        let writer = self.gate.recover_except(|_| false)?;
        let rules = crate::exports::begin_export(&writer, &ask.purpose)?;
        self.require_room_for_export(agent)?;

        let exporter = self.gate.exporter();
        let permitted = exporter.permit(self.caller.person, &ask.query, Some(&ask.destination))?;
        let reads = if ask.query.as_of.is_some() {
            Reads::ChosenSnapshot
        } else {
            Reads::CurrentData
        };
        self.record_source_and_require_fresh(&permitted, reads)?;

        let label = permitted.label().to_string();
        let order = self.caller.order(&ask.destination, &ask.purpose);
        let id = pipeline::export_aggregates(&exporter, permitted, ask.format, &order, rules)?;
        self.entry.request = Some(id);
        self.record.decisions.push(format!(
            "its label, {label}, is covered, also by {}",
            ask.destination
        ));

        let state = self.gate.ledger().read()?.request(id)?.state;
        Ok(json!({ "id": id, "state": state, "label": label }))
    }

    /// Adds up the agent's earlier calls. `source` is what the present query reads.
    #[expect(
        clippy::disallowed_methods,
        reason = "the agent's own SQL is only compared"
    )]
    fn budget_usage(&self, source: &Freshness) -> Result<BudgetUsage> {
        let mut session = self.gate.ledger().read()?;
        let mut usage = BudgetUsage::default();
        for Recorded { entry, .. } in session.search(&self.search_for_agents_calls())? {
            let Event::Called {
                cells,
                call,
                was_fruitless,
                ..
            } = entry.event
            else {
                continue;
            };
            usage.cells += cells;
            usage.fruitless_queries += u64::from(was_fruitless);

            if cells > 0 && entry.snapshot == Some(source.snapshot) {
                let earlier_call = session.annex::<CallRecord>(&call)?;
                usage.is_repeat |= earlier_call.sql == self.record.sql;
            }
        }
        Ok(usage)
    }

    /// Fails if the agent has as many pending exports as it may have. The limit exists because
    /// pending exports reserve their cells in the release history, as anyone's do.
    fn require_room_for_export(&self, agent: &Agent) -> Result<()> {
        let filter = RequestFilter {
            state: Some(State::Pending),
            kind: Some(Kind::Export),
            ..RequestFilter::default()
        };
        let pending = self.gate.ledger().read()?.requests(&filter)?;

        let pending_by_agent = pending
            .iter()
            .filter(|request| request.is_by(self.caller.person))
            .count();
        if pending_by_agent >= agent.pending_exports {
            return Err(Error::refused(format!(
                "you may have {} pending",
                text::counted(agent.pending_exports, "export")
            ))
            .hint("wait until one is decided"));
        }
        Ok(())
    }

    /// Notes in the call's record what the query reads, and fails if that should be current but is
    /// stale. A person is only warned of stale data, but an agent would pass it on as current.
    fn record_source_and_require_fresh(
        &mut self,
        permitted: &Permitted<'_>,
        reads: Reads,
    ) -> Result<Freshness> {
        let source = permitted.sources()[0].clone();
        self.entry.table = Some(source.table.clone());
        self.entry.snapshot = Some(source.snapshot);
        self.record.sql = Some(permitted.sql());

        if source.is_stale && reads == Reads::CurrentData {
            return Err(Error::refused(format!(
                "the data is stale: {} last changed at {}",
                source.table,
                text::time(source.as_of)
            ))
            .hint("ask again after its next delivery"));
        }
        self.record
            .decisions
            .push(format!("the data is as of {}", text::time(source.as_of)));
        Ok(source)
    }

    fn is_cleared_for(&self, label: &str) -> bool {
        self.caller
            .viewer()
            .sees_values_labelled(self.gate.site(), label)
    }

    fn parse_arguments<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.record.arguments).map_err(|cause| {
            Error::invalid(format!(
                "the arguments cannot be read: {}",
                text::clipped(&cause.to_string())
            ))
            .hint("follow the tool's schema")
            .caused_by(cause)
        })
    }
}

impl BudgetUsage {
    /// Fails if the agent has used up its cells or its fruitless queries, unless the query is a
    /// repeat.
    fn require_room_for_query(&self, agent: &Agent) -> Result<()> {
        if self.is_repeat {
            return Ok(());
        }

        let hint =
            "request an export, or repeat an earlier query on a table that has not changed since";
        if self.cells >= agent.cells {
            return Err(Error::refused("nothing is left of your budget").hint(hint));
        }
        if self.fruitless_queries >= agent.cells {
            return Err(Error::refused(
                "as many of your queries have given no cell as your budget has cells",
            )
            .hint(hint));
        }
        Ok(())
    }
}

/// Returns the figures that an agent may be given. Fails if the query failed, or if its result
/// needs a person's review.
fn sheet_for_agent(computed: &Computed) -> Result<Sheet> {
    let Some(sheet) = computed.sheet() else {
        return Err(Error::refused("the query fails for some row")
            .hint("tell whoever keeps the metric file"));
    };
    if computed.needs_review {
        return Err(Error::refused(
            "a snapshot that an earlier release read has expired or lost rows, so a person must \
             judge this",
        )
        .hint(
            "request an export, whose reviewers are told which release it is, and how to end \
             this",
        ));
    }
    Ok(sheet.clone())
}
