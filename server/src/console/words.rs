//! Small pieces of text for the templates. Askama passes arguments by reference, so these functions
//! take references even to small values.

use chrono::{DateTime, Utc};
use icelock_base::{CheckRecord, Outcome, clock, text};
use icelock_ledger::{Kind, State};
use icelock_review::status::DeliveryBrief;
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
    let mut letters = text.chars();
    match letters.next() {
        Some(first) => first.to_uppercase().chain(letters).collect(),
        None => String::new(),
    }
}

/// Returns the style for the name of a state, an outcome, a severity or a verdict.
pub fn style(word: &str) -> Style {
    match word {
        "passed" | "published" | "released" | "approved" | "approve" => Style {
            class: "good",
            sign: "✓",
        },
        "warned" | "warning" => Style {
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

/// Returns whether there is a delivery, and it was neither quarantined nor rejected.
pub fn has_passed(delivery: &Option<DeliveryBrief>) -> bool {
    delivery
        .as_ref()
        .is_some_and(|delivery| !matches!(delivery.state, State::Quarantined | State::Rejected))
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
        let content = match export.document {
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
