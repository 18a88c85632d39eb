//! Renders the report of `status`: a line for each feed, and then whatever needs attention.

use std::collections::BTreeSet;

use icelock_review::status::FeedStatus;

use super::{columns, or_blank, sections, text_table, time};

pub fn status(feeds: &[FeedStatus]) -> String {
    let header = [
        "FEED",
        "LAST DELIVERY",
        "SEQ",
        "RECEIVED",
        "PENDING",
        "MISSING",
        "NEXT DUE",
    ];
    let table = text_table(header, feeds.iter().map(feed_row));

    let details = sections([
        ("Arriving", arriving(feeds)),
        ("Approved, and not carried out yet", held_up(feeds)),
        (
            "Faults of the last pass, which the next tries again",
            faults(feeds),
        ),
        ("Quarantined", quarantined(feeds)),
    ]);
    table + &details
}

fn feed_row(feed: &FeedStatus) -> [String; 7] {
    let last = feed.last.as_ref();
    let last_delivery = match last {
        Some(last) => format!("{} ({})", last.id, last.state),
        None => "none yet".to_owned(),
    };
    let next_due = match feed.due_at {
        Some(due_at) if feed.late => format!("LATE since {}", time(due_at)),
        Some(due_at) => time(due_at),
        None => String::new(),
    };

    [
        feed.feed.clone(),
        last_delivery,
        or_blank(last.and_then(|last| last.sequence)),
        or_blank(last.map(|last| time(last.received_at))),
        feed.pending.to_string(),
        feed.missing_text(),
        next_due,
    ]
}

fn arriving(feeds: &[FeedStatus]) -> String {
    let mut rows = Vec::new();
    for feed in feeds {
        for delivery in &feed.arriving {
            let reason = delivery.reason().to_owned();
            rows.push([
                delivery.id.to_string(),
                feed.feed.clone(),
                or_blank(delivery.sequence),
                reason,
            ]);
        }
    }
    columns("  ", rows)
}

fn held_up(feeds: &[FeedStatus]) -> String {
    // Several feeds can list the same request, and the set keeps one of each.
    let requests: BTreeSet<_> = feeds
        .iter()
        .flat_map(|feed| &feed.held_up)
        .map(|request| (request.id, request.reason()))
        .collect();
    columns(
        "  ",
        requests
            .into_iter()
            .map(|(id, reason)| [id.to_string(), reason.to_owned()]),
    )
}

fn faults(feeds: &[FeedStatus]) -> String {
    // The faults belong to the whole site, so every feed has the same list.
    let Some(feed) = feeds.first() else {
        return String::new();
    };
    columns("  ", feed.faults.iter().map(|fault| [fault.clone()]))
}

fn quarantined(feeds: &[FeedStatus]) -> String {
    let mut rows = Vec::new();
    for feed in feeds {
        for delivery in &feed.quarantined {
            let finding = delivery.finding.as_ref();
            rows.push([
                delivery.id.to_string(),
                feed.feed.clone(),
                or_blank(delivery.sequence),
                or_blank(finding.map(|finding| finding.place())),
                or_blank(finding.and_then(|finding| finding.column.as_ref())),
                or_blank(finding.map(|finding| &finding.message)),
            ]);
        }
    }
    columns("  ", rows)
}
