//! The settings of a feed with `kind = "files"`, whose deliveries are kept as they are.

use std::path::PathBuf;

use icelock_base::{Result, text, word_enum};
use icelock_trust::CosignKey;

use super::FeedTable;
use crate::config_reader::Reader;
use crate::settings_file::{self as file, Text};
use crate::{FileType, Site, Source};

word_enum! {
    /// What a feed's deliveries bring.
    FeedKind { Tables = "tables", Files = "files" }
}

/// What a feed of files allows, and where its published files go.
#[derive(Debug, Clone)]
pub struct FileFeed {
    pub types: Vec<FileType>,
    /// The largest file, and the largest delivery, in bytes.
    pub max_file_size: Option<u64>,
    pub max_size: Option<u64>,
    /// What each delivery must include.
    pub requires: Vec<Companion>,
    /// Whether programs and scripts are expected, so that the rules which only recognise those do
    /// not apply.
    pub executables: bool,
    /// The public keys, one of which must have signed each file with cosign.
    pub cosign_keys: Vec<Source>,
    /// The folder in which published deliveries appear.
    pub folder: Option<PathBuf>,
    /// How many bytes of published deliveries new scan rules are tried on.
    pub max_trial_size: u64,
}

/// A file that each delivery must include.
#[derive(Debug, Clone, PartialEq)]
pub enum Companion {
    OfType(FileType),
    /// A name, in which `*` stands for any text.
    Named(String),
}

impl FileFeed {
    /// Returns the contract of the table that lists a feed's published files.
    pub fn listing_contract() -> Source {
        Source::new("the list of files", include_bytes!("files.yaml").as_slice())
    }

    /// Returns the types that a delivered file may have. What the feed requires is allowed too.
    pub fn allowed_types(&self) -> Vec<FileType> {
        let mut types = self.types.clone();
        for companion in &self.requires {
            if let Companion::OfType(kind) = companion {
                types.push(*kind);
            }
        }
        if !self.cosign_keys.is_empty() {
            types.push(FileType::Signature);
        }
        types.sort();
        types.dedup();
        types
    }

    pub fn brings(&self, kind: FileType) -> bool {
        self.allowed_types().contains(&kind)
    }
}

impl Companion {
    pub fn is_met_by(&self, name: &str, kind: FileType) -> bool {
        match self {
            Self::OfType(wanted) => kind == *wanted,
            Self::Named(pattern) => matches_pattern(&pattern.to_lowercase(), &name.to_lowercase()),
        }
    }
}

impl std::fmt::Display for Companion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::OfType(kind) => write!(f, "a file of the type {kind}"),
            Self::Named(pattern) => write!(f, "a file named {pattern}"),
        }
    }
}

fn matches_pattern(pattern: &str, name: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(mut rest) = name.strip_prefix(pieces.next().unwrap_or_default()) else {
        return false;
    };
    let Some(last) = pieces.next_back() else {
        return rest.is_empty();
    };
    for piece in pieces {
        let Some((_, after)) = rest.split_once(piece) else {
            return false;
        };
        rest = after;
    }
    rest.ends_with(last)
}

