//! Scanning all that would leave the site.

use std::io::Write;

use icelock_base::{Check, Context, Report, Result};
use icelock_ledger::Inspected;
use icelock_site::durable;
use icelock_validators::{InputFile, Inspector, RuleSet};

use crate::freeze::{Content, Draft};
use crate::{Exporter, Question, Sheet};

/// A draft whose report has the scanners' findings. Only this can be frozen.
pub(crate) struct Scanned<'a> {
    draft: Draft<'a>,
    /// This is `None` if there was nothing to scan.
    inspected: Option<Inspected>,
}

impl<'a> Scanned<'a> {
    pub fn into_parts(self) -> (Draft<'a>, Option<Inspected>) {
        (self.draft, self.inspected)
    }
}

/// Runs the scanners over a draft, and adds their findings to its report.
pub(crate) fn scan<'a>(
    exporter: &Exporter<'_>,
    mut draft: Draft<'a>,
    rules: &RuleSet,
) -> Result<Scanned<'a>> {
    let mut inspected = None;
    if !matches!(draft.content, Content::Nothing) {
        let mut text = draft.content.csv();
        for (_, csv) in draft.content.further_files() {
            text.push_str(csv);
        }
        inspected = Some(scan_text(
            exporter,
            &text,
            &draft.question,
            rules,
            &mut draft.report,
        )?);
    }

    match draft.content {
        Content::Aggregates(..) | Content::Report { .. } | Content::Nothing => {
            draft.report.close(&[Check::Scan, Check::Disclosure])
        }
        Content::Table(_) => draft.report.not_run(
            Check::Scan,
            "the rows: they were scanned when they came in, and the far side scans them again",
        ),
        Content::Document(_) => {}
    }
    Ok(Scanned { draft, inspected })
}

/// Scans the rows and the question. The purpose and the filters are free text that leaves too.
fn scan_text(
    exporter: &Exporter<'_>,
    csv: &str,
    question: &Question,
    rules: &RuleSet,
    report: &mut Report,
) -> Result<Inspected> {
    let result = append_unescaped(
        csv,
        Sheet::from_csv(csv)
            .values()
            .filter(|value| value.contains('"')),
    );

    let question_json = serde_json::to_string(question).or_fault("cannot encode the request")?;
    let free_text = question
        .filters
        .iter()
        .flat_map(|filter| &filter.values)
        .chain([&question.purpose]);
    let provenance = append_unescaped(&question_json, free_text);

    let scratch = exporter.site.layout.scratch();
    let mut files = Vec::new();
    // Each temporary file is deleted when it is dropped, so these must outlive the inspection.
    let mut temporary_files = Vec::new();
    for (name, content) in [
        ("the result", &result),
        ("the purpose and filters", &provenance),
    ] {
        let mut temporary_file = durable::draft(&scratch)?;
        temporary_file.write_all(content.as_bytes())?;
        files.push(InputFile {
            name: name.to_owned(),
            path: temporary_file.path().to_owned(),
            bytes: content.len() as u64,
            ..InputFile::default()
        });
        temporary_files.push(temporary_file);
    }

    let inspector = Inspector {
        rules: Some(rules),
        ..Inspector::plain(&exporter.site.inspection, &scratch, exporter.monitor)
    };
    let mut inspection = inspector.inspect(&files, None, |_| Ok(()))?;
    for finding in &mut inspection.report.findings {
        // The requester reads the finding, and an offset would reveal how long the rows before it
        // are.
        finding.offset = None;
        finding.hint = Some("ask again without what the rule matched".to_owned());
    }
    report.extend(inspection.report);

    Ok(Inspected::new(
        RuleSet::scanner(),
        rules.count,
        rules.digest,
        inspection.sandboxed,
        inspection.clamav,
    ))
}

/// Returns `encoded`, followed by each value on a line of its own. CSV and JSON escape some
/// characters, which would hide them from a rule, so the values are also scanned as they are.
fn append_unescaped<'a>(encoded: &str, values: impl Iterator<Item = &'a String>) -> String {
    let mut text = encoded.to_owned();
    for value in values {
        text.push('\n');
        text.push_str(value);
    }
    text
}
