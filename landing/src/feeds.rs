//! What the configuration says about each feed, in the form that the checks need: its parsed
//! contract, the design of its table, its labels, and the tables that it refers to.

use std::collections::BTreeMap;
use std::time::Duration;

use icelock_base::{Error, Result, text};
use icelock_contracts::{Column, ColumnType, Contract, Relationship};
use icelock_lakehouse::{Design, Labels};
use icelock_ledger::{Action, Commit, State};
use icelock_site::{Feed, Mode, Site, TableName};
use icelock_trust::Label;

use crate::content::{Referenced, require_sound_queries};
use crate::{Landing, UnresolvedClassification};

/// Each feed's contract and table design, read once for a version of the configuration.
///
/// A label that a table already has stays in force until a change lowers it, even if the
/// configuration now gives a lower one. Only `as_configured` shows the configuration's own labels.
pub struct Feeds {
    plans: BTreeMap<String, FeedPlan>,
    /// For each table, the label of each classified column: the highest that any of its feeds gives
    /// it.
    pub classified: BTreeMap<TableName, BTreeMap<String, Label>>,
    /// For each table, its design, and the longest time that one of its feeds may take between
    /// deliveries.
    pub designs: BTreeMap<TableName, (Design, Option<Duration>)>,
    /// For each table, its design and labels exactly as the configuration gives them.
    pub as_configured: BTreeMap<TableName, (Design, Labels)>,
    /// For each table, the labels of classified columns under names that are no longer in use.
    pub once_classified: BTreeMap<TableName, BTreeMap<String, String>>,
    /// The classifications that could not be tied to a column, each with its table.
    pub unresolved: Vec<(TableName, UnresolvedClassification)>,
}

/// What is needed to check one feed's deliveries.
pub(crate) struct FeedPlan {
    pub table: TableName,
    pub contract: Contract,
    pub design: Design,
    /// For each of the contract's relationships, the table and the columns that it refers to.
    pub targets: Vec<(TableName, Vec<String>)>,
}

impl Feeds {
    /// Parses and validates every feed's contract. `last_commits` has each table's last commit. If
    /// a feed's label is lower than its table's, the feed gets the table's label in `site`.
    pub fn load(site: &mut Site, last_commits: &BTreeMap<TableName, Commit>) -> Result<Self> {
        let mut feeds = Self {
            plans: BTreeMap::new(),
            classified: BTreeMap::new(),
            designs: BTreeMap::new(),
            as_configured: BTreeMap::new(),
            once_classified: BTreeMap::new(),
            unresolved: Vec::new(),
        };

        // Begin with the labels that the tables already have.
        for (table, commit) in last_commits {
            let columns = commit
                .classified
                .iter()
                .map(|(column, label)| (column.clone(), site.labels.highest([label])));
            feeds.classified.insert(table.clone(), columns.collect());
            feeds
                .once_classified
                .insert(table.clone(), commit.once_classified.clone());
            site.table_labels
                .insert(table.clone(), site.labels.highest([&commit.label]));
        }

        // Parse the contracts. A table's configured labels are the highest that any of its feeds
        // gives.
        let mut contracts = Vec::new();
        let mut configured_labels = BTreeMap::new();
        for feed in site.feeds.values() {
            let contract = Contract::parse(&feed.contract, feed.object.as_deref())?;
            require_label_column(feed, &contract)?;
            require_key_for_upserts(feed, &contract)?;

            let labels = configured_labels
                .entry(feed.table.clone())
                .or_insert(Labels {
                    table: feed.label.clone(),
                    columns: BTreeMap::new(),
                });
            raise_columns(labels, contract.classified(&site.labels)?);
            contracts.push(contract);
        }

        for (feed, contract) in site.feeds.values_mut().zip(contracts) {
            let configured = &configured_labels[&feed.table];
            let stored_label = site.table_labels.get(&feed.table);
            feeds.add_plan(feed, contract, configured, stored_label)?;
        }

        // Relationships come last, because one may refer to any feed's table.
        for feed in site.feeds.values() {
            let targets = feeds.resolve_relationships(site, feed)?;
            if let Some(plan) = feeds.plans.get_mut(&feed.name) {
                plan.targets = targets;
            }
        }
        Ok(feeds)
    }

    /// Returns each feed's table and contract.
    pub fn contracts(&self) -> impl Iterator<Item = (TableName, Contract)> {
        self.plans
            .values()
            .map(|plan| (plan.table.clone(), plan.contract.clone()))
    }

    /// Returns how often a feed's contract says that it delivers.
    pub fn frequency(&self, feed: &str) -> Option<Duration> {
        self.plans.get(feed)?.contract.frequency
    }

    /// Returns a table's design. Fails if no feed fills the table, or if two of its feeds call for
    /// different designs.
    pub fn design(&self, table: &TableName) -> Result<&Design> {
        let Some((design, _)) = self.designs.get(table) else {
            return Err(Error::invalid(format!("no feed fills {table}"))
                .hint("declare its feed again in icelock.toml"));
        };

        for (feed, plan) in &self.plans {
            if plan.table == *table && !plan.design.agrees_with(design) {
                return Err(Error::invalid(format!(
                    "the feed {feed} no longer matches the other feeds of {table}"
                ))
                .hint("give them all the same columns and partition_by"));
            }
        }
        Ok(design)
    }

