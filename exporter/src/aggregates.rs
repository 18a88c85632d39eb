//! The draft of a release of aggregates: its figures, its question, and the warnings for its
//! reviewers.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use icelock_base::{Check, Digest, Error, FileDigest, Finding, Report, Result, text};
use icelock_ledger::{Entry, Event, EventKind, ExportDossier, RequestId, Search, Session};
use icelock_site::{Source, TableName};

use crate::freeze::{Content, Draft};
use crate::permit::{Plan, label_of_all, sources_of_all};
use crate::pipeline::Order;
use crate::question::ReportQuestion;
use crate::{Computed, Exporter, Format, Freshness, Question};

/// How a metric file differs from the version that its last release used.
struct DefinitionChanges {
    /// The lines of a unified diff.
    lines: Vec<String>,
    /// The label of those lines.
    label: String,
}

/// What a request for aggregates consists of: one query, or the tables of a report.
pub(crate) struct Asked<'a> {
    /// There is at least one plan.
    pub plans: Vec<&'a Plan<'a>>,
    pub format: Format,
    pub report: Option<ReportQuestion>,
}

impl Exporter<'_> {
    /// Drafts the release of a request's protected result.
    pub(crate) fn draft_aggregates<'c>(
        &self,
        asked: &Asked<'_>,
        computed: &'c Computed,
        order: &Order<'_>,
    ) -> Result<Draft<'c>> {
        let plan = asked.plans[0];
        // The labels were checked against the destination in the permit, so that is the one to use,
        // not the order's.
        let Some(destination) = plan.destination else {
            return Err(Error::fault(
                "a query that was permitted for use inside the site cannot be exported",
            ));
        };

        let mut question = self.aggregates_question(asked, order.purpose);
        let mut report = computed.report.clone();
        if let Some(DefinitionChanges { lines, label }) =
            self.compare_with_last_release(plan, &mut report)?
        {
            question.changes = lines;
            question.changes_label = Some(label);
        }
        warn_of_stale_data(plan, &question.sources, &mut report);
        self.warn_of_retracted_rows(plan, &mut report)?;

        let content = match (computed.protected.first(), &asked.report) {
            (None, _) => Content::Nothing,
            (Some(protected), None) => Content::Aggregates(protected, asked.format),
            (Some(_), Some(run)) => Content::Report {
                tables: &computed.protected,
                files: run.files(&computed.protected),
            },
        };
        let mut classified = BTreeMap::new();
        if let Some(columns) = self.classified.get(&plan.table.name) {
            classified.extend(
                columns
                    .iter()
                    .map(|(column, label)| (column.clone(), label.to_string())),
            );
        }

        let export = self.aggregates_dossier(asked, &question.sources, &destination.name);
        Ok(Draft {
            opening: opening_entry(plan, &export, &question, order),
            export,
            question,
            content,
            classified,
            report,
        })
    }

    /// A report's question has each dimension, metric and filter that any of its tables uses.
    pub(crate) fn aggregates_question(&self, asked: &Asked<'_>, purpose: &str) -> Question {
        let Asked { plans, report, .. } = asked;
        let plan = plans[0];
        let mut names = HashSet::new();
        let mut is_new = |name: &String| names.insert(name.clone());
        let dimensions = plans
            .iter()
            .flat_map(|plan| &plan.dimensions)
            .filter(|dimension| is_new(&dimension.name))
            .cloned()
            .collect();
        let filtered = plans
            .iter()
            .flat_map(|plan| &plan.filtered)
            .filter(|dimension| is_new(&dimension.name))
            .cloned()
            .collect();
        let metrics = plans
            .iter()
            .flat_map(|plan| &plan.metrics)
            .filter(|metric| is_new(&metric.name))
            .cloned()
            .collect();
        let filters = plans
            .iter()
            .flat_map(|plan| &plan.query.filters)
            .filter(|filter| is_new(&filter.to_string()))
            .cloned()
            .collect();

        let sql = match report {
            Some(report) => {
                let queries = report
                    .tables
                    .iter()
                    .zip(plans)
                    .map(|(table, plan)| format!("-- {}\n{};", table.name, plan.sql()));
                Vec::from_iter(queries).join("\n\n")
            }
            None => plan.sql(),
        };
        Question {
            site: self.site.name.clone(),
            purpose: purpose.to_owned(),
            definition: plan.file.name.clone(),
            dimensions,
            metrics,
            filters,
            filtered,
            totals: plans.iter().any(|plan| plan.inquiry.totals),
            disclosure: Some(plan.file.disclosure.clone()),
            sources: sources_of_all(plans),
            row_filters: Some(plan.inquiry.row_filters()),
            sql,
            report: report.clone(),
            ..Question::default()
        }
    }

    fn aggregates_dossier(
        &self,
        asked: &Asked<'_>,
        sources: &[Freshness],
        destination: &str,
    ) -> ExportDossier {
        let plan = asked.plans[0];
        let label = label_of_all(&asked.plans);
        let mut source_label = label.clone();
        for source in sources {
            source_label = source_label.join(&self.site.label_of_table(&source.table));
        }
        let mut columns = BTreeMap::<TableName, BTreeSet<String>>::new();
        for read in asked.plans.iter().flat_map(|plan| &plan.reads) {
            columns
                .entry(read.table.clone())
                .or_default()
                .insert(read.column.clone());
        }

        ExportDossier {
            snapshot: Some(plan.inquiry.snapshot),
            joined: sources[1..]
                .iter()
                .map(|source| (source.table.clone(), source.snapshot))
                .collect(),
            definition: Some(FileDigest::of(
                &plan.file.source.name,
                &plan.file.source.content,
            )),
            names: asked
                .plans
                .iter()
                .flat_map(|plan| plan.names())
                .map(str::to_owned)
                .collect(),
            columns,
            source_label: Some(source_label.to_string()),
            ledger_size: Some(plan.ledger_size),
            is_escaped: asked.format == Format::Csv,
            ..ExportDossier::to(destination.to_owned(), label.to_string())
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
fn opening_entry(
    plan: &Plan<'_>,
    export: &ExportDossier,
    question: &Question,
    order: &Order<'_>,
) -> Entry {
    let event = Event::Requested {
        key: order.key,
        destination: export.destination.clone(),
        label: export.label.clone(),
        is_raw: false,
        report: question
            .report
            .as_ref()
            .map(|report| Box::new(report.run.clone())),
        has_statistics: question
            .metrics
            .iter()
            .any(|metric| metric.agg.is_statistic()),
    };
    let entry = Entry {
        table: Some(plan.table.name.clone()),
        metrics: question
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
fn warn_of_stale_data(plan: &Plan<'_>, sources: &[Freshness], report: &mut Report) {
    let mut warnings = Vec::new();
    for source in sources {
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
