//! The view of an export, which shows its reviewers the exact rows, what was withheld, and what has
//! left before.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use icelock_base::{FileDigest, Result};
use icelock_exporter::{Format, Freshness, Question, Sheet};
use icelock_ledger::{
    DocumentKind, EventKind, ExportDossier, Request, RequestId, Search, Session, State,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Details;
use super::request::Depth;
use crate::Gate;
use crate::sight::{Contents, Sight};

const MOST_EARLIER_RELEASES: u64 = 20;

/// What an export asks for, and what would leave.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ExportView {
    pub purpose: String,
    /// The kind of document, if the export is one that the site wrote about itself. `about` then
    /// says what the document covers, and there is no query.
    pub document: Option<DocumentKind>,
    pub about: BTreeMap<String, String>,
    pub metrics: Vec<String>,
    pub dimensions: Vec<String>,
    pub filters: Vec<String>,
    pub definition: Option<FileDigest>,
    pub totals: bool,
    pub format: Format,
    /// How fresh the export's table was, followed by the same for each joined table.
    pub sources: Vec<Freshness>,
    /// How the metric file differs from that of its last release, as a diff. The requester is never
    /// shown this.
    pub changes: Vec<String>,
    pub can_withdraw: bool,
    /// The query. Its row filters are shown only to those who may see the withheld cells.
    pub sql: String,
    pub result: Option<Sheet>,
    /// A document's further files.
    pub more: Vec<NamedSheet>,
    /// The first 1,000 cells that were withheld, with the reasons. The requester is never shown
    /// this.
    pub withheld: Option<Sheet>,
    /// The newest releases of any of the same metrics.
    pub earlier: Vec<EarlierRelease>,
}

/// One of a document's files.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NamedSheet {
    pub name: String,
    pub sheet: Sheet,
}

/// An earlier release of any of the same metrics.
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

/// The metrics, the dimensions and the filters of a question, as text.
struct QueryText {
    metrics: Vec<String>,
    dimensions: Vec<String>,
    filters: Vec<String>,
}

impl QueryText {
    fn of(question: &Question) -> Self {
        Self {
            metrics: question
                .metrics
                .iter()
                .map(|metric| metric.name.clone())
                .collect(),
            dimensions: question
                .dimensions
                .iter()
                .map(|dimension| dimension.name.clone())
                .collect(),
            filters: question.filters.iter().map(ToString::to_string).collect(),
        }
    }
}

/// Fills in the details that only an export has.
pub(super) fn add_export(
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
        // The objection may name a metric.
        let revealed = sight.reveal(contents.names_marking().attach_to(objection.message));
        let reason = revealed
            .unwrap_or_else(|| "what it reads is now classified above your clearance".to_owned());
        details.blocked_on = Some(reason);
    }

    let question = contents.question(sight, session)?;
    let result = contents.result(sight, session, &question)?;
    details.concealed_by = contents.open_purge.or(details.concealed_by);
    details.rows = result.as_ref().map(|sheet| sheet.rows.len() as u64);
    details.label = Some(export.label.clone());

    let further_files = contents.further_files(&question);
    let QueryText {
        metrics,
        dimensions,
        filters,
    } = QueryText::of(&question);
    let is_parquet = export.parquet.is_some() || !export.table_files.is_empty();
    let mut view = ExportView {
        purpose: question.purpose,
        document: export.document,
        about: question.about,
        metrics,
        dimensions,
        filters,
        definition: export.definition.clone(),
        totals: question.totals,
        format: if is_parquet {
            Format::Parquet
        } else {
            Format::Csv
        },
        sources: question.sources,
        can_withdraw: sight.viewer.is_requester_of(request) && request.state == State::Pending,
        sql: question.sql,
        changes: Vec::new(),
        result: None,
        more: Vec::new(),
        withheld: None,
        earlier: Vec::new(),
    };

    if depth == Depth::Whole {
        view.changes = question.changes;
        view.result = result;
        view.earlier = earlier_releases(gate, session, sight, request)?;
        if let Some(annex) = contents.withheld_cells() {
            view.withheld = sight.reveal_annex(session, annex)?;
        }
        if let Some(annex) = further_files {
            let files: Vec<(String, String)> =
                sight.reveal_annex(session, annex)?.unwrap_or_default();
            view.more = files
                .into_iter()
                .map(|(name, csv)| NamedSheet {
                    name,
                    sheet: Sheet::from_csv(&csv),
                })
                .collect();
        }
    }
    details.export = Some(view);
    Ok(())
}

/// Returns the releases of any of the same metrics from the same table that the viewer may see,
/// newest first.
fn earlier_releases(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    request: &Request,
) -> Result<Vec<EarlierRelease>> {
    // Using the position on the ledger as the key sorts the releases, and keeps a release of
    // several metrics only once.
    let mut releases_by_position = BTreeMap::new();
    for metric in request.metrics() {
        let search = Search {
            metric: Some(metric.clone()),
            event: Some(EventKind::Released),
            limit: Some(MOST_EARLIER_RELEASES),
            ..Search::default()
        };
        for recorded in session.search(&search)? {
            if let Some(id) = recorded.entry.request {
                releases_by_position.insert(recorded.position, id);
            }
        }
    }

    let mut earlier = Vec::new();
    let newest_first = releases_by_position
        .into_values()
        .rev()
        .filter(|id| *id != request.id);
    for id in newest_first.take(MOST_EARLIER_RELEASES as usize) {
        let release = session.request(id)?;
        if release.table != request.table || !sight.viewer.sees_request(gate.site(), &release) {
            continue;
        }

        let question = gate
            .contents(session, &release)?
            .question_as_asked(sight, session)?;
        let QueryText {
            metrics,
            dimensions,
            filters,
        } = QueryText::of(&question);
        earlier.push(EarlierRelease {
            id,
            released_at: release.updated_at,
            destination: release.destination().cloned(),
            snapshot: release.snapshot,
            metrics,
            dimensions,
            filters,
        });
    }
    Ok(earlier)
}
