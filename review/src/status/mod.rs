//! Reports each feed's health, for the operators who cannot see past the diode.

mod faults;
mod refusals;

use std::collections::BTreeSet;

use chrono::{DateTime, TimeDelta, Utc};
use icelock_base::{Check, CheckRecord, Outcome, Result, clock, text};
use icelock_ledger::{ImportDossier, Kind, Request, RequestFilter, RequestId, Session, State};
use icelock_site::Feed;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::faults::read_last_faults;
pub(crate) use self::faults::save_last_faults;
use crate::sight::{Content, Marking, Sight};
use crate::view::FindingView;
use crate::{Gate, Viewer};

/// The states in which a delivery has come, and its rows have not stayed.
const TURNED_AWAY: [State; 3] = [State::Rejected, State::Retracted, State::Purged];

/// A refused number that lies further than this beyond a feed's highest is taken to be mistyped,
/// once a later delivery has passed.
const FAR_AHEAD: u64 = 10;

/// The health of one feed.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct FeedStatus {
    pub feed: String,
    /// Whatever needs attention, each in a few words. A healthy feed has none.
    pub problems: Vec<String>,
    pub last: Option<DeliveryBrief>,
    /// The ranges of sequence numbers under which no delivery is arriving, pending or published.
    /// Each range gives its first and last number.
    pub missing: Vec<[u64; 2]>,
    pub arriving: Vec<DeliveryBrief>,
    pub pending: usize,
    /// When the next delivery is due: the time of the last delivery that passed the checks, plus
    /// the contract's `frequency`.
    pub due_at: Option<DateTime<Utc>>,
    pub late: bool,
    pub label: String,
    /// The highest label of anything in this status.
    pub banner: String,
    /// The newest quarantined delivery for each sequence number under which nothing has passed the
    /// checks since.
    pub quarantined: Vec<Refusal>,
    /// The number of further such deliveries, beyond the ten that are listed.
    pub more_quarantined: usize,
    /// The newest quarantined deliveries that belong to no feed, and may have been meant for this
    /// one.
    pub unattributed: Vec<Refusal>,
    /// The number of further such deliveries.
    pub more_unattributed: usize,
    /// The deliveries that were rejected, retracted or purged, and whose numbers nothing has taken
    /// since.
    pub unreplaced: Vec<DeliveryBrief>,
    /// The requests that are approved but not carried out yet. They concern either this feed's
    /// table, or no feed's table.
    pub held_up: Vec<DeliveryBrief>,
    /// What the site's last pass could not do, which the next pass tries again. Only the
    /// administrator is told the causes.
    pub faults: Vec<String>,
}

/// A short summary of one request.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct DeliveryBrief {
    pub id: RequestId,
    pub sequence: Option<u64>,
    pub state: State,
    pub received_at: DateTime<Utc>,
    pub blocked_on: Option<String>,
}

/// A quarantined delivery.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Refusal {
    pub id: RequestId,
    pub sequence: Option<u64>,
    /// The name of its manifest, or of the file that was sent without one.
    pub name: Option<String>,
    pub received_at: DateTime<Utc>,
    /// The delivery's first finding, without any value that it quotes.
    pub finding: Option<FindingView>,
}

/// Returns the status of each feed that the viewer may see.
pub fn feed_statuses(gate: &Gate, viewer: Viewer<'_>) -> Result<Vec<FeedStatus>> {
    let filter = RequestFilter {
        state: Some(State::Approved),
        ..RequestFilter::default()
    };
    let mut approved = gate.ledger().read()?.requests(&filter)?;
    approved.retain(|request| viewer.sees_request(gate.site(), request));
    let strays = refusals::without_feed(&mut gate.ledger().read()?)?;
    let faults = read_last_faults(gate, viewer);

    let mut statuses = Vec::new();
    for feed in gate
        .site()
        .feeds
        .values()
        .filter(|feed| viewer.sees_feed(feed))
    {
        let sight = Sight::new(gate.site(), viewer).limited_to(Content::Names);
        let mut status = feed_status(gate, &sight, feed, &strays)?;
        for request in approved
            .iter()
            .filter(|request| !concerns_only_other_feeds(gate, request, feed))
        {
            status.held_up.push(delivery_brief(
                gate,
                &mut gate.ledger().read()?,
                &sight,
                request,
            )?);
        }
        status.faults.clone_from(&faults);
        status.banner = sight.banner().to_string();
        status.problems = status.find_problems();
        statuses.push(status);
    }
    Ok(statuses)
}

/// Returns the ranges of a feed's sequence numbers under which no delivery stands.
pub fn missing_sequences(gate: &Gate, feed: &Feed) -> Result<Vec<[u64; 2]>> {
    let mut session = gate.ledger().read()?;
    let deliveries = relevant_deliveries(&mut session, feed)?;
    let taken = taken_sequences(&mut session, feed)?;
    Ok(gaps(
        &taken,
        highest_sequence(&mut session, &deliveries, &taken)?,
    ))
}

