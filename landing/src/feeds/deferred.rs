//! The feeds as a listing needs them. It shows few values, so a table's contracts are parsed only
//! when one of its classifications is asked for, and a site with many feeds is listed as quickly as
//! a small one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use icelock_base::{LazyMap, Result};
use icelock_lakehouse::Lakehouse;
use icelock_ledger::Commit;
use icelock_site::{Feed, Site, TableName};

use super::Feeds;

/// Stands for all the columns of a table whose contract cannot be read.
const ANY_COLUMN: &str = "*";

impl Feeds {
    /// Works like [`Self::load`] followed by [`Self::apply_raised_classifications`]. The result has
    /// no plans, so no delivery can be checked with it.
    pub fn defer(
        site: &mut Site,
        last_commits: BTreeMap<TableName, Commit>,
        lakehouse: &Lakehouse,
    ) -> Self {
        let shared = Arc::new((site.clone(), last_commits, lakehouse.clone()));
        let mut feeds = Self::as_recorded(site, &shared.1);
        let table_labels = &site.table_labels;
        for feed in site.feeds.values_mut() {
            feed.label = super::label_in_force(feed, table_labels);
        }

        let tables = BTreeSet::from_iter(site.feeds.values().flat_map(Feed::table_names));
        for table in tables {
            let shared = shared.clone();
            let name = table.clone();
            let of_table = Arc::new(LazyLock::new(move || {
                let (site, last_commits, lakehouse) = &*shared;
                Self::load_table(site, &name, last_commits, lakehouse)
                    .unwrap_or_else(|_| Self::masking(site, &name))
            }));

            defer_to(&mut feeds.classified, table, &of_table, |feeds| {
                &feeds.classified
            });
            defer_to(&mut feeds.once_classified, table, &of_table, |feeds| {
                &feeds.once_classified
            });
            defer_to(&mut feeds.unresolved, table, &of_table, |feeds| {
                &feeds.unresolved
            });
            defer_to(&mut feeds.designs, table, &of_table, |feeds| &feeds.designs);
        }
        feeds
    }

    /// Loads the feeds that fill one table.
    fn load_table(
        site: &Site,
        table: &TableName,
        last_commits: &BTreeMap<TableName, Commit>,
        lakehouse: &Lakehouse,
    ) -> Result<Self> {
        let mut site = site.clone();
        site.feeds.retain(|_, feed| feed.fills(table));
        let mut feeds = Self::load_without_links(&mut site, last_commits)?;
        feeds.apply_raised_classifications(&site, Vec::new(), last_commits, lakehouse)?;
        Ok(feeds)
    }

    /// Returns feeds under which all of a table's values have the highest label.
    fn masking(site: &Site, table: &TableName) -> Self {
        let mut feeds = Self::default();
        feeds.mask_all_columns(site, table);
        let top = site.labels.top().join(&site.highest_feed_label());
        let columns = feeds.classified.entry(table.clone()).or_default();
        columns.insert(ANY_COLUMN.to_owned(), top);
        feeds
    }
}

/// Has `map` take a table's value, when it is first needed, from the same map of `loaded`.
fn defer_to<V: Clone + 'static>(
    map: &mut LazyMap<TableName, V>,
    table: &TableName,
    loaded: &Arc<LazyLock<Feeds, impl FnOnce() -> Feeds + Send + 'static>>,
    same_map: fn(&Feeds) -> &LazyMap<TableName, V>,
) {
    let loaded = loaded.clone();
    let name = table.clone();
    map.defer(table.clone(), move || same_map(&loaded).get(&name).cloned());
}
