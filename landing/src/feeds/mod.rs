//! What the configuration says about each feed, in the form that the checks need: its parsed
//! contract, the design of its table, its labels, and the tables that it refers to.

mod deferred;
mod links;
mod settings;

use std::collections::BTreeMap;
use std::time::Duration;

use icelock_base::{Error, LazyMap, Result};
use icelock_contracts::Contract;
use icelock_lakehouse::{Design, Labels, Table};
use icelock_ledger::{Action, Commit, Request, State};
use icelock_site::{Feed, FeedTable, Site, TableName};
use icelock_trust::Label;

use crate::content::{Linked, Links, require_sound_queries};
use crate::{Landing, UnresolvedClassification};

/// Each feed's contract and table design, read once for a version of the configuration.
///
/// A label that a table already has stays in force until a change lowers it, even if the
/// configuration now gives a lower one. Only `as_configured` shows the configuration's own labels.
#[derive(Default)]
pub struct Feeds {
    plans: BTreeMap<String, Vec<TablePlan>>,
    /// For each table, the label of each classified column: the highest that any of its feeds gives
    /// it.
    pub classified: LazyMap<TableName, BTreeMap<String, Label>>,
    /// For each table, its design, and the longest time that one of its feeds may take between
    /// deliveries.
    pub designs: LazyMap<TableName, (Design, Option<Duration>)>,
    /// For each table, its design and labels exactly as the configuration gives them.
    pub as_configured: BTreeMap<TableName, (Design, Labels)>,
    /// For each table, the labels of classified columns under names that are no longer in use.
    pub once_classified: LazyMap<TableName, BTreeMap<String, String>>,
    /// For each table, the classifications that could not be tied to a column.
    pub unresolved: LazyMap<TableName, Vec<UnresolvedClassification>>,
}

/// What is needed to check a feed's deliveries to one of its tables.
pub(crate) struct TablePlan {
    pub table: TableName,
    pub contract: Contract,
    pub design: Design,
    pub links: Links,
}

impl Feeds {
    /// Parses and validates every feed's contract. `last_commits` has each table's last commit. If
    /// a feed's label is lower than its table's, the feed gets the table's label in `site`.
    pub fn load(site: &mut Site, last_commits: &BTreeMap<TableName, Commit>) -> Result<Self> {
        let mut feeds = Self::load_without_links(site, last_commits)?;

        // Links come last, because one may lead to any feed's table.
        for feed in site.feeds.values() {
            let links = feeds
                .plans(&feed.name)?
                .iter()
                .map(|plan| feeds.resolve_links(site, feed, plan));
            let links = links.collect::<Result<Vec<_>>>()?;
            for (plan, links) in feeds
                .plans
                .entry(feed.name.clone())
                .or_default()
                .iter_mut()
                .zip(links)
            {
                plan.links = links;
            }
        }
        Ok(feeds)
    }

    /// Returns feeds that have only the labels which the tables already have.
    fn as_recorded(site: &mut Site, last_commits: &BTreeMap<TableName, Commit>) -> Self {
        let mut feeds = Self::default();
        for (table, commit) in last_commits {
            let columns = commit
                .classified
                .iter()
                .map(|(column, label)| (column.clone(), site.labels.highest([label])));
            feeds
                .classified
                .entry(table.clone())
                .insert_entry(columns.collect());
            feeds
                .once_classified
                .entry(table.clone())
                .insert_entry(commit.once_classified.clone());
            site.table_labels
                .insert(table.clone(), site.labels.highest([&commit.label]));
        }
        feeds
    }

    fn load_without_links(
        site: &mut Site,
        last_commits: &BTreeMap<TableName, Commit>,
    ) -> Result<Self> {
        let mut feeds = Self::as_recorded(site, last_commits);

        // Parse the contracts. A table's configured labels are the highest that any of its feeds
        // gives.
        let mut contracts = Vec::new();
        let mut configured_labels = BTreeMap::new();
        for feed in site.feeds.values() {
            let mut objects = Vec::new();
            for table in &feed.tables {
                let contract = Contract::parse(&feed.contract, table.object.as_deref())?;
                settings::require_fit(feed, table, &contract)?;
                let labels = configured_labels
                    .entry(table.name.clone())
                    .or_insert(Labels {
                        table: feed.label.clone(),
                        columns: BTreeMap::new(),
                    });
                raise_columns(labels, contract.classified(&site.labels)?);
                objects.push(contract);
            }
            contracts.push(objects);
        }

        for (feed, objects) in site.feeds.values_mut().zip(contracts) {
            let label = label_in_force(feed, &site.table_labels);
            for (table, contract) in feed.tables.iter().zip(objects) {
                feeds.add_plan(
                    feed,
                    table,
                    contract,
                    &configured_labels[&table.name],
                    &label,
                )?;
            }
            feed.label = label;
        }

        Ok(feeds)
    }

