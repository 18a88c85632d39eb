//! Finds the quarantined deliveries that a feed's operator still has to deal with.

use std::collections::BTreeSet;

use chrono::TimeDelta;
use icelock_base::{Result, clock};
use icelock_ledger::{Kind, Request, RequestFilter, Session, State};
use icelock_site::{Feed, Site};

use super::Refusal;
use crate::Gate;
use crate::sight::Sight;

/// The most quarantined deliveries of each sort that a feed's status lists.
const MOST_LISTED: usize = 10;

/// A feed without sequence numbers cannot show that nothing is missing, so a refusal that may be
/// its own is listed for this long.
const TIME_WITHOUT_NUMBERS: TimeDelta = TimeDelta::days(30);

/// Returns the newest quarantined delivery of each sequence number that is not in `taken`, and
/// those that have no number. The newest comes first.
pub(super) fn unresolved<'r>(deliveries: &'r [Request], taken: &BTreeSet<u64>) -> Vec<&'r Request> {
    let mut seen = BTreeSet::new();
    let quarantined = deliveries
        .iter()
        .rev()
        .filter(|delivery| delivery.state == State::Quarantined);
    quarantined
        .filter(|delivery| {
            delivery
                .sequence()
                .is_none_or(|sequence| !taken.contains(&sequence) && seen.insert(sequence))
        })
        .collect()
}

/// Returns the quarantined deliveries whose feed is not known, newest first. That is so if the
/// signature is lost or unknown, or if the manifest names no feed of this site. Those that have
/// come again with a feed are left out.
pub(super) fn without_feed(session: &mut Session<'_>) -> Result<Vec<Request>> {
    let filter = RequestFilter {
        kind: Some(Kind::Import),
        state: Some(State::Quarantined),
        ..RequestFilter::default()
    };
    let mut strays = Vec::new();
    for request in session
        .requests(&filter)?
        .into_iter()
        .rev()
        .filter(|request| request.feed().is_none())
    {
        let same = RequestFilter {
            manifest: request.manifest().map(|manifest| manifest.digest),
            ..RequestFilter::default()
        };
        if session
            .requests(&same)?
            .iter()
            .all(|other| other.id <= request.id)
        {
            strays.push(request);
        }
    }
    Ok(strays)
}

/// Returns whether a delivery without a feed may have been meant for this one. `last_complete` is
/// the feed's newest delivery that passed, before any missing number.
pub(super) fn may_be_of(
    site: &Site,
    feed: &Feed,
    stray: &Request,
    last_complete: Option<&Request>,
) -> bool {
    let signs_for = |feed: &Feed| {
        stray
            .by
            .as_ref()
            .is_some_and(|sender| feed.signers.contains(sender))
    };
    let name = stray.sent_file().map_or("", |file| &file.name);
    let is_named_after = |feed: &Feed| {
        let base_name = name.rsplit('/').next().unwrap_or(name);
        let number = base_name
            .strip_prefix(&feed.name)
            .and_then(|rest| rest.strip_prefix('-'));
        number.is_some_and(|number| number.starts_with(|c: char| c.is_ascii_digit()))
            || feed
                .name_pattern
                .as_ref()
                .is_some_and(|pattern| pattern.read(name).is_some())
    };
    let points_elsewhere =
        |points_at: &dyn Fn(&Feed) -> bool| !points_at(feed) && site.feeds.values().any(points_at);
    if points_elsewhere(&signs_for) || points_elsewhere(&is_named_after) {
        return false;
    }

    match last_complete.filter(|last| last.id > stray.id) {
        Some(last) => {
            last.sequence().is_none() && clock::now() - stray.created_at < TIME_WITHOUT_NUMBERS
        }
        None => true,
    }
}

/// Describes the first few of some quarantined deliveries.
pub(super) fn describe(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    deliveries: &[&Request],
) -> Result<Vec<Refusal>> {
    let mut refusals = Vec::new();
    for delivery in deliveries.iter().take(MOST_LISTED) {
        let contents = gate.contents(session, delivery)?;
        refusals.push(Refusal {
            id: delivery.id,
            sequence: delivery.sequence(),
            name: delivery
                .sent_file()
                .map(|file| contents.file(sight, file).name),
            received_at: delivery.created_at,
            finding: contents.findings(sight, session)?.into_iter().next(),
        });
    }
    Ok(refusals)
}
