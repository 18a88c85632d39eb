use std::collections::BTreeSet;

use icelock_trust::word_enum;
use serde::Deserialize;

word_enum! {
    Tool {
        ListMetrics = "list_metrics",
        DescribeMetric = "describe_metric",
        QueryMetric = "query_metric",
        Lineage = "lineage",
        RequestExport = "request_export",
    }
}

/// What one person of the role `agent` may do. One who is not declared may call nothing.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    pub tools: BTreeSet<Tool>,
    pub calls_per_minute: u32,
    /// In all, ever, since the memory forgets none of them.
    pub cells: u64,
    pub pending_exports: usize,
}

impl Default for Agent {
    fn default() -> Self {
        Self { tools: BTreeSet::new(), calls_per_minute: 60, cells: 1000, pending_exports: 3 }
    }
}
