//! Finding the tables that a contract's relationships and SQL rules refer to.

use std::collections::BTreeSet;

use icelock_base::{Error, Result, text};
use icelock_contracts::{Column, ColumnType, Relationship};
use icelock_lakehouse::{Rows, Table};
use icelock_ledger::Request;
use icelock_site::{Feed, Site, TableName};

use super::{Feeds, TablePlan};
use crate::Landing;
use crate::content::{LinkedTable, LinkedTables, Links, other_tables};

impl Feeds {
    pub(super) fn resolve_links(
        &self,
        site: &Site,
        feed: &Feed,
        plan: &TablePlan,
    ) -> Result<Links> {
        let mut links = Links::default();
        for relationship in &plan.contract.relationships {
            let target = self.resolve_relationship(site, feed, plan, relationship);
            links
                .targets
                .push(target.map_err(|error| error.at(&relationship.place))?);
        }
        for name in other_tables(&plan.contract)? {
            let place = format!(
                "{}: a SQL rule of {}",
                feed.contract.name, plan.contract.object
            );
            let table = self
                .resolve_table(site, feed, plan, &name)
                .map_err(|error| error.at(place))?
                .table
                .clone();
            links.queried.insert(name, table);
        }
        Ok(links)
    }

    /// Returns a request's tables, with each after those that it refers to, as far as cycles allow.
    pub(crate) fn referenced_first<'r>(&self, request: &'r Request) -> Vec<&'r TableName> {
        let mut remaining = Vec::from_iter(request.tables());
        let mut ordered = Vec::new();
        while !remaining.is_empty() {
            let is_ready = |table: &&TableName| {
                let mut targets = self
                    .plan_for(request, table)
                    .into_iter()
                    .flat_map(|plan| &plan.links.targets);
                !targets.any(|(target, _)| target != *table && remaining.contains(&target))
            };
            let next = remaining.iter().position(is_ready).unwrap_or(0);
            ordered.push(remaining.remove(next));
        }
        ordered
    }

    fn resolve_relationship(
        &self,
        site: &Site,
        feed: &Feed,
        plan: &TablePlan,
        relationship: &Relationship,
    ) -> Result<(TableName, Vec<String>)> {
        let target = self.resolve_table(site, feed, plan, &relationship.target)?;
        let mut columns = Vec::new();
        for (written, position) in relationship
            .target_columns
            .iter()
            .zip(&relationship.columns)
        {
            let referring = &plan.contract.columns[*position];
            columns.push(resolve_target_column(
                target,
                &relationship.target,
                written,
                referring,
            )?);
        }
        Ok((target.table.clone(), columns))
    }

    /// Finds the plan whose object or table is called `name`. If several are, the referring table
    /// itself is preferred, then one of the same feed, and then an object of the same contract.
    fn resolve_table(
        &self,
        site: &Site,
        feed: &Feed,
        from: &TablePlan,
        name: &str,
    ) -> Result<&TablePlan> {
        let has_name = |plan: &&TablePlan| {
            let full_name = plan.table.to_string();
            let mut names = plan
                .contract
                .object_names()
                .chain([full_name.as_str(), plan.table.name()]);
            names.any(|own| own.to_lowercase() == name.to_lowercase())
        };
        let mut candidates: Vec<&TablePlan> =
            self.plans.values().flatten().filter(has_name).collect();
        prefer(&mut candidates, |plan| plan.table == from.table);
        prefer(&mut candidates, |plan| feed.fills(&plan.table));
        prefer(&mut candidates, |plan| {
            plan.contract.source.name == feed.contract.name
        });
        match candidates.first() {
            Some(&first) if candidates.iter().all(|plan| plan.table == first.table) => {
                self.require_label_covers_target(site, feed, &first.table)?;
                Ok(first)
            }
            _ => Err(Error::invalid(format!(
                "this refers to {name}, which is not exactly one of this site's tables"
            ))
            .hint("declare a feed for that object, or name its table with its namespace")),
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
        let (_, feed_labels) = &self.as_configured[&feed.tables[0].name];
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
        .hint("raise the feed's label, or remove the relationship or the rule"))
    }
}

impl Landing<'_> {
    /// Returns the main of each table that a feed's contract refers to.
    pub(crate) fn linked_tables(&self, feed: &Feed) -> Result<LinkedTables> {
        let load = |name: &TableName| match self.lakehouse.find(name)? {
            Some(table) => Ok(table),
            None => self.lakehouse.find_or_draft(name, self.feeds.design(name)?),
        };
        self.link_tables(feed, load, |table| table.rows(table.main()))
    }

    pub(super) fn link_tables(
        &self,
        feed: &Feed,
        load: impl Fn(&TableName) -> Result<Table>,
        rows_of: impl Fn(&Table) -> Result<Rows>,
    ) -> Result<LinkedTables> {
        let plans = self.feeds.plans(&feed.name)?;
        let mut linked = LinkedTables::default();
        for name in BTreeSet::from_iter(plans.iter().flat_map(|plan| plan.links.tables())) {
            let table = load(name)?;
            let mut readable_columns = table.columns();
            readable_columns.retain(|column| {
                self.feeds
                    .labels_of(name, column)
                    .iter()
                    .all(|label| self.site.labels.covers(&feed.label, label))
            });
            linked.0.insert(
                name.clone(),
                LinkedTable {
                    rows: rows_of(&table)?,
                    readable_columns,
                    has_delivery: false,
                },
            );
        }
        Ok(linked)
    }
}

/// Keeps only the preferred candidates, unless there are none.
fn prefer(candidates: &mut Vec<&TablePlan>, is_preferred: impl Fn(&TablePlan) -> bool) {
    if candidates.iter().any(|plan| is_preferred(plan)) {
        candidates.retain(|plan| is_preferred(plan));
    }
}

/// Returns the name of the column of `target` whose name or id is `written`. Fails unless it can be
/// compared with the `referring` column. `target_name` is the target as the relationship writes it.
fn resolve_target_column(
    target: &TablePlan,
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
