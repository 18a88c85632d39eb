//! Finding a saved report and its earlier runs, and turning it into the queries for one period.

use std::collections::BTreeMap;

use icelock_base::{Check, Error, Finding, Report, Result, clock, text};
use icelock_ledger::{Event, Recorded, ReportRun, Request, RequestId, Search, Session, State};
use icelock_trust::Label;

use crate::metrics::{MetricFile, ReportTable, SavedReport};
use crate::permit::Plan;
use crate::question::ReportQuestion;
use crate::{Exporter, Period, Query};

/// Which report is to be run, and for which period.
pub struct ReportOrder<'a> {
    pub report: &'a SavedReport,
    pub period: Period,
    /// Whether the report's schedule asks, and not its requester in person.
    pub is_scheduled: bool,
}

/// A request that was opened as a run of a saved report.
pub struct PastRun {
    pub run: ReportRun,
    pub request: Request,
    /// Whether a purge or an erasure withdrew it, and no person.
    was_overtaken: bool,
}

impl PastRun {
    /// Returns whether a schedule has nothing more to ask for in a period. A trial run, which was
    /// withdrawn or made before the period's end, does not count. Nor does one that was overtaken.
    pub fn settles(&self, period: Period) -> bool {
        let is_trial = self.request.state == State::Withdrawn
            || self.request.created_at.date_naive() <= period.last_day();
        self.run.period == period.to_string()
            && !self.was_overtaken
            && (self.run.is_scheduled || !is_trial)
    }
}

impl<'a> Exporter<'a> {
    /// Returns every saved report.
    pub fn all_reports(&self) -> impl Iterator<Item = &'a SavedReport> + use<'a> {
        self.metrics.files().iter().flat_map(|file| &file.reports)
    }

    /// Returns the reports of which a viewer may see every metric and dimension, each with the
    /// label of its figures. `covers` says whether the viewer is cleared for a label.
    pub fn visible_reports(
        &self,
        covers: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<(&'a SavedReport, Label)>> {
        let mut visible = Vec::new();
        for file in self.metrics.files() {
            if file.reports.is_empty() || !covers(&file.label.to_string()) {
                continue;
            }
            let mut labels = BTreeMap::new();
            for metric in self.metric_views(file, covers)? {
                for dimension in metric.dimensions {
                    labels.insert(
                        dimension.name,
                        dimension.label.unwrap_or(file.label.to_string()),
                    );
                }
                labels.insert(metric.name, metric.label);
            }
            for report in &file.reports {
                let used: Option<Vec<&String>> =
                    report.names().iter().map(|name| labels.get(name)).collect();
                visible.extend(used.map(|used| (report, self.site.labels.highest(used))));
            }
        }
        Ok(visible)
    }

    /// Returns the runs of the report that has this name, oldest first.
    pub fn past_runs(session: &mut Session<'_>, name: &str) -> Result<Vec<PastRun>> {
        let search = Search {
            report: Some(name.to_owned()),
            ..Search::default()
        };
        let mut runs = Vec::new();
        for Recorded { entry, .. } in session.search(&search)? {
            if let (
                Event::Requested {
                    report: Some(run), ..
                },
                Some(id),
            ) = (entry.event, entry.request)
            {
                let request = session.request(id)?;
                let is_withdrawal_by_icelock = |recorded: &Recorded| {
                    matches!(recorded.entry.event, Event::Withdrawn)
                        && recorded.entry.actor.is_none()
                };
                let was_overtaken = request.state == State::Withdrawn
                    && session.history(id)?.iter().any(is_withdrawal_by_icelock);
                runs.push(PastRun {
                    run: *run,
                    request,
                    was_overtaken,
                });
            }
        }
        Ok(runs)
    }

    /// Returns what a run asks for, and the query of each of its tables.
    pub(crate) fn report_queries(
        &self,
        order: &ReportOrder<'_>,
    ) -> Result<(ReportQuestion, Vec<Query>)> {
        let ReportOrder {
            report,
            period,
            is_scheduled,
        } = *order;
        if period.first_day() > clock::now().date_naive() {
            return Err(
                Error::invalid(format!("the {} {period} has not begun", report.period))
                    .hint("name an earlier one")
                    .in_field("period"),
            );
        }
        let declares_it =
            |file: &&MetricFile| file.reports.iter().any(|own| own.name == report.name);
        let file = self
            .metrics
            .files()
            .iter()
            .find(declares_it)
            .ok_or_else(|| Error::fault("the report is in no metric file"))?;

        let mut tables = Vec::new();
        let mut queries = Vec::new();
        for table in &report.tables {
            let filters = table.filters_for(period)?;
            tables.push(ReportTable {
                filters: filters.iter().map(ToString::to_string).collect(),
                ..table.clone()
            });
            queries.push(table.query(&file.name, filters));
        }
        let run = ReportRun {
            name: report.name.clone(),
            period: period.to_string(),
            is_scheduled,
        };
        Ok((ReportQuestion { run, tables }, queries))
    }

    /// Returns the request that stands for this run already, if there is one. That is the
    /// requester's own open request for the period, of the same snapshot. A schedule never asks for
    /// a period twice. Fails if any other request for the period is open.
    pub(crate) fn existing_run(
        &self,
        order: &ReportOrder<'_>,
        plan: &Plan<'_>,
    ) -> Result<Option<RequestId>> {
        let ReportOrder {
            report,
            period,
            is_scheduled,
        } = *order;
        let runs = Self::past_runs(&mut self.ledger.read()?, &report.name)?;
        if is_scheduled && let Some(past) = runs.iter().rfind(|past| past.settles(period)) {
            return Ok(Some(past.request.id));
        }
        let is_open =
            |past: &&PastRun| past.run.period == period.to_string() && past.request.is_open();
        let Some(PastRun { request, .. }) = runs.iter().rfind(is_open) else {
            return Ok(None);
        };
        let is_the_same =
            request.is_by(plan.requester) && request.snapshot == Some(plan.inquiry.snapshot);
        if is_the_same && !is_scheduled {
            return Ok(Some(request.id));
        }
        Err(Error::refused(format!(
            "{} is {} for the report {} of {period}",
            request.id, request.state, report.name
        ))
        .hint("have it decided or withdrawn first")
        .in_field("period"))
    }

    /// Warns the reviewers of a period that has not ended, or that has left before.
    pub(crate) fn check_period(&self, order: &ReportOrder<'_>, report: &mut Report) -> Result<()> {
        let period = order.period;
        let mut problems = Vec::new();
        if period.last_day() >= clock::now().date_naive() {
            problems.push(format!("the period {period} has not ended"));
        }
        let mut runs = Self::past_runs(&mut self.ledger.read()?, &order.report.name)?;
        runs.retain(|past| {
            past.run.period == period.to_string() && past.request.has_begun_to_leave()
        });
        if !runs.is_empty() {
            problems.push(format!(
                "the report for {period} has left before, as {}",
                text::list(runs.iter().map(|past| past.request.id))
            ));
        }
        let warnings = problems
            .into_iter()
            .map(|problem| Finding::warning(Check::Quality, problem));
        report.record_check(
            Check::Quality,
            format!(
                "the period, from {} to {}",
                period.first_day(),
                period.last_day()
            ),
            warnings,
        );
        Ok(())
    }
}
