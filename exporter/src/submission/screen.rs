//! Scanning submitted files, searching them for what must not leave, and freezing them for review.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use icelock_base::{Check, Context, Digest, Finding, Report, Result, text};
use icelock_ledger::{
    DocumentKind, Dossier, Entry, Event, ExportDossier, Inspected, Kind, Request, RequestId,
    Subject, Submission, SubmittedFile, TypedFile,
};
use icelock_site::{FileType, TableName, durable};
use icelock_trust::Label;
use icelock_validators::{
    Brief, FileFacts, InputFile, Inspection, Inspector, KnownValues, Labelling, RuleSet,
};

use super::gather::{Content, FrozenFile};
use super::{ColumnHits, NOT_REMEMBERED, PermittedFiles, Screened, require_revisable};
use crate::Exporter;
use crate::pipeline::Order;
use crate::question::Question;

/// A classified column, with its table and its label.
type Classified<'a> = (&'a TableName, &'a String, &'a Label);

/// Files whose report has all the findings. Only these can be frozen.
pub(crate) struct ScreenedFiles<'a> {
    permitted: PermittedFiles<'a>,
    files: Vec<FrozenFile<'a>>,
    submitted: Vec<SubmittedFile>,
    screened: Vec<Screened>,
    searched: Digest,
    inspected: Inspected,
    report: Report,
}

/// Returns whether a cell is a whole number above 0 and below the site's `floor`, or begins with one
/// as `3 (2%)` and `3/40` do.
pub fn is_small_count(cell: &str, floor: u64) -> bool {
    let cell = cell.trim().trim_matches('"');
    let cell = match cell.split_once(['(', '/']) {
        // A date has a second slash.
        Some((first, rest)) if !rest.contains('/') => first.trim_end(),
        _ => cell,
    };
    let (whole, decimals) = cell.split_once('.').unwrap_or((cell, ""));
    decimals.bytes().all(|digit| digit == b'0')
        && whole
            .parse::<u64>()
            .is_ok_and(|count| (1..floor).contains(&count))
}

