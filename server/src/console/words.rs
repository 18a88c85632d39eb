//! Small pieces of text for the templates. Askama passes arguments by reference, so these functions
//! take references even to small values.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use icelock_base::{CheckRecord, Digest, Error, Outcome, Severity, clock, text};
use icelock_exporter::Comparison;
use icelock_ledger::Kind;
use icelock_review::view::RequestView;

/// The way in which a state, an outcome or a severity is shown. The sign says the same as the
/// colour.
pub struct Style {
    /// The CSS class, which sets the colour.
    pub class: &'static str,
    pub sign: &'static str,
}

pub fn or_blank(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

pub fn number_or_blank(number: &Option<u64>) -> String {
    number.map(text::thousands).unwrap_or_default()
}

pub fn time(time: &DateTime<Utc>) -> String {
    time.format("%Y-%m-%d %H:%M UTC").to_string()
}

pub fn time_or_blank(moment: &Option<DateTime<Utc>>) -> String {
    moment.as_ref().map(time).unwrap_or_default()
}

/// Returns the time that has passed since a moment, in its largest unit, such as `3 hours`.
pub fn time_since(moment: &Option<DateTime<Utc>>) -> String {
    let minutes = moment.map_or(0, |moment| (clock::now() - moment).num_minutes());
    match minutes {
        ..1 => "under a minute".to_owned(),
        1..120 => text::counted(minutes, "minute"),
        120..2880 => text::counted(minutes / 60, "hour"),
        2880.. => text::counted(minutes / 1440, "day"),
    }
}

pub fn percent(share: &f64) -> String {
    text::percent(*share)
}

/// Returns the text with its first letter in upper case.
pub fn capitalise(text: &str) -> String {
    // A first word with a dot or an underscore is a name, such as a table's.
    if text
        .split(' ')
        .next()
        .is_some_and(|word| word.trim_end_matches('.').contains(['.', '_']))
    {
        return text.to_owned();
    }
    let mut letters = text.chars();
    match letters.next() {
        Some(first) => first.to_uppercase().chain(letters).collect(),
        None => String::new(),
    }
}

/// Returns the style for the name of a state, an outcome, a severity or a verdict.
pub fn style(word: &str) -> Style {
    match word {
        "passed" | "published" | "released" | "approved" | "approve" | "accepted" => Style {
            class: "good",
            sign: "✓",
        },
        "warned" | "warning" | "not_decided" | "returned" | "must_change" => Style {
            class: "warn",
            sign: "!",
        },
        "failed" | "error" | "quarantined" | "rejected" | "reject" | "retracted" | "purged" => {
            Style {
                class: "bad",
                sign: "✕",
            }
        }
        "pending" | "checking" => Style {
            class: "open",
            sign: "…",
        },
        _ => Style {
            class: "plain",
            sign: "–",
        },
    }
}

/// Returns an error's hint, unless it is only of use on the command line.
pub fn hint(error: &Error) -> Option<String> {
    let hint = error.hint.as_ref()?;
    let is_for_terminal = hint.contains("--") || hint.contains("`icelock ");
    if is_for_terminal && !hint.contains("administrator") {
        return None;
    }
    let end = if hint.ends_with('?') { "" } else { "." };
    Some(format!("{}{end}", capitalise(hint)))
}

/// Returns each comparison that a filter can have, and the words for it.
pub fn comparisons() -> [(Comparison, &'static str); 4] {
    [
        (Comparison::OneOf, "is one of"),
        (Comparison::NoneOf, "is none of"),
        (Comparison::AtLeast, "is at least"),
        (Comparison::AtMost, "is at most"),
    ]
}

/// Returns each rule and file whose match has quarantined a delivery, once.
pub fn waivable(view: &RequestView) -> BTreeSet<(&str, Digest)> {
    let errors = view
        .findings
        .iter()
        .filter(|finding| finding.severity == Severity::Error);
    errors
        .filter_map(|finding| Some((finding.rule.as_deref()?, finding.file_digest?)))
        .collect()
}

/// Returns the reviewers who have written on a request, with the last to write first.
pub fn askers(view: &RequestView) -> Vec<&str> {
    let mut names = Vec::new();
    for comment in view
        .comments
        .iter()
        .rev()
        .filter(|comment| comment.reviewer.as_ref() == Some(&comment.by))
    {
        if !names.contains(&comment.by.as_str()) {
            names.push(comment.by.as_str());
        }
    }
    names
}

/// Returns the value of a delivery's box on the batch page, which is its id and its digest.
pub fn batch_item(view: &RequestView) -> String {
    format!("{} {}", view.id, or_blank(&view.digest))
}

/// Returns the checks that failed, then those that warned, and then the others.
pub fn worst_first(checks: &[CheckRecord]) -> Vec<&CheckRecord> {
    let mut checks = Vec::from_iter(checks);
    checks.sort_by_key(|record| {
        (
            record.outcome != Outcome::Failed,
            record.outcome != Outcome::Warned,
        )
    });
    checks
}

/// Returns the words that stand before the name of a group in the queue.
pub fn group_heading(kind: &Kind) -> &'static str {
    match kind {
        Kind::Import => "Deliveries of",
        Kind::Export => "Exports to",
        Kind::Change => "Changes to",
    }
}

/// Returns the verb that says how a request's author opened it, as in "signed by".
pub fn author_verb(kind: &Kind) -> &'static str {
    match kind {
        Kind::Import => "signed",
        Kind::Export | Kind::Change => "asked for",
    }
}

/// Says in a few words what a request is about.
pub fn subject(view: &RequestView) -> String {
    if let Some(change) = &view.change {
        return change.subject(&view.table_names());
    }

    if let Some(export) = &view.export {
        if let Some(report) = &export.report {
            return format!(
                "report {} for {} to {}",
                report.run.name,
                report.run.period,
                or_blank(&view.destination)
            );
        }
        let content = match export.document {
            Some(_) if let Some(files) = view.file_count => text::counted(files, "file"),
            Some(document) => document.as_str().replace('_', " "),
            None => text::list(&export.metrics),
        };
        let dimensions = text::list(&export.dimensions);
        let grouping = if dimensions.is_empty() {
            String::new()
        } else {
            format!(" by {dimensions}")
        };
        return format!("{content}{grouping} to {}", or_blank(&view.destination));
    }

    if let Some(feed) = &view.feed {
        let sequence = view
            .sequence
            .map(|sequence| format!(", sequence {sequence}"))
            .unwrap_or_default();
        let effect = view
            .effect
            .as_ref()
            .map(|effect| format!(": {effect}"))
            .unwrap_or_default();
        return format!("{feed}{sequence}{effect}");
    }

    or_blank(&view.manifest.as_ref().map(|manifest| &manifest.name))
}
