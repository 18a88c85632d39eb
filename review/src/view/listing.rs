//! Views of many requests at once: a list, and a reviewer's queue.

use std::collections::{BTreeMap, HashSet};

use chrono::{DateTime, Utc};
use icelock_base::{Error, Result, text};
use icelock_ledger::{
    EventKind, Kind, Panel, Request, RequestFilter, RequestId, Search, Session, State, Verdict,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::RequestView;
use super::drift::Baseline;
use super::request::{Depth, build_view};
use crate::sight::{Content, Sight};
use crate::{Gate, Viewer};

/// The number of further requests that are read at a time, if the viewer may not see enough of the
/// first ones.
const FURTHER_REQUESTS: u64 = 1000;
/// The number of requests that a queue shows, which its groups share equally.
const SHOWN_IN_A_QUEUE: usize = 60;
/// The number of requests that a group may show, however many groups the queue has.
const SMALLEST_SHARE: usize = 5;

/// One page of a list. It has the newest items that match, sorted oldest first.
pub struct Page<T> {
    pub items: Vec<T>,
    /// The value of `before` that gives the next older page, if there is one.
    pub older: Option<String>,
}

/// The conditions that the listed requests must meet.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestQuery {
    pub state: Option<State>,
    pub kind: Option<Kind>,
    pub feed: Option<String>,
    /// List only the requests that were opened before this one.
    pub before: Option<RequestId>,
    /// List only this many requests, which are the newest that match.
    pub limit: Option<u64>,
}

/// The requests that wait for one reviewer, grouped by feed and destination. The group with the
/// longest wait comes first.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Queue {
    pub groups: Vec<Waiting>,
}

/// The requests of one feed or destination that wait for a reviewer.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Waiting {
    pub kind: Kind,
    /// The name of the feed or the destination.
    pub name: String,
    /// The oldest of the waiting requests.
    pub requests: Vec<RequestView>,
    /// The number of further requests that wait.
    pub more: usize,
}

/// Returns the requests that match `query` and that the viewer may see, without their rows,
/// profiles and timelines.
pub fn list_requests(
    gate: &Gate,
    viewer: Viewer<'_>,
    query: &RequestQuery,
) -> Result<Page<RequestView>> {
    if let Some(feed) = &query.feed {
        require_known_feed(gate, viewer, feed)?;
    }
    let mut filter = first_filter(gate, viewer, query);
    // A hidden request must behave like one that does not exist, even when it is used as a cursor.
    if let Some(cursor) = query.before {
        gate.visible_request(viewer, cursor, "list")?;
    }

    let mut session = gate.ledger().read()?;
    let page_size = query.limit.map_or(usize::MAX, |limit| limit as usize);
    let mut items = Vec::<RequestView>::new();
    let mut older = None;
    'reading: loop {
        let requests = session.requests(&filter)?;
        for request in requests.iter().rev() {
            // The ledger's filter does not tell a feed from a destination of the same name.
            let lacks_feed = query.feed.is_some() && request.feed().is_none();
            if lacks_feed || !viewer.sees_request(gate.site(), request) {
                continue;
            }
            if items.len() == page_size {
                older = items.last().map(|last| last.id.to_string());
                break 'reading;
            }
            items.push(build_view(
                gate,
                &mut session,
                viewer,
                request,
                Depth::Brief,
            )?);
        }

        let has_read_all = filter
            .limit
            .is_none_or(|limit| (requests.len() as u64) < limit);
        if has_read_all {
            break;
        }
        filter.before = requests.first().map(|oldest| oldest.id);
        filter.limit = Some(FURTHER_REQUESTS);
    }

    items.reverse();
    Ok(Page { items, older })
}

/// Returns the pending requests that wait for the viewer.
pub fn review_queue(gate: &Gate, viewer: Viewer<'_>) -> Result<Queue> {
    let mut session = gate.ledger().read()?;
    let filter = RequestFilter {
        state: Some(State::Pending),
        ..RequestFilter::default()
    };

    let mut pending_by_group = BTreeMap::<(Kind, String), Vec<Request>>::new();
    let pending = session.requests(&filter)?;
    let decided = decided_since(
        &mut session,
        viewer,
        pending.iter().map(|request| request.created_at).min(),
    )?;
    for request in pending {
        if is_reviewer_of(gate, viewer, &request) {
            // An approval can lapse, so only the view says whether the request waits once more.
            if decided.contains(&request.id)
                && !waits_for(
                    viewer,
                    &build_view(gate, &mut session, viewer, &request, Depth::Brief)?,
                )
            {
                continue;
            }
            let name = request
                .feed()
                .or(request.destination())
                .cloned()
                .unwrap_or_else(|| "the site".to_owned());
            pending_by_group
                .entry((request.id.kind, name))
                .or_default()
                .push(request);
        }
    }

    let share = (SHOWN_IN_A_QUEUE / pending_by_group.len().max(1)).max(SMALLEST_SHARE);
    let mut groups = Vec::new();
    for ((kind, name), pending) in pending_by_group {
        let group = waiting_group(gate, &mut session, viewer, kind, name, &pending, share)?;
        if !group.requests.is_empty() {
            groups.push(group);
        }
    }

    groups.sort_by_key(|group| group.requests.first().map(|oldest| oldest.created_at));
    Ok(Queue { groups })
}

