//! Reads who may do what from an edit of the configuration that cannot be used as a whole.
//!
//! Each entry is read by itself, and one that cannot be read grants nothing.

use std::collections::BTreeMap;
use std::path::Path;

use icelock_base::{Error, Result};
use icelock_trust::{Label, LabelScheme, Person};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::{Spanned, Table, Value};

use crate::config_reader::{FindSource, Reader};
use crate::layout::SETTINGS;
use crate::{Agent, Exports, Quorum, ReaderList, Site, Source, TableName, settings_file as file};

/// A site with the people, signers, reviewers, labels and agents of an edit.
///
/// It has no person, feed, destination or agent that the original site lacked. But those that it
/// has may have gained rights, so the caller must still compare it with the original.
pub struct EditedAccess {
    pub site: Site,
    /// This is set if the entry of a feed or of one of its signers cannot be read, so that it is
    /// unknown whose deliveries to accept.
    pub has_unreadable_signers: bool,
    /// The tables of the feeds whose labels cannot be read.
    pub unlabelled: Vec<TableName>,
}

/// The settings of a feed, a destination or `[review]` that concern access.
#[derive(Deserialize, Default)]
#[serde(default)]
struct Channel {
    label: Option<String>,
    signers: Option<Vec<String>>,
    unsigned_folder: Option<String>,
    reviewers: Option<Vec<String>>,
    approvals: Option<u32>,
    personal_signatures: bool,
    raw_tables: bool,
}

impl Site {
    /// Takes the access settings from the files as they are now. Fails if the people cannot be read
    /// at all.
    pub fn with_access_on_disk(&self) -> Result<EditedAccess> {
        self.with_access(&|name| Source::read(self.layout.root(), Path::new(name)))
    }

    /// Takes the access settings from another version of the configuration, whose label scheme may
    /// differ from this one's.
    pub fn with_access_of(&self, other: &Self) -> Result<EditedAccess> {
        self.with_access(&|name| {
            other
                .sources
                .get(name)
                .cloned()
                .ok_or_else(|| Error::invalid(format!("{name} is gone")))
        })
    }

    fn with_access(&self, find: FindSource<'_>) -> Result<EditedAccess> {
        let settings = find(SETTINGS)?;
        let unreadable =
            || Error::invalid(format!("{SETTINGS} does not say who the site's people are"));
        let edit: Table =
            toml::from_str(settings.text()?).map_err(|cause| unreadable().caused_by(cause))?;
        let has_people_section = edit.get("people").is_some_and(Value::is_table);
        if !self.people.is_empty() && !has_people_section {
            return Err(unreadable());
        }

        let reader = Reader {
            layout: &self.layout,
            settings: &settings,
            find,
        };
        let mut edited = EditedAccess {
            site: self.clone(),
            has_unreadable_signers: false,
            unlabelled: Vec::new(),
        };
        edited.read_people(&reader, &edit);
        edited.read_readers(&edit);
        edited.read_feeds(&edit);
        edited.read_destinations(&edit);
        edited.read_agents(&edit);
        edited.read_site_settings(&edit);
        Ok(edited)
    }
}

impl EditedAccess {
    fn read_people(&mut self, reader: &Reader<'_>, edit: &Table) {
        let labels_changed = read_label_scheme(reader, edit).as_ref() != Some(&self.site.labels);

        for (name, before) in std::mem::take(&mut self.site.people) {
            let Some(written) = entry(edit, "people", &name) else {
                continue;
            };
            if let Some(person) = self.read_person(reader, written, &before, labels_changed) {
                self.site.people.insert(name, person);
            } else if self
                .site
                .feeds
                .values()
                .any(|feed| feed.signers.contains(&name))
            {
                self.has_unreadable_signers = true;
            }
        }
    }

    /// Reads one person's entry, or returns `None` if it is not valid.
    fn read_person(
        &self,
        reader: &Reader<'_>,
        written: &Value,
        before: &Person,
        labels_changed: bool,
    ) -> Option<Person> {
        let mut written: file::Person = parse_table(written)?;
        // A clearance that exists only in the edit's label scheme cannot be compared with the old
        // one, which stays.
        if labels_changed && self.site.labels.parse(written.clearance.get_ref()).is_err() {
            written.clearance = with_empty_span(before.clearance.to_string());
        }

        let name = with_empty_span(before.name.clone());
        reader
            .person(&self.site, &name, &written, &mut Vec::new())
            .ok()
    }

    fn read_feeds(&mut self, edit: &Table) {
        let mut feeds = BTreeMap::new();
        for (name, mut feed) in std::mem::take(&mut self.site.feeds) {
            let Some(written) = entry(edit, "feeds", &name) else {
                continue;
            };
            let channel = parse_table(written).unwrap_or_else(Channel::closed);
            channel.apply_to(&mut feed.quorum);

            match channel.parse_label(&self.site.labels) {
                Some(label) => feed.label = label,
                None => self.unlabelled.extend(feed.table_names().cloned()),
            }

            if channel.signers.is_none() && channel.unsigned_folder.is_none() {
                self.has_unreadable_signers = true;
            }
            feed.signers = channel.signers.unwrap_or_default();
            feed.unsigned_folder = channel.unsigned_folder;
            feeds.insert(name, feed);
        }
        self.site.feeds = feeds;
    }

