//! Many requests at once: a list, a reviewer's queue, and clean deliveries that are decided together.

use std::collections::BTreeMap;

use icelock_base::{Digest, Result};
use icelock_ledger::{Entry, Kind, Panel, Request, RequestFilter, RequestId, State, Verdict};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::request::Depth;
use super::{ProfileView, RequestView};
use crate::sight::{Content, Sight};
use crate::view::drift::read_baseline;
use crate::view::profile::profile_view;
use crate::view::request::build_view;
use crate::{Gate, Viewer};

/// How many more are read at a time, where the viewer may not see the first ones.
const FURTHER_ROWS: u64 = 1000;
const SHOWN_IN_A_QUEUE: usize = 60;
const LARGEST_BATCH: usize = 500;

/// The newest that match, oldest first.
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `before` of the next older page.
    pub older: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestQuery {
    pub state: Option<State>,
    pub kind: Option<Kind>,
    pub feed: Option<String>,
    /// Only those that were opened before this one.
    pub before: Option<RequestId>,
    /// Only so many, the newest.
    pub limit: Option<u64>,
}

/// Which of a feed's clean deliveries. Each is a list like `I-3,I-4`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Choice {
    pub only: Option<String>,
    pub except: Option<String>,
}

/// What waits for one reviewer, by feed and destination, the longest wait first.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Queue {
    pub groups: Vec<Waiting>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Waiting {
    pub kind: Kind,
    /// The feed or the destination.
    pub name: String,
    /// The oldest ones.
    pub requests: Vec<RequestView>,
    /// How many more are pending there.
    pub more: usize,
}

/// Pending deliveries of one feed that have no warning.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Batch {
    pub feed: String,
    /// Over the ids and digests of `requests`.
    pub digest: Digest,
    pub requests: Vec<RequestView>,
    /// Pending there too, and not among them.
    pub left_out: usize,
    pub profile: ProfileView,
    pub banner: String,
}

/// Without rows, profiles and timelines.
pub fn list(gate: &Gate, viewer: Viewer<'_>, query: &RequestQuery) -> Result<Page<RequestView>> {
    let RequestQuery { state, kind, feed, before, limit } = query.clone();
    let unseen = gate.site().feeds.values().filter(|feed| !viewer.sees_feed(feed));
    let mut filter = RequestFilter {
        state,
        kind: kind.or(feed.as_ref().map(|_| Kind::Import)),
        channel: feed,
        before,
        except: viewer.name().map(|name| (unseen.map(|feed| feed.name.clone()).collect(), name.to_owned())),
        ..RequestFilter::default()
    };
    // As a cursor, a request that is hidden must act like one that does not exist.
    before.map(|id| gate.visible(viewer, id, "list")).transpose()?;
    let (mut session, wanted, mut items, mut older) =
        (gate.ledger().read()?, limit.map_or(usize::MAX, |limit| limit as usize), Vec::<RequestView>::new(), None);
    filter.limit = limit.map(|limit| limit.saturating_add(1));
    'pages: loop {
        let requests = session.requests(&filter)?;
        for request in requests.iter().rev().filter(|request| {
            (query.feed.is_none() || request.feed().is_some()) && viewer.sees_request(gate.site(), request)
        }) {
            if items.len() == wanted {
                older = items.last().map(|last| last.id.to_string());
                break 'pages;
            }
            items.push(build_view(gate, &mut session, viewer, request, Depth::Brief)?);
        }
        if filter.limit.is_none_or(|limit| (requests.len() as u64) < limit) {
            break;
        }
        (filter.before, filter.limit) = (requests.first().map(|oldest| oldest.id), Some(FURTHER_ROWS));
    }
    items.reverse();
    Ok(Page { items, older })
}

