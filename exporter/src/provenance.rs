//! The file `NAME.provenance.json` that leaves with each release, and says how the release came to
//! be.
//!
//! This is a stored format. An interrupted release must be finished with the same bytes, so the
//! fields keep their order.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use icelock_base::{Context, Digest, Result, formula, refuse_newer};
use icelock_ledger::{DocumentKind, Event, ExportDossier, Request, RequestId, Session};
use icelock_site::TableName;
use serde::{Deserialize, Serialize};

use crate::question::ReportQuestion;
use crate::{Dimension, Disclosure, Filter, Freshness, Metric, Question};

/// The end of the name of every provenance file.
pub const PROVENANCE_SUFFIX: &str = ".provenance.json";

const FORMAT: i64 = 1;
/// The format of a report's provenance, whose release has a file for each table.
const REPORT_FORMAT: i64 = 2;
/// The format of the provenance of submitted files.
const FILES_FORMAT: i64 = 3;

const WITHHOLDING: &str = "\
    A figure is withheld if it fails these rules, or if one that fails them could be worked out \
    from it and other releases. A withheld figure is absent, like one with no rows: absence does \
    not mean zero.";

/// The content of a provenance file.
#[derive(Serialize, Deserialize)]
pub struct Provenance {
    pub format: i64,
    pub site: String,
    pub ledger: String,
    pub request: RequestId,
    pub digest: Option<Digest>,
    pub destination: String,
    pub sequence: u64,
    pub label: String,
    pub purpose: String,
    pub requester: Option<String>,
    pub approvers: Vec<String>,
    pub requested_at: DateTime<Utc>,
    pub released_at: Option<DateTime<Utc>>,
    /// This is `None` for a whole table, and for submitted files.
    pub rows: Option<u64>,
    #[serde(flatten)]
    pub origin: Origin,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub escaping: Option<Escaping>,
}

/// Where the content of a release came from.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Origin {
    Query(Box<QueryOrigin>),
    Document {
        document: Option<DocumentKind>,
        title: String,
        about: BTreeMap<String, String>,
    },
}

/// The query that produced a release of aggregates.
#[derive(Serialize, Deserialize)]
pub struct QueryOrigin {
    pub table: Option<TableName>,
    pub snapshot: Option<i64>,
    pub definition: Definition,
    pub sources: Vec<Freshness>,
    pub filters: Vec<Filter>,
    pub totals: bool,
    pub sql: String,
    pub disclosure: Option<DisclosureStatement>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report: Option<ReportQuestion>,
}

/// The metric file, and the parts of it that the query used.
#[derive(Serialize, Deserialize)]
pub struct Definition {
    pub name: String,
    pub file: String,
    pub digest: Digest,
    pub dimensions: Vec<Dimension>,
    pub filtered: Vec<Dimension>,
    pub metrics: Vec<Metric>,
}

/// The rules of disclosure control, as settings and in words.
#[derive(Serialize, Deserialize)]
pub struct DisclosureStatement {
    #[serde(flatten)]
    pub settings: Disclosure,
    pub rules: String,
    pub note: String,
}

/// How values that a spreadsheet would run as formulas were made harmless.
#[derive(Serialize, Deserialize)]
pub struct Escaping {
    pub scheme: String,
    pub undo: String,
}

impl Provenance {
    pub(crate) fn new(
        session: &mut Session<'_>,
        request: &Request,
        export: &ExportDossier,
        question: Question,
        sequence: u64,
        rows: Option<u64>,
    ) -> Result<Self> {
        let history = session.history(request.id)?;
        let numbered = history
            .iter()
            .find(|recorded| matches!(recorded.entry.event, Event::Numbered { .. }));

        let mut escaping = None;
        if export.is_escaped {
            escaping = Some(Escaping {
                scheme: formula::SCHEME.to_owned(),
                undo: formula::HOW_TO_UNDO.to_owned(),
            });
        }

        Ok(Self {
            format: if question.report.is_some() {
                REPORT_FORMAT
            } else if export.submission.is_some() {
                FILES_FORMAT
            } else {
                FORMAT
            },
            site: question.site.clone(),
            ledger: session.origin().to_owned(),
            request: request.id,
            digest: request.digest,
            destination: export.destination.clone(),
            sequence,
            label: export.label.clone(),
            purpose: question.purpose.clone(),
            requester: request.by.clone(),
            approvers: Event::last_approvers(&history).to_vec(),
            requested_at: request.created_at,
            released_at: numbered.map(|recorded| recorded.time),
            rows,
            origin: Origin::new(request, export, question),
            escaping,
        })
    }

    /// Reads a provenance file. Fails if its format is newer than this icelock knows.
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: i64,
        }

        let unreadable = "its provenance file cannot be read";
        let Versioned { format } = serde_json::from_slice(json).or_invalid(unreadable)?;
        refuse_newer("its provenance file", format, FILES_FORMAT)?;
        serde_json::from_slice(json).or_invalid(unreadable)
    }
}

impl Origin {
    fn new(request: &Request, export: &ExportDossier, question: Question) -> Self {
        let Some(file) = &export.definition else {
            return Self::Document {
                document: export.document,
                title: question.definition,
                about: question.about,
            };
        };

        let sql = question.public_sql();
        let filters = question.shared_filters();
        let disclosure = question.disclosure.map(|settings| DisclosureStatement {
            rules: settings.describe(),
            note: WITHHOLDING.to_owned(),
            settings,
        });
        Self::Query(Box::new(QueryOrigin {
            table: request.table.clone(),
            snapshot: export.snapshot,
            definition: Definition {
                name: question.definition,
                file: file.name.clone(),
                digest: file.digest,
                dimensions: question.dimensions,
                filtered: question.filtered,
                metrics: question.metrics,
            },
            sources: question.sources,
            filters,
            totals: question.totals,
            sql,
            disclosure,
            report: question.report,
        }))
    }
}
