//! Returning a table to what the ledger recorded, after another engine has changed it or its files were lost.
//! Each step can be repeated, and the change stays approved until the last is done.

mod replay;
mod statement;
mod survey;

use std::path::Path;

use icelock_lakehouse::{Table, remove_written};
use icelock_ledger::{Action, Approved, ChangeDossier, Entry, Event, Request, State, new_folder};
use icelock_site::{TableName, Vault, durable};
use icelock_trust::{Digest, Error, ErrorKind, FileDigest, Result};

use self::replay::Losses;
use self::survey::{SoundCopy, Survey};
use super::{Plan, has_begun};
use crate::Gate;
use crate::audit::FileChecker;

impl Gate {
    pub(super) fn plan_repair(&self, name: &TableName) -> Result<Plan> {
        self.record_landed_commit(name)?;
        let _lock = self.lakehouse.lock(name)?;
        let mut files = FileChecker::new(&self.monitor);
        let survey = self.survey(name, &mut files)?;
        if survey.is_sound() {
            return Err(Error::refused(format!("{name} is as the ledger recorded it, so there is nothing to repair"))
                .hint("`icelock audit verify` checks the rest of the site"));
        }
        let mut losses = self.try_rebuilding(&survey)?;
        if !losses.is_empty() && survey.has_copies() {
            // Rows may be made again from files that only a backup has. Those are the recorded ones, so putting them
            // back decides nothing.
            self.restore_copies(&survey, &mut files)?;
            losses = self.try_rebuilding(&self.survey(name, &mut files)?)?;
        }
        let (points, warnings) = survey.statement(&losses, &self.site().layout);
        let change = ChangeDossier { points, ..ChangeDossier::default() };
        Ok(Plan { warnings, ..self.plan_for(Action::Repair, name, change)? })
    }

    pub(super) fn repair(&self, name: &TableName, request: &Request, change: &ChangeDossier) -> Result<()> {
        self.record_landed_commit(name)?;
        let has_begun = has_begun(&mut self.ledger.read()?, request)?;
        let approved = match has_begun {
            true => Approved::begun(&self.ledger, request)?,
            false => {
                let Some(approved) = Approved::confirm(self.site(), &self.ledger, request)? else { return Ok(()) };
                approved
            }
        };
        let memory = self.exporter().lock_memory(name)?;
        let lock = self.lakehouse.lock(name)?;
        let mut files = FileChecker::new(&self.monitor);
        let mut survey = self.survey(name, &mut files)?;
        if survey.has_copies() {
            self.restore_copies(&survey, &mut files)?;
            survey = self.survey(name, &mut files)?;
        }
        let folder = new_folder(request.id);
        let (rebuilder, losses) = self.rebuild(&survey, &folder)?;
        let (points, warnings) = survey.statement(&losses, &self.site().layout);
        if !has_begun && points.iter().any(|point| point.breaks && !change.points.contains(point)) {
            remove_written(&survey.recorded.files, &folder)?;
            let plan = self.plan_for(Action::Repair, name, ChangeDossier { points, ..ChangeDossier::default() })?;
            return self.overtake(request, "more has happened to the table since", Some(Plan { warnings, ..plan }));
        }
        let mut rebuilt = rebuilder.finish(&losses.stand_ins(), losses.unreadable_main)?;
        let set_aside = self.set_aside_foreign(&survey)?;
        // A repair that died after its commit has only the foreign files left to delete, and deliveries to stage.
        let is_committed = has_begun && survey.has_sound_table() && self.has_recorded(request, &set_aside)?;
        let repaired = Event::Repaired {
            replaced: rebuilt.replaced.clone(),
            set_aside,
            lost: survey.originals.iter().map(|original| original.file.digest).collect(),
        };
        rebuilt.step = rebuilt.step.recorded_as([Entry::about(request, repaired)]);
        rebuilt.step.given_up.clone_from(&survey.gone);
        let mut turn =
            self.lakehouse.turn_to_repair(&approved, survey.recorded.clone(), lock, &self.ledger, &self.monitor)?;
        if !is_committed {
            turn.put_back(survey.current.as_ref(), rebuilt)?;
        }
        turn.delete(&survey.foreign_files)?;
        let table = turn.table.clone();
        drop(turn);
        drop(memory);
        self.stage_waiting_again(&survey, &table)?;
        self.ledger.write(|transaction| transaction.append(Entry::about(request, Event::Published)))
    }

