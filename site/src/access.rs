//! Reading who may do what out of an edit that cannot be used as a whole.
//!
//! Each entry is read by itself, and one that cannot be read grants nothing.

use std::collections::BTreeMap;
use std::path::Path;

use icelock_trust::{Error, Person, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::{Spanned, Table, Value};

use crate::config_reader::{Find, Reader};
use crate::layout::SETTINGS;
use crate::{Quorum, Site, Source, TableName, settings_file as file};

/// A site with the people, signers, reviewers, labels and agents of an edit. It has none that the site had not, but
/// those may have more than they had, so it must still be held against the site.
pub struct EditedAccess {
    pub site: Site,
    /// The entry of a feed or of one of its signers cannot be read, so no one can say whose deliveries are welcome.
    pub has_unreadable_signers: bool,
    /// The tables of the feeds whose labels cannot be read.
    pub unlabelled: Vec<TableName>,
}

/// What a feed, a destination or `[review]` says about access.
#[derive(Deserialize, Default)]
#[serde(default)]
struct Channel {
    label: Option<String>,
    signers: Option<Vec<String>>,
    reviewers: Option<Vec<String>>,
    approvals: Option<u32>,
    personal_signatures: bool,
    raw_tables: bool,
}

impl Site {
    /// From the files as they are now. It fails if the people cannot be read at all.
    pub fn with_access_on_disk(&self) -> Result<EditedAccess> {
        self.with_access(&|name| Source::read(self.layout.root(), Path::new(name)))
    }

    /// From another version, whose labels need not be this one's.
    pub fn with_access_of(&self, other: &Self) -> Result<EditedAccess> {
        self.with_access(&|name| {
            other.sources.get(name).cloned().ok_or_else(|| Error::invalid(format!("{name} is gone")))
        })
    }

    fn with_access(&self, find: Find<'_>) -> Result<EditedAccess> {
        let settings = find(SETTINGS)?;
        let unreadable = || Error::invalid(format!("{SETTINGS} does not say who the site's people are"));
        let edit: Table = toml::from_str(settings.text()?).map_err(|_| unreadable())?;
        if !self.people.is_empty() && !edit.get("people").is_some_and(Value::is_table) {
            return Err(unreadable());
        }
        let reader = Reader { layout: &self.layout, settings: &settings, find };
        let mut edited = EditedAccess { site: self.clone(), has_unreadable_signers: false, unlabelled: Vec::new() };
        edited.read_people(&reader, &edit);
        edited.read_feeds(&edit);
        edited.read_destinations(&edit);

        let site = &mut edited.site;
        let agents = site.agents.keys().filter_map(|name| Some((name.clone(), parsed(entry(&edit, "agents", name)?)?)));
        site.agents = agents.collect();
        if let Some(review) = edit.get("review").and_then(parsed::<Channel>) {
            review.apply_to(&mut site.review.quorum);
        }
        if let Some(exports) = edit.get("exports").map_or(Some(Default::default()), parsed) {
            site.exports = exports;
        }
        let group = entry(&edit, "storage", "warehouse_group").and_then(Value::as_str);
        site.warehouse_group = group.map(str::to_owned);
        Ok(edited)
    }
}

impl EditedAccess {
    fn read_people(&mut self, reader: &Reader<'_>, edit: &Table) {
        let scheme = edit.get("labels").and_then(parsed).and_then(|labels| reader.labels(&unplaced(labels)).ok());
        let has_other_labels = scheme.as_ref() != Some(&self.site.labels);
        for (name, before) in std::mem::take(&mut self.site.people) {
            let Some(written) = entry(edit, "people", &name) else { continue };
            match self.read_person(reader, written, &before, has_other_labels) {
                Some(person) => _ = self.site.people.insert(name, person),
                None => {
                    self.has_unreadable_signers |= self.site.feeds.values().any(|feed| feed.signers.contains(&name))
                }
            }
        }
    }

    fn read_person(
        &self,
        reader: &Reader<'_>,
        written: &Value,
        before: &Person,
        has_other_labels: bool,
    ) -> Option<Person> {
        let mut written: file::Person = parsed(written)?;
        // A clearance in other words than ours cannot be compared with the one before.
        if has_other_labels && self.site.labels.parse(written.clearance.get_ref()).is_err() {
            written.clearance = unplaced(before.clearance.to_string());
        }
        reader.person(&self.site, &unplaced(before.name.clone()), &written, &mut Vec::new()).ok()
    }

    fn read_feeds(&mut self, edit: &Table) {
        let mut feeds = BTreeMap::new();
        for (name, mut feed) in std::mem::take(&mut self.site.feeds) {
            let Some(written) = entry(edit, "feeds", &name) else { continue };
            let channel = parsed(written).unwrap_or_else(Channel::closed);
            channel.apply_to(&mut feed.quorum);
            match channel.label.and_then(|label| self.site.labels.parse(&label).ok()) {
                Some(label) => feed.label = label,
                None => self.unlabelled.push(feed.table.clone()),
            }
            self.has_unreadable_signers |= channel.signers.is_none();
            feed.signers = channel.signers.unwrap_or_default();
            feeds.insert(name, feed);
        }
        self.site.feeds = feeds;
    }

    fn read_destinations(&mut self, edit: &Table) {
        let scheme = &self.site.labels;
        self.site.destinations.retain(|name, destination| {
            let Some(channel) = entry(edit, "destinations", name).and_then(parsed::<Channel>) else { return false };
            channel.apply_to(&mut destination.quorum);
            destination.raw_tables = channel.raw_tables;
            let Some(label) = channel.label.and_then(|label| scheme.parse(&label).ok()) else { return false };
            destination.label = label;
            true
        });
    }
}

impl Channel {
    fn closed() -> Self {
        Self { reviewers: Some(Vec::new()), ..Self::default() }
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

/// By way of text, because only a document has the places that the settings' types keep for their errors.
fn parsed<T: DeserializeOwned>(table: &Value) -> Option<T> {
    toml::from_str(&toml::to_string(table.as_table()?).ok()?).ok()
}

fn unplaced<T>(value: T) -> Spanned<T> {
    Spanned::new(0..0, value)
}
