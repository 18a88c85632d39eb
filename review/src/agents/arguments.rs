//! The arguments that each tool takes. Agents read the doc comments on their fields, as part of
//! each JSON Schema.

use icelock_base::Result;
use icelock_exporter::{ExportParameters, Filter, Format, Query};
use icelock_site::Tool;
use schemars::{JsonSchema, schema_for};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The description of a tool that an agent may call.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Offer {
    pub name: Tool,
    pub description: String,
    /// The JSON Schema of the tool's arguments.
    pub arguments: Value,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NoArguments {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Named {
    /// The metric's name, as `list_metrics` gives it.
    pub metric: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Queried {
    /// The metric's name, as `list_metrics` gives it.
    pub metric: String,
    /// The dimensions to group by, as `describe_metric` names them.
    #[serde(default)]
    pub dimensions: Vec<String>,
    /// The filters to apply. Each is written like `DIM=A,B`, `DIM!=A`, `DIM>=A` or `DIM<=A`.
    #[serde(default)]
    pub filters: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExportBody {
    /// The metrics to export. They must all be from one metric file.
    pub metrics: Vec<String>,
    /// The dimensions to group by.
    #[serde(default)]
    pub dimensions: Vec<String>,
    /// The filters to apply. Each is written like `DIM=A,B`, `DIM!=A`, `DIM>=A` or `DIM<=A`.
    #[serde(default)]
    pub filters: Vec<String>,
    /// Whether to add a total over each choice of the dimensions.
    #[serde(default)]
    pub totals: bool,
    /// The snapshot to read, given as the name of a hold or as a snapshot's id.
    pub as_of: Option<String>,
    pub format: Option<Format>,
    pub destination: String,
    /// What the export is for. Reviewers read this, and it leaves with the release.
    pub purpose: String,
}

impl Offer {
    pub(super) fn of(name: Tool) -> Self {
        let (description, arguments) = match name {
            Tool::ListMetrics => (
                "The metrics that you may ask for, with their dimensions.",
                schema_for!(NoArguments),
            ),
            Tool::DescribeMetric => (
                "One metric's definition, label, dimensions, disclosure rules and freshness.",
                schema_for!(Named),
            ),
            Tool::QueryMetric => (
                "One metric's figures, for use inside this site only. A cell that is absent may \
                 be empty or withheld: never take it for zero. Each cell uses up one of your \
                 budget, unless you repeat a query.",
                schema_for!(Queried),
            ),
            Tool::Lineage => (
                "The table, the newest snapshots and the deliveries that one metric is computed \
                 from.",
                schema_for!(Named),
            ),
            Tool::RequestExport => (
                "Ask for figures to leave this site. People decide; you are given no figures, \
                 only the request's id.",
                schema_for!(ExportBody),
            ),
        };
        Self {
            name,
            description: description.to_owned(),
            arguments: arguments.to_value(),
        }
    }
}

impl Queried {
    pub(super) fn into_query(self) -> Result<Query> {
        Ok(Query {
            filters: parse_filters(&self.filters)?,
            metrics: vec![self.metric],
            dimensions: self.dimensions,
            ..Query::default()
        })
    }
}

impl ExportBody {
    /// Parses the filters, and returns the export in the form that the exporter takes.
    pub fn ask(&self) -> Result<ExportParameters> {
        let query = Query {
            metrics: self.metrics.clone(),
            dimensions: self
                .dimensions
                .iter()
                .map(|name| name.trim().to_owned())
                .collect(),
            filters: parse_filters(&self.filters)?,
            totals: self.totals,
            as_of: self.as_of.clone(),
        };
        Ok(ExportParameters {
            query,
            destination: self.destination.clone(),
            purpose: self.purpose.clone(),
            format: self.format.unwrap_or(Format::Csv),
        })
    }
}

fn parse_filters(filters: &[String]) -> Result<Vec<Filter>> {
    filters.iter().map(|filter| filter.parse()).collect()
}
