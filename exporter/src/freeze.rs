//! Running a permitted export, and fixing its bytes for review.

use std::collections::BTreeMap;
use std::io::Write;

use icelock_lakehouse::Sql;
use icelock_ledger::{Dossier, Entry, Event, ExportDossier, Inspected, Kind, RequestId, SecondScanner, Subject};
use icelock_site::durable;
use icelock_trust::{Check, Context, FileDigest, PublicKey, Report, Result};
use icelock_validators::{InputFile, Inspector, RuleSet};
use serde::{Deserialize, Serialize};

use crate::metrics::{Dimension, Metric};
use crate::protect::Protected;
use crate::{Exporter, Filter, Permitted, Sheet, query};

/// What was asked, and how it was answered. It leaves with the release, in the provenance file.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Question {
    pub site: String,
    pub purpose: String,
    /// The metric file's name, or a document's title.
    pub definition: String,
    pub dimensions: Vec<Dimension>,
    pub metrics: Vec<Metric>,
    pub filters: Vec<Filter>,
    pub min_units: u64,
    pub sql: String,
    /// What a document covers: its feed, or its period.
    pub about: BTreeMap<String, String>,
}

/// An export that is ready to be recorded.
pub(crate) struct Frozen<'a> {
    /// The entry that opens it.
    pub opening: Entry,
    /// Without its annexes.
    pub export: ExportDossier,
    pub question: &'a Question,
    pub csv: String,
    pub more: Vec<(String, String)>,
    pub withheld: Option<Sheet>,
    pub classified: BTreeMap<String, String>,
}

impl Exporter<'_> {
    /// Makes the request: pending with its bytes frozen, or quarantined. Nothing is stored until that is known.
    pub fn freeze(&self, permitted: &Permitted<'_>, key: Option<PublicKey>, rules: &RuleSet) -> Result<RequestId> {
        let plan = permitted.plan();
        let mut sql = Sql::new(
            self.lakehouse.runtime(),
            &self.site.layout.scratch(),
            self.site.inspection.timeout,
            self.monitor,
        )?;
        let table = sql.register_table(&plan.table.name, &plan.table.rows(Some(plan.snapshot))?)?;
        let question = Question {
            site: self.site.name.clone(),
            purpose: plan.ask.purpose.clone(),
            definition: plan.file.name.clone(),
            dimensions: plan.dimensions.iter().map(|(dimension, _)| (*dimension).clone()).collect(),
            metrics: plan.metrics.iter().map(|(metric, _)| metric.clone()).collect(),
            filters: plan.ask.filters.clone(),
            min_units: plan.file.min_units,
            sql: query::compose(plan, &sql, &table)?,
            about: BTreeMap::new(),
        };
        let mut report = Report::default();
        let (requester, destination) = (plan.requester, plan.destination);
        report.ran(
            Check::Label,
            format!("{}, covered by {} and by the destination {}", plan.label, requester.name, destination.name),
            [],
        );
        let protected = Protected::compute(plan, &sql, &question.sql, &mut report)?;
        let csv = protected.as_ref().map(|protected| protected.sheet().to_csv());
        let inspected = csv.as_ref().map(|csv| self.scan(csv, &question, rules, &mut report)).transpose()?;
        report.close(&[Check::Scan, Check::Disclosure]);
        let (destination, label) = (destination.name.clone(), plan.label.to_string());
        let opening = Entry {
            table: Some(plan.table.name.clone()),
            metrics: question.metrics.iter().map(|metric| metric.name.clone()).collect(),
            ..Entry::new(Event::Requested { key, destination: destination.clone(), label: label.clone() })
        };
        let frozen = Frozen {
            opening: opening.by(&requester.name).at_snapshot(plan.snapshot),
            export: ExportDossier {
                snapshot: Some(plan.snapshot),
                definition: Some(FileDigest::of(&plan.file.source.name, &plan.file.source.content)),
                columns: plan.columns(),
                ..ExportDossier::to(destination, label)
            },
            question: &question,
            csv: csv.unwrap_or_default(),
            more: Vec::new(),
            withheld: protected.map(|protected| protected.withheld).filter(|withheld| !withheld.rows.is_empty()),
            classified: plan.classified.iter().map(|(column, label)| (column.clone(), label.to_string())).collect(),
        };
        self.record(frozen, inspected, report)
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
        let Frozen { opening, export, question, csv, more, withheld, classified } = frozen;
        self.ledger.write(|transaction| {
            let request = transaction.open(Kind::Export, opening)?;
            let (id, failed) = (Some(request.id), report.failed());
            let export = ExportDossier {
                query: transaction.attach(id, question)?,
                content: transaction.attach(id, &csv)?,
                more: (!more.is_empty()).then(|| transaction.attach(id, &more)).transpose()?,
                withheld: withheld.map(|withheld| transaction.attach(id, &withheld)).transpose()?,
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
