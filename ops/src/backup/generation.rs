//! The part of a backup that is written anew each time: the configuration, the databases and the
//! site's key.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use chrono::{DateTime, Utc};
use icelock_base::{Digest, Result};
use icelock_lakehouse::Table;
use icelock_ledger::Ledger;
use icelock_review::Gate;
use icelock_site::backup::{BackedUp, BackupFolder, ENCRYPTED_KEY};
use icelock_site::{Layout, SITE_PUBLIC_KEY, Site, TableName, durable, failpoint};
use icelock_trust::{PublicKey, Role};

use crate::rotate::former_key_name;

/// Copies the configuration, the keys and the ledger into a new generation. Returns that copy of
/// the ledger, which says what the rest of the backup must have.
pub(super) fn begin_generation(
    gate: &Gate,
    folder: &BackupFolder,
    with_site_key: bool,
    backup: &mut BackedUp,
) -> Result<Ledger> {
    let layout = &gate.site().layout;
    let generation = folder.generation(backup);
    durable::create_folder(&generation.join("state"))?;

    backup.left_out = copy_configuration(gate.site(), &generation)?;
    copy_public_keys_and_clock(gate, &generation)?;

    let holders = key_holders(gate.site(), gate.time()?.earliest());
    if with_site_key && !holders.is_empty() {
        let recipients = Vec::from_iter(holders.values().flatten().copied());
        let encrypted = layout.site_key()?.encrypt_to(&recipients)?;
        write_with_parents(&generation.join(ENCRYPTED_KEY), &encrypted)?;
        backup.has_site_key = true;
        backup.key_holders = holders.into_keys().collect();
    }

    failpoint::around("copying the ledger", || {
        gate.ledger()
            .copy_to(Layout::embedded(&generation).ledger())
    })?;
    Ledger::open_with_key(
        &Layout::read_only_copy(&generation),
        layout.site_public_key()?,
    )
}

/// Copies the catalog, syncs every file of the generation, and notes their digests in `backup`.
/// `tables` are the managed tables, as the generation's ledger has them.
pub(super) fn finish_generation(
    gate: &Gate,
    folder: &BackupFolder,
    tables: &BTreeMap<TableName, Option<Table>>,
    backup: &mut BackedUp,
) -> Result<()> {
    let generation = folder.generation(backup);
    gate.lakehouse()
        .back_up_catalog(&Layout::embedded(&generation), tables)?;

    let task = gate.monitor().task("verifying the backup", 0);
    for name in durable::files_under(&generation)?.into_keys() {
        let path = generation.join(&name);
        fs_err::File::open(&path)?.sync_all()?;
        backup.files.insert(name, Digest::of_file(&path, &task)?);
    }
    durable::sync_folder(&generation.join("state"))
}

/// Copies the configuration's files that lie inside the site's folder, and returns the names of the
/// others.
fn copy_configuration(site: &Site, generation: &Path) -> Result<Vec<String>> {
    let mut left_out = Vec::new();
    for source in site.sources.values() {
        let path = Path::new(&source.name);
        let relative_path = path.strip_prefix(site.layout.root()).unwrap_or(path);
        let is_inside = relative_path
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if is_inside {
            write_with_parents(&generation.join(relative_path), &source.content)?;
        } else {
            left_out.push(source.name.clone());
        }
    }
    Ok(left_out)
}

/// Copies the site's former and present public keys, the signature of the present one, and the
/// site's count of time.
fn copy_public_keys_and_clock(gate: &Gate, generation: &Path) -> Result<()> {
    let layout = &gate.site().layout;
    let former_keys = gate.ledger().read()?.former_keys()?.len();

    let mut paths =
        Vec::from_iter((1..=former_keys).map(|number| layout.root().join(former_key_name(number))));
    paths.push(layout.root().join(SITE_PUBLIC_KEY));
    paths.push(layout.root().join(format!("{SITE_PUBLIC_KEY}.sig")));
    paths.push(layout.clock_count());

    for path in paths.iter().filter(|path| path.exists()) {
        let relative_path = path.strip_prefix(layout.root()).unwrap_or(path);
        write_with_parents(&generation.join(relative_path), &fs_err::read(path)?)?;
    }
    Ok(())
}

/// Returns the people to whom the site's key is encrypted, with their valid Ed25519 keys. They are
/// the auditors or, if no auditor has a valid key, the reviewers. A temporary role does not count.
fn key_holders(site: &Site, now: DateTime<Utc>) -> BTreeMap<String, Vec<PublicKey>> {
    let auditors = valid_keys_by_person(site, Role::Auditor, now);
    if auditors.is_empty() {
        valid_keys_by_person(site, Role::Reviewer, now)
    } else {
        auditors
    }
}

fn valid_keys_by_person(
    site: &Site,
    role: Role,
    now: DateTime<Utc>,
) -> BTreeMap<String, Vec<PublicKey>> {
    let mut keys = BTreeMap::<String, Vec<PublicKey>>::new();
    for person in site
        .people
        .values()
        .filter(|person| person.roles.contains(&role))
    {
        for held in person
            .keys
            .iter()
            .filter(|held| held.key.is_ed25519() && held.objection(now).is_none())
        {
            keys.entry(person.name.clone()).or_default().push(held.key);
        }
    }
    keys
}

fn write_with_parents(path: &Path, content: &[u8]) -> Result<()> {
    durable::create_folder(durable::parent(path))?;
    durable::write(path, content)
}
