//! Reading a delivery again, from the vault: under today's scan rules, or to get back rows that a
//! table has lost.

use std::collections::BTreeSet;

use icelock_base::{Check, Finding, RejectedRow, Result};
use icelock_columns::Profiler;
use icelock_contracts::{Contract, Leniency};
use icelock_lakehouse::{DataWriter, Edit, Merge, Table, Written};
use icelock_ledger::{Dossier, ImportDossier, Request};
use icelock_site::LocalCopy;
use icelock_validators::{InputFile, Inspector, RuleSet, Unpacked};

use crate::content::{RowFilter, RowWriter, is_table_file};
use crate::{Landing, Profile};

/// A delivery's files, which stay on this machine for as long as this value lives.
pub(crate) struct Fetched {
    files: Vec<InputFile>,
    copies: Vec<LocalCopy>,
    /// The members of its archives, if it fills several tables.
    unpacked: Option<Unpacked>,
}

/// What is needed to get the same rows from a table's files as when they were checked.
struct Selection<'a> {
    delete_when: Option<&'a str>,
    /// The records that were set aside after they had got their numbers.
    set_aside: BTreeSet<u64>,
}

impl Fetched {
    /// Returns the files that one of the delivery's tables was read from.
    pub(crate) fn files_of(&self, import: &ImportDossier) -> Vec<InputFile> {
        let (Some(unpacked), Some(members)) = (&self.unpacked, &import.members) else {
            return self.files.clone();
        };
        let own = unpacked
            .files
            .iter()
            .filter(|file| members.contains(&file.name) && is_table_file(file));
        own.cloned().collect()
    }
}

impl Selection<'_> {
    fn filter<'f>(&'f self, contract: &'f Contract) -> Result<RowFilter<'f>> {
        RowFilter::new(contract, self.delete_when, None, &self.set_aside)
    }
}

