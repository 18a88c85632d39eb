//! Renders views as text for a terminal. This file has the layout helpers, and each submodule
//! renders one subject.
//!
//! File names, cells and reasons come from outside, so they all pass through `printable`, which
//! escapes control characters. The layout helpers do that for whatever they are given, except for
//! the bodies of sections.

mod delivery;
mod diagnosis;
mod export;
mod findings;
mod ledger;
mod lineage;
mod listing;
mod metrics;
mod profile;
mod reading;
mod request;
mod status;
mod submission;
mod verification;

use icelock_base::text::{or_blank, printable, time};
use icelock_exporter::Sheet;

pub use self::diagnosis::diagnosis;
pub use self::export::reports;
pub use self::findings::{
    checks, failure_cause, findings, first_hint, quarantine_cause, report_findings,
};
pub use self::ledger::{audit, entries, snapshots, tables};
pub use self::lineage::{rescan, trace};
pub use self::listing::{batch, queue, requests};
pub use self::metrics::{metric, metrics};
pub use self::reading::{answer, client, clients};
pub use self::request::{outcome, request, title};
pub use self::status::status;
pub use self::verification::{evidence, reconciled};

/// Renders aligned columns under a header, or nothing if there are no rows.
pub fn text_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_none() {
        return String::new();
    }
    columns("", std::iter::once(header.map(str::to_owned)).chain(rows))
}

/// Renders each item on one indented line.
pub fn indented_list(items: &[String]) -> String {
    items
        .iter()
        .map(|item| format!("  {}\n", printable(item)))
        .collect()
}

/// Indents every line of a text.
fn indented(text: &str) -> String {
    text.lines()
        .map(|line| format!("  {}\n", printable(line)))
        .collect()
}

/// Renders each body under its heading, and leaves out the sections whose body is empty.
fn sections<H: std::fmt::Display>(sections: impl IntoIterator<Item = (H, String)>) -> String {
    let mut output = String::new();
    for (heading, body) in sections {
        if !body.is_empty() {
            let heading = console::style(printable(&heading.to_string())).bold();
            output += &format!("\n{heading}\n{body}");
        }
    }
    output
}

/// Renders names and their values in two columns, and leaves out the names whose value is missing
/// or empty.
fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    let mut rows = Vec::new();
    for (name, value) in facts {
        if let Some(value) = value
            && !value.is_empty()
        {
            rows.push([name.to_owned(), value]);
        }
    }
    columns("  ", rows)
}

/// Renders rows of data under the names of their columns. A null is blank.
fn sheet(sheet: &Sheet) -> String {
    let rows = sheet
        .rows
        .iter()
        .map(|row| row.iter().map(|value| or_blank(value.as_ref())).collect());
    align("  ", std::iter::once(sheet.columns.clone()).chain(rows))
}

/// Does what [`align`] does, for rows whose number of cells is fixed.
fn columns<const N: usize>(indent: &str, rows: impl IntoIterator<Item = [String; N]>) -> String {
    align(indent, rows.into_iter().map(Vec::from))
}

/// Renders rows as aligned columns, with `indent` before each line. A column that is empty in every
/// row takes no room.
fn align(indent: &str, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> = rows
        .into_iter()
        .map(|row| row.iter().map(|cell| printable(cell)).collect())
        .collect();
    let Some(first_row) = rows.first() else {
        return String::new();
    };

    let mut widths = vec![0; first_row.len()];
    for row in &rows {
        for (cell, width) in row.iter().zip(&mut widths) {
            *width = console::measure_text_width(cell).max(*width);
        }
    }

    let mut output = String::new();
    for row in &rows {
        let mut padded_cells = Vec::new();
        for (cell, &width) in row.iter().zip(&widths) {
            if width > 0 {
                padded_cells.push(console::pad_str(
                    cell,
                    width,
                    console::Alignment::Left,
                    None,
                ));
            }
        }
        output += &format!("{indent}{}\n", padded_cells.join("  ").trim_end());
    }
    output
}
