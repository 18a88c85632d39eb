//! Checking a staged delivery again, against its table as it is now.
//!
//! Time passes between staging and publishing, and main may move meanwhile. [`revalidate`] has
//! three possible results:
//!
//! - Nothing that matters has changed, so the delivery can be published.
//! - The delivery has a new warning or a different effect, so [`lapse`](crate::lapse::lapse) stages
//!   it again for its reviewers.
//! - The delivery now fails a check, so [`lapse`](crate::lapse::lapse) quarantines it.
//!
//! Every function here expects its caller to hold the request's lock.

use std::collections::BTreeSet;

use icelock_base::{Check, Error, Finding, Report, Result};
use icelock_contracts::Contract;
use icelock_lakehouse::{Correction, Edit, Merge, Table, TableTransaction, Written};
use icelock_ledger::{Dossier, Event, ImportDossier, Request, Staging};
use icelock_site::{FileFeed, RejectionLimit, Source, TableName};
use icelock_validators::Landmarks;

use crate::Landing;
use crate::case::Case;
use crate::content::{Delivered, Linked, LinkedTables};

// These are the causes that the ledger gives when approvals lapse.
const NEW_FINDING: &str = "a check just before publishing found something new";
const EFFECT_CHANGED: &str = "main has changed, and with it what this delivery would do";

/// The result of checking a staged delivery against its table as it is now.
pub struct Revalidation {
    pub case: Case,
    /// What the delivery would do to each table's main. This is empty if it has failed a check.
    pub replays: Vec<Replay>,
    /// Why the delivery is no longer what its reviewers saw, or `None` if it still is.
    pub lapse_cause: Option<&'static str>,
}

/// A delivery's staged data files, and the edit that puts them on today's main.
pub struct Replay {
    pub written: Written,
    correction: Option<Correction>,
    pub edit: Edit,
}

/// What a staged delivery has for one of its tables.
struct StagedPart<'a> {
    table: &'a Table,
    dossier: &'a Dossier,
    staging: &'a Staging,
    replay: &'a Replay,
}

impl Revalidation {
    /// Returns the result for a delivery that has failed with these findings, and so has nothing to
    /// replay.
    pub fn with_findings(mut case: Case, findings: Vec<Finding>) -> Self {
        record_findings(&mut case.report, &findings);
        Self {
            case,
            replays: Vec::new(),
            lapse_cause: Some(NEW_FINDING),
        }
    }

    /// Returns the edits to publish, if the delivery still passes and still does what its reviewers
    /// saw.
    pub fn edits_if_unchanged(&self) -> Option<Vec<&Edit>> {
        if self.lapse_cause.is_some() || self.replays.is_empty() {
            return None;
        }
        Some(self.replays.iter().map(|replay| &replay.edit).collect())
    }
}

/// Begins a table transaction on each table of a staged delivery, and returns them with the
/// delivery's stagings.
pub fn lock_tables<'a, 'd>(
    landing: &Landing<'a>,
    request: &Request,
    dossier: &'d Dossier,
) -> Result<(Vec<TableTransaction<'a>>, Vec<&'d Staging>)> {
    let parts = dossier.import_parts();
    let stagings = Vec::from_iter(parts.filter_map(|part| part.staging.as_ref()));
    let transactions = match (&request.table, &stagings[..]) {
        // A whole table from another site has no branch, and is not in the catalog yet.
        (Some(name), [Staging { branch: None, .. }]) => {
            let design = landing.feeds.design(name)?;
            vec![
                landing
                    .lakehouse
                    .begin_or_draft(name, design, landing.ledger, landing.monitor)?,
            ]
        }
        (Some(_), [_, ..]) => {
            landing
                .lakehouse
                .begin_all(request.tables(), landing.ledger, landing.monitor)?
        }
        _ => return Err(Error::fault(format!("{} has nothing staged", request.id))),
    };
    Ok((transactions, stagings))
}

