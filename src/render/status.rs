use std::collections::BTreeSet;

use icelock_review::status::FeedStatus;

use super::{columns, headed, or_blank, sections, time};

pub fn status(feeds: &[FeedStatus]) -> String {
    let row = |feed: &FeedStatus| {
        let last = feed.last.as_ref();
        [
            feed.feed.clone(),
            last.map_or("none yet".to_owned(), |last| format!("{} ({})", last.id, last.state)),
            or_blank(last.and_then(|last| last.sequence)),
            or_blank(last.map(|last| time(last.received_at))),
            feed.pending.to_string(),
            feed.missing_text(),
            or_blank(
                feed.due_at.map(|due_at| format!("{}{}", if feed.late { "LATE since " } else { "" }, time(due_at))),
            ),
        ]
    };
    let arriving = feeds.iter().flat_map(|feed| {
        feed.arriving
            .iter()
            .map(|one| [one.id.to_string(), feed.feed.clone(), or_blank(one.sequence), one.reason().to_owned()])
    });
    let quarantined = feeds.iter().flat_map(|feed| {
        feed.quarantined.iter().map(|one| {
            let cause = one
                .finding
                .as_ref()
                .map(|finding| [finding.place(), or_blank(finding.column.as_ref()), finding.message.clone()]);
            let [place, column, message] = cause.unwrap_or_default();
            [one.id.to_string(), feed.feed.clone(), or_blank(one.sequence), place, column, message]
        })
    });
    let held_up = feeds.iter().flat_map(|feed| &feed.held_up).map(|one| (one.id, one.reason()));
    let held_up = BTreeSet::from_iter(held_up).into_iter().map(|(id, reason)| [id.to_string(), reason.to_owned()]);
    let faults = feeds.iter().take(1).flat_map(|feed| &feed.faults).map(|fault| [fault.clone()]);
    headed(["FEED", "LAST DELIVERY", "SEQ", "RECEIVED", "PENDING", "MISSING", "NEXT DUE"], feeds.iter().map(row))
        + &sections([
            ("Arriving", columns("  ", arriving)),
            ("Approved, and not carried out yet", columns("  ", held_up)),
            ("Faults of the last pass, which the next tries again", columns("  ", faults)),
            ("Quarantined", columns("  ", quarantined)),
        ])
}