    pub(crate) fn plan(&self, feed: &str) -> Result<&FeedPlan> {
        self.plans
            .get(feed)
            .ok_or_else(|| Error::invalid(format!("the feed {feed} is not declared")))
    }

    /// Adds a feed's plan, without the targets of its relationships, and raises the feed's label to
    /// `stored_label`.
    fn add_plan(
        &mut self,
        feed: &mut Feed,
        contract: Contract,
        configured: &Labels,
        stored_label: Option<&Label>,
    ) -> Result<()> {
        let configured_design = Design::for_feed(feed, &contract, configured)?;
        self.as_configured
            .entry(feed.table.clone())
            .or_insert((configured_design, configured.clone()));

        // The labels in force cover both the configured ones and those that the table already has.
        let mut labels = configured.clone();
        if let Some(stored_label) = stored_label {
            labels.table = labels.table.join(stored_label);
        }
        raise_columns(
            &mut labels,
            self.classified
                .get(&feed.table)
                .cloned()
                .unwrap_or_default(),
        );

        let design = Design::for_feed(feed, &contract, &labels).map_err(|error| {
            error.hint("have the column's classification lowered first, then use it so")
        })?;
        let (_, frequency) = self
            .designs
            .entry(feed.table.clone())
            .or_insert((design.clone(), None));
        *frequency = contract.frequency.max(*frequency);

        feed.label = labels.table;
        self.classified.insert(feed.table.clone(), labels.columns);
        let plan = FeedPlan {
            table: feed.table.clone(),
            contract,
            design,
            targets: Vec::new(),
        };
        self.plans.insert(feed.name.clone(), plan);
        Ok(())
    }

    /// Returns the table and the columns that each of a feed's relationships refers to.
    fn resolve_relationships(
        &self,
        site: &Site,
        feed: &Feed,
    ) -> Result<Vec<(TableName, Vec<String>)>> {
        let contract = &self.plan(&feed.name)?.contract;
        let mut targets = Vec::new();
        for relationship in &contract.relationships {
            let target = self.resolve_relationship(site, feed, contract, relationship);
            targets.push(target.map_err(|error| error.at(&relationship.place))?);
        }
        Ok(targets)
    }

    fn resolve_relationship(
        &self,
        site: &Site,
        feed: &Feed,
        contract: &Contract,
        relationship: &Relationship,
    ) -> Result<(TableName, Vec<String>)> {
        let target = self.find_target(feed, contract, &relationship.target)?;
        self.require_label_covers_target(site, feed, &target.table)?;

        let mut columns = Vec::new();
        for (written, position) in relationship
            .target_columns
            .iter()
            .zip(&relationship.columns)
        {
            let referring = &contract.columns[*position];
            columns.push(resolve_target_column(
                target,
                &relationship.target,
                written,
                referring,
            )?);
        }
        Ok((target.table.clone(), columns))
    }

    /// Finds the feed whose object or table is called `name`. If several are, the feed's own table
    /// is preferred, and then an object of the same contract.
    fn find_target(&self, feed: &Feed, contract: &Contract, name: &str) -> Result<&FeedPlan> {
        let has_name = |plan: &&FeedPlan| {
            plan.contract.object == name
                || plan
                    .contract
                    .object_aliases
                    .iter()
                    .any(|alias| alias == name)
                || plan.table.to_string() == name
                || plan.table.name() == name
        };
        let mut candidates: Vec<&FeedPlan> = self.plans.values().filter(has_name).collect();
        prefer(&mut candidates, |plan| plan.table == feed.table);
        prefer(&mut candidates, |plan| {
            plan.contract.source.name == contract.source.name
        });

        match candidates.first() {
            Some(&first) if candidates.iter().all(|plan| plan.table == first.table) => Ok(first),
            _ => Err(Error::invalid(format!(
                "this relationship refers to {name}, which is not exactly one of this site's tables"
            ))
            .hint("declare a feed for that object, or write namespace.table.column")),
        }
    }

    /// Fails unless a feed's label covers that of a table which it refers to, both as configured
    /// and as in force. The reason is that whether a row passes tells its sender whether the other
    /// table has that key.
    fn require_label_covers_target(
        &self,
        site: &Site,
        feed: &Feed,
        target: &TableName,
    ) -> Result<()> {
        let (_, feed_labels) = &self.as_configured[&feed.table];
        let (_, target_labels) = &self.as_configured[target];
        if feed_labels.table.covers(&target_labels.table)
            && site
                .feeds_of(target)
                .all(|other| feed.label.covers(&other.label))
        {
            return Ok(());
        }

        Err(Error::invalid(format!(
            "the label of the feed {} does not cover that of {target}, which it refers to",
            feed.name
        ))
        .hint("raise the feed's label, or remove the relationship"))
    }
}

