use std::collections::BTreeMap;
use std::time::Duration;

use icelock_contracts::{Column, ColumnType, Contract, Relationship};
use icelock_lakehouse::Design;
use icelock_site::{Feed, Site, TableName};
use icelock_trust::{Error, Label, Result, text};

use crate::Landing;
use crate::content::{Referenced, require_sound_queries};

/// Each feed's contract and table design, read once for a version of the configuration.
pub struct Feeds {
    plans: BTreeMap<String, FeedPlan>,
    /// For each table, the label of each classified column: the highest that any of its feeds gives it.
    pub classified: BTreeMap<TableName, BTreeMap<String, Label>>,
    /// For each table, its design, and the longest that one of its feeds may take between deliveries.
    pub designs: BTreeMap<TableName, (Design, Option<Duration>)>,
}

pub(crate) struct FeedPlan {
    pub table: TableName,
    pub contract: Contract,
    pub design: Design,
    /// For each of its relationships, the table and the columns that it refers to.
    targets: Vec<(TableName, Vec<String>)>,
}

impl Feeds {
    pub fn load(site: &Site) -> Result<Self> {
        let mut feeds = Self { plans: BTreeMap::new(), classified: BTreeMap::new(), designs: BTreeMap::new() };
        for feed in site.feeds.values() {
            let contract = Contract::parse(&feed.contract, feed.object.as_deref())?;
            require_label_column(feed, &contract)?;
            let labels = feeds.classified.entry(feed.table.clone()).or_default();
            for (column, label) in contract.classified(&site.labels)? {
                labels.entry(column).and_modify(|highest| *highest = highest.join(&label)).or_insert(label);
            }
            let design = Design::of_feed(feed, &contract, &site.labels)?;
            let (_, frequency) = feeds.designs.entry(feed.table.clone()).or_insert((design.clone(), None));
            *frequency = contract.frequency.max(*frequency);
            feeds.plans.insert(
                feed.name.clone(),
                FeedPlan { table: feed.table.clone(), contract, design, targets: Vec::new() },
            );
        }
        for feed in site.feeds.values() {
            let relationships = &feeds.plan(&feed.name)?.contract.relationships;
            let targets = relationships.iter().map(|relationship| {
                feeds.target(site, feed, relationship).map_err(|error| error.at(&relationship.place))
            });
            let targets = targets.collect::<Result<_>>()?;
            feeds.plans.entry(feed.name.clone()).and_modify(|plan| plan.targets = targets);
        }
        Ok(feeds)
    }

    pub fn frequency(&self, feed: &str) -> Option<Duration> {
        self.plans.get(feed)?.contract.frequency
    }

    pub(crate) fn plan(&self, feed: &str) -> Result<&FeedPlan> {
        self.plans.get(feed).ok_or_else(|| Error::invalid(format!("the feed {feed} is not declared")))
    }

    /// An object of the same contract comes first, then any feed's object or table of that name.
    fn target(&self, site: &Site, feed: &Feed, relationship: &Relationship) -> Result<(TableName, Vec<String>)> {
        let (own, name) = (&self.plan(&feed.name)?.contract, &relationship.target);
        let is_named = |plan: &&FeedPlan| {
            plan.contract.object == *name
                || plan.contract.object_aliases.contains(name)
                || plan.table.to_string() == *name
                || plan.table.name() == name
        };
        let mut named = Vec::from_iter(self.plans.values().filter(is_named));
        for is_nearer in [&(|plan: &FeedPlan| plan.table == feed.table) as &dyn Fn(&FeedPlan) -> bool, &|plan| {
            plan.contract.source.name == own.source.name
        }] {
            if named.iter().any(|plan| is_nearer(plan)) {
                named.retain(|plan| is_nearer(plan));
            }
        }
        let target =
            named.first().filter(|first| named.iter().all(|plan| plan.table == first.table)).ok_or_else(|| {
                Error::invalid(format!(
                    "this relationship refers to {name}, which is not exactly one of this site's tables"
                ))
                .hint("declare a feed for that object, or write namespace.table.column")
            })?;
        // Whether a row passes tells its sender whether the other table has that key.
        if site.feeds_of(&target.table).any(|other| !feed.label.covers(&other.label)) {
            return Err(Error::invalid(format!(
                "the label of the feed {} does not cover that of {}, which it refers to",
                feed.name, target.table
            ))
            .hint("raise the feed's label, or remove the relationship"));
        }
        let column = |(written, own): (&String, &Column)| {
            let columns = &target.contract.columns;
            let is_whole = |kind| matches!(kind, ColumnType::Int | ColumnType::Long);
            match target.contract.column(written).or(columns.iter().find(|column| column.id.as_ref() == Some(written)))
            {
                Some(other) if other.kind == own.kind || (is_whole(other.kind) && is_whole(own.kind)) => {
                    Ok(other.name.clone())
                }
                Some(other) => {
                    Err(Error::invalid(format!("{} is {}, and {name}.{written} is {}", own.name, own.kind, other.kind))
                        .hint("give both the same type"))
                }
                None => Err(Error::invalid(format!("{} has no column {written}", target.table))
                    .hint(text::suggest(written, columns.iter().map(|column| column.name.as_str())))),
            }
        };
        let pairs =
            relationship.target_columns.iter().zip(relationship.columns.iter().map(|position| &own.columns[*position]));
        Ok((target.table.clone(), pairs.map(column).collect::<Result<_>>()?))
    }
}

fn require_label_column(feed: &Feed, contract: &Contract) -> Result<()> {
    match &feed.label_column {
        Some(name) if contract.column(name).is_none_or(|column| column.kind != ColumnType::String) => {
            let strings = contract.columns.iter().filter(|column| column.kind == ColumnType::String);
            Err(Error::invalid(format!("icelock.toml: the label_column of the feed {} is {name:?}, and its contract has no such column of strings", feed.name))
                .hint(text::suggest(name, strings.map(|column| column.name.as_str()))))
        }
        _ => Ok(()),
    }
}

impl Landing<'_> {
    pub(crate) fn referenced(&self, plan: &FeedPlan) -> Result<Vec<Referenced>> {
        let load = |(name, columns): &(TableName, Vec<String>)| {
            let main = self.lakehouse.find(name)?.map(|table| table.rows(table.main())).transpose()?;
            Ok(Referenced { table: name.clone(), columns: columns.clone(), main })
        };
        plan.targets.iter().map(load).collect()
    }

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
