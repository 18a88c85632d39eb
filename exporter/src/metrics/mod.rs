//! Metric files: the only questions that may be asked of a table.

mod compare;
mod disclosure;
mod label;
mod parse;
mod report;
mod tighten;

use std::collections::BTreeMap;
use std::time::Duration;

use icelock_base::{Error, Result, text, word_enum};
use icelock_site::{Destination, Exports, Site, Source, TableName};
use icelock_trust::{Label, Person};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::disclosure::{Disclosure, EACH_ROW};
pub use self::report::{PERIOD_COLUMN, ReportTable, SavedReport, Schedule};

/// All of a site's metric files.
pub struct Metrics {
    files: Vec<MetricFile>,
    /// Each table from which nothing is exported for now, with the file whose edit is the cause.
    suspended: BTreeMap<TableName, String>,
}

/// The metrics and dimensions that one file declares for one table.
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
    pub reports: Vec<SavedReport>,
    /// Whether the restrictions of an edit that is not in force have been added to it.
    pub is_tightened: bool,
}

/// A join that matches many rows of the file's table to one row of `table`.
pub struct Join {
    pub name: String,
    pub table: TableName,
    /// The keys. Each pair has a column of the file's table, and one of `table`.
    pub on: Vec<[String; 2]>,
    /// Where the join is declared, for messages.
    pub place: String,
}

/// A condition on rows. The people and destinations that it names get results only from the rows
/// that meet it.
pub struct RowFilter {
    pub people: Vec<String>,
    pub destinations: Vec<String>,
    pub condition: String,
    /// Where the row filter is declared, for messages.
    pub place: String,
}

/// Something that an export can group by or filter on.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Dimension {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub expr: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grain: Option<Grain>,
    /// The name of a join. If this is set, `expr` reads the joined table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub join: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(skip)]
    pub(crate) place: String,
}

/// A declared aggregate that can be exported.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Metric {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub agg: Aggregate,
    /// The expression that is aggregated. A count without one counts rows.
    pub expr: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// For a percentile, the percentage of the values that lie below it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub percent: Option<u64>,
    /// For a ratio, its numerator and its denominator.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Metric>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(skip)]
    pub(crate) place: String,
}

word_enum! {
    /// The ways in which a metric can aggregate. None of them shows a single record, as a minimum
    /// or a maximum would.
    Aggregate {
        Count = "count",
        CountDistinct = "count_distinct",
        Sum = "sum",
        Average = "average",
        Ratio = "ratio",
        Median = "median",
        Percentile = "percentile",
        StandardDeviation = "standard_deviation",
    }
}

word_enum! {
    /// The period to which a dimension truncates a date or a time.
    Grain {
        Hour = "hour",
        Day = "day",
        Week = "week",
        Month = "month",
        Quarter = "quarter",
        Year = "year",
    }
}

impl Metrics {
    /// Parses a site's metric files. Their expressions are checked later, against the tables.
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
        report::require_unique_names(&files)?;
        Ok(Self {
            files,
            suspended: BTreeMap::new(),
        })
    }

    /// Fails if a row filter or a report names a person or a destination that the site does not
    /// have. Call this only for the files as they are written, because a version that is in force
    /// may name someone who has been removed since.
    pub fn require_known_names(site: &Site) -> Result<()> {
        for source in &site.metrics {
            parse::require_known_names(source, site)?;
        }
        Ok(())
    }

    /// Returns the reason for each file from which nothing can be exported.
    pub fn refusals(&self, site: &Site) -> Vec<Error> {
        self.files
            .iter()
            .filter_map(|file| file.require_safe_rules(site).err())
            .collect()
    }

    /// Returns the name of a metric file that keeps some of a table's rows from a person or a
    /// destination.
    pub(crate) fn file_with_row_filter(
        &self,
        table: &TableName,
        person: &Person,
        destination: &Destination,
    ) -> Option<&str> {
        let mut files = self.files.iter().filter(|file| file.table == *table);
        let file = files.find(|file| {
            file.row_filters_for(person, Some(destination))
                .next()
                .is_some()
        })?;
        Some(&file.source.name)
    }

    pub(crate) fn files(&self) -> &[MetricFile] {
        &self.files
    }

    /// Finds the one file that declares all these metrics, and their definitions. A name may be
    /// given as `file.metric`.
    ///
    /// `covers` says whether the requester is cleared for a label, and anything else counts as
    /// undeclared. `suggestions` gives the names that a hint may suggest.
    pub(crate) fn find(
        &self,
        names: &[String],
        covers: &dyn Fn(&str) -> bool,
        suggestions: &dyn Fn() -> Vec<String>,
    ) -> Result<(&MetricFile, Vec<Metric>)> {
        if names.is_empty() {
            return Err(Error::invalid("no metric is named")
                .hint("name at least one")
                .in_field("metrics"));
        }

        let visible_files: Vec<&MetricFile> = self
            .files
            .iter()
            .filter(|file| covers(&file.label.to_string()))
            .collect();
        for name in names {
            if visible_files
                .iter()
                .all(|file| file.visible_metric(name, covers).is_none())
            {
                return Err(Error::refused(format!(
                    "no metric {:?} is declared within your clearance",
                    text::clipped(name)
                ))
                .hint(text::suggest(
                    name,
                    suggestions().iter().map(String::as_str),
                )));
            }
        }

        let mut candidates = visible_files.into_iter().filter_map(|file| {
            let metrics: Option<Vec<Metric>> = names
                .iter()
                .map(|name| file.visible_metric(name, covers).cloned())
                .collect();
            metrics.map(|metrics| (file, metrics))
        });
        let Some((file, metrics)) = candidates.next() else {
            return Err(Error::refused(format!(
                "{} are declared in different metric files",
                text::list(names)
            ))
            .hint("make one export for each file"));
        };
        if let Some((other, _)) = candidates.next() {
            let example = metrics.first().map_or("METRIC", |metric| &metric.name);
            return Err(Error::refused(format!(
                "both {} and {} declare {}",
                file.name,
                other.name,
                text::list(names)
            ))
            .hint(format!("name the file too, as in {}.{example}", file.name)));
        }
        Ok((file, metrics))
    }
}

