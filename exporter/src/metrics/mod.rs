//! Metric files: the only questions that may be asked of a table.

mod compare;
mod disclosure;
mod label;
mod parse;
mod tighten;

use std::collections::BTreeMap;
use std::time::Duration;

use icelock_base::{Error, Result, text, word_enum};
use icelock_site::{Destination, Exports, Site, Source, TableName};
use icelock_trust::{Label, Person};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::disclosure::{Disclosure, EACH_ROW};

pub struct Metrics {
    files: Vec<MetricFile>,
    /// Each table from which nothing is exported for now, with the file whose edit is the cause.
    suspended: BTreeMap<TableName, String>,
}

pub struct MetricFile {
    pub source: Source,
    pub name: String,
    pub table: TableName,
    pub label: Label,
    pub stale_after: Option<Duration>,
    pub disclosure: Disclosure,
    pub joins: Vec<Join>,
    pub row_filters: Vec<RowFilter>,
    pub dimensions: Vec<Dimension>,
    pub metrics: Vec<Metric>,
    /// It has the restrictions of an edit that is not in force.
    pub is_tightened: bool,
}

/// Many rows of the file's table to one of `table`.
pub struct Join {
    pub name: String,
    pub table: TableName,
    /// Each a column of the file's table, and one of `table`.
    pub on: Vec<[String; 2]>,
    pub place: String,
}

