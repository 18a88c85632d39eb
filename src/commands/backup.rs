//! The commands that back a site up and bring it back: `backup`, `restore` and `reconcile`.

use std::path::{Path, PathBuf};

use icelock_base::{Result, text};
use icelock_ops::backup;
use icelock_ops::restore::{RestoreOptions, Restored};
use icelock_site::backup::BackedUp;
use indicatif::HumanBytes;

use super::audit::report_problems;
use crate::context::{Context, Status};
use crate::{render, terminal};

/// The most problems that a message lists. The output of `--json` has them all.
const MAX_LISTED_PROBLEMS: usize = 20;

pub fn back_up(context: &Context, folder: &Path, with_site_key: bool) -> Result<Status> {
    context.stop_on_signals()?;
    let backup = backup::back_up(&context.gate()?.writer()?, folder, with_site_key)?;

    context.print(&backup, |backup| {
        let entries = text::counted(backup.entries, "ledger entry");
        let files = text::counted(backup.copied_files, "new file");
        format!(
            "Backed up to {}: {entries}, and {files} ({}).\n",
            folder.display(),
            HumanBytes(backup.copied_bytes)
        )
    })?;

    if backup.has_site_key {
        let holders = text::printable(&text::list(&backup.key_holders));
        terminal::note(&format!(
            "Only {holders} can restore it: the backup has the site's private key, encrypted to \
             theirs."
        ));
    } else if with_site_key {
        let problem = "the site's private key was left out, since no auditor or reviewer has a \
             valid key to encrypt it to";
        terminal::warning(
            problem,
            "",
            Some("keep a copy of state/site.key elsewhere, for `restore --site-key`"),
        );
    }
    if !backup.left_out.is_empty() {
        let problem = format!(
            "these lie outside the site's folder, and were left out: {}",
            text::list(&backup.left_out)
        );
        terminal::warning(
            &problem,
            "",
            Some("keep them yourself; a restored site looks for them by the same paths"),
        );
    }

    let is_site_damaged = !backup.damage.is_empty();
    if is_site_damaged {
        report_site_damage(&backup);
    }
    let is_backup_flawed = !backup.flaws.is_empty();
    if is_backup_flawed {
        let details = list_problems(&backup.flaws);
        terminal::error_with_details(
            "this backup is not sound",
            &details,
            Some(&fallback_hint(&backup)),
        );
    }
    Ok(Status::refused_if(is_site_damaged || is_backup_flawed))
}

/// Verifies the backup in `folder`, and the earlier sound backup that it keeps, if any.
pub fn verify(context: &Context, folder: &Path) -> Result<Status> {
    context.require_no_server()?;
    context.stop_on_signals()?;
    let verified = backup::verify_backup(folder, context.runtime(), &context.monitor)?;
    let backup = &verified.backup;
    let audit = &verified.audit;

    let name = format!(
        "backup of {} from {}",
        text::printable(&backup.site),
        text::time(backup.taken_at)
    );
    if audit.verified {
        context.print(&verified, |_| {
            format!("The {name} is sound.\n{}", render::audit(audit))
        })?;
    } else {
        context.print_if_json(&verified)?;
        let is_earlier_backup_sound = verified
            .last_sound_audit
            .as_ref()
            .is_some_and(|earlier| earlier.verified);
        let hint = if is_earlier_backup_sound {
            fallback_hint(backup)
        } else {
            "back up to this place again, which copies whatever has decayed; or use another backup"
                .to_owned()
        };
        terminal::error_with_details(
            &format!("the {name} is not sound"),
            &list_problems(&audit.problems),
            Some(&hint),
        );
    }

    if let Some(earlier) = &verified.last_sound_audit
        && !earlier.verified
    {
        let details = list_problems(&earlier.problems);
        terminal::error_with_details(
            "the earlier backup that was kept has decayed",
            &details,
            None,
        );
    }
    Ok(Status::refused_if(!audit.verified))
}

