//! The raw form of `icelock.toml`, with one type for each section. [`crate::config_reader`] checks
//! the values and turns them into the types of [`crate::config`].

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use icelock_base::{Error, Result, refuse_newer, text};
use icelock_trust::{Preset, Role};
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use crate::feed::FeedKind;
use crate::{Access, Agent, Exports, FileFormat, FileType, Mode, Source};

const FORMAT: i64 = 1;

/// A string with its position in the file, so that an error can name its line.
pub type Text = Spanned<String>;

/// The whole of `icelock.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SettingsFile {
    #[serde(rename = "format")]
    _format: Option<i64>,
    pub name: String,
    pub labels: Spanned<Labels>,
    pub clamav: Option<ClamAv>,
    #[serde(default)]
    pub console: Console,
    #[serde(default)]
    pub inbox: Inbox,
    #[serde(default)]
    pub inspection: Inspection,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub decryption: Decryption,
    #[serde(default)]
    pub people: BTreeMap<Text, Person>,
    #[serde(default)]
    pub feeds: BTreeMap<Text, Feed>,
    #[serde(default)]
    pub destinations: BTreeMap<Text, Destination>,
    #[serde(default)]
    pub exports: Exports,
    #[serde(default)]
    pub agents: BTreeMap<Text, Agent>,
    #[serde(default)]
    pub review: Review,
    #[serde(default)]
    pub maintenance: Maintenance,
    #[serde(default)]
    pub monitoring: Monitoring,
    #[serde(default)]
    pub storage: Storage,
    #[serde(default)]
    pub workers: Workers,
    #[serde(default)]
    pub reading: Reading,
    #[serde(default)]
    pub tables: BTreeMap<Text, Table>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Reading {
    pub timeout: Option<Text>,
    pub memory: Option<Text>,
    pub max_rows: Option<u64>,
    pub queries: Option<NonZeroUsize>,
    pub access: Option<Text>,
}

/// A table that no feed fills.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    pub label: Text,
    pub readers: Option<Vec<Spanned<ReaderEntry>>>,
}

