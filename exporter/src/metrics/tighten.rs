//! Applying the restrictions of an edit that is not in force.
//!
//! An edit of a metric file may be waiting for review, or may lie beside a broken file. Whatever
//! access the edit takes away is taken away at once all the same.

use icelock_base::{Error, Result};
use icelock_disclosure::Dominance;
use icelock_site::{Site, Source, TableName};

use super::{Disclosure, MetricFile, Metrics};

impl Metrics {
    /// Restricts the files that are in force by their edits. `edited` has the files as they are
    /// written now.
    pub fn tighten(&mut self, edited: &[Source], site: &Site) {
        self.files
            .retain(|file| edited.iter().any(|new| new.name == file.source.name));

        for file in &mut self.files {
            let changed = edited
                .iter()
                .find(|new| new.name == file.source.name && new.digest != file.source.digest);
            let Some(changed) = changed else { continue };
            match MetricFile::parse(changed, site) {
                Ok(new) => file.tighten(new, site),
                // An edit that cannot be parsed may have restricted anything.
                Err(_) => {
                    self.suspended
                        .insert(file.table.clone(), file.source.name.clone());
                }
            }
        }
    }

    /// Stops all exports from a table, because an edit of `edited_file` may restrict it.
    pub fn suspend(&mut self, table: &TableName, edited_file: &str) {
        self.suspended.insert(table.clone(), edited_file.to_owned());
    }

    pub(crate) fn require_not_suspended(&self, table: &TableName) -> Result<()> {
        let Some(file) = self.suspended.get(table) else {
            return Ok(());
        };
        Err(Error::refused(format!(
            "an edit of {file} is not in force and may restrict {table}, so nothing of that table \
             is exported meanwhile"
        ))
        .hint("have the edit mended, approved or undone; `icelock init` says which it needs"))
    }
}

impl MetricFile {
    /// Removes what `new` no longer declares, and adds its higher labels, stricter rules and
    /// further row filters.
    fn tighten(&mut self, new: Self, site: &Site) {
        self.dimensions.retain(|dimension| {
            new.dimensions
                .iter()
                .any(|kept| kept.name == dimension.name)
        });
        for dimension in &mut self.dimensions {
            raise_label(&mut dimension.label, new.labels_of(&dimension.name), site);
        }

        self.metrics
            .retain(|metric| new.metrics.iter().any(|kept| kept.name == metric.name));
        for metric in &mut self.metrics {
            raise_label(&mut metric.label, new.labels_of(&metric.name), site);
        }

        self.reports
            .retain(|report| new.reports.iter().any(|kept| kept.name == report.name));
        self.label = self.label.join(&new.label);
        self.disclosure.tighten(new.disclosure);

        for filter in new.row_filters {
            match self
                .row_filters
                .iter_mut()
                .find(|existing| existing.condition == filter.condition)
            {
                Some(existing) => {
                    existing.people.extend(filter.people);
                    existing.destinations.extend(filter.destinations);
                }
                None => self.row_filters.push(filter),
            }
        }
        self.is_tightened = true;
    }
}

impl Disclosure {
    /// Keeps the stricter of each pair of settings.
    fn tighten(&mut self, new: Self) {
        let rules = &mut self.rules;
        rules.min_units = rules.min_units.max(new.rules.min_units);
        rules.p_percent = rules.p_percent.max(new.rules.p_percent);
        rules.dominance = match (rules.dominance, new.rules.dominance) {
            (Some(current), Some(edited)) => Some(Dominance {
                n: current.n.max(edited.n),
                k: current.k.min(edited.k),
            }),
            (current, edited) => current.or(edited),
        };

        self.round = match (self.round, new.round) {
            (Some(current), Some(edited)) => Some(stricter_base(current, edited)),
            (current, edited) => current.or(edited),
        };
        if self.unit_column().is_none() && new.unit.is_some() {
            self.unit = new.unit;
        }
    }
}

/// Raises the label of a dimension or a metric, so that it also covers the labels that the edit
/// declares on it.
fn raise_label(label: &mut Option<String>, edited_labels: Vec<&str>, site: &Site) {
    let labels: Vec<&str> = label.as_deref().into_iter().chain(edited_labels).collect();
    if !labels.is_empty() {
        *label = Some(site.labels.highest(labels).to_string());
    }
}

/// Returns the base to which figures are rounded while an edit of it awaits review. A figure that
/// is rounded to 10 and then to 15 is known more closely than either says, so only a multiple of
/// the current base is stricter.
fn stricter_base(current: u64, edited: u64) -> u64 {
    if edited > current && edited.is_multiple_of(current) {
        edited
    } else {
        current
    }
}

#[cfg(test)]
mod tests {
    use super::stricter_base;

    #[test]
    fn only_a_multiple_of_the_rounding_base_applies_without_review() {
        assert_eq!(
            [5, 10, 15, 20].map(|edited| stricter_base(10, edited)),
            [10, 10, 10, 20]
        );
    }
}