/// Returns the numbers under which a delivery stands. An update of a transferred table is published
/// only if no row is missing, so it stands for every number before it too.
fn taken_sequences(session: &mut Session<'_>, feed: &Feed) -> Result<BTreeSet<u64>> {
    let mut taken = session.sequences(&feed.name)?;
    if taken.last().is_none_or(|last| *last == taken.len() as u64) {
        return Ok(taken);
    }
    let newest = RequestFilter {
        kind: Some(Kind::Import),
        channel: Some(feed.name.clone()),
        state: Some(State::Published),
        limit: Some(1),
        ..RequestFilter::default()
    };
    if let Some(last) = session.requests(&newest)?.pop()
        && session
            .dossier(&last)?
            .import()
            .is_some_and(ImportDossier::is_update)
    {
        let sequence = last.sequence().unwrap_or(0);
        taken.extend(sequence.saturating_sub(FAR_AHEAD).max(1)..sequence);
    }
    Ok(taken)
}

/// Returns what a feed's own deliveries say about it. `strays` are the quarantined deliveries that
/// have no feed.
fn feed_status(
    gate: &Gate,
    sight: &Sight<'_>,
    feed: &Feed,
    strays: &[Request],
) -> Result<FeedStatus> {
    let session = &mut gate.ledger().read()?;
    let taken = taken_sequences(session, feed)?;
    let deliveries = relevant_deliveries(session, feed)?;
    let highest = highest_sequence(session, &deliveries, &taken)?;
    let missing = gaps(&taken, highest);
    let last_passed = deliveries.iter().rfind(|delivery| has_passed(delivery));
    let was_mistyped = |delivery: &Request| {
        delivery.sequence() > Some(highest.saturating_add(FAR_AHEAD))
            && last_passed.is_some_and(|last| last.id > delivery.id)
    };
    let due_at = last_passed.and_then(|last| next_delivery_due(gate, feed, last));

    let mut quarantined = refusals::unresolved(&deliveries, &taken);
    quarantined.retain(|delivery| !was_mistyped(delivery));
    let before_first_gap = match missing.first() {
        Some([first, _]) => session
            .requests(&RequestFilter::with_sequence(&feed.name, first - 1))?
            .into_iter()
            .rfind(has_passed),
        None => last_passed.cloned(),
    };
    let last_complete = before_first_gap.as_ref();
    let strays = Vec::from_iter(
        strays
            .iter()
            .filter(|stray| refusals::may_be_of(gate.site(), feed, stray, last_complete)),
    );
    let listed = refusals::describe(gate, session, sight, &quarantined)?;
    let unattributed = refusals::describe(gate, session, sight, &strays)?;

    let mut briefs = |is_wanted: &dyn Fn(&Request) -> bool| -> Result<Vec<DeliveryBrief>> {
        deliveries
            .iter()
            .filter(|delivery| is_wanted(delivery))
            .map(|delivery| delivery_brief(gate, session, sight, delivery))
            .collect()
    };
    let arriving = briefs(&|delivery| delivery.state == State::Checking)?;
    let unreplaced = briefs(&|delivery| {
        TURNED_AWAY.contains(&delivery.state)
            && !was_mistyped(delivery)
            && delivery
                .sequence()
                .is_some_and(|sequence| !taken.contains(&sequence))
    })?;
    let last =
        briefs(&|delivery| deliveries.last().is_some_and(|last| last.id == delivery.id))?.pop();

    // Revealing the label raises the banner, so it must come before the banner is read.
    let label =
        sight.reveal_text(Marking::of(feed.label.clone()).attach_to(feed.label.to_string()));
    Ok(FeedStatus {
        feed: feed.name.clone(),
        problems: Vec::new(),
        last,
        missing,
        arriving,
        pending: deliveries
            .iter()
            .filter(|delivery| delivery.state == State::Pending)
            .count(),
        due_at,
        late: due_at.is_some_and(|due_at| due_at < clock::now()),
        label,
        banner: sight.banner().to_string(),
        more_quarantined: quarantined.len() - listed.len(),
        quarantined: listed,
        more_unattributed: strays.len() - unattributed.len(),
        unattributed,
        unreplaced,
        held_up: Vec::new(),
        faults: Vec::new(),
    })
}

