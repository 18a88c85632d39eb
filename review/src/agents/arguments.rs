//! What each tool takes. The comments here are what an agent reads.

use icelock_base::Result;
use icelock_exporter::{Ask, Filter, Format, Query};
use icelock_site::Tool;
use schemars::{JsonSchema, schema_for};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A tool, as an agent is told of it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Offer {
    pub name: Tool,
    pub description: String,
    /// A JSON Schema.
    pub arguments: Value,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NoArguments {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Named {
    /// A name from `list_metrics`.
    pub metric: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Queried {
    /// A name from `list_metrics`.
    pub metric: String,
    /// To group by, from `describe_metric`.
    #[serde(default)]
    pub dimensions: Vec<String>,
    /// Each like `DIM=A,B`, `DIM!=A`, `DIM>=A` or `DIM<=A`.
    #[serde(default)]
    pub filters: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExportBody {
    /// From one metric file.
    pub metrics: Vec<String>,
    /// To group by.
    #[serde(default)]
    pub dimensions: Vec<String>,
    /// Each like `DIM=A,B`, `DIM!=A`, `DIM>=A` or `DIM<=A`.
    #[serde(default)]
    pub filters: Vec<String>,
    /// Also a total over each choice of the dimensions.
    #[serde(default)]
    pub totals: bool,
    /// A hold, or a snapshot's id.
    pub as_of: Option<String>,
    pub format: Option<Format>,
    pub destination: String,
    /// Reviewers read it, and it leaves with the release.
    pub purpose: String,
}

impl Offer {
    pub(super) fn of(name: Tool) -> Self {
        let (description, arguments) = match name {
            Tool::ListMetrics => ("The metrics that you may ask for, with their dimensions.", schema_for!(NoArguments)),
            Tool::DescribeMetric => {
                ("One metric's definition, label, dimensions, disclosure rules and freshness.", schema_for!(Named))
            }
            Tool::QueryMetric => (
                "One metric's figures, for use inside this site only. A cell that is absent may be empty or withheld: never take it for zero. \
                 Each cell uses up one of your budget, unless you repeat a query.",
                schema_for!(Queried),
            ),
            Tool::Lineage => (
                "The table, the newest snapshots and the deliveries that one metric is computed from.",
                schema_for!(Named),
            ),
            Tool::RequestExport => (
                "Ask for figures to leave this site. People decide; you are given no figures, only the request's id.",
                schema_for!(ExportBody),
            ),
        };
        Self { name, description: description.to_owned(), arguments: arguments.to_value() }
    }
}

impl Queried {
    pub fn query(self) -> Result<Query> {
        Ok(Query {
            filters: parsed(&self.filters)?,
            metrics: vec![self.metric],
            dimensions: self.dimensions,
            ..Query::default()
        })
    }
}

impl ExportBody {
    pub fn ask(&self) -> Result<Ask> {
        let query = Query {
            metrics: self.metrics.clone(),
            dimensions: self.dimensions.iter().map(|name| name.trim().to_owned()).collect(),
            filters: parsed(&self.filters)?,
            totals: self.totals,
            as_of: self.as_of.clone(),
        };
        Ok(Ask {
            query,
            destination: self.destination.clone(),
            purpose: self.purpose.clone(),
            format: self.format.unwrap_or(Format::Csv),
        })
    }
}

fn parsed(filters: &[String]) -> Result<Vec<Filter>> {
    filters.iter().map(|filter| filter.parse()).collect()
}
