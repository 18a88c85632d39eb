//! Returning a table to what the ledger recorded, after another engine has changed it or its files
//! were lost.
//!
//! ```text
//! confirm -> survey and restore -> rebuild -> set aside -> commit -> stage again -> finish
//! ```
//!
//! Each step can be repeated, and the change stays approved until the last step is done. A repair
//! that was interrupted is therefore finished by running it again from the top.

mod files;
mod plan;
mod replay;
mod statement;
mod survey;

use icelock_base::{ErrorKind, FileDigest, Result};
use icelock_lakehouse::{Rebuilt, Table, remove_written};
use icelock_ledger::{Approved, ChangeDossier, Entry, Event, Request, State, new_folder};
use icelock_site::TableName;
use icelock_store::FileChecker;

use self::files::{restore_sound_copies, set_aside_foreign_files};
pub(crate) use self::plan::plan_repair;
use self::replay::rebuild_snapshots;
use self::statement::Statement;
use self::survey::{Survey, survey_table};
use crate::Changer;
use crate::request::supersede;

/// Carries out an approved repair, or finishes one that was interrupted. The caller holds the
/// request's lock.
pub(crate) fn repair(
    changer: &Changer<'_>,
    name: &TableName,
    request: &Request,
    change: &ChangeDossier,
) -> Result<()> {
    record_landed_commit(changer, name)?;

    // Confirm: the approvals must still be valid, unless the repair has begun. Then it is always
    // finished.
    let begun = Approved::begun(changer.ledger, request.id)?;
    let has_begun = begun.is_some();
    let approval = if has_begun {
        begun
    } else {
        Approved::confirm(changer.site, changer.ledger, request)?
    };
    let Some(approved) = approval else {
        return Ok(());
    };

    // Survey: under the locks, find the damage, and put back each file of which a sound copy is
    // left.
    let release_history_lock = changer.exporter.lock_release_history(name)?;
    let table_lock = changer.lakehouse.lock(name)?;
    let survey = survey_and_restore(changer, name)?;

    // Rebuild: snapshots that still lack files are made again from the vault. Nothing is committed
    // yet.
    let folder = new_folder(request.id);
    let (rebuilder, losses) = rebuild_snapshots(changer, &survey, &folder)?;

    // If the repair would now lose something that its reviewers did not see, it goes back to them.
    let statement = Statement::new(&survey, &losses, &changer.site.layout);
    if !has_begun && statement.loses_more_than(change) {
        remove_written(&survey.recorded.files, &folder)?;
        let plan = statement.into_plan(changer, name)?;
        return supersede(
            changer,
            request,
            "more has happened to the table since",
            Some(plan),
        );
    }
    let rebuilt = rebuilder.finish(&losses.partial_snapshots(), losses.unreadable_main)?;

    // Set aside: other engines' data files are copied out of the table before they are deleted.
    let set_aside = set_aside_foreign_files(changer, &survey)?;

    // Commit: the catalog gets the repaired table, unless an interrupted run has got that far
    // already.
    let is_committed = has_begun
        && survey.has_sound_table()
        && are_recorded_as_set_aside(changer, request, &set_aside)?;
    let rebuilt = with_ledger_entry(rebuilt, request, &survey, set_aside);
    let mut transaction = changer.lakehouse.begin_repair(
        survey.recorded.clone(),
        table_lock,
        changer.ledger,
        changer.monitor,
    )?;
    if !is_committed {
        transaction.commit_repair(&approved, survey.current.as_ref(), rebuilt)?;
    }
    transaction.delete(&survey.foreign_files)?;

    // Stage again: waiting deliveries get new branches. Their locks come first in the lock order,
    // so ours are released.
    let table = transaction.table.clone();
    drop(transaction);
    drop(release_history_lock);
    stage_waiting_deliveries_again(changer, &survey, &table)?;

    // Finish: only now does the change stop being approved.
    changer
        .ledger
        .write(|transaction| transaction.append(Entry::about(request, Event::Published)))
}

/// Records a commit of our own whose process died, so that it is not taken for damage. Locking the
/// table does that. Only a fault is returned, since any other error is damage that the survey will
/// find.
fn record_landed_commit(changer: &Changer<'_>, name: &TableName) -> Result<()> {
    match changer
        .lakehouse
        .begin(name, changer.ledger, changer.monitor)
    {
        Err(fault) if fault.kind == ErrorKind::Fault => Err(fault),
        Ok(_) | Err(_) => Ok(()),
    }
}

/// Restores the damaged files that have a sound copy, and returns a survey of the damage that is
/// left.
fn survey_and_restore(changer: &Changer<'_>, name: &TableName) -> Result<Survey> {
    let mut checker = FileChecker::new(changer.monitor);
    let survey = survey_table(changer, name, &mut checker)?;
    if !survey.has_sound_copies() {
        return Ok(survey);
    }

    restore_sound_copies(changer, &survey, &mut checker)?;
    survey_table(changer, name, &mut checker)
}

/// Returns whether this repair's entries already name each of these files as set aside.
fn are_recorded_as_set_aside(
    changer: &Changer<'_>,
    request: &Request,
    files: &[FileDigest],
) -> Result<bool> {
    let mut named = Vec::new();
    for recorded in changer.ledger.read()?.history(request.id)? {
        if let Event::Repaired { set_aside, .. } = recorded.entry.event {
            named.extend(set_aside);
        }
    }
    Ok(files.iter().all(|file| named.contains(file)))
}

/// Adds to the repair's commit the entry that says what was replaced, set aside and lost.
fn with_ledger_entry(
    mut rebuilt: Rebuilt,
    request: &Request,
    survey: &Survey,
    set_aside: Vec<FileDigest>,
) -> Rebuilt {
    let repaired = Event::Repaired {
        replaced: rebuilt.replaced.clone(),
        set_aside,
        lost: survey
            .damaged_originals
            .iter()
            .map(|original| original.file.digest)
            .collect(),
    };
    rebuilt.change = rebuilt
        .change
        .recorded_as([Entry::about(request, repaired)]);
    rebuilt
        .change
        .lost_snapshots
        .clone_from(&survey.vanished_snapshots);
    rebuilt
}

/// Stages each waiting delivery that has lost its branch again. One that has lost its staged rows
/// too is checked again from the vault.
fn stage_waiting_deliveries_again(
    changer: &Changer<'_>,
    survey: &Survey,
    table: &Table,
) -> Result<()> {
    let _intake_lock = changer.landing.lock_intake()?;
    let mut ids = survey.deliveries_without_files.clone();
    ids.extend(
        survey
            .claim
            .deliveries_with_broken_branch(table, &mut changer.ledger.read()?)?,
    );

    for id in ids {
        let _request_lock = changer.site.layout.lock(id.lock_name())?;
        let delivery = changer.ledger.read()?.request(id)?;
        // A delivery that is on some of its tables is finished afterwards, from the vault if need
        // be.
        if !matches!(delivery.state, State::Pending | State::Approved)
            || delivery.is_partly_published()
        {
            continue;
        }
        if survey.deliveries_without_files.contains(&id) {
            changer.landing.check_again(&delivery)?;
        } else {
            changer
                .landing
                .stage_again(&delivery, "its branch was lost, and its table was repaired")?;
        }
    }
    Ok(())
}