/// Verifies the staged files, and repeats the checks that depend on main. `damage` is whatever the
/// caller has found wrong with the delivery's branches.
pub fn revalidate(
    landing: &Landing<'_>,
    transactions: &[TableTransaction<'_>],
    request: &Request,
    dossier: &Dossier,
    stagings: &[&Staging],
    mut damage: Vec<Finding>,
) -> Result<Revalidation> {
    let mut case = case_of(landing, dossier)?;
    let tables = Vec::from_iter(transactions.iter().map(|transaction| &transaction.table));

    // The branches and their files must be as they were staged.
    if damage.is_empty() {
        for (table, staging) in tables.iter().zip(stagings) {
            damage.extend(verify_staged_files(landing, table, staging)?);
        }
    }
    if !damage.is_empty() {
        return Ok(Revalidation::with_findings(case, damage));
    }

    let dossiers = Vec::from_iter(
        tables
            .iter()
            .map(|table| dossier.clone().for_table(&table.name)),
    );
    let mut replays = Vec::new();
    for ((table, staging), own) in tables.iter().zip(stagings).zip(&dossiers) {
        replays.push(replay(landing, table, request, own, staging)?);
    }

    // Repeat the checks whose tables have changed, and keep what the reviewers have not seen.
    let reviewed = case.report.findings.clone();
    let linked = linked_if_changed(landing, request, case.import.checked_at, &tables, &replays)?;
    let on_files = landing.recheck_files(request, &mut case)?;
    record_findings(&mut case.report, &on_files);
    let feed = request.feed().and_then(|name| landing.site.feeds.get(name));
    let mut has_effect_changed = false;
    for (position, table) in tables.iter().enumerate() {
        let staged = StagedPart {
            table,
            dossier: &dossiers[position],
            staging: stagings[position],
            replay: &replays[position],
        };
        let mut findings = staged.recheck(landing, request, linked.as_ref())?;
        let of_table = |finding: &&Finding| {
            finding
                .table
                .as_ref()
                .is_none_or(|own| *own == table.name.to_string())
        };
        findings.retain(|finding| is_new(finding, reviewed.iter().filter(of_table)));
        if feed.is_some_and(|feed| feed.max_rejected_rows != RejectionLimit::NONE) {
            for finding in findings
                .iter_mut()
                .filter(|finding| finding.is_error() && finding.check == Check::Contract)
            {
                finding.hint = Some(
                    "run `icelock recheck` to have such rows set aside, and the rest reviewed \
                     again"
                        .to_owned(),
                );
            }
        }
        let mut own = Report::default();
        record_findings(&mut own, &findings);
        case.add_report(request, &table.name, own);
        if let Some(correction) = &staged.replay.correction {
            has_effect_changed |= differs_from_review(landing, case.part(position).0, correction)?;
        }
    }
    let has_new_finding = case.report.findings.len() > reviewed.len();
    let corrections = Vec::from_iter(replays.iter().map(|replay| replay.correction.as_ref()));
    if corrections.iter().any(Option::is_some) {
        landing.record_effects(request, &corrections, &mut case)?;
    }

    let lapse_cause = if has_effect_changed {
        Some(EFFECT_CHANGED)
    } else if has_new_finding
        || case
            .report
            .findings
            .iter()
            .any(|finding| is_new(finding, reviewed.iter()))
    {
        Some(NEW_FINDING)
    } else {
        None
    };
    if case.report.has_errors() {
        replays.clear();
    }
    Ok(Revalidation {
        case,
        replays,
        lapse_cause,
    })
}

/// Returns the edit that puts a delivery's rows on one table's main, without checking them again.
/// `part` is the request for that table. Staged files that were lost are made again from the vault.
pub fn replay_unchecked(
    landing: &Landing<'_>,
    table: &Table,
    part: &Request,
    staging: &Staging,
) -> Result<Edit> {
    let dossier = landing.ledger.read()?.dossier(part)?;
    let Some(damage) = verify_staged_files(landing, table, staging)?
        .into_iter()
        .next()
    else {
        return Ok(replay(landing, table, part, &dossier, staging)?.edit);
    };
    let Some((written, mut edit)) =
        landing.rebuild_from_vault(part, &dossier, table, table, &staging.folder)?
    else {
        let problem = format!(
            "{} is on some of its tables, and cannot be put on {}: {}",
            part.id,
            table.name,
            damage.message()
        );
        return Err(Error::refused(problem)
            .hint("copy the staged file, or the vault's, back from a backup"));
    };
    edit.written.extend(written.digests);
    Ok(edit)
}

/// Works out what staged rows do to today's main. What a correction removes is found anew, so that
/// a compaction of main does the correction no harm. `dossier` is that for this table.
fn replay(
    landing: &Landing<'_>,
    table: &Table,
    request: &Request,
    dossier: &Dossier,
    staging: &Staging,
) -> Result<Replay> {
    let written = table.staged_files(staging)?;
    let Some(
        import @ ImportDossier {
            effect: Some(effect),
            upsert,
            ..
        },
    ) = dossier.import()
    else {
        return Ok(Replay {
            edit: Edit::append(&written),
            correction: None,
            written,
        });
    };
    let key = landing.merge_key(table, request, dossier)?;
    let sender_rows = landing.sender_rows(import)?;
    let merge = Merge {
        mode: effect.mode,
        key: &key,
        upsert: upsert.as_ref(),
        sender_rows: sender_rows.as_ref(),
        uses_delete_files: landing.uses_delete_files(request, &table.name),
    };
    let mut correction = table.correct(
        &written,
        merge,
        &landing.site.layout.scratch(),
        landing.monitor,
    )?;
    Ok(Replay {
        written,
        edit: std::mem::take(&mut correction.edit),
        correction: Some(correction),
    })
}

impl StagedPart<'_> {
    /// Repeats the checks that depend on main if that has moved, and those that depend on the
    /// `linked` tables if they are given.
    fn recheck(
        &self,
        landing: &Landing<'_>,
        request: &Request,
        linked: Option<&LinkedTables>,
    ) -> Result<Vec<Finding>> {
        let Self { table, staging, .. } = *self;
        let mut report = Report::default();
        let Some(import) = self.dossier.import().filter(|import| import.has_files()) else {
            return Ok(Vec::new());
        };
        report.findings.extend(landing.recheck_succession(
            request,
            table,
            import,
            &self.replay.written,
        )?);
        let landmarks = Landmarks::default();
        let sql = |purpose| landing.sql(purpose);
        let delivered_under = |contract| -> Result<Delivered<'_>> {
            let Replay {
                written,
                correction,
                ..
            } = self.replay;
            let mut delivered = Delivered::new(
                contract,
                table.written_rows(written)?,
                written.rows,
                &landmarks,
                &sql,
            );
            delivered.attach_main(table, correction.as_ref(), import.upsert.as_ref())?;
            Ok(delivered)
        };

        let contract;
        if table.main() != staging.base || table.shape() != staging.shape {
            contract = contract_for_current_columns(landing, table, request, self.dossier)?;
            delivered_under(&contract)?.recheck_against_main(&mut report)?;
        }
        // A feed that has been removed, or that now fills other tables, has no links for this one.
        if let Some(tables) = linked
            && let Some(plan) = landing.feeds.plan_for(request, &table.name)
            && plan.links.tables().next().is_some()
        {
            require_table_matches_feed(landing, table)?;
            let mut delivered = delivered_under(&plan.contract)?;
            delivered.linked = Some(Linked {
                links: &plan.links,
                tables,
            });
            delivered.recheck_links(&mut report)?;
        }
        Ok(report.findings)
    }
}

