//! Each feed's health, for the operators who cannot see past the diode.

use std::collections::BTreeSet;
use std::io::Write;

use chrono::{DateTime, TimeDelta, Utc};
use fs_err::os::unix::fs::OpenOptionsExt;
use icelock_base::{Error, ErrorKind, Result, clock, text};
use icelock_landing::Pass;
use icelock_ledger::{Kind, Request, RequestFilter, RequestId, Session, State};
use icelock_site::{Feed, TableName};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::sight::{Content, Marking, Sight};
use crate::view::FindingView;
use crate::{Gate, Viewer};

const MOST_REFUSALS: usize = 10;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct FeedStatus {
    pub feed: String,
    pub last: Option<DeliveryBrief>,
    /// Runs of numbers, first and last, of which no delivery has passed the checks or is arriving.
    pub missing: Vec<[u64; 2]>,
    pub arriving: Vec<DeliveryBrief>,
    pub pending: usize,
    /// The last delivery that passed the checks, plus the contract's `frequency`.
    pub due_at: Option<DateTime<Utc>>,
    pub late: bool,
    pub label: String,
    /// The highest label of anything here.
    pub banner: String,
    /// The newest, for each number that nothing has passed under since.
    pub quarantined: Vec<Refusal>,
    /// Approved and not carried out yet: those on its table, and those on no feed's.
    pub held_up: Vec<DeliveryBrief>,
    /// What the site's last pass could not do, and the next tries again. Only the administrator is told the causes.
    pub faults: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct DeliveryBrief {
    pub id: RequestId,
    pub sequence: Option<u64>,
    pub state: State,
    pub received_at: DateTime<Utc>,
    pub blocked_on: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Refusal {
    pub id: RequestId,
    pub sequence: Option<u64>,
    /// The first, with no value in it.
    pub finding: Option<FindingView>,
}

pub fn status(gate: &Gate, viewer: Viewer<'_>) -> Result<Vec<FeedStatus>> {
    let mut approved =
        gate.ledger().read()?.requests(&RequestFilter { state: Some(State::Approved), ..RequestFilter::default() })?;
    approved.retain(|request| viewer.sees_request(gate.site(), request));
    let faults = match (fs_err::read_to_string(gate.site().layout.last_faults()), viewer) {
        (Err(_), _) => Vec::new(),
        (Ok(_), Viewer::Person(_)) => vec!["the administrator's `icelock status` says which".to_owned()],
        (Ok(told), _) if told.is_empty() => vec!["it could not even be written down: is the disk full?".to_owned()],
        (Ok(told), _) => told.lines().map(str::to_owned).collect(),
    };
    let status = |feed: &Feed| {
        let is_others = |table: &TableName| *table != feed.table && gate.site().feeds_of(table).next().is_some();
        let held_up = approved.iter().filter(|request| !request.table.as_ref().is_some_and(is_others));
        let sight = Sight::new(gate.site(), viewer).no_deeper_than(Content::Names);
        let status = feed_status(gate, &sight, feed)?;
        let held_up = held_up
            .map(|request| delivery_brief(gate, &mut gate.ledger().read()?, &sight, request))
            .collect::<Result<_>>()?;
        Ok(FeedStatus { held_up, faults: faults.clone(), banner: sight.banner().to_string(), ..status })
    };
    gate.site().feeds.values().filter(|feed| viewer.sees_feed(feed)).map(status).collect()
}

/// Failing to note them must not hide the faults themselves, so it gives no error.
pub(crate) fn note_faults(gate: &Gate, pass: &Result<Pass>) {
    let told = |id: Option<RequestId>, fault: &Error| {
        format!("{}{}\n", text::or_blank(id.map(|id| format!("{id}: "))), fault.message.replace('\n', " "))
    };
    let lines: String = match pass {
        _ if gate.monitor().is_stopping() => return,
        Ok(pass) if pass.is_outdated => return,
        Ok(pass) => pass.faults.iter().take(MOST_REFUSALS).map(|(id, fault)| told(*id, fault)).collect(),
        Err(fault) if fault.kind == ErrorKind::Fault => told(None, fault),
        Err(_) => return,
    };
    let path = gate.site().layout.last_faults();
    let mut options = fs_err::OpenOptions::new();
    options.create(true).write(true).truncate(true).mode(0o600);
    let _ = if lines.is_empty() {
        fs_err::remove_file(path)
    } else {
        options.open(path).and_then(|mut file| file.write_all(lines.as_bytes()))
    };
}

pub fn feed_status(gate: &Gate, sight: &Sight<'_>, feed: &Feed) -> Result<FeedStatus> {
    let mut session = gate.ledger().read()?;
    let (settled, mut requests) = (session.sequences(&feed.name)?, Vec::new());
    // Of the states in which requests stay for good, the newest tells all that is needed.
    for state in
        [State::Checking, State::Pending, State::Quarantined, State::Approved, State::Rejected, State::Published]
    {
        let limit = matches!(state, State::Rejected | State::Published).then_some(1);
        requests.extend(session.requests(&RequestFilter {
            state: Some(state),
            channel: Some(feed.name.clone()),
            kind: Some(Kind::Import),
            limit,
            ..RequestFilter::default()
        })?);
    }
    // What someone else signed says nothing about which numbers this feed's senders have used.
    requests.retain(|request| {
        request.state != State::Quarantined || request.by.as_ref().is_some_and(|by| feed.signers.contains(by))
    });
    requests.sort_by_key(|request| request.id);
    let in_state = |state| requests.iter().filter(move |request| request.state == state);
    let passed = requests.iter().filter(|request| ![State::Quarantined, State::Checking].contains(&request.state));
    let frequency =
        gate.configuration().feeds.frequency(&feed.name).and_then(|frequency| TimeDelta::from_std(frequency).ok());
    let due_at = passed
        .map(|request| request.created_at)
        .max()
        .zip(frequency)
        .and_then(|(last, frequency)| last.checked_add_signed(frequency));
    let highest =
        requests.iter().filter_map(|request| request.sequence()).chain(settled.last().copied()).max().unwrap_or(0);
    let mut quarantined = Vec::<Refusal>::new();
    for request in in_state(State::Quarantined)
        .rev()
        .filter(|request| request.sequence().is_none_or(|sequence| !settled.contains(&sequence)))
    {
        if quarantined.len() < MOST_REFUSALS
            && quarantined.iter().all(|newer| newer.sequence.is_none() || newer.sequence != request.sequence())
        {
            let finding = gate.contents(&mut session, request)?.findings(sight, &mut session)?.into_iter().next();
            quarantined.push(Refusal { id: request.id, sequence: request.sequence(), finding });
        }
    }
    let arriving = in_state(State::Checking)
        .map(|request| delivery_brief(gate, &mut session, sight, request))
        .collect::<Result<_>>()?;
    let last = requests.last().map(|request| delivery_brief(gate, &mut session, sight, request)).transpose()?;
    Ok(FeedStatus {
        held_up: Vec::new(),
        faults: Vec::new(),
        label: sight.reveal_text(Marking::of(feed.label.clone()).on(feed.label.to_string())),
        banner: sight.banner().to_string(),
        quarantined,
        feed: feed.name.clone(),
        last,
        missing: gaps(&settled, highest),
        arriving,
        pending: in_state(State::Pending).count(),
        late: due_at.is_some_and(|due_at| due_at < clock::now()),
        due_at,
    })
}

fn delivery_brief(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    request: &Request,
) -> Result<DeliveryBrief> {
    let blocked_on = match request.blocked_on.clone() {
        Some(reason) => Some(sight.reveal_text(gate.contents(session, request)?.of_names().on(reason))),
        None => None,
    };
    Ok(DeliveryBrief {
        id: request.id,
        sequence: request.sequence(),
        state: request.state,
        received_at: request.created_at,
        blocked_on,
    })
}

impl FeedStatus {
    /// `3, 7-9`.
    pub fn missing_text(&self) -> String {
        let run = |[first, last]: &[u64; 2]| if first == last { first.to_string() } else { format!("{first}-{last}") };
        text::clipped(&text::list(self.missing.iter().map(run)))
    }
}

impl DeliveryBrief {
    /// Why it has not got further.
    pub fn reason(&self) -> &str {
        self.blocked_on.as_deref().unwrap_or("under way, or interrupted and left to the next pass")
    }
}

/// The runs of numbers from 1 to `highest` that are not `present`.
fn gaps(present: &BTreeSet<u64>, highest: u64) -> Vec<[u64; 2]> {
    let ends = present.iter().copied().chain([highest + 1]);
    let starts = [0].into_iter().chain(present.iter().copied());
    starts
        .zip(ends)
        .filter(|(before, after)| before + 1 < *after)
        .map(|(before, after)| [before + 1, after - 1])
        .collect()
}
