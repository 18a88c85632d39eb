//! Checking whether a frozen export may still leave. This is done when a reviewer looks at it, when
//! one approves it, and at its release.

use icelock_base::{Error, Result};
use icelock_ledger::{ExportDossier, Request, Session};
use icelock_site::{Destination, TableName};
use icelock_trust::Label;

use crate::metrics::MetricFile;
use crate::table_update::last_transfer;
use crate::{Exporter, Question};

impl<'a> Exporter<'a> {
    /// Returns the destination of a frozen export, provided that everything on which the export
    /// rests still holds. The ledger's `Panel` checks the same for its requester. A refusal names
    /// no value and no row filter, because the requester reads it.
    pub fn still_permitted(
        &self,
        session: &mut Session<'_>,
        request: &Request,
        export: &ExportDossier,
    ) -> Result<&'a Destination> {
        let refuse = |objection: String| {
            let id = request.id;
            let hint = match export.submission {
                Some(_) => format!(
                    "have it given a new version with `icelock submit --revises {id}`, or reject it"
                ),
                None => format!("reject {id}, and have it asked for again"),
            };
            Error::refused(objection).hint(hint)
        };

        let Some(destination) = self.site.destinations.get(&export.destination) else {
            return Err(refuse(format!(
                "the destination {} is no longer declared",
                export.destination
            )));
        };
        if request.has_begun_to_leave() {
            return Ok(destination);
        }
        if let Some(objection) = self.find_objection(session, request, export, destination)? {
            return Err(refuse(objection));
        }
        for table in request.table.iter().chain(export.joined.keys()) {
            self.metrics.require_not_suspended(table)?;
        }
        Ok(destination)
    }

    /// Returns the label that a frozen export would get today. Classifications can be raised while
    /// it waits.
    pub fn label_today(&self, export: &ExportDossier) -> Result<Label> {
        let mut label = self.site.labels.parse(&export.label)?;

        let is_whole_table = !export.table_files.is_empty();
        for (table, columns) in &export.columns {
            for classification in columns
                .iter()
                .filter_map(|column| self.classification_of(table, column))
            {
                label = label.join(classification);
            }
            if is_whole_table {
                label = label.join(&self.site.label_of_table(table));
            }
        }

        let Some(file) = self.metric_file_of(export) else {
            return Ok(label);
        };
        let declared = self
            .site
            .labels
            .highest(export.names.iter().flat_map(|name| file.labels_of(name)));
        label = label.join(&file.label).join(&declared);

        // A dimension from a joined table reveals as much as the keys of the join do.
        let used_dimensions = file
            .dimensions
            .iter()
            .filter(|dimension| export.names.contains(&dimension.name));
        for join in used_dimensions.filter_map(|dimension| file.join_of(dimension)) {
            for [key, joined_key] in &join.on {
                if let Some(classification) = self.classification_of(&file.table, key) {
                    label = label.join(classification);
                }
                if let Some(classification) = self.classification_of(&join.table, joined_key) {
                    label = label.join(classification);
                }
            }
        }
        Ok(label)
    }

    /// Returns a label that covers the rows behind an export's figures, both as they were labelled
    /// when it was made and as they are today. Returns `None` if one of those labels can no longer
    /// be read.
    pub fn source_label(&self, request: &Request, export: &ExportDossier) -> Option<Label> {
        let mut label = self.label_today(export).ok()?;
        if let Some(recorded) = &export.source_label {
            label = label.join(&self.site.labels.parse(recorded).ok()?);
        }
        for table in request.table.iter().chain(export.joined.keys()) {
            label = label.join(&self.site.label_of_table(table));
        }
        Some(label)
    }

    /// Returns the label of a column, if it is classified.
    pub(crate) fn classification_of(&self, table: &TableName, column: &str) -> Option<&'a Label> {
        self.classified.get(table)?.get(column)
    }

    /// Returns the first reason why an export may no longer leave, if there is one.
    fn find_objection(
        &self,
        session: &mut Session<'_>,
        request: &Request,
        export: &ExportDossier,
        destination: &Destination,
    ) -> Result<Option<String>> {
        if let Some(objection) = self.objection_to_label(request, export, destination) {
            return Ok(Some(objection));
        }
        if let Some(submission) = &export.submission {
            return Ok(self.objection_to_files(submission, &export.label, destination));
        }
        if let Some([delivery, change]) = session.retracted_from(request, export)? {
            return Ok(Some(format!(
                "{} read the rows of {delivery}, which {change} has retracted since",
                request.id
            )));
        }
        if request.is_exceptional()
            && let Some(table) = &request.table
            && let Some(requester) = request.author(self.site)
            && let Err(refusal) = self.require_unfiltered(table, requester, destination)
        {
            return Ok(Some(refusal.message));
        }

        // The other site would otherwise go back to an older state of the table.
        if request.is_exceptional()
            && let Some(table) = &request.table
            && let Some(last) = last_transfer(session, table, &destination.name)?
            && last.id > request.id
        {
            return Ok(Some(format!(
                "{} has left with a later state of {table}",
                last.id
            )));
        }

        let Some(question) = Question::of(session, export)? else {
            return Ok(Some("a purge has erased its query".to_owned()));
        };
        if let Some(feed_name) = question.about.get("feed")
            && let Some(feed) = self.site.feeds.get(feed_name)
            && !self.site.labels.highest(&request.label).covers(&feed.label)
        {
            return Ok(Some(format!(
                "the feed {}, of which it speaks, is now labelled {}",
                feed.name, feed.label
            )));
        }

        // Only aggregates have a metric file.
        let Some(definition) = &export.definition else {
            return Ok(None);
        };
        let Some(file) = self.metric_file_of(export) else {
            return Ok(Some(format!(
                "the metric file {} is no longer in force",
                definition.name
            )));
        };
        if let Err(refusal) = file.require_safe_rules(self.site) {
            return Ok(Some(refusal.message));
        }
        if let Some(objection) = objection_to_definition(file, request, &question) {
            return Ok(Some(objection));
        }
        if let Some(requester) = request.author(self.site)
            && file
                .row_filters_for(requester, Some(destination))
                .any(|filter| !was_applied(&filter.condition, &question))
        {
            return Ok(Some(format!(
                "{} has a row filter that {} was computed without",
                definition.name, request.id
            )));
        }
        Ok(None)
    }

    fn objection_to_label(
        &self,
        request: &Request,
        export: &ExportDossier,
        destination: &Destination,
    ) -> Option<String> {
        let id = request.id;
        let label = &export.label;
        let today = match self.label_today(export) {
            Ok(today) => today,
            Err(cause) => return Some(format!("the label of {id} can no longer be read: {cause}")),
        };

        if today.to_string() != *label {
            Some(format!(
                "{id} is labelled {label}, and what it reads is now classified {today}"
            ))
        } else if request.is_exceptional() && !destination.raw_tables {
            Some(format!(
                "the destination {} no longer allows raw tables",
                destination.name
            ))
        } else if !destination.label.covers(&today) {
            Some(format!(
                "the destination {} no longer covers the label {label}",
                destination.name
            ))
        } else {
            None
        }
    }

    /// Returns the version of an export's metric file that is in force today.
    fn metric_file_of(&self, export: &ExportDossier) -> Option<&'a MetricFile> {
        let definition = export.definition.as_ref()?;
        self.metrics
            .files()
            .iter()
            .find(|file| file.source.name == definition.name)
    }
}

