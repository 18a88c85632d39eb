//! The dossier of a request, which records its files, the rules that applied and the results of its
//! checks.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{CheckRecord, Digest, FileDigest, word_enum};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ChangeDossier, Effect, FileSet, RequestId, Submission, Waived};

/// Everything that a reviewer vouches for. Its salted digest is the request's digest.
/// It holds no cell values; the annexes that do are named by their own salted digests.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Dossier {
    pub request: RequestId,
    /// The version of the configuration under which the request was checked.
    pub configuration: Digest,
    pub inspected: Option<Inspected>,
    pub checks: Vec<CheckRecord>,
    /// An annex with the findings.
    pub findings: Digest,
    /// The label of each classified column at the time.
    pub classified: BTreeMap<String, String>,
    #[serde(flatten)]
    pub subject: Subject,
}

/// The part of a dossier that is particular to each kind of request.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Import(Box<ImportDossier>),
    Export(Box<ExportDossier>),
    Change(Box<ChangeDossier>),
}

/// The scanners and rules with which a request's content was inspected, and whether that ran in the
/// sandbox.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Inspected {
    pub scanner: String,
    pub rules: usize,
    pub rules_digest: Digest,
    pub sandboxed: bool,
    pub second_scanner: Option<SecondScanner>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecondScanner {
    pub scanner: String,
    pub rules_digest: Digest,
}

impl Inspected {
    /// `second_scanner` is that scanner's name, and the digest of its rules.
    pub fn new(
        scanner: String,
        rules: usize,
        rules_digest: Digest,
        sandboxed: bool,
        second_scanner: Option<(String, Digest)>,
    ) -> Self {
        let second_scanner = second_scanner.map(|(scanner, rules_digest)| SecondScanner {
            scanner,
            rules_digest,
        });
        Self {
            scanner,
            rules,
            rules_digest,
            sandboxed,
            second_scanner,
        }
    }
}

/// The part of a dossier that describes a delivery.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ImportDossier {
    pub manifest: Option<Digest>,
    /// The label that the sender declared.
    pub label: Option<String>,
    /// The delivered files, as the vault keeps them.
    pub files: Vec<FileDigest>,
    /// The names of the delivered files that hold no rows.
    pub attachments: Vec<String>,
    /// Whether the manifest says that apostrophes were put before formulas in the files.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_escaped: bool,
    pub contract: Option<ContractRef>,
    /// The waivers that were in force when the delivery was checked.
    pub waivers: Vec<Waived>,
    pub rows: Option<u64>,
    /// An annex with a profile of each column, and sample rows.
    pub profile: Option<Digest>,
    /// An annex that tells which file and line each record came from.
    pub landmarks: Option<Digest>,
    /// What a correction does to main. If this is `None`, the rows are appended.
    pub effect: Option<Effect>,
    /// An annex with samples of the rows that a correction adds, changes and removes, and a digest
    /// of all of them.
    pub difference: Option<Digest>,
    /// The name of the site that sent the delivery, if it is a transfer.
    pub transferred_from: Option<String>,
    /// More about a transfer. Those that earlier versions took in do not have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transfer: Option<Transferred>,
    pub staging: Option<Staging>,
    /// The names of the attachments that are not scanned, such as the encrypted originals.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub wrappers: Vec<String>,
    /// The rows that were set aside. `rows` does not count them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejections: Option<Rejections>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upsert: Option<Upsert>,
    /// For each earlier shape of the table in which files came, the columns that they lack.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_shapes: Vec<Vec<String>>,
    /// The other tables that the contract's SQL rules read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables_read: Vec<TableName>,
    /// The size of the ledger before the checks read any other table, if they read one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checked_at: Option<u64>,
    /// The names of the files that went into this table, if the delivery fills several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub members: Option<Vec<String>>,
    /// What the delivery brings to each further table. The fields above are about its first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_tables: Vec<FurtherImport>,
    /// This is set for a delivery to a feed of files. Its rows are then the list of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file_set: Option<FileSet>,
}

/// What came with a transfer from another site.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Transferred {
    /// The table's name at that site.
    pub table: TableName,
    /// Whether it brought an earlier transfer up to date.
    pub is_update: bool,
    /// The values of `_delivery` in the rows that it brought.
    pub origins: BTreeSet<String>,
    /// The number of its rows that were left out, because their keys are blocked.
    pub blocked_rows: u64,
}

/// What a delivery brings to one of its tables, after the first.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FurtherImport {
    pub table: TableName,
    /// The label of each of this table's classified columns at the time.
    pub classified: BTreeMap<String, String>,
    /// The fields that are about the delivery as a whole, such as its files, are empty here.
    pub import: ImportDossier,
}

