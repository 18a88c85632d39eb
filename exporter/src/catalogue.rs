//! What may be asked for, as one person may see it.

use icelock_base::{Error, ErrorKind, Result};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::Binder;
use crate::metrics::MetricFile;
use crate::{Dimension, Disclosure, Exporter, Freshness, Metric};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct MetricView {
    pub name: String,
    /// The name of its metric file. The metrics of one request share one.
    pub file: String,
    pub table: TableName,
    pub label: String,
    pub formula: String,
    pub definition: Metric,
    /// Each has a `label` if it raises the file's.
    pub dimensions: Vec<Dimension>,
    pub disclosure: Disclosure,
    /// Null if its table has no data that may be read.
    pub freshness: Option<Freshness>,
}

impl Exporter<'_> {
    /// All whose label `covers` holds for.
    pub fn catalogue(&self, covers: &dyn Fn(&str) -> bool) -> Result<Vec<MetricView>> {
        let files = self.metrics.files().iter().filter(|file| covers(&file.label.to_string()));
        Ok(files.map(|file| self.views(file, covers)).collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn describe(&self, name: &str, covers: &dyn Fn(&str) -> bool) -> Result<MetricView> {
        let (file, found) = self.metrics.find(&[name.to_owned()], covers, &|| self.listed_metrics(covers))?;
        let view =
            self.views(file, covers)?.into_iter().find(|view| found.iter().any(|metric| metric.name == view.name));
        view.ok_or_else(|| {
            Error::refused(format!("{name} reads a column that is classified above your clearance"))
                .hint("choose another metric")
        })
    }

    /// For a hint, which must name nothing that the catalogue hides.
    pub(crate) fn listed_metrics(&self, covers: &dyn Fn(&str) -> bool) -> Vec<String> {
        self.catalogue(covers).unwrap_or_default().into_iter().map(|view| view.name).collect()
    }

    pub(crate) fn listed_dimensions(&self, file: &MetricFile, covers: &dyn Fn(&str) -> bool) -> Vec<String> {
        let first = self.views(file, covers).unwrap_or_default().into_iter().take(1);
        first.flat_map(|view| view.dimensions).map(|dimension| dimension.name).collect()
    }

    fn views(&self, file: &MetricFile, covers: &dyn Fn(&str) -> bool) -> Result<Vec<MetricView>> {
        let freshness = match self.pin(file, &self.table(&file.table)?, None) {
            Err(none) if none.kind == ErrorKind::Refused => None,
            pinned => Some(pinned?),
        };
        let (mut binder, mut dimensions, mut views) = (Binder::new(self, file)?, Vec::new(), Vec::new());
        let label_of = |name: &String, binder: &mut Binder<'_>| {
            self.label_of(file, [name].into_iter(), &std::mem::take(&mut binder.reads))
                .map(|(label, _)| label.to_string())
        };
        for dimension in &file.dimensions {
            binder.dimension(dimension, &mut |_| Ok(0))?;
            let label = label_of(&dimension.name, &mut binder)?;
            dimensions.extend(
                covers(&label).then(|| Dimension {
                    label: (label != file.label.to_string()).then_some(label),
                    ..dimension.clone()
                }),
            );
        }
        for metric in &file.metrics {
            binder.figure(metric)?;
            let label = label_of(&metric.name, &mut binder)?;
            views.extend(covers(&label).then(|| MetricView {
                name: metric.name.clone(),
                file: file.name.clone(),
                table: file.table.clone(),
                formula: metric.formula(),
                definition: metric.clone(),
                dimensions: dimensions.clone(),
                disclosure: file.disclosure.clone(),
                freshness: freshness.clone(),
                label,
            }));
        }
        Ok(views)
    }
}
