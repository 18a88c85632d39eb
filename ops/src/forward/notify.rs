//! Running the site's `notify` command for each request that needs a person.

use std::fmt::Display;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use icelock_base::{Error, Result};
use icelock_ledger::{Event, EventKind, Recorded, State};
use icelock_review::{Gate, Recorder};
use serde_json::{Value, json};

use super::cursor_position;

/// The events after which a request is pending or quarantined.
const NOTIFIED_EVENTS: [EventKind; 4] = [
    EventKind::Staged,
    EventKind::Frozen,
    EventKind::Reopened,
    EventKind::Quarantined,
];
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Sends a notice for each entry after the cursor that still needs a person, and moves the cursor
/// after each.
pub(super) fn send_notices(gate: &Recorder<'_>, cursor: &str) -> Result<()> {
    let mut session = gate.ledger().read()?;
    let start = cursor_position(&mut session, cursor)?;
    let end = session.size()?;
    let mut entries = Vec::new();
    for event in NOTIFIED_EVENTS {
        entries.extend(session.events_from(event, start, u64::MAX)?);
    }
    drop(session);
    entries.sort_by_key(|recorded: &Recorded| recorded.position);

    // A new cursor is stored first, so that a later edit of the configuration does not move its
    // start.
    let move_cursor = |position| gate.write(|transaction| transaction.set_cursor(cursor, position));
    move_cursor(start)?;

    for recorded in &entries {
        if let Some(notice) = notice_for(gate, recorded)? {
            run_notify_command(gate, &notice)?;
            move_cursor(recorded.position + 1)?;
        }
    }
    move_cursor(end)
}

/// Returns the notice for an entry, or `None` if its request has been dealt with meanwhile.
fn notice_for(gate: &Gate, recorded: &Recorded) -> Result<Option<Value>> {
    let Some(id) = recorded.entry.request else {
        return Ok(None);
    };
    let request = gate.ledger().read()?.request(id)?;
    let (state, failed) = match &recorded.entry.event {
        Event::Quarantined { failed, .. } => (State::Quarantined, failed.clone()),
        _ => (State::Pending, Default::default()),
    };

    let has_same_dossier = recorded
        .entry
        .event
        .dossier()
        .is_none_or(|digest| Some(digest) == request.digest);
    if request.state != state || !has_same_dossier || recorded.entry.is_for_further_table {
        return Ok(None);
    }

    Ok(Some(json!({
        "event": state,
        "site": gate.site().name,
        "id": request.id,
        "kind": request.id.kind,
        "feed": request.feed().cloned(),
        "destination": request.destination().cloned(),
        "sequence": request.sequence(),
        "unsigned": request.is_unsigned(),
    "failed": failed,
    })))
}

/// Runs the command with the notice on its standard input. Fails unless it succeeds in time.
fn run_notify_command(gate: &Gate, notice: &Value) -> Result<()> {
    let Some((program, arguments)) = &gate.site().monitoring.notify else {
        return Ok(());
    };
    let failure = |cause: &dyn Display| {
        let id = notice["id"].as_str().unwrap_or_default();
        Error::fault(format!(
            "{} was not told of {id}: {cause}",
            program.display()
        ))
        .hint("mend `notify` under [monitoring]; the notice waits")
    };

    // The command gets neither our environment, which may have the storage's secrets, nor our
    // standard output, which is for our own results.
    let mut command = Command::new(program);
    command
        .args(arguments)
        .current_dir(gate.site().layout.root())
        .env_clear();
    if let Some(path) = std::env::var_os("PATH") {
        command.env("PATH", path);
    }
    command.stdin(Stdio::piped()).stdout(Stdio::null());
    let mut child = command
        .spawn()
        .map_err(|cause| failure(&cause).caused_by(cause))?;

    // The command need not read its input, so a failed write is no error.
    if let Some(mut input) = child.stdin.take() {
        let _ = writeln!(input, "{notice}");
    }

    let started = Instant::now();
    while started.elapsed() < COMMAND_TIMEOUT && !gate.monitor().is_stopping() {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(failure(&status)),
            None => std::thread::sleep(POLL_INTERVAL),
        }
    }

    child.kill()?;
    child.wait()?;
    gate.monitor().check_cancelled()?;
    Err(failure(&"it did not end in time"))
}