impl Reader<'_> {
    /// Reads the settings that only a feed of files has. Returns `None` for a feed of tables.
    pub(super) fn file_feed(
        &self,
        site: &Site,
        name: &Text,
        feed: &file::Feed,
    ) -> Result<Option<FileFeed>> {
        if feed.kind != Some(FeedKind::Files) {
            return match first_setting_for_files(feed) {
                Some(setting) => self.refuse(
                    name,
                    format!("`{setting}` is for a feed of files"),
                    "set `kind = \"files\"`, or remove it",
                ),
                None => Ok(None),
            };
        }
        if let Some(setting) = first_setting_for_tables(feed) {
            let problem = format!("a feed of files has no `{setting}`");
            return self.refuse(name, problem, "remove that setting");
        }
        let types = feed.types.clone().unwrap_or_default();
        if types.is_empty() {
            let hint = format!("list some of these: {}", text::list(FileType::ALL));
            return self.refuse(name, "a feed of files needs `types`".into(), hint);
        }

        let optional_size = |written: &Option<Text>| match written {
            Some(_) => self.size(written, 0).map(Some),
            None => Ok(None),
        };
        Ok(Some(FileFeed {
            executables: feed.executables == Some(true) || types.contains(&FileType::Executable),
            types,
            max_file_size: optional_size(&feed.max_file_size)?,
            max_size: optional_size(&feed.max_size)?,
            requires: Vec::from_iter(feed.requires.iter().flatten().map(
                |entry| match entry.parse() {
                    Ok(kind) => Companion::OfType(kind),
                    Err(_) => Companion::Named(entry.clone()),
                },
            )),
            cosign_keys: self.cosign_keys(&feed.cosign_keys)?,
            folder: self.published_folder(site, &feed.folder)?,
            max_trial_size: self.size(&feed.max_trial_size, 20 << 30)?,
        }))
    }

    /// Returns the table that lists a feed's files.
    pub(super) fn listing_table(&self, name: &Text, feed: &file::Feed) -> Result<FeedTable> {
        let written = &feed.only_table(name).unwrap_or_else(|| name.clone());
        Ok(FeedTable::appending(
            self.at(written, written.get_ref().parse())?,
        ))
    }

    fn cosign_keys(&self, paths: &Option<Vec<Text>>) -> Result<Vec<Source>> {
        let mut keys = Vec::new();
        for path in paths.iter().flatten() {
            let source = self.source(path)?;
            let parsed = CosignKey::parse(&source.content);
            self.at(path, parsed.map_err(|error| error.at(&source.name)))?;
            keys.push(source);
        }
        Ok(keys)
    }

    fn published_folder(&self, site: &Site, written: &Option<Text>) -> Result<Option<PathBuf>> {
        let Some(written) = written else {
            return Ok(None);
        };
        let path = self.external_path(written)?;
        let mut others = site.published_folders().chain([&site.inbox.path]);
        if others.any(|other| other.starts_with(&path) || path.starts_with(other)) {
            let problem = "this folder overlaps the inbox, or another feed's folder".to_owned();
            return self.refuse(written, problem, "give it a folder of its own");
        }
        Ok(Some(path))
    }
}

fn first_setting_for_files(feed: &file::Feed) -> Option<&'static str> {
    first_present([
        ("types", feed.types.is_some()),
        ("max_file_size", feed.max_file_size.is_some()),
        ("max_size", feed.max_size.is_some()),
        ("requires", feed.requires.is_some()),
        ("executables", feed.executables.is_some()),
        ("cosign_keys", feed.cosign_keys.is_some()),
        ("folder", feed.folder.is_some()),
        ("max_trial_size", feed.max_trial_size.is_some()),
    ])
}

fn first_setting_for_tables(feed: &file::Feed) -> Option<&'static str> {
    first_present([
        ("contract", feed.contract.is_some()),
        ("object", feed.object.is_some()),
        ("tables", feed.tables.is_some()),
        ("mode", feed.mode.is_some()),
        ("formats", feed.formats.is_some()),
        ("partition_by", !feed.partition_by.is_empty()),
        ("label_column", feed.label_column.is_some()),
        ("watermark", feed.watermark.is_some()),
        ("format_version", feed.format_version.is_some()),
        ("delete_files", feed.delete_files.is_some()),
        ("delete_when", feed.delete_when.is_some()),
        ("order_by", feed.order_by.is_some()),
        ("max_rejected_rows", feed.max_rejected_rows.is_some()),
        ("warn_removed", feed.warn_removed.is_some()),
        ("allow_repeats", feed.allow_repeats),
    ])
}

fn first_present<const N: usize>(settings: [(&'static str, bool); N]) -> Option<&'static str> {
    let (name, _) = settings.into_iter().find(|(_, is_present)| *is_present)?;
    Some(name)
}

#[cfg(test)]
mod tests {
    use super::matches_pattern;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, name, matches) in [
            ("license", "license", true),
            ("license", "license.txt", false),
            ("license*", "license.txt", true),
            ("*.md", "docs/readme.md", true),
            ("*.md", "readme.mdx", false),
            ("a*b*a", "aba", true),
            ("ab*ba", "aba", false),
        ] {
            assert_eq!(matches_pattern(pattern, name), matches, "{pattern} {name}");
        }
    }
}
