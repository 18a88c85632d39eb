//! Reports each feed's health, for the operators who cannot see past the diode.

use std::collections::BTreeSet;
use std::io::Write;

use chrono::{DateTime, TimeDelta, Utc};
use fs_err::os::unix::fs::OpenOptionsExt;
use icelock_base::{Error, ErrorKind, Result, clock, text};
use icelock_landing::Pass;
use icelock_ledger::{Kind, Request, RequestFilter, RequestId, Session, State};
use icelock_site::Feed;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::sight::{Content, Marking, Sight};
use crate::view::FindingView;
use crate::{Gate, Viewer};

/// The most quarantined deliveries that a feed's status lists.
const MOST_REFUSALS: usize = 10;
/// The most faults that are kept from one pass.
const MOST_FAULTS: usize = 10;

/// The health of one feed.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct FeedStatus {
    pub feed: String,
    pub last: Option<DeliveryBrief>,
    /// The ranges of sequence numbers for which no delivery has passed the checks or is arriving.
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
    let faults = read_last_faults(gate, viewer);

    let mut statuses = Vec::new();
    for feed in gate
        .site()
        .feeds
        .values()
        .filter(|feed| viewer.sees_feed(feed))
    {
        let sight = Sight::new(gate.site(), viewer).limited_to(Content::Names);
        let status = feed_status(gate, &sight, feed)?;

        let mut held_up = Vec::new();
        for request in approved
            .iter()
            .filter(|request| !concerns_only_other_feeds(gate, request, feed))
        {
            held_up.push(delivery_brief(
                gate,
                &mut gate.ledger().read()?,
                &sight,
                request,
            )?);
        }
        statuses.push(FeedStatus {
            held_up,
            faults: faults.clone(),
            banner: sight.banner().to_string(),
            ..status
        });
    }
    Ok(statuses)
}

/// Returns one feed's status, with `held_up` and `faults` left empty.
pub fn feed_status(gate: &Gate, sight: &Sight<'_>, feed: &Feed) -> Result<FeedStatus> {
    let mut session = gate.ledger().read()?;
    let used_sequences = session.sequences(&feed.name)?;
    let deliveries = relevant_deliveries(&mut session, feed)?;

    let due_at = next_delivery_due(gate, feed, &deliveries);
    let sequences = deliveries.iter().filter_map(Request::sequence);
    let highest_sequence = sequences
        .chain(used_sequences.last().copied())
        .max()
        .unwrap_or(0);
    let quarantined = unresolved_refusals(gate, &mut session, sight, &deliveries, &used_sequences)?;

    let mut arriving = Vec::new();
    for delivery in deliveries
        .iter()
        .filter(|delivery| delivery.state == State::Checking)
    {
        arriving.push(delivery_brief(gate, &mut session, sight, delivery)?);
    }
    let last = match deliveries.last() {
        Some(delivery) => Some(delivery_brief(gate, &mut session, sight, delivery)?),
        None => None,
    };

    // Revealing the label raises the banner, so it must come before the banner is read.
    let label =
        sight.reveal_text(Marking::of(feed.label.clone()).attach_to(feed.label.to_string()));
    Ok(FeedStatus {
        feed: feed.name.clone(),
        last,
        missing: gaps(&used_sequences, highest_sequence),
        arriving,
        pending: deliveries
            .iter()
            .filter(|delivery| delivery.state == State::Pending)
            .count(),
        due_at,
        late: due_at.is_some_and(|due_at| due_at < clock::now()),
        label,
        banner: sight.banner().to_string(),
        quarantined,
        held_up: Vec::new(),
        faults: Vec::new(),
    })
}

