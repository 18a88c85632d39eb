use std::path::{Path, PathBuf};

use icelock_review::Gate;
use icelock_trust::{Result, text};
use indicatif::HumanBytes;

use super::audit::report_problems;
use crate::context::{Context, Status};
use crate::{render, terminal};

pub fn backup(context: &Context, place: &Path, with_site_key: bool) -> Result<Status> {
    context.stop_on_signals()?;
    let backup = context.gate()?.back_up(place, with_site_key)?;
    context.print(&backup, |backup| {
        let (entries, files) =
            (text::counted(backup.entries, "ledger entry"), text::counted(backup.copied_files, "new file"));
        format!("Backed up to {}: {entries}, and {files} ({}).\n", place.display(), HumanBytes(backup.copied_bytes))
    })?;
    if with_site_key {
        let hint = "guard it as you guard the site, or use --without-site-key and keep state/site.key elsewhere";
        terminal::warning(
            "the backup has the site's private key, with which anyone can sign releases and ledgers in its name",
            "",
            Some(hint),
        );
    }
    if !backup.left_out.is_empty() {
        let problem =
            format!("these lie outside the site's folder, and were left out: {}", text::list(&backup.left_out));
        terminal::warning(&problem, "", Some("keep them yourself; a restored site looks for them by the same paths"));
    }
    if !backup.missing.is_empty() {
        let details =
            String::from_iter(backup.missing.iter().take(10).map(|file| ["  ", &text::printable(file), "\n"].concat()));
        let hint =
            "run `icelock audit verify`; if an earlier backup here had them, they are still under its warehouse/";
        terminal::error_with_details("the site has lost files that its tables read", &details, Some(hint));
    }
    Ok(Status::refused_if(!backup.missing.is_empty()))
}

pub fn restore(context: &Context, place: &Path, into: &Path, site_key: Option<&Path>) -> Result<Status> {
    context.require_no_server()?;
    context.stop_on_signals()?;
    let restored = Gate::restore(place, into, site_key, context.runtime(), &context.monitor)?;
    let (backup, audit) = (&restored.backup, &restored.audit);
    let done = format!(
        "Restored {} as it was at {}, in {}.\n",
        text::printable(&backup.site),
        text::time(backup.taken_at),
        into.display()
    );
    context.print(&restored, |_| done + &if audit.verified { render::audit(audit) } else { String::new() })?;
    report_problems(audit);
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
    let found = context.gate()?.reconcile(releases, accepted)?;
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
