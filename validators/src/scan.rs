//! Scans files and decoded cells with the YARA rules, inside the worker.

use std::path::Path;
use std::time::Duration;

use icelock_base::{Check, Context, Error, Finding, Result, Severity};
use yara_x::{MetaValue, Rules, ScanError, ScanResults, Scanner};

use crate::InputFile;
use crate::examine::Blob;

/// This separator is put before each cell when many are scanned at once, and is a boundary to
/// `fullword`. As in a CSV file, no cell is at offset 0, so rules about how a file begins do not
/// apply to cells.
const CELL_SEPARATOR: &[u8] = b"\n\0\n";

/// The hint for a match of any scanner.
pub const MATCH_HINT: &str = "\
    do not open the file; if the match is harmless, two reviewers can let it pass with `icelock \
    waive`";

/// What the cells of a column hold, which decides how they are searched.
#[derive(Clone, Copy, PartialEq)]
pub enum CellContent {
    Text,
    /// Each cell is scanned as a file of its own.
    Bytes,
}

/// The loaded rules, and the time that one scan may take.
pub struct Scan {
    rules: Rules,
    timeout: Duration,
}

impl Scan {
    pub fn load(compiled: &[u8], timeout: Duration) -> Result<Self> {
        let rules = Rules::deserialize(compiled).or_fault("cannot load the rules")?;
        Ok(Self { rules, timeout })
    }

    pub fn rule_count(&self) -> usize {
        self.rules.iter().len()
    }

    /// Scans the whole file in one piece, so that rules on its size or structure work however large
    /// it is.
    pub fn scan_file(&self, file: &InputFile) -> Result<Vec<Finding>> {
        let findings = scan_path(&mut self.scanner(), &file.path)?;
        Ok(findings
            .into_iter()
            .map(|finding| file.attribute(finding))
            .collect())
    }

    /// Scans decoded cells, each of which comes with its row. Returns each rule's first match with
    /// its row, and stops at the first match that quarantines.
    pub fn scan_cells(
        &self,
        file: &InputFile,
        cells: &[(usize, &[u8])],
        content: CellContent,
    ) -> Vec<(usize, Finding)> {
        let prefix: &[u8] = match content {
            CellContent::Text => CELL_SEPARATOR,
            CellContent::Bytes => &[],
        };
        let mut scanner = self.scanner();

        // One scan of all the text together clears most columns.
        if content == CellContent::Text {
            let mut joined = Vec::new();
            for (_, cell) in cells {
                joined.extend_from_slice(prefix);
                joined.extend_from_slice(cell);
            }
            if findings_of(scanner.scan(&joined)).is_empty() {
                return Vec::new();
            }
        }

        // A match may have run across two cells, so it counts only if one cell has it alone.
        let mut found: Vec<(usize, Finding)> = Vec::new();
        for &(row, cell) in cells {
            let prefixed = [prefix, cell].concat();
            for finding in findings_of(scanner.scan(&prefixed)) {
                let finding = file.attribute(finding);
                if found
                    .iter()
                    .all(|(_, earlier)| earlier.problem != finding.problem)
                {
                    found.push((
                        row,
                        Finding {
                            offset: None,
                            ..finding
                        },
                    ));
                }
            }
            if found.iter().any(|(_, finding)| finding.is_error()) {
                break;
            }
        }
        found
    }

    /// Returns a scanner for many files in a row. With `expects_executables`, the rules that only
    /// recognise programs and scripts do not count.
    pub fn file_scanner(&self, expects_executables: bool) -> FileScanner<'_> {
        let is_ignored =
            |rule: &yara_x::Rule<'_, '_>| expects_executables && is_for_any_executable(rule);
        FileScanner {
            scanner: self.scanner(),
            ignored: self
                .rules
                .iter()
                .filter(is_ignored)
                .map(|rule| rule_name(&rule))
                .collect(),
        }
    }

    fn scanner(&self) -> Scanner<'_> {
        let mut scanner = Scanner::new(&self.rules);
        scanner.set_timeout(self.timeout.max(Duration::from_secs(1)));
        scanner
    }
}

