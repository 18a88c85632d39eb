//! The administrator's commands on the site as a whole: `doctor`, `clock`, `move` and `rotate-key`.

use icelock_base::{Result, text};
use icelock_ops::doctor::Diagnosis;
use icelock_review::Gate;

use super::audit::report_problems;
use crate::context::{Context, Status};
use crate::{render, terminal};

pub fn doctor(context: &Context) -> Result<Status> {
    context.require_no_server()?;
    let diagnosis = Diagnosis::of(context.site_folder(), context.runtime(), &context.monitor);
    context.print(&diagnosis, render::diagnosis)?;
    Ok(Status::refused_if(diagnosis.has_failed()))
}

/// Compares the machine's clock with the site's count of the time. With `confirm_reason`, it
/// confirms the clock first.
pub fn clock(context: &Context, confirm_reason: Option<&str>) -> Result<Status> {
    let gate = context.gate()?;
    let time = match confirm_reason {
        Some(reason) => icelock_ops::clock::confirm_clock(&gate, reason)?,
        None => gate.time()?,
    };

    context.print(&time, |time| {
        format!(
            "This machine's clock says {}.\nThe site has counted to {}.\n",
            text::time(time.now),
            text::time(time.counted)
        )
    })?;

    if let Err(problem) = time.require_not_behind().and(time.require_no_jump()) {
        terminal::error(&problem);
        return Ok(Status::Refused);
    }
    Ok(Status::Done)
}

/// Warns if the machine's clock has jumped ahead. Maintenance still runs then, using the time that
/// the site has counted.
pub fn warn_of_clock_jump(gate: &Gate) {
    if let Ok(time) = gate.time()
        && let Err(jump) = time.require_no_jump()
    {
        terminal::warn_of_error(&jump);
    }
}

/// Moves the site's data from its own folder to the servers that the configuration names.
pub fn move_site(context: &Context) -> Result<Status> {
    context.require_no_server()?;
    context.stop_on_signals()?;
    let moved = icelock_ops::moving::move_to_servers(
        context.site_folder(),
        context.runtime(),
        &context.monitor,
    )?;

    context.print(&moved, |moved| {
        format!(
            "Moved {} from state/.\n{}",
            text::list(&moved.parts),
            render::audit(&moved.audit)
        )
    })?;
    report_problems(&moved.audit);

    if !moved.not_moved.is_empty() {
        let problem = format!(
            "other engines' tables are still read from where they were: {}",
            text::list(&moved.not_moved)
        );
        terminal::warning(
            &problem,
            "",
            Some(
                "have those engines register them anew; what was in the warehouse is now in \
                 state/moved/",
            ),
        );
    }
    terminal::note("The old copies are in state/moved/. Delete that once you are content.");
    Ok(Status::refused_if(!moved.audit.verified))
}

pub fn rotate_key(context: &Context, reason: &str) -> Result<Status> {
    context.require_no_server()?;
    let rotated = icelock_ops::rotate::rotate_key(
        context.site_folder(),
        reason,
        context.runtime(),
        &context.monitor,
    )?;

    context.print(&rotated, |rotated| {
        format!("The site's key is now {}.\n", rotated.fingerprint)
    })?;
    terminal::note(&format!(
        "Give recipients keys/site.pub, with keys/site.pub.sig, which the old key signed. Earlier \
         releases and evidence verify with {}. Take a new backup.",
        rotated.former
    ));
    Ok(Status::Done)
}
