//! Passing the ledger on as it grows: to a file, to syslog, and to a command that tells people.

mod notify;
mod ship;
mod syslog;

use icelock_ledger::Session;
use icelock_trust::{Result, word_enum};
use serde_json::json;

use crate::Gate;

const BATCH: u64 = 1000;

word_enum! {
    Follower { File = "file", Syslog = "syslog", Notify = "notify" }
}

impl Gate {
    /// Gives it all that it lacks, unless another process is doing that. One that is not configured needs nothing.
    pub fn forward(&self, follower: Follower) -> Result<()> {
        let Some(name) = self.cursor_name(follower) else { return Ok(()) };
        if self.backlog(&mut self.ledger.read()?, follower)? == Some(0) {
            return Ok(());
        }
        self.begin_writing()?;
        let Some(_ours) = self.site().layout.try_lock(&format!("forwarding to {follower}"))? else { return Ok(()) };
        let settings = &self.site().monitoring;
        match (follower, &settings.ledger_file, &settings.syslog) {
            (Follower::File, Some(path), _) => self.ship(&name, |lines| ship::append(path, lines)),
            (Follower::Syslog, _, Some(server)) => self.ship(&name, |lines| syslog::send(server, lines)),
            _ => self.notify(&name),
        }
    }

    /// How many entries it has not been given. `None` if it is not configured.
    pub(crate) fn backlog(&self, session: &mut Session<'_>, follower: Follower) -> Result<Option<u64>> {
        self.cursor_name(follower).map(|name| Ok(session.size()?.saturating_sub(position(session, &name)?))).transpose()
    }

    /// A new file or server is given the whole ledger.
    fn cursor_name(&self, follower: Follower) -> Option<String> {
        let settings = &self.site().monitoring;
        match follower {
            Follower::File => settings.ledger_file.as_ref().map(|path| format!("file {}", path.display())),
            Follower::Syslog => settings.syslog.as_ref().map(|syslog| format!("syslog {syslog}")),
            Follower::Notify => settings.notify.as_ref().map(|_| follower.to_string()),
        }
    }

    fn ship(&self, name: &str, send: impl Fn(&[String]) -> Result<()>) -> Result<()> {
        loop {
            let mut session = self.ledger.read()?;
            let (from, head) = (position(&mut session, name)?, session.signed_head()?);
            let mut lines = session.leaves(from, BATCH.min(head.size.saturating_sub(from)))?;
            drop(session);
            let reached = from + lines.len() as u64;
            if reached == from {
                return Ok(());
            }
            lines.extend(
                (reached == head.size).then(|| json!({ "checkpoint": head.note, "size": head.size }).to_string()),
            );
            send(&lines)?;
            self.ledger.write(|transaction| transaction.set_cursor(name, reached))?;
            self.monitor.go_on()?;
        }
    }
}

/// People are told of nothing from before the command was set.
fn position(session: &mut Session<'_>, name: &str) -> Result<u64> {
    match session.cursor(name)? {
        None if name == Follower::Notify.as_str() => {
            Ok(session.last("configured")?.map_or(0, |recorded| recorded.position))
        }
        known => Ok(known.unwrap_or(0)),
    }
}