/// One entry of `readers`.
#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a name, or { name = \"NAME\", where = \"CONDITION\" }"
)]
pub enum ReaderEntry {
    Name(String),
    Filtered {
        name: String,
        #[serde(rename = "where")]
        filter: Option<String>,
    },
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Monitoring {
    pub listen: Option<Text>,
    pub ledger_file: Option<Text>,
    pub syslog: Option<Text>,
    pub notify: Option<Spanned<Vec<String>>>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Workers {
    pub lease: Option<Text>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    pub database: Option<Text>,
    pub password_file: Option<String>,
    pub warehouse: Option<Text>,
    pub warehouse_group: Option<String>,
    pub vault: Option<Text>,
    pub allow_plain_http: bool,
    pub s3: Option<S3>,
    pub catalog: Option<Catalog>,
    pub trino: Option<Trino>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct S3 {
    pub endpoint: Text,
    pub region: Option<String>,
    pub ca: Option<String>,
    pub path_style: Option<bool>,
    pub access_key_file: Option<String>,
    pub secret_key_file: Option<String>,
    pub session_token_file: Option<String>,
    pub encryption: Option<Text>,
    pub kms_key: Option<Text>,
    pub part_size: Option<Text>,
    pub timeout: Option<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Catalog {
    pub uri: Text,
    pub warehouse: Option<String>,
    pub prefix: Option<String>,
    pub client_id: Option<String>,
    pub client_secret_file: Option<String>,
    pub token_url: Option<Text>,
    pub scope: Option<String>,
    pub token_file: Option<String>,
    pub sigv4: Option<String>,
    pub access: Option<Access>,
    pub ca: Option<String>,
    pub timeout: Option<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trino {
    pub url: Text,
    pub catalog: String,
    pub user: Option<String>,
    pub password_file: Option<String>,
    pub ca: Option<String>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Review {
    pub policy_changes: Option<bool>,
    pub approvals: Option<Spanned<u32>>,
    pub reviewers: Option<Vec<Text>>,
    pub personal_signatures: bool,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Maintenance {
    pub every: Option<Text>,
    pub keep: Option<Text>,
    pub max_snapshots: Option<usize>,
    pub small_file: Option<Text>,
    pub dropped: Option<Text>,
    pub vault: Option<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Labels {
    pub levels: Option<Vec<String>>,
    pub preset: Option<Preset>,
    #[serde(default)]
    pub aliases: BTreeMap<Text, String>,
    #[serde(default)]
    pub categories: Vec<String>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Inbox {
    pub path: Option<Text>,
    pub quiet_time: Option<Text>,
    pub scan_every: Option<Text>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Inspection {
    pub timeout: Option<Text>,
    pub memory: Option<Text>,
    #[serde(default)]
    pub allow_unsandboxed: bool,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub file_size: Option<Text>,
    pub files: Option<u32>,
    pub expansion_ratio: Option<u32>,
    pub nesting: Option<u8>,
    pub record_size: Option<Text>,
    pub cell_size: Option<Text>,
    pub columns: Option<u32>,
    pub partitions: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Person {
    pub key: Option<Text>,
    pub subject: Option<Text>,
    pub crl: Option<Spanned<OneOrMany>>,
    #[serde(default)]
    pub keys: Vec<Key>,
    pub oidc: Option<Text>,
    pub roles: Vec<Role>,
    #[serde(default)]
    pub lent: Vec<Lent>,
    pub clearance: Text,
}

/// A role that a person has for a limited time.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lent {
    pub role: Role,
    pub from: Option<Spanned<toml::Value>>,
    pub until: Spanned<toml::Value>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Console {
    pub listen: Option<Text>,
    pub url: Option<Text>,
    pub tls: Option<Tls>,
    #[serde(default)]
    pub allow_plain_http: bool,
    pub session: Option<Text>,
    pub oidc: Option<Oidc>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate: String,
    pub key: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Oidc {
    pub issuer: Text,
    pub client_id: String,
    pub client_secret_file: Option<String>,
    pub claim: Option<String>,
    pub ca: Option<String>,
}

/// One entry of a person's `keys`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Key {
    pub file: Text,
    pub subject: Option<Text>,
    pub crl: Option<Spanned<OneOrMany>>,
    pub from: Option<Spanned<toml::Value>>,
    pub until: Option<Spanned<toml::Value>>,
    #[serde(default)]
    pub revoked: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClamAv {
    pub config: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Feed {
    pub kind: Option<FeedKind>,
    pub types: Option<Vec<FileType>>,
    pub max_file_size: Option<Text>,
    pub max_size: Option<Text>,
    pub requires: Option<Vec<String>>,
    pub executables: Option<bool>,
    pub cosign_keys: Option<Vec<Text>>,
    pub folder: Option<Text>,
    pub max_trial_size: Option<Text>,
    pub contract: Option<Text>,
    pub object: Option<String>,
    pub label_column: Option<String>,
    pub table: Option<Text>,
    pub tables: Option<Spanned<BTreeMap<String, Spanned<TableEntry>>>>,
    pub label: Text,
    pub default_label: Option<Text>,
    pub signers: Option<Spanned<Vec<Text>>>,
    #[serde(rename = "match")]
    pub name_pattern: Option<Text>,
    pub unsigned_folder: Option<Text>,
    pub max_rejected_rows: Option<Spanned<toml::Value>>,
    pub delete_when: Option<Text>,
    pub order_by: Option<Text>,
    pub reviewers: Option<Vec<Text>>,
    pub approvals: Option<Spanned<u32>>,
    #[serde(default)]
    pub personal_signatures: bool,
    pub mode: Option<Spanned<Mode>>,
    pub warn_removed: Option<u8>,
    #[serde(default)]
    pub allow_repeats: bool,
    pub layer: Option<Text>,
    pub watermark: Option<String>,
    pub format_version: Option<Spanned<i64>>,
    pub delete_files: Option<bool>,
    #[serde(default)]
    pub partition_by: Vec<Text>,
    pub formats: Option<Vec<FileFormat>>,
    pub readers: Option<Vec<Spanned<ReaderEntry>>>,
}

/// One entry of a feed's `tables`.
pub enum TableEntry {
    Name(String),
    Settings(Box<FeedTable>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FeedTable {
    pub table: Text,
    pub mode: Option<Spanned<Mode>>,
    #[serde(default)]
    pub partition_by: Vec<Text>,
    pub label_column: Option<String>,
    pub watermark: Option<String>,
    pub format_version: Option<Spanned<i64>>,
    pub delete_files: Option<bool>,
    pub delete_when: Option<Text>,
    pub order_by: Option<Text>,
    #[serde(default)]
    pub optional: bool,
    pub readers: Option<Vec<Spanned<ReaderEntry>>>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Decryption {
    pub keys: Vec<String>,
    pub passphrase_file: Option<String>,
}

/// A setting that takes one string or a list of them.
#[derive(Deserialize, Clone)]
#[serde(untagged, expecting = "expected a string, or a list of strings")]
pub enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    pub path: Text,
    pub label: Text,
    pub reviewers: Option<Vec<Text>>,
    pub approvals: Option<Spanned<u32>>,
    #[serde(default)]
    pub personal_signatures: bool,
    pub feed: Option<Text>,
    pub expires_after: Option<Text>,
    pub max_rows: Option<u64>,
    pub retention: Option<Text>,
    #[serde(default)]
    pub raw_tables: bool,
    #[serde(default)]
    pub files: bool,
    #[serde(default)]
    pub types: Vec<FileType>,
    pub max_size: Option<Text>,
    pub encrypt_to: Option<Spanned<OneOrMany>>,
}

impl OneOrMany {
    pub fn items(&self) -> &[String] {
        match self {
            Self::One(item) => std::slice::from_ref(item),
            Self::Many(items) => items,
        }
    }
}

impl ReaderEntry {
    pub fn name_and_filter(&self) -> (String, Option<String>) {
        match self {
            Self::Name(name) => (name.clone(), None),
            Self::Filtered { name, filter } => (name.clone(), filter.clone()),
        }
    }
}

impl Feed {
    /// Returns each table that has `readers`, with them. A table's own take the place of the
    /// feed's.
    pub fn readers_by_table(&self, name: &Text) -> Vec<(Text, &[Spanned<ReaderEntry>])> {
        let mut tables = Vec::from_iter(self.only_table(name).map(|table| (table, None)));
        for entry in self
            .tables
            .iter()
            .flat_map(|tables| tables.get_ref().values())
        {
            tables.push(match entry.get_ref() {
                TableEntry::Name(name) => (Spanned::new(entry.span(), name.clone()), None),
                TableEntry::Settings(own) => (own.table.clone(), own.readers.as_deref()),
            });
        }
        tables
            .into_iter()
            .filter_map(|(table, own)| Some((table, own.or(self.readers.as_deref())?)))
            .collect()
    }

    /// Returns the setting `table` of the feed with this name. For a feed of files, its default is
    /// `files.FEED`.
    pub fn only_table(&self, name: &Text) -> Option<Text> {
        if self.table.is_some() || self.kind != Some(FeedKind::Files) {
            return self.table.clone();
        }
        let plain_name = name.get_ref().replace(['.', '@'], "_");
        Some(Spanned::new(name.span(), format!("files.{plain_name}")))
    }
}

impl FeedTable {
    pub fn named(table: Text) -> Self {
        Self {
            table,
            mode: None,
            partition_by: Vec::new(),
            label_column: None,
            watermark: None,
            format_version: None,
            delete_files: None,
            delete_when: None,
            order_by: None,
            optional: false,
            readers: None,
        }
    }
}

/// A derived untagged enum would lose the lines of the settings, and the name of a misspelt one.
impl<'de> Deserialize<'de> for TableEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct EntryVisitor;

        impl<'de> Visitor<'de> for EntryVisitor {
            type Value = TableEntry;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a table's name, or its settings")
            }

            fn visit_str<E>(self, name: &str) -> Result<TableEntry, E> {
                Ok(TableEntry::Name(name.to_owned()))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<TableEntry, A::Error> {
                Deserialize::deserialize(MapAccessDeserializer::new(map)).map(TableEntry::Settings)
            }
        }

        deserializer.deserialize_any(EntryVisitor)
    }
}

impl SettingsFile {
    pub fn parse(source: &Source) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: Option<i64>,
        }

        let to_error = |cause: toml::de::Error| {
            let offset = cause.span().map_or(0, |span| span.start);
            explain(&cause).at(place(source, offset)).caused_by(cause)
        };

        // The version is read first, because a later format's keys would otherwise be reported as
        // misspellings.
        let versioned: Versioned = toml::from_str(source.text()?).map_err(to_error)?;
        refuse_newer(&source.name, versioned.format.unwrap_or(FORMAT), FORMAT)?;
        toml::from_str(source.text()?).map_err(to_error)
    }
}

/// Returns the file and line of a byte offset, like `icelock.toml:12`.
pub fn place(source: &Source, offset: usize) -> String {
    let before = source.text().unwrap_or_default().bytes().take(offset);
    let line = before.filter(|byte| *byte == b'\n').count() + 1;
    format!("{}:{line}", source.name)
}

/// Rewords a parser's error for the user, and suggests the nearest word for a misspelt one.
fn explain(error: &toml::de::Error) -> Error {
    let message = error.message().trim();
    // serde puts words between backticks: first the one that it did not know, and then those that
    // it expected.
    let mut quoted = message.split('`').skip(1).step_by(2);
    let (kind, word) = match quoted.next() {
        Some(word) if message.starts_with("unknown field") => ("key", word),
        Some(word) if message.starts_with("unknown variant") => ("value", word),
        Some(word) if message.starts_with("missing field") => {
            return Error::invalid(format!("this section needs the key `{word}`")).hint("add it");
        }
        _ => {
            return Error::invalid(message)
                .hint("correct that line; text and durations go in quotes");
        }
    };
    Error::invalid(format!("unknown {kind} `{word}`")).hint(text::suggest(word, quoted))
}
