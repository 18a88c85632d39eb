use std::time::Duration;

use arrow::array::StringArray;
use icelock_trust::{Check, Context, Error, Finding, Result, Severity};
use yara_x::{MetaValue, Rules, ScanError, ScanResults, Scanner};

use crate::InputFile;

/// Stands before each cell when many are scanned at once, and is a boundary to `fullword`.
/// As in a CSV file, no cell is at offset 0, so rules about how a file begins do not apply to cells.
const BETWEEN_CELLS: &[u8] = b"\n\0\n";

pub struct Scan {
    rules: Rules,
    timeout: Duration,
}

impl Scan {
    pub fn load(compiled: &[u8], timeout: Duration) -> Result<Self> {
        Ok(Self { rules: Rules::deserialize(compiled).or_fault("cannot load the rules")?, timeout })
    }

    pub fn count(&self) -> usize {
        self.rules.iter().len()
    }

    /// Scans the whole file in one piece, so that rules on its size or structure work however large it is.
    pub fn file(&self, file: &InputFile) -> Result<Vec<Finding>> {
        let findings = match self.scanner().scan_file(&file.path) {
            Err(error @ (ScanError::OpenError { .. } | ScanError::MapError { .. })) => {
                return Err(Error::fault(error.to_string()));
            }
            scanned => findings(scanned),
        };
        Ok(findings.into_iter().map(|finding| finding.in_file(&file.name)).collect())
    }

    /// Scans decoded text, and returns each rule's first match with its row. It stops at the first that quarantines.
    pub fn cells(&self, cells: &StringArray) -> Vec<(usize, Finding)> {
        let mut joined = Vec::with_capacity(cells.value_data().len());
        for cell in cells.iter().flatten() {
            joined.extend_from_slice(BETWEEN_CELLS);
            joined.extend_from_slice(cell.as_bytes());
        }
        let (mut scanner, mut found) = (self.scanner(), Vec::<(usize, Finding)>::new());
        if findings(scanner.scan(&joined)).is_empty() {
            return found;
        }
        // A match may have run across two cells, so it counts only if one cell has it alone.
        for (row, cell) in cells.iter().enumerate().filter_map(|(row, cell)| Some((row, cell?))) {
            for finding in findings(scanner.scan(&[BETWEEN_CELLS, cell.as_bytes()].concat())) {
                if found.iter().all(|(_, earlier)| earlier.problem != finding.problem) {
                    found.push((row, Finding { offset: None, ..finding }));
                }
            }
            if found.iter().any(|(_, finding)| finding.is_error()) {
                break;
            }
        }
        found
    }

    fn scanner(&self) -> Scanner<'_> {
        let mut scanner = Scanner::new(&self.rules);
        scanner.set_timeout(self.timeout.max(Duration::from_secs(1)));
        scanner
    }
}

/// Says where a rule matched, but never what: the match may be a secret.
fn findings(scanned: Result<ScanResults<'_, '_>, ScanError>) -> Vec<Finding> {
    let results = match scanned {
        Ok(results) => results,
        Err(cause) => {
            let unfinished =
                Finding::error(Check::Scan, format!("the scan did not finish ({cause}), so it is no pass"));
            return vec![unfinished.hint("send smaller files, or raise `timeout` under [inspection]")];
        }
    };
    let describe = |rule: yara_x::Rule<'_, '_>| {
        let description = rule.metadata().find_map(|(key, value)| match value {
            MetaValue::String(description) if key == "description" => Some(format!(": {description}")),
            _ => None,
        });
        let first =
            rule.patterns().filter_map(|pattern| pattern.matches().next()).map(|found| found.range().start).min();
        let problem =
            format!("the rule {} ({}) matches{}", rule.identifier(), rule.namespace(), description.unwrap_or_default());
        let severity =
            if rule.tags().any(|tag| tag.identifier() == "review") { Severity::Warning } else { Severity::Error };
        Finding { offset: first.map(|offset| offset as u64), ..Finding::new(Check::Scan, severity, problem) }
            .hint("do not open the file; if the match is harmless, correct the rule and have the delivery sent again")
    };
    results.matching_rules().map(describe).collect()
}