/// The rows of a delivery that broke a constraint, and were set aside.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rejections {
    pub rows: u64,
    /// An annex with each row's place and reasons.
    pub list: Digest,
}

/// How an upsert is merged, beyond matching keys. Columns are given by their field ids, which
/// outlast a change of name.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Upsert {
    /// The condition under which a delivered row removes its key.
    pub delete_when: Option<String>,
    /// The column whose highest value marks the latest change to a key.
    pub order_by: Option<i32>,
    /// The columns that the files lack, and in which a changed row keeps its values.
    pub kept_columns: Vec<i32>,
}

/// The contract against which a delivery was checked.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ContractRef {
    pub file: String,
    pub id: String,
    pub version: String,
    pub object: String,
    pub digest: Digest,
}

/// A delivery's rows on their branch. File names are relative to the table's location.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Staging {
    /// The staging branch. It is null for a whole table, which is in no catalog until it is
    /// approved.
    pub branch: Option<String>,
    pub snapshot: i64,
    /// Main's snapshot when the delivery was checked against it.
    pub base: Option<i64>,
    /// The folder under `data/` that holds this delivery's files and no others.
    pub folder: String,
    /// The digest of the table's identity, schema and partitioning.
    pub shape: Digest,
    pub manifest_list: FileDigest,
    /// The manifest that lists `data_files`, or a whole table's metadata.
    pub manifest: FileDigest,
    /// The files that hold the delivery's rows.
    pub data_files: Vec<FileDigest>,
    /// The other files that were written for the staged snapshot, and that it reads.
    pub other_files: Vec<FileDigest>,
}

impl Staging {
    pub fn files(&self) -> impl Iterator<Item = &FileDigest> {
        self.data_files
            .iter()
            .chain([&self.manifest, &self.manifest_list])
            .chain(&self.other_files)
    }
}

/// The part of a dossier that describes an export.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ExportDossier {
    pub destination: String,
    pub label: String,
    /// The kind of document, if the export is not the answer to a query but something that the site
    /// wrote about itself.
    pub document: Option<DocumentKind>,
    pub snapshot: Option<i64>,
    /// The metric file.
    pub definition: Option<FileDigest>,
    /// The snapshot that was read from each joined table.
    pub joined: BTreeMap<TableName, i64>,
    /// The names of the dimensions and the metrics that the export uses.
    pub names: BTreeSet<String>,
    /// The columns of each table about which the result reveals something.
    pub columns: BTreeMap<TableName, BTreeSet<String>>,
    /// An annex with the purpose, the filters and the SQL.
    pub query: Digest,
    /// An annex with the exact bytes of the CSV file.
    pub content: Digest,
    /// An annex with the same rows as a Parquet file, in Base64. If it is set, that file leaves
    /// instead.
    pub parquet: Option<Digest>,
    /// An annex with the released cells, for the release history.
    pub told: Option<Digest>,
    /// The same for each of a report's tables after the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub further_told: Vec<Digest>,
    /// An annex with the names and bytes of the further CSV files of a document or a report.
    pub more: Option<Digest>,
    /// A whole table's history and then its data files, as the vault keeps them.
    pub table_files: Vec<FileDigest>,
    /// An annex with the withheld cells, for the reviewers.
    pub withheld: Option<Digest>,
    /// The label of the rows behind the export, in all the tables that it read. Version 0.1.0 did
    /// not record it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_label: Option<String>,
    /// The number of entries on the ledger before the export's snapshots were chosen. Version 0.1.0
    /// did not record it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ledger_size: Option<u64>,
    /// Whether the apostrophes before formulas in the CSV files can be removed again. In files that
    /// version 0.1.0 wrote, they cannot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_escaped: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submission: Option<Submission>,
}

word_enum! {
    DocumentKind { Receipt = "receipt", AuditReport = "audit_report", Table = "table", Files = "files" }
}

impl ExportDossier {
    /// Returns the dossier of an export to `destination`, with no annexes attached yet.
    pub fn to(destination: String, label: String) -> Self {
        let placeholder = Digest::of("");
        Self {
            destination,
            label,
            document: None,
            snapshot: None,
            definition: None,
            joined: BTreeMap::new(),
            names: BTreeSet::new(),
            columns: BTreeMap::new(),
            parquet: None,
            told: None,
            further_told: Vec::new(),
            query: placeholder,
            content: placeholder,
            more: None,
            table_files: Vec::new(),
            withheld: None,
            source_label: None,
            ledger_size: None,
            is_escaped: false,
            submission: None,
        }
    }

