//! Passing the ledger on as it grows: to a file, to syslog, and to a command that tells people.

mod notify;
mod ship;
mod syslog;

use icelock_base::{Result, word_enum};
use icelock_ledger::{EventKind, Session};
use icelock_review::{Gate, Recorder};
use icelock_site::LockName;
use serde_json::json;

use crate::forward::notify::send_notices;

const BATCH: u64 = 1000;

word_enum! {
    Follower { File = "file", Syslog = "syslog", Notify = "notify" }
}

/// Gives it all that it lacks, unless another process is doing that. One that is not configured needs nothing.
pub fn forward(gate: &Gate, follower: Follower) -> Result<()> {
    let Some(name) = cursor_name(gate, follower) else { return Ok(()) };
    if backlog(gate, &mut gate.ledger().read()?, follower)? == Some(0) {
        return Ok(());
    }
    let gate = &gate.recorder()?;
    let Some(_ours) = gate.site().layout.try_lock(LockName::Forwarding(follower.as_str()))? else { return Ok(()) };
    let settings = &gate.site().monitoring;
    match (follower, &settings.ledger_file, &settings.syslog) {
        (Follower::File, Some(path), _) => ship_entries(gate, &name, |lines| ship::append(path, lines)),
        (Follower::Syslog, _, Some(server)) => ship_entries(gate, &name, |lines| syslog::send(server, lines)),
        _ => send_notices(gate, &name),
    }
}

/// How many entries it has not been given. `None` if it is not configured.
pub(crate) fn backlog(gate: &Gate, session: &mut Session<'_>, follower: Follower) -> Result<Option<u64>> {
    cursor_name(gate, follower).map(|name| Ok(session.size()?.saturating_sub(position(session, &name)?))).transpose()
}

/// A new file or server is given the whole ledger.
fn cursor_name(gate: &Gate, follower: Follower) -> Option<String> {
    let settings = &gate.site().monitoring;
    match follower {
        Follower::File => settings.ledger_file.as_ref().map(|path| format!("file {}", path.display())),
        Follower::Syslog => settings.syslog.as_ref().map(|syslog| format!("syslog {syslog}")),
        Follower::Notify => settings.notify.as_ref().map(|_| follower.to_string()),
    }
}

fn ship_entries(gate: &Recorder<'_>, name: &str, send: impl Fn(&[String]) -> Result<()>) -> Result<()> {
    loop {
        let mut session = gate.ledger().read()?;
        let (from, head) = (position(&mut session, name)?, session.signed_head()?);
        let mut lines = session.leaves(from, BATCH.min(head.size.saturating_sub(from)))?;
        drop(session);
        let reached = from + lines.len() as u64;
        if reached == from {
            return Ok(());
        }
        lines.extend((reached == head.size).then(|| json!({ "checkpoint": head.note, "size": head.size }).to_string()));
        send(&lines)?;
        gate.write(|transaction| transaction.set_cursor(name, reached))?;
        gate.monitor().check_cancelled()?;
    }
}

/// People are told of nothing from before the command was set.
fn position(session: &mut Session<'_>, name: &str) -> Result<u64> {
    match session.cursor(name)? {
        None if name == Follower::Notify.as_str() => {
            Ok(session.last(EventKind::Configured)?.map_or(0, |recorded| recorded.position))
        }
        known => Ok(known.unwrap_or(0)),
    }
}
