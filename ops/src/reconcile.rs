//! Reconciling a restored site with the releases that left between the backup and the loss of the
//! site.
//!
//! The restored ledger has forgotten those releases. They go back into the release history here, so
//! that later exports are protected against them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use icelock_base::{Digest, Error, ErrorKind, Result, text};
use icelock_exporter::{ENCRYPTED, Origin, PROVENANCE_SUFFIX, Provenance};
use icelock_landing::offline::{self, Verification};
use icelock_ledger::{Entry, Event, ExportRequest, Kind, RequestBody, State};
use icelock_review::{Gate, Recorder};
use icelock_trust::MANIFEST_SUFFIX;
use serde::Serialize;

/// The greatest number of missing releases that are listed for one destination.
const MAX_MISSING_LISTED: usize = 100;

/// The sequence numbers of the releases that were given, by destination.
type Sequences = BTreeMap<String, BTreeSet<u64>>;

/// The result of reconciling a restored site.
#[derive(Debug, Default, Serialize)]
pub struct Reconciliation {
    /// The releases that the ledger had forgotten, and that later exports are now protected
    /// against.
    pub recalled: Vec<String>,
    /// Everything that later exports are not protected against.
    pub gaps: Vec<String>,
    /// Whether exports are allowed again.
    pub exports_go_on: bool,
}

/// Reads the releases since the backup from their copies in `folders`, and allows exports again if
/// there is no gap. `risk_reason` is a reason for allowing them despite any gap.
pub fn reconcile(
    gate: &Gate,
    folders: &[PathBuf],
    risk_reason: Option<&str>,
) -> Result<Reconciliation> {
    if !gate.exporter().awaits_reconciling()? {
        return Err(Error::refused("this site has no restore to reconcile")
            .hint("exports are not waiting for it"));
    }
    if risk_reason.is_some_and(|reason| reason.trim().is_empty()) {
        return Err(
            Error::invalid("accepting the risk needs a reason").hint("give one with --reason")
        );
    }

    let gate = &gate.recorder()?;
    let site_key = gate.site().layout.site_public_key()?;
    let mut result = Reconciliation::default();
    let mut sequences = Sequences::new();

    for folder in folders {
        let (releases, _unlisted_files) =
            offline::verify(folder, &site_key.into(), gate.monitor())?;
        let signed_earlier = releases_under_former_keys(gate, folder)?;
        let manifests =
            BTreeSet::from_iter(releases.iter().map(|release| release.manifest.clone()));
        for release in releases {
            if let Some(stem) = release
                .manifest
                .strip_suffix(&format!("{ENCRYPTED}{MANIFEST_SUFFIX}"))
            {
                if !manifests.contains(&format!("{stem}{MANIFEST_SUFFIX}")) {
                    result.gaps.push(format!(
                        "{stem} is encrypted: ask its recipient for the decrypted files"
                    ));
                }
                continue;
            }
            if let Some(known) = signed_earlier.get(&release.manifest) {
                sequences
                    .entry(known.destination.clone())
                    .or_default()
                    .extend(known.sequence);
                continue;
            }
            match recall_release(gate, &release, &mut sequences) {
                Ok(recalled) => result.recalled.extend(recalled),
                Err(fault) if fault.kind == ErrorKind::Fault => return Err(fault),
                Err(cause) => result.gaps.push(format!("{}: {cause}", release.manifest)),
            }
        }
    }
    result.gaps.extend(find_other_gaps(gate, &sequences)?);

    result.exports_go_on = result.gaps.is_empty() || risk_reason.is_some();
    if result.exports_go_on {
        record_reconciled(gate, sequences, risk_reason, &result.gaps)?;

        // Approved exports have been waiting for this, so they are released now.
        gate.recover_except(|_| false)?;
    }
    Ok(result)
}

/// Returns the releases in a folder that the site signed before a key rotation, by the names of
/// their manifests. A former key may have been stolen since, so it vouches only for releases that
/// the ledger has.
fn releases_under_former_keys(
    gate: &Gate,
    folder: &Path,
) -> Result<BTreeMap<String, ExportRequest>> {
    let mut known = BTreeMap::new();
    let former_keys = gate.ledger().read()?.former_keys()?;
    for (key, _) in former_keys {
        let (releases, _unlisted_files) = offline::verify(folder, &key.into(), gate.monitor())?;
        for release in releases {
            if !release.findings.iter().any(|finding| finding.is_error())
                && let Some(export) = find_on_ledger(gate, &release)?
            {
                known.insert(release.manifest, export);
            }
        }
    }
    Ok(known)
}

