use icelock_review::FeedStatus;
use icelock_trust::text;

use super::{columns, headed, or_blank, time};

pub fn status(feeds: &[FeedStatus]) -> String {
    let row = |feed: &FeedStatus| {
        let (last, run) =
            (
                feed.last.as_ref(),
                |&[first, last]: &[u64; 2]| if first == last { first.to_string() } else { format!("{first}-{last}") },
            );
        [
            feed.feed.clone(),
            last.map_or("none yet".to_owned(), |last| format!("{} ({})", last.id, last.state)),
            or_blank(last.and_then(|last| last.sequence)),
            or_blank(last.map(|last| time(last.received_at))),
            feed.pending.to_string(),
            text::clipped(&text::list(feed.missing.iter().map(run))),
            or_blank(
                feed.due_at.map(|due_at| format!("{}{}", if feed.late { "LATE since " } else { "" }, time(due_at))),
            ),
        ]
    };
    let arriving = feeds.iter().flat_map(|feed| {
        feed.arriving.iter().map(|one| {
            [one.id.to_string(), feed.feed.clone(), or_blank(one.sequence), or_blank(one.blocked_on.as_ref())]
        })
    });
    let arriving =
        Some(columns("  ", arriving)).filter(|rows| !rows.is_empty()).map(|rows| format!("\nArriving\n{rows}"));
    headed(["FEED", "LAST DELIVERY", "SEQ", "RECEIVED", "PENDING", "MISSING", "NEXT DUE"], feeds.iter().map(row))
        + &or_blank(arriving)
}
