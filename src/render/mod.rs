//! Views as text for a terminal. File names, cells and reasons come from outside, so all pass through `printable`.

mod diagnosis;
mod findings;
mod ledger;
mod lineage;
mod listing;
mod metrics;
mod papers;
mod profile;
mod request;
mod status;

use icelock_base::text::{or_blank, printable, time};
use icelock_exporter::Sheet;

pub use self::diagnosis::diagnosis;
pub use self::findings::{cause, checks, findings, first_hint, report_findings};
pub use self::ledger::{audit, entries, snapshots, tables};
pub use self::lineage::{rescan, trace};
pub use self::listing::{batch, queue, requests};
pub use self::metrics::{metric, metrics};
pub use self::papers::{evidence, reconciled};
pub use self::request::{outcome, request, title};
pub use self::status::status;

/// Aligned columns. One that is empty in every row takes no room.
fn columns<const N: usize>(indent: &str, rows: impl IntoIterator<Item = [String; N]>) -> String {
    grid(indent, rows.into_iter().map(Vec::from))
}

/// Columns under a header, or nothing if there are no rows.
pub fn headed<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut rows = rows.into_iter().peekable();
    let header = rows.peek().map(|_| header.map(str::to_owned));
    columns("", header.into_iter().chain(rows))
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("  {}\n", printable(line))).collect()
}

/// Those that are not empty, each under its heading.
fn sections<H: std::fmt::Display>(sections: impl IntoIterator<Item = (H, String)>) -> String {
    let section =
        |(heading, body): (H, String)| format!("\n{}\n{body}", console::style(printable(&heading.to_string())).bold());
    sections.into_iter().filter(|(_, body)| !body.is_empty()).map(section).collect()
}

/// Those that have a value.
fn facts<const N: usize>(facts: [(&str, Option<String>); N]) -> String {
    columns(
        "  ",
        facts.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value.filter(|value| !value.is_empty())?])),
    )
}

fn sheet(sheet: &Sheet) -> String {
    let rows = sheet.rows.iter().map(|row| row.iter().map(|value| or_blank(value.as_ref())).collect());
    grid("  ", std::iter::once(sheet.columns.clone()).chain(rows))
}

fn grid(indent: &str, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> = rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| console::measure_text_width(cell)).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).filter(|(_, width)| **width > 0);
        let cells: Vec<_> =
            cells.map(|(cell, width)| console::pad_str(cell, *width, console::Alignment::Left, None)).collect();
        format!("{indent}{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}
