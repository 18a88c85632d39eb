//! What the ledger records about files that cross the gate as they are.

use std::collections::BTreeSet;

use icelock_base::{Digest, FileDigest, Result};
use icelock_site::{FileType, TableName};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Kind, Request, RequestFilter, RequestId, Session, State};

/// A file in the vault, under the name by which people get it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TypedFile {
    #[serde(flatten)]
    pub file: FileDigest,
    /// What it is, going by its content. This is null if it was refused before it was opened.
    #[serde(rename = "type")]
    pub kind: Option<FileType>,
}

/// The part of a dossier that describes a delivery to a feed of files.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct FileSet {
    /// The files that are published. Each is one record of the feed's table, in this order.
    pub files: Vec<TypedFile>,
    /// The types that the feed allowed, and whether it expected executables.
    pub types: Vec<FileType>,
    pub executables: bool,
    /// An annex with what the files hold, for the reviewers.
    pub summary: Option<Digest>,
    /// An annex with the scan rules that the delivery puts in force.
    pub rules: Option<Digest>,
    /// The deliveries of OSV records in which its components were looked up.
    pub looked_up_in: Vec<RequestId>,
}

/// The part of a dossier that describes files which someone has submitted for release.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Submission {
    pub files: Vec<SubmittedFile>,
    /// An annex with each file's description, and with what its reviewers are shown.
    pub screening: Digest,
    /// A digest of the list of the classified columns whose values were searched for.
    pub searched: Digest,
    /// The tables that the requester had read by then, according to the ledger.
    pub tables_read: BTreeSet<TableName>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SubmittedFile {
    #[serde(flatten)]
    pub typed: TypedFile,
    /// Whether it is only for the reviewers, and never leaves.
    pub is_supporting: bool,
    /// Whether its reviewers cannot be shown all of it, so that its destination must allow its
    /// type.
    pub is_unseen: bool,
}

/// A reviewer's view of one submitted file. It holds for that name and content in every version of
/// the request.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Vote {
    pub file: FileDigest,
    /// The digest of an annex that says what must change. It is null if the file is accepted.
    pub change: Option<Digest>,
}

impl Submission {
    /// Returns the files that are to leave.
    pub fn leaving(&self) -> impl Iterator<Item = &FileDigest> {
        self.files
            .iter()
            .filter(|file| !file.is_supporting)
            .map(|file| &file.typed.file)
    }
}

impl Session<'_> {
    /// Returns a feed's published deliveries, from the lowest sequence number to the highest. The
    /// last is the one in force.
    pub fn published_deliveries(&mut self, feed: &str) -> Result<Vec<Request>> {
        let mut published = self.requests(&RequestFilter {
            kind: Some(Kind::Import),
            state: Some(State::Published),
            channel: Some(feed.to_owned()),
            ..RequestFilter::default()
        })?;
        published.sort_by_key(|request| (request.sequence(), request.id));
        Ok(published)
    }

    /// Returns the delivery of a feed of files that is in force, with its files.
    pub fn files_in_force(&mut self, feed: &str) -> Result<Option<(Request, FileSet)>> {
        let Some(newest) = self.published_deliveries(feed)?.pop() else {
            return Ok(None);
        };
        let files = self.dossier(&newest)?.file_set().cloned();
        Ok(files.map(|files| (newest, files)))
    }
}
