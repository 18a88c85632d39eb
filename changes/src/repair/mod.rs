//! Returning a table to what the ledger recorded, after another engine has changed it or its files were lost.
//! Each step can be repeated, and the change stays approved until the last is done.

mod replay;
mod statement;
mod survey;

use std::path::Path;

use icelock_base::{Digest, Error, ErrorKind, FileDigest, Result};
use icelock_lakehouse::{Table, remove_written};
use icelock_ledger::{Action, Approved, ChangeDossier, Entry, Event, Request, State, new_folder};
use icelock_site::{TableName, Vault, durable};
use icelock_store::FileChecker;

use self::replay::Losses;
use self::survey::{SoundCopy, Survey};
use crate::Changer;
use crate::repair::replay::rebuild;
use crate::repair::survey::survey_table;
use crate::request::{Plan, plan_for, supersede};

pub(crate) fn plan_repair(changer: &Changer<'_>, name: &TableName) -> Result<Plan> {
    record_landed_commit(changer, name)?;
    let _lock = changer.lakehouse.lock(name)?;
    let mut files = FileChecker::new(changer.monitor);
    let survey = survey_table(changer, name, &mut files)?;
    if survey.is_sound() {
        return Err(Error::refused(format!("{name} is as the ledger recorded it, so there is nothing to repair"))
            .hint("`icelock audit verify` checks the rest of the site"));
    }
    let mut losses = try_rebuilding(changer, &survey)?;
    if !losses.is_empty() && survey.has_copies() {
        // Rows may be made again from files that only a backup has. Those are the recorded ones, so putting them
        // back decides nothing.
        restore_copies(changer, &survey, &mut files)?;
        losses = try_rebuilding(changer, &survey_table(changer, name, &mut files)?)?;
    }
    let (points, warnings) = survey.statement(&losses, &changer.site.layout);
    let change = ChangeDossier { points, ..ChangeDossier::default() };
    Ok(Plan { warnings, ..plan_for(changer, Action::Repair, name, change)? })
}

pub(crate) fn repair(changer: &Changer<'_>, name: &TableName, request: &Request, change: &ChangeDossier) -> Result<()> {
    record_landed_commit(changer, name)?;
    let begun = Approved::begun(changer.ledger, request.id)?;
    let has_begun = begun.is_some();
    let approved = match begun {
        Some(approved) => approved,
        None => match Approved::confirm(changer.site, changer.ledger, request)? {
            Some(approved) => approved,
            None => return Ok(()),
        },
    };
    let memory = changer.exporter.lock_release_history(name)?;
    let lock = changer.lakehouse.lock(name)?;
    let mut files = FileChecker::new(changer.monitor);
    let mut survey = survey_table(changer, name, &mut files)?;
    if survey.has_copies() {
        restore_copies(changer, &survey, &mut files)?;
        survey = survey_table(changer, name, &mut files)?;
    }
    let folder = new_folder(request.id);
    let (rebuilder, losses) = rebuild(changer, &survey, &folder)?;
    let (points, warnings) = survey.statement(&losses, &changer.site.layout);
    if !has_begun && points.iter().any(|point| point.breaks && !change.points.contains(point)) {
        remove_written(&survey.recorded.files, &folder)?;
        let plan = plan_for(changer, Action::Repair, name, ChangeDossier { points, ..ChangeDossier::default() })?;
        return supersede(changer, request, "more has happened to the table since", Some(Plan { warnings, ..plan }));
    }
    let mut rebuilt = rebuilder.finish(&losses.stand_ins(), losses.unreadable_main)?;
    let set_aside = set_aside_foreign(changer, &survey)?;
    // A repair that died after its commit has only the foreign files left to delete, and deliveries to stage.
    let is_committed = has_begun && survey.has_sound_table() && has_recorded(changer, request, &set_aside)?;
    let repaired = Event::Repaired {
        replaced: rebuilt.replaced.clone(),
        set_aside,
        lost: survey.originals.iter().map(|original| original.file.digest).collect(),
    };
    rebuilt.step = rebuilt.step.recorded_as([Entry::about(request, repaired)]);
    rebuilt.step.given_up.clone_from(&survey.gone);
    let mut turn = changer.lakehouse.begin_repair(survey.recorded.clone(), lock, changer.ledger, changer.monitor)?;
    if !is_committed {
        turn.put_back(&approved, survey.current.as_ref(), rebuilt)?;
    }
    turn.delete(&survey.foreign_files)?;
    let table = turn.table.clone();
    drop(turn);
    drop(memory);
    stage_waiting_again(changer, &survey, &table)?;
    changer.ledger.write(|transaction| transaction.append(Entry::about(request, Event::Published)))
}

