//! Saved reports: several tables of one metric file's figures, which leave together for each
//! period.

use std::time::Duration;

use icelock_base::{Error, Result, text};
use icelock_site::yaml::Node;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::MetricFile;
use super::parse::{optional_text, parse_duration};
use crate::period::{Period, PeriodLength};
use crate::{Filter, Query};

/// The first column of each of a report's tables, by which a recipient tells the runs apart.
pub const PERIOD_COLUMN: &str = "period";

const MAX_TABLES: usize = 30;

/// A report as its metric file declares it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SavedReport {
    pub name: String,
    pub description: Option<String>,
    pub destination: String,
    pub purpose: String,
    pub period: PeriodLength,
    pub tables: Vec<ReportTable>,
    pub schedule: Option<Schedule>,
}

/// One table of a report.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReportTable {
    pub name: String,
    pub metrics: Vec<String>,
    pub dimensions: Vec<String>,
    /// The filters. In a saved report they have placeholders, which a run has filled in.
    pub filters: Vec<String>,
    pub totals: bool,
}

/// When a report is asked for without anyone running it, and in whose name.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Schedule {
    pub requester: String,
    /// How many seconds after a period's end its run is due.
    pub after_seconds: u64,
}

impl SavedReport {
    /// Parses a report, and checks it against the metrics and dimensions of its file.
    pub(super) fn parse(node: &Node, file: &MetricFile) -> Result<Self> {
        node.require_known_keys(&[&[
            "name",
            "description",
            "destination",
            "purpose",
            "period",
            "where",
            "tables",
            "schedule",
        ]])?;
        let period_node = node.require("period")?;
        let mut report = Self {
            name: parse_name(node.require("name")?)?,
            description: optional_text(node, "description")?,
            destination: node.require("destination")?.text()?.to_owned(),
            purpose: node.require("purpose")?.text()?.to_owned(),
            period: period_node
                .text()?
                .parse()
                .map_err(|error: Error| error.at(period_node.place()))?,
            tables: Vec::new(),
            schedule: node.get("schedule").map(parse_schedule).transpose()?,
        };

        let tables = node.require("tables")?;
        if !(1..=MAX_TABLES).contains(&tables.list()?.len()) {
            return Err(tables
                .error(format!("a report has from 1 to {MAX_TABLES} tables"))
                .hint("list them, or make several reports"));
        }
        for table in tables.list()? {
            let table = report.parse_table(table, node, file)?;
            report.tables.push(table);
        }

        let mut filters = report.tables.iter().flat_map(|table| &table.filters);
        if !filters.any(|filter| filter.contains('{')) {
            let problem = format!(
                "no filter of the report {} depends on its period",
                report.name
            );
            let hint = r#"add one under `where`, such as "departed.month={first_day}""#;
            return Err(node.error(problem).hint(hint));
        }
        Ok(report)
    }

    /// Returns a period with which the report's filters can be tried.
    pub(crate) fn sample_period(&self) -> Period {
        Period::containing(self.period, chrono::NaiveDate::default())
    }

