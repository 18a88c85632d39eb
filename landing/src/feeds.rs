use std::collections::BTreeMap;
use std::time::Duration;

use icelock_base::{Error, Result, text};
use icelock_contracts::{Column, ColumnType, Contract, Relationship};
use icelock_lakehouse::{Design, Labels};
use icelock_ledger::{Action, Commit, State};
use icelock_site::{Feed, Mode, Site, TableName};
use icelock_trust::Label;

use crate::Landing;
use crate::content::{Referenced, require_sound_queries};

/// Each feed's contract and table design, read once for a version of the configuration.
pub struct Feeds {
    plans: BTreeMap<String, FeedPlan>,
    /// For each table, the label of each classified column: the highest that any of its feeds gives it.
    pub classified: BTreeMap<TableName, BTreeMap<String, Label>>,
    /// For each table, its design, and the longest that one of its feeds may take between deliveries.
    pub designs: BTreeMap<TableName, (Design, Option<Duration>)>,
    /// As they are written. All the above still has any higher label of the table itself, until a change lowers that.
    pub wanted: BTreeMap<TableName, (Design, Labels)>,
    /// Like `classified`, by names that are no longer in use.
    pub once_classified: BTreeMap<TableName, BTreeMap<String, String>>,
    pub unplaced: Vec<(TableName, crate::Unplaced)>,
}

pub(crate) struct FeedPlan {
    pub table: TableName,
    pub contract: Contract,
    pub design: Design,
    /// For each of its relationships, the table and the columns that it refers to.
    pub targets: Vec<(TableName, Vec<String>)>,
}

impl Feeds {
    /// `last` has each table's last commit. A feed whose label is lower than its table's gets that one.
    pub fn load(site: &mut Site, last: &BTreeMap<TableName, Commit>) -> Result<Self> {
        let mut feeds = Self {
            plans: BTreeMap::new(),
            classified: BTreeMap::new(),
            designs: BTreeMap::new(),
            wanted: BTreeMap::new(),
            once_classified: BTreeMap::new(),
            unplaced: Vec::new(),
        };
        for (table, last) in last {
            let columns = last.classified.iter().map(|(column, label)| (column.clone(), site.labels.highest([label])));
            feeds.classified.insert(table.clone(), columns.collect());
            feeds.once_classified.insert(table.clone(), last.once_classified.clone());
            site.table_labels.insert(table.clone(), site.labels.highest([&last.label]));
        }
        let (mut contracts, mut written) = (Vec::new(), BTreeMap::new());
        for feed in site.feeds.values() {
            let contract = Contract::parse(&feed.contract, feed.object.as_deref())?;
            require_label_column(feed, &contract)?;
            if feed.mode == Mode::Upsert && contract.primary_key.is_empty() {
                return Err(Error::invalid(format!(
                    "icelock.toml: the feed {} upserts, and {} has no primary key",
                    feed.name, feed.contract.name
                ))
                .hint("mark the key's columns with `primaryKey: true`"));
            }
            let labels = written
                .entry(feed.table.clone())
                .or_insert(Labels { table: feed.label.clone(), columns: BTreeMap::new() });
            raise(labels, contract.classified(&site.labels)?);
            contracts.push(contract);
        }
        for (feed, contract) in site.feeds.values_mut().zip(contracts) {
            let (wanted, mut labels) = (&written[&feed.table], written[&feed.table].clone());
            labels.table =
                site.table_labels.get(&feed.table).into_iter().fold(labels.table, |label, stored| label.join(stored));
            raise(&mut labels, feeds.classified.get(&feed.table).cloned().unwrap_or_default());
            let as_written = Design::of_feed(feed, &contract, wanted)?;
            feeds.wanted.entry(feed.table.clone()).or_insert((as_written, wanted.clone()));

            let design = Design::of_feed(feed, &contract, &labels)
                .map_err(|error| error.hint("have the column's classification lowered first, then use it so"))?;
            let (_, frequency) = feeds.designs.entry(feed.table.clone()).or_insert((design.clone(), None));
            *frequency = contract.frequency.max(*frequency);
            feed.label = labels.table;
            feeds.classified.insert(feed.table.clone(), labels.columns);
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

    /// Each feed's, with its table.
    pub fn contracts(&self) -> impl Iterator<Item = (TableName, Contract)> {
        self.plans.values().map(|plan| (plan.table.clone(), plan.contract.clone()))
    }

    pub fn frequency(&self, feed: &str) -> Option<Duration> {
        self.plans.get(feed)?.contract.frequency
    }

    /// The design of the table that they all fill, unless two feeds call for different ones.
    pub fn design(&self, table: &TableName) -> Result<&Design> {
        let undeclared =
            || Error::invalid(format!("no feed fills {table}")).hint("declare its feed again in icelock.toml");
        let (design, _) = self.designs.get(table).ok_or_else(undeclared)?;
        match self.plans.iter().find(|(_, plan)| plan.table == *table && !plan.design.agrees_with(design)) {
            Some((feed, _)) => {
                Err(Error::invalid(format!("the feed {feed} no longer matches the other feeds of {table}"))
                    .hint("give them all the same columns and partition_by"))
            }
            None => Ok(design),
        }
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
        let [own_label, their_label] = [&feed.table, &target.table].map(|table| &self.wanted[table].1.table);
        if !own_label.covers(their_label) || site.feeds_of(&target.table).any(|other| !feed.label.covers(&other.label))
        {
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

fn raise(labels: &mut Labels, columns: impl IntoIterator<Item = (String, Label)>) {
    for (column, label) in columns {
        labels.columns.entry(column).and_modify(|highest| *highest = highest.join(&label)).or_insert(label);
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

    /// Why a table cannot take its feeds' deliveries yet. Staging never changes a schema, because all branches share it.
    pub(crate) fn awaited(&self, name: &TableName) -> Result<Option<String>> {
        let design = self.feeds.design(name)?;
        if design.evolution(&self.lakehouse.find_or_draft(name, design)?)?.is_empty() {
            return Ok(None);
        }
        Ok(Some(match self.ledger.read()?.changes(Action::Alter, Some(name))?.pop() {
            Some(change) if change.is_open() => {
                format!("waiting for {}, which changes {name} to match its feed", change.id)
            }
            Some(change) if change.state == State::Rejected => format!(
                "waiting for the contract and partition_by to match {name} again, since {} was rejected",
                change.id
            ),
            _ => format!("waiting for {name} to be changed to match its feed"),
        }))
    }

    /// Finds now what would otherwise hold up the next delivery: a rule's SQL that cannot run,
    /// or a contract that no change could bring its table to.
    pub fn validate(&self) -> Result<()> {
        for plan in self.feeds.plans.values() {
            let design = self.feeds.design(&plan.table)?;
            let table = self.lakehouse.find_or_draft(&plan.table, design)?;
            let evolution = design.evolution(&table)?;
            let table = if evolution.points.is_empty() { table } else { evolution.applied_to(&table)? };
            require_sound_queries(&plan.contract, &table, &|purpose| self.sql(purpose))?;
        }
        Ok(())
    }
}