/// Compares what an export asked for with what its metric file declares today.
fn objection_to_definition(
    file: &MetricFile,
    request: &Request,
    question: &Question,
) -> Option<String> {
    let name = &file.source.name;
    if request.table.as_ref() != Some(&file.table) {
        return Some(format!("{name} now reads another table"));
    }

    let redefined = |used: &str| format!("{name} no longer declares {used} as it did");
    for used in question.dimensions.iter().chain(&question.filtered) {
        if !file
            .dimensions
            .iter()
            .any(|declared| declared.means_the_same_as(used))
        {
            return Some(redefined(&used.name));
        }
    }
    for used in &question.metrics {
        if !file
            .metrics
            .iter()
            .any(|declared| declared.means_the_same_as(used))
        {
            return Some(redefined(&used.name));
        }
    }

    let is_strict_enough = question
        .disclosure
        .as_ref()
        .is_some_and(|applied| applied.is_as_strict_as(&file.disclosure));
    if !is_strict_enough {
        return Some(format!(
            "{name} has stricter rules now: {}",
            file.disclosure.describe()
        ));
    }
    None
}

/// Returns whether a question was computed with the row filter that has this condition.
fn was_applied(condition: &str, question: &Question) -> bool {
    let applied = question.row_filters.as_deref().unwrap_or_default();
    // In the SQL, each row filter has a pair of brackets around it.
    applied
        .iter()
        .any(|sql| sql[1..sql.len() - 1].trim() == condition.trim())
}
