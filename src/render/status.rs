//! Renders the report of `status`: a line for each feed, and then whatever needs attention.

use std::collections::BTreeSet;

use icelock_base::text;
use icelock_review::status::{FeedStatus, Refusal};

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
        "HEALTH",
    ];
    let table = text_table(header, feeds.iter().map(feed_row));

    let details = sections([
        ("Arriving", arriving(feeds)),
        ("Approved, and not carried out yet", held_up(feeds)),
        (
            "Faults of the last pass, which the next tries again",
            faults(feeds),
        ),
        ("Turned away, and not replaced", unreplaced(feeds)),
        (
            "Quarantined",
            quarantined(feeds, |feed| (&feed.quarantined, feed.more_quarantined)),
        ),
        (
            "Quarantined without a feed, and perhaps meant for these",
            quarantined(feeds, |feed| (&feed.unattributed, feed.more_unattributed)),
        ),
    ]);
    table + &details
}

fn feed_row(feed: &FeedStatus) -> [String; 8] {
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
        if feed.problems.is_empty() {
            "healthy".to_owned()
        } else {
            text::list(&feed.problems)
        },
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

fn unreplaced(feeds: &[FeedStatus]) -> String {
    let mut rows = Vec::new();
    for feed in feeds {
        for delivery in &feed.unreplaced {
            rows.push([
                delivery.id.to_string(),
                feed.feed.clone(),
                or_blank(delivery.sequence),
                delivery.state.to_string(),
            ]);
        }
    }
    columns("  ", rows)
}

/// `select` gives a feed's listed refusals of one sort, and the number of further ones.
fn quarantined(
    feeds: &[FeedStatus],
    select: impl Fn(&FeedStatus) -> (&Vec<Refusal>, usize),
) -> String {
    let mut rows = Vec::new();
    let mut notices = Vec::new();
    for feed in feeds {
        let (listed, more) = select(feed);
        for delivery in listed {
            let finding = delivery.finding.as_ref();
            let place = finding
                .map(|finding| finding.place())
                .filter(|place| !place.is_empty());
            rows.push([
                delivery.id.to_string(),
                feed.feed.clone(),
                or_blank(delivery.sequence),
                or_blank(place.or(delivery.name.clone())),
                or_blank(finding.and_then(|finding| finding.column.as_ref())),
                or_blank(finding.map(|finding| &finding.message)),
            ]);
        }
        if more > 0 {
            notices.push([format!(
                "... and {more} more for {}: icelock list --state quarantined",
                feed.feed
            )]);
        }
    }
    columns("  ", rows) + &columns("  ", notices)
}
