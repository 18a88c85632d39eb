//! A feed's settings.

mod files;
mod name_pattern;
mod reader;
mod rejection_limit;

use chrono::{DateTime, Utc};
use icelock_base::word_enum;
use icelock_trust::{Label, Person, Role};

pub(crate) use self::files::FeedKind;
pub use self::files::{Companion, FileFeed};
pub use self::name_pattern::{NameFacts, NamePattern};
pub use self::rejection_limit::RejectionLimit;
use crate::{FileFormat, FileType, PartitionField, Quorum, Source, TableName};

/// A series of deliveries that share a contract, tables, signers and reviewers.
#[derive(Debug, Clone)]
pub struct Feed {
    pub name: String,
    /// For a feed of files, this is the built-in contract of the table that lists them.
    pub contract: Source,
    /// This is set if the feed brings files that are kept as they are, and not rows.
    pub files: Option<FileFeed>,
    /// The tables that each delivery fills, in the order of their names. There is at least one.
    pub tables: Vec<FeedTable>,
    pub label: Label,
    /// The label of a delivery that states none.
    pub default_label: Option<Label>,
    pub signers: Vec<String>,
    /// The setting `match`, which chooses this feed for a delivery that names none.
    pub name_pattern: Option<NamePattern>,
    /// The folder in the inbox whose files are this feed's deliveries without any signature.
    pub unsigned_folder: Option<String>,
    pub quorum: Quorum,
    pub formats: Vec<FileFormat>,
    pub max_rejected_rows: RejectionLimit,
    /// The percentage of the rows in its scope that a delivery must remove to get a warning.
    pub warn_removed: u8,
    /// This is set if a file that an appending feed delivers again holds new rows, even if they are
    /// the same as the old ones.
    pub allow_repeats: bool,
    /// The tables' layer in the lakehouse, such as bronze, silver or gold.
    pub layer: String,
}

/// One of the tables that a feed fills, and how it does so.
#[derive(Debug, Clone)]
pub struct FeedTable {
    pub name: TableName,
    /// The object of the contract whose rows go into the table.
    pub object: Option<String>,
    pub mode: Mode,
    pub partition_by: Vec<PartitionField>,
    /// The column that holds each row's own label.
    pub label_column: Option<String>,
    /// The column whose lowest and highest value the table's properties show.
    pub watermark: Option<String>,
    /// The SQL condition under which a row of an upsert removes its key.
    pub delete_when: Option<String>,
    /// The column whose highest value marks the latest of several changes to one key.
    pub order_by: Option<String>,
    /// The version of Iceberg's table format, which is 2 or 3.
    pub format_version: u8,
    /// Whether a correction that removes few of a file's rows writes a delete file, and not a copy
    /// of the other rows.
    pub uses_delete_files: bool,
    /// Whether a delivery of several tables may bring no file for this one.
    pub is_optional: bool,
}

word_enum! {
    /// The effect of a delivery on the rows that are already in the table.
    Mode {
        Append = "append",
        Replace = "replace",
        ReplacePartitions = "replace_partitions",
        Upsert = "upsert",
    }
}

impl FeedTable {
    /// Returns the settings of a table to which rows are only appended.
    pub fn appending(name: TableName) -> Self {
        Self {
            name,
            object: None,
            mode: Mode::Append,
            partition_by: Vec::new(),
            label_column: None,
            watermark: None,
            delete_when: None,
            order_by: None,
            format_version: 2,
            uses_delete_files: true,
            is_optional: false,
        }
    }
}

impl Feed {
    /// Returns whether the feed brings files of this type.
    pub fn brings(&self, kind: FileType) -> bool {
        self.files.as_ref().is_some_and(|files| files.brings(kind))
    }

    /// Returns the site's files that the feed's settings name.
    pub(crate) fn sources(&self) -> Vec<Source> {
        match &self.files {
            Some(files) => files.cosign_keys.clone(),
            None => vec![self.contract.clone()],
        }
    }

    /// Returns whether a person may sign this feed's deliveries at the time `at`. Being named as a
    /// signer is not enough, since the role of operator can be lent and can end.
    pub fn has_signer(&self, person: &Person, at: DateTime<Utc>) -> bool {
        self.signers.contains(&person.name) && person.was(Role::Operator, at)
    }

    pub fn table(&self, name: &TableName) -> Option<&FeedTable> {
        self.tables.iter().find(|table| table.name == *name)
    }

    pub fn fills(&self, name: &TableName) -> bool {
        self.table(name).is_some()
    }

    pub fn table_names(&self) -> impl Iterator<Item = &TableName> {
        self.tables.iter().map(|table| &table.name)
    }
}
