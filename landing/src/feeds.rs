use std::collections::BTreeMap;

use icelock_contracts::Contract;
use icelock_lakehouse::Design;
use icelock_site::{Site, TableName};
use icelock_trust::{Error, Label, Result};

use crate::Landing;
use crate::content::require_sound_queries;

/// Each feed's contract and table design, read once for a version of the configuration.
pub struct Feeds(BTreeMap<String, FeedPlan>);

pub(crate) struct FeedPlan {
    pub table: TableName,
    pub contract: Contract,
    pub design: Design,
    pub classified: BTreeMap<String, Label>,
}

impl Feeds {
    pub fn load(site: &Site) -> Result<Self> {
        let mut plans = BTreeMap::new();
        for feed in site.feeds.values() {
            let contract = Contract::parse(&feed.contract)?;
            let (design, classified) =
                (Design::of_feed(feed, &contract, &site.labels)?, contract.classified(&site.labels)?);
            plans.insert(feed.name.clone(), FeedPlan { table: feed.table.clone(), contract, design, classified });
        }
        Ok(Self(plans))
    }

    /// The label of each classified column of a table: the highest that any of its feeds gives it.
    pub fn classified(&self, table: &TableName) -> BTreeMap<String, Label> {
        let mut labels: BTreeMap<String, Label> = BTreeMap::new();
        for (column, label) in self.0.values().filter(|plan| plan.table == *table).flat_map(|plan| &plan.classified) {
            labels
                .entry(column.clone())
                .and_modify(|highest| *highest = highest.join(label))
                .or_insert_with(|| label.clone());
        }
        labels
    }

    pub(crate) fn plan(&self, feed: &str) -> Result<&FeedPlan> {
        self.0.get(feed).ok_or_else(|| Error::invalid(format!("the feed {feed} is not declared")))
    }
}

impl Landing<'_> {
    /// Finds now what would otherwise hold up the next delivery: a rule's SQL that cannot run,
    /// or a contract that no longer matches its table.
    pub fn rehearse(&self) -> Result<()> {
        for plan in self.feeds.0.values() {
            let table = self.lakehouse.find_or_draft(&plan.table, &plan.design)?;
            require_sound_queries(&plan.contract, &table, &|| self.sql())?;
        }
        Ok(())
    }
}
