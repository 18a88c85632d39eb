//! Renders what only some deliveries have: several tables, and rows that were set aside.

use icelock_base::text;
use icelock_base::text::or_blank;
use icelock_review::view::{RequestView, TablePart};

use super::{columns, indented, profile, sheet, text_table};

/// The most rows that were set aside that a page lists. `--json` has them all.
const MAX_REJECTED_LISTED: usize = 50;

pub fn rejected_rows(view: &RequestView) -> String {
    let listed = view.rejected.iter().take(MAX_REJECTED_LISTED);
    let mut output = columns(
        "  ",
        listed.map(|row| [row.place(), row.reasons.join("; ")]),
    );
    if let Some(rest @ 1..) = view.rejected.len().checked_sub(MAX_REJECTED_LISTED) {
        output += &format!(
            "  ... and {} more: icelock show {} --json\n",
            text::thousands(rest as u64),
            view.id
        );
    }
    output
}

/// Renders one line for each of a delivery's several tables.
pub fn table_list(view: &RequestView) -> String {
    if view.tables.is_empty() || view.change.is_some() {
        return String::new();
    }
    let number = |count: Option<u64>| or_blank(count.map(text::thousands));
    let row = |part: &TablePart| {
        [
            part.table.to_string(),
            number(part.rows),
            number(part.rejected_rows),
            number(part.table_rows),
            or_blank(part.effect.as_ref()),
            or_blank(part.snapshot),
        ]
    };
    indented(&text_table(
        [
            "TABLE",
            "ROWS",
            "SET ASIDE",
            "ON MAIN TODAY",
            "EFFECT",
            "SNAPSHOT",
        ],
        view.tables.iter().map(row),
    ))
}

/// Returns the headings and bodies that show the rows for each of a delivery's several tables.
pub fn table_sections(view: &RequestView) -> Vec<(String, String)> {
    let mut parts = Vec::new();
    for TablePart {
        table,
        profile: columns,
        difference,
        ..
    } in &view.tables
    {
        parts.extend(
            columns
                .iter()
                .flat_map(|columns| profile::sections(columns, &format!(" of {table}"))),
        );
        parts.extend(difference.as_ref().map(|rows| {
            (
                format!("Some of the rows that differ in {table}"),
                sheet(rows),
            )
        }));
    }
    parts
}

/// Returns the headings and the bodies of the sections on a delivery of files.
pub fn file_sections(view: &RequestView) -> Vec<(String, String)> {
    let sections = view.file_set.iter().flat_map(|files| files.sections());
    let rendered = sections.map(|section| {
        let table = if section.sheet.rows.is_empty() {
            String::new()
        } else {
            sheet(&section.sheet)
        };
        (section.heading, super::indented(&section.note) + &table)
    });
    rendered.collect()
}
