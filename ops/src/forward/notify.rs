//! Running the site's command for each request that needs a person.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use icelock_base::{Error, Result};
use icelock_ledger::{Event, EventKind, Recorded, State};
use icelock_review::{Gate, Recorder};
use serde_json::{Value, json};

use super::position;

const EVENTS: [EventKind; 4] = [EventKind::Staged, EventKind::Frozen, EventKind::Reopened, EventKind::Quarantined];
const LONGEST_RUN: Duration = Duration::from_secs(30);

pub(crate) fn send_notices(gate: &Recorder<'_>, name: &str) -> Result<()> {
    let mut session = gate.ledger().read()?;
    let (from, size) = (position(&mut session, name)?, session.size()?);
    let mut news =
        EVENTS.iter().map(|event| session.events_from(*event, from, u64::MAX)).collect::<Result<Vec<_>>>()?.concat();
    drop(session);
    news.sort_by_key(|recorded| recorded.position);
    let advance = |to| gate.write(|transaction| transaction.set_cursor(name, to));
    advance(from)?;
    for recorded in &news {
        if let Some(notice) = notice_of(gate, recorded)? {
            run_notify_command(gate, &notice).and_then(|()| advance(recorded.position + 1))?;
        }
    }
    advance(size)
}

/// `None` for what has been dealt with meanwhile.
fn notice_of(gate: &Gate, recorded: &Recorded) -> Result<Option<Value>> {
    let Some(request) = recorded.entry.request.map(|id| gate.ledger().read()?.request(id)).transpose()? else {
        return Ok(None);
    };
    let (state, failed) = match &recorded.entry.event {
        Event::Quarantined { failed, .. } => (State::Quarantined, failed.clone()),
        _ => (State::Pending, Default::default()),
    };
    let is_current =
        request.state == state && recorded.entry.event.dossier().is_none_or(|digest| Some(digest) == request.digest);
    Ok(is_current.then(|| {
        json!({
            "event": state, "site": gate.site().name, "id": request.id, "kind": request.id.kind, "feed": request.feed().cloned(),
            "destination": request.destination().cloned(), "sequence": request.sequence(), "failed": failed,
        })
    }))
}

fn run_notify_command(gate: &Gate, notice: &Value) -> Result<()> {
    let Some((program, arguments)) = &gate.site().monitoring.notify else { return Ok(()) };
    let failed = |cause: &dyn std::fmt::Display| {
        Error::fault(format!(
            "{} was not told of {}: {cause}",
            program.display(),
            notice["id"].as_str().unwrap_or_default()
        ))
        .hint("mend `notify` under [monitoring]; the notice waits")
    };
    // Our environment may have the storage's secrets, and our standard output is for verdicts.
    let mut command = Command::new(program);
    command
        .args(arguments)
        .current_dir(gate.site().layout.root())
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().map_err(|cause| failed(&cause))?;
    // It need not read what it is told.
    let _ = child.stdin.take().map(|mut input| writeln!(input, "{notice}"));
    let started = Instant::now();
    while started.elapsed() < LONGEST_RUN && !gate.monitor().is_stopping() {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(failed(&status)),
            None => std::thread::sleep(Duration::from_millis(5)),
        }
    }
    child.kill().and_then(|()| child.wait())?;
    Err(failed(&"it did not end in time"))
}
