//! After a restore: what left between the backup and the loss of the site goes back into the exports' memory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use icelock_base::{Error, ErrorKind, Result, text};
use icelock_exporter::{Origin, PROVENANCE_SUFFIX, Provenance};
use icelock_landing::offline::{
    Verification, {self},
};
use icelock_ledger::{Entry, Event, Kind, State};
use icelock_review::Gate;
use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub struct Reconciliation {
    /// Releases that the ledger had forgotten, and that later exports are now protected against.
    pub recalled: Vec<String>,
    /// What they are not protected against.
    pub gaps: Vec<String>,
    pub exports_go_on: bool,
}

/// `folders` hold copies of the releases since the backup. `accepted` is a reason for going on despite any gap.
pub fn reconcile(gate: &Gate, folders: &[PathBuf], accepted: Option<&str>) -> Result<Reconciliation> {
    if !gate.exporter().awaits_reconciling()? {
        return Err(Error::refused("this site has no restore to reconcile").hint("exports are not waiting for it"));
    } else if accepted.is_some_and(|reason| reason.trim().is_empty()) {
        return Err(Error::invalid("accepting the risk needs a reason").hint("give one with --reason"));
    }
    let gate = &gate.recorder()?;
    let (key, mut found, mut numbers) =
        (gate.site().layout.site_public_key()?, Reconciliation::default(), BTreeMap::<String, BTreeSet<u64>>::new());
    for folder in folders {
        for release in offline::verify(folder, &key, gate.monitor())?.0 {
            match recall(gate, &release, &mut numbers) {
                Ok(recalled) => found.recalled.extend(recalled),
                Err(fault) if fault.kind == ErrorKind::Fault => return Err(fault),
                Err(cause) => found.gaps.push(format!("{}: {cause}", release.manifest)),
            }
        }
    }
    for (destination, seen) in &numbers {
        let known = gate.ledger().read()?.last_sequence(Kind::Export, destination, State::ALL, u64::MAX)?.unwrap_or(0);
        let missing = (known + 1..seen.last().copied().unwrap_or(0)).filter(|number| !seen.contains(number));
        found.gaps.extend(
            missing.take(100).map(|number| format!("release {number} to {destination} is not among those given")),
        );
    }
    let unseen = gate.site().destinations.keys().filter(|name| !numbers.contains_key(*name));
    found.gaps.extend(unseen.map(|name| format!("no release to {name} was given, so its last number is not known")));
    found.gaps.extend(
        (!gate.site().agents.is_empty()).then(|| "what agents were told since the backup is not known".to_owned()),
    );
    found.exports_go_on = found.gaps.is_empty() || accepted.is_some();
    if found.exports_go_on {
        let sequences =
            numbers.into_iter().filter_map(|(destination, seen)| Some((destination, *seen.last()?))).collect();
        gate.write(|transaction| {
            let accepted = accepted
                .map(|reason| transaction.attach(None, &format!("{reason} ({})", text::list(&found.gaps))))
                .transpose()?;
            transaction.append(Entry::new(Event::Reconciled { accepted, sequences }))
        })?;
        // Approved exports have been waiting for this.
        gate.recover_except(|_| false)?;
    }
    Ok(found)
}

/// `None` for one that the memory has already, or has no need of.
fn recall(
    gate: &Gate,
    release: &Verification,
    numbers: &mut BTreeMap<String, BTreeSet<u64>>,
) -> Result<Option<String>> {
    if let Some(finding) = release.findings.iter().find(|finding| finding.is_error()) {
        return Err(Error::refused(&finding.problem));
    }
    let stem = release
        .files
        .iter()
        .find_map(|name| name.strip_suffix(PROVENANCE_SUFFIX))
        .ok_or_else(|| Error::refused("it is not a release"))?;
    let provenance = Provenance::parse(&release.read(&format!("{stem}{PROVENANCE_SUFFIX}"))?)?;
    numbers.entry(provenance.destination.clone()).or_default().insert(provenance.sequence);

    let request = gate.ledger().read()?.find(provenance.request)?;
    let is_known =
        request.is_some_and(|request| request.state == State::Released && request.digest == provenance.digest);
    if is_known || matches!(provenance.origin, Origin::Document { .. }) {
        return Ok(None);
    }
    let csv =
        release.read(&format!("{stem}.csv")).map_err(|_| Error::refused("only a release as CSV can be read back"))?;
    match gate.exporter().recall_release(stem, provenance, &String::from_utf8_lossy(&csv))? {
        true => Ok(Some(stem.to_owned())),
        false => {
            Err(Error::refused("it read rows that the backup lacks, so a later export could be subtracted from it"))
        }
    }
}
