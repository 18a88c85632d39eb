//! The settings that say who may read a table's rows, and within what limits.

use std::collections::BTreeMap;
use std::time::Duration;

use icelock_base::Result;
use icelock_trust::{Label, Role};
use toml::Spanned;

use crate::config_reader::Reader;
use crate::settings_file::{self as file, ReaderEntry, Text};
use crate::{Site, TableName};

const MAX_ACCESS: Duration = Duration::from_secs(3600);
/// The engine cannot start with much less than this.
const MIN_MEMORY: u64 = 512 << 20;

/// One `readers` setting: the people whom it admits, each with their row filter if they have one.
pub type ReaderList = BTreeMap<String, Option<String>>;

/// The settings under `[reading]`.
#[derive(Debug, Clone)]
pub struct Reading {
    pub timeout: Duration,
    /// The memory that one query's process may take, in bytes.
    pub memory: u64,
    pub max_rows: u64,
    /// The number of queries that one server runs at once.
    pub queries: usize,
    /// The time for which a client's token, and an engine's access to files, lasts.
    pub access: Duration,
}

impl Site {
    /// Returns whether a table has an entry that says who may read it. When a feed is removed, its
    /// `readers` go with it, so its table stays closed until `[tables]` names it.
    pub fn is_offered_to_readers(&self, table: &TableName) -> bool {
        self.feeds_of(table).next().is_some() || self.declared_tables.contains_key(table)
    }

    /// Returns the row filters that apply to a person in a table, all of which a row must meet.
    /// Returns `None` if some `readers` setting for the table leaves the person out.
    pub fn row_filters(&self, table: &TableName, person: &str) -> Option<Vec<&str>> {
        let mut filters = Vec::new();
        for list in self.reader_lists(table) {
            filters.extend(list.get(person)?.as_deref());
        }
        filters.sort_unstable();
        filters.dedup();
        Some(filters)
    }

    /// Returns each `readers` setting that applies to a table.
    pub fn reader_lists<'a>(&'a self, table: &TableName) -> impl Iterator<Item = &'a ReaderList> {
        self.readers
            .iter()
            .filter(move |(name, _)| name == table)
            .map(|(_, list)| list)
    }
}

impl Reader<'_> {
    pub(crate) fn reading(&self, written: &file::Reading) -> Result<Reading> {
        let reading = Reading {
            timeout: self.duration(&written.timeout, Duration::from_secs(300))?,
            memory: self.size(&written.memory, 2 << 30)?,
            max_rows: written.max_rows.unwrap_or(1_000_000),
            queries: written.queries.map_or(2, usize::from),
            access: self.duration(&written.access, Duration::from_secs(900))?,
        };
        if let Some(access) = &written.access
            && reading.access > MAX_ACCESS
        {
            let problem = "an engine's access lasts an hour at most".to_owned();
            return self.refuse(access, problem, "give a shorter time; engines renew it");
        }
        if let Some(memory) = &written.memory
            && reading.memory < MIN_MEMORY
        {
            let problem = "no query can run in so little memory".to_owned();
            return self.refuse(memory, problem, "give it at least \"512MiB\"");
        }
        Ok(reading)
    }

    /// Reads a feed's `readers` for each of its tables. `site` has the people.
    pub(crate) fn feed_readers(
        &self,
        site: &Site,
        name: &Text,
        feed: &file::Feed,
    ) -> Result<Vec<(TableName, ReaderList)>> {
        let mut lists = Vec::new();
        for (table, entries) in feed.readers_by_table(name) {
            let name = self.at(&table, table.get_ref().parse())?;
            lists.push((name, self.reader_list(site, entries)?));
        }
        Ok(lists)
    }

    /// Reads one entry of `[tables]`. `site` has the people and the feeds.
    pub(crate) fn declared_table(
        &self,
        site: &Site,
        name: &Text,
        written: &file::Table,
    ) -> Result<(TableName, Label, Option<ReaderList>)> {
        let table: TableName = self.at(name, name.get_ref().parse())?;
        if let Some(feed) = site.feeds_of(&table).next() {
            let problem = format!("the feed {} fills {table}", feed.name);
            return self.refuse(name, problem, "set `label` and `readers` on that feed");
        }
        let readers = match &written.readers {
            Some(entries) => Some(self.reader_list(site, entries)?),
            None => None,
        };
        Ok((table, self.label(site, &written.label)?, readers))
    }

    fn reader_list(&self, site: &Site, entries: &[Spanned<ReaderEntry>]) -> Result<ReaderList> {
        let mut list = ReaderList::new();
        for entry in entries {
            let (name, filter) = entry.get_ref().name_and_filter();
            let written = Spanned::new(entry.span(), name.clone());
            self.people_with_role(site, &[written], Role::Reader)?;
            if list.insert(name.clone(), filter).is_some() {
                let problem = format!("{name} stands twice in `readers`");
                return self.refuse(entry, problem, "join their filters with OR or AND");
            }
        }
        Ok(list)
    }
}
