//! Many requests at once.

use icelock_base::text;
use icelock_ledger::State;
use icelock_review::view::{Batch, Queue, RequestView, Waiting};

use super::{cause, facts, headed, indented, or_blank, profile, sections, time};

pub fn requests(views: &[RequestView]) -> String {
    let row = |view: &RequestView| {
        let warnings = view.findings.len();
        let note = match view.state {
            _ if view.blocked_on.is_some() => or_blank(view.blocked_on.as_ref()),
            State::Quarantined => cause(&view.findings),
            State::Pending => {
                let approvals = view.approvals.iter().map(|approvals| {
                    format!("{} of {}", approvals.given.len(), text::counted(approvals.needed, "approval"))
                });
                text::list(
                    approvals
                        .chain((warnings > 0).then(|| text::counted(warnings, "warning")))
                        .chain(view.drift.clone()),
                )
            }
            _ => String::new(),
        };
        [
            view.id.to_string(),
            view.state.to_string(),
            or_blank(
                view.change
                    .as_ref()
                    .map(|change| change.subject(view.table.as_ref()))
                    .or(view.feed.clone())
                    .or(view.destination.as_ref().map(|destination| format!("to {destination}"))),
            ),
            or_blank(view.sequence),
            or_blank(view.rows.map(text::thousands)),
            or_blank(view.by.as_ref()),
            or_blank(view.created_at.map(time)),
            note,
        ]
    };
    headed(["ID", "STATE", "FEED", "SEQ", "ROWS", "BY", "CREATED", "NOTE"], views.iter().map(row))
}

pub fn queue(queue: &Queue) -> String {
    let more =
        |Waiting { name, more, .. }: &Waiting| format!("... and {} more of {name}\n", text::thousands(*more as u64));
    requests(&Vec::from_iter(queue.groups.iter().flat_map(|group| group.requests.clone())))
        + &queue.groups.iter().filter(|group| group.more > 0).map(more).collect::<String>()
}

pub fn batch(batch: &Batch) -> String {
    let left_out = (batch.left_out > 0)
        .then(|| format!(" Left out: {}.", text::counted(batch.left_out, "other pending delivery")));
    let headline = format!(
        "Waiting for you without a warning: {} of {}.{}\n",
        text::counted(batch.requests.len(), "delivery"),
        batch.feed,
        or_blank(left_out)
    );
    if batch.requests.is_empty() {
        return headline;
    }
    let row = |view: &RequestView| {
        [
            view.id.to_string(),
            or_blank(view.sequence),
            view.effect.as_ref().map_or(or_blank(view.rows.map(text::thousands)), ToString::to_string),
            or_blank(view.by.as_ref()),
            or_blank(view.digest.map(|digest| digest.short())),
        ]
    };
    let together = [
        ("Label", Some(batch.banner.clone())),
        ("Rows", Some(profile::volume(&batch.profile, None))),
        ("Digest", Some(batch.digest.to_string())),
    ];
    headline
        + &sections([
            ("Deliveries", indented(&headed(["ID", "SEQ", "ROWS", "BY", "DIGEST"], batch.requests.iter().map(row)))),
            ("Drift", profile::drift(&batch.profile)),
            ("Columns", profile::table(&batch.profile)),
            ("Sample rows", profile::sample(&batch.profile)),
            ("Together", facts(together)),
        ])
        + "\n"
}