/// Creates a site from a backup. With `is_latest`, it takes the latest backup even if that one is
/// not sound.
pub fn restore(
    context: &Context,
    backup_folder: &Path,
    site_folder: &Path,
    site_key: Option<&Path>,
    is_latest: bool,
) -> Result<Status> {
    context.require_no_server()?;
    context.stop_on_signals()?;
    let options = RestoreOptions {
        site_key,
        holders_key: &|| context.secret_key(),
        is_latest,
    };
    let restored = icelock_ops::restore::restore(
        backup_folder,
        site_folder,
        &options,
        context.runtime(),
        &context.monitor,
    )?;

    context.print(&restored, |restored| {
        let headline = format!(
            "Restored {} as it was at {}, in {}.\n",
            text::printable(&restored.backup.site),
            text::time(restored.backup.taken_at),
            site_folder.display()
        );
        headline + &render::audit(&restored.audit)
    })?;
    report_problems(&restored.audit);
    warn_after_restore(&restored);
    Ok(Status::refused_if(!restored.audit.verified))
}

/// Tells a restored site about the releases in these folders. With `accept_reason`, exports resume
/// despite any gaps.
pub fn reconcile(
    context: &Context,
    release_folders: &[PathBuf],
    accept_reason: Option<&str>,
) -> Result<Status> {
    let result =
        icelock_ops::reconcile::reconcile(&context.gate()?, release_folders, accept_reason)?;

    context.print(&result, |result| {
        let mut output: String = result
            .recalled
            .iter()
            .map(|name| format!("Recalled {}.\n", text::printable(name)))
            .collect();
        if result.exports_go_on {
            output += "Exports go on.\n";
        }
        output
    })?;

    let gaps = render::indented_list(&result.gaps);
    if !result.exports_go_on {
        let problem = "exports still wait, since they could be subtracted from what is forgotten";
        let hint = "run the same command with the missing releases too, or add --accept --reason \
             TEXT to it";
        terminal::error_with_details(problem, &gaps, Some(hint));
    } else if !gaps.is_empty() {
        terminal::warning(
            "later exports are not protected against what is forgotten",
            &gaps,
            None,
        );
    }
    Ok(Status::refused_if(!result.exports_go_on))
}

/// Logs the damage that a backup found in the site itself.
fn report_site_damage(backup: &BackedUp) {
    let problem = if backup.missing.is_empty() {
        "the site is damaged"
    } else {
        "the site has lost files that its tables read"
    };
    let reassurance = if backup.flaws.is_empty() {
        "this backup is sound all the same; "
    } else {
        ""
    };
    let hint =
        format!("{reassurance}`icelock table repair TABLE` mends a table; then back up again");
    terminal::error_with_details(problem, &list_problems(&backup.damage), Some(&hint));
}

/// Logs what the administrator must know or do before using a restored site.
fn warn_after_restore(restored: &Restored) {
    if let Some(time) = restored.passed_over {
        let problem = format!(
            "a later backup, from {}, is not sound and was passed over",
            text::time(time)
        );
        let hint =
            "to have that one instead, restore with --latest, and then run `icelock table repair`";
        terminal::warning(&problem, "", Some(hint));
    }
    if !restored.not_moved.is_empty() {
        let problem = format!(
            "other engines' tables are still read from where they were: {}",
            text::list(&restored.not_moved)
        );
        terminal::warning(
            &problem,
            "",
            Some("have those engines register them anew if that place is gone"),
        );
    }
    if !restored.shared_doors.is_empty() {
        let folders = text::list(restored.shared_doors.iter().map(|folder| folder.display()));
        let hint = "if this is only a drill, change them in icelock.toml before you run \
             `ingest` or `serve`";
        terminal::warning(
            &format!("this site uses the same folders as the original: {folders}"),
            "",
            Some(hint),
        );
    }

    terminal::warning(
        "this site has forgotten whatever left since the backup, so exports wait",
        "",
        Some(
            "stop the original for good, then run `icelock reconcile` here with copies of its \
             releases",
        ),
    );
}

/// Returns a hint that says what can be restored instead of a backup that has flaws.
fn fallback_hint(backup: &BackedUp) -> String {
    match &backup.last_sound {
        Some(sound) => format!(
            "the sound one from {} is kept: `icelock restore` takes that, and this one with \
             --latest",
            text::time(sound.taken_at)
        ),
        None => "this place has no sound one: keep your other backups".to_owned(),
    }
}

/// Lists the first problems, one on each line, and says how many more there are.
fn list_problems(problems: &[String]) -> String {
    let (listed, rest) = problems.split_at(problems.len().min(MAX_LISTED_PROBLEMS));

    let mut output = render::indented_list(listed);
    if !rest.is_empty() {
        output += &format!("  ... and {} more\n", rest.len());
    }
    output
}