impl Landing<'_> {
    /// Finds now what would otherwise hold up the next delivery: a rule's SQL that cannot run, or a
    /// contract that no change could bring its table to.
    pub fn validate(&self) -> Result<()> {
        for plan in self.feeds.plans.values() {
            let design = self.feeds.design(&plan.table)?;
            let mut table = self.lakehouse.find_or_draft(&plan.table, design)?;

            let evolution = design.evolution(&table)?;
            if !evolution.points.is_empty() {
                table = evolution.applied_to(&table)?;
            }
            require_sound_queries(&plan.contract, &table, &|purpose| self.sql(purpose))?;
        }
        Ok(())
    }

    /// Returns the other end of each of a feed's relationships, with the rows that its main has
    /// now.
    pub(crate) fn referenced_tables(&self, plan: &FeedPlan) -> Result<Vec<Referenced>> {
        let mut referenced = Vec::new();
        for (name, columns) in &plan.targets {
            let main = match self.lakehouse.find(name)? {
                Some(table) => Some(table.rows(table.main())?),
                None => None,
            };
            referenced.push(Referenced {
                table: name.clone(),
                columns: columns.clone(),
                main,
            });
        }
        Ok(referenced)
    }

    /// Returns what deliveries must wait for, if a table does not match its feeds' design yet.
    /// Staging never changes a schema, because all branches share it.
    pub(crate) fn why_table_must_change(&self, name: &TableName) -> Result<Option<String>> {
        let design = self.feeds.design(name)?;
        let table = self.lakehouse.find_or_draft(name, design)?;
        if design.evolution(&table)?.is_empty() {
            return Ok(None);
        }

        let last_change = self
            .ledger
            .read()?
            .changes(Action::Alter, Some(name))?
            .pop();
        let reason = match last_change {
            Some(change) if change.is_open() => {
                format!(
                    "waiting for {}, which changes {name} to match its feed",
                    change.id
                )
            }
            Some(change) if change.state == State::Rejected => format!(
                "waiting for the contract and partition_by to match {name} again, since {} was \
                 rejected",
                change.id
            ),
            _ => format!("waiting for {name} to be changed to match its feed"),
        };
        Ok(Some(reason))
    }
}

/// Keeps only the preferred candidates, unless there are none.
fn prefer(candidates: &mut Vec<&FeedPlan>, is_preferred: impl Fn(&FeedPlan) -> bool) {
    if candidates.iter().any(|plan| is_preferred(plan)) {
        candidates.retain(|plan| is_preferred(plan));
    }
}

/// Returns the name of the column of `target` whose name or id is `written`. Fails unless it can be
/// compared with the `referring` column. `target_name` is the target as the relationship writes it.
fn resolve_target_column(
    target: &FeedPlan,
    target_name: &str,
    written: &str,
    referring: &Column,
) -> Result<String> {
    let columns = &target.contract.columns;
    let by_id = columns
        .iter()
        .find(|column| column.id.as_deref() == Some(written));
    let Some(column) = target.contract.column(written).or(by_id) else {
        return Err(
            Error::invalid(format!("{} has no column {written}", target.table)).hint(
                text::suggest(written, columns.iter().map(|column| column.name.as_str())),
            ),
        );
    };

    let is_integer = |kind| matches!(kind, ColumnType::Int | ColumnType::Long);
    if column.kind == referring.kind || (is_integer(column.kind) && is_integer(referring.kind)) {
        return Ok(column.name.clone());
    }

    let message = format!(
        "{} is {}, and {target_name}.{written} is {}",
        referring.name, referring.kind, column.kind
    );
    Err(Error::invalid(message).hint("give both the same type"))
}

/// Raises the labels of columns so that they cover the given ones.
fn raise_columns(labels: &mut Labels, columns: impl IntoIterator<Item = (String, Label)>) {
    for (column, label) in columns {
        labels
            .columns
            .entry(column)
            .and_modify(|highest| *highest = highest.join(&label))
            .or_insert(label);
    }
}

/// Fails if the feed names a `label_column` that is not one of its contract's columns of strings.
fn require_label_column(feed: &Feed, contract: &Contract) -> Result<()> {
    let Some(name) = &feed.label_column else {
        return Ok(());
    };
    if contract
        .column(name)
        .is_some_and(|column| column.kind == ColumnType::String)
    {
        return Ok(());
    }

    let message = format!(
        "icelock.toml: the label_column of the feed {} is {name:?}, and its contract has no such \
         column of strings",
        feed.name
    );
    let strings = contract
        .columns
        .iter()
        .filter(|column| column.kind == ColumnType::String);
    Err(Error::invalid(message).hint(text::suggest(
        name,
        strings.map(|column| column.name.as_str()),
    )))
}

fn require_key_for_upserts(feed: &Feed, contract: &Contract) -> Result<()> {
    if feed.mode == Mode::Upsert && contract.primary_key.is_empty() {
        let message = format!(
            "icelock.toml: the feed {} upserts, and {} has no primary key",
            feed.name, feed.contract.name
        );
        return Err(Error::invalid(message).hint("mark the key's columns with `primaryKey: true`"));
    }
    Ok(())
}
