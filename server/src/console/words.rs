//! Small pieces of text for the templates.

use chrono::{DateTime, Utc};
use icelock_base::{CheckRecord, Outcome, clock, text};
use icelock_ledger::State;
use icelock_review::status::DeliveryBrief;
use icelock_review::view::RequestView;

pub fn opt(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

pub fn number(number: &Option<u64>) -> String {
    number.map(text::thousands).unwrap_or_default()
}

pub fn time(time: &DateTime<Utc>) -> String {
    time.format("%Y-%m-%d %H:%M UTC").to_string()
}

pub fn when(moment: &Option<DateTime<Utc>>) -> String {
    moment.as_ref().map(time).unwrap_or_default()
}

/// In its largest unit: `3 hours`.
pub fn waited(since: &Option<DateTime<Utc>>) -> String {
    match since.map_or(0, |since| (clock::now() - since).num_minutes()) {
        ..1 => "under a minute".to_owned(),
        minutes @ ..120 => text::counted(minutes, "minute"),
        minutes @ ..2880 => text::counted(minutes / 60, "hour"),
        minutes => text::counted(minutes / 1440, "day"),
    }
}

pub fn percent(share: &f64) -> String {
    text::percent(*share)
}

pub fn sentence(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// The look and the sign of a state, an outcome or a severity. The sign says the same as the colour.
pub fn mood(word: &str) -> (&'static str, &'static str) {
    match word {
        "passed" | "published" | "released" | "approved" | "approve" => ("good", "✓"),
        "warned" | "warning" => ("warn", "!"),
        "failed" | "error" | "quarantined" | "rejected" | "reject" | "retracted" | "purged" => ("bad", "✕"),
        "pending" | "checking" => ("open", "…"),
        _ => ("plain", "–"),
    }
}

pub fn has_passed(delivery: &Option<DeliveryBrief>) -> bool {
    delivery.as_ref().is_some_and(|delivery| ![State::Quarantined, State::Rejected].contains(&delivery.state))
}

pub fn worst_first(checks: &[CheckRecord]) -> Vec<&CheckRecord> {
    let mut checks = Vec::from_iter(checks);
    checks.sort_by_key(|record| (record.outcome != Outcome::Failed, record.outcome != Outcome::Warned));
    checks
}

/// What a request is about, in a few words.
pub fn subject(view: &RequestView) -> String {
    match (&view.export, &view.feed) {
        _ if let Some(change) = &view.change => change.subject(view.table.as_ref()),
        (Some(export), _) => {
            let what = export
                .document
                .map_or_else(|| text::list(&export.metrics), |document| document.as_str().replace('_', " "));
            let by = Some(text::list(&export.dimensions)).filter(|by| !by.is_empty()).map(|by| format!(" by {by}"));
            format!("{what}{} to {}", opt(&by), opt(&view.destination))
        }
        (_, Some(feed)) => {
            let effect = view.effect.as_ref().map(|effect| format!(": {effect}"));
            format!("{feed}{}{}", opt(&view.sequence.map(|sequence| format!(", sequence {sequence}"))), opt(&effect))
        }
        _ => opt(&view.manifest.as_ref().map(|manifest| &manifest.name)),
    }
}
