//! The label of a metric file's own text, whose expressions and filters can quote values.

use icelock_site::{Site, Source};
use icelock_trust::Label;

use super::MetricFile;
use crate::Exporter;

impl Exporter<'_> {
    /// Of any version of a metric file. One that cannot be read may quote any table, or any column.
    pub fn label_of_definition(&self, source: &Source) -> Label {
        let site = self.site;
        let Ok(file) = MetricFile::parse(source, site) else {
            let columns = self.classified.values().flat_map(|columns| columns.values());
            return columns.fold(site.labels.top().join(&site.highest_feed_label()), |label, other| label.join(other));
        };
        let mut label = file.highest_label(site);
        if !file.row_filters.is_empty() {
            label = label.join(&site.label_of_table(&file.table));
        }
        let of_dimensions = file.dimensions.iter().map(|one| &one.expr);
        let of_metrics = file.metrics.iter().flat_map(|one| one.expr.iter().chain(&one.filter));
        let of_joins = file.joins.iter().flat_map(|join| join.on.iter().flatten());
        let of_row_filters = file.row_filters.iter().map(|filter| &filter.condition);
        let expressions = of_dimensions.chain(of_metrics).chain(of_joins).chain(of_row_filters);
        let text = Vec::from_iter(expressions.map(|sql| sql.to_lowercase())).join("\n");
        for table in file.joins.iter().map(|join| &join.table).chain([&file.table]) {
            for (column, classified) in self.classified.get(table).into_iter().flatten() {
                if text.contains(&column.to_lowercase()) {
                    label = label.join(classified);
                }
            }
        }
        label
    }
}

impl MetricFile {
    /// Of the file, its dimensions and its metrics, as they are declared.
    pub(super) fn highest_label(&self, site: &Site) -> Label {
        let of_dimensions = self.dimensions.iter().flat_map(|one| &one.label);
        self.label.join(&site.labels.highest(of_dimensions.chain(self.metrics.iter().flat_map(|one| &one.label))))
    }
}
