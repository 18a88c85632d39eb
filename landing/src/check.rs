//! The pipeline's step that looks inside the files. It sets up the checks in [`crate::content`] for
//! one delivery, and notes their results in the delivery's case.

use std::collections::BTreeSet;

use icelock_base::{Check, Finding, Report, Result};
use icelock_contracts::Contract;
use icelock_lakehouse::{Table, Update, Written};
use icelock_ledger::{ContractRef, Inspected, Request, Waived, new_folder};
use icelock_trust::TABLE_SUFFIX;
use icelock_validators::{InputFile, Inspector, Labelling, RuleSet};

use crate::Landing;
use crate::blocked::Blocklist;
use crate::case::Case;
use crate::content::{ContentChecker, DeliveryChecker, Outcome, Passed, TableOutcome};
use crate::files::FileChecker;
use crate::repeats::Fresh;
use crate::seal::Sealed;
use crate::staged_files::StagedFiles;

/// A delivery whose content has passed every check, with the tables against which it was checked.
pub struct Accepted(Vec<(Table, Passed)>);

impl Accepted {
    pub fn into_parts(self) -> Vec<(Table, Passed)> {
        self.0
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
    let (sealed, repeated_files) = fresh.into_parts();
    let feed = sealed.admitted().feed();
    let plans = landing.feeds.plans(&feed.name)?;
    if plans
        .iter()
        .any(|plan| plan.links.tables().next().is_some())
    {
        case.import.checked_at = Some(landing.ledger.read()?.size()?);
    }
    let mut tables = Vec::new();
    for plan in plans {
        tables.push(
            landing
                .lakehouse
                .find_or_create(&plan.table, landing.feeds.design(&plan.table)?)?,
        );
    }

    let mut blocklists = Vec::new();
    for table in &tables {
        blocklists.push(Blocklist::read(&mut landing.ledger.read()?, table)?);
    }

    // The intent comes before the files, so that they are removed if this process dies.
    let staged = StagedFiles::new(request, new_folder(request.id))?;
    landing
        .ledger
        .write(|transaction| transaction.record_intent(request.id, &staged))?;

    case.import.waivers = waivers_in_force(landing, request, &sealed)?;
    if let (Some(settings), [table]) = (&feed.files, &tables[..]) {
        let checker = FileChecker {
            landing,
            request,
            feed,
            settings,
            table,
            folder: &staged.folder,
            rules,
        };
        let passed = checker.check(&sealed, case)?;
        return Ok(passed.map(|passed| Accepted(vec![(table.clone(), passed)])));
    }

    let labellings = Vec::from_iter(feed.tables.iter().map(|table| Labelling {
        scheme: landing.site.labels.clone(),
        label: case.import.label.clone().unwrap_or_default(),
        column: table.label_column.clone(),
    }));
    let delivery = request.id.to_string();
    let scratch = landing.site.layout.scratch();
    let sql = |purpose| landing.sql(purpose);
    let checker_at = |position: usize| ContentChecker {
        contract: &plans[position].contract,
        settings: &feed.tables[position],
        table: &tables[position],
        links: &plans[position].links,
        blocklist: &blocklists[position],
        delivery: &delivery,
        folder: &staged.folder,
        inspector: Inspector {
            rules: Some(rules),
            labelling: Some(&labellings[position]),
            settings: &landing.site.inspection,
            formats: &feed.formats,
            scratch: &scratch,
            monitor: landing.monitor,
        },
        sql: &sql,
    };
    let checker = DeliveryChecker {
        tables: (0..plans.len()).map(checker_at).collect(),
        linked: Some(landing.linked_tables(feed)?),
        max_rejected_rows: feed.max_rejected_rows,
        stated_rows: sealed.admitted().stated_rows(),
    };
    let mut report = Report::default();
    let outcome = check_files(
        landing,
        checker,
        request,
        &sealed.for_inspection(&case.import),
        &mut report,
    )?;

    repeated_files.report(feed, &outcome, &mut case.report);
    case.report.extend(report);
    case.inspected = Some(Inspected::new(
        RuleSet::scanner(),
        rules.count,
        rules.digest,
        outcome.sandboxed,
        outcome.clamav.clone(),
    ));
    for (position, plan) in plans.iter().enumerate() {
        let (import, _) = case.part(position);
        import.contract = Some(contract_record(&plan.contract));
        import.tables_read =
            Vec::from_iter(BTreeSet::from_iter(plan.links.queried.values().cloned()));
    }
    let mut accepted = Vec::new();
    for (position, (table, own)) in tables.into_iter().zip(outcome.tables).enumerate() {
        if let Some(passed) = record_table(own, position, case) {
            accepted.push((table, passed));
        }
    }
    if accepted.len() < plans.len() {
        return Ok(None);
    }
    Ok(Some(Accepted(accepted)))
}

fn check_files(
    landing: &Landing<'_>,
    checker: DeliveryChecker<'_>,
    request: &Request,
    files: &[InputFile],
    report: &mut Report,
) -> Result<Outcome> {
    if !files.iter().any(|file| file.name.ends_with(TABLE_SUFFIX)) {
        return checker.check(files, report, &mut |_, _| Ok(()));
    }
    if request.is_unsigned() {
        let finding = Finding::error(
            Check::Signature,
            "this is a whole table from another site, and it is unsigned",
        );
        report.fail(
            "a whole table",
            finding.hint("send it with that site's signed manifest"),
        );
        return Ok(Outcome::default());
    }
    if let [only] = &checker.tables[..] {
        let check_succession = |update: &Update, delivered: &Written, blocked_rows| {
            landing.check_succession(request, only.table, update, delivered, blocked_rows)
        };
        return only.check_transfer(
            files,
            checker.linked.unwrap_or_default(),
            &check_succession,
            report,
        );
    }

    let finding = Finding::error(
        Check::Contract,
        "this is one whole table, and its feed fills several",
    );
    report.fail(
        "a whole table",
        finding.hint("send it through a feed with a single `table`"),
    );
    Ok(Outcome::default())
}

/// Notes in the case what the checks have found out about the table at this position.
fn record_table(outcome: TableOutcome, position: usize, case: &mut Case) -> Option<Passed> {
    let (import, annexes) = case.part(position);
    import.rows = outcome.rows;
    import.members = outcome
        .members
        .map(|files| files.into_iter().map(|file| file.name).collect());
    let passed = outcome.passed?;
    import.earlier_shapes = outcome.earlier_shapes;
    import.upsert = outcome.upsert;
    (import.transferred_from, import.transfer) = outcome.transfer.unzip();
    annexes.profile = Some(outcome.profile);
    annexes.landmarks = Some(outcome.landmarks);
    annexes.rejected = outcome.rejected;
    Some(passed)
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

fn contract_record(contract: &Contract) -> ContractRef {
    ContractRef {
        file: contract.source.name.clone(),
        id: contract.id.clone(),
        version: contract.version.clone(),
        object: contract.object.clone(),
        digest: contract.source.digest,
    }
}
