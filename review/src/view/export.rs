//! The view of an export, which shows its reviewers the exact rows, what was withheld, and what has
//! left before.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use icelock_base::{FileDigest, Result, text};
use icelock_exporter::{Cost, Format, Freshness, Question, ReportQuestion, Sheet, Withheld};
use icelock_ledger::{
    DocumentKind, EventKind, ExportDossier, Recorded, Request, RequestId, Search, Session, State,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Details;
use super::comparison::{self, Comparison};
use super::request::Depth;
use super::submission::{SubmissionView, submission_view};
use crate::Gate;
use crate::reading::may_fetch;
use crate::sight::{Contents, Sight};

const MOST_EARLIER_RELEASES: usize = 20;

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
    /// The further files of a document, or the tables of a report after its first.
    pub more: Vec<NamedSheet>,
    /// The first 1,000 cells that were withheld, with the reasons. The requester is never shown
    /// this.
    pub withheld: Option<Sheet>,
    /// Whether further cells were withheld, beyond those that are listed.
    #[serde(default)]
    pub is_withheld_cut_short: bool,
    /// The number of all the cells that lost a figure, if it was recorded.
    pub withheld_cells: Option<u64>,
    /// The lowest and the highest value that a recipient could still suppose for the small count
    /// that has the fewest left. It is null if each keeps more than ten, or if a warning says that
    /// the bounds were not checked in full.
    pub narrowest_interval: Option<[u64; 2]>,
    /// The earlier requests because of which cells are withheld.
    #[serde(default)]
    pub costs: Vec<Cost>,
    /// The newest releases of any of the same metrics that were asked for, and left, before this
    /// one.
    pub earlier: Vec<EarlierRelease>,
    /// Whether there are older ones than those.
    #[serde(default)]
    pub has_more_earlier: bool,
    /// While the export waits, the releases of those metrics that were asked for after it.
    #[serde(default)]
    pub later: Vec<EarlierRelease>,
    /// The saved report that the export is a run of.
    pub report: Option<ReportQuestion>,
    /// How a report's figures differ from those of its last release. Lists leave this out.
    pub since_last: Option<Comparison>,
    /// The files, if the export is of submitted files. Lists leave this out.
    #[serde(default)]
    pub submission: Option<SubmissionView>,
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

impl ExportView {
    /// Returns the name of a report's first table, whose rows are in `result`.
    pub fn first_table(&self) -> Option<&str> {
        Some(&self.report.as_ref()?.tables.first()?.name)
    }

    /// Says in sentences what the list of withheld cells does not.
    pub fn notes_on_withheld(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.is_withheld_cut_short {
            let listed = text::thousands(
                self.withheld
                    .as_ref()
                    .map_or(0, |sheet| sheet.rows.len() as u64),
            );
            notes.push(match self.withheld_cells {
                Some(cells) => format!(
                    "Only the first {listed} of {} are listed.",
                    text::thousands(cells)
                ),
                None => format!("Only the first {listed} are listed."),
            });
        }
        for Cost {
            request,
            was_pending,
            cells,
        } in &self.costs
        {
            let remedy = if *was_pending {
                " It was waiting for review. If it is withdrawn or rejected, asking again may free \
                 them."
            } else {
                ""
            };
            notes.push(format!(
                "{request} costs this export {}.{remedy}",
                text::counted(*cells, "cell")
            ));
        }
        match self.narrowest_interval {
            Some([low, high]) if low == high => notes.push(format!(
                "Earlier releases already leave a small count only the value {low}, for someone \
                 who holds them all and knows which groups have rows."
            )),
            Some([low, high]) => notes.push(format!(
                "The narrowest interval left for a small count is {low} to {high}, for someone \
                 who holds every release and knows which groups have rows."
            )),
            None => {}
        }
        notes
    }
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
            filters: question
                .shared_filters()
                .iter()
                .map(ToString::to_string)
                .collect(),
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
    let result = contents
        .result(sight, session, &question)?
        .filter(|_| export.submission.is_none());
    details.file_count = export
        .submission
        .as_ref()
        .map(|files| files.leaving().count() as u64);
    details.concealed_by = contents.open_purge.or(details.concealed_by);
    let mut more = Vec::new();
    if depth == Depth::Whole || question.report.is_some() {
        more = further_sheets(session, sight, contents, &question)?;
    }
    let further_rows: usize = more
        .iter()
        .filter(|_| question.report.is_some())
        .map(|more| more.sheet.rows.len())
        .sum();
    details.rows = result
        .as_ref()
        .map(|sheet| (sheet.rows.len() + further_rows) as u64);
    details.label = Some(export.label.clone());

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
        can_withdraw: sight.viewer.is_requester_of(request)
            && matches!(request.state, State::Pending | State::Returned),
        sql: question.sql,
        changes: Vec::new(),
        result: None,
        more: Vec::new(),
        withheld: None,
        earlier: Vec::new(),
        is_withheld_cut_short: false,
        withheld_cells: None,
        narrowest_interval: None,
        costs: Vec::new(),
        has_more_earlier: false,
        later: Vec::new(),
        report: question.report,
        since_last: None,
        submission: None,
    };

    if depth == Depth::Whole && export.submission.is_some() {
        view.submission = Some(submission_view(gate, session, sight, contents)?);
        details.can_fetch = may_fetch(gate, session, sight.viewer, request.id);
    } else if depth == Depth::Whole {
        view.changes = question.changes;
        view.result = result;
        view.more = more;
        view.since_last = comparison::since_last_release(gate, session, sight, request, &view)?;
        add_other_releases(gate, session, sight, request, &mut view)?;
        if let Some(annex) = contents.withheld_cells()
            && let Some(withheld) = sight.reveal_annex::<Withheld>(session, annex)?
        {
            view.is_withheld_cut_short = withheld.is_cut_short();
            view.withheld_cells = withheld.cells;
            view.narrowest_interval = withheld.narrowest;
            view.costs = withheld.costs;
            view.withheld = Some(withheld.sheet).filter(|sheet| !sheet.rows.is_empty());
        }
    }
    details.export = Some(view);
    Ok(())
}