/// Whether this repair's entries already name each of these files as set aside.
fn has_recorded(changer: &Changer<'_>, request: &Request, files: &[FileDigest]) -> Result<bool> {
    let mut named = Vec::new();
    for recorded in changer.ledger.read()?.history(request.id)? {
        if let Event::Repaired { set_aside, .. } = recorded.entry.event {
            named.extend(set_aside);
        }
    }
    Ok(files.iter().all(|file| named.contains(file)))
}

/// Only doing it shows what can be made again.
fn try_rebuilding(changer: &Changer<'_>, survey: &Survey) -> Result<Losses> {
    let folder = new_folder("trial");
    let losses = rebuild(changer, survey, &folder).map(|(_, losses)| losses);
    remove_written(&survey.recorded.files, &folder)?;
    losses
}

/// A commit of our own whose process died is no damage.
fn record_landed_commit(changer: &Changer<'_>, name: &TableName) -> Result<()> {
    match changer.lakehouse.begin(name, changer.ledger, changer.monitor) {
        Err(fault) if fault.kind == ErrorKind::Fault => Err(fault),
        _ => Ok(()),
    }
}

/// Each is the very file that the ledger recorded.
fn restore_copies(changer: &Changer<'_>, survey: &Survey, files: &mut FileChecker<'_>) -> Result<()> {
    let scratch = changer.site.layout.scratch();
    let task = changer.monitor.task("restoring files", 0);
    for damaged in &survey.files {
        if let Some(SoundCopy::Backup(copy)) = &damaged.copy {
            files.copy([copy, &survey.recorded.files], &damaged.file.name, &damaged.file.digest, &scratch, &task)?;
        }
    }
    for source in changer.site.sources.values() {
        changer.vault.put(&source.content)?;
    }
    for damaged in &survey.originals {
        let digest = &damaged.file.digest;
        if let Some(SoundCopy::Backup(copy)) = &damaged.copy {
            files.copy([copy, changer.vault.store()], &Vault::name(digest), digest, &scratch, &task)?;
        }
    }
    Ok(())
}

/// Under their digests, since another engine's names can hold partition values.
fn set_aside_foreign(changer: &Changer<'_>, survey: &Survey) -> Result<Vec<FileDigest>> {
    let layout = &changer.site.layout;
    let folder = layout.foreign_files(&survey.recorded.name);
    let task = changer.monitor.task("setting files aside", 0);
    let mut kept = Vec::new();
    for name in &survey.foreign_files {
        let Some(mut source) = survey.recorded.files.open(name)? else { continue };
        let mut draft = durable::draft(&layout.scratch())?;
        let (digest, bytes) = Digest::copy_and_hash(&mut source, &mut draft, &task)?;
        let kind =
            Path::new(name).extension().filter(|kind| ["parquet", "avro", "orc"].iter().any(|known| kind == known));
        let path = folder.join(&digest.hex()[..32]).with_extension(kind.unwrap_or_default());
        durable::create_private_folder(&folder)?;
        durable::publish(draft, &path)?;
        let name = path.strip_prefix(layout.set_aside()).unwrap_or(&path).to_string_lossy().into_owned();
        kept.push(FileDigest { name, digest, bytes });
    }
    Ok(kept)
}

fn stage_waiting_again(changer: &Changer<'_>, survey: &Survey, table: &Table) -> Result<()> {
    let _intake = changer.landing.lock_intake()?;
    let mut ids = survey.without_their_files.clone();
    ids.extend(survey.claim.without_their_branch(table, &mut changer.ledger.read()?)?);
    for id in ids {
        let _ours = changer.site.layout.lock(id.lock_name())?;
        let delivery = changer.ledger.read()?.request(id)?;
        if !matches!(delivery.state, State::Pending | State::Approved) {
            continue;
        }
        if survey.without_their_files.contains(&id) {
            changer.landing.check_again(&delivery)?;
        } else {
            changer.landing.stage_again(&delivery, "its branch was lost, and its table was repaired")?;
        }
    }
    Ok(())
}
