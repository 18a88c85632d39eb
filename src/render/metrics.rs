use icelock_base::text::{
    printable, {self},
};
use icelock_exporter::{Dimension, Freshness, MetricView};

use super::{columns, facts, headed, or_blank, sections, time};

pub fn metrics(metrics: &[MetricView]) -> String {
    let row = |view: &MetricView| {
        let dimensions = text::list(view.dimensions.iter().map(|dimension| &dimension.name));
        [view.name.clone(), view.file.clone(), view.label.clone(), text::clipped(&view.formula), dimensions]
    };
    headed(["METRIC", "FILE", "LABEL", "IS", "BY"], metrics.iter().map(row))
}

pub fn metric(view: &MetricView) -> String {
    let known = facts([
        ("About", view.definition.description.clone()),
        ("Is", Some(view.formula.clone())),
        ("Label", Some(view.label.clone())),
        ("Table", Some(view.table.to_string())),
        ("Data", Some(view.freshness.as_ref().map_or("none yet".to_owned(), freshness))),
        ("Rules", Some(view.disclosure.describe())),
    ]);
    let dimension = |one: &Dimension| {
        let (grain, join) =
            (one.grain.map(|grain| format!("the {grain} of ")), one.join.as_ref().map(|join| format!(", in {join}")));
        [
            one.name.clone(),
            format!("{}{}{}", or_blank(grain), one.expr, or_blank(join)),
            or_blank(one.label.as_ref()),
            or_blank(one.description.as_ref()),
        ]
    };
    printable(&format!("{}.{}", view.file, view.name))
        + "\n"
        + &known
        + &sections([("Dimensions", columns("  ", view.dimensions.iter().map(dimension)))])
}

pub fn freshness(source: &Freshness) -> String {
    format!("{} as of {}{}", source.table, time(source.as_of), if source.is_stale { " (stale)" } else { "" })
}
