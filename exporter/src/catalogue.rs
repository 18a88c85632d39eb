//! The catalogue of metrics and dimensions that one person may see and ask for.

use icelock_base::{Error, ErrorKind, Result};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::Binder;
use crate::metrics::MetricFile;
use crate::{Dimension, Disclosure, Exporter, Freshness, Metric};

/// A metric that can be exported, with the dimensions by which it can be grouped.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct MetricView {
    pub name: String,
    /// The name of its metric file. All the metrics of one request must come from the same file.
    pub file: String,
    pub table: TableName,
    pub label: String,
    pub formula: String,
    pub definition: Metric,
    /// The dimensions of its metric file. A dimension has a `label` only if it raises the file's
    /// label.
    pub dimensions: Vec<Dimension>,
    pub disclosure: Disclosure,
    /// How recent its data is. This is null if its table has no data that may be read.
    pub freshness: Option<Freshness>,
}

impl Exporter<'_> {
    /// Returns every metric that a viewer may see. `covers` says whether the viewer is cleared for
    /// a label.
    pub fn catalogue(&self, covers: &dyn Fn(&str) -> bool) -> Result<Vec<MetricView>> {
        let mut views = Vec::new();
        for file in self.metrics.files() {
            if covers(&file.label.to_string()) {
                views.extend(self.metric_views(file, covers)?);
            }
        }
        Ok(views)
    }

    /// Returns one metric of the catalogue. Fails if the viewer may not see it.
    pub fn describe(&self, name: &str, covers: &dyn Fn(&str) -> bool) -> Result<MetricView> {
        let (file, found) = self.metrics.find(&[name.to_owned()], covers, &|| {
            self.visible_metric_names(covers)
        })?;
        let views = self.metric_views(file, covers)?;
        let view = views
            .into_iter()
            .find(|view| found.iter().any(|metric| metric.name == view.name));
        view.ok_or_else(|| {
            Error::refused(format!(
                "{name} reads a column that is classified above your clearance"
            ))
            .hint("choose another metric")
        })
    }

    /// Returns the metrics that a hint may suggest. A hint must name nothing that the catalogue
    /// hides.
    pub(crate) fn visible_metric_names(&self, covers: &dyn Fn(&str) -> bool) -> Vec<String> {
        self.catalogue(covers)
            .unwrap_or_default()
            .into_iter()
            .map(|view| view.name)
            .collect()
    }

    /// Returns the dimensions of a metric file that a hint may suggest.
    pub(crate) fn visible_dimension_names(
        &self,
        file: &MetricFile,
        covers: &dyn Fn(&str) -> bool,
    ) -> Vec<String> {
        // All the metrics of a file have the same dimensions.
        let views = self.metric_views(file, covers).unwrap_or_default();
        let Some(first) = views.into_iter().next() else {
            return Vec::new();
        };
        first
            .dimensions
            .into_iter()
            .map(|dimension| dimension.name)
            .collect()
    }

    pub(crate) fn metric_views(
        &self,
        file: &MetricFile,
        covers: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<MetricView>> {
        let freshness = match self.pin(file, &self.load_table(&file.table)?, None) {
            Ok(freshness) => Some(freshness),
            // The table has no data that may be read.
            Err(error) if error.kind == ErrorKind::Refused => None,
            Err(error) => return Err(error),
        };
        let mut binder = Binder::new(self, file)?;

        let mut dimensions = Vec::new();
        for dimension in &file.dimensions {
            binder.check_dimension(dimension)?;
            let label = self.label_of_last_bound(file, &dimension.name, &mut binder)?;
            if covers(&label) {
                let is_raised = label != file.label.to_string();
                let label = if is_raised { Some(label) } else { None };
                dimensions.push(Dimension {
                    label,
                    ..dimension.clone()
                });
            }
        }

        let mut views = Vec::new();
        for metric in &file.metrics {
            binder.bind_metric(metric)?;
            let label = self.label_of_last_bound(file, &metric.name, &mut binder)?;
            if covers(&label) {
                views.push(MetricView {
                    name: metric.name.clone(),
                    file: file.name.clone(),
                    table: file.table.clone(),
                    formula: metric.formula(),
                    definition: metric.clone(),
                    dimensions: dimensions.clone(),
                    disclosure: file.disclosure.clone(),
                    freshness: freshness.clone(),
                    label,
                });
            }
        }
        Ok(views)
    }

    /// Returns the label of the dimension or metric that was just bound, and clears the binder's
    /// reads for the next.
    fn label_of_last_bound(
        &self,
        file: &MetricFile,
        name: &str,
        binder: &mut Binder<'_>,
    ) -> Result<String> {
        let reads = std::mem::take(&mut binder.reads);
        let (label, _reason) = self.result_label(file, std::iter::once(name), &reads)?;
        Ok(label.to_string())
    }
}