pub fn queue(gate: &Gate, viewer: Viewer<'_>) -> Result<Queue> {
    let (mut session, mut groups) = (gate.ledger().read()?, BTreeMap::<_, Vec<Request>>::new());
    for request in session.requests(&RequestFilter { state: Some(State::Pending), ..RequestFilter::default() })? {
        if could_approve(gate, viewer, &request) {
            groups
                .entry((
                    request.id.kind,
                    request.feed().cloned().or(request.destination().cloned()).unwrap_or_else(|| "the site".to_owned()),
                ))
                .or_default()
                .push(request);
        }
    }
    let (share, mut queue) = ((SHOWN_IN_A_QUEUE / groups.len().max(1)).max(5), Vec::new());
    for ((kind, name), pending) in groups {
        let mut group = Waiting { kind, name, requests: Vec::new(), more: pending.len() };
        // Reading a queue is not recorded, so it shows no classified value.
        let sight = Sight::new(gate.site(), viewer).no_deeper_than(Content::Values);
        let baseline = pending
            .first()
            .filter(|_| kind == Kind::Import)
            .map(|first| read_baseline(gate, &mut session, &sight, first))
            .transpose()?;
        for request in &pending {
            if group.requests.len() == share {
                break;
            }
            group.more -= 1;
            let mut view = build_view(gate, &mut session, viewer, request, Depth::Brief)?;
            if let Some(baseline) = &baseline {
                let profile = gate.contents(&mut session, request)?.profile(&sight, &mut session)?;
                view.details.drift = baseline.drift(&profile);
                let banner = gate.site().labels.highest(&view.banner).join(&sight.banner());
                view.details.banner = Some(banner.to_string());
            }
            group.requests.extend(Some(view).filter(|view| awaits(viewer, view)));
        }
        queue.extend(Some(group).filter(|group| !group.requests.is_empty()));
    }
    queue.sort_by_key(|group| group.requests.first().map(|oldest| oldest.created_at));
    Ok(Queue { groups: queue })
}

/// The chosen ones that the viewer can approve and that have no warning.
pub fn batch(gate: &Gate, viewer: Viewer<'_>, feed: &str, choice: &Choice) -> Result<Batch> {
    let ids = |list: &Option<String>| {
        list.iter().flat_map(|list| list.split(',')).map(|id| id.trim().parse()).collect::<Result<Vec<RequestId>>>()
    };
    let (only, except) = (ids(&choice.only)?, ids(&choice.except)?);
    gate.visible_feed(viewer, feed, "batch")?;
    let filter = RequestFilter {
        state: Some(State::Pending),
        kind: Some(Kind::Import),
        channel: Some(feed.to_owned()),
        ..RequestFilter::default()
    };
    let (mut session, mut members, mut requests) = (gate.ledger().read()?, Vec::new(), Vec::new());
    let pending = Vec::from_iter(
        session.requests(&filter)?.into_iter().filter(|request| viewer.sees_request(gate.site(), request)),
    );
    for request in pending
        .iter()
        .filter(|request| (only.is_empty() || only.contains(&request.id)) && !except.contains(&request.id))
    {
        if requests.len() == LARGEST_BATCH {
            break;
        }
        let view = build_view(gate, &mut session, viewer, request, Depth::Brief)?;
        if view.is_clean() && awaits(viewer, &view) {
            members.push(gate.contents(&mut session, request)?);
            requests.push(view);
        }
    }
    let sight = Sight::new(gate.site(), viewer);
    let profile = profile_view(gate, &mut session, &sight, &members)?;
    drop(session);
    gate.record_view(viewer, "a combined profile", |event| {
        members.iter().map(|member| Entry::about(&member.request, event.clone())).collect()
    })?;
    let banners = requests.iter().flat_map(|view| &view.banner);
    let banner = gate.site().labels.highest(banners).join(&sight.banner()).join(&gate.site().feeds[feed].label);
    let listed: String = requests.iter().filter_map(|view| Some(format!("{} {}\n", view.id, view.digest?))).collect();
    Ok(Batch {
        feed: feed.to_owned(),
        digest: Digest::of(listed),
        left_out: pending.len() - requests.len(),
        banner: banner.to_string(),
        requests,
        profile,
    })
}

fn could_approve(gate: &Gate, viewer: Viewer<'_>, request: &Request) -> bool {
    let Viewer::Person(person) = viewer else { return true };
    !request.is_by(person)
        && viewer.sees_request(gate.site(), request)
        && Panel::empty(gate.site(), request).is_ok_and(|panel| panel.admit(person, Verdict::Reject).is_ok())
}

/// What cannot be approved by anyone still waits for someone to reject it.
fn awaits(viewer: Viewer<'_>, view: &RequestView) -> bool {
    !matches!(viewer, Viewer::Person(_))
        || view.blocked_on.is_some()
        || view.approvals.as_ref().is_some_and(|approvals| approvals.yours.contains(&Verdict::Approve))
}
