//! Comparing two versions of a metric file, to find what one lets out that the other did not.

use icelock_site::{Site, Source};
use icelock_trust::Label;
use serde_json::{Value, json};

use super::{Dimension, Disclosure, Join, Metric, MetricFile, Metrics, RowFilter};

impl Metrics {
    /// Describes each way in which a new version of a metric file widens access. Each version is
    /// read under its own configuration. Whatever cannot be shown to be as strict as before counts
    /// as wider.
    pub fn wider_than(
        (new, new_site): (&Source, &Site),
        (old, old_site): (&Source, &Site),
    ) -> Vec<String> {
        let not_comparable = || vec!["it is another".to_owned()];
        let Ok(new) = MetricFile::parse(new, new_site) else {
            return not_comparable();
        };
        let Ok(old) = MetricFile::parse(old, old_site) else {
            return not_comparable();
        };

        let mut wider = Vec::new();
        let old_definitions = comparable_definitions(&old);
        for definition in comparable_definitions(&new) {
            if !old_definitions.contains(&definition) {
                let (what, _) = definition;
                wider.push(format!("{what} is new or changed"));
            }
        }

        let has_new_join = new
            .joins
            .iter()
            .any(|join| !old.joins.iter().any(|old_join| old_join.is_same_as(join)));
        if new.table != old.table || has_new_join {
            wider.push("it reads other tables".to_owned());
        }
        if !new.label.covers(&old.label) {
            wider.push(format!(
                "its label goes from {} to {}",
                old.label, new.label
            ));
        }
        if !old
            .row_filters
            .iter()
            .all(|filter| keeps_row_filter(&new, filter, new_site))
        {
            wider.push("a row filter is changed, or gone".to_owned());
        }
        if !new.disclosure.is_as_strict_as(&old.disclosure) {
            wider.push(format!(
                "its rules go from \"{}\" to \"{}\"",
                old.disclosure.describe(),
                new.disclosure.describe()
            ));
        }
        wider
    }

    /// Returns a label that covers all that these files declare. A file that cannot be parsed
    /// counts as the top level.
    pub fn highest_label<'a>(sources: impl Iterator<Item = &'a Source>, site: &Site) -> Label {
        let mut highest = site.labels.lowest();
        for source in sources {
            let label = match MetricFile::parse(source, site) {
                Ok(file) => file.highest_label(site),
                Err(_) => site.labels.top(),
            };
            highest = highest.join(&label);
        }
        highest
    }
}

impl Disclosure {
    /// Returns whether each of these settings protects at least as much as the same setting of
    /// `old`.
    pub(crate) fn is_as_strict_as(&self, old: &Self) -> bool {
        let keeps_threshold = self.rules.min_units >= old.rules.min_units;
        // A rule that is switched off is `None`, which is less than any percentage.
        let keeps_p_percent = self.rules.p_percent >= old.rules.p_percent;
        let keeps_dominance = match old.rules.dominance {
            Some(old_rule) => self
                .rules
                .dominance
                .is_some_and(|rule| rule.n >= old_rule.n && rule.k <= old_rule.k),
            None => true,
        };
        let keeps_unit = old.unit_column().is_none() || self.unit == old.unit;
        let keeps_rounding = match old.round {
            Some(old_base) => self.round.is_some_and(|base| base.is_multiple_of(old_base)),
            None => true,
        };
        keeps_threshold && keeps_p_percent && keeps_dominance && keeps_unit && keeps_rounding
    }
}

impl Dimension {
    /// Returns whether two dimensions are the same, apart from their descriptions and their labels.
    pub(crate) fn means_the_same_as(&self, other: &Self) -> bool {
        self.name == other.name
            && self.expr == other.expr
            && self.grain == other.grain
            && self.join == other.join
    }
}

impl Metric {
    /// Returns whether two metrics are the same, apart from their descriptions and their labels.
    pub(crate) fn means_the_same_as(&self, other: &Self) -> bool {
        self.name == other.name && self.formula() == other.formula()
    }
}

impl Join {
    fn is_same_as(&self, other: &Self) -> bool {
        self.name == other.name && self.table == other.table && self.on == other.on
    }
}

/// Returns each dimension, metric and scheduled report of a file: the words that name it, and its
/// definition without its description.
fn comparable_definitions(file: &MetricFile) -> Vec<(String, Value)> {
    let mut definitions = Vec::new();
    for dimension in &file.dimensions {
        definitions.push((
            format!("the dimension {}", dimension.name),
            without_description(json!(dimension)),
        ));
    }
    for metric in &file.metrics {
        definitions.push((
            format!("the metric {}", metric.name),
            without_description(json!(metric)),
        ));
    }
    // A schedule asks in someone's name. Any other report asks only what its requester could type.
    for report in file
        .reports
        .iter()
        .filter(|report| report.schedule.is_some())
    {
        definitions.push((
            format!("the scheduled report {}", report.name),
            without_description(json!(report)),
        ));
    }
    definitions
}

fn without_description(mut definition: Value) -> Value {
    if let Some(fields) = definition.as_object_mut() {
        fields.remove("description");
    }
    definition
}

/// Returns whether a file still applies an old row filter to each of its people and destinations
/// that the site still has.
fn keeps_row_filter(file: &MetricFile, old: &RowFilter, site: &Site) -> bool {
    let same_condition: Vec<&RowFilter> = file
        .row_filters
        .iter()
        .filter(|filter| filter.condition == old.condition)
        .collect();

    let mut people = old
        .people
        .iter()
        .filter(|name| site.people.contains_key(*name));
    let keeps_people = people.all(|name| {
        same_condition
            .iter()
            .any(|filter| filter.people.contains(name))
    });

    let mut destinations = old
        .destinations
        .iter()
        .filter(|name| site.destinations.contains_key(*name));
    let keeps_destinations = destinations.all(|name| {
        same_condition
            .iter()
            .any(|filter| filter.destinations.contains(name))
    });

    keeps_people && keeps_destinations
}
