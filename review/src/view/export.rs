//! What an export's reviewers see: the exact rows, what was left out, and what has left before.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use icelock_base::{FileDigest, Result};
use icelock_exporter::{Format, Freshness, Question, Sheet};
use icelock_ledger::{DocumentKind, EventKind, ExportDossier, Request, RequestId, Search, Session, State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Details;
use super::request::Depth;
use crate::Gate;
use crate::sight::{Contents, Sight};

const MOST_EARLIER: u64 = 20;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ExportView {
    pub purpose: String,
    /// Set for what the site wrote about itself. Then `about` says what it covers, and there is no query.
    pub document: Option<DocumentKind>,
    pub about: BTreeMap<String, String>,
    pub metrics: Vec<String>,
    pub dimensions: Vec<String>,
    pub filters: Vec<String>,
    pub definition: Option<FileDigest>,
    pub totals: bool,
    pub format: Format,
    /// How fresh its table was, and then each joined one.
    pub sources: Vec<Freshness>,
    /// How the metric file differs from that of its last release, as a diff. Never for the requester.
    pub changes: Vec<String>,
    pub can_withdraw: bool,
    /// Its row filters are shown only to those who may see the withheld cells.
    pub sql: String,
    pub result: Option<Sheet>,
    /// A document's further files.
    pub more: Vec<NamedSheet>,
    /// The first 1,000 cells that were left out, and why. Never for the requester.
    pub withheld: Option<Sheet>,
    /// The newest releases of any of the same metrics.
    pub earlier: Vec<EarlierRelease>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NamedSheet {
    pub name: String,
    pub sheet: Sheet,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct EarlierRelease {
    pub id: RequestId,
    pub released_at: DateTime<Utc>,
    pub destination: Option<String>,
    pub metrics: Vec<String>,
    pub dimensions: Vec<String>,
    pub filters: Vec<String>,
    pub snapshot: Option<i64>,
}

pub(crate) fn add_export(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    export: &ExportDossier,
    depth: Depth,
    details: &mut Details,
) -> Result<()> {
    let request = &contents.request;
    if request.state == State::Pending
        && let Err(objection) = gate.exporter().still_permitted(session, request, export)
    {
        let may_name_a_metric = sight.reveal(contents.of_names().on(objection.message));
        details.blocked_on =
            may_name_a_metric.or(Some("what it reads is now classified above your clearance".to_owned()));
    }
    let question = contents.question(sight, session)?;
    let result = contents.result(sight, session, &question)?;
    details.concealed_by = contents.open_purge.or(details.concealed_by);
    details.rows = result.as_ref().map(|sheet| sheet.rows.len() as u64);
    details.label = Some(export.label.clone());

    let more = contents.more(&question);
    let (metrics, dimensions, filters) = asked(&question);
    let is_parquet = export.parquet.is_some() || !export.table_files.is_empty();
    let view = details.export.insert(ExportView {
        purpose: question.purpose,
        document: export.document,
        about: question.about,
        metrics,
        dimensions,
        filters,
        definition: export.definition.clone(),
        totals: question.totals,
        format: if is_parquet { Format::Parquet } else { Format::Csv },
        sources: question.sources,
        can_withdraw: sight.viewer.is_requester_of(request) && request.state == State::Pending,
        sql: question.sql,
        changes: Vec::new(),
        result: None,
        more: Vec::new(),
        withheld: None,
        earlier: Vec::new(),
    });
    if depth == Depth::Brief {
        return Ok(());
    }
    view.changes = question.changes;
    view.result = result;
    view.earlier = earlier_releases(gate, session, sight, request)?;
    if let Some(withheld) = contents.withheld() {
        view.withheld = sight.open(session, withheld)?;
    }
    if let Some(more) = more {
        let files: Vec<(String, String)> = sight.open(session, more)?.unwrap_or_default();
        view.more = files.into_iter().map(|(name, csv)| NamedSheet { name, sheet: Sheet::from_csv(&csv) }).collect();
    }
    Ok(())
}

fn earlier_releases(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    request: &Request,
) -> Result<Vec<EarlierRelease>> {
    let mut released = BTreeMap::new();
    for metric in request.metrics() {
        let search = Search {
            metric: Some(metric.clone()),
            event: Some(EventKind::Released),
            limit: Some(MOST_EARLIER),
            ..Search::default()
        };
        let found = session.search(&search)?.into_iter();
        released.extend(found.filter_map(|recorded| Some((recorded.position, recorded.entry.request?))));
    }
    let mut earlier = Vec::new();
    for id in released.into_values().rev().filter(|id| *id != request.id).take(MOST_EARLIER as usize) {
        let other = session.request(id)?;
        if other.table == request.table && sight.viewer.sees_request(gate.site(), &other) {
            let (metrics, dimensions, filters) = asked(&gate.contents(session, &other)?.asked(sight, session)?);
            earlier.push(EarlierRelease {
                id,
                released_at: other.updated_at,
                destination: other.destination().cloned(),
                snapshot: other.snapshot,
                metrics,
                dimensions,
                filters,
            });
        }
    }
    Ok(earlier)
}

fn asked(question: &Question) -> (Vec<String>, Vec<String>, Vec<String>) {
    (
        question.metrics.iter().map(|metric| metric.name.clone()).collect(),
        question.dimensions.iter().map(|dimension| dimension.name.clone()).collect(),
        question.filters.iter().map(ToString::to_string).collect(),
    )
}
