//! Renders the sections that only the page of an export has, and the list of saved reports.

use icelock_base::text::{self, or_blank, printable, time};
use icelock_ledger::State;
use icelock_review::reports::ReportView;
use icelock_review::view::{Comparison, EarlierRelease, ExportView, RequestView};

use super::{indented, sheet, text_table};

pub fn reports(views: &[ReportView]) -> String {
    let rows = views.iter().map(
        |ReportView {
             definition: report,
             last_run,
             ..
         }| {
            [
                report.name.clone(),
                report.period.to_string(),
                report.destination.clone(),
                text::list(report.tables.iter().map(|table| &table.name)),
                or_blank(report.schedule.as_ref().map(|schedule| {
                    format!(
                        "as {}, after {}",
                        schedule.requester,
                        humantime::format_duration(schedule.after())
                    )
                })),
                or_blank(
                    last_run
                        .as_ref()
                        .map(|run| format!("{} for {} ({})", run.id, run.period, run.state)),
                ),
            ]
        },
    );
    text_table(
        ["REPORT", "PERIOD", "TO", "TABLES", "SCHEDULE", "LAST RUN"],
        rows,
    )
}

pub(super) fn sections(view: &RequestView, export: &ExportView) -> [(&'static str, String); 7] {
    let withheld = or_blank(export.withheld.as_ref().map(sheet))
        + &indented(&export.notes_on_withheld().join("\n"));
    let mut earlier = earlier_releases(&export.earlier);
    if export.has_more_earlier {
        earlier += &format!("  Only the newest {} are listed.\n", export.earlier.len());
    }
    [
        (
            "Changes to the definition",
            indented(&export.changes.join("\n")),
        ),
        (
            "Since the last release",
            or_blank(export.since_last.as_ref().map(comparison)),
        ),
        ("SQL", indented(&export.sql)),
        ("Rows", export_result(view, export)),
        ("Withheld", withheld),
        ("Earlier releases", earlier),
        (
            "Asked for later, and released already",
            earlier_releases(&export.later),
        ),
    ]
}

fn comparison(last: &Comparison) -> String {
    let mut output = format!(
        "  That was {}, for {}.\n{}",
        last.id,
        last.period,
        sheet(&last.tables)
    );
    if !last.largest_changes.rows.is_empty() {
        output += &format!("\n{}", sheet(&last.largest_changes));
    }
    output
}

/// Renders the rows that an export would release, or says why this viewer cannot see them.
fn export_result(view: &RequestView, export: &ExportView) -> String {
    let Some(result) = &export.result else {
        if view.state == State::Quarantined || view.concealed_by.is_some() {
            return String::new();
        }
        return "  Hidden: a requester sees values only after release, no one above their \
             clearance, and no one what was purged.\n"
            .to_owned();
    };

    let mut output =
        or_blank(export.first_table().map(|name| format!("  {name}:\n"))) + &sheet(result);
    output += &format!("  ({})\n", text::counted(result.rows.len(), "row"));
    for extra in &export.more {
        output += &format!("\n  {}:\n{}", printable(&extra.name), sheet(&extra.sheet));
    }
    output
}

fn earlier_releases(releases: &[EarlierRelease]) -> String {
    let rows = releases.iter().map(earlier_release_row);
    indented(&text_table(
        ["ID", "LEFT", "TO", "METRICS", "BY", "WHERE"],
        rows,
    ))
}

fn earlier_release_row(release: &EarlierRelease) -> [String; 6] {
    [
        release.id.to_string(),
        time(release.released_at),
        or_blank(release.destination.as_ref()),
        text::list(&release.metrics),
        text::list(&release.dimensions),
        release.filters.join("; "),
    ]
}
