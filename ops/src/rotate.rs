//! Replacing the site's key with a new one.
//!
//! The ledger's entry decides. A rotation that was interrupted before that entry is begun again,
//! and one that was interrupted after it is finished.

use std::path::Path;

use icelock_base::{Error, Monitor, Result};
use icelock_ledger::Ledger;
use icelock_review::Gate;
use icelock_site::{Layout, SITE_PUBLIC_KEY, durable};
use icelock_trust::{Namespace, PublicKey, SecretKey};
use serde::Serialize;
use tokio::runtime::Handle;

use crate::backup::managed_tables;
use crate::moving::require_settled;

/// The result of a rotation.
#[derive(Debug, Serialize)]
pub struct Rotated {
    pub public_key: PublicKey,
    pub fingerprint: String,
    /// The file with the old public key, which verifies earlier releases and evidence.
    pub former: String,
}

/// Gives the site in `folder` a new key. No other process may be at work on the site.
pub fn rotate_key(
    folder: &Path,
    reason: &str,
    runtime: &Handle,
    monitor: &Monitor,
) -> Result<Rotated> {
    if reason.trim().is_empty() {
        return Err(Error::invalid("a new key needs a reason").hint("give one with --reason"));
    }

    let layout = Layout::find(folder)?;
    let exclusive_claim = layout.claim_exclusive_access()?;
    let next_key_path = layout.next_key_path();

    // If the old key still signs the ledger, a next key that is lying there was never recorded.
    if next_key_path.exists() && is_ledger_signed_by(&layout, layout.read_site_key()?.public())? {
        durable::remove_file(&next_key_path)?;
    }

    if !next_key_path.exists() {
        let gate = Gate::open(folder, runtime, monitor.clone())?;
        gate.adopt_claim(exclusive_claim.try_clone()?);
        record_next_key(&gate, &layout, reason, monitor)?;
    }

    install_next_key(&layout)
}

/// Returns the path of the site's former public key with this number, counting from 1.
pub(crate) fn former_key_name(number: usize) -> String {
    format!("keys/site.{number}.pub")
}

/// Generates the next key, and records on the ledger that it replaces the present one.
fn record_next_key(gate: &Gate, layout: &Layout, reason: &str, monitor: &Monitor) -> Result<()> {
    require_settled(&gate.writer()?)?;

    // A commit's note that the old key has signed must be on the ledger before that key stops
    // counting. Locking a table records such a note, and the tables stay locked to the end.
    let _table_transactions = managed_tables(gate)?
        .iter()
        .map(|name| gate.lakehouse().begin(name, gate.ledger(), monitor))
        .collect::<Result<Vec<_>>>()?;

    let old_key = layout.site_key()?;
    SecretKey::generate()?.write(&layout.next_key_path(), None)?;
    durable::sync_folder(&layout.state())?;
    gate.ledger()
        .rotate(old_key, read_next_key(layout)?, reason)
}

/// Writes the files with the old and the new public key, and then puts the next key in the place of
/// the old one.
fn install_next_key(layout: &Layout) -> Result<Rotated> {
    let old_key = layout.read_site_key()?;
    let public_key = read_next_key(layout)?.public();
    if !is_ledger_signed_by(layout, public_key)? {
        return Err(Error::refused(
            "neither state/site.key nor state/site.key.next has signed the ledger",
        )
        .hint("restore the site's key"));
    }

    let former_keys = Ledger::open_with_key(layout, public_key)?
        .read()?
        .former_keys()?
        .len();
    let former = former_key_name(former_keys);
    let public_key_line = format!("{public_key}\n");
    let signature = old_key.sign(Namespace::Manifest, public_key_line.as_bytes())?;

    let root = layout.root();
    durable::write(
        &root.join(&former),
        format!("{}\n", old_key.public()).as_bytes(),
    )?;
    durable::write(
        &root.join(format!("{SITE_PUBLIC_KEY}.sig")),
        signature.as_bytes(),
    )?;
    durable::write(&root.join(SITE_PUBLIC_KEY), public_key_line.as_bytes())?;

    fs_err::rename(layout.next_key_path(), layout.site_key_path())?;
    durable::sync_folder(&layout.state())?;
    Ok(Rotated {
        public_key,
        fingerprint: public_key.fingerprint(),
        former,
    })
}

fn read_next_key(layout: &Layout) -> Result<SecretKey> {
    SecretKey::read(&layout.next_key_path(), || {
        Err(Error::invalid("it has a passphrase"))
    })
}

fn is_ledger_signed_by(layout: &Layout, key: PublicKey) -> Result<bool> {
    let ledger = Ledger::open_with_key(layout, key)?;
    ledger.read()?.has_signed_head()
}
