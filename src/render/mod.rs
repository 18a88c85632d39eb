//! Views as text for a terminal. File names, cells and reasons come from outside, so all pass through `printable`.

mod findings;
mod ledger;
mod request;
mod status;

use chrono::{DateTime, Utc};
use icelock_trust::text::printable;

pub use self::findings::{cause, checks, findings, first_hint, report_findings};
pub use self::ledger::{audit, entries, snapshots, tables};
pub use self::request::{outcome, request, requests, title};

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

fn time(time: DateTime<Utc>) -> String {
    time.format("%Y-%m-%d %H:%M:%SZ").to_string()
}

fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