/// Returns the further files of a document or a report, if the viewer may see them.
pub(super) fn further_sheets(
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    question: &Question,
) -> Result<Vec<NamedSheet>> {
    let Some(annex) = contents.further_files(question) else {
        return Ok(Vec::new());
    };
    let files: Vec<(String, String)> = sight.reveal_annex(session, annex)?.unwrap_or_default();
    Ok(files
        .into_iter()
        .map(|(name, csv)| NamedSheet {
            name,
            sheet: Sheet::from_csv(&csv),
        })
        .collect())
}

/// Lists the releases of any of the same metrics from the same table that the viewer may see,
/// newest first.
fn add_other_releases(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    request: &Request,
    view: &mut ExportView,
) -> Result<()> {
    // What has left since an export ended has nothing to do with it.
    let is_ending = |recorded: &&Recorded| {
        recorded.entry.event.is_step() && recorded.time <= request.updated_at
    };
    let ended_at = session
        .history(request.id)?
        .iter()
        .rfind(is_ending)
        .map(|recorded| recorded.position);

    // Using the position on the ledger as the key sorts the releases, and keeps a release of
    // several metrics only once.
    let mut releases_by_position = BTreeMap::new();
    for metric in request.metrics() {
        let search = Search {
            metric: Some(metric.clone()),
            table: request.table.as_ref().map(ToString::to_string),
            event: Some(EventKind::Released),
            before: ended_at.filter(|_| !request.is_open()),
            ..Search::default()
        };
        for recorded in session.search(&search)? {
            releases_by_position.extend(recorded.entry.request.map(|id| (recorded.position, id)));
        }
    }

    for id in releases_by_position
        .into_values()
        .rev()
        .filter(|id| *id < request.id || request.is_open())
    {
        let release = session.request(id)?;
        if !sight.viewer.sees_request(gate.site(), &release) {
            continue;
        }
        if view.earlier.len() == MOST_EARLIER_RELEASES {
            view.has_more_earlier = true;
            break;
        }
        let question = gate
            .contents(session, &release)?
            .question_as_asked(sight, session)?;
        let QueryText {
            metrics,
            dimensions,
            filters,
        } = QueryText::of(&question);
        let list = if id < request.id {
            &mut view.earlier
        } else {
            &mut view.later
        };
        list.push(EarlierRelease {
            id,
            released_at: release.updated_at,
            destination: release.destination().cloned(),
            snapshot: release.snapshot,
            metrics,
            dimensions,
            filters,
        });
    }
    Ok(())
}
