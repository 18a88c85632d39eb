//! What an examination is asked to look for, and what it finds out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use chrono::{DateTime, Utc};
use icelock_base::Digest;
use icelock_site::FileType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What an examination looks for, beyond scan rules and markings.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Brief {
    /// The types that are allowed. Scan rules and OSV records are recognised only if they are.
    pub types: Vec<FileType>,
    /// Whether programs and scripts are expected.
    pub executables: bool,
    /// The contents of cosign's public key files.
    pub cosign_keys: Vec<Vec<u8>>,
    /// The components to look up in the OSV records among the files.
    pub look_up: Vec<Component>,
    /// This is set for files that are to leave the site. It is the path of the
    /// [known values](super::KnownValues) to search for.
    pub outgoing: Option<PathBuf>,
}

/// Where a file lies within one of those that are examined.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Place {
    /// The position of the outermost file.
    pub file: usize,
    /// The number of archives around it. A file in none is the outermost one, or what that
    /// decompresses to.
    pub archives: u64,
    /// The number of archives and compressions around it.
    pub wrappings: u64,
    pub is_in_image: bool,
}

/// What an examination has found out, apart from its findings.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    /// One for each of the files, in their order.
    pub files: Vec<FileFacts>,
    pub rule_files: Vec<RuleFile>,
    pub advisories: Advisories,
    pub vulnerabilities: Vec<Vulnerability>,
    /// The number of bytes that have come out of archives and compressed files.
    pub(super) unpacked_bytes: u64,
}

/// What is known about one file, and about all that it holds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FileFacts {
    /// This is `None` if the file was not opened, because a scanner matched or it cannot be.
    pub kind: Option<FileType>,
    /// Whether it is compressed or holds other files.
    pub is_packed: bool,
    pub members: u64,
    pub executables: u64,
    /// A summary, as names and values.
    pub details: Vec<(String, String)>,
    /// Whether one of the cosign keys signed the file, or every image in it.
    pub is_signed: bool,
    /// What the file lists if it is an SBOM, or what the SBOMs list that an archive has directly in
    /// it.
    pub components: Option<Vec<Component>>,
    /// The files in which a model has its weights, by their paths from its own folder.
    pub weight_files: BTreeSet<String>,
    pub preview: Preview,
    /// The known values that it has, by the number of their column.
    pub hits: BTreeMap<u32, Hits>,
    /// The types of the files inside it that hold no others.
    pub(super) member_types: BTreeSet<FileType>,
}

/// What a reviewer can be shown of a file that is to leave.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Preview {
    pub tables: Vec<PreviewTable>,
    pub text: Option<String>,
    /// Whether the file itself is an image that a browser draws.
    pub is_image: bool,
    /// Why that is not all of the file, if it is not.
    pub unseen: Option<String>,
}

impl Preview {
    /// Returns each cell of each table.
    pub fn cells(&self) -> impl Iterator<Item = &String> {
        self.tables.iter().flat_map(|table| &table.rows).flatten()
    }
}

/// A table in a file. Its first row is usually its header.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PreviewTable {
    pub name: String,
    pub rows: Vec<Vec<String>>,
}

/// The values of one column that a file has, as it spells them, up to [`Hits::MAX`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Hits(pub BTreeSet<String>);

/// One entry of a software bill of materials.
#[derive(
    Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Component {
    pub name: String,
    pub version: String,
    pub purl: Option<String>,
    pub licence: Option<String>,
}

/// A file of scan rules that compiles.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RuleFile {
    pub name: String,
    pub text: String,
    /// The name of each rule, with a digest of its text.
    pub rules: BTreeMap<String, Digest>,
}

/// A summary of OSV records.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Advisories {
    pub records: u64,
    /// The latest time at which a record was modified.
    pub newest: Option<DateTime<Utc>>,
    pub ecosystems: BTreeSet<String>,
}

/// An OSV record that applies to a component.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Vulnerability {
    pub component: String,
    pub version: String,
    pub id: String,
    pub aliases: Vec<String>,
    pub summary: String,
    pub severity: Option<String>,
    pub fixed_in: Option<String>,
    /// This is false if the versions could not be compared, so that the record may or may not
    /// apply.
    pub is_certain: bool,
}

impl Vulnerability {
    /// Returns whether both are one record's entry for one component.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.id == other.id && self.component == other.component && self.version == other.version
    }
}