pub(super) fn digest_of(columns: &[Classified<'_>]) -> Digest {
    Digest::of(String::from_iter(
        columns
            .iter()
            .map(|(table, column, _)| format!("{table} {column:?}\n")),
    ))
}

impl<'a> Exporter<'a> {
    /// Returns the classified columns whose values may not leave under a label.
    pub(super) fn columns_above(&self, label: &Label) -> Vec<Classified<'a>> {
        let all = self.classified.iter().flat_map(|(table, columns)| {
            columns
                .iter()
                .map(move |(column, label)| (table, column, label))
        });
        all.filter(|(_, _, classification)| !label.covers(classification))
            .collect()
    }

    pub(crate) fn screen_files(
        &self,
        permitted: PermittedFiles<'a>,
        files: Vec<FrozenFile<'a>>,
        order: &Order<'_>,
        rules: &RuleSet,
    ) -> Result<ScreenedFiles<'a>> {
        let PermittedFiles {
            destination,
            label,
            source_label,
            ..
        } = &permitted;
        let scratch = self.site.layout.scratch();
        let columns = self.columns_above(label);
        let mut known = durable::draft(&scratch)?;
        self.read_values(&columns)?.write(&mut known)?;

        // The purpose leaves too, in the provenance.
        let mut purpose = durable::draft(&scratch)?;
        purpose.write_all(order.purpose.as_bytes())?;
        let input = |frozen: &FrozenFile<'_>| InputFile {
            name: frozen.file.name.clone(),
            path: frozen.path(),
            bytes: frozen.file.bytes,
            delivered: Some(frozen.file.digest),
            ..InputFile::default()
        };
        let mut leaving = Vec::from_iter(
            files
                .iter()
                .filter(|frozen| !frozen.is_supporting)
                .map(input),
        );
        leaving.push(InputFile {
            name: "the purpose".to_owned(),
            path: purpose.path().to_owned(),
            bytes: order.purpose.len() as u64,
            ..InputFile::default()
        });
        let supporting = Vec::from_iter(
            files
                .iter()
                .filter(|frozen| frozen.is_supporting)
                .map(input),
        );

        let mut report = Report::default();
        let detail = format!(
            "{label}, covered by {} and by the destination {}",
            order.requester.name, destination.name
        );
        report.record_check(Check::Label, detail, []);
        let mut inspection =
            self.examine(&leaving, label, &destination.types, known.path(), rules)?;
        for record in inspection
            .report
            .checks
            .iter_mut()
            .filter(|record| record.check != Check::Label)
        {
            record.detail += ", counting the purpose as one";
        }
        report.extend(inspection.report);
        let of_purpose = inspection.facts.files.pop().unwrap_or_default();
        let mut facts = inspection.facts.files;
        // The purpose leaves with each file. Its values count as theirs, so that a cleared reviewer
        // must accept them, and no other can tell that they are in the purpose.
        for file in &mut facts {
            for (column, values) in &of_purpose.hits {
                let hits = file.hits.entry(*column).or_default();
                hits.0.extend(values.0.iter().cloned());
            }
        }
        if !supporting.is_empty() {
            // These stay inside, and are often the code that made the others.
            let mut inside = self.examine(
                &supporting,
                source_label,
                &[FileType::Executable],
                known.path(),
                rules,
            )?;
            inside
                .report
                .checks
                .iter_mut()
                .for_each(|record| record.detail += ", for the reviewers only");
            report.extend(inside.report);
            facts.extend(inside.facts.files);
            inspection.sandboxed &= inside.sandboxed;
        }

        let leaving_facts = Vec::from_iter(
            files
                .iter()
                .zip(&facts)
                .filter(|(frozen, _)| !frozen.is_supporting),
        );
        let refusals = leaving_facts.iter().filter_map(|(frozen, facts)| {
            unseen_finding(&frozen.file.name, facts, &destination.types)
        });
        report.record_check(Check::Format, "what its reviewers can be shown", refusals);
        let named = leaving_facts
            .iter()
            .map(|(frozen, facts)| (frozen.file.name.as_str(), *facts));
        let warnings = self.disclosure_warnings(named);
        report.record_check(
            Check::Disclosure,
            "small counts in tables, but not in text or images, and the values of classified columns",
            warnings,
        );
        report.close(&[Check::Scan]);

        let mut submitted = Vec::new();
        let mut screened = Vec::new();
        for (frozen, facts) in files.iter().zip(facts) {
            submitted.push(SubmittedFile {
                typed: TypedFile {
                    file: frozen.file.clone(),
                    kind: facts.kind,
                },
                is_supporting: frozen.is_supporting,
                is_unseen: facts.preview.unseen.is_some(),
            });
            let hits = facts.hits.into_iter().filter_map(|(number, values)| {
                let (table, column, label) = *columns.get(number as usize)?;
                Some(ColumnHits {
                    table: table.clone(),
                    column: column.clone(),
                    label: label.to_string(),
                    values: values.0,
                })
            });
            screened.push(Screened {
                description: frozen.description.clone(),
                details: facts.details,
                preview: facts.preview,
                hits: hits.collect(),
            });
        }
        Ok(ScreenedFiles {
            searched: digest_of(&columns),
            inspected: Inspected::new(
                RuleSet::scanner(),
                rules.count,
                rules.digest,
                inspection.sandboxed,
                inspection.clamav,
            ),
            permitted,
            files,
            submitted,
            screened,
            report,
        })
    }

    fn examine(
        &self,
        files: &[InputFile],
        label: &Label,
        types: &[FileType],
        known: &Path,
        rules: &RuleSet,
    ) -> Result<Inspection> {
        let labelling = Labelling {
            scheme: self.site.labels.clone(),
            label: label.to_string(),
            column: None,
        };
        let scratch = self.site.layout.scratch();
        let inspector = Inspector {
            rules: Some(rules),
            labelling: Some(&labelling),
            ..Inspector::plain(&self.site.inspection, &scratch, self.monitor)
        };
        // Files that leave get no leave to quote what the scanners look for.
        let types = Vec::from_iter(
            types
                .iter()
                .copied()
                .filter(|kind| ![FileType::Yara, FileType::Osv].contains(kind)),
        );
        let brief = Brief {
            executables: types.contains(&FileType::Executable),
            types,
            outgoing: Some(known.to_owned()),
            ..Brief::default()
        };
        let mut inspection = inspector.examine(files, &brief)?;

        // Nothing can be waived on the way out.
        for finding in &mut inspection.report.findings {
            finding.file_digest = None;
            if let Some(rule) = finding.rule.take() {
                let hint = match rule.as_str() {
                    "pickle" => "save it as safetensors, GGUF or ONNX",
                    _ => "submit a version without that",
                };
                finding.hint = Some(hint.to_owned());
            }
        }
        Ok(inspection)
    }

    /// Reads the values that the columns have on main.
    fn read_values(&self, columns: &[Classified<'_>]) -> Result<KnownValues> {
        let mut known = KnownValues::default();
        for ((name, column, _), number) in columns.iter().zip(0..) {
            let Some(table) = self.lakehouse.find(name)? else {
                continue;
            };
            for file in table.live_files(table.main())? {
                self.monitor.check_cancelled()?;
                table.read_column(&file, column, |values| {
                    add_values(&mut known, number, values)
                })?;
            }
        }
        Ok(known)
    }

    /// These are hidden from the requester, who could otherwise learn from them whether a value is
    /// in a column. So none of them is an error.
    fn disclosure_warnings<'f>(
        &self,
        files: impl Iterator<Item = (&'f str, &'f FileFacts)>,
    ) -> Vec<Finding> {
        let warning = |problem: String| Finding {
            is_about_method: true,
            ..Finding::warning(Check::Disclosure, problem)
        };
        let floor = self.site.exports.floor;
        let mut on_values = Vec::new();
        let mut on_counts = Vec::new();
        for (name, facts) in files {
            if !facts.hits.is_empty() {
                let hint = "ask for a change, unless they are there by chance";
                on_values.push(
                    warning(
                        "it, its name or the purpose has values of a classified column".to_owned(),
                    )
                    .in_file(name)
                    .hint(hint),
                );
            }
            let rows = facts.preview.tables.iter().flat_map(|table| &table.rows);
            let small = rows
                .flatten()
                .filter(|cell| is_small_count(cell, floor))
                .count();
            if small > 0 {
                let problem = format!(
                    "it has {} from 1 to {}, which may count too few people",
                    text::counted(small, "whole number"),
                    floor - 1
                );
                on_counts.push(warning(problem).in_file(name));
            }
        }
        [
            on_values,
            on_counts,
            vec![warning(NOT_REMEMBERED.to_owned())],
        ]
        .concat()
    }

    /// Opens a request for the files, or gives `earlier` a new version. It is pending, or
    /// quarantined if a check failed.
    pub(crate) fn freeze_files(
        &self,
        files: ScreenedFiles<'_>,
        order: &Order<'_>,
        earlier: Option<&Request>,
    ) -> Result<RequestId> {
        let ScreenedFiles {
            permitted,
            files,
            submitted,
            screened,
            searched,
            inspected,
            report,
        } = files;
        let PermittedFiles {
            destination,
            label,
            source_label,
            tables_read,
        } = permitted;
        for frozen in files {
            if let Content::Uploaded(copy) = frozen.content {
                copy.keep()?;
            }
        }
        let question = Question {
            site: self.site.name.clone(),
            purpose: order.purpose.to_owned(),
            definition: "Submitted files".to_owned(),
            about: BTreeMap::new(),
            ..Question::default()
        };

        self.ledger.write(|transaction| {
            let request = match earlier {
                Some(earlier) => {
                    // A purge does not take the request's lock before it withdraws one.
                    let request = transaction.request(earlier.id)?;
                    require_revisable(&request)?;
                    request
                }
                None => {
                    let opening = Event::Requested {
                        key: order.key,
                        destination: destination.name.clone(),
                        label: source_label.to_string(),
                        is_raw: false,
                        report: None,
                        has_statistics: false,
                    };
                    transaction.open(Kind::Export, Entry::new(opening).by(&order.requester.name))?
                }
            };
            // A new version never lowers the request's label, which covers the earlier ones too.
            let source_label = source_label
                .join(&self.site.labels.highest(&request.label))
                .to_string();
            let listed = submitted
                .iter()
                .map(|file| file.typed.file.clone())
                .collect();
            let event = Event::Submitted {
                files: listed,
                label: source_label.clone(),
            };
            transaction.append(Entry::about(&request, event).by(&order.requester.name))?;

            let owner = Some(request.id);
            let export = ExportDossier {
                document: Some(DocumentKind::Files),
                query: transaction.attach(owner, &question)?,
                content: transaction.attach(owner, &"")?,
                source_label: Some(source_label),
                submission: Some(Submission {
                    files: submitted,
                    screening: transaction.attach(owner, &screened)?,
                    searched,
                    tables_read,
                }),
                ..ExportDossier::to(destination.name.clone(), label.to_string())
            };
            let failed = report.failed();
            let dossier = Dossier {
                request: request.id,
                configuration: self.site.digest,
                inspected: Some(inspected),
                findings: transaction.attach(owner, &report.findings)?,
                checks: report.checks,
                classified: BTreeMap::new(),
                subject: Subject::Export(export.into()),
            };
            let digest = transaction.attach(owner, &dossier)?;
            transaction.append(Entry::about(
                &request,
                crate::freeze::outcome(digest, failed),
            ))?;
            Ok(request.id)
        })
    }
}

