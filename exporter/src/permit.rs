//! Whether an export may be asked for at all. What is refused here makes no request.

use std::collections::{BTreeMap, BTreeSet};

use icelock_lakehouse::{Expression, Table};
use icelock_ledger::{ExportDossier, Request, Search, State};
use icelock_site::{Destination, TableName};
use icelock_trust::{Error, Label, Person, Result, Role, text};

use crate::metrics::{Dimension, Metric, MetricFile};
use crate::{Exporter, Filter};

/// An export, as it was typed.
pub struct Ask {
    pub metrics: Vec<String>,
    pub dimensions: Vec<String>,
    pub filters: Vec<Filter>,
    pub destination: String,
    pub purpose: String,
}

/// An export of declared things, whose label both the requester and the destination cover.
pub struct Permitted<'a>(Plan<'a>);

pub(crate) struct Plan<'a> {
    pub requester: &'a Person,
    pub ask: &'a Ask,
    pub file: &'a MetricFile,
    pub destination: &'a Destination,
    pub table: Table,
    pub snapshot: i64,
    pub label: Label,
    pub classified: BTreeMap<String, Label>,
    pub dimensions: Vec<(&'a Dimension, Expression)>,
    pub filters: Vec<(&'a Dimension, Expression)>,
    pub metrics: Vec<(Metric, Option<Expression>)>,
}

impl<'a> Exporter<'a> {
    pub fn permit(&self, requester: &'a Person, ask: &'a Ask) -> Result<Permitted<'a>> {
        if !requester.is(Role::Analyst) {
            return Err(Error::refused(format!("{} does not have the role analyst", requester.name))
                .hint("have an analyst ask for the export"));
        }
        let (file, metrics) = self.metrics.find(&ask.metrics, &requester.clearance)?;
        let dimensions = ask.dimensions.iter().map(|name| file.dimension(name)).collect::<Result<Vec<_>>>()?;
        let filtered =
            ask.filters.iter().map(|filter| file.dimension(&filter.dimension)).collect::<Result<Vec<_>>>()?;
        let destination = self.destination(&ask.destination)?;
        require_distinct(
            dimensions.iter().map(|dimension| &dimension.name).chain(metrics.iter().map(|metric| &metric.name)),
        )?;
        let (table, snapshot) = self.pin(file)?;

        let columns = table.columns();
        let parse = |written: &str, place: &str| Expression::parse(written, &columns).map_err(|error| error.at(place));
        let parse_all = |dimensions: Vec<&'a Dimension>| {
            dimensions.into_iter().map(|one| Ok((one, parse(&one.expr, &one.place)?))).collect::<Result<Vec<_>>>()
        };
        let metrics = metrics
            .into_iter()
            .map(|metric| Ok((metric.expr.as_ref().map(|expr| parse(expr, &metric.place)).transpose()?, metric)));
        let mut plan = Plan {
            dimensions: parse_all(dimensions)?,
            filters: parse_all(filtered)?,
            metrics: metrics
                .map(|parsed| parsed.map(|(expression, metric)| (metric, expression)))
                .collect::<Result<_>>()?,
            label: file.label.clone(),
            classified: self.classified.get(&file.table).cloned().unwrap_or_default(),
            requester,
            ask,
            file,
            destination,
            table,
            snapshot,
        };
        plan.label = plan.covered_label()?;
        Ok(Permitted(plan))
    }

    pub(crate) fn destination(&self, name: &str) -> Result<&'a Destination> {
        self.site.destinations.get(name).ok_or_else(|| {
            Error::refused(format!("no destination {:?} is declared", text::clipped(name)))
                .hint(text::suggest(name, self.site.destinations.keys().map(String::as_str)))
        })
    }

    /// The label that a frozen export would get today. Classifications can be raised while it waits.
    pub fn label_today(&self, request: &Request, export: &ExportDossier) -> Result<Label> {
        let classified = request.table.as_ref().and_then(|table| self.classified.get(table));
        let of_columns = export.columns.iter().filter_map(|column| classified?.get(column));
        let of_file = self
            .metrics
            .files()
            .iter()
            .filter(|file| export.definition.as_ref().is_some_and(|definition| definition.name == file.source.name))
            .map(|file| &file.label);
        Ok(of_columns.chain(of_file).fold(self.site.labels.parse(&export.label)?, |label, other| label.join(other)))
    }

    /// The destination of a frozen export, provided that today's configuration still lets it leave as labelled.
    pub fn still_permitted(&self, request: &Request, export: &ExportDossier) -> Result<&'a Destination> {
        let (id, label) = (request.id, &export.label);
        let problem = match (self.site.destinations.get(&export.destination), self.label_today(request, export)) {
            (Some(destination), _) if request.has_begun_to_leave() => return Ok(destination),
            (None, _) => format!("the destination {} is no longer declared", export.destination),
            (_, Err(cause)) => format!("the label of {id} can no longer be read: {cause}"),
            (_, Ok(today)) if today.to_string() != *label => {
                format!("{id} is labelled {label}, and what it reads is now classified {today}")
            }
            (Some(destination), Ok(today)) if destination.label.covers(&today) => return Ok(destination),
            _ => format!("the destination {} no longer covers the label {label}", export.destination),
        };
        Err(Error::refused(problem).hint(format!("reject {id}, and have it asked for again")))
    }

    /// Finds now a definition that names a column that its table lacks.
    pub fn rehearse(&self, columns_of: impl Fn(&TableName) -> Vec<String>) -> Result<()> {
        for file in self.metrics.files() {
            self.require_feed(file)?;
            let dimensions = file.dimensions.iter().map(|dimension| (&dimension.expr, &dimension.place));
            let metrics = file.metrics.iter().filter_map(|metric| Some((metric.expr.as_ref()?, &metric.place)));
            let columns = columns_of(&file.table);
            for (written, place) in dimensions.chain(metrics) {
                Expression::parse(written, &columns).map_err(|error| error.at(place))?;
            }
        }
        Ok(())
    }

    /// Without a feed there is no contract, and so no word on which columns are classified.
    fn require_feed(&self, file: &MetricFile) -> Result<()> {
        if self.classified.contains_key(&file.table) {
            return Ok(());
        }
        Err(Error::invalid(format!("{}: no feed fills the table {}", file.source.name, file.table))
            .hint("name a feed's table"))
    }

    /// Main, provided that it got there by review.
    fn pin(&self, file: &MetricFile) -> Result<(Table, i64)> {
        self.require_feed(file)?;
        let table = self.lakehouse.find(&file.table)?;
        let mut session = self.ledger.read()?;
        for snapshot in table.iter().flat_map(|table| table.history()).rev() {
            let published =
                Search { snapshot: Some(snapshot.id), event: Some("published".to_owned()), ..Search::default() };
            if let (false, Some(table)) = (session.search(&published)?.is_empty(), &table) {
                return Ok((table.clone(), snapshot.id));
            }
            // Another process may be between its commit and its ledger entry; the snapshot before then serves.
            let request =
                snapshot.request.and_then(|id| id.parse().ok()).map(|id| session.find(id)).transpose()?.flatten();
            if request.is_none_or(|request| request.state != State::Approved) {
                return Err(Error::refused(format!(
                    "main of {} is at snapshot {}, which the ledger does not account for",
                    file.table, snapshot.id
                ))
                .hint("run `icelock audit verify`"));
            }
        }
        Err(Error::refused(format!("nothing has been published to {} yet", file.table))
            .hint("ask again once a delivery is approved"))
    }
}

