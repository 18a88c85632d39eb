//! Renders the metrics that can be exported, as a list or one in full.

use icelock_base::text::{self, printable};
use icelock_exporter::{Dimension, Freshness, MetricView};

use super::{columns, facts, or_blank, sections, text_table, time};

pub fn metrics(metrics: &[MetricView]) -> String {
    text_table(
        ["METRIC", "FILE", "LABEL", "IS", "BY"],
        metrics.iter().map(metric_row),
    )
}

pub fn metric(view: &MetricView) -> String {
    let name = printable(&format!("{}.{}", view.file, view.name));
    let data = match &view.freshness {
        Some(source) => freshness(source),
        None => "none yet".to_owned(),
    };
    let summary = facts([
        ("About", view.definition.description.clone()),
        ("Is", Some(view.formula.clone())),
        ("Label", Some(view.label.clone())),
        ("Table", Some(view.table.to_string())),
        ("Data", Some(data)),
        ("Rules", Some(view.disclosure.describe())),
    ]);
    let dimensions = sections([(
        "Dimensions",
        columns("  ", view.dimensions.iter().map(dimension_row)),
    )]);

    format!("{name}\n{summary}{dimensions}")
}

/// Says how recent the data in a table is.
pub fn freshness(source: &Freshness) -> String {
    let suffix = if source.is_stale { " (stale)" } else { "" };
    format!("{} as of {}{suffix}", source.table, time(source.as_of))
}

fn metric_row(view: &MetricView) -> [String; 5] {
    let dimensions = text::list(view.dimensions.iter().map(|dimension| &dimension.name));
    [
        view.name.clone(),
        view.file.clone(),
        view.label.clone(),
        text::clipped(&view.formula),
        dimensions,
    ]
}

fn dimension_row(dimension: &Dimension) -> [String; 4] {
    let grain = or_blank(dimension.grain.map(|grain| format!("the {grain} of ")));
    let join = or_blank(dimension.join.as_ref().map(|join| format!(", in {join}")));
    [
        dimension.name.clone(),
        format!("{grain}{}{join}", dimension.expr),
        or_blank(dimension.label.as_ref()),
        or_blank(dimension.description.as_ref()),
    ]
}