/// Returns the tables that the contract refers to, as they would be with the delivery, if any of
/// them has had a commit since the delivery was checked.
fn linked_if_changed(
    landing: &Landing<'_>,
    request: &Request,
    checked_at: Option<u64>,
    tables: &[&Table],
    replays: &[Replay],
) -> Result<Option<LinkedTables>> {
    let Some(feed) = request.feed().and_then(|name| landing.site.feeds.get(name)) else {
        return Ok(None);
    };
    let mut read = BTreeSet::new();
    for plan in request
        .tables()
        .filter_map(|table| landing.feeds.plan_for(request, table))
    {
        read.extend(plan.links.tables());
        // A rule that reads another table may read `{table}` too.
        if !plan.links.queried.is_empty() {
            read.insert(&plan.table);
        }
    }
    if !has_commit_since_check(landing, request, checked_at, read)? {
        return Ok(None);
    }
    let mut linked = landing.linked_tables(feed)?;
    for (table, replay) in tables.iter().zip(replays) {
        linked.apply(table, &replay.written, replay.correction.as_ref())?;
    }
    Ok(Some(linked))
}

fn has_commit_since_check(
    landing: &Landing<'_>,
    request: &Request,
    checked_at: Option<u64>,
    tables: BTreeSet<&TableName>,
) -> Result<bool> {
    if tables.is_empty() {
        return Ok(false);
    }
    let mut session = landing.ledger.read()?;
    let history = session.history(request.id)?;
    let staged = history
        .iter()
        .rfind(|recorded| matches!(recorded.entry.event, Event::Staged { .. }));
    let since = checked_at.or(staged.map(|recorded| recorded.position));
    for table in tables {
        let last_commit = session.commits(table, None, Some(1))?.pop();
        if last_commit.is_some_and(|commit| Some(commit.position) >= since) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns whether a finding needs attention: it is an error, or a warning that the reviewers have
/// not yet accepted. A finding that is made again names its record instead of its line, and one
/// that counts further rows is not new if they are fewer.
fn is_new<'f>(finding: &Finding, mut reviewed: impl Iterator<Item = &'f Finding>) -> bool {
    let without_record = |problem: &str| {
        problem
            .split(" (record ")
            .next()
            .unwrap_or_default()
            .to_owned()
    };
    let covers = |accepted: &Finding| {
        let counts_more =
            finding.is_remainder() && accepted.is_remainder() && accepted.count >= finding.count;
        accepted.column == finding.column
            && (counts_more
                || without_record(&accepted.problem) == without_record(&finding.problem))
    };
    finding.is_error() || !reviewed.any(covers)
}

/// Rebuilds a delivery's case from its dossier.
pub fn case_of(landing: &Landing<'_>, dossier: &Dossier) -> Result<Case> {
    let findings = landing.ledger.read()?.findings(dossier)?;
    Ok(Case {
        report: Report {
            checks: dossier.checks.clone(),
            findings,
        },
        inspected: dossier.inspected.clone(),
        import: dossier.import().cloned().unwrap_or_default(),
        ..Case::default()
    })
}

impl Landing<'_> {
    /// Returns the columns by which a staged correction is merged into its table, under their
    /// present names. `request` and `dossier` are those for this one table.
    pub fn merge_key(
        &self,
        table: &Table,
        request: &Request,
        dossier: &Dossier,
    ) -> Result<Vec<String>> {
        let contract = contract_for_current_columns(self, table, request, dossier)?;
        Ok(contract.names(&contract.primary_key))
    }

    /// Returns whether a delivery may give a table delete files. Without its feed, it may not.
    pub(crate) fn uses_delete_files(&self, request: &Request, table: &TableName) -> bool {
        let feed = request.feed().and_then(|name| self.site.feeds.get(name));
        feed.and_then(|feed| feed.table(table))
            .is_some_and(|settings| settings.uses_delete_files)
    }

    /// Returns the version of the contract that the reviewers saw, which may not be today's.
    pub(crate) fn approved_contract(&self, dossier: &Dossier) -> Result<Contract> {
        if dossier.file_set().is_some() {
            return Contract::parse(&FileFeed::listing_contract(), None);
        }
        let Some(contract) = dossier.import().and_then(|import| import.contract.as_ref()) else {
            return Err(Error::fault(format!(
                "{} names no contract",
                dossier.request
            )));
        };
        let source = Source::new(&contract.file, self.vault.read(&contract.digest)?);
        Contract::parse(&source, Some(&contract.object))
    }
}

