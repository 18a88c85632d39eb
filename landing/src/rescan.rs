//! Today's rules over what came in under yesterday's.

use icelock_ledger::{Request, Waived};
use icelock_trust::{Check, Finding, Result};
use icelock_validators::{InputFile, Inspector, RuleSet};

use crate::Landing;

impl Landing<'_> {
    /// What the scanners now say of a delivery's files, read as they were then. Nothing is changed.
    pub fn rescan(&self, request: &Request, rules: &RuleSet) -> Result<Vec<Finding>> {
        let dossier = self.ledger.read()?.dossier(request)?;
        let Some(import) = dossier.import() else { return Ok(Vec::new()) };
        let (mut files, mut copies) = (Vec::new(), Vec::new());
        for file in &import.files {
            let task = self.monitor.task("verifying the vault", file.bytes);
            if self.vault.damage(&file.digest, &task)?.is_some() {
                let finding = Finding::error(Check::Scan, "the vault's copy was altered, so it cannot be scanned");
                return Ok(vec![finding.in_file(&file.name).hint("run `icelock audit verify`")]);
            }
            let path = copies.push_mut(self.vault.fetch(&file.digest, &task)?).path.clone();
            let waived = import
                .waivers
                .iter()
                .filter(|waived| waived.file == file.digest)
                .map(|Waived { rule, .. }| rule.clone());
            let holds_rows = !import.attachments.contains(&file.name);
            files.push(InputFile {
                name: file.name.clone(),
                path,
                bytes: file.bytes,
                holds_rows,
                delivered: Some(file.digest),
                waived: waived.collect(),
            });
        }
        let scratch = self.site.layout.scratch();
        let inspector =
            Inspector { rules: Some(rules), ..Inspector::plain(&self.site.inspection, &scratch, self.monitor) };
        let contract = self.approved_contract(&dossier)?;
        let contract = if import.transferred_from.is_some() { contract.for_stored_rows() } else { contract };
        let mut findings = inspector.inspect(&files, Some(&contract), |_| Ok(()))?.report.findings;
        // Whatever else stopped the inspection has left part of it unscanned, so that is kept too.
        findings.retain(|finding| {
            finding.is_error() || (finding.check == Check::Scan && !finding.problem.starts_with("waived"))
        });
        Ok(findings)
    }
}
