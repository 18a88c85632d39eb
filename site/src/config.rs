use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use chrono::{DateTime, Utc};
use icelock_trust::{Digest, Label, LabelScheme, Person, PublicKey, Role, word_enum};
use schemars::JsonSchema;

use crate::layout::RULES;
use crate::sources::read_rules;
use crate::{
    Agent, Console, Exports, FileFormat, Layout, Limits, Maintenance, Monitoring, PartitionField, Review, Source,
    Storage, TableName,
};

/// One version of a site's configuration, with every file that it is made of.
#[derive(Debug, Clone)]
pub struct Site {
    pub layout: Layout,
    pub name: String,
    pub labels: LabelScheme,
    pub inbox: Inbox,
    pub inspection: Inspection,
    pub console: Console,
    pub people: BTreeMap<String, Person>,
    pub feeds: BTreeMap<String, Feed>,
    pub destinations: BTreeMap<String, Destination>,
    pub exports: Exports,
    pub agents: BTreeMap<String, Agent>,
    pub review: Review,
    pub maintenance: Maintenance,
    pub monitoring: Monitoring,
    /// As it is written. What is in use is in `layout`, since that changes only when a process starts.
    pub storage: Storage,
    /// Its members may read a warehouse that is a folder. No other account may.
    pub warehouse_group: Option<String>,
    pub rules: Vec<Source>,
    pub metrics: Vec<Source>,
    /// Every file above, with the settings and the keys, by name.
    pub sources: BTreeMap<String, Source>,
    pub digest: Digest,
    /// Set while an edit awaits review: the version in force before, beyond which this one grants nothing.
    pub limited_by: Option<Digest>,
    /// As the ledger has them, whether or not a feed still fills the table.
    pub table_labels: BTreeMap<TableName, Label>,
}

#[derive(Debug, Clone)]
pub struct Inbox {
    pub path: PathBuf,
    /// How long nothing must have changed before an incomplete delivery or an unclaimed file is given up on.
    pub quiet_time: Duration,
    pub scan_every: Duration,
}

#[derive(Debug, Clone)]
pub struct Inspection {
    pub timeout: Duration,
    pub memory: u64,
    pub allow_unsandboxed: bool,
    pub limits: Limits,
    /// The configuration file of clamd, the optional second scanner.
    pub clamav: Option<PathBuf>,
}

impl Default for Inspection {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(3600),
            memory: 4 << 30,
            allow_unsandboxed: false,
            limits: Limits::default(),
            clamav: None,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Feed {
    pub name: String,
    pub contract: Source,
    /// Which of the contract's objects it delivers.
    pub object: Option<String>,
    pub table: TableName,
    pub label: Label,
    /// Of a delivery whose manifest states none.
    pub default_label: Option<Label>,
    /// The column that holds each row's own label.
    pub label_column: Option<String>,
    pub signers: Vec<String>,
    pub quorum: Quorum,
    pub partition_by: Vec<PartitionField>,
    pub formats: Vec<FileFormat>,
    pub mode: Mode,
    /// The percentage of the rows in its scope from which a delivery that removes them is warned about.
    pub warn_removed: u8,
    /// A file that an appending feed brings again holds new rows, however like the old they are.
    pub allow_repeats: bool,
    /// Such as bronze, silver or gold.
    pub layer: String,
    /// The column whose lowest and highest value the table's properties show.
    pub watermark: Option<String>,
}

word_enum! {
    /// What a delivery does to the rows that are there.
    Mode { Append = "append", Replace = "replace", ReplacePartitions = "replace_partitions", Upsert = "upsert" }
}

#[derive(Debug, Clone)]
pub struct Destination {
    pub name: String,
    pub path: PathBuf,
    pub label: Label,
    pub quorum: Quorum,
    /// The `Feed` header of its releases.
    pub feed: String,
    /// How long an export may wait for its reviewers.
    pub expires_after: Duration,
    /// In place of the site's.
    pub max_rows: Option<u64>,
    /// How long the snapshots that a release read are held.
    pub retention: Duration,
    /// Whole tables may go there.
    pub raw_tables: bool,
}

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize, JsonSchema)]
pub struct Quorum {
    pub approvals: u32,
    /// `None` admits every reviewer.
    pub reviewers: Option<Vec<String>>,
    /// Each reviewer must sign with their own key, so no one decides in a browser.
    pub personal_signatures: bool,
}

