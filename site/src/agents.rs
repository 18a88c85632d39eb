//! The `[agents]` of `icelock.toml`, which say what each agent may do through the MCP gateway.

use std::collections::BTreeSet;

use icelock_base::word_enum;
use serde::Deserialize;

word_enum! {
    /// A tool of the MCP gateway.
    Tool {
        ListMetrics = "list_metrics",
        DescribeMetric = "describe_metric",
        QueryMetric = "query_metric",
        Lineage = "lineage",
        RequestExport = "request_export",
    }
}

/// The permissions and budgets of one person with the role `agent`. An agent that is not declared
/// may call nothing.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    pub tools: BTreeSet<Tool>,
    pub calls_per_minute: u32,
    /// The number of cells that the agent may ever be told. It is a lifetime total, because
    /// disclosure control forgets none of them.
    pub cells: u64,
    /// The number of the agent's export requests that may await review at once.
    pub pending_exports: usize,
}

impl Default for Agent {
    fn default() -> Self {
        Self {
            tools: BTreeSet::new(),
            calls_per_minute: 60,
            cells: 1000,
            pending_exports: 3,
        }
    }
}
