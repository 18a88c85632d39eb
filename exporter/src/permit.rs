//! Deciding whether a query may be asked at all. A query that is refused here opens no request.

use std::collections::HashSet;

use icelock_base::{Error, Result, text};
use icelock_contracts::ColumnType;
use icelock_lakehouse::Table;
use icelock_site::{Destination, TableName};
use icelock_trust::{Label, Person};

use crate::bind::{Binder, ColumnRead};
use crate::inquiry::{Condition, Inquiry};
use crate::metrics::{Dimension, Metric, MetricFile};
use crate::protect::statistics::Statistic;
use crate::{Exporter, Filter, Format, Freshness};

/// The most dimensions that a query with totals may have.
const MAX_TOTALLED_DIMENSIONS: usize = 4;

/// A query as the requester typed it. Nothing in it has been checked.
#[derive(Default)]
pub struct Query {
    pub metrics: Vec<String>,
    pub dimensions: Vec<String>,
    pub filters: Vec<Filter>,
    pub totals: bool,
    /// The name of a hold or the id of a snapshot, to read instead of main.
    pub as_of: Option<String>,
}

/// All that a requester states when they ask for an export of aggregates.
pub struct ExportParameters {
    pub query: Query,
    pub destination: String,
    pub purpose: String,
    pub format: Format,
}

/// A query of declared metrics and dimensions, whose label both the requester and the destination
/// cover.
pub struct Permitted<'a>(Plan<'a>);

/// A query with its definitions looked up, its snapshots chosen and its SQL written.
pub(crate) struct Plan<'a> {
    pub requester: &'a Person,
    pub query: &'a Query,
    /// This is `None` for an answer that stays inside the site.
    pub destination: Option<&'a Destination>,
    pub file: &'a MetricFile,
    pub table: Table,
    /// The snapshots to read: that of `table`, and then that of each joined table.
    pub sources: Vec<Freshness>,
    pub label: Label,
    pub reads: Vec<ColumnRead>,
    pub dimensions: Vec<Dimension>,
    /// The dimensions that the query filters on without grouping by them.
    pub filtered: Vec<Dimension>,
    pub metrics: Vec<Metric>,
    pub inquiry: Inquiry,
    /// See [`Binder::left_out`].
    pub left_out: Vec<(String, String)>,
    pub statistics: Vec<Statistic>,
    /// The type of the dimension of each of the query's filters.
    pub filter_types: Vec<ColumnType>,
    /// The number of entries that the ledger had before the snapshots were chosen.
    pub ledger_size: u64,
}

/// The definitions that a query names.
struct Definitions<'a> {
    file: &'a MetricFile,
    metrics: Vec<Metric>,
    dimensions: Vec<Dimension>,
    /// The dimension of each of the query's filters.
    filtered: Vec<Dimension>,
}

impl<'a> Exporter<'a> {
    /// Checks that a query names only what is declared, and that the requester and the destination
    /// are cleared for its result. The caller has checked the requester's role.
    pub fn permit(
        &self,
        requester: &'a Person,
        query: &'a Query,
        destination: Option<&str>,
    ) -> Result<Permitted<'a>> {
        let definitions = self.find_definitions(requester, query)?;
        let destination = match destination {
            Some(name) => Some(self.destination(name)?),
            None => None,
        };
        require_well_formed(query, &definitions)?;

        let ledger_size = self.ledger.read()?.size()?;
        let table = self.load_table(&definitions.file.table)?;
        let mut sources = vec![self.pin(definitions.file, &table, query.as_of.as_deref())?];

        let mut binder = Binder::new(self, definitions.file)?;
        let (inquiry, filter_types) = self.bind_query(
            &mut binder,
            query,
            &definitions,
            requester,
            destination,
            &mut sources,
        )?;

        // A filtered dimension is listed once, and not at all if the query also groups by it.
        let Definitions {
            file,
            metrics,
            dimensions,
            mut filtered,
        } = definitions;
        let mut listed: HashSet<String> = query.dimensions.iter().cloned().collect();
        filtered.retain(|dimension| listed.insert(dimension.name.clone()));

