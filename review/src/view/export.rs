//! What an export's reviewers see: the exact rows, what was left out, and what has left before.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use icelock_exporter::{Format, Freshness, Question, Sheet};
use icelock_ledger::{DocumentKind, ExportDossier, Request, RequestId, Search, Session, State};
use icelock_trust::{FileDigest, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Details;
use super::request::Depth;
use crate::{Gate, Viewer};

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

impl Gate {
    pub(super) fn add_export(
        &self,
        session: &mut Session<'_>,
        viewer: Viewer<'_>,
        request: &Request,
        export: &ExportDossier,
        depth: Depth,
        details: &mut Details,
    ) -> Result<()> {
        let (question, is_requester): (Question, _) =
            (session.kept(&export.query)?.unwrap_or_default(), viewer.is_requester_of(request));
        if request.state == State::Pending {
            details.blocked_on =
                self.exporter().still_permitted(request, export).err().map(|objection| objection.message);
        }
        // Even the number of rows would tell the requester which cells are small.
        let may_know = !is_requester || request.state == State::Released;
        let label_today = self.exporter().label_today(export).map_or(export.label.clone(), |label| label.to_string());
        let is_cleared =
            export.document.is_some() && !matches!(viewer, Viewer::Log) || viewer.covers(self.site(), &label_today);
        for table in request.table.iter().chain(export.joined.keys()) {
            details.concealed_by = session.open_purge(table)?.or(details.concealed_by);
        }
        let has_result =
            request.state != State::Quarantined && may_know && is_cleared && details.concealed_by.is_none();
        let result = has_result
            .then(|| session.kept::<String>(&export.content))
            .transpose()?
            .flatten()
            .map(|csv| Sheet::from_csv(&csv));
        (details.rows, details.label) =
            (result.as_ref().map(|sheet| sheet.rows.len() as u64), Some(export.label.clone()));

        let has_rows = has_result && depth == Depth::Whole;
        let more: Vec<(String, String)> =
            export.more.filter(|_| has_rows).map(|more| session.annex(&more)).transpose()?.unwrap_or_default();
        let withheld = export
            .withheld
            .filter(|_| has_rows && self.sees_withheld(viewer, request))
            .map(|withheld| session.kept(&withheld))
            .transpose()?
            .flatten();
        let (metrics, dimensions, filters) = asked(&question);
        details.export = Some(ExportView {
            earlier: if depth == Depth::Whole { self.earlier_releases(session, viewer, request)? } else { Vec::new() },
            purpose: question.purpose,
            document: export.document,
            about: question.about,
            definition: export.definition.clone(),
            totals: question.totals,
            format: if export.parquet.is_some() || !export.table_files.is_empty() {
                Format::Parquet
            } else {
                Format::Csv
            },
            sources: question.sources,
            changes: if has_rows && !is_requester { question.changes } else { Vec::new() },
            can_withdraw: is_requester && request.state == State::Pending,
            sql: question.sql,
            result: result.filter(|_| has_rows),
            more: more.into_iter().map(|(name, csv)| NamedSheet { name, sheet: Sheet::from_csv(&csv) }).collect(),
            metrics,
            dimensions,
            filters,
            withheld,
        });
        Ok(())
    }

    fn earlier_releases(
        &self,
        session: &mut Session<'_>,
        viewer: Viewer<'_>,
        request: &Request,
    ) -> Result<Vec<EarlierRelease>> {
        let mut released = BTreeMap::new();
        for metric in &request.metrics {
            let search = Search {
                metric: Some(metric.clone()),
                event: Some("released".to_owned()),
                limit: Some(MOST_EARLIER),
                ..Search::default()
            };
            released.extend(
                session
                    .search(&search)?
                    .into_iter()
                    .filter_map(|recorded| Some((recorded.position, recorded.entry.request?))),
            );
        }
        let mut earlier = Vec::new();
        for id in released.into_values().rev().filter(|id| *id != request.id).take(MOST_EARLIER as usize) {
            let other = session.request(id)?;
            if other.table == request.table
                && viewer.sees_request(self.site(), &other)
                && let Some(export) = session.dossier(&other)?.export()
            {
                let (metrics, dimensions, filters) = asked(&session.kept(&export.query)?.unwrap_or_default());
                earlier.push(EarlierRelease {
                    id,
                    released_at: other.updated_at,
                    destination: other.destination,
                    snapshot: other.snapshot,
                    metrics,
                    dimensions,
                    filters,
                });
            }
        }
        Ok(earlier)
    }
}

fn asked(question: &Question) -> (Vec<String>, Vec<String>, Vec<String>) {
    (
        question.metrics.iter().map(|metric| metric.name.clone()).collect(),
        question.dimensions.iter().map(|dimension| dimension.name.clone()).collect(),
        question.filters.iter().map(ToString::to_string).collect(),
    )
}
