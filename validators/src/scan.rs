use std::time::Duration;

use icelock_trust::{Check, Context, Error, Finding, Result, Severity};
use yara_x::{MetaValue, Rules, ScanError, ScanResults, Scanner};

use crate::InputFile;

/// Stands before each cell when many are scanned at once, and is a boundary to `fullword`.
/// As in a CSV file, no cell is at offset 0, so rules about how a file begins do not apply to cells.
const BETWEEN_CELLS: &[u8] = b"\n\0\n";

pub const MATCH_HINT: &str =
    "do not open the file; if the match is harmless, two reviewers can let it pass with `icelock waive`";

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
        Ok(findings.into_iter().map(|finding| file.attribute(finding)).collect())
    }

    /// Scans decoded cells, and returns each rule's first match with its cell's number. It stops at the first that
    /// quarantines. Bytes are scanned as files of their own.
    pub fn cells(&self, file: &InputFile, cells: &[(usize, &[u8])], are_files: bool) -> Vec<(usize, Finding)> {
        let before = if are_files { &[][..] } else { BETWEEN_CELLS };
        let (mut scanner, mut found) = (self.scanner(), Vec::<(usize, Finding)>::new());
        let mut joined = Vec::new();
        for (_, cell) in cells.iter().filter(|_| !are_files) {
            joined.extend_from_slice(before);
            joined.extend_from_slice(cell);
        }
        if !are_files && findings(scanner.scan(&joined)).is_empty() {
            return found;
        }
        // A match may have run across two cells, so it counts only if one cell has it alone.
        for (number, cell) in cells {
            for finding in
                findings(scanner.scan(&[before, cell].concat())).into_iter().map(|finding| file.attribute(finding))
            {
                if found.iter().all(|(_, earlier)| earlier.problem != finding.problem) {
                    found.push((*number, Finding { offset: None, ..finding }));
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
        let name = format!("{}:{}", rule.namespace(), rule.identifier());
        Finding {
            offset: first.map(|offset| offset as u64),
            rule: Some(name),
            ..Finding::new(Check::Scan, severity, problem)
        }
        .hint(MATCH_HINT)
    };
    results.matching_rules().map(describe).collect()
}
