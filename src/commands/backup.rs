use std::path::{Path, PathBuf};

use icelock_base::{Result, text};
use icelock_ops::backup;
use icelock_ops::restore::RestoreOptions;
use icelock_site::backup::BackedUp;
use indicatif::HumanBytes;

use super::audit::report_problems;
use crate::context::{Context, Status};
use crate::{render, terminal};

/// So many problems are listed. `--json` has them all.
const MOST_LISTED: usize = 20;

pub fn backup(context: &Context, place: &Path, with_site_key: bool) -> Result<Status> {
    context.stop_on_signals()?;
    let backup = backup::back_up(&context.gate()?.writer()?, place, with_site_key)?;
    context.print(&backup, |backup| {
        let entries = text::counted(backup.entries, "ledger entry");
        let files = text::counted(backup.copied_files, "new file");
        format!("Backed up to {}: {entries}, and {files} ({}).\n", place.display(), HumanBytes(backup.copied_bytes))
    })?;
    if backup.has_site_key {
        let holders = text::printable(&text::list(&backup.key_holders));
        terminal::note(&format!(
            "Only {holders} can restore it: the backup has the site's private key, encrypted to theirs."
        ));
    } else if with_site_key {
        let problem =
            "the site's private key was left out, since no auditor or reviewer has a valid key to encrypt it to";
        terminal::warning(problem, "", Some("keep a copy of state/site.key elsewhere, for `restore --site-key`"));
    }
    if !backup.left_out.is_empty() {
        let problem =
            format!("these lie outside the site's folder, and were left out: {}", text::list(&backup.left_out));
        terminal::warning(&problem, "", Some("keep them yourself; a restored site looks for them by the same paths"));
    }
    if !backup.damage.is_empty() {
        let problem = if backup.missing.is_empty() {
            "the site is damaged"
        } else {
            "the site has lost files that its tables read"
        };
        let sound = if backup.flaws.is_empty() { "this backup is sound all the same; " } else { "" };
        let hint = format!("{sound}`icelock table repair TABLE` mends a table; then back up again");
        terminal::error_with_details(problem, &listed(&backup.damage), Some(&hint));
    }
    if !backup.flaws.is_empty() {
        terminal::error_with_details("this backup is not sound", &listed(&backup.flaws), Some(&fallback(&backup)));
    }
    Ok(Status::refused_if(!backup.damage.is_empty() || !backup.flaws.is_empty()))
}

pub fn verify(context: &Context, place: &Path) -> Result<Status> {
    context.require_no_server()?;
    context.stop_on_signals()?;
    let verified = backup::verify_backup(place, context.runtime(), &context.monitor)?;
    let (backup, audit) = (&verified.backup, &verified.audit);
    let which = format!("backup of {} from {}", text::printable(&backup.site), text::time(backup.taken_at));
    let done = format!("The {which} is sound.\n{}", render::audit(audit));
    context.print(&verified, |_| if audit.verified { done } else { String::new() })?;
    if !audit.verified {
        let is_also_decayed = verified.last_sound_audit.as_ref().is_none_or(|earlier| !earlier.verified);
        let hint = match is_also_decayed {
            true => "back up to this place again, which copies whatever has decayed; or use another backup".to_owned(),
            false => fallback(backup),
        };
        terminal::error_with_details(&format!("the {which} is not sound"), &listed(&audit.problems), Some(&hint));
    }
    if let Some(earlier) = verified.last_sound_audit.as_ref().filter(|earlier| !earlier.verified) {
        terminal::error_with_details("the earlier backup that was kept has decayed", &listed(&earlier.problems), None);
    }
    Ok(Status::refused_if(!audit.verified))
}

/// For a backup that has flaws.
fn fallback(backup: &BackedUp) -> String {
    match &backup.last_sound {
        Some(sound) => format!(
            "the sound one from {} is kept: `icelock restore` takes that, and this one with --latest",
            text::time(sound.taken_at)
        ),
        None => "this place has no sound one: keep your other backups".to_owned(),
    }
}

fn listed(problems: &[String]) -> String {
    let first = problems.iter().take(MOST_LISTED).map(|problem| format!("  {}\n", text::printable(problem)));
    let more = problems.len().saturating_sub(MOST_LISTED);
    first.chain((more > 0).then(|| format!("  ... and {more} more\n"))).collect()
}

pub fn restore(
    context: &Context,
    place: &Path,
    into: &Path,
    site_key: Option<&Path>,
    is_latest: bool,
) -> Result<Status> {
    context.require_no_server()?;
    context.stop_on_signals()?;
    let options = RestoreOptions { site_key, holders_key: &|| context.secret_key(), is_latest };
    let restored = icelock_ops::restore::restore(place, into, &options, context.runtime(), &context.monitor)?;
    let (backup, audit) = (&restored.backup, &restored.audit);
    let done = format!(
        "Restored {} as it was at {}, in {}.\n",
        text::printable(&backup.site),
        text::time(backup.taken_at),
        into.display()
    );
    context.print(&restored, |_| done + &if audit.verified { render::audit(audit) } else { String::new() })?;
    report_problems(audit);
    if let Some(time) = restored.passed_over {
        let problem = format!("a later backup, from {}, is not sound and was passed over", text::time(time));
        terminal::warning(
            &problem,
            "",
            Some("to have that one instead, restore with --latest, and then run `icelock table repair`"),
        );
    }
    if !restored.not_moved.is_empty() {
        let problem =
            format!("other engines' tables are still read from where they were: {}", text::list(&restored.not_moved));
        terminal::warning(&problem, "", Some("have those engines register them anew if that place is gone"));
    }
    if !restored.shared_doors.is_empty() {
        let doors = text::list(restored.shared_doors.iter().map(|door| door.display()));
        terminal::warning(
            &format!("this site uses the same folders as the original: {doors}"),
            "",
            Some("if this is only a drill, change them in icelock.toml before you run `ingest` or `serve`"),
        );
    }
    terminal::warning(
        "this site has forgotten whatever left since the backup, so exports wait",
        "",
        Some("stop the original for good, then run `icelock reconcile` here with copies of its releases"),
    );
    Ok(Status::refused_if(!audit.verified))
}

pub fn reconcile(context: &Context, releases: &[PathBuf], accepted: Option<&str>) -> Result<Status> {
    let found = icelock_ops::reconcile::reconcile(&context.gate()?, releases, accepted)?;
    context.print(&found, |found| {
        let recalled = found.recalled.iter().map(|name| format!("Recalled {}.\n", text::printable(name)));
        recalled.chain(found.exports_go_on.then(|| "Exports go on.\n".to_owned())).collect()
    })?;
    let gaps = String::from_iter(found.gaps.iter().map(|gap| ["  ", &text::printable(gap), "\n"].concat()));
    if !found.exports_go_on {
        let hint = "run the same command with the missing releases too, or add --accept --reason TEXT to it";
        terminal::error_with_details(
            "exports still wait, since they could be subtracted from what is forgotten",
            &gaps,
            Some(hint),
        );
    } else if !gaps.is_empty() {
        terminal::warning("later exports are not protected against what is forgotten", &gaps, None);
    }
    Ok(Status::refused_if(!found.exports_go_on))
}
