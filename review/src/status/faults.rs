//! Keeps the faults of the last pass over the inbox, for the status to report.

use std::io::Write;

use fs_err::os::unix::fs::OpenOptionsExt;
use icelock_base::{Error, ErrorKind, Result, text};
use icelock_landing::Pass;
use icelock_ledger::RequestId;

use crate::{Gate, Viewer};

/// The most faults that are kept from one pass.
const MOST_FAULTS: usize = 10;

/// Writes a pass's faults to the file from which the status reads them, or removes that file if
/// there were none.
///
/// It returns no error, because failing to save the faults must not hide the faults themselves.
pub(crate) fn save_last_faults(gate: &Gate, pass: &Result<Pass>) {
    if gate.monitor().is_stopping() {
        return;
    }
    let lines: String = match pass {
        Ok(pass) if pass.is_outdated => return,
        Ok(pass) => pass
            .faults
            .iter()
            .take(MOST_FAULTS)
            .map(|(id, fault)| fault_line(*id, fault))
            .collect(),
        Err(fault) if fault.kind == ErrorKind::Fault => fault_line(None, fault),
        Err(_) => return,
    };

    let path = gate.site().layout.last_faults();
    if lines.is_empty() {
        let _ = fs_err::remove_file(path);
        return;
    }

    let mut options = fs_err::OpenOptions::new();
    options.create(true).write(true).truncate(true).mode(0o600);
    if let Ok(mut file) = options.open(path) {
        let _ = file.write_all(lines.as_bytes());
    }
}

fn fault_line(id: Option<RequestId>, fault: &Error) -> String {
    let prefix = text::or_blank(id.map(|id| format!("{id}: ")));
    format!("{prefix}{}\n", fault.message.replace('\n', " "))
}

/// Returns the faults of the last pass. A person is told only that there were some.
pub(super) fn read_last_faults(gate: &Gate, viewer: Viewer<'_>) -> Vec<String> {
    let Ok(saved) = fs_err::read_to_string(gate.site().layout.last_faults()) else {
        return Vec::new();
    };
    match viewer {
        Viewer::Person(_) => vec!["the administrator's `icelock status` says which".to_owned()],
        Viewer::Administrator | Viewer::Log if saved.is_empty() => {
            vec!["it could not even be written down: is the disk full?".to_owned()]
        }
        Viewer::Administrator | Viewer::Log => saved.lines().map(str::to_owned).collect(),
    }
}
