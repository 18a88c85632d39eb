//! The label of a metric file's own text, whose expressions and filters can quote values.

use icelock_site::{Site, Source};
use icelock_trust::Label;

use super::MetricFile;
use crate::Exporter;

impl Exporter<'_> {
    /// Returns the label of the text of a metric file, in any of its versions.
    pub fn label_of_definition(&self, source: &Source) -> Label {
        let site = self.site;
        let Ok(file) = MetricFile::parse(source, site) else {
            // A file that cannot be parsed may quote any table, or any column.
            let mut label = site.labels.top().join(&site.highest_feed_label());
            for classification in self
                .classified
                .iter()
                .flat_map(|(_, columns)| columns.values())
            {
                label = label.join(classification);
            }
            return label;
        };

        let mut label = file.highest_label(site);
        if !file.row_filters.is_empty() {
            label = label.join(&site.label_of_table(&file.table));
        }

        // An expression that mentions a classified column may quote its values.
        let expressions = file.lowercase_expressions();
        for table in file
            .joins
            .iter()
            .map(|join| &join.table)
            .chain([&file.table])
        {
            let Some(columns) = self.classified.get(table) else {
                continue;
            };
            for (column, classification) in columns {
                if expressions.contains(&column.to_lowercase()) {
                    label = label.join(classification);
                }
            }
        }
        label
    }
}

impl MetricFile {
    /// Returns a label that covers those which are declared on the file, its dimensions and its
    /// metrics.
    pub(super) fn highest_label(&self, site: &Site) -> Label {
        let dimension_labels = self
            .dimensions
            .iter()
            .filter_map(|dimension| dimension.label.as_ref());
        let metric_labels = self
            .metrics
            .iter()
            .filter_map(|metric| metric.label.as_ref());
        self.label
            .join(&site.labels.highest(dimension_labels.chain(metric_labels)))
    }

    /// Returns all the SQL that is written in the file, in lower case, with each expression on a
    /// new line.
    fn lowercase_expressions(&self) -> String {
        let dimensions = self.dimensions.iter().map(|dimension| &dimension.expr);
        let metrics = self
            .metrics
            .iter()
            .flat_map(|metric| metric.expr.iter().chain(&metric.filter));
        let join_keys = self.joins.iter().flat_map(|join| join.on.iter().flatten());
        let row_filters = self.row_filters.iter().map(|filter| &filter.condition);

        let expressions = dimensions
            .chain(metrics)
            .chain(join_keys)
            .chain(row_filters);
        let lines: Vec<String> = expressions.map(|sql| sql.to_lowercase()).collect();
        lines.join("\n")
    }
}