/// Returns the export as which the ledger has a verified release, if it has exactly this provenance
/// file.
fn find_on_ledger(gate: &Gate, release: &Verification) -> Result<Option<ExportRequest>> {
    let Some(name) = release
        .files
        .iter()
        .find(|name| name.ends_with(PROVENANCE_SUFFIX))
    else {
        return Ok(None);
    };
    let json = release.read(name)?;
    let Ok(provenance) = Provenance::parse(&json) else {
        return Ok(None);
    };

    let mut session = gate.ledger().read()?;
    let is_recorded =
        session
            .history(provenance.request)?
            .iter()
            .any(|recorded| match &recorded.entry.event {
                Event::Released { files } => {
                    files.iter().any(|file| file.digest == Digest::of(&json))
                }
                _ => false,
            });
    if is_recorded && let RequestBody::Export(export) = session.request(provenance.request)?.body {
        return Ok(Some(export));
    }
    Ok(None)
}

/// Puts a release back into the release history, notes its sequence number, and returns its name.
/// Returns `None` if the history has the release already, or does not need it.
fn recall_release(
    gate: &Gate,
    release: &Verification,
    sequences: &mut Sequences,
) -> Result<Option<String>> {
    if let Some(finding) = release.findings.iter().find(|finding| finding.is_error()) {
        return Err(Error::refused(&finding.problem));
    }
    let Some(stem) = release
        .files
        .iter()
        .find_map(|name| name.strip_suffix(PROVENANCE_SUFFIX))
    else {
        return Err(Error::refused("it is not a release"));
    };

    let provenance = Provenance::parse(&release.read(&format!("{stem}{PROVENANCE_SUFFIX}"))?)?;
    sequences
        .entry(provenance.destination.clone())
        .or_default()
        .insert(provenance.sequence);

    let request = gate.ledger().read()?.find(provenance.request)?;
    let is_known = request.is_some_and(|request| {
        request.state == State::Released && request.digest == provenance.digest
    });
    if is_known || matches!(provenance.origin, Origin::Document { .. }) {
        return Ok(None);
    }

    let read_csv = |name: &str| match release.read(name) {
        Ok(csv) => Ok(String::from_utf8_lossy(&csv).into_owned()),
        Err(cause) => {
            Err(Error::refused("only a release as CSV can be read back").caused_by(cause))
        }
    };
    let has_all_its_rows = gate
        .exporter()
        .recall_release(stem, provenance, &read_csv)?;
    if !has_all_its_rows {
        return Err(Error::refused(
            "it read rows that the backup lacks, so a later export could be subtracted from it",
        ));
    }
    Ok(Some(stem.to_owned()))
}

/// Describes whatever may have left the site, and is not among the releases that were given.
fn find_other_gaps(gate: &Gate, sequences: &Sequences) -> Result<Vec<String>> {
    let mut gaps = Vec::new();
    for (destination, given) in sequences {
        let last_recorded =
            gate.ledger()
                .read()?
                .last_sequence(Kind::Export, destination, State::ALL, u64::MAX)?;
        let first_forgotten = last_recorded.unwrap_or(0) + 1;
        let last_given = given.last().copied().unwrap_or(0);

        let missing = (first_forgotten..last_given).filter(|number| !given.contains(number));
        for number in missing.take(MAX_MISSING_LISTED) {
            gaps.push(format!(
                "release {number} to {destination} is not among those given"
            ));
        }
    }

    for name in gate
        .site()
        .destinations
        .keys()
        .filter(|name| !sequences.contains_key(*name))
    {
        gaps.push(format!(
            "no release to {name} was given, so its last number is not known"
        ));
    }

    if !gate.site().agents.is_empty() {
        gaps.push("what agents were told since the backup is not known".to_owned());
    }
    Ok(gaps)
}

/// Records each destination's last sequence number, and the reason for which any gaps were
/// accepted.
fn record_reconciled(
    gate: &Recorder<'_>,
    sequences: Sequences,
    risk_reason: Option<&str>,
    gaps: &[String],
) -> Result<()> {
    let last_sequences = sequences
        .into_iter()
        .filter_map(|(destination, given)| Some((destination, *given.last()?)))
        .collect();

    gate.write(|transaction| {
        let accepted = match risk_reason {
            Some(reason) => {
                Some(transaction.attach(None, &format!("{reason} ({})", text::list(gaps)))?)
            }
            None => None,
        };
        transaction.append(Entry::new(Event::Reconciled {
            accepted,
            sequences: last_sequences,
        }))
    })
}
