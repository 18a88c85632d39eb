//! Renders many requests at once: a list, a reviewer's queue, or a batch of deliveries to approve
//! together.

use icelock_base::text;
use icelock_ledger::State;
use icelock_review::view::{Batch, Queue, RequestView};

use super::{
    facts, indented, or_blank, profile, quarantine_cause, sections, sheet, text_table, time,
};

pub fn requests(views: &[RequestView]) -> String {
    text_table(
        [
            "ID", "STATE", "FEED", "SEQ", "ROWS", "BY", "CREATED", "NOTE",
        ],
        views.iter().map(request_row),
    )
}

/// Renders the requests of all groups as one list, and then says how many more each group has.
pub fn queue(queue: &Queue) -> String {
    let listed: Vec<RequestView> = queue
        .groups
        .iter()
        .flat_map(|group| group.requests.clone())
        .collect();

    let mut output = requests(&listed);
    for group in &queue.groups {
        if group.more > 0 {
            output += &format!(
                "... and {} more of {}\n",
                text::thousands(group.more as u64),
                group.name
            );
        }
    }
    output
}

/// Renders the deliveries that `approve --clean` would approve, with their combined profile.
pub fn batch(batch: &Batch) -> String {
    let deliveries = text::counted(batch.requests.len(), "delivery");
    let left_out = if batch.left_out > 0 {
        format!(
            " Left out: {}.",
            text::counted(batch.left_out, "other pending delivery")
        )
    } else {
        String::new()
    };
    let headline = format!(
        "Waiting for you without a warning: {deliveries} of {}.{left_out}\n",
        batch.feed
    );
    if batch.requests.is_empty() {
        return headline;
    }

    let table = text_table(
        ["ID", "SEQ", "ROWS", "BY", "DIGEST"],
        batch.requests.iter().map(batch_row),
    );
    let mut volume = profile::volume(&batch.profile, None);
    if !batch.tables.is_empty() {
        volume = text::list(batch.tables.iter().map(|part| {
            format!(
                "{} in {}",
                or_blank(part.rows.map(text::thousands)),
                part.table
            )
        }));
    }
    let summary = facts([
        ("Label", Some(batch.banner.clone())),
        // The rows of a delivery of files only list them, and have no profile.
        (
            "Rows",
            Some(volume).filter(|_| {
                batch
                    .requests
                    .iter()
                    .all(|request| request.file_count.is_none())
            }),
        ),
        ("Effect", batch.effect.as_ref().map(ToString::to_string)),
        ("Digest", Some(batch.digest.to_string())),
    ]);
    let mut parts = vec![("Deliveries".to_owned(), indented(&table))];
    if batch.tables.is_empty() {
        parts.push((
            "Some of the rows that differ".to_owned(),
            or_blank(batch.difference.as_ref().map(sheet)),
        ));
        parts.extend(profile::sections(&batch.profile, ""));
    }
    for part in &batch.tables {
        parts.push((
            format!("Effect on {}", part.table),
            indented(&or_blank(part.effect.as_ref())),
        ));
        parts.push((
            format!("Some of the rows that differ in {}", part.table),
            or_blank(part.difference.as_ref().map(sheet)),
        ));
        parts.extend(
            part.profile
                .iter()
                .flat_map(|combined| profile::sections(combined, &format!(" of {}", part.table))),
        );
    }
    parts.push(("Together".to_owned(), summary));
    let body = sections(parts);
    format!("{headline}{body}\n")
}

fn request_row(view: &RequestView) -> [String; 8] {
    [
        view.id.to_string(),
        view.state.to_string(),
        subject(view),
        or_blank(view.sequence),
        or_blank(view.rows.map(text::thousands)),
        view.author().to_owned(),
        or_blank(view.created_at.map(time)),
        Vec::from_iter(
            [note(view), view.purpose_and_filters(), messages(view)]
                .into_iter()
                .filter(|part| !part.is_empty()),
        )
        .join("; "),
    ]
}

/// Returns what a change does, a delivery's feed, or an export's destination.
fn subject(view: &RequestView) -> String {
    if let Some(change) = &view.change {
        change.subject(&view.table_names())
    } else if let Some(feed) = &view.feed {
        feed.clone()
    } else if let Some(destination) = &view.destination {
        format!("to {destination}")
    } else {
        String::new()
    }
}

/// Says why a request is blocked or quarantined, or how its review stands.
fn note(view: &RequestView) -> String {
    if let Some(blocker) = &view.blocked_on {
        return blocker.clone();
    }

    match view.state {
        State::Quarantined => quarantine_cause(view),
        State::Pending => pending_note(view),
        State::Checking
        | State::Duplicate
        | State::Approved
        | State::Rejected
        | State::Withdrawn
        | State::Expired
        | State::Returned
        | State::Published
        | State::Released
        | State::Retracted
        | State::Purged => String::new(),
    }
}

fn messages(view: &RequestView) -> String {
    if view.comments.is_empty() {
        String::new()
    } else {
        text::counted(view.comments.len(), "message")
    }
}

fn pending_note(view: &RequestView) -> String {
    let mut parts = Vec::new();
    if let Some(approvals) = &view.approvals {
        parts.push(format!(
            "{} of {}",
            approvals.given.len(),
            text::counted(approvals.needed, "approval")
        ));
    }
    if let Some(rejected @ 1..) = view.rejected_rows {
        parts.push(format!("{} set aside", text::counted(rejected, "row")));
    }
    // A pending request has no errors, so all its findings are warnings.
    if !view.findings.is_empty() {
        parts.push(text::counted(view.findings.len(), "warning"));
    }
    parts.extend(view.drift.iter().cloned());
    text::list(parts)
}

fn batch_row(view: &RequestView) -> [String; 5] {
    let rows = match &view.effect {
        Some(effect) => effect.to_string(),
        None => or_blank(view.rows.map(text::thousands)),
    };
    [
        view.id.to_string(),
        or_blank(view.sequence),
        rows,
        view.author().to_owned(),
        or_blank(view.digest.map(|digest| digest.short())),
    ]
}
