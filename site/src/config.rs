//! The typed configuration of a site, and the questions that other crates ask of it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use icelock_base::Digest;
use icelock_trust::encryption::Recipients;
use icelock_trust::{Label, LabelScheme, Person, PublicKey, VerifyingKey};
use schemars::JsonSchema;

use crate::layout::RULES;
use crate::sources::read_rules;
use crate::{
    Agent, Console, Decryption, Exports, Feed, FileType, Layout, Limits, Maintenance, Monitoring,
    ReaderList, Reading, Review, Source, Storage, TableName,
};

/// One version of a site's configuration, with every file that it is made of.
#[derive(Debug, Clone)]
pub struct Site {
    pub layout: Layout,
    pub name: String,
    pub labels: LabelScheme,
    pub inbox: Inbox,
    pub inspection: Inspection,
    pub decryption: Decryption,
    pub console: Console,
    pub people: BTreeMap<String, Person>,
    pub feeds: BTreeMap<String, Feed>,
    pub destinations: BTreeMap<String, Destination>,
    pub exports: Exports,
    pub agents: BTreeMap<String, Agent>,
    pub review: Review,
    pub maintenance: Maintenance,
    pub monitoring: Monitoring,
    pub reading: Reading,
    /// Each `readers` setting, with a table to which it applies. A table can have several.
    pub readers: Vec<(TableName, ReaderList)>,
    /// The labels that `[tables]` gives to tables that no feed fills.
    pub declared_tables: BTreeMap<TableName, Label>,
    /// The storage settings as they are written. The ones in use are in `layout`, since they change
    /// only when a process starts.
    pub storage: Storage,
    /// The Unix group whose members may read a warehouse that is a folder. No other account may
    /// read it.
    pub warehouse_group: Option<String>,
    /// The YARA rule files.
    pub rules: Vec<Source>,
    /// The metric files.
    pub metrics: Vec<Source>,
    /// Every file of this version, by name: the settings, the keys, the contracts, the rules and
    /// the metric files.
    pub sources: BTreeMap<String, Source>,
    pub digest: Digest,
    /// The digest of the version that was in force before an edit that awaits review. This version
    /// grants nothing beyond that one. It is `None` if no edit awaits review.
    pub limited_by: Option<Digest>,
    /// The tables' labels as the ledger has them, whether or not a feed still fills the table.
    pub table_labels: BTreeMap<TableName, Label>,
}

/// The folder in which deliveries arrive, and how it is watched.
#[derive(Debug, Clone)]
pub struct Inbox {
    pub path: PathBuf,
    /// The time for which nothing must have changed before icelock gives up on an incomplete
    /// delivery or an unclaimed file.
    pub quiet_time: Duration,
    pub scan_every: Duration,
}

/// The settings of the inspector, which is the child process that scans and parses delivered files.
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

/// A folder to which approved exports are released, and the rules for them.
#[derive(Debug, Clone)]
pub struct Destination {
    pub name: String,
    pub path: PathBuf,
    pub label: Label,
    pub quorum: Quorum,
    /// The `Feed` header of its releases.
    pub feed: String,
    /// The time for which an export may wait for its reviewers.
    pub expires_after: Duration,
    /// The row limit that applies here instead of the site's.
    pub max_rows: Option<u64>,
    /// The time for which the snapshots that a release read are held.
    pub retention: Duration,
    /// This is set if whole tables may be exported to this destination.
    pub raw_tables: bool,
    /// This is set if files that people submit may be released to this destination.
    pub files: bool,
    /// The types of submitted file that may leave although reviewers cannot be shown all of them.
    pub types: Vec<FileType>,
    /// The most bytes that one submission may have.
    pub max_size: u64,
    /// The keys to which its releases are encrypted.
    pub encrypt_to: Option<Recipients>,
}

/// The approvals that a request needs, and who may give them.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize, JsonSchema)]
pub struct Quorum {
    pub approvals: u32,
    /// The reviewers who may decide. If there is no list, every reviewer may.
    pub reviewers: Option<Vec<String>>,
    /// If this is true, each reviewer must sign with their own key, so no one can decide in a
    /// browser.
    pub personal_signatures: bool,
}

impl Quorum {
    /// Returns a key by which the quorums of a table's feeds are compared. A greater key is
    /// stricter.
    pub fn strictness(&self) -> impl Ord + use<> {
        (
            self.approvals,
            self.personal_signatures,
            self.reviewers.is_some(),
        )
    }

    /// Returns whether the quorum lists this reviewer, or has no list.
    pub fn admits_reviewer(&self, reviewer: &str) -> bool {
        self.reviewers
            .as_ref()
            .is_none_or(|named| named.iter().any(|name| name == reviewer))
    }
}

impl Site {
    /// Returns the digest of the files as they are written, whatever part of them is in force.
    pub fn written_digest(&self) -> Digest {
        Source::digest_of_all(self.sources.values())
    }

