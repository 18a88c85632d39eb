//! The view of files that were submitted for release.

use icelock_base::{Result, word_enum};
use icelock_exporter::{ColumnHits, Screened, is_small_count};
use icelock_ledger::{Event, Panel, Session, State, TypedFile, Verdict};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::request::has_yet_to_decide;
use crate::Gate;
use crate::permissions::Viewer;
use crate::sight::{Contents, Sight};
use crate::submissions::Votes;

/// The files of a submission's latest version.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SubmissionView {
    /// The version's number, counting from 1.
    pub version: usize,
    pub files: Vec<SubmittedFileView>,
    /// Why the request was sent back, while it is returned.
    pub returned_because: Option<String>,
    /// Whether the viewer may vote on the files, and return the request.
    pub can_vote: bool,
    /// Whether the viewer may give the request a new version.
    pub can_revise: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SubmittedFileView {
    #[serde(flatten)]
    pub file: TypedFile,
    /// Whether it is only for the reviewers, and never leaves.
    pub is_supporting: bool,
    /// Whether an earlier version had this very file.
    pub is_unchanged: bool,
    /// What the requester says that it shows, and was made from.
    pub description: Option<String>,
    pub votes: Vec<VoteView>,
    /// This is null if the viewer may not see the content, or if the file was not opened.
    pub content: Option<FileContent>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct VoteView {
    pub by: String,
    pub accepts: bool,
    /// What must change. It is null for a reviewer who has yet to decide.
    pub change: Option<String>,
}

/// What a page shows of a file.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct FileContent {
    pub tables: Vec<MarkedTable>,
    pub text: Option<String>,
    /// Whether the file is an image, which `/requests/{id}/file` gives.
    pub is_image: bool,
    /// Why this is not all of the file, if it is not.
    pub unseen: Option<String>,
    /// Its metadata, or a summary of a model, as names and values.
    pub details: Vec<(String, String)>,
    /// The values of classified columns that it has. The requester is never shown this.
    pub classified_values: Vec<ColumnHits>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct MarkedTable {
    pub name: String,
    /// The first row is taken for the header.
    pub rows: Vec<Vec<MarkedCell>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct MarkedCell {
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mark: Option<Mark>,
}

word_enum! {
    /// Why a cell needs a reviewer's attention.
    Mark { Small = "small", Classified = "classified" }
}

pub(super) fn submission_view(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
) -> Result<SubmissionView> {
    let request = &contents.request;
    let history = session.history(request.id)?;
    let mut versions = Vec::new();
    let mut returned = None;
    for recorded in &history {
        match &recorded.entry.event {
            Event::Submitted { files, .. } => versions.push(files),
            Event::Returned { reason } if request.state == State::Returned => {
                returned = Some(contents.remark_on_files(*reason))
            }
            _ => {}
        }
    }
    let earlier_versions = &versions[..versions.len().saturating_sub(1)];

    let is_requester = sight.viewer.is_requester_of(request);
    let hides_others = !is_requester && has_yet_to_decide(sight.viewer, request, &history);
    let votes = Votes::read(gate, session, request)?;
    let mut files = Vec::new();
    for visible in contents.submitted_files(sight, session)? {
        let file = visible.file.typed;
        let mut vote_views = Vec::new();
        for (by, change) in votes.on(&file.file) {
            let mut text = None;
            if let Some(annex) = change.filter(|_| !hides_others || sight.viewer.name() == Some(by))
            {
                text = sight.reveal_annex(session, contents.remark_on_files(annex))?;
            }
            vote_views.push(VoteView {
                by: by.clone(),
                accepts: change.is_none(),
                change: text,
            });
        }
        files.push(SubmittedFileView {
            is_supporting: visible.file.is_supporting,
            is_unchanged: earlier_versions
                .iter()
                .any(|files| files.contains(&file.file)),
            description: visible.description,
            votes: vote_views,
            content: visible
                .screened
                .map(|screened| content_of(screened, gate.site().exports.floor)),
            file,
        });
    }

    let reviews_it = matches!(sight.viewer, Viewer::Person(person)
        if Panel::empty(gate.site(), request).is_ok_and(|panel| panel.require_may_decide(person, Verdict::Reject).is_ok()));
    Ok(SubmissionView {
        version: versions.len(),
        files,
        returned_because: returned
            .map(|annex| sight.reveal_annex(session, annex))
            .transpose()?
            .flatten(),
        can_vote: request.state == State::Pending && reviews_it && !is_requester,
        can_revise: is_requester && icelock_exporter::require_revisable(request).is_ok(),
    })
}

fn content_of(screened: Screened, floor: u64) -> FileContent {
    let Screened {
        details,
        preview,
        hits,
        ..
    } = screened;
    let mark = |text: &str| {
        if hits
            .iter()
            .flat_map(|hits| &hits.values)
            .any(|value| text.contains(value))
        {
            Some(Mark::Classified)
        } else if is_small_count(text, floor) {
            Some(Mark::Small)
        } else {
            None
        }
    };
    let mut tables = Vec::new();
    for table in preview.tables {
        let rows = table.rows.into_iter().map(|row| {
            row.into_iter()
                .map(|text| MarkedCell {
                    mark: mark(&text),
                    text,
                })
                .collect()
        });
        tables.push(MarkedTable {
            name: table.name,
            rows: rows.collect(),
        });
    }
    FileContent {
        tables,
        text: preview.text,
        is_image: preview.is_image,
        unseen: preview.unseen,
        details,
        classified_values: hits,
    }
}