/// Whoever it names gets only the rows for which it holds.
pub struct RowFilter {
    pub people: Vec<String>,
    pub destinations: Vec<String>,
    pub condition: String,
    pub place: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Dimension {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub expr: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grain: Option<Grain>,
    /// If set, `expr` reads the joined table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub join: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(skip)]
    pub(crate) place: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Metric {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub agg: Aggregate,
    /// Without one, rows are counted.
    pub expr: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// Of a ratio: its numerator and its denominator.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Metric>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(skip)]
    pub(crate) place: String,
}

word_enum! {
    /// None of these shows a single record, as a minimum or a maximum would.
    Aggregate { Count = "count", CountDistinct = "count_distinct", Sum = "sum", Average = "average", Ratio = "ratio" }
}

word_enum! {
    Grain { Hour = "hour", Day = "day", Week = "week", Month = "month", Quarter = "quarter", Year = "year" }
}

impl Metrics {
    pub fn load(site: &Site) -> Result<Self> {
        let mut files: Vec<MetricFile> = Vec::new();
        for source in &site.metrics {
            let file = MetricFile::parse(source, site)?;
            if let Some(other) = files.iter().find(|other| other.name == file.name) {
                return Err(Error::invalid(format!(
                    "{} and {} are both named {}",
                    other.source.name, source.name, file.name
                ))
                .hint("rename one"));
            }
            files.push(file);
        }
        Ok(Self { files, suspended: BTreeMap::new() })
    }

    /// For the files as they are written. One that is in force may name someone who has been removed since.
    pub fn require_known_names(site: &Site) -> Result<()> {
        site.metrics.iter().try_for_each(|source| parse::require_known_names(source, site))
    }

    /// For each file from which nothing can be exported, why not.
    pub fn refusals(&self, site: &Site) -> Vec<Error> {
        self.files.iter().filter_map(|file| file.require_safe_rules(site).err()).collect()
    }

    /// The metric file that keeps some of a table's rows from a person or a destination.
    pub(crate) fn filtering(&self, table: &TableName, person: &Person, destination: &Destination) -> Option<&str> {
        let mut files = self.files.iter().filter(|file| file.table == *table);
        let file = files.find(|file| file.row_filters_for(person, Some(destination)).next().is_some())?;
        Some(&file.source.name)
    }

    pub(crate) fn files(&self) -> &[MetricFile] {
        &self.files
    }

    /// The one file that declares all these metrics, among those that `covers` holds for.
    /// A name may be given as `file.metric`. `listed` gives the names that a hint may suggest.
    pub(crate) fn find(
        &self,
        names: &[String],
        covers: &dyn Fn(&str) -> bool,
        listed: &dyn Fn() -> Vec<String>,
    ) -> Result<(&MetricFile, Vec<Metric>)> {
        let visible = || self.files.iter().filter(|file| covers(&file.label.to_string()));
        let of =
            |file: &MetricFile, name: &str| file.metric(name).filter(|metric| metric.labels().all(covers)).cloned();
        if names.is_empty() {
            return Err(Error::invalid("no metric is named").hint("name at least one"));
        } else if let Some(unknown) = names.iter().find(|name| visible().all(|file| of(file, name).is_none())) {
            return Err(Error::refused(format!(
                "no metric {:?} is declared within your clearance",
                text::clipped(unknown)
            ))
            .hint(text::suggest(unknown, listed().iter().map(String::as_str))));
        }
        let mut complete = visible()
            .filter_map(|file| Some((file, names.iter().map(|name| of(file, name)).collect::<Option<Vec<_>>>()?)));
        match (complete.next(), complete.next()) {
            (Some(only), None) => Ok(only),
            (Some((first, metrics)), Some((second, _))) => {
                Err(Error::refused(format!("both {} and {} declare {}", first.name, second.name, text::list(names)))
                    .hint(format!(
                        "name the file too, as in {}.{}",
                        first.name,
                        metrics.first().map_or("METRIC", |metric| &metric.name)
                    )))
            }
            (None, _) => Err(Error::refused(format!("{} are declared in different metric files", text::list(names)))
                .hint("make one export for each file")),
        }
    }
}

impl MetricFile {
    /// One whose own label is not covered is as good as undeclared. `listed` gives the names that a hint may suggest.
    pub fn dimension(
        &self,
        name: &str,
        covers: &dyn Fn(&str) -> bool,
        listed: &dyn Fn() -> Vec<String>,
    ) -> Result<&Dimension> {
        let mut visible = self.dimensions.iter().filter(|dimension| dimension.label.as_deref().is_none_or(covers));
        visible.find(|dimension| dimension.name == name).ok_or_else(|| {
            Error::refused(format!(
                "{} declares no dimension {:?} within your clearance",
                self.name,
                text::clipped(name)
            ))
            .hint(text::suggest(name, listed().iter().map(String::as_str)))
        })
    }

    /// It is no error of the configuration, so that the rest of the site goes on working.
    pub fn require_safe_rules(&self, site: &Site) -> Result<()> {
        let name = &self.source.name;
        if self.disclosure.unit.is_none() {
            return Err(Error::refused(format!("{name} does not say what a unit is, so nothing of it can be exported")).hint(
                "under its `disclosure`, add `unit: COLUMN` with the column that identifies a person or a firm, or `unit: row` if no two rows are about the same one",
            ));
        }
        let min_units = self.disclosure.rules.min_units;
        let Exports { floor, below_floor, .. } = &site.exports;
        if min_units < *floor && !below_floor.contains(name) {
            return Err(Error::refused(format!(
                "{name} has `min_units: {min_units}`, which is below this site's floor of {floor}"
            ))
            .hint(format!("raise it, or have `below_floor = [{name:?}]` added under [exports] in icelock.toml")));
        }
        Ok(())
    }

    pub fn row_filters_for(
        &self,
        person: &Person,
        destination: Option<&Destination>,
    ) -> impl Iterator<Item = &RowFilter> {
        self.row_filters.iter().filter(move |filter| {
            filter.people.contains(&person.name) || destination.is_some_and(|to| filter.destinations.contains(&to.name))
        })
    }

    pub fn join_of(&self, dimension: &Dimension) -> Option<&Join> {
        self.joins.iter().find(|join| Some(&join.name) == dimension.join.as_ref())
    }

    /// The labels that are declared on the dimension or the metric of this name.
    pub fn labels_of<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let dimensions = self.dimensions.iter().filter(move |dimension| dimension.name == name);
        dimensions
            .filter_map(|dimension| dimension.label.as_deref())
            .chain(self.metric(name).into_iter().flat_map(Metric::labels))
    }

    fn metric(&self, name: &str) -> Option<&Metric> {
        let bare = name.strip_prefix(&format!("{}.", self.name)).unwrap_or(name);
        self.metrics.iter().find(|metric| metric.name == bare)
    }
}

impl Metric {
    fn labels(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().chain([self]).filter_map(|metric| metric.label.as_deref())
    }

    /// In a few words: `sum of distance, where origin = 'JFK'`.
    pub fn formula(&self) -> String {
        match &self.parts[..] {
            [numerator, denominator] => format!("({}) / ({})", numerator.formula(), denominator.formula()),
            _ => {
                let filter = self.filter.as_ref().map(|filter| format!(", where {filter}"));
                format!("{} of {}{}", self.agg, self.expr.as_deref().unwrap_or("rows"), text::or_blank(filter))
            }
        }
    }
}