impl FeedStatus {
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

/// Writes a pass's faults to the file from which the status reads them, or removes that file if
/// there were none.
///
/// It returns no error, because failing to save the faults must not hide the faults themselves.
pub(crate) fn save_last_faults(gate: &Gate, pass: &Result<Pass>) {
    if gate.monitor().is_stopping() {
        return;
    }
    let lines: String = match pass {
        Ok(pass) if pass.is_outdated => return,
        Ok(pass) => pass
            .faults
            .iter()
            .take(MOST_FAULTS)
            .map(|(id, fault)| fault_line(*id, fault))
            .collect(),
        Err(fault) if fault.kind == ErrorKind::Fault => fault_line(None, fault),
        Err(_) => return,
    };

    let path = gate.site().layout.last_faults();
    if lines.is_empty() {
        let _ = fs_err::remove_file(path);
        return;
    }

    let mut options = fs_err::OpenOptions::new();
    options.create(true).write(true).truncate(true).mode(0o600);
    if let Ok(mut file) = options.open(path) {
        let _ = file.write_all(lines.as_bytes());
    }
}

fn fault_line(id: Option<RequestId>, fault: &Error) -> String {
    let prefix = text::or_blank(id.map(|id| format!("{id}: ")));
    format!("{prefix}{}\n", fault.message.replace('\n', " "))
}

/// Returns the faults of the last pass. A person is told only that there were some.
fn read_last_faults(gate: &Gate, viewer: Viewer<'_>) -> Vec<String> {
    let Ok(saved) = fs_err::read_to_string(gate.site().layout.last_faults()) else {
        return Vec::new();
    };
    match viewer {
        Viewer::Person(_) => vec!["the administrator's `icelock status` says which".to_owned()],
        Viewer::Administrator | Viewer::Log if saved.is_empty() => {
            vec!["it could not even be written down: is the disk full?".to_owned()]
        }
        Viewer::Administrator | Viewer::Log => saved.lines().map(str::to_owned).collect(),
    }
}

/// Returns whether the request is about a table that other feeds fill, and `feed` does not.
fn concerns_only_other_feeds(gate: &Gate, request: &Request, feed: &Feed) -> bool {
    !request.tables().any(|table| feed.fills(table))
        && request
            .tables()
            .any(|table| gate.site().feeds_of(table).next().is_some())
}

/// Returns the deliveries on which a feed's status depends, oldest first.
fn relevant_deliveries(session: &mut Session<'_>, feed: &Feed) -> Result<Vec<Request>> {
    let states = [
        State::Checking,
        State::Pending,
        State::Quarantined,
        State::Approved,
        State::Rejected,
        State::Published,
    ];
    let mut deliveries = Vec::new();
    for state in states {
        // Deliveries pile up in the final states, where the newest one tells all that is needed.
        let is_final = matches!(state, State::Rejected | State::Published);
        let filter = RequestFilter {
            state: Some(state),
            channel: Some(feed.name.clone()),
            kind: Some(Kind::Import),
            limit: if is_final { Some(1) } else { None },
            ..RequestFilter::default()
        };
        deliveries.extend(session.requests(&filter)?);
    }

    // A delivery that someone else signed says nothing about which numbers this feed's senders have
    // used.
    deliveries.retain(|delivery| {
        let is_by_signer = delivery
            .by
            .as_ref()
            .is_some_and(|sender| feed.signers.contains(sender));
        delivery.state != State::Quarantined || is_by_signer || delivery.is_unsigned()
    });
    deliveries.sort_by_key(|delivery| delivery.id);
    Ok(deliveries)
}

/// Returns the time of the last delivery that passed the checks, plus the contract's frequency.
fn next_delivery_due(gate: &Gate, feed: &Feed, deliveries: &[Request]) -> Option<DateTime<Utc>> {
    let frequency = gate.configuration().feeds.frequency(&feed.name)?;
    let frequency = TimeDelta::from_std(frequency).ok()?;

    let passed = deliveries
        .iter()
        .filter(|delivery| !matches!(delivery.state, State::Quarantined | State::Checking));
    let last_passed_at = passed.map(|delivery| delivery.created_at).max()?;
    last_passed_at.checked_add_signed(frequency)
}

/// Returns the newest quarantined delivery of each sequence number that is not in `used_sequences`,
/// and those that have no number. The newest comes first.
fn unresolved_refusals(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    deliveries: &[Request],
    used_sequences: &BTreeSet<u64>,
) -> Result<Vec<Refusal>> {
    let mut refusals = Vec::<Refusal>::new();
    for delivery in deliveries
        .iter()
        .rev()
        .filter(|delivery| delivery.state == State::Quarantined)
    {
        if refusals.len() == MOST_REFUSALS {
            break;
        }
        if let Some(sequence) = delivery.sequence() {
            let has_newer_refusal = refusals
                .iter()
                .any(|newer| newer.sequence == Some(sequence));
            if has_newer_refusal || used_sequences.contains(&sequence) {
                continue;
            }
        }

        let findings = gate.contents(session, delivery)?.findings(sight, session)?;
        refusals.push(Refusal {
            id: delivery.id,
            sequence: delivery.sequence(),
            finding: findings.into_iter().next(),
        });
    }
    Ok(refusals)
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