    /// Whether this repair's entries already name each of these files as set aside.
    fn has_recorded(&self, request: &Request, files: &[FileDigest]) -> Result<bool> {
        let mut named = Vec::new();
        for recorded in self.ledger.read()?.history(request.id)? {
            if let Event::Repaired { set_aside, .. } = recorded.entry.event {
                named.extend(set_aside);
            }
        }
        Ok(files.iter().all(|file| named.contains(file)))
    }

    /// Only doing it shows what can be made again.
    fn try_rebuilding(&self, survey: &Survey) -> Result<Losses> {
        let folder = new_folder("trial");
        let losses = self.rebuild(survey, &folder).map(|(_, losses)| losses);
        remove_written(&survey.recorded.files, &folder)?;
        losses
    }

    /// A commit of our own whose process died is no damage.
    fn record_landed_commit(&self, name: &TableName) -> Result<()> {
        match self.lakehouse.turn(name, &self.ledger, &self.monitor) {
            Err(fault) if fault.kind == ErrorKind::Fault => Err(fault),
            _ => Ok(()),
        }
    }

    /// Each is the very file that the ledger recorded.
    fn restore_copies(&self, survey: &Survey, files: &mut FileChecker<'_>) -> Result<()> {
        let scratch = self.site().layout.scratch();
        let task = self.monitor.task("restoring files", 0);
        for damaged in &survey.files {
            if let Some(SoundCopy::Backup(copy)) = &damaged.copy {
                files.copy(
                    [copy, &survey.recorded.files],
                    &damaged.file.name,
                    &damaged.file.digest,
                    &scratch,
                    &task,
                )?;
            }
        }
        for source in self.site().sources.values() {
            self.vault.put(&source.content)?;
        }
        for damaged in &survey.originals {
            let digest = &damaged.file.digest;
            if let Some(SoundCopy::Backup(copy)) = &damaged.copy {
                files.copy([copy, self.vault.store()], &Vault::name(digest), digest, &scratch, &task)?;
            }
        }
        Ok(())
    }

    /// Under their digests, since another engine's names can hold partition values.
    fn set_aside_foreign(&self, survey: &Survey) -> Result<Vec<FileDigest>> {
        let layout = &self.site().layout;
        let folder = layout.foreign_files(&survey.recorded.name);
        let task = self.monitor.task("setting files aside", 0);
        let mut kept = Vec::new();
        for name in &survey.foreign_files {
            let Some(mut source) = survey.recorded.files.open(name)? else { continue };
            let mut draft = durable::draft(&layout.scratch())?;
            let (digest, bytes) = Digest::copying(&mut source, &mut draft, &task)?;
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

    fn stage_waiting_again(&self, survey: &Survey, table: &Table) -> Result<()> {
        let _intake = self.landing().lock_intake()?;
        let mut ids = survey.without_their_files.clone();
        ids.extend(survey.claim.without_their_branch(table, &mut self.ledger.read()?)?);
        for id in ids {
            let _ours = self.site().layout.lock(&id.to_string())?;
            let delivery = self.ledger.read()?.request(id)?;
            if !matches!(delivery.state, State::Pending | State::Approved) {
                continue;
            }
            if survey.without_their_files.contains(&id) {
                self.landing().check_again(&delivery)?;
            } else {
                self.landing().stage_again(&delivery, "its branch was lost, and its table was repaired")?;
            }
        }
        Ok(())
    }
}
