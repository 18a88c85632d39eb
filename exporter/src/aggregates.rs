//! The draft of a release of aggregates: its figures, its question, and the warnings for its
//! reviewers.

use std::collections::BTreeMap;

use icelock_base::{Check, Digest, Error, FileDigest, Finding, Report, Result, text};
use icelock_ledger::{Entry, Event, EventKind, ExportDossier, RequestId, Search, Session};
use icelock_site::Source;

use crate::freeze::{Content, Draft};
use crate::permit::Plan;
use crate::pipeline::Order;
use crate::{Computed, Exporter, Format, Permitted, Question};

/// How a metric file differs from the version that its last release used.
struct DefinitionChanges {
    /// The lines of a unified diff.
    lines: Vec<String>,
    /// The label of those lines.
    label: String,
}

impl Exporter<'_> {
    /// Drafts the release of a query's protected result.
    pub(crate) fn draft_aggregates<'c>(
        &self,
        permitted: &Permitted<'_>,
        computed: &'c Computed,
        format: Format,
        order: &Order<'_>,
    ) -> Result<Draft<'c>> {
        let plan = permitted.plan();
        // The labels were checked against the destination in the permit, so that is the one to use,
        // not the order's.
        let Some(destination) = plan.destination else {
            return Err(Error::fault(
                "a query that was permitted for use inside the site cannot be exported",
            ));
        };

        let mut report = computed.report.clone();
        let changes = self.compare_with_last_release(plan, &mut report)?;
        warn_of_stale_data(plan, &mut report);
        self.warn_of_retracted_rows(plan, &mut report)?;

        let content = match &computed.protected {
            Some(protected) => Content::Aggregates(protected, format),
            None => Content::Nothing,
        };
        let mut classified = BTreeMap::new();
        if let Some(columns) = self.classified.get(&plan.table.name) {
            classified.extend(
                columns
                    .iter()
                    .map(|(column, label)| (column.clone(), label.to_string())),
            );
        }

        Ok(Draft {
            opening: opening_entry(plan, &destination.name, order),
            export: self.aggregates_dossier(plan, &destination.name, format),
            question: self.aggregates_question(permitted, order.purpose, changes),
            content,
            classified,
            report,
        })
    }

    fn aggregates_question(
        &self,
        permitted: &Permitted<'_>,
        purpose: &str,
        changes: Option<DefinitionChanges>,
    ) -> Question {
        let plan = permitted.plan();
        let (changes, changes_label) = match changes {
            Some(DefinitionChanges { lines, label }) => (lines, Some(label)),
            None => (Vec::new(), None),
        };

        Question {
            site: self.site.name.clone(),
            purpose: purpose.to_owned(),
            definition: plan.file.name.clone(),
            dimensions: plan.dimensions.clone(),
            metrics: plan.metrics.clone(),
            filters: plan.query.filters.clone(),
            filtered: plan.filtered.clone(),
            totals: plan.inquiry.totals,
            disclosure: Some(plan.file.disclosure.clone()),
            sources: plan.sources.clone(),
            changes,
            changes_label,
            row_filters: Some(plan.inquiry.row_filters()),
            sql: permitted.sql(),
            about: BTreeMap::new(),
        }
    }

    fn aggregates_dossier(
        &self,
        plan: &Plan<'_>,
        destination: &str,
        format: Format,
    ) -> ExportDossier {
        let mut source_label = plan.label.clone();
        for source in &plan.sources {
            source_label = source_label.join(&self.site.label_of_table(&source.table));
        }

        ExportDossier {
            snapshot: Some(plan.inquiry.snapshot),
            joined: plan.sources[1..]
                .iter()
                .map(|source| (source.table.clone(), source.snapshot))
                .collect(),
            definition: Some(FileDigest::of(
                &plan.file.source.name,
                &plan.file.source.content,
            )),
            names: plan.names().map(str::to_owned).collect(),
            columns: plan.columns_read(),
            source_label: Some(source_label.to_string()),
            ledger_size: Some(plan.ledger_size),
            is_escaped: format == Format::Csv,
            ..ExportDossier::to(destination.to_owned(), plan.label.to_string())
        }
    }

    /// Warns if a query reads rows that have been retracted since. Main has none, but a hold or an
    /// older snapshot may.
    fn warn_of_retracted_rows(&self, plan: &Plan<'_>, report: &mut Report) -> Result<()> {
        if plan.query.as_of.is_none() {
            return Ok(());
        }

        for source in &plan.sources {
            let retracted = self
                .ledger
                .read()?
                .retracted_in(&source.table, source.snapshot)?;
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

    /// Compares a plan's metric file with the version that its last release used, which the vault
    /// has kept, and warns if they differ. Returns `None` if nothing has been released from the
    /// file yet.
    fn compare_with_last_release(
        &self,
        plan: &Plan<'_>,
        report: &mut Report,
    ) -> Result<Option<DefinitionChanges>> {
        let source = &plan.file.source;
        let mut session = self.ledger.read()?;
        let Some((id, earlier)) = last_release_from_same_file(&mut session, plan)? else {
            return Ok(None);
        };

        let mut warnings = Vec::new();
        if earlier.digest != Digest::of(&source.content) {
            warnings.push(Finding::warning(
                Check::Quality,
                format!("{} has changed since {id} left", source.name),
            ));
        }
        report.record_check(
            Check::Quality,
            format!("the definition, against that of {id}"),
            warnings,
        );

        let before = Source::new(&earlier.name, self.vault.read(&earlier.digest)?);
        let difference = similar::TextDiff::from_lines(before.text()?, source.text()?)
            .unified_diff()
            .context_radius(2)
            .to_string();
        let label = self
            .label_of_definition(&before)
            .join(&self.label_of_definition(source));
        Ok(Some(DefinitionChanges {
            lines: difference.lines().map(str::to_owned).collect(),
            label: label.to_string(),
        }))
    }
}

/// Returns the entry that will open the request.
fn opening_entry(plan: &Plan<'_>, destination: &str, order: &Order<'_>) -> Entry {
    let event = Event::Requested {
        key: order.key,
        destination: destination.to_owned(),
        label: plan.label.to_string(),
        is_raw: false,
    };
    let entry = Entry {
        table: Some(plan.table.name.clone()),
        metrics: plan
            .metrics
            .iter()
            .map(|metric| metric.name.clone())
            .collect(),
        ..Entry::new(event)
    };
    entry
        .by(&plan.requester.name)
        .at_snapshot(plan.inquiry.snapshot)
}

/// Records how recent the data is, and warns if it is stale. There is no warning if the query asked
/// for older data.
fn warn_of_stale_data(plan: &Plan<'_>, report: &mut Report) {
    let mut warnings = Vec::new();
    for source in &plan.sources {
        if source.is_stale && plan.query.as_of.is_none() {
            let problem = format!(
                "the data is stale: {} last changed at {}",
                source.table,
                text::time(source.as_of)
            );
            warnings.push(Finding::warning(Check::Quality, problem));
        }
    }
    report.record_check(
        Check::Quality,
        format!("the data is as of {}", text::time(plan.sources[0].as_of)),
        warnings,
    );
}

/// Returns the last release from a plan's metric file, and the version of the file that it used.
fn last_release_from_same_file(
    session: &mut Session<'_>,
    plan: &Plan<'_>,
) -> Result<Option<(RequestId, FileDigest)>> {
    let search = Search {
        table: Some(plan.table.name.to_string()),
        event: Some(EventKind::Released),
        ..Search::default()
    };
    let releases = session.search(&search)?;

    for id in releases
        .into_iter()
        .rev()
        .filter_map(|recorded| recorded.entry.request)
    {
        let request = session.request(id)?;
        let dossier = session.dossier(&request)?;
        if let Some(export) = dossier.export()
            && let Some(definition) = &export.definition
            && definition.name == plan.file.source.name
        {
            return Ok(Some((id, definition.clone())));
        }
    }
    Ok(None)
}