/// Hashes the staged files again, and returns findings on those that were altered or lost.
fn verify_staged_files(
    landing: &Landing<'_>,
    table: &Table,
    staging: &Staging,
) -> Result<Vec<Finding>> {
    let bytes = staging.files().map(|file| file.bytes).sum();
    let task = landing.monitor.task("verifying staged files", bytes);
    table.check_staged_files(staging, &task)
}

/// Returns the contract that the reviewers saw if the table still has all its columns, and
/// otherwise today's contract.
///
/// Staged files are read by field id, so they outlast a change to the columns. The names in a
/// contract do not.
fn contract_for_current_columns(
    landing: &Landing<'_>,
    table: &Table,
    request: &Request,
    dossier: &Dossier,
) -> Result<Contract> {
    let approved = landing.approved_contract(dossier)?;
    let columns = table.columns();
    if approved
        .columns
        .iter()
        .all(|column| columns.contains(&column.name))
    {
        return Ok(approved);
    }

    require_table_matches_feed(landing, table)?;
    match landing.feeds.plan_for(request, &table.name) {
        Some(plan) => Ok(plan.contract.clone()),
        None => Err(Error::invalid(format!(
            "the feed of {} no longer fills {}",
            request.id, table.name
        ))),
    }
}

/// Fails if today's contract cannot be used yet, because the table must first be changed to match
/// it.
fn require_table_matches_feed(landing: &Landing<'_>, table: &Table) -> Result<()> {
    match landing.why_table_must_change(&table.name)? {
        Some(reason) => Err(Error::refused(format!("it is {reason}"))),
        None => Ok(()),
    }
}

/// Returns whether a correction would now have other counts, or touch other rows, than its
/// reviewers were shown.
fn differs_from_review(
    landing: &Landing<'_>,
    reviewed: &ImportDossier,
    correction: &Correction,
) -> Result<bool> {
    let difference = landing.stored_difference(reviewed)?;
    let has_same_rows =
        difference.is_some_and(|seen| seen.fingerprint == correction.difference.fingerprint);
    let has_same_counts = reviewed.effect.as_ref() == Some(&correction.effect);
    Ok(!has_same_rows || !has_same_counts)
}

/// Adds findings to a report, with one record for each run of findings from the same check.
fn record_findings(report: &mut Report, findings: &[Finding]) {
    for run in findings.chunk_by(|a, b| a.check == b.check) {
        report.record_check(
            run[0].check,
            "checked again before publishing",
            run.to_vec(),
        );
    }
}
