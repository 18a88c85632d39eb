//! Reading the findings that a dossier names.

use icelock_base::{Finding, Result};

use crate::{Dossier, Session};

/// Findings that were stored without `needs_resend` have this text in its place. It is part of that
/// stored format, so it stays as it is when the message changes.
const UNSIGNED_FILE: &str = "this file is in the bag, and its manifest does not list it";

impl Session<'_> {
    /// Returns the findings as today's icelock would have stored them. They can quote data.
    pub fn findings(&mut self, dossier: &Dossier) -> Result<Vec<Finding>> {
        let mut findings: Vec<Finding> = self.annex(&dossier.findings)?;
        findings.iter_mut().for_each(migrate);
        Ok(findings)
    }
}

fn migrate(finding: &mut Finding) {
    if finding.problem == UNSIGNED_FILE {
        finding.needs_resend = true;
    }
}

#[cfg(test)]
mod tests {
    use icelock_base::Finding;

    use super::migrate;

    #[test]
    fn an_unsigned_file_that_an_earlier_version_found_still_needs_a_resend() {
        let stored = r#"{"check": "checksum", "severity": "error", "is_undeclared": false, "count": 1,
            "problem": "this file is in the bag, and its manifest does not list it"}"#;
        let mut finding: Finding = serde_json::from_str(stored).unwrap();

        migrate(&mut finding);

        assert!(finding.needs_resend);
    }
}