        let mut plan = Plan {
            requester,
            query,
            destination,
            file,
            table,
            sources,
            label: file.label.clone(),
            reads: binder.reads,
            dimensions,
            filtered,
            metrics,
            inquiry,
            left_out: binder.left_out,
            statistics: binder.statistics,
            filter_types,
            ledger_size,
        };
        plan.label = self.require_label_covered(&plan)?;
        Ok(Permitted(plan))
    }

    pub(crate) fn destination(&self, name: &str) -> Result<&'a Destination> {
        self.site.destinations.get(name).ok_or_else(|| {
            Error::refused(format!(
                "no destination {:?} is declared",
                text::clipped(name)
            ))
            .hint(text::suggest(
                name,
                self.site.destinations.keys().map(String::as_str),
            ))
        })
    }

    /// Returns the label of a result: the file's, raised by those of `names` and by each classified
    /// column that is read. Also returns a clause for a message that says what raised it last,
    /// which is empty if nothing did.
    pub(crate) fn result_label<'n>(
        &self,
        file: &MetricFile,
        names: impl Iterator<Item = &'n str>,
        reads: &[ColumnRead],
    ) -> Result<(Label, String)> {
        let mut label = file.label.clone();
        let mut because = String::new();

        for name in names {
            for declared in file.labels_of(name) {
                let declared = self.site.labels.parse(declared)?;
                if !label.covers(&declared) {
                    label = label.join(&declared);
                    because = format!(", because {name} is");
                }
            }
        }
        for ColumnRead { by, table, column } in reads {
            if let Some(classification) = self.classification_of(table, column)
                && !label.covers(classification)
            {
                label = label.join(classification);
                because = format!(", because {by} reads the classified column {column}");
            }
        }
        Ok((label, because))
    }

    /// Looks up the metrics and dimensions that a query names, among those that the requester is
    /// cleared for.
    fn find_definitions(&self, requester: &Person, query: &Query) -> Result<Definitions<'a>> {
        let covers = |label: &str| self.site.labels.covers(&requester.clearance, label);
        let (file, metrics) = self.metrics.find(&query.metrics, &covers, &|| {
            self.visible_metric_names(&covers)
        })?;

        let suggestions = || self.visible_dimension_names(file, &covers);
        let mut dimensions = Vec::new();
        for name in &query.dimensions {
            dimensions.push(file.find_dimension(name, &covers, &suggestions)?.clone());
        }
        let mut filtered = Vec::new();
        for filter in &query.filters {
            filtered.push(
                file.find_dimension(&filter.dimension, &covers, &suggestions)?
                    .clone(),
            );
        }
        Ok(Definitions {
            file,
            metrics,
            dimensions,
            filtered,
        })
    }

    /// Turns a query into SQL, with the row filters that apply to the requester and the
    /// destination. `sources` begins with the snapshot of the file's table, and gets that of each
    /// joined table that the query needs.
    fn bind_query(
        &self,
        binder: &mut Binder<'_>,
        query: &Query,
        definitions: &Definitions<'_>,
        requester: &Person,
        destination: Option<&Destination>,
        sources: &mut Vec<Freshness>,
    ) -> Result<(Inquiry, Vec<ColumnType>)> {
        let file = definitions.file;
        let snapshot = sources[0].snapshot;
        let as_of = query.as_of.as_deref().map(|name| (name, sources[0].as_of));
        let mut snapshot_of = |name: &TableName| -> Result<i64> {
            if let Some(source) = sources.iter().find(|source| source.table == *name) {
                return Ok(source.snapshot);
            }
            let pinned = self.pin_joined(&self.load_table(name)?, as_of)?;
            let snapshot = pinned.snapshot;
            sources.push(pinned);
            Ok(snapshot)
        };

        let mut conditions = Vec::new();
        let mut filter_types = Vec::new();
        for (filter, dimension) in query.filters.iter().zip(&definitions.filtered) {
            let (term, kind) = binder.bind_dimension(dimension, &mut snapshot_of)?;
            let sql = filter.to_sql(&term.sql, kind)?;
            filter_types.push(kind);
            conditions.push(Condition {
                sql,
                on: Some(term),
                is_range: filter.is_range(),
            });
        }
        for filter in file.row_filters_for(requester, destination) {
            let sql = binder.bind_condition(&filter.condition, "a row filter", &filter.place)?;
            conditions.push(Condition {
                sql,
                on: None,
                is_range: false,
            });
        }

        let mut dimensions = Vec::new();
        for dimension in &definitions.dimensions {
            let (term, _) = binder.bind_dimension(dimension, &mut snapshot_of)?;
            dimensions.push(term);
        }
        let mut figures = Vec::new();
        for metric in &definitions.metrics {
            figures.push(binder.bind_metric(metric)?);
        }

        let inquiry = Inquiry {
            snapshot,
            dimensions,
            conditions,
            figures,
            totals: query.totals && !definitions.dimensions.is_empty(),
            rules: file.disclosure.rules,
            unit: binder.bind_unit()?,
            version: None,
        };
        Ok((inquiry, filter_types))
    }

    /// Returns the label of a plan's result. Fails unless the requester's clearance and the
    /// destination cover it.
    fn require_label_covered(&self, plan: &Plan<'_>) -> Result<Label> {
        let (label, because) = self.result_label(plan.file, plan.names(), &plan.reads)?;
        let Person {
            name, clearance, ..
        } = plan.requester;

        let too_low = if !clearance.covers(&label) {
            format!("the clearance of {name} ({clearance})")
        } else if let Some(destination) = plan.destination
            && !destination.label.covers(&label)
        {
            format!(
                "the label of the destination {} ({})",
                destination.name, destination.label
            )
        } else {
            return Ok(label);
        };
        Err(Error::refused(format!(
            "the result would be labelled {label}{because}; {too_low} does not cover that"
        ))
        .hint("leave out what raises the label, or choose a destination that covers it")
        .in_field("destination"))
    }
}