impl Feed {
    /// Being named is not enough, since a role can be lent and end.
    pub fn has_signer(&self, person: &Person, at: DateTime<Utc>) -> bool {
        self.signers.contains(&person.name) && person.was(Role::Operator, at)
    }
}

impl Quorum {
    /// By which the quorums of a table's feeds are compared.
    pub fn strictness(&self) -> impl Ord + use<> {
        (self.approvals, self.personal_signatures, self.reviewers.is_some())
    }

    pub fn names(&self, reviewer: &str) -> bool {
        self.reviewers.as_ref().is_none_or(|named| named.iter().any(|name| name == reviewer))
    }
}

impl Site {
    /// Of the files as they are written, whatever part of them is in force.
    pub fn written_digest(&self) -> Digest {
        Source::digest_of_all(self.sources.values())
    }

    /// Whether or not the key is valid today.
    pub fn holder_of(&self, key: &PublicKey) -> Option<&Person> {
        self.people.values().find(|person| person.held(key).is_some())
    }

    /// Whether the files that say who may see and do what are still those that were read. It is cheap enough to ask
    /// each time, which it would not be with the scan rules.
    pub fn has_same_access(&self) -> bool {
        self.sources_without_rules().all(|source| {
            std::fs::read(self.layout.root().join(&source.name)).is_ok_and(|content| content == *source.content)
        })
    }

    /// Of this version's files and the scan rules as they are now, even if they are broken. It only serves to notice
    /// an edit, so a file that cannot be read is left out.
    pub fn digest_on_disk(&self) -> Digest {
        let root = self.layout.root();
        let on_disk = |source: &Source| Source::read(root, Path::new(&source.name)).ok();
        let mut sources = Vec::from_iter(self.sources_without_rules().filter_map(on_disk));
        sources.extend(read_rules(root, Path::new(RULES)).unwrap_or_default());
        Source::digest_of_all(&sources)
    }

    fn sources_without_rules(&self) -> impl Iterator<Item = &Source> {
        let rules = HashSet::<&String>::from_iter(self.rules.iter().map(|source| &source.name));
        self.sources.values().filter(move |source| !rules.contains(&source.name))
    }

    /// The lowest label that covers every feed and table. A file that no feed has claimed may be any of theirs.
    pub fn highest_feed_label(&self) -> Label {
        let labels = self.feeds.values().map(|feed| &feed.label).chain(self.table_labels.values()).cloned();
        labels.reduce(|highest, label| highest.join(&label)).unwrap_or_else(|| self.labels.top())
    }

    /// Of a table's rows, apart from their classified columns. No one has told us what is in another engine's table,
    /// so that counts as the highest level.
    pub fn label_of_table(&self, table: &TableName) -> Label {
        self.known_label_of(table).unwrap_or_else(|| self.labels.top())
    }

    /// `None` for a table that no feed fills or has filled.
    pub fn known_label_of(&self, table: &TableName) -> Option<Label> {
        let labels = self.feeds_of(table).map(|feed| &feed.label).chain(self.table_labels.get(table)).cloned();
        labels.reduce(|highest, label| highest.join(&label))
    }

    /// The inbox and the destinations.
    pub fn doors(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.inbox.path].into_iter().chain(self.destinations.values().map(|destination| &destination.path))
    }

    pub fn keys(&self) -> impl Iterator<Item = PublicKey> {
        self.people.values().flat_map(|person| &person.keys).map(|held| held.key)
    }

    pub fn feeds_of<'a>(&'a self, table: &'a TableName) -> impl Iterator<Item = &'a Feed> {
        self.feeds.values().filter(move |feed| feed.table == *table)
    }
}
