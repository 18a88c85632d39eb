//! Telling the reviewers of a purge or an erasure which submitted files go with it.

use icelock_base::{Check, Finding, Result, text};
use icelock_ledger::{EventKind, Request};
use icelock_site::TableName;

use crate::Changer;

/// This is a warning and no point of the plan, so that a new submission cannot send the change back
/// to its reviewers. It does not say which have classified values, since their requester may see it.
pub(super) fn warning_on_submissions(
    changer: &Changer<'_>,
    table: &TableName,
    deliveries: &[Request],
) -> Result<Option<Finding>> {
    let published = changer
        .ledger
        .read()?
        .all(EventKind::Published, Some(table))?;
    let first = published.iter().find(|recorded| {
        deliveries
            .iter()
            .any(|delivery| recorded.entry.request == Some(delivery.id))
    });
    let Some(first) = first else {
        return Ok(None);
    };
    let submissions = changer.exporter.submissions_since(table, first.position)?;
    if submissions.is_empty() {
        return Ok(None);
    }

    let mut problem = format!(
        "it withdraws and erases any submitted files that have classified values of {table}"
    );
    let of_readers = Vec::from_iter(
        submissions
            .iter()
            .filter(|(_, was_read)| **was_read)
            .map(|(id, _)| id),
    );
    if !of_readers.is_empty() {
        problem += &format!(
            ", and those of {} whose requesters have read it: {}",
            text::counted(of_readers.len(), "request"),
            text::clipped(&text::list(of_readers))
        );
    }
    Ok(Some(
        Finding::warning(Check::Change, problem)
            .hint("what has left already stays with its recipient"),
    ))
}