impl<'a> Permitted<'a> {
    /// Returns the snapshots that the query reads: that of the metric file's table, and then that
    /// of each joined table.
    pub fn sources(&self) -> &[Freshness] {
        &self.0.sources
    }

    /// Returns the label of the result.
    pub fn label(&self) -> &Label {
        &self.0.label
    }

    /// Returns the query's SQL, including its row filters.
    pub fn sql(&self) -> String {
        self.0.sql()
    }

    pub(crate) fn plan(&self) -> &Plan<'a> {
        &self.0
    }
}

impl Plan<'_> {
    /// Returns the name of each dimension and metric that the query uses, beginning with those that
    /// it only filters on.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let dimensions = self
            .filtered
            .iter()
            .chain(&self.dimensions)
            .map(|dimension| dimension.name.as_str());
        dimensions.chain(self.metrics.iter().map(|metric| metric.name.as_str()))
    }

    /// Returns the query's SQL, including its row filters.
    pub fn sql(&self) -> String {
        self.inquiry.sql(&self.headings(), &self.table.name)
    }

    /// Returns the names of the result's columns.
    pub fn headings(&self) -> Vec<String> {
        self.names()
            .skip(self.filtered.len())
            .map(str::to_owned)
            .collect()
    }
}

/// Returns the label of a result that has the figures of all these plans. There must be at least
/// one.
pub(crate) fn label_of_all(plans: &[&Plan<'_>]) -> Label {
    plans.iter().fold(plans[0].label.clone(), |label, plan| {
        label.join(&plan.label)
    })
}

/// Returns each snapshot that any of the plans reads, with that of the metric file's table first.
pub(crate) fn sources_of_all(plans: &[&Plan<'_>]) -> Vec<Freshness> {
    let mut seen = HashSet::new();
    let sources = plans.iter().flat_map(|plan| &plan.sources);
    sources
        .filter(|source| seen.insert((&source.table, source.snapshot)))
        .cloned()
        .collect()
}

/// Fails if a query names a column of its result twice, or asks for totals over too many
/// dimensions.
fn require_well_formed(query: &Query, definitions: &Definitions<'_>) -> Result<()> {
    let dimension_names = definitions
        .dimensions
        .iter()
        .map(|dimension| &dimension.name);
    let metric_names = definitions.metrics.iter().map(|metric| &metric.name);
    let mut seen = HashSet::new();
    for name in dimension_names.chain(metric_names) {
        if !seen.insert(name) {
            return Err(Error::invalid(format!("{name} is asked for twice")).hint("name it once"));
        }
    }

    if query.totals && query.dimensions.len() > MAX_TOTALLED_DIMENSIONS {
        return Err(Error::invalid(format!(
            "totals are given for at most {MAX_TOTALLED_DIMENSIONS} dimensions"
        ))
        .hint("ask for fewer, or for no totals")
        .in_field("dimensions"));
    }
    Ok(())
}
