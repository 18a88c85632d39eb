//! Renders the files that were submitted for release.

use icelock_base::text::{self, or_blank};
use icelock_review::view::{
    FileContent, Mark, MarkedCell, RequestView, SubmissionView, SubmittedFileView,
};

use super::{align, facts, indented};

/// The most rows, or lines, that a terminal shows of one file.
const MAX_LINES: usize = 60;

/// Returns the heading and the body of a section for each file.
pub(super) fn sections(view: &RequestView, submission: &SubmissionView) -> Vec<(String, String)> {
    let mut sections = vec![(
        "Returned for changes".to_owned(),
        indented(&or_blank(submission.returned_because.as_ref())),
    )];
    for entry in &submission.files {
        let mut heading = entry.file.file.name.clone();
        if entry.is_supporting {
            heading += " (supporting: it never leaves)";
        }
        if submission.version > 1 {
            heading += if entry.is_unchanged {
                " (unchanged)"
            } else {
                " (new in this version)"
            };
        }
        let content = match &entry.content {
            Some(content) => file_content(view, content),
            None => "  Its content is hidden from you.\n".to_owned(),
        };
        sections.push((heading, file_facts(entry) + &content));
    }
    sections
}

fn file_facts(entry: &SubmittedFileView) -> String {
    let size = format!(
        "{} {}",
        or_blank(entry.file.kind),
        text::counted(entry.file.file.bytes, "byte")
    );
    let mut lines = vec![
        ("file", Some(size)),
        ("description", entry.description.clone()),
    ];
    for vote in &entry.votes {
        lines.push(match (vote.accepts, &vote.change) {
            (true, _) => ("accepted by", Some(vote.by.clone())),
            (false, Some(change)) => ("must change", Some(format!("{}: {change}", vote.by))),
            (false, None) => ("must change", Some(vote.by.clone())),
        });
    }
    if let Some(content) = &entry.content {
        for hits in &content.classified_values {
            let values = text::list(hits.values.iter().take(10));
            lines.push((
                "CLASSIFIED",
                Some(format!(
                    "values of {}.{} ({}): {values}",
                    hits.table, hits.column, hits.label
                )),
            ));
        }
        lines.push(("not shown", content.unseen.clone()));
        lines.extend(
            content
                .details
                .iter()
                .map(|(name, value)| (name.as_str(), Some(value.clone()))),
        );
    }
    facts(lines)
}

fn file_content(view: &RequestView, content: &FileContent) -> String {
    let mut output = String::new();
    let mut is_cut = false;
    for table in &content.tables {
        output += &format!("\n{}", indented(&table.name));
        output += &align(
            "  ",
            table
                .rows
                .iter()
                .take(MAX_LINES)
                .map(|row| row.iter().map(cell).collect()),
        );
        is_cut |= table.rows.len() > MAX_LINES;
    }
    if content
        .tables
        .iter()
        .flat_map(|table| &table.rows)
        .flatten()
        .any(|cell| cell.mark.is_some())
    {
        output += "  A small count is in [brackets], and a classified value between !marks!.\n";
    }
    if let Some(body) = &content.text {
        output += &format!(
            "\n{}",
            indented(&Vec::from_iter(body.lines().take(MAX_LINES)).join("\n"))
        );
        is_cut |= body.lines().count() > MAX_LINES;
    }
    if is_cut || content.is_image {
        output += &format!(
            "  To see all of it, open the console, or run `icelock fetch {} --out DIR`.\n",
            view.id
        );
    }
    output
}

fn cell(cell: &MarkedCell) -> String {
    match cell.mark {
        Some(Mark::Small) => format!("[{}]", cell.text),
        Some(Mark::Classified) => format!("!{}!", cell.text),
        None => cell.text.clone(),
    }
}