    /// Returns the name of each metric and dimension that the report uses.
    pub(crate) fn names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for table in &self.tables {
            names.extend(table.metrics.iter().chain(&table.dimensions).cloned());
            let filters = table.filters_for(self.sample_period()).unwrap_or_default();
            names.extend(filters.into_iter().map(|filter| filter.dimension));
        }
        names
    }

    /// A table's own `where` takes the place of the report's.
    fn parse_table(
        &self,
        node: &Node,
        report_node: &Node,
        file: &MetricFile,
    ) -> Result<ReportTable> {
        node.require_known_keys(&[&["name", "metrics", "by", "where", "totals"]])?;
        let name = parse_name(node.require("name")?)?;
        if self
            .tables
            .iter()
            .any(|other| other.name.eq_ignore_ascii_case(&name))
        {
            return Err(node
                .error(format!("the name {name} is used twice"))
                .hint("rename one"));
        }

        let metrics = Vec::from_iter(file.metrics.iter().map(|metric| metric.name.as_str()));
        let dimensions = Vec::from_iter(
            file.dimensions
                .iter()
                .map(|dimension| dimension.name.as_str()),
        );
        let mut filters = Vec::new();
        let filtered = if node.get("where").is_some() {
            node
        } else {
            report_node
        };
        for filter in filtered.list_of("where")? {
            let filled = self.sample_period().fill(filter.text()?);
            let parsed = filled
                .and_then(|filled| filled.parse::<Filter>())
                .map_err(|error| error.at(filter.place()))?;
            require_declared(filter, &parsed.dimension, "dimension", &dimensions)?;
            filters.push(filter.text()?.to_owned());
        }

        let table = ReportTable {
            name,
            metrics: parse_columns(node.require("metrics")?.list()?, "metric", &metrics)?,
            dimensions: parse_columns(node.list_of("by")?, "dimension", &dimensions)?,
            filters,
            totals: node.flag_of("totals")?.unwrap_or(false),
        };
        if table.metrics.is_empty() {
            return Err(node
                .error("this table has no metric")
                .hint("name at least one"));
        }
        Ok(table)
    }
}

impl ReportTable {
    pub(crate) fn filters_for(&self, period: Period) -> Result<Vec<Filter>> {
        self.filters
            .iter()
            .map(|filter| period.fill(filter)?.parse())
            .collect()
    }

    /// Returns the table's query, with these filters, of the metric file that has this name.
    pub(crate) fn query(&self, file: &str, filters: Vec<Filter>) -> Query {
        Query {
            metrics: self
                .metrics
                .iter()
                .map(|metric| format!("{file}.{metric}"))
                .collect(),
            dimensions: self.dimensions.clone(),
            filters,
            totals: self.totals,
            as_of: None,
        }
    }
}

impl Schedule {
    pub fn after(&self) -> Duration {
        Duration::from_secs(self.after_seconds)
    }
}

pub(super) fn require_unique_names(files: &[MetricFile]) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    for file in files {
        if let Some(report) = file
            .reports
            .iter()
            .find(|report| !seen.insert(&report.name))
        {
            return Err(Error::invalid(format!(
                "{}: there is another report named {}",
                file.source.name, report.name
            ))
            .hint("rename one"));
        }
    }
    Ok(())
}

/// A table's name becomes part of a file's name, and a report's is typed in commands.
fn parse_name(node: &Node) -> Result<String> {
    let name = node.text()?;
    if !text::is_plain_name(name) || name.contains(['.', '@']) {
        return Err(node
            .error(format!("{name:?} cannot be a name"))
            .hint("use only letters, digits, _ and -"));
    }
    Ok(name.to_owned())
}

fn parse_columns(nodes: &[Node], kind: &str, declared: &[&str]) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for node in nodes {
        let name = node.text()?.to_owned();
        require_declared(node, &name, kind, declared)?;
        if name.eq_ignore_ascii_case(PERIOD_COLUMN) {
            return Err(node
                .error(format!(
                    "each table of a report has a column {PERIOD_COLUMN} already"
                ))
                .hint(format!("rename the {kind}")));
        }
        if names.contains(&name) {
            return Err(node
                .error(format!("{name} is asked for twice"))
                .hint("name it once"));
        }
        names.push(name);
    }
    Ok(names)
}

fn require_declared(node: &Node, name: &str, kind: &str, declared: &[&str]) -> Result<()> {
    if declared.contains(&name) {
        return Ok(());
    }
    Err(node
        .error(format!("{name:?} is not a {kind} of this file"))
        .hint(text::suggest(name, declared.iter().copied())))
}

fn parse_schedule(node: &Node) -> Result<Schedule> {
    const LONGEST_WAIT: Duration = Duration::from_hours(366 * 24);
    node.require_known_keys(&[&["requester", "after"]])?;
    let after = node.require("after")?;
    let wait = parse_duration(after)?;
    if wait > LONGEST_WAIT {
        return Err(after
            .error("this is more than a year")
            .hint("write it like 5d"));
    }
    Ok(Schedule {
        requester: node.require("requester")?.text()?.to_owned(),
        after_seconds: wait.as_secs(),
    })
}
