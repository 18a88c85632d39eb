//! Lists saved reports and runs them, for a person or on their schedules.

use chrono::{DateTime, TimeDelta, Utc};
use icelock_base::{Error, Result, clock, text};
use icelock_exporter::pipeline::{self, Order};
use icelock_exporter::{Exporter, Period, ReportOrder, SavedReport, Schedule};
use icelock_ledger::{RequestId, State};
use icelock_site::Clock;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::exports::{begin_export, require_analyst, sees_metric_labelled};
use crate::{Caller, Gate, Viewer, Writer};

/// The most periods that a schedule catches up on, after the server has been stopped.
const MAX_MISSED_PERIODS: usize = 12;

/// A saved report, and how it stands.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ReportView {
    #[serde(flatten)]
    pub definition: SavedReport,
    pub label: String,
    /// The last period that has ended, which a run covers unless it names another.
    pub last_period: String,
    /// The newest run that the viewer may see.
    pub last_run: Option<RunBrief>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RunBrief {
    pub id: RequestId,
    pub period: String,
    pub state: State,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunBody {
    /// The period, such as `2026-03`. The default is the last that has ended.
    pub period: Option<String>,
}

/// Returns the reports of which the viewer may see every metric and dimension.
pub fn list_reports(gate: &Gate, viewer: Viewer<'_>) -> Result<Vec<ReportView>> {
    let mut views = Vec::new();
    for (report, label) in gate
        .exporter()
        .visible_reports(&|label| sees_metric_labelled(gate, viewer, label))?
    {
        let runs = Exporter::past_runs(&mut gate.ledger().read()?, &report.name)?;
        let last_run = runs
            .into_iter()
            .rfind(|past| viewer.sees_request(gate.site(), &past.request));
        views.push(ReportView {
            definition: report.clone(),
            label: label.to_string(),
            last_period: last_ended(report, clock::now()).to_string(),
            last_run: last_run.map(|past| RunBrief {
                id: past.request.id,
                period: past.run.period,
                state: past.request.state,
            }),
        });
    }
    Ok(views)
}

/// Opens one request for all of a report's tables. A refusal is recorded on the ledger.
pub fn run_report(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    name: &str,
    body: &RunBody,
) -> Result<RequestId> {
    let opened = run_if_permitted(gate, caller, name, body);
    gate.record_if_refused("report run", caller.person, opened, |entry| entry)
}

/// Returns each report that has a schedule.
pub fn scheduled_reports(gate: &Gate) -> impl Iterator<Item = &SavedReport> {
    gate.exporter()
        .all_reports()
        .filter(|report| report.schedule.is_some())
}

/// Asks for each period of a report that is due, and returns what came of each. One that fails
/// holds up no other, and a refusal is recorded on the ledger.
pub fn run_if_due(gate: &Gate, report: &SavedReport) -> Result<Vec<Result<RequestId>>> {
    let Some(schedule) = &report.schedule else {
        return Ok(Vec::new());
    };
    let due = due_periods(gate, report, schedule)?;
    if due.is_empty() {
        return Ok(Vec::new());
    }
    let requester = gate.site().people.get(&schedule.requester).ok_or_else(|| {
        Error::refused(format!(
            "its requester, {}, is not declared",
            schedule.requester
        ))
        .hint("name an analyst under its `schedule`")
    })?;

    let gate = &gate.writer()?;
    let rules = begin_export(gate, &report.purpose)?;
    let order = Order {
        requester,
        key: None,
        destination: &report.destination,
        purpose: &report.purpose,
        reuses_pending: false,
    };
    let mut outcomes = Vec::new();
    for period in due {
        let run = ReportOrder {
            report,
            period,
            is_scheduled: true,
        };
        let opened = require_analyst(requester)
            .and_then(|()| pipeline::export_report(&gate.exporter(), &run, &order, rules));
        let opened = opened.map_err(|error| error.at(period));
        outcomes.push(gate.record_if_refused(
            "report run, on its schedule",
            requester,
            opened,
            |entry| entry,
        ));
    }
    Ok(outcomes)
}

fn run_if_permitted(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    name: &str,
    body: &RunBody,
) -> Result<RequestId> {
    require_analyst(caller.person)?;
    let exporter = gate.exporter();
    let visible =
        exporter.visible_reports(&|label| sees_metric_labelled(gate, caller.viewer(), label))?;
    let Some((report, _)) = visible.iter().find(|(report, _)| report.name == name) else {
        let names = visible.iter().map(|(report, _)| report.name.as_str());
        return Err(Error::unknown(format!(
            "no report {:?} is declared within your clearance",
            text::clipped(name)
        ))
        .hint(text::suggest(name, names)));
    };
    let period = match &body.period {
        Some(written) => Period::parse(report.period, written)?,
        None => last_ended(report, clock::now()),
    };
    let run = ReportOrder {
        report,
        period,
        is_scheduled: false,
    };
    let order = caller.order(&report.destination, &report.purpose);
    pipeline::export_report(
        &exporter,
        &run,
        &order,
        begin_export(gate, &report.purpose)?,
    )
}

fn last_ended(report: &SavedReport, now: DateTime<Utc>) -> Period {
    Period::containing(report.period, now.date_naive()).previous()
}

/// Returns the periods that are due and have no request, oldest first. A schedule that has never
/// run begins with the latest.
fn due_periods(gate: &Gate, report: &SavedReport, schedule: &Schedule) -> Result<Vec<Period>> {
    let now = Clock::of(&gate.site().layout).read()?.earliest();
    let latest = last_ended(
        report,
        now - TimeDelta::from_std(schedule.after()).unwrap_or_default(),
    );

    let runs = Exporter::past_runs(&mut gate.ledger().read()?, &report.name)?;
    let scheduled = runs.iter().filter(|past| past.run.is_scheduled);
    let began = scheduled
        .filter_map(|past| Period::parse(report.period, &past.run.period).ok())
        .map(Period::first_day)
        .min();

    let periods = std::iter::successors(Some(latest), |period| Some(period.previous()))
        .take(MAX_MISSED_PERIODS);
    let mut due = Vec::from_iter(
        periods.filter(|period| period.first_day() >= began.unwrap_or(latest.first_day())),
    );
    due.retain(|period| !runs.iter().any(|past| past.settles(*period)));
    due.reverse();
    Ok(due)
}