impl<'a> Permitted<'a> {
    pub(crate) fn plan(&self) -> &Plan<'a> {
        &self.0
    }
}

impl Plan<'_> {
    /// Each dimension, filter and metric, by name, with the columns that it reads.
    pub fn expressions(&self) -> impl Iterator<Item = (&String, &Expression)> {
        let grouping =
            self.dimensions.iter().chain(&self.filters).map(|(dimension, expression)| (&dimension.name, expression));
        grouping
            .chain(self.metrics.iter().filter_map(|(metric, expression)| Some((&metric.name, expression.as_ref()?))))
    }

    pub fn columns(&self) -> BTreeSet<String> {
        self.expressions().flat_map(|(_, expression)| expression.columns.clone()).collect()
    }

    /// The file's label, raised by each classified column that is read.
    fn covered_label(&self) -> Result<Label> {
        let (mut label, mut because) = (self.file.label.clone(), String::new());
        for (name, column) in self
            .expressions()
            .flat_map(|(name, expression)| expression.columns.iter().map(move |column| (name, column)))
        {
            if let Some(classification) =
                self.classified.get(column).filter(|classification| !label.covers(classification))
            {
                (label, because) =
                    (label.join(classification), format!(", because {name} reads the classified column {column}"));
            }
        }
        let (Person { name, clearance, .. }, destination) = (self.requester, self.destination);
        let uncovered = if !clearance.covers(&label) {
            format!("the clearance of {name} ({clearance})")
        } else if !destination.label.covers(&label) {
            format!("the label of the destination {} ({})", destination.name, destination.label)
        } else {
            return Ok(label);
        };
        Err(Error::refused(format!("the result would be labelled {label}{because}; {uncovered} does not cover that"))
            .hint("leave out what raises the label, or choose a destination that covers it"))
    }
}

fn require_distinct<'a>(names: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    match names.into_iter().find(|name| !seen.insert(*name)) {
        Some(twice) => Err(Error::invalid(format!("{twice} is asked for twice")).hint("name it once")),
        None => Ok(()),
    }
}