    /// Returns each feed's table and contract.
    pub fn contracts(&self) -> impl Iterator<Item = (TableName, Contract)> {
        self.plans
            .values()
            .flatten()
            .map(|plan| (plan.table.clone(), plan.contract.clone()))
    }

    /// Returns how often a feed's contract says that it delivers.
    pub fn frequency(&self, feed: &str) -> Option<Duration> {
        self.plans
            .get(feed)?
            .iter()
            .filter_map(|plan| plan.contract.frequency)
            .min()
    }

    /// Returns a table's design. Fails if no feed fills the table, or if two of its feeds call for
    /// different designs.
    pub fn design(&self, table: &TableName) -> Result<&Design> {
        let Some((design, _)) = self.designs.get(table) else {
            return Err(Error::invalid(format!("no feed fills {table}"))
                .hint("declare its feed again in icelock.toml"));
        };

        for (feed, plans) in &self.plans {
            if plans
                .iter()
                .any(|plan| plan.table == *table && !plan.design.agrees_with(design))
            {
                return Err(Error::invalid(format!(
                    "the feed {feed} no longer matches the other feeds of {table}"
                ))
                .hint("give them all the same columns, partition_by and format_version"));
            }
        }
        Ok(design)
    }

    /// Returns the plan of a request's feed for one table, if that feed still fills that table.
    pub(crate) fn plan_for(&self, request: &Request, table: &TableName) -> Option<&TablePlan> {
        self.plans
            .get(request.feed()?)?
            .iter()
            .find(|plan| plan.table == *table)
    }

    /// Returns a plan for each of a feed's tables, in their order.
    pub(crate) fn plans(&self, feed: &str) -> Result<&[TablePlan]> {
        self.plans
            .get(feed)
            .map(Vec::as_slice)
            .ok_or_else(|| Error::invalid(format!("the feed {feed} is not declared")))
    }

    /// Adds the plan for one of a feed's tables, without its links. `label` is the feed's label in
    /// force.
    fn add_plan(
        &mut self,
        feed: &Feed,
        table: &FeedTable,
        contract: Contract,
        configured: &Labels,
        label: &Label,
    ) -> Result<()> {
        let name = &table.name;
        let configured_design = Design::for_feed(feed, table, &contract, configured)?;
        self.as_configured
            .entry(name.clone())
            .or_insert((configured_design, configured.clone()));

        // The labels in force cover both the configured ones and those that the table already has.
        let mut labels = configured.clone();
        labels.table = labels.table.join(label);
        raise_columns(
            &mut labels,
            self.classified.get(name).cloned().unwrap_or_default(),
        );
        let design = Design::for_feed(feed, table, &contract, &labels).map_err(|error| {
            error.hint("have the column's classification lowered first, then use it so")
        })?;

        let (_, frequency) = self
            .designs
            .entry(name.clone())
            .or_insert((design.clone(), None));
        *frequency = contract.frequency.max(*frequency);
        *self.classified.entry(name.clone()).or_default() = labels.columns;
        let plan = TablePlan {
            table: name.clone(),
            contract,
            design,
            links: Links::default(),
        };
        self.plans.entry(feed.name.clone()).or_default().push(plan);
        Ok(())
    }
}

impl Landing<'_> {
    /// Finds now what would otherwise hold up the next delivery: a rule's SQL that cannot run, or a
    /// contract that no change could bring its table to.
    pub fn validate(&self) -> Result<()> {
        for feed in self.site.feeds.values() {
            let plans = self.feeds.plans(&feed.name)?;
            let tables = self.link_tables(
                feed,
                |name| self.table_as_designed(name),
                |table| table.rows(None),
            )?;
            for plan in plans {
                let linked = Linked {
                    links: &plan.links,
                    tables: &tables,
                };
                let table = self.table_as_designed(&plan.table)?;
                require_sound_queries(&plan.contract, &table, Some(linked), &|purpose| {
                    self.sql(purpose)
                })?;
            }
        }
        Ok(())
    }

    /// Returns a table as it will be once it has been changed to match its feeds.
    pub fn table_as_designed(&self, name: &TableName) -> Result<Table> {
        let design = self.feeds.design(name)?;
        let table = self.lakehouse.find_or_draft(name, design)?;
        let evolution = design.evolution(&table)?;
        if evolution.points.is_empty() {
            return Ok(table);
        }
        evolution.applied_to(&table)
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

/// Returns a feed's label, raised to those that its tables already have. A delivery may have the
/// feed's label in any of its tables, so all get the highest.
fn label_in_force(feed: &Feed, table_labels: &BTreeMap<TableName, Label>) -> Label {
    let stored = feed
        .table_names()
        .filter_map(|table| table_labels.get(table));
    stored.fold(feed.label.clone(), |highest, label| highest.join(label))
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
