//! The draft of a release of aggregates: its figures, its question, and the warnings for its reviewers.

use std::collections::BTreeMap;

use icelock_base::{Check, Digest, Error, FileDigest, Finding, Report, Result, text};
use icelock_ledger::{Entry, Event, EventKind, ExportDossier, Search};
use icelock_site::Source;

use crate::freeze::{Content, Draft};
use crate::permit::Plan;
use crate::pipeline::Order;
use crate::{Computed, Exporter, Format, Permitted, Question};

impl Exporter<'_> {
    pub(crate) fn draft_aggregates<'c>(
        &self,
        permitted: &Permitted<'_>,
        computed: &'c Computed,
        format: Format,
        order: &Order<'_>,
    ) -> Result<Draft<'c>> {
        let plan = permitted.plan();
        // The labels were checked against the destination in the permit, so that one counts.
        let Some(destination) = plan.destination else {
            return Err(Error::fault("a query that was permitted for use inside the site cannot be exported"));
        };
        let mut report = computed.report.clone();
        let (changes, changes_label) = self.changes(plan, &mut report)?.unzip();
        let question = Question {
            site: self.site.name.clone(),
            purpose: order.purpose.to_owned(),
            definition: plan.file.name.clone(),
            dimensions: plan.dimensions.clone(),
            metrics: plan.metrics.clone(),
            filters: plan.query.filters.clone(),
            filtered: plan.filtered.clone(),
            totals: plan.inquiry.totals,
            disclosure: Some(plan.file.disclosure.clone()),
            sources: plan.sources.clone(),
            changes: changes.unwrap_or_default(),
            changes_label,
            row_filters: Some(plan.inquiry.row_filters()),
            sql: permitted.sql(),
            about: BTreeMap::new(),
        };
        let stale = plan.sources.iter().filter(|source| source.is_stale && plan.query.as_of.is_none()).map(|source| {
            Finding::warning(
                Check::Quality,
                format!("the data is stale: {} last changed at {}", source.table, text::time(source.as_of)),
            )
        });
        report.record_check(Check::Quality, format!("the data is as of {}", text::time(plan.sources[0].as_of)), stale);
        self.warn_of_retracted_rows(plan, &mut report)?;
        let destination = destination.name.clone();
        let label = plan.label.to_string();
        let snapshot = plan.inquiry.snapshot;
        let opening = Entry {
            table: Some(plan.table.name.clone()),
            metrics: question.metrics.iter().map(|metric| metric.name.clone()).collect(),
            ..Entry::new(Event::Requested {
                key: order.key,
                destination: destination.clone(),
                label: label.clone(),
                is_raw: false,
            })
        };
        let of_tables = plan.sources.iter().map(|source| self.site.label_of_table(&source.table));
        let source_label = of_tables.fold(plan.label.clone(), |label, other| label.join(&other));
        let classified = self.classified.get(&plan.table.name).into_iter().flatten();
        Ok(Draft {
            opening: opening.by(&plan.requester.name).at_snapshot(snapshot),
            export: ExportDossier {
                snapshot: Some(snapshot),
                joined: plan.sources[1..].iter().map(|source| (source.table.clone(), source.snapshot)).collect(),
                definition: Some(FileDigest::of(&plan.file.source.name, &plan.file.source.content)),
                names: plan.names().cloned().collect(),
                columns: plan.columns(),
                source_label: Some(source_label.to_string()),
                ledger_size: Some(plan.ledger_size),
                is_escaped: format == Format::Csv,
                ..ExportDossier::to(destination, label)
            },
            question,
            content: match &computed.protected {
                Some(protected) => Content::Aggregates(protected, format),
                None => Content::Nothing,
            },
            classified: classified.map(|(column, label)| (column.clone(), label.to_string())).collect(),
            report,
        })
    }

    /// Main has none, but a hold or an older snapshot may.
    fn warn_of_retracted_rows(&self, plan: &Plan<'_>, report: &mut Report) -> Result<()> {
        for source in plan.sources.iter().filter(|_| plan.query.as_of.is_some()) {
            let retracted = self.ledger.read()?.retracted_in(&source.table, source.snapshot)?;
            if !retracted.is_empty() {
                let problem = format!(
                    "it reads {} from before the retraction of {}",
                    source.table,
                    text::clipped(&text::list(retracted))
                );
                report.record_check(
                    Check::Quality,
                    "retractions since its snapshot",
                    [Finding::warning(Check::Quality, problem)],
                );
            }
        }
        Ok(())
    }

    /// Since the last release from the same metric file. The vault keeps each version of it. Also gives the lines'
    /// label.
    fn changes(&self, plan: &Plan<'_>, report: &mut Report) -> Result<Option<(Vec<String>, String)>> {
        let (source, mut session) = (&plan.file.source, self.ledger.read()?);
        let search =
            Search { table: Some(plan.table.name.to_string()), event: Some(EventKind::Released), ..Search::default() };
        for id in session.search(&search)?.into_iter().rev().filter_map(|recorded| recorded.entry.request) {
            let request = session.request(id)?;
            let definition = session.dossier(&request)?.export().and_then(|export| export.definition.clone());
            let Some(earlier) = definition.filter(|definition| definition.name == source.name) else { continue };
            let changed = (earlier.digest != Digest::of(&source.content))
                .then(|| Finding::warning(Check::Quality, format!("{} has changed since {id} left", source.name)));
            report.record_check(Check::Quality, format!("the definition, against that of {id}"), changed);
            let before = Source::new(&earlier.name, self.vault.read(&earlier.digest)?);
            let difference = similar::TextDiff::from_lines(before.text()?, source.text()?)
                .unified_diff()
                .context_radius(2)
                .to_string();
            let label = self.label_of_definition(&before).join(&self.label_of_definition(source));
            return Ok(Some((difference.lines().map(str::to_owned).collect(), label.to_string())));
        }
        Ok(None)
    }
}
