//! The part of a backup that is written anew each time: the configuration, the databases and the site's key.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use chrono::{DateTime, Utc};
use icelock_base::{Digest, Result};
use icelock_lakehouse::Table;
use icelock_ledger::Ledger;
use icelock_review::Gate;
use icelock_site::{Layout, SITE_PUBLIC_KEY, TableName, durable, failpoint};
use icelock_trust::{PublicKey, Role};

use super::{BackedUp, BackupFolder, ENCRYPTED_KEY};
use crate::rotate::former_key_name;

/// Returns its ledger, which says what the rest of it must have.
pub(crate) fn begin_generation(
    gate: &Gate,
    place: &BackupFolder,
    with_site_key: bool,
    backup: &mut BackedUp,
) -> Result<Ledger> {
    let layout = &gate.site().layout;
    let folder = place.generation(backup);
    durable::create_folder(&folder.join("state"))?;
    let put = |name: &Path, content: &[u8]| {
        durable::create_folder(durable::parent(&folder.join(name)))?;
        durable::write(&folder.join(name), content)
    };
    for source in gate.site().sources.values() {
        let inside = Path::new(&source.name).strip_prefix(layout.root()).unwrap_or(Path::new(&source.name));
        if inside.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            put(inside, &source.content)?;
        } else {
            backup.left_out.push(source.name.clone());
        }
    }
    let former = (1..=gate.ledger().read()?.former_keys()?.len()).map(former_key_name);
    let keys = former.chain([SITE_PUBLIC_KEY.to_owned(), format!("{SITE_PUBLIC_KEY}.sig")]);
    for path in keys.map(|name| layout.root().join(name)).chain([layout.clock_count()]).filter(|path| path.exists()) {
        put(path.strip_prefix(layout.root()).unwrap_or(&path), &fs_err::read(&path)?)?;
    }
    let holders = key_holders(gate, gate.time()?.earliest());
    if with_site_key && !holders.is_empty() {
        let recipients = Vec::from_iter(holders.values().flatten().copied());
        put(Path::new(ENCRYPTED_KEY), &layout.site_key()?.encrypt_to(&recipients)?)?;
        backup.has_site_key = true;
        backup.key_holders = holders.into_keys().collect();
    }
    failpoint::around("copying the ledger", || gate.ledger().copy_to(Layout::embedded(&folder).ledger()))?;
    Ledger::open_under(&Layout::read_only_copy(&folder), layout.site_public_key()?)
}

/// `tables` are ours, as its ledger has them.
pub(crate) fn finish_generation(
    gate: &Gate,
    place: &BackupFolder,
    tables: &BTreeMap<TableName, Option<Table>>,
    backup: &mut BackedUp,
) -> Result<()> {
    let folder = place.generation(backup);
    gate.lakehouse().back_up_catalog(&Layout::embedded(&folder), tables)?;
    let task = gate.monitor().task("verifying the backup", 0);
    for name in durable::files_under(&folder)?.into_keys() {
        let path = folder.join(&name);
        fs_err::File::open(&path)?.sync_all()?;
        backup.files.insert(name, Digest::of_file(&path, &task)?);
    }
    durable::sync_folder(&folder.join("state"))
}

/// The auditors with their valid keys, or the reviewers where there is no auditor. A role that is lent does not count.
fn key_holders(gate: &Gate, now: DateTime<Utc>) -> BTreeMap<String, Vec<PublicKey>> {
    let mut holders = BTreeMap::<String, Vec<PublicKey>>::new();
    for role in [Role::Auditor, Role::Reviewer] {
        for person in gate.site().people.values().filter(|person| person.roles.contains(&role)) {
            for held in person.keys.iter().filter(|held| held.objection(now).is_none()) {
                holders.entry(person.name.clone()).or_default().push(held.key);
            }
        }
        if !holders.is_empty() {
            break;
        }
    }
    holders
}