    /// Returns the tables that the export's content may come from, other than its request's own.
    pub fn other_tables(&self) -> impl Iterator<Item = &TableName> {
        let read = self.submission.iter().flat_map(|files| &files.tables_read);
        self.joined.keys().chain(read)
    }

    /// Returns the annex with the released cells of each of the export's tables.
    pub fn released_cells(&self) -> impl Iterator<Item = Digest> {
        self.told.iter().chain(&self.further_told).copied()
    }
}

impl ImportDossier {
    pub fn is_update(&self) -> bool {
        self.transfer
            .as_ref()
            .is_some_and(|transfer| transfer.is_update)
    }

    /// Returns what the delivery brings to each of its tables, with the first table first.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.more_tables.iter().map(|more| &more.import))
    }

    /// Returns false for an optional table for which the delivery has no file.
    pub fn has_files(&self) -> bool {
        self.members.as_ref().is_none_or(|files| !files.is_empty())
    }

    /// Returns the number of rows that passed, in all tables, if all of them could be read.
    pub fn total_rows(&self) -> Option<u64> {
        self.parts().map(|part| part.rows).sum()
    }

    /// Returns the number of rows that were set aside, in all tables.
    pub fn rejected_rows(&self) -> u64 {
        self.parts()
            .filter_map(|part| part.rejections.as_ref())
            .map(|rejections| rejections.rows)
            .sum()
    }
}

impl Dossier {
    /// Returns the dossier as if its delivery filled only this one of its tables.
    pub fn for_table(mut self, table: &TableName) -> Self {
        let Subject::Import(whole) = &mut self.subject else {
            return self;
        };
        let mut more_tables = std::mem::take(&mut whole.more_tables).into_iter();
        if let Some(further) = more_tables.find(|more| more.table == *table) {
            let shared = std::mem::take(&mut **whole);
            **whole = ImportDossier {
                manifest: shared.manifest,
                label: shared.label,
                files: shared.files,
                attachments: shared.attachments,
                wrappers: shared.wrappers,
                is_escaped: shared.is_escaped,
                waivers: shared.waivers,
                ..further.import
            };
            self.classified = further.classified;
        }
        self
    }

    pub fn import(&self) -> Option<&ImportDossier> {
        match &self.subject {
            Subject::Import(import) => Some(import),
            Subject::Export(_) | Subject::Change(_) => None,
        }
    }

    /// Returns [`ImportDossier::parts`], or nothing if this is not a delivery's dossier.
    pub fn import_parts(&self) -> impl Iterator<Item = &ImportDossier> {
        self.import().into_iter().flat_map(ImportDossier::parts)
    }

    pub fn export(&self) -> Option<&ExportDossier> {
        match &self.subject {
            Subject::Export(export) => Some(export),
            Subject::Import(_) | Subject::Change(_) => None,
        }
    }

    pub fn change(&self) -> Option<&ChangeDossier> {
        match &self.subject {
            Subject::Change(change) => Some(change),
            Subject::Import(_) | Subject::Export(_) => None,
        }
    }

    pub fn file_set(&self) -> Option<&FileSet> {
        self.import()?.file_set.as_ref()
    }

    pub fn submission(&self) -> Option<&Submission> {
        self.export()?.submission.as_ref()
    }

    pub fn staging(&self) -> Option<&Staging> {
        self.import()?.staging.as_ref()
    }

    /// Returns the digest of every annex that the dossier names.
    pub(crate) fn annexes(&self) -> Vec<Digest> {
        let mut annexes = Vec::new();
        match &self.subject {
            Subject::Import(import) => {
                for part in import.parts() {
                    annexes.extend(part.profile);
                    annexes.extend(part.landmarks);
                    annexes.extend(
                        part.file_set
                            .iter()
                            .flat_map(|set| [set.summary, set.rules])
                            .flatten(),
                    );
                    annexes.extend(part.difference);
                    annexes.extend(part.rejections.as_ref().map(|rejections| rejections.list));
                }
            }
            Subject::Change(change) => {
                annexes.extend(change.reason);
                if let Some(key) = &change.key {
                    annexes.push(key.values);
                    annexes.extend(key.block);
                }
            }
            Subject::Export(export) => {
                annexes.push(export.query);
                annexes.push(export.content);
                annexes.extend(export.parquet);
                annexes.extend(export.released_cells());
                annexes.extend(export.more);
                annexes.extend(export.withheld);
                annexes.extend(export.submission.as_ref().map(|files| files.screening));
            }
        }
        annexes.push(self.findings);
        annexes
    }
}