/// Fails unless the viewer may see the feed, or one of its deliveries. A feed that is gone has only
/// those.
fn require_known_feed(gate: &Gate, viewer: Viewer<'_>, name: &str) -> Result<()> {
    let visible = Vec::from_iter(
        gate.site()
            .feeds
            .values()
            .filter(|feed| viewer.sees_feed(feed))
            .map(|feed| feed.name.as_str()),
    );
    let filter = RequestFilter {
        kind: Some(Kind::Import),
        channel: Some(name.to_owned()),
        ..RequestFilter::default()
    };
    if visible.contains(&name)
        || gate
            .ledger()
            .read()?
            .requests(&filter)?
            .iter()
            .any(|request| viewer.sees_request(gate.site(), request))
    {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "there is no feed {:?} that you may see",
        text::clipped(name)
    ))
    .hint(text::suggest(name, visible))
    .in_field("feed"))
}

/// Returns the requests on which the viewer has decided since a time.
fn decided_since(
    session: &mut Session<'_>,
    viewer: Viewer<'_>,
    since: Option<DateTime<Utc>>,
) -> Result<HashSet<RequestId>> {
    let (Some(name), Some(_)) = (viewer.name(), since) else {
        return Ok(HashSet::new());
    };
    let search = Search {
        actor: Some(name.to_owned()),
        event: Some(EventKind::Decided),
        since,
        ..Search::default()
    };
    Ok(session
        .search(&search)?
        .into_iter()
        .filter_map(|recorded| recorded.entry.request)
        .collect())
}

/// Returns the filter for a list's first read of the ledger.
fn first_filter(gate: &Gate, viewer: Viewer<'_>, query: &RequestQuery) -> RequestFilter {
    let mut filter = RequestFilter {
        state: query.state,
        kind: query.kind,
        channel: query.feed.clone(),
        before: query.before,
        // Reading one more than the page holds shows whether there is an older page.
        limit: query.limit.map(|limit| limit.saturating_add(1)),
        ..RequestFilter::default()
    };
    if query.kind.is_none() && query.feed.is_some() {
        filter.kind = Some(Kind::Import);
    }
    if let Some(name) = viewer.name() {
        let hidden_feeds = gate
            .site()
            .feeds
            .values()
            .filter(|feed| !viewer.sees_feed(feed));
        filter.except = Some((
            hidden_feeds.map(|feed| feed.name.clone()).collect(),
            name.to_owned(),
        ));
    }
    filter
}

/// Builds one group of a queue from its `pending` requests. It shows at most `share` of them.
fn waiting_group(
    gate: &Gate,
    session: &mut Session<'_>,
    viewer: Viewer<'_>,
    kind: Kind,
    name: String,
    pending: &[Request],
    share: usize,
) -> Result<Waiting> {
    // Reading a queue is not recorded, so a queue shows no classified value.
    let sight = Sight::new(gate.site(), viewer).limited_to(Content::Values);
    let mut baselines = Vec::new();
    if kind == Kind::Import
        && let Some(oldest) = pending.first()
    {
        for table in oldest.tables() {
            baselines.push((
                table,
                Baseline::read(gate, session, &sight, &oldest.for_table(table))?,
            ));
        }
    }

    let mut group = Waiting {
        kind,
        name,
        requests: Vec::new(),
        more: pending.len(),
    };
    for request in pending {
        if group.requests.len() == share {
            break;
        }
        group.more -= 1;

        let mut view = build_view(gate, session, viewer, request, Depth::Brief)?;
        for (table, baseline) in baselines
            .iter()
            .filter(|(table, _)| request.has_table(table))
        {
            let profile = gate
                .contents(session, &request.for_table(table))?
                .profile(&sight, session)?;
            let prefix = if request.more_tables.is_empty() {
                String::new()
            } else {
                format!("{table}: ")
            };
            view.details.drift.extend(
                baseline
                    .drift(&profile)
                    .iter()
                    .map(|drift| format!("{prefix}{drift}")),
            );
            let banner = gate
                .site()
                .labels
                .highest(&view.banner)
                .join(&sight.banner());
            view.details.banner = Some(banner.to_string());
        }
        if waits_for(viewer, &view) {
            group.requests.push(view);
        }
    }
    Ok(group)
}

/// Returns whether the viewer is one of those who could decide the request, whoever has approved it
/// so far. The administrator and the log count for every request.
fn is_reviewer_of(gate: &Gate, viewer: Viewer<'_>, request: &Request) -> bool {
    let Viewer::Person(person) = viewer else {
        return true;
    };
    if request.is_by(person) || !viewer.sees_request(gate.site(), request) {
        return false;
    }
    Panel::empty(gate.site(), request)
        .is_ok_and(|panel| panel.require_may_decide(person, Verdict::Reject).is_ok())
}

/// Returns whether the request waits for the viewer. A request that no one can approve still waits
/// for someone to reject it.
pub(super) fn waits_for(viewer: Viewer<'_>, view: &RequestView) -> bool {
    match viewer {
        Viewer::Administrator | Viewer::Log => true,
        Viewer::Person(_) => {
            let may_approve = view
                .approvals
                .as_ref()
                .is_some_and(|approvals| approvals.yours.contains(&Verdict::Approve));
            may_approve || view.blocked_on.is_some()
        }
    }
}
