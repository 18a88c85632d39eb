//! A batch of a feed's clean deliveries, which are decided together.

use std::collections::BTreeSet;

use icelock_base::{Digest, Result};
use icelock_exporter::Sheet;
use icelock_ledger::{Effect, Entry, Kind, RequestFilter, RequestId, Session, State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::listing::waits_for;
use super::profile::profile_view;
use super::request::{Depth, build_view};
use super::{ProfileView, RequestView, TablePart};
use crate::sight::{Contents, Sight};
use crate::{Gate, Viewer};

const LARGEST_BATCH: usize = 500;

/// The most samples of differing rows that a batch shows for one table.
const MOST_SAMPLES: usize = 200;

/// A choice among a feed's clean deliveries. Each field is a list like `I-3,I-4`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Choice {
    pub only: Option<String>,
    pub except: Option<String>,
}

/// The pending deliveries of one feed that have no warning.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Batch {
    pub feed: String,
    /// A digest of the ids and digests of `requests`.
    pub digest: Digest,
    pub requests: Vec<RequestView>,
    /// The number of the feed's pending deliveries that are not in `requests`.
    pub left_out: usize,
    /// The combined profile. It is empty if the feed fills several tables.
    pub profile: ProfileView,
    /// What the deliveries do to main, if they are corrections of one table. Each is compared with
    /// main as it is today, and not with the others.
    pub effect: Option<Effect>,
    /// Samples of the rows that those corrections change, each after its delivery's id.
    pub difference: Option<Sheet>,
    /// The combined profile for each table, if the feed fills several.
    pub tables: Vec<TablePart>,
    pub banner: String,
}

/// Returns the chosen deliveries of a feed that the viewer can approve and that have no warning. It
/// records that the viewer has seen their combined profile.
pub fn clean_batch(gate: &Gate, viewer: Viewer<'_>, feed: &str, choice: &Choice) -> Result<Batch> {
    let only = parse_ids(choice.only.as_deref())?;
    let except = parse_ids(choice.except.as_deref())?;
    let is_chosen =
        |id: RequestId| (only.is_empty() || only.contains(&id)) && !except.contains(&id);
    gate.visible_feed(viewer, feed, "batch")?;

    let filter = RequestFilter {
        state: Some(State::Pending),
        kind: Some(Kind::Import),
        channel: Some(feed.to_owned()),
        ..RequestFilter::default()
    };
    let mut session = gate.ledger().read()?;
    let mut pending = session.requests(&filter)?;
    pending.retain(|request| viewer.sees_request(gate.site(), request));

    let mut members = Vec::new();
    let mut views = Vec::new();
    for request in pending.iter().filter(|request| is_chosen(request.id)) {
        if views.len() == LARGEST_BATCH {
            break;
        }
        let view = build_view(gate, &mut session, viewer, request, Depth::Brief)?;
        if view.is_clean() && waits_for(viewer, &view) {
            members.push(gate.contents(&mut session, request)?);
            views.push(view);
        }
    }

    let sight = Sight::new(gate.site(), viewer);
    let mut profile = ProfileView::default();
    let mut tables = Vec::new();
    let mut correction = (None, None);
    if members
        .iter()
        .all(|member| member.request.more_tables.is_empty())
    {
        profile = profile_view(gate, &mut session, &sight, &members)?;
        correction = combined_correction(&mut session, &sight, &members)?;
    } else {
        for table in BTreeSet::from_iter(members.iter().flat_map(|member| member.request.tables()))
        {
            let mut parts = Vec::new();
            for member in members
                .iter()
                .filter(|member| member.request.has_table(table))
            {
                parts.push(gate.contents(&mut session, &member.request.for_table(table))?);
            }
            let combined = profile_view(gate, &mut session, &sight, &parts)?;
            let (effect, difference) = combined_correction(&mut session, &sight, &parts)?;
            tables.push(TablePart {
                effect,
                difference,
                rows: Some(combined.rows),
                profile: Some(combined),
                ..TablePart::named(table, None)
            });
        }
    }
    drop(session);
    gate.record_view(viewer, "a combined profile", |event| {
        members
            .iter()
            .map(|member| Entry::about(&member.request, event.clone()))
            .collect()
    })?;

    let banners = views.iter().filter_map(|view| view.banner.as_ref());
    let banner = gate
        .site()
        .labels
        .highest(banners)
        .join(&sight.banner())
        .join(&gate.site().feeds[feed].label);
    let (effect, difference) = correction;
    Ok(Batch {
        effect,
        difference,
        feed: feed.to_owned(),
        digest: batch_digest(&views),
        left_out: pending.len() - views.len(),
        banner: banner.to_string(),
        requests: views,
        profile,
        tables,
    })
}

/// Adds up what some deliveries of one table do to main, and takes samples from each in turn.
fn combined_correction(
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    deliveries: &[Contents<'_>],
) -> Result<(Option<Effect>, Option<Sheet>)> {
    let effects = deliveries
        .iter()
        .filter_map(|delivery| delivery.dossier.as_ref()?.import()?.effect.as_ref());
    let share = (MOST_SAMPLES / deliveries.len().max(1)).max(2);
    let mut samples: Option<Sheet> = None;
    for delivery in deliveries {
        let Some(own) = delivery.difference(sight, session)? else {
            continue;
        };
        let columns = Vec::from_iter(std::iter::once("delivery".to_owned()).chain(own.columns));
        let all = samples.get_or_insert_with(|| Sheet {
            columns: columns.clone(),
            rows: Vec::new(),
        });
        if all.columns == columns {
            let id = Some(delivery.request.id.to_string());
            all.rows.extend(
                own.rows
                    .into_iter()
                    .take(share)
                    .map(|row| std::iter::once(id.clone()).chain(row).collect()),
            );
        }
    }
    Ok((Effect::sum(effects), samples))
}

/// Parses a list like `I-3,I-4`.
fn parse_ids(list: Option<&str>) -> Result<Vec<RequestId>> {
    let Some(list) = list else {
        return Ok(Vec::new());
    };
    list.split(',')
        .map(|id| id.trim().parse::<RequestId>())
        .collect()
}

/// Returns the digest of the requests' ids and digests.
fn batch_digest(views: &[RequestView]) -> Digest {
    let mut lines = String::new();
    for view in views {
        if let Some(digest) = view.digest {
            lines.push_str(&format!("{} {digest}\n", view.id));
        }
    }
    Digest::of(lines)
}
