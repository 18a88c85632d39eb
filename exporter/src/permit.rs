//! Whether a query may be asked at all. What is refused here makes no request.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use icelock_base::{Error, Result, text};
use icelock_lakehouse::Table;
use icelock_site::{Destination, TableName};
use icelock_trust::{Label, Person};

use crate::bind::{Binder, Read};
use crate::inquiry::{Condition, Inquiry};
use crate::metrics::{Dimension, Metric, MetricFile};
use crate::{Exporter, Filter, Format, Freshness};

const MOST_TOTALLED: usize = 4;

/// As it was typed.
#[derive(Default)]
pub struct Query {
    pub metrics: Vec<String>,
    pub dimensions: Vec<String>,
    pub filters: Vec<Filter>,
    pub totals: bool,
    /// A hold, or a snapshot's id.
    pub as_of: Option<String>,
}

pub struct Ask {
    pub query: Query,
    pub destination: String,
    pub purpose: String,
    pub format: Format,
}

/// A query of declared things, whose label both the requester and the destination cover.
pub struct Permitted<'a>(Plan<'a>);

pub(crate) struct Plan<'a> {
    pub requester: &'a Person,
    pub query: &'a Query,
    /// `None` for an answer that stays inside.
    pub destination: Option<&'a Destination>,
    pub file: &'a MetricFile,
    pub table: Table,
    /// Of its table, and then of each joined one.
    pub sources: Vec<Freshness>,
    pub label: Label,
    pub reads: Vec<Read>,
    pub dimensions: Vec<Dimension>,
    /// Those that it only filters on.
    pub filtered: Vec<Dimension>,
    pub metrics: Vec<Metric>,
    pub inquiry: Inquiry,
    /// As [`Binder::left_out`].
    pub left_out: Vec<(String, String)>,
    /// How many entries the ledger had before the snapshots were chosen.
    pub ledger_size: u64,
}

impl<'a> Exporter<'a> {
    /// The caller has checked the requester's role.
    pub fn permit(&self, requester: &'a Person, query: &'a Query, destination: Option<&str>) -> Result<Permitted<'a>> {
        let covers = |label: &str| self.site.labels.covers(&requester.clearance, label);
        let (file, metrics) = self.metrics.find(&query.metrics, &covers, &|| self.listed_metrics(&covers))?;
        let listed = || self.listed_dimensions(file, &covers);
        let declared = |names: Vec<&String>| {
            names.into_iter().map(|name| file.dimension(name, &covers, &listed).cloned()).collect::<Result<Vec<_>>>()
        };
        let dimensions = declared(query.dimensions.iter().collect())?;
        let mut filtered = declared(query.filters.iter().map(|filter| &filter.dimension).collect())?;
        let destination = destination.map(|name| self.destination(name)).transpose()?;
        require_sound(
            query,
            dimensions.iter().map(|dimension| &dimension.name).chain(metrics.iter().map(|metric| &metric.name)),
        )?;

