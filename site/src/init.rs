use std::path::{Path, PathBuf};

use icelock_trust::{Error, Result, SecretKey};

use crate::layout::{METRICS, RULES, SETTINGS, SITE_PUBLIC_KEY};
use crate::{Layout, Site, Vault, durable, read_rules};

const STARTER_SETTINGS: &str = include_str!("../starter/icelock.toml");
const STARTER_RULES: &str = include_str!("../starter/starter.yar");

/// Creates the files and folders that a site lacks, and overwrites nothing. Also returns what it created.
pub fn init(folder: &Path) -> Result<(Site, Vec<PathBuf>)> {
    let mut created = Created::default();
    durable::create_folder(folder)?;
    created.file(fs_err::canonicalize(folder)?.join(SETTINGS), STARTER_SETTINGS)?;
    let layout = Layout::find(folder)?;
    layout.require_moved()?;
    for name in ["contracts", METRICS, RULES, "keys", "outbox", "state"] {
        created.folder(layout.root().join(name))?;
    }
    // A site with rules of its own has no use for ours, and one that deleted them meant it.
    if read_rules(layout.root(), Path::new(RULES))?.is_empty() {
        created.file(layout.root().join(RULES).join("starter.yar"), STARTER_RULES)?;
    }
    let [ledger, catalog, moved] = ["ledger.db", "catalog.db", "moved"].map(|name| layout.state().join(name).exists());
    let has_tables = layout.state().join("warehouse").read_dir().is_ok_and(|mut tables| tables.next().is_some());
    if (catalog || ((moved || has_tables) && layout.storage().database.is_none())) && !ledger {
        return Err(Error::invalid("state/ledger.db is missing, and this site has been in use")
            .hint("restore it from a backup; a new ledger could not account for the tables"));
    }
    let is_empty = |folder: &Path| !folder.read_dir().is_ok_and(|mut entries| entries.next().is_some());
    if ledger && layout.vault().folder().is_some_and(is_empty) {
        return Err(Error::invalid("state/vault is missing or empty, and this site has been in use").hint(
            "mount it, or copy vault/ from a backup; if it is lost for good, write 1 to state/vault/FORMAT and run \
             `icelock table repair` on each table",
        ));
    }
    layout
        .warehouse()
        .folder()
        .filter(|_| layout.storage().catalog.is_none())
        .map(durable::create_private_folder)
        .transpose()?;
    for private in [layout.scratch(), layout.lock_folder(), layout.set_aside()] {
        durable::create_private_folder(&private)?;
    }
    Vault::create(&layout)?;
    site_key(&layout, &mut created)?;

    let site = Site::load(&layout)?;
    created.folder(site.inbox.path.clone())?;
    for destination in site.destinations.values() {
        created.folder(destination.path.clone())?;
    }
    let relative = |path: &PathBuf| path.strip_prefix(layout.root()).unwrap_or(path).to_owned();
    Ok((site, created.0.iter().map(relative).collect()))
}

fn site_key(layout: &Layout, created: &mut Created) -> Result<()> {
    let (secret, public) = (layout.site_key_path(), layout.root().join(SITE_PUBLIC_KEY));
    if !secret.exists() {
        if layout.state().join("ledger.db").exists() {
            return Err(Error::invalid("state/site.key is missing, and this site's ledger was signed with it")
                .hint("restore the key from a backup; a new one could not continue the ledger"));
        }
        if public.exists() {
            return Err(Error::invalid(format!(
                "{SITE_PUBLIC_KEY} exists, but its private half state/site.key does not"
            ))
            .hint(format!("restore state/site.key, or remove {SITE_PUBLIC_KEY} to start a new site with a new key")));
        }
        SecretKey::generate()?.write(&secret, None)?;
        durable::sync_folder(&layout.state())?;
        created.0.push(secret);
    }
    created.file(public, &format!("{}\n", layout.read_site_key()?.public()))
}

#[derive(Default)]
struct Created(Vec<PathBuf>);

impl Created {
    fn file(&mut self, path: PathBuf, content: &str) -> Result<()> {
        if !path.exists() {
            durable::write(&path, content.as_bytes())?;
            self.0.push(path);
        }
        Ok(())
    }

    fn folder(&mut self, path: PathBuf) -> Result<()> {
        if !path.is_dir() {
            durable::create_folder(&path)?;
            self.0.push(path);
        }
        Ok(())
    }
}
