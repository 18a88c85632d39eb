//! Files that a person submits for release, such as charts, tables and models.
//!
//! Nothing here was computed by icelock, so no disclosure control protects it and the release
//! history does not remember it. Its reviewers are the control. This module freezes the files, and
//! finds out all that it can for them.

mod erase;
mod gather;
mod screen;

use std::collections::BTreeSet;
use std::path::PathBuf;

use icelock_base::{Error, Result, text};
use icelock_ledger::{Event, EventKind, Request, RequestId, Search, State, Submission};
use icelock_site::{Destination, TableName};
use icelock_trust::Label;
use icelock_validators::Preview;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::gather::require_safe_name;
pub use self::screen::is_small_count;
use crate::Exporter;
use crate::pipeline::Order;
use crate::question::Question;

/// What a reviewer must know about every submission.
pub const NOT_REMEMBERED: &str = "\
icelock has not compared these files with earlier releases, and will not protect later exports \
against them: its memory of released metrics does not cover submitted files";

/// What someone says about the files that they submit.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SubmissionBody {
    /// A request of the caller's own of which this is a new version. Whatever is not given again
    /// then stays as it was.
    pub revises: Option<RequestId>,
    pub destination: Option<String>,
    pub purpose: Option<String>,
    /// The label under which the files leave.
    pub label: Option<String>,
    /// For each file's name, what it shows and what it was made from. This does not leave.
    pub descriptions: std::collections::BTreeMap<String, String>,
    /// The names of the files that are only for the reviewers.
    pub supporting: Vec<String>,
    /// The names of the files that a new version no longer has.
    pub remove: Vec<String>,
}

/// A file that is submitted, and the place from which it can be copied.
#[derive(Debug, Clone)]
pub struct Upload {
    pub name: String,
    pub path: PathBuf,
}

/// What is known about one submitted file. A list of these is stored as an annex.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Screened {
    pub description: String,
    /// Its metadata, or a summary of a model.
    pub details: Vec<(String, String)>,
    pub preview: Preview,
    pub hits: Vec<ColumnHits>,
}

/// The values of one classified column that a file has.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ColumnHits {
    pub table: TableName,
    pub column: String,
    pub label: String,
    /// Up to 100 of them, as the file spells them.
    pub values: BTreeSet<String>,
}

/// A submission whose destination takes files, and whose label the destination and the requester
/// are cleared for.
pub(crate) struct PermittedFiles<'a> {
    destination: &'a Destination,
    label: Label,
    /// The label of the request itself. It covers all that the requester has read, since any of
    /// that could be in the files.
    source_label: Label,
    tables_read: BTreeSet<TableName>,
}

impl<'a> Exporter<'a> {
    /// Fills in whatever a new version leaves as it was. Fails unless the request can have one.
    pub fn complete_revision(&self, request: &Request, body: &mut SubmissionBody) -> Result<()> {
        require_revisable(request)?;
        let mut session = self.ledger.read()?;
        let dossier = session.dossier(request)?;
        let Some(export) = dossier.export() else {
            return Ok(());
        };
        if *body
            .destination
            .get_or_insert_with(|| export.destination.clone())
            != export.destination
        {
            let problem = format!(
                "{} goes to {}, and a new version cannot go elsewhere",
                request.id, export.destination
            );
            return Err(Error::invalid(problem).hint("submit the files as a new request"));
        }
        body.label.get_or_insert_with(|| export.label.clone());
        if body.purpose.is_none() {
            body.purpose = Question::of(&mut session, export)?.map(|question| question.purpose);
        }
        Ok(())
    }

    pub(crate) fn permit_files(
        &self,
        order: &Order<'_>,
        label: &str,
    ) -> Result<PermittedFiles<'a>> {
        let requester = order.requester;
        let destination = self.destination(order.destination)?;
        if !destination.files {
            return Err(Error::refused(format!(
                "the destination {} takes no files",
                destination.name
            ))
            .hint("choose one that has `files = true`"));
        }
        let label = self
            .site
            .labels
            .parse(label)
            .map_err(|error| error.in_field("label"))?;
        if !destination.label.covers(&label) || !requester.clearance.covers(&label) {
            return Err(Error::refused(format!(
                "both your clearance and the label of {} ({}) must cover {label}",
                destination.name, destination.label
            ))
            .hint("choose another destination, or give the files' true label"));
        }

        let reads = Search {
            event: Some(EventKind::Read),
            actor: Some(requester.name.clone()),
            ..Search::default()
        };
        let mut source_label = label.clone();
        let mut tables_read = BTreeSet::new();
        for recorded in self.ledger.read()?.search(&reads)? {
            let Event::Read(read) = &recorded.entry.event else {
                continue;
            };
            // What is above the requester's clearance today would hide their own request from them.
            let read_label = self.site.labels.highest([&read.label]);
            let is_covered = requester.clearance.covers(&read_label);
            source_label = source_label.join(if is_covered {
                &read_label
            } else {
                &requester.clearance
            });
            tables_read.extend(recorded.entry.tables().cloned());
        }
        Ok(PermittedFiles {
            destination,
            label,
            source_label,
            tables_read,
        })
    }

    /// Fails if the vault has lost or altered a file that is to leave.
    pub(crate) fn require_intact(&self, submission: &Submission) -> Result<()> {
        for file in submission.leaving() {
            let task = self.monitor.task("verifying the vault", file.bytes);
            if let Some(damage) = self.vault.find_damage(&file.digest, &task)? {
                return Err(Error::fault(format!("{} {damage}", file.name))
                    .hint("copy it back from a backup, or reject the request"));
            }
        }
        Ok(())
    }

    /// Returns the first reason why frozen files may no longer leave, if there is one.
    pub(crate) fn objection_to_files(
        &self,
        submission: &Submission,
        label: &str,
        destination: &Destination,
    ) -> Option<String> {
        let name = &destination.name;
        if !destination.files {
            return Some(format!("the destination {name} no longer takes files"));
        }
        for file in submission
            .files
            .iter()
            .filter(|file| file.is_unseen && !file.is_supporting)
        {
            if !file
                .typed
                .kind
                .is_some_and(|kind| kind.is_among(&destination.types))
            {
                return Some(format!(
                    "the destination {name} no longer takes the type {}",
                    text::or_blank(file.typed.kind)
                ));
            }
        }
        let label = self.site.labels.parse(label).ok()?;
        if screen::digest_of(&self.columns_above(&label)) != submission.searched {
            return Some("other columns are classified than when its files were searched, so it needs a new version".to_owned());
        }
        None
    }
}

/// Fails unless a request can be given a new version.
pub fn require_revisable(request: &Request) -> Result<()> {
    let is_waiting = matches!(
        request.state,
        State::Pending | State::Returned | State::Quarantined
    );
    if request.is_submission() && is_waiting && !request.lacks_originals {
        return Ok(());
    }
    Err(Error::refused(format!(
        "{} is {}, and cannot be given a new version",
        request.id, request.state
    ))
    .hint("submit the files as a new request"))
}
