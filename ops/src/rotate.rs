//! A new key for the site.

use std::path::Path;

use icelock_base::{Error, Monitor, Result};
use icelock_ledger::Ledger;
use icelock_review::Gate;
use icelock_site::{Layout, SITE_PUBLIC_KEY, durable};
use icelock_trust::{Namespace, PublicKey, SecretKey};
use serde::Serialize;
use tokio::runtime::Handle;

use crate::backup::own_tables;

#[derive(Debug, Serialize)]
pub struct Rotated {
    pub public_key: PublicKey,
    pub fingerprint: String,
    /// The file that verifies earlier releases and evidence.
    pub former: String,
}

/// The ledger's entry decides. Before it, an interrupted rotation is begun again; after it, it is finished.
pub fn rotate_key(folder: &Path, reason: &str, runtime: &Handle, monitor: &Monitor) -> Result<Rotated> {
    if reason.trim().is_empty() {
        return Err(Error::invalid("a new key needs a reason").hint("give one with --reason"));
    }
    let layout = Layout::find(folder)?;
    let (alone, next) = (layout.claim_exclusive_access()?, layout.next_key_path());
    let read_next = || SecretKey::read(&next, || Err(Error::invalid("it has a passphrase")));
    let is_recorded = |key: PublicKey| Ledger::open_under(&layout, key)?.read()?.is_signed();
    if next.exists() && is_recorded(layout.read_site_key()?.public())? {
        durable::remove_file(&next)?;
    }
    if !next.exists() {
        let (gate, alone) = (Gate::open(folder, runtime, monitor.clone())?, alone.try_clone()?);
        gate.adopt_claim(alone);
        crate::moving::require_settled(&gate.writer()?)?;
        // A commit's note that the old key has signed must be on the ledger before that key stops counting.
        let _tables = own_tables(&gate)?
            .iter()
            .map(|name| gate.lakehouse().begin(name, gate.ledger(), monitor))
            .collect::<Result<Vec<_>>>()?;
        let old = layout.site_key()?;
        SecretKey::generate()?.write(&next, None)?;
        durable::sync_folder(&layout.state())?;
        gate.ledger().rotate(old, read_next()?, reason)?;
    }
    let (old, new) = (layout.read_site_key()?, read_next()?.public());
    if !is_recorded(new)? {
        return Err(Error::refused("neither state/site.key nor state/site.key.next has signed the ledger")
            .hint("restore the site's key"));
    }
    let (former, line) =
        (former_key_name(Ledger::open_under(&layout, new)?.read()?.former_keys()?.len()), format!("{new}\n"));
    let files = [
        (former.clone(), format!("{}\n", old.public())),
        (format!("{SITE_PUBLIC_KEY}.sig"), old.sign(Namespace::Manifest, line.as_bytes())?),
        (SITE_PUBLIC_KEY.to_owned(), line),
    ];
    files.iter().try_for_each(|(name, content)| durable::write(&layout.root().join(name), content.as_bytes()))?;
    fs_err::rename(&next, layout.site_key_path())?;
    durable::sync_folder(&layout.state()).map(|()| Rotated { public_key: new, fingerprint: new.fingerprint(), former })
}

pub(super) fn former_key_name(number: usize) -> String {
    format!("keys/site.{number}.pub")
}