impl MetricFile {
    /// Finds a dimension by its name. One whose own label is not covered counts as undeclared.
    /// `suggestions` gives the names that a hint may suggest.
    pub fn find_dimension(
        &self,
        name: &str,
        covers: &dyn Fn(&str) -> bool,
        suggestions: &dyn Fn() -> Vec<String>,
    ) -> Result<&Dimension> {
        let mut visible = self
            .dimensions
            .iter()
            .filter(|dimension| dimension.label.as_deref().is_none_or(covers));
        visible
            .find(|dimension| dimension.name == name)
            .ok_or_else(|| {
                Error::refused(format!(
                    "{} declares no dimension {:?} within your clearance",
                    self.name,
                    text::clipped(name)
                ))
                .hint(text::suggest(
                    name,
                    suggestions().iter().map(String::as_str),
                ))
            })
    }

    /// Fails if the file names no unit, or if its `min_units` is below the site's floor. This is
    /// not treated as an error in the configuration, so that the rest of the site keeps working.
    pub fn require_safe_rules(&self, site: &Site) -> Result<()> {
        let name = &self.source.name;
        if self.disclosure.unit.is_none() {
            return Err(Error::refused(format!(
                "{name} does not say what a unit is, so nothing of it can be exported"
            ))
            .hint(
                "under its `disclosure`, add `unit: COLUMN` with the column that identifies a \
                 person or a firm, or `unit: row` if no two rows are about the same one",
            ));
        }

        let min_units = self.disclosure.rules.min_units;
        let Exports {
            floor, below_floor, ..
        } = &site.exports;
        if min_units < *floor && !below_floor.contains(name) {
            return Err(Error::refused(format!(
                "{name} has `min_units: {min_units}`, which is below this site's floor of {floor}"
            ))
            .hint(format!(
                "raise it, or have `below_floor = [{name:?}]` added under [exports] in icelock.toml"
            )));
        }
        Ok(())
    }

    /// Returns the row filters that apply to a person or to a destination.
    pub fn row_filters_for(
        &self,
        person: &Person,
        destination: Option<&Destination>,
    ) -> impl Iterator<Item = &RowFilter> {
        self.row_filters.iter().filter(move |filter| {
            filter.people.contains(&person.name)
                || destination
                    .is_some_and(|destination| filter.destinations.contains(&destination.name))
        })
    }

    pub fn join_of(&self, dimension: &Dimension) -> Option<&Join> {
        self.joins
            .iter()
            .find(|join| Some(&join.name) == dimension.join.as_ref())
    }

    /// Returns the labels that are declared on the dimension or the metric of this name.
    pub fn labels_of(&self, name: &str) -> Vec<&str> {
        let dimensions = self
            .dimensions
            .iter()
            .filter(|dimension| dimension.name == name);
        let mut labels: Vec<&str> = dimensions
            .filter_map(|dimension| dimension.label.as_deref())
            .collect();
        if let Some(metric) = self.metric(name) {
            labels.extend(metric.labels());
        }
        labels
    }

    /// Finds a metric by its name, which may have the file's name and a dot before it.
    fn metric(&self, name: &str) -> Option<&Metric> {
        let unqualified = name
            .strip_prefix(&format!("{}.", self.name))
            .unwrap_or(name);
        self.metrics
            .iter()
            .find(|metric| metric.name == unqualified)
    }

    fn visible_metric(&self, name: &str, covers: &dyn Fn(&str) -> bool) -> Option<&Metric> {
        self.metric(name)
            .filter(|metric| metric.labels().all(covers))
    }
}

impl Metric {
    /// Describes the metric in a few words, such as `sum of distance, where origin = 'JFK'`.
    pub fn formula(&self) -> String {
        if let [numerator, denominator] = &self.parts[..] {
            return format!("({}) / ({})", numerator.formula(), denominator.formula());
        }

        let percent = text::or_blank(self.percent.map(|percent| format!(" {percent}")));
        let mut formula = format!(
            "{}{percent} of {}",
            self.agg,
            self.expr.as_deref().unwrap_or("rows")
        );
        if let Some(filter) = &self.filter {
            formula += &format!(", where {filter}");
        }
        formula
    }

    /// Returns the labels that are declared on the metric's parts, and on the metric itself.
    fn labels(&self) -> impl Iterator<Item = &str> {
        self.parts
            .iter()
            .chain([self])
            .filter_map(|metric| metric.label.as_deref())
    }
}

impl Aggregate {
    /// Returns whether this is a count or a sum. Only those are rounded, and only those can be the
    /// parts of a ratio.
    pub(crate) fn is_count_or_sum(self) -> bool {
        match self {
            Self::Count | Self::CountDistinct | Self::Sum => true,
            Self::Average
            | Self::Ratio
            | Self::Median
            | Self::Percentile
            | Self::StandardDeviation => false,
        }
    }

    /// Returns whether this is worked out from how a cell's values are distributed.
    pub(crate) fn is_statistic(self) -> bool {
        matches!(
            self,
            Self::Median | Self::Percentile | Self::StandardDeviation
        )
    }
}
