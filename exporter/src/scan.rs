//! Scanning all that would leave the site.

use std::io::Write;

use icelock_base::{Check, Context, Report, Result};
use icelock_ledger::{Inspected, SecondScanner};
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

pub(crate) fn scan<'a>(exporter: &Exporter<'_>, mut draft: Draft<'a>, rules: &RuleSet) -> Result<Scanned<'a>> {
    let mut inspected = None;
    if !matches!(draft.content, Content::Nothing) {
        let mut text = draft.content.csv();
        for (_, csv) in draft.content.further_files() {
            text.push_str(csv);
        }
        inspected = Some(scan_text(exporter, &text, &draft.question, rules, &mut draft.report)?);
    }

    match draft.content {
        Content::Aggregates(..) | Content::Nothing => draft.report.close(&[Check::Scan, Check::Disclosure]),
        Content::Table(_) => draft
            .report
            .not_run(Check::Scan, "the rows: they were scanned when they came in, and the far side scans them again"),
        Content::Document(_) => {}
    }
    Ok(Scanned { draft, inspected })
}

/// The purpose and the filters are free text that leaves too, so they are scanned with the rows.
fn scan_text(
    exporter: &Exporter<'_>,
    csv: &str,
    question: &Question,
    rules: &RuleSet,
    report: &mut Report,
) -> Result<Inspected> {
    // CSV and JSON escape some characters, which would hide them from a rule, so each text is also scanned bare.
    let with_bare =
        |written: &str, texts: Vec<&String>| texts.into_iter().fold(written.to_owned(), |all, text| all + "\n" + text);
    let result = with_bare(
        csv,
        Sheet::from_csv(csv).rows.iter().flatten().flatten().filter(|cell| cell.contains('"')).collect(),
    );
    let typed = question.filters.iter().flat_map(|filter| &filter.values).chain([&question.purpose]);
    let provenance =
        with_bare(&serde_json::to_string(question).or_fault("cannot encode the request")?, typed.collect());
    let (mut files, mut drafts) = (Vec::new(), Vec::new());
    for (name, content) in [("the result", &result), ("the purpose and filters", &provenance)] {
        let mut draft = durable::draft(&exporter.site.layout.scratch())?;
        draft.write_all(content.as_bytes())?;
        files.push(InputFile {
            name: name.to_owned(),
            path: draft.path().to_owned(),
            bytes: content.len() as u64,
            ..InputFile::default()
        });
        drafts.push(draft);
    }
    let scratch = exporter.site.layout.scratch();
    let inspector =
        Inspector { rules: Some(rules), ..Inspector::plain(&exporter.site.inspection, &scratch, exporter.monitor) };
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
