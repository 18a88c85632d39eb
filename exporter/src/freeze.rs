//! Running a permitted export, and fixing its bytes for review.

use std::collections::BTreeMap;
use std::io::Write;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use icelock_ledger::{
    Dossier, Entry, Event, ExportDossier, Inspected, Kind, RequestId, Search, SecondScanner, Subject,
};
use icelock_site::{Source, durable};
use icelock_trust::{Check, Context, Digest, FileDigest, Finding, PublicKey, Report, Result, text};
use icelock_validators::{InputFile, Inspector, RuleSet};

use crate::permit::Plan;
use crate::protect::Protected;
use crate::{Ask, Exporter, Format, Permitted, Question, Sheet, encode};

/// An export that is ready to be recorded.
pub(crate) struct Frozen<'a> {
    /// The entry that opens it.
    pub opening: Entry,
    /// Without its annexes.
    pub export: ExportDossier,
    pub question: &'a Question,
    pub csv: String,
    pub more: Vec<(String, String)>,
    pub protected: Option<&'a Protected>,
    pub parquet: Option<Vec<u8>>,
    pub classified: BTreeMap<String, String>,
}

impl Exporter<'_> {
    /// Makes the request: pending with its bytes frozen, or quarantined. Nothing is stored until that is known.
    pub fn freeze(
        &self,
        permitted: &Permitted<'_>,
        ask: &Ask,
        key: Option<PublicKey>,
        rules: &RuleSet,
    ) -> Result<RequestId> {
        let (plan, mut computed) = (permitted.plan(), self.compute(permitted)?);
        let (mut report, protected) = (std::mem::take(&mut computed.report), computed.protected.as_ref());
        let (changes, changes_label) = self.changes(plan, &mut report)?.unzip();
        let question = Question {
            site: self.site.name.clone(),
            purpose: ask.purpose.clone(),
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
        report.ran(Check::Quality, format!("the data is as of {}", text::time(plan.sources[0].as_of)), stale);
        self.warn_of_retracted_rows(plan, &mut report)?;
        let is_csv = ask.format == Format::Csv;
        let csv =
            protected.map(
                |protected| if is_csv { protected.sheet.clone().defused().to_csv() } else { protected.sheet.to_csv() },
            );
        let parquet = protected
            .filter(|_| !is_csv)
            .map(|protected| encode::parquet(&protected.sheet, &protected.kinds))
            .transpose()?;
        let inspected = csv.as_ref().map(|csv| self.scan(csv, &question, rules, &mut report)).transpose()?;
        report.close(&[Check::Scan, Check::Disclosure]);
        let (destination, label, snapshot) = (ask.destination.clone(), plan.label.to_string(), plan.inquiry.snapshot);
        let opening = Entry {
            table: Some(plan.table.name.clone()),
            metrics: question.metrics.iter().map(|metric| metric.name.clone()).collect(),
            ..Entry::new(Event::Requested {
                key,
                destination: destination.clone(),
                label: label.clone(),
                is_raw: false,
            })
        };
        let of_tables = plan.sources.iter().map(|source| self.site.label_of_table(&source.table));
        let source_label = of_tables.fold(plan.label.clone(), |label, other| label.join(&other));
        let classified = self.classified.get(&plan.table.name).into_iter().flatten();
        let frozen = Frozen {
            opening: opening.by(&plan.requester.name).at_snapshot(snapshot),
            export: ExportDossier {
                snapshot: Some(snapshot),
                joined: plan.sources[1..].iter().map(|source| (source.table.clone(), source.snapshot)).collect(),
                definition: Some(FileDigest::of(&plan.file.source.name, &plan.file.source.content)),
                names: plan.names().cloned().collect(),
                columns: plan.columns(),
                source_label: Some(source_label.to_string()),
                ledger_size: Some(plan.ledger_size),
                is_escaped: is_csv,
                ..ExportDossier::to(destination, label)
            },
            question: &question,
            csv: csv.unwrap_or_default(),
            more: Vec::new(),
            classified: classified.map(|(column, label)| (column.clone(), label.to_string())).collect(),
            protected,
            parquet,
        };
        self.record(frozen, inspected, report)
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
                report.ran(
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
        let search = Search {
            table: Some(plan.table.name.to_string()),
            event: Some("released".to_owned()),
            ..Search::default()
        };
        for id in session.search(&search)?.into_iter().rev().filter_map(|recorded| recorded.entry.request) {
            let request = session.request(id)?;
            let definition = session.dossier(&request)?.export().and_then(|export| export.definition.clone());
            let Some(earlier) = definition.filter(|definition| definition.name == source.name) else { continue };
            let changed = (earlier.digest != Digest::of(&source.content))
                .then(|| Finding::warning(Check::Quality, format!("{} has changed since {id} left", source.name)));
            report.ran(Check::Quality, format!("the definition, against that of {id}"), changed);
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

    /// The purpose and the filters are free text that leaves too, so they are scanned with the rows.
    pub(crate) fn scan(
        &self,
        csv: &str,
        question: &Question,
        rules: &RuleSet,
        report: &mut Report,
    ) -> Result<Inspected> {
        // CSV and JSON escape some characters, which would hide them from a rule, so each text is also scanned bare.
        let with_bare = |written: &str, texts: Vec<&String>| {
            texts.into_iter().fold(written.to_owned(), |all, text| all + "\n" + text)
        };
        let result = with_bare(
            csv,
            Sheet::from_csv(csv).rows.iter().flatten().flatten().filter(|cell| cell.contains('"')).collect(),
        );
        let typed = question.filters.iter().flat_map(|filter| &filter.values).chain([&question.purpose]);
        let provenance =
            with_bare(&serde_json::to_string(question).or_fault("cannot encode the request")?, typed.collect());
        let (mut files, mut drafts) = (Vec::new(), Vec::new());
        for (name, content) in [("the result", &result), ("the purpose and filters", &provenance)] {
            let mut draft = durable::draft(&self.site.layout.scratch())?;
            draft.write_all(content.as_bytes())?;
            files.push(InputFile {
                name: name.to_owned(),
                path: draft.path().to_owned(),
                bytes: content.len() as u64,
                ..InputFile::default()
            });
            drafts.push(draft);
        }
        let scratch = self.site.layout.scratch();
        let inspector =
            Inspector { rules: Some(rules), ..Inspector::plain(&self.site.inspection, &scratch, self.monitor) };
        let mut inspection = inspector.inspect(&files, None, |_| Ok(()))?;
        for finding in &mut inspection.report.findings {
            // The requester reads this, and an offset would tell how long the rows before it are.
            (finding.offset, finding.hint) = (None, Some("ask again without what the rule matched".to_owned()));
        }
        report.extend(inspection.report);
        Ok(Inspected {
            scanner: RuleSet::scanner(),
            rules: rules.count,
            rules_digest: rules.digest,
            sandboxed: inspection.sandboxed,
            second_scanner: inspection.clamav.map(|(scanner, rules_digest)| SecondScanner { scanner, rules_digest }),
        })
    }

    pub(crate) fn record(&self, frozen: Frozen<'_>, inspected: Option<Inspected>, report: Report) -> Result<RequestId> {
        let Frozen { opening, export, question, csv, more, protected, parquet, classified } = frozen;
        let withheld = protected.map(|protected| &protected.withheld).filter(|withheld| !withheld.rows.is_empty());
        self.ledger.write(|transaction| {
            let request = transaction.open(Kind::Export, opening)?;
            let (id, failed) = (Some(request.id), report.failed());
            let export = ExportDossier {
                query: transaction.attach(id, question)?,
                content: transaction.attach(id, &csv)?,
                more: (!more.is_empty()).then(|| transaction.attach(id, &more)).transpose()?,
                withheld: withheld.map(|withheld| transaction.attach(id, &withheld)).transpose()?,
                parquet: parquet.map(|bytes| transaction.attach(id, &BASE64.encode(bytes))).transpose()?,
                told: protected.map(|protected| transaction.attach(id, &protected.told)).transpose()?,
                ..export
            };
            let dossier = Dossier {
                request: request.id,
                configuration: self.site.digest,
                inspected,
                findings: transaction.attach(id, &report.findings)?,
                checks: report.checks,
                classified,
                subject: Subject::Export(export.into()),
            };
            let digest = transaction.attach(id, &dossier)?;
            let event = if failed.is_empty() {
                Event::Frozen { digest }
            } else {
                Event::Quarantined { digest, failed, files: Vec::new() }
            };
            transaction.append(Entry::about(&request, event)).map(|()| request.id)
        })
    }
}
