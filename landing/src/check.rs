//! The pipeline's step that looks inside the files. It sets up the checks in [`crate::content`] for
//! one delivery, and notes their results in the delivery's case.

use icelock_base::{Report, Result};
use icelock_contracts::Contract;
use icelock_lakehouse::Table;
use icelock_ledger::{ContractRef, Inspected, Request, SecondScanner, Waived, new_folder};
use icelock_trust::TABLE_SUFFIX;
use icelock_validators::{Inspector, Labelling, RuleSet};

use crate::Landing;
use crate::case::Case;
use crate::content::{ContentChecker, Outcome, Passed};
use crate::profile::Profiler;
use crate::repeats::Fresh;
use crate::seal::Sealed;
use crate::staged_files::StagedFiles;

/// A delivery whose content has passed every check, with the table against which it was checked.
pub struct Accepted {
    table: Table,
    passed: Passed,
}

impl Accepted {
    pub fn into_parts(self) -> (Table, Passed) {
        (self.table, self.passed)
    }
}

/// Scans and parses the files, checks their rows, and writes the rows as data files. Returns `None`
/// if a check failed.
pub fn check(
    landing: &Landing<'_>,
    request: &Request,
    fresh: Fresh<'_>,
    rules: &RuleSet,
    case: &mut Case,
) -> Result<Option<Accepted>> {
    let sealed = fresh.into_sealed();
    let feed = sealed.admitted().feed();
    let plan = landing.feeds.plan(&feed.name)?;
    let table = landing
        .lakehouse
        .find_or_create(&plan.table, landing.feeds.design(&plan.table)?)?;

    // The intent comes before the files, so that they are removed if this process dies.
    let staged = StagedFiles {
        table: plan.table.clone(),
        folder: new_folder(request.id),
    };
    landing
        .ledger
        .write(|transaction| transaction.record_intent(request.id, &staged))?;

    case.import.waivers = waivers_in_force(landing, request, &sealed)?;
    let labelling = Labelling {
        scheme: landing.site.labels.clone(),
        label: case.import.label.clone().unwrap_or_default(),
        column: feed.label_column.clone(),
    };
    let checker = ContentChecker {
        contract: &plan.contract,
        mode: feed.mode,
        table: &table,
        referenced: Some(&landing.referenced_tables(plan)?),
        delivery: &request.id.to_string(),
        folder: &staged.folder,
        inspector: Inspector {
            rules: Some(rules),
            labelling: Some(&labelling),
            settings: &landing.site.inspection,
            formats: &feed.formats,
            scratch: &landing.site.layout.scratch(),
            monitor: landing.monitor,
        },
        sql: &|purpose| landing.sql(purpose),
    };

    let files = sealed.for_inspection(&case.import);
    let mut report = Report::default();
    let mut profiler = Profiler::new(&plan.contract);
    let is_whole_table = files.iter().any(|file| file.name.ends_with(TABLE_SUFFIX));
    let outcome = if is_whole_table {
        checker.check_table(&files, &mut report, |batch| profiler.add(batch))?
    } else {
        checker.check(
            &files,
            sealed.admitted().stated_rows(),
            &mut report,
            |batch| profiler.add(batch),
        )?
    };

    case.report.extend(report);
    case.inspected = Some(inspection_record(rules, &outcome));
    case.import.rows = outcome.rows;
    case.import.contract = Some(contract_record(&plan.contract));

    let Some(passed) = outcome.passed else {
        return Ok(None);
    };
    case.profile_and_landmarks = Some((profiler.finish(), outcome.landmarks));
    Ok(Some(Accepted { table, passed }))
}

/// Returns the scan matches in these files that enough reviewers have declared harmless.
fn waivers_in_force(
    landing: &Landing<'_>,
    request: &Request,
    sealed: &Sealed<'_>,
) -> Result<Vec<Waived>> {
    let digests = Vec::from_iter(sealed.files().iter().filter_map(|file| file.delivered));
    let mut waivers = landing
        .ledger
        .read()?
        .waived(landing.site, request, &digests)?;
    waivers.retain(Waived::is_in_force);
    Ok(waivers)
}

fn inspection_record(rules: &RuleSet, outcome: &Outcome) -> Inspected {
    let second_scanner = outcome
        .clamav
        .clone()
        .map(|(scanner, rules_digest)| SecondScanner {
            scanner,
            rules_digest,
        });
    Inspected {
        scanner: RuleSet::scanner(),
        rules: rules.count,
        rules_digest: rules.digest,
        sandboxed: outcome.sandboxed,
        second_scanner,
    }
}

fn contract_record(contract: &Contract) -> ContractRef {
    ContractRef {
        file: contract.source.name.clone(),
        id: contract.id.clone(),
        version: contract.version.clone(),
        object: contract.object.clone(),
        digest: contract.source.digest,
    }
}