/// What a reviewer cannot be shown leaves only if its destination allows its type.
fn unseen_finding(name: &str, facts: &FileFacts, allowed: &[FileType]) -> Option<Finding> {
    let (kind, reason) = (facts.kind?, facts.preview.unseen.as_ref()?);
    let problem = format!("its reviewers cannot be shown all of this {kind} file: {reason}");
    let finding = if kind.is_among(allowed) {
        Finding::warning(Check::Format, problem)
            .hint("fetch it, and look at it with a tool of your own: the search for classified values cannot read all that is in it")
    } else {
        Finding::error(Check::Format, problem).hint(format!(
            "submit a small table as CSV in UTF-8, an image as PNG, or plain text, or have {kind} added to the destination's `types`"
        ))
    };
    Some(finding.in_file(name))
}

/// Adds each value of a column, or of the fields that are nested in it. A measurement identifies no
/// one, and is spelt in too many ways to be found.
fn add_values(known: &mut KnownValues, column: u32, values: &dyn Array) -> Result<()> {
    match values.data_type() {
        DataType::Struct(_) => values
            .as_struct()
            .columns()
            .iter()
            .try_for_each(|field| add_values(known, column, field)),
        DataType::List(_) => add_values(known, column, values.as_list::<i32>().values()),
        DataType::Map(..) => add_values(known, column, values.as_map().entries()),
        DataType::Float32 | DataType::Float64 | DataType::Boolean => Ok(()),
        _ => {
            let options = FormatOptions::default();
            let formatter = ArrayFormatter::try_new(values, &options)
                .or_fault("cannot read a classified column")?;
            let mut value = String::new();
            for row in 0..values.len() {
                value.clear();
                formatter
                    .value(row)
                    .write(&mut value)
                    .or_fault("cannot read a classified value")?;
                known.add(column, &value);
            }
            Ok(())
        }
    }
}