impl FeedStatus {
    fn find_problems(&self) -> Vec<String> {
        let has_failed = |last: &DeliveryBrief| {
            last.state == State::Quarantined || TURNED_AWAY.contains(&last.state)
        };
        let is_last_refused = self.last.as_ref().is_some_and(has_failed)
            && self.quarantined.is_empty()
            && self.unreplaced.is_empty();
        let conditions = [
            (self.last.is_none(), "no delivery yet"),
            (self.late, "late"),
            (!self.missing.is_empty(), "has gaps"),
            (!self.quarantined.is_empty(), "has quarantines"),
            (!self.unattributed.is_empty(), "may have quarantines"),
            (!self.unreplaced.is_empty(), "awaits a replacement"),
            (is_last_refused, "last delivery refused"),
            (
                self.held_up
                    .iter()
                    .any(|request| request.blocked_on.is_some()),
                "held up",
            ),
            (!self.faults.is_empty(), "last pass failed"),
        ];
        conditions
            .into_iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, problem)| problem.to_owned())
            .collect()
    }

    /// Returns the missing sequence numbers as text, such as `3, 7-9`.
    pub fn missing_text(&self) -> String {
        let range_text = |[first, last]: &[u64; 2]| {
            if first == last {
                first.to_string()
            } else {
                format!("{first}-{last}")
            }
        };
        text::clipped(&text::list(self.missing.iter().map(range_text)))
    }
}

impl DeliveryBrief {
    /// Returns the reason why the request has not got further.
    pub fn reason(&self) -> &str {
        self.blocked_on
            .as_deref()
            .unwrap_or("under way, or interrupted and left to the next pass")
    }
}

/// Returns whether the request is about a table that other feeds fill, and `feed` does not.
fn concerns_only_other_feeds(gate: &Gate, request: &Request, feed: &Feed) -> bool {
    !request.tables().any(|table| feed.fills(table))
        && request
            .tables()
            .any(|table| gate.site().feeds_of(table).next().is_some())
}

fn has_passed(delivery: &Request) -> bool {
    matches!(
        delivery.state,
        State::Pending | State::Approved | State::Published
    )
}

/// Returns the deliveries on which a feed's status depends, oldest first.
fn relevant_deliveries(session: &mut Session<'_>, feed: &Feed) -> Result<Vec<Request>> {
    let open = [
        State::Checking,
        State::Pending,
        State::Quarantined,
        State::Approved,
    ];
    let mut deliveries = Vec::new();
    for state in open
        .into_iter()
        .chain(TURNED_AWAY)
        .chain([State::Published])
    {
        let filter = RequestFilter {
            state: Some(state),
            channel: Some(feed.name.clone()),
            kind: Some(Kind::Import),
            // Published deliveries pile up, and the newest tells all that is needed.
            limit: if state == State::Published {
                Some(1)
            } else {
                None
            },
            ..RequestFilter::default()
        };
        deliveries.extend(session.requests(&filter)?);
    }
    deliveries.sort_by_key(|delivery| delivery.id);
    Ok(deliveries)
}

/// Returns the highest number that a feed's senders are known to have used.
///
/// A refused delivery's number may be mistyped, so it counts only if it follows on from the others.
/// It never counts if its signer was not accepted for the feed.
fn highest_sequence(
    session: &mut Session<'_>,
    deliveries: &[Request],
    taken: &BTreeSet<u64>,
) -> Result<u64> {
    let mut highest = taken.last().copied().unwrap_or(0);
    let mut beyond = Vec::from_iter(
        deliveries
            .iter()
            .filter(|delivery| delivery.sequence() > Some(highest)),
    );
    beyond.sort_by_key(|delivery| delivery.sequence());
    for delivery in beyond {
        if delivery.sequence() != Some(highest + 1) {
            continue;
        }
        let failed_signature = |record: &CheckRecord| {
            record.check == Check::Signature && record.outcome == Outcome::Failed
        };
        if delivery.digest.is_none()
            || !session
                .dossier(delivery)?
                .checks
                .iter()
                .any(failed_signature)
        {
            highest += 1;
        }
    }
    Ok(highest)
}

/// Returns the time of a delivery, plus the contract's frequency.
fn next_delivery_due(gate: &Gate, feed: &Feed, last: &Request) -> Option<DateTime<Utc>> {
    let frequency = gate.configuration().feeds.frequency(&feed.name)?;
    last.created_at
        .checked_add_signed(TimeDelta::from_std(frequency).ok()?)
}

fn delivery_brief(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    request: &Request,
) -> Result<DeliveryBrief> {
    let mut blocked_on = None;
    if let Some(reason) = &request.blocked_on {
        let marking = gate.contents(session, request)?.names_marking();
        blocked_on = Some(sight.reveal_text(marking.attach_to(reason.clone())));
    }

    Ok(DeliveryBrief {
        id: request.id,
        sequence: request.sequence(),
        state: request.state,
        received_at: request.created_at,
        blocked_on,
    })
}

/// Returns the ranges of numbers from 1 to `highest` that are not in `present`, each as its first
/// and last number.
fn gaps(present: &BTreeSet<u64>, highest: u64) -> Vec<[u64; 2]> {
    let mut gaps = Vec::new();
    let mut previous = 0;
    for next in present.iter().copied().chain([highest + 1]) {
        if previous + 1 < next {
            gaps.push([previous + 1, next - 1]);
        }
        previous = next;
    }
    gaps
}
