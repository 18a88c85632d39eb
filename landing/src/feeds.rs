use std::collections::BTreeMap;
use std::time::Duration;

use icelock_contracts::Contract;
use icelock_lakehouse::Design;
use icelock_site::{Site, TableName};
use icelock_trust::{Error, Label, Result};

use crate::Landing;
use crate::content::require_sound_queries;

/// Each feed's contract and table design, read once for a version of the configuration.
pub struct Feeds {
    plans: BTreeMap<String, FeedPlan>,
    /// For each table, the label of each classified column: the highest that any of its feeds gives it.
    pub classified: BTreeMap<TableName, BTreeMap<String, Label>>,
}

pub(crate) struct FeedPlan {
    pub table: TableName,
    pub contract: Contract,
    pub design: Design,
}

impl Feeds {
    pub fn load(site: &Site) -> Result<Self> {
        let mut feeds = Self { plans: BTreeMap::new(), classified: BTreeMap::new() };
        for feed in site.feeds.values() {
            let contract = Contract::parse(&feed.contract)?;
            let labels = feeds.classified.entry(feed.table.clone()).or_default();
            for (column, label) in contract.classified(&site.labels)? {
                labels.entry(column).and_modify(|highest| *highest = highest.join(&label)).or_insert(label);
            }
            let design = Design::of_feed(feed, &contract, &site.labels)?;
            feeds.plans.insert(feed.name.clone(), FeedPlan { table: feed.table.clone(), contract, design });
        }
        Ok(feeds)
    }

    pub fn frequency(&self, feed: &str) -> Option<Duration> {
        self.plans.get(feed)?.contract.frequency
    }

    /// The columns that a table's feeds give it.
    pub fn columns(&self, table: &TableName) -> Vec<String> {
        self.plans.values().filter(|plan| plan.table == *table).flat_map(|plan| plan.design.columns()).collect()
    }

    pub(crate) fn plan(&self, feed: &str) -> Result<&FeedPlan> {
        self.plans.get(feed).ok_or_else(|| Error::invalid(format!("the feed {feed} is not declared")))
    }
}

impl Landing<'_> {
    /// Finds now what would otherwise hold up the next delivery: a rule's SQL that cannot run,
    /// or a contract that no longer matches its table.
    pub fn rehearse(&self) -> Result<()> {
        for plan in self.feeds.plans.values() {
            let table = self.lakehouse.find_or_draft(&plan.table, &plan.design)?;
            require_sound_queries(&plan.contract, &table, &|| self.sql())?;
        }
        Ok(())
    }
}