/// Scans the files of an examination.
pub struct FileScanner<'a> {
    scanner: Scanner<'a>,
    /// The names of the rules whose matches do not count.
    ignored: Vec<String>,
}

impl FileScanner<'_> {
    pub fn scan(&mut self, blob: Blob<'_>) -> Result<Vec<Finding>> {
        let mut findings = match blob {
            Blob::Memory(bytes) => findings_of(self.scanner.scan(bytes)),
            Blob::File(file) => scan_path(&mut self.scanner, &file.path)?,
        };
        findings.retain(|finding| self.counts(finding));
        Ok(findings)
    }

    /// Scans decoded cells, whose offsets say nothing about the file.
    pub fn scan_cells(&mut self, cells: &[u8]) -> Vec<Finding> {
        let findings = findings_of(self.scanner.scan(&[CELL_SEPARATOR, cells].concat()));
        let counted = findings.into_iter().filter(|finding| self.counts(finding));
        counted
            .map(|finding| Finding {
                offset: None,
                ..finding
            })
            .collect()
    }

    fn counts(&self, finding: &Finding) -> bool {
        finding
            .rule
            .as_ref()
            .is_none_or(|rule| !self.ignored.contains(rule))
    }
}

/// Returns whether a rule says no more than that a file is a program or a script. A rule says so
/// by its tag, and the starter rules are known by their names.
fn is_for_any_executable(rule: &yara_x::Rule<'_, '_>) -> bool {
    const STARTER_RULES: [&str; 4] = [
        "windows_executable",
        "elf_executable",
        "macos_or_java_executable",
        "script",
    ];
    let is_starter_rule =
        rule.namespace().ends_with("starter.yar") && STARTER_RULES.contains(&rule.identifier());
    is_starter_rule || rule.tags().any(|tag| tag.identifier() == "any_executable")
}

fn rule_name(rule: &yara_x::Rule<'_, '_>) -> String {
    format!("{}:{}", rule.namespace(), rule.identifier())
}

fn scan_path(scanner: &mut Scanner<'_>, path: &Path) -> Result<Vec<Finding>> {
    match scanner.scan_file(path) {
        Err(error @ (ScanError::OpenError { .. } | ScanError::MapError { .. })) => {
            Err(Error::fault(error.to_string()).caused_by(error))
        }
        scanned => Ok(findings_of(scanned)),
    }
}

/// Returns a finding for each rule that matched, or one for a scan that did not finish.
fn findings_of(scanned: Result<ScanResults<'_, '_>, ScanError>) -> Vec<Finding> {
    match scanned {
        Ok(results) => results.matching_rules().map(match_finding).collect(),
        Err(cause) => {
            let unfinished = Finding::error(
                Check::Scan,
                format!("the scan did not finish ({cause}), so it is no pass"),
            );
            vec![unfinished.hint("send smaller files, or raise `timeout` under [inspection]")]
        }
    }
}

/// The finding says where the rule matched, but never what, because the match may be a secret.
fn match_finding(rule: yara_x::Rule<'_, '_>) -> Finding {
    let description = rule.metadata().find_map(|(key, value)| match value {
        MetaValue::String(description) if key == "description" => Some(format!(": {description}")),
        _ => None,
    });
    let problem = format!(
        "the rule {} ({}) matches{}",
        rule.identifier(),
        rule.namespace(),
        description.unwrap_or_default()
    );

    let is_for_review = rule.tags().any(|tag| tag.identifier() == "review");
    let severity = if is_for_review {
        Severity::Warning
    } else {
        Severity::Error
    };

    let first_matches = rule
        .patterns()
        .filter_map(|pattern| pattern.matches().next());
    let offset = first_matches.map(|found| found.range().start as u64).min();
    Finding {
        offset,
        rule: Some(rule_name(&rule)),
        ..Finding::new(Check::Scan, severity, problem)
    }
    .hint(MATCH_HINT)
}
