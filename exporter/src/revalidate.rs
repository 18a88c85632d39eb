//! Whether a frozen export may still leave. It is asked when a reviewer looks, when one approves, and at the release.

use icelock_base::{Error, Result};
use icelock_ledger::{ExportDossier, Request, Session};
use icelock_site::Destination;
use icelock_trust::Label;

use crate::metrics::MetricFile;
use crate::{Exporter, Question};

impl<'a> Exporter<'a> {
    /// The destination of a frozen export, provided that all on which it rests still holds. The ledger's `Panel` asks
    /// the same of its requester. A refusal names no value and no row filter, since the requester reads it.
    pub fn still_permitted(
        &self,
        session: &mut Session<'_>,
        request: &Request,
        export: &ExportDossier,
    ) -> Result<&'a Destination> {
        let objection = match self.site.destinations.get(&export.destination) {
            None => format!("the destination {} is no longer declared", export.destination),
            Some(destination) if request.has_begun_to_leave() => return Ok(destination),
            Some(destination) => match self.objection(session, request, export, destination)? {
                Some(objection) => objection,
                None => {
                    let mut tables = request.table.iter().chain(export.joined.keys());
                    tables.try_for_each(|table| self.metrics.require_not_suspended(table))?;
                    return Ok(destination);
                }
            },
        };
        Err(Error::refused(objection).hint(format!("reject {}, and have it asked for again", request.id)))
    }

    /// The label that a frozen export would get today. Classifications can be raised while it waits.
    pub fn label_today(&self, export: &ExportDossier) -> Result<Label> {
        let mut label = self.site.labels.parse(&export.label)?;
        for (table, columns) in &export.columns {
            for classified in columns.iter().filter_map(|column| self.classified.get(table)?.get(column)) {
                label = label.join(classified);
            }
            if !export.table_files.is_empty() {
                label = label.join(&self.site.label_of_table(table));
            }
        }
        if let Some(file) = self.file_of(export) {
            let declared = self.site.labels.highest(export.names.iter().flat_map(|name| file.labels_of(name)));
            label = label.join(&file.label).join(&declared);
            let used = file.dimensions.iter().filter(|dimension| export.names.contains(&dimension.name));
            for join in used.filter_map(|dimension| file.join_of(dimension)) {
                for (table, key) in join.on.iter().flat_map(|[own, theirs]| [(&file.table, own), (&join.table, theirs)])
                {
                    let classified = self.classified.get(table).and_then(|columns| columns.get(key));
                    label = classified.into_iter().fold(label, |label, other| label.join(other));
                }
            }
        }
        Ok(label)
    }

    /// Of the rows behind an export's figures, then and today. `None` if a label can no longer be read.
    pub fn source_label(&self, request: &Request, export: &ExportDossier) -> Option<Label> {
        let mut label = self.label_today(export).ok()?;
        if let Some(then) = &export.source_label {
            label = label.join(&self.site.labels.parse(then).ok()?);
        }
        let tables = request.table.iter().chain(export.joined.keys());
        Some(tables.fold(label, |label, table| label.join(&self.site.label_of_table(table))))
    }

    fn objection(
        &self,
        session: &mut Session<'_>,
        request: &Request,
        export: &ExportDossier,
        destination: &Destination,
    ) -> Result<Option<String>> {
        if let Some(objection) = self.objection_to_label(request, export, destination) {
            return Ok(Some(objection));
        }
        if let Some([delivery, change]) = session.retracted_from(request, export)? {
            return Ok(Some(format!("{} read the rows of {delivery}, which {change} has retracted since", request.id)));
        }
        if request.is_exceptional()
            && let Some((table, requester)) = request.table.as_ref().zip(request.author(self.site))
            && let Err(refusal) = self.require_unfiltered(table, requester, destination)
        {
            return Ok(Some(refusal.message));
        }
        let Some(question) = Question::of(session, export)? else {
            return Ok(Some("a purge has erased its query".to_owned()));
        };
        if let Some(feed) = question.about.get("feed").and_then(|feed| self.site.feeds.get(feed))
            && !self.site.labels.highest(&request.label).covers(&feed.label)
        {
            return Ok(Some(format!("the feed {}, of which it speaks, is now labelled {}", feed.name, feed.label)));
        }
        let Some(definition) = &export.definition else { return Ok(None) };
        let Some(file) = self.file_of(export) else {
            return Ok(Some(format!("the metric file {} is no longer in force", definition.name)));
        };
        if let Err(refusal) = file.require_safe_rules(self.site) {
            return Ok(Some(refusal.message));
        }
        Ok(objection_to_definition(file, request, &question).or_else(|| {
            let requester = request.author(self.site)?;
            let applied = question.row_filters.as_deref().unwrap_or_default();
            let is_applied =
                |condition: &str| applied.iter().any(|sql| sql[1..sql.len() - 1].trim() == condition.trim());
            let is_lacking =
                file.row_filters_for(requester, Some(destination)).any(|filter| !is_applied(&filter.condition));
            is_lacking.then(|| format!("{} has a row filter that {} was computed without", definition.name, request.id))
        }))
    }

    fn objection_to_label(
        &self,
        request: &Request,
        export: &ExportDossier,
        destination: &Destination,
    ) -> Option<String> {
        let (id, label) = (request.id, &export.label);
        let today = match self.label_today(export) {
            Ok(today) => today,
            Err(cause) => return Some(format!("the label of {id} can no longer be read: {cause}")),
        };
        if today.to_string() != *label {
            Some(format!("{id} is labelled {label}, and what it reads is now classified {today}"))
        } else if request.is_exceptional() && !destination.raw_tables {
            Some(format!("the destination {} no longer allows raw tables", destination.name))
        } else if !destination.label.covers(&today) {
            Some(format!("the destination {} no longer covers the label {label}", destination.name))
        } else {
            None
        }
    }

    fn file_of(&self, export: &ExportDossier) -> Option<&'a MetricFile> {
        let definition = export.definition.as_ref()?;
        self.metrics.files().iter().find(|file| file.source.name == definition.name)
    }
}

fn objection_to_definition(file: &MetricFile, request: &Request, question: &Question) -> Option<String> {
    let name = &file.source.name;
    if request.table.as_ref() != Some(&file.table) {
        return Some(format!("{name} now reads another table"));
    }
    let mut dimensions = question.dimensions.iter().chain(&question.filtered);
    let dimension = dimensions.find(|used| !file.dimensions.iter().any(|declared| declared.means_the_same_as(used)));
    let metric =
        question.metrics.iter().find(|used| !file.metrics.iter().any(|declared| declared.means_the_same_as(used)));
    if let Some(used) = dimension.map(|used| &used.name).or(metric.map(|used| &used.name)) {
        return Some(format!("{name} no longer declares {used} as it did"));
    }
    let is_strict_enough = question.disclosure.as_ref().is_some_and(|then| then.is_as_strict_as(&file.disclosure));
    (!is_strict_enough).then(|| format!("{name} has stricter rules now: {}", file.disclosure.describe()))
}