impl Landing<'_> {
    /// Returns what today's scanners find in a delivery's files, read in the same way as when they
    /// came, and the vulnerabilities that have become known since. This changes nothing.
    pub fn rescan(&self, request: &Request, rules: &RuleSet) -> Result<Vec<Finding>> {
        let scratch = self.site.layout.scratch();
        let inspector = Inspector {
            rules: Some(rules),
            ..Inspector::plain(&self.site.inspection, &scratch, self.monitor)
        };
        let mut findings = self.scan_from_vault(request, &inspector)?;

        let mut file_set = self.ledger.read()?.dossier(request)?.file_set().cloned();
        if let Some(set) = &mut file_set
            && let Some((_, new_vulnerabilities)) = self.look_up_again(request, set)?
        {
            findings.extend(new_vulnerabilities);
        }
        Ok(findings)
    }

    /// Returns what an inspector's scanners find in a delivery's files.
    pub(crate) fn scan_from_vault(
        &self,
        request: &Request,
        inspector: &Inspector<'_>,
    ) -> Result<Vec<Finding>> {
        let dossier = self.ledger.read()?.dossier(request)?;
        let Some(import) = dossier.import() else {
            return Ok(Vec::new());
        };
        let fetched = match self.fetch(import, inspector)? {
            Ok(fetched) => fetched,
            Err(damaged) => {
                let finding = Finding::error(
                    Check::Scan,
                    "the vault's copy was altered, so it cannot be scanned",
                );
                return Ok(vec![
                    finding.in_file(damaged).hint("run `icelock audit verify`"),
                ]);
            }
        };

        if let Some(set) = &import.file_set {
            let mut findings = self.examine_again(&fetched.files, set, inspector)?;
            findings.retain(|finding| is_worth_reporting(finding, import));
            return Ok(findings);
        }
        let Some(unpacked) = &fetched.unpacked else {
            return self.rescan_table(request, &dossier, &fetched.files, inspector);
        };
        let mut findings = unpacked.inspection.report.findings.clone();
        findings.retain(|finding| is_worth_reporting(finding, import));
        for part in request.parts() {
            let own = self.ledger.read()?.dossier(&part)?;
            let files = own
                .import()
                .map(|import| fetched.files_of(import))
                .unwrap_or_default();
            if !files.is_empty() {
                findings.extend(self.rescan_table(&part, &own, &files, inspector)?);
            }
        }
        Ok(findings)
    }

    fn rescan_table(
        &self,
        request: &Request,
        dossier: &Dossier,
        files: &[InputFile],
        inspector: &Inspector<'_>,
    ) -> Result<Vec<Finding>> {
        let Some(import) = dossier.import() else {
            return Ok(Vec::new());
        };

        // The first contract under which the files can be read gives the result.
        let mut first_failure: Option<Vec<Finding>> = None;
        for contract in self.contracts_to_try(request, dossier)? {
            let contract = if import.transferred_from.is_some() {
                contract.for_stored_rows()
            } else {
                as_lenient_as(&contract, import)
            };
            let mut findings = inspector
                .inspect(files, Some(&contract), |_| Ok(()))?
                .report
                .findings;
            findings.retain(|finding| is_worth_reporting(finding, import));
            if findings.iter().any(|finding| finding.check != Check::Scan) {
                first_failure.get_or_insert(findings);
                continue;
            }

            // This contract may leave out a column in which the first one found a match.
            for earlier in first_failure.unwrap_or_default() {
                if earlier.rule.is_some() && !findings.contains(&earlier) {
                    findings.push(earlier);
                }
            }
            return Ok(findings);
        }
        Ok(first_failure.unwrap_or_default())
    }

    /// Writes a published delivery's rows again, into `folder`, and works out again what the
    /// delivery did to main. Returns `None` unless the result is the one that was approved.
    ///
    /// `request` and `dossier` are those for this one table. `staged` is the table as it was when
    /// the delivery was checked, and `before` is the table as it was just before the delivery was
    /// published.
    pub fn rebuild_from_vault(
        &self,
        request: &Request,
        dossier: &Dossier,
        staged: &Table,
        before: &Table,
        folder: &str,
    ) -> Result<Option<(Written, Edit)>> {
        // The vault must still have the delivery's files and its contract, unaltered.
        let Some(import) = dossier.import() else {
            return Ok(None);
        };
        if import.transferred_from.is_some() {
            return Ok(None);
        }
        if let Some(set) = &import.file_set {
            let written = self.write_listing(dossier.request, set, staged, folder)?;
            let edit = Edit::append(&written);
            return Ok(Some((written, edit)));
        }
        let scratch = self.site.layout.scratch();
        let inspector = Inspector::plain(&self.site.inspection, &scratch, self.monitor);
        let Ok(fetched) = self.fetch(import, &inspector)? else {
            return Ok(None);
        };
        let Some(recorded_contract) = &import.contract else {
            return Ok(None);
        };
        if self
            .vault
            .find_damage(
                &recorded_contract.digest,
                &self.monitor.task("verifying the vault", 0),
            )?
            .is_some()
        {
            return Ok(None);
        }

        let files = fetched.files_of(import);
        let writer = DataWriter::rewriting(staged, folder, &scratch)?;
        if !import.has_files() {
            let nothing = writer.finish_rewrite()?;
            let edit = Edit::append(&nothing);
            return Ok(Some((nothing, edit)));
        }
        let selection = self.selection(import)?;
        let contracts = self.contracts_to_try(request, dossier)?;
        let Some(contract) =
            self.find_contract_with_approved_profile(&contracts, import, &files, &selection)?
        else {
            return Ok(None);
        };

        // Write the rows again.
        let delivery = dossier.request.to_string();
        let mut writer = RowWriter::new(writer, staged, folder, &scratch, &delivery)?;
        let mut filter = selection.filter(contract)?;
        let lenient = as_lenient_as(contract, import);
        let inspection = inspector.inspect(&files, Some(&lenient), |batch| {
            writer.write(filter.apply(batch)?)
        })?;
        let Some(written) = writer.finish()? else {
            return Ok(None);
        };
        if inspection.rows.is_none() || Some(written.rows) != import.rows {
            return Ok(None);
        }
        let Some(effect) = &import.effect else {
            let edit = Edit::append(&written);
            return Ok(Some((written, edit)));
        };

        // A correction must have the same effect, on the same rows, as the one that was approved.
        let first_contract = &contracts[0];
        let key = before
            .current_column_names(&first_contract.names(&first_contract.primary_key), staged)?;
        let merge = Merge {
            mode: effect.mode,
            key: &key,
            upsert: import.upsert.as_ref(),
            sender_rows: None,
            uses_delete_files: self.uses_delete_files(request, &before.name),
        };
        let correction = before.correct(&written, merge, &scratch, self.monitor)?;
        let approved = self.stored_difference(import)?;
        let has_same_rows = approved
            .is_none_or(|approved| approved.fingerprint == correction.difference.fingerprint);
        if correction.effect != *effect || !has_same_rows {
            return Ok(None);
        }
        Ok(Some((written, correction.edit)))
    }

    /// Returns the contract of the delivery's time, and then its feed's contract of today. The list
    /// is never empty.
    ///
    /// A later version of icelock can need a setting to read what an earlier one accepted, and a
    /// site can add that setting only to today's contract.
    pub(crate) fn contracts_to_try(
        &self,
        request: &Request,
        dossier: &Dossier,
    ) -> Result<Vec<Contract>> {
        let plan = request
            .table
            .as_ref()
            .and_then(|table| self.feeds.plan_for(request, table));
        let todays = plan.map(|plan| plan.contract.clone());
        match (self.approved_contract(dossier), todays) {
            (Ok(then), Some(today)) if then.source.digest != today.source.digest => {
                Ok(vec![then, today])
            }
            (Ok(only), _) | (Err(_), Some(only)) => Ok(vec![only]),
            (Err(error), None) => Err(error),
        }
    }

    /// Returns the first contract under which the files have the profile that the reviewers saw. No
    /// row is written for this, so a contract that fails leaves no file behind.
    fn find_contract_with_approved_profile<'c>(
        &self,
        contracts: &'c [Contract],
        import: &ImportDossier,
        files: &[InputFile],
        selection: &Selection<'_>,
    ) -> Result<Option<&'c Contract>> {
        let Some(annex) = import.profile else {
            return Ok(None);
        };
        let Some(approved) = self.ledger.read()?.annex_unless_erased::<Profile>(&annex)? else {
            return Ok(None);
        };

        let scratch = self.site.layout.scratch();
        let inspector = Inspector::plain(&self.site.inspection, &scratch, self.monitor);
        for contract in contracts {
            let mut profiler = Profiler::new(contract);
            let Ok(mut filter) = selection.filter(contract) else {
                continue;
            };
            let lenient = as_lenient_as(contract, import);
            let inspection = inspector.inspect(files, Some(&lenient), |batch| {
                profiler.add(&filter.apply(batch)?.batch)
            })?;
            if inspection.rows.is_some() && approved.is_matched_by(&profiler.finish()) {
                return Ok(Some(contract));
            }
        }
        Ok(None)
    }

    fn selection<'i>(&self, import: &'i ImportDossier) -> Result<Selection<'i>> {
        let mut rejected = Vec::<RejectedRow>::new();
        if let Some(rejections) = &import.rejections {
            rejected = self
                .ledger
                .read()?
                .annex_unless_erased(&rejections.list)?
                .unwrap_or_default();
        }
        Ok(Selection {
            delete_when: import
                .upsert
                .as_ref()
                .and_then(|upsert| upsert.delete_when.as_deref()),
            set_aside: rejected.iter().filter_map(|row| row.record).collect(),
        })
    }

    /// Verifies and fetches a delivery's files. The inner error is the name of a file that the
    /// vault has lost or that was altered.
    pub(crate) fn fetch<'i>(
        &self,
        import: &'i ImportDossier,
        inspector: &Inspector<'_>,
    ) -> Result<Result<Fetched, &'i str>> {
        let mut fetched = Fetched {
            files: Vec::new(),
            copies: Vec::new(),
            unpacked: None,
        };
        for file in import
            .files
            .iter()
            .filter(|file| !import.wrappers.contains(&file.name))
        {
            let task = self.monitor.task("verifying the vault", file.bytes);
            if self.vault.find_damage(&file.digest, &task)?.is_some() {
                return Ok(Err(&file.name));
            }

            let copy = self.vault.fetch(&file.digest, &task)?;
            let waivers = import
                .waivers
                .iter()
                .filter(|waived| waived.file == file.digest);
            fetched.files.push(InputFile {
                name: file.name.clone(),
                path: copy.path.clone(),
                bytes: file.bytes,
                holds_rows: !import.attachments.contains(&file.name),
                delivered: Some(file.digest),
                is_escaped: import.is_escaped,
                is_scanned: false,
                waived: waivers.map(|waived| waived.rule.clone()).collect(),
            });
            fetched.copies.push(copy);
        }
        if import.members.is_some() {
            fetched.unpacked = Some(inspector.open_archives(&fetched.files)?);
        }
        Ok(Ok(fetched))
    }
}

/// Returns a contract that lets through what the delivery's checks did.
fn as_lenient_as(contract: &Contract, import: &ImportDossier) -> Contract {
    contract.clone().with_leniency(leniency_of(import))
}

pub(crate) fn leniency_of(import: &ImportDossier) -> Leniency {
    Leniency {
        sets_rows_aside: import.rejections.is_some(),
        has_deletions: import
            .upsert
            .as_ref()
            .is_some_and(|upsert| upsert.delete_when.is_some()),
        earlier_shapes: import.earlier_shapes.clone(),
    }
}

/// Errors of other checks count too, because whatever stopped the inspection has left something
/// unscanned.
fn is_worth_reporting(finding: &Finding, import: &ImportDossier) -> bool {
    finding.is_error() || (finding.check == Check::Scan && !is_waived(finding, import))
}

/// Returns whether a finding is a match that the delivery's reviewers have waived.
fn is_waived(finding: &Finding, import: &ImportDossier) -> bool {
    import.waivers.iter().any(|waived| {
        finding.rule.as_ref() == Some(&waived.rule) && finding.file_digest == Some(waived.file)
    })
}