    /// Adds the edit's `readers` to those in force, and takes the labels under `[tables]` from it.
    /// No one reads a table whose entry cannot be read.
    fn read_readers(&mut self, edit: &Table) {
        let site = &mut self.site;
        let list_of = |entries: &[Spanned<file::ReaderEntry>]| -> ReaderList {
            entries
                .iter()
                .map(|entry| entry.get_ref().name_and_filter())
                .collect()
        };

        for feed in site.feeds.values() {
            let Some(written) = entry(edit, "feeds", &feed.name) else {
                continue;
            };
            let Some(written) = parse_table::<file::Feed>(written) else {
                site.readers.extend(
                    feed.table_names()
                        .map(|table| (table.clone(), ReaderList::new())),
                );
                continue;
            };
            let name = Spanned::new(0..0, feed.name.clone());
            for (table, entries) in written.readers_by_table(&name) {
                if let Ok(table) = table.get_ref().parse() {
                    site.readers.push((table, list_of(entries)));
                }
            }
        }

        for (table, label) in &mut site.declared_tables {
            if let Some(written) = entry(edit, "tables", &table.to_string())
                && let Some(written) = parse_table::<file::Table>(written)
                && let Ok(edited_label) = site.labels.parse(written.label.get_ref())
            {
                *label = edited_label;
                site.readers.extend(
                    written
                        .readers
                        .map(|entries| (table.clone(), list_of(&entries))),
                );
            } else {
                site.readers.push((table.clone(), ReaderList::new()));
            }
        }
    }

    fn read_destinations(&mut self, edit: &Table) {
        let scheme = &self.site.labels;
        self.site.destinations.retain(|name, destination| {
            let Some(written) = entry(edit, "destinations", name) else {
                return false;
            };
            let Some(channel) = parse_table::<Channel>(written) else {
                return false;
            };
            let Some(label) = channel.parse_label(scheme) else {
                return false;
            };

            channel.apply_to(&mut destination.quorum);
            destination.raw_tables = channel.raw_tables;
            destination.label = label;
            true
        });
    }

    fn read_agents(&mut self, edit: &Table) {
        for name in std::mem::take(&mut self.site.agents).into_keys() {
            if let Some(agent) = entry(edit, "agents", &name).and_then(parse_table::<Agent>) {
                self.site.agents.insert(name, agent);
            }
        }
    }

    /// Reads `[review]`, `[exports]` and `warehouse_group`. Either section stays as it was if it
    /// cannot be read.
    fn read_site_settings(&mut self, edit: &Table) {
        if let Some(review) = edit.get("review").and_then(parse_table::<Channel>) {
            review.apply_to(&mut self.site.review.quorum);
        }

        let exports = match edit.get("exports") {
            Some(written) => parse_table(written),
            None => Some(Exports::default()),
        };
        if let Some(exports) = exports {
            self.site.exports = exports;
        }

        let group = entry(edit, "storage", "warehouse_group").and_then(Value::as_str);
        self.site.warehouse_group = group.map(str::to_owned);
    }
}

impl Channel {
    /// Returns the settings that stand in for an unreadable entry, under which no one may sign or
    /// review.
    fn closed() -> Self {
        Self {
            reviewers: Some(Vec::new()),
            ..Self::default()
        }
    }

    fn parse_label(&self, scheme: &LabelScheme) -> Option<Label> {
        scheme.parse(self.label.as_ref()?).ok()
    }

    fn apply_to(&self, quorum: &mut Quorum) {
        quorum.approvals = self.approvals.unwrap_or(quorum.approvals);
        quorum.reviewers.clone_from(&self.reviewers);
        quorum.personal_signatures = self.personal_signatures;
    }
}

fn entry<'a>(edit: &'a Table, section: &str, name: &str) -> Option<&'a Value> {
    edit.get(section)?.get(name)
}

fn read_label_scheme(reader: &Reader<'_>, edit: &Table) -> Option<LabelScheme> {
    let written: file::Labels = parse_table(edit.get("labels")?)?;
    reader.labels(&with_empty_span(written)).ok()
}

/// Deserialises a TOML table, or returns `None` if it does not fit `T`. The table is written out as
/// text and parsed again, because only a parsed document has the spans that the settings' types
/// keep for their errors.
fn parse_table<T: DeserializeOwned>(table: &Value) -> Option<T> {
    let text = toml::to_string(table.as_table()?).ok()?;
    toml::from_str(&text).ok()
}

/// Wraps a value that has no position in the file.
fn with_empty_span<T>(value: T) -> Spanned<T> {
    Spanned::new(0..0, value)
}