        let ledger_size = self.ledger.read()?.size()?;
        let table = self.table(&file.table)?;
        let mut sources = vec![self.pin(file, &table, query.as_of.as_deref())?];
        let (snapshot, as_of) = (sources[0].snapshot, query.as_of.as_deref().map(|name| (name, sources[0].as_of)));
        let mut snapshot_of = |name: &TableName| match sources.iter().find(|source| source.table == *name) {
            Some(source) => Ok(source.snapshot),
            None => self.pin_joined(&self.table(name)?, as_of).map(|pinned| sources.push_mut(pinned).snapshot),
        };
        let (mut binder, mut conditions) = (Binder::new(self, file)?, Vec::new());
        for (filter, dimension) in query.filters.iter().zip(&filtered) {
            let (term, kind) = binder.dimension(dimension, &mut snapshot_of)?;
            conditions.push(Condition {
                sql: filter.to_sql(&term.sql, kind)?,
                on: Some(term),
                is_range: filter.is_range(),
            });
        }
        for filter in file.row_filters_for(requester, destination) {
            let sql = binder.condition(&filter.condition, "a row filter", &filter.place)?;
            conditions.push(Condition { sql, on: None, is_range: false });
        }
        let inquiry = Inquiry {
            dimensions: dimensions
                .iter()
                .map(|one| Ok(binder.dimension(one, &mut snapshot_of)?.0))
                .collect::<Result<_>>()?,
            figures: metrics.iter().map(|metric| binder.figure(metric)).collect::<Result<_>>()?,
            totals: query.totals && !dimensions.is_empty(),
            rules: file.disclosure.rules,
            unit: binder.unit()?,
            snapshot,
            conditions,
            version: None,
        };
        let mut named = HashSet::<String>::from_iter(query.dimensions.iter().cloned());
        filtered.retain(|dimension| named.insert(dimension.name.clone()));
        let (label, reads) = (file.label.clone(), binder.reads);
        let mut plan = Plan {
            requester,
            query,
            destination,
            file,
            table,
            sources,
            label,
            reads,
            dimensions,
            filtered,
            metrics,
            inquiry,
            left_out: binder.left_out,
            ledger_size,
        };
        plan.label = self.covered_label(&plan)?;
        Ok(Permitted(plan))
    }

    pub(crate) fn destination(&self, name: &str) -> Result<&'a Destination> {
        self.site.destinations.get(name).ok_or_else(|| {
            Error::refused(format!("no destination {:?} is declared", text::clipped(name)))
                .hint(text::suggest(name, self.site.destinations.keys().map(String::as_str)))
        })
    }

    /// The file's label, raised by those of `names` and by each classified column that is read. Also says by what.
    pub(crate) fn label_of<'n>(
        &self,
        file: &'n MetricFile,
        names: impl Iterator<Item = &'n String>,
        reads: &[Read],
    ) -> Result<(Label, String)> {
        let mut raises = Vec::new();
        for (name, label) in names.flat_map(|name| file.labels_of(name).map(move |label| (name, label))) {
            raises.push((self.site.labels.parse(label)?, format!(", because {name} is")));
        }
        raises.extend(reads.iter().filter_map(|Read { by, table, column }| {
            Some((
                self.classified.get(table)?.get(column)?.clone(),
                format!(", because {by} reads the classified column {column}"),
            ))
        }));
        let raise = |(label, was): (Label, String), (higher, because)| {
            if label.covers(&higher) { (label, was) } else { (label.join(&higher), because) }
        };
        Ok(raises.into_iter().fold((file.label.clone(), String::new()), raise))
    }

    fn covered_label(&self, plan: &Plan<'_>) -> Result<Label> {
        let ((label, because), Person { name, clearance, .. }) =
            (self.label_of(plan.file, plan.names(), &plan.reads)?, plan.requester);
        let uncovered = match plan.destination {
            _ if !clearance.covers(&label) => format!("the clearance of {name} ({clearance})"),
            Some(destination) if !destination.label.covers(&label) => {
                format!("the label of the destination {} ({})", destination.name, destination.label)
            }
            _ => return Ok(label),
        };
        Err(Error::refused(format!("the result would be labelled {label}{because}; {uncovered} does not cover that"))
            .hint("leave out what raises the label, or choose a destination that covers it"))
    }
}

impl<'a> Permitted<'a> {
    /// Of its table, and then of each joined one.
    pub fn sources(&self) -> &[Freshness] {
        &self.0.sources
    }

    pub fn label(&self) -> &Label {
        &self.0.label
    }

    pub fn sql(&self) -> String {
        self.0.inquiry.sql(&self.0.headings(), &self.0.table.name)
    }

    pub(crate) fn plan(&self) -> &Plan<'a> {
        &self.0
    }
}

impl Plan<'_> {
    /// Of each dimension and metric that it uses.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.filtered
            .iter()
            .chain(&self.dimensions)
            .map(|dimension| &dimension.name)
            .chain(self.metrics.iter().map(|metric| &metric.name))
    }

    pub fn headings(&self) -> Vec<String> {
        self.names().skip(self.filtered.len()).cloned().collect()
    }

    pub fn columns(&self) -> BTreeMap<TableName, BTreeSet<String>> {
        let mut columns = BTreeMap::<_, BTreeSet<_>>::new();
        self.reads
            .iter()
            .for_each(|read| _ = columns.entry(read.table.clone()).or_default().insert(read.column.clone()));
        columns
    }
}

fn require_sound<'a>(query: &Query, mut names: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    match names.find(|name| !seen.insert(*name)) {
        Some(twice) => Err(Error::invalid(format!("{twice} is asked for twice")).hint("name it once")),
        None if query.totals && query.dimensions.len() > MOST_TOTALLED => {
            Err(Error::invalid(format!("totals are given for at most {MOST_TOTALLED} dimensions"))
                .hint("ask for fewer, or for no totals"))
        }
        None => Ok(()),
    }
}
