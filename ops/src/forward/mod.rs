//! Passing the ledger on as it grows: to a file, to syslog, and to a command that notifies people.
//!
//! Each follower has a *cursor* in the ledger's database, which is the position of the first entry
//! that it lacks.

mod file;
mod notify;
mod syslog;

use icelock_base::{Result, word_enum};
use icelock_ledger::{EventKind, Session};
use icelock_review::{Gate, Recorder};
use icelock_site::LockName;
use serde_json::json;

use self::notify::send_notices;

/// The number of entries that are sent at a time.
const BATCH_SIZE: u64 = 1000;

word_enum! {
    /// A recipient of the ledger's entries.
    Follower { File = "file", Syslog = "syslog", Notify = "notify" }
}

/// Gives a follower all the entries that it lacks. Does nothing if the follower is not configured,
/// or if another process is forwarding to it.
pub fn forward(gate: &Gate, follower: Follower) -> Result<()> {
    let Some(cursor) = cursor_name(gate, follower) else {
        return Ok(());
    };
    if backlog(gate, &mut gate.ledger().read()?, follower)? == Some(0) {
        return Ok(());
    }

    let gate = &gate.recorder()?;
    let Some(_forwarding_lock) = gate
        .site()
        .layout
        .try_lock(LockName::Forwarding(follower.as_str()))?
    else {
        return Ok(());
    };

    let settings = &gate.site().monitoring;
    match follower {
        Follower::File => {
            let Some(path) = &settings.ledger_file else {
                return Ok(());
            };
            send_entries(gate, &cursor, |lines| file::append(path, lines))
        }
        Follower::Syslog => {
            let Some(server) = &settings.syslog else {
                return Ok(());
            };
            send_entries(gate, &cursor, |lines| syslog::send(server, lines))
        }
        Follower::Notify => send_notices(gate, &cursor),
    }
}

/// Counts the entries that a follower has not been given. Returns `None` if it is not configured.
pub(crate) fn backlog(
    gate: &Gate,
    session: &mut Session<'_>,
    follower: Follower,
) -> Result<Option<u64>> {
    let Some(cursor) = cursor_name(gate, follower) else {
        return Ok(None);
    };
    let size = session.size()?;
    let position = cursor_position(session, &cursor)?;
    Ok(Some(size.saturating_sub(position)))
}

/// Returns the name of a follower's cursor, or `None` if it is not configured. The name includes
/// the path or the server, so that a new one is given the whole ledger.
fn cursor_name(gate: &Gate, follower: Follower) -> Option<String> {
    let settings = &gate.site().monitoring;
    match follower {
        Follower::File => settings
            .ledger_file
            .as_ref()
            .map(|path| format!("file {}", path.display())),
        Follower::Syslog => settings
            .syslog
            .as_ref()
            .map(|syslog| format!("syslog {syslog}")),
        Follower::Notify if settings.notify.is_some() => Some(follower.to_string()),
        Follower::Notify => None,
    }
}

/// Returns the position of the first entry that a cursor has not passed.
fn cursor_position(session: &mut Session<'_>, cursor: &str) -> Result<u64> {
    if let Some(position) = session.cursor(cursor)? {
        return Ok(position);
    }

    // People are not notified of anything from before the command was configured.
    if cursor == Follower::Notify.as_str()
        && let Some(configured) = session.last(EventKind::Configured)?
    {
        return Ok(configured.position);
    }
    Ok(0)
}

/// Sends the entries after a cursor in batches, and moves the cursor after each. A batch that
/// reaches the end of the ledger ends with the signed checkpoint.
fn send_entries(
    gate: &Recorder<'_>,
    cursor: &str,
    send: impl Fn(&[String]) -> Result<()>,
) -> Result<()> {
    loop {
        let mut session = gate.ledger().read()?;
        let start = cursor_position(&mut session, cursor)?;
        let head = session.signed_head()?;
        let mut lines = session.leaves(start, BATCH_SIZE.min(head.size.saturating_sub(start)))?;
        drop(session);
        if lines.is_empty() {
            return Ok(());
        }

        let end = start + lines.len() as u64;
        if end == head.size {
            lines.push(json!({ "checkpoint": head.note, "size": head.size }).to_string());
        }

        send(&lines)?;
        gate.write(|transaction| transaction.set_cursor(cursor, end))?;
        gate.monitor().check_cancelled()?;
    }
}