    /// Returns the person who has this key, whether or not the key is valid today.
    pub fn holder_of(&self, key: &PublicKey) -> Option<&Person> {
        self.people
            .values()
            .find(|person| person.find_key(key).is_some())
    }

    /// Returns whether the files that say who may see and do what are unchanged on disk. The scan
    /// rules are left out, which makes this cheap enough to ask each time.
    pub fn has_same_access(&self) -> bool {
        self.sources_without_rules().all(|source| {
            let on_disk = std::fs::read(self.layout.root().join(&source.name));
            on_disk.is_ok_and(|content| content == *source.content)
        })
    }

    /// Returns the digest of this version's files and the scan rules as they are on disk now, even
    /// if they are broken. It only serves to notice an edit, so a file that cannot be read is left
    /// out.
    pub fn digest_on_disk(&self) -> Digest {
        let root = self.layout.root();
        let read_again = |source: &Source| Source::read(root, Path::new(&source.name)).ok();
        let mut sources: Vec<Source> = self
            .sources_without_rules()
            .filter_map(read_again)
            .collect();
        sources.extend(read_rules(root, Path::new(RULES)).unwrap_or_default());
        Source::digest_of_all(&sources)
    }

    fn sources_without_rules(&self) -> impl Iterator<Item = &Source> {
        let rule_names: HashSet<&String> = self.rules.iter().map(|source| &source.name).collect();
        self.sources
            .values()
            .filter(move |source| !rule_names.contains(&source.name))
    }

    /// Returns the lowest label that covers every feed and table. A file that no feed has claimed
    /// may belong to any of them.
    pub fn highest_feed_label(&self) -> Label {
        let feed_labels = self.feeds.values().map(|feed| &feed.label);
        join_labels(feed_labels.chain(self.table_labels.values()))
            .unwrap_or_else(|| self.labels.top())
    }

    /// Returns the label of a table's rows, apart from their classified columns. A table that
    /// the site has given no label may hold anything, so it gets the highest level.
    pub fn label_of_table(&self, table: &TableName) -> Label {
        self.known_label_of(table)
            .unwrap_or_else(|| self.labels.top())
    }

    /// Returns the label of a table's rows, or `None` if no feed fills or has filled the table, and
    /// `[tables]` does not name it.
    pub fn known_label_of(&self, table: &TableName) -> Option<Label> {
        let feed_labels = self.feeds_of(table).map(|feed| &feed.label);
        let other_labels =
            [&self.table_labels, &self.declared_tables].map(|labels| labels.get(table));
        join_labels(feed_labels.chain(other_labels.into_iter().flatten()))
    }

    /// Returns the folders through which files enter and leave the site: the inbox, the
    /// destinations and the feeds' folders.
    pub fn transfer_folders(&self) -> impl Iterator<Item = &PathBuf> {
        let destinations = self
            .destinations
            .values()
            .map(|destination| &destination.path);
        std::iter::once(&self.inbox.path)
            .chain(destinations)
            .chain(self.published_folders())
    }

    /// Returns the folders in which the published deliveries of feeds of files appear.
    pub fn published_folders(&self) -> impl Iterator<Item = &PathBuf> {
        self.feeds
            .values()
            .filter_map(|feed| feed.files.as_ref()?.folder.as_ref())
    }

    /// Returns the feed of files whose files a table lists, if it is such a table.
    pub fn file_feed_of<'a>(&'a self, table: &'a TableName) -> Option<&'a Feed> {
        self.feeds_of(table).find(|feed| feed.files.is_some())
    }

    /// Returns every person's keys, whether or not they are valid today.
    pub fn verifying_keys(&self) -> Vec<&VerifyingKey> {
        self.people
            .values()
            .flat_map(|person| &person.verifying_keys)
            .collect()
    }

    /// Returns the tables that a feed fills or has filled. Any other table belongs to another
    /// engine.
    pub fn managed_tables(&self) -> BTreeSet<&TableName> {
        let filled = self.feeds.values().flat_map(Feed::table_names);
        filled.chain(self.table_labels.keys()).collect()
    }

    /// Returns every table that has a label.
    pub fn labelled_tables(&self) -> BTreeSet<&TableName> {
        let mut tables = self.managed_tables();
        tables.extend(self.declared_tables.keys());
        tables
    }

    /// Returns the feeds that fill a table.
    pub fn feeds_of<'a>(&'a self, table: &'a TableName) -> impl Iterator<Item = &'a Feed> {
        self.feeds.values().filter(move |feed| feed.fills(table))
    }
}

/// Returns the lowest label that covers all of `labels`, or `None` if there are none.
fn join_labels<'a>(labels: impl Iterator<Item = &'a Label>) -> Option<Label> {
    labels
        .cloned()
        .reduce(|highest, label| highest.join(&label))
}
