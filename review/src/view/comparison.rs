//! How the figures of a report differ from those of its last release.
//!
//! Only figures that leave are compared, so the comparison shows a viewer nothing that the two
//! requests do not.

use std::collections::{HashMap, HashSet};

use icelock_base::{Result, text};
use icelock_exporter::{Exporter, ReportTable, Sheet};
use icelock_ledger::{Request, RequestId, Session, State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ExportView;
use super::export::further_sheets;
use crate::Gate;
use crate::sight::Sight;

/// The most figures of one table that are listed as its largest changes.
const MOST_CHANGES: usize = 5;

/// The most cells that are named as new or as gone.
const MOST_NAMED: usize = 5;

/// What has changed since a report's last release.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Comparison {
    /// That release.
    pub id: RequestId,
    pub period: String,
    /// A row for each table, which says how its cells differ.
    pub tables: Sheet,
    /// The figures of each table that have changed most, in proportion.
    pub largest_changes: Sheet,
}

type Cell = Option<String>;

/// One table of one run.
struct Figures<'a> {
    table: &'a ReportTable,
    sheet: &'a Sheet,
}

/// Returns `None` unless the export is a report that has left before, and the viewer may see the
/// figures of both runs.
pub(super) fn since_last_release(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    request: &Request,
    view: &ExportView,
) -> Result<Option<Comparison>> {
    let (Some(report), Some(result)) = (&view.report, &view.result) else {
        return Ok(None);
    };
    let mut runs = Exporter::past_runs(session, &report.run.name)?;
    runs.retain(|past| {
        past.request.id < request.id
            && past.request.state == State::Released
            && sight.viewer.sees_request(gate.site(), &past.request)
    });
    // Periods of one length sort as their names do.
    runs.retain(|past| past.run.period <= report.run.period);
    let Some(last) = runs.into_iter().max_by_key(|past| past.run.period.clone()) else {
        return Ok(None);
    };

    let contents = gate.contents(session, &last.request)?;
    let question = contents.question(sight, session)?;
    let (Some(last_report), Some(last_result)) = (
        &question.report,
        contents.result(sight, session, &question)?,
    ) else {
        return Ok(None);
    };
    let last_more = further_sheets(session, sight, &contents, &question)?;

    let now = figures(&report.tables, result, &view.more);
    let before = figures(&last_report.tables, &last_result, &last_more);
    let mut summaries = Vec::new();
    let mut changes = Vec::new();
    for table in &now {
        let summary = match before
            .iter()
            .find(|earlier| earlier.table.name == table.table.name)
        {
            None => "the table is new".to_owned(),
            Some(earlier) if earlier.sheet.columns != table.sheet.columns => format!(
                "it had other columns: {}",
                text::list(&earlier.sheet.columns[1..])
            ),
            Some(earlier) => {
                changes.extend(table.largest_changes(earlier));
                table.describe_cells(earlier)
            }
        };
        summaries.push([table.table.name.clone(), summary]);
    }
    for gone in before.iter().filter(|earlier| {
        now.iter()
            .all(|table| table.table.name != earlier.table.name)
    }) {
        summaries.push([gone.table.name.clone(), "the table is gone".to_owned()]);
    }
    Ok(Some(Comparison {
        id: last.request.id,
        period: last.run.period,
        tables: Sheet::new(["table", "cells"], summaries),
        largest_changes: Sheet::new(
            ["table", "cell", "metric", "last", "now", "change"],
            changes,
        ),
    }))
}

fn figures<'a>(
    tables: &'a [ReportTable],
    first: &'a Sheet,
    more: &'a [super::NamedSheet],
) -> Vec<Figures<'a>> {
    let sheets = std::iter::once(first).chain(more.iter().map(|more| &more.sheet));
    tables
        .iter()
        .zip(sheets)
        .map(|(table, sheet)| Figures { table, sheet })
        .collect()
}

impl Figures<'_> {
    /// Returns each row's dimensions and its figures, without the period that comes before them.
    fn rows(&self) -> impl Iterator<Item = (&[Cell], &[Cell])> {
        self.sheet
            .rows
            .iter()
            .filter_map(|row| row.get(1..)?.split_at_checked(self.table.dimensions.len()))
    }

    fn describe_cells(&self, earlier: &Self) -> String {
        let mut parts = vec![format!(
            "{}, and {} last time",
            self.sheet.rows.len(),
            earlier.sheet.rows.len()
        )];
        for (word, having, lacking) in [("new", self, earlier), ("gone", earlier, self)] {
            let known = HashSet::<&[Cell]>::from_iter(lacking.rows().map(|(key, _)| key));
            let only = Vec::from_iter(
                having
                    .rows()
                    .map(|(key, _)| key)
                    .filter(|key| !known.contains(key)),
            );
            if !only.is_empty() {
                let rest = if only.len() > MOST_NAMED { ", ..." } else { "" };
                let names = text::list(only.iter().take(MOST_NAMED).map(|key| name_of(key)));
                parts.push(format!("{} {word} ({names}{rest})", only.len()));
            }
        }
        parts.join("; ")
    }

    fn largest_changes(&self, earlier: &Self) -> Vec<[String; 6]> {
        let earlier_rows = HashMap::<&[Cell], &[Cell]>::from_iter(earlier.rows());
        let mut changes = Vec::new();
        for (key, figures) in self.rows() {
            let Some(earlier_figures) = earlier_rows.get(key) else {
                continue;
            };
            for ((now, last), metric) in figures
                .iter()
                .zip(*earlier_figures)
                .zip(&self.table.metrics)
            {
                if let (Some(now), Some(last)) = (now, last)
                    && let (Ok(new), Ok(old)) = (now.parse::<f64>(), last.parse::<f64>())
                    && new != old
                {
                    let share = (new - old) / old.abs();
                    let change = if share.is_finite() {
                        format!("{:+.1}%", share * 100.0)
                    } else {
                        "from zero".to_owned()
                    };
                    changes.push((
                        share.abs(),
                        [
                            self.table.name.clone(),
                            name_of(key),
                            metric.clone(),
                            last.clone(),
                            now.clone(),
                            change,
                        ],
                    ));
                }
            }
        }
        changes.sort_by(|(a, _), (b, _)| b.total_cmp(a));
        changes
            .into_iter()
            .take(MOST_CHANGES)
            .map(|(_, row)| row)
            .collect()
    }
}

fn name_of(key: &[Cell]) -> String {
    if key.is_empty() {
        return icelock_exporter::ALL.to_owned();
    }
    Vec::from_iter(key.iter().map(|value| value.as_deref().unwrap_or("(none)"))).join(" · ")
}
