//! Working out what a repair would do, and what it would lose.

use icelock_base::{Error, Result};
use icelock_lakehouse::remove_written;
use icelock_ledger::new_folder;
use icelock_site::TableName;
use icelock_store::FileChecker;

use super::files::restore_sound_copies;
use super::record_landed_commit;
use super::replay::{Losses, rebuild_snapshots};
use super::statement::Statement;
use super::survey::{Survey, survey_table};
use crate::Changer;
use crate::request::Plan;

/// Surveys a table, and plans its repair. Fails if nothing is wrong with it.
pub(crate) fn plan_repair(changer: &Changer<'_>, name: &TableName) -> Result<Plan> {
    record_landed_commit(changer, name)?;
    let _table_lock = changer.lakehouse.lock(name)?;

    let mut checker = FileChecker::new(changer.monitor);
    let survey = survey_table(changer, name, &mut checker)?;
    if survey.is_sound() {
        return Err(Error::refused(format!(
            "{name} is as the ledger recorded it, so there is nothing to repair"
        ))
        .hint("`icelock audit verify` checks the rest of the site"));
    }

    let mut losses = try_rebuilding(changer, &survey)?;
    if !losses.is_empty() && survey.has_sound_copies() {
        // The lost rows may be made again from files that only a backup has. Those are the very
        // files that the ledger recorded, so putting them back needs no review.
        restore_sound_copies(changer, &survey, &mut checker)?;
        let survey_after_restore = survey_table(changer, name, &mut checker)?;
        losses = try_rebuilding(changer, &survey_after_restore)?;
    }

    Statement::new(&survey, &losses, &changer.site.layout).into_plan(changer, name)
}

/// Rebuilds the broken snapshots and throws the result away, since only doing it shows what can be
/// made again.
fn try_rebuilding(changer: &Changer<'_>, survey: &Survey) -> Result<Losses> {
    let folder = new_folder("trial");
    let outcome = rebuild_snapshots(changer, survey, &folder);

    // The trial's files are removed even if it failed.
    remove_written(&survey.recorded.files, &folder)?;
    let (_, losses) = outcome?;
    Ok(losses)
}
