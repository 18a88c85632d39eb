//! Creates a new site, or whatever an existing one lacks.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use icelock_base::{Error, Result};
use icelock_trust::SecretKey;

use crate::layout::{METRICS, RULES, SETTINGS, SITE_PUBLIC_KEY, has_entries};
use crate::{Layout, Site, Vault, durable, read_rules};

const STARTER_SETTINGS: &str = include_str!("../starter/icelock.toml");
const STARTER_RULES: &str = include_str!("../starter/starter.yar");

/// Creates the files and folders that a site lacks, and overwrites nothing. Returns the site, and
/// the paths that were created.
pub fn init(folder: &Path) -> Result<(Site, Vec<PathBuf>)> {
    let mut created = Created::default();
    durable::create_folder(folder)?;
    created.ensure_file(
        fs_err::canonicalize(folder)?.join(SETTINGS),
        STARTER_SETTINGS,
    )?;
    let layout = Layout::find(folder)?;
    layout.require_moved()?;

    for name in ["contracts", METRICS, RULES, "keys", "outbox", "state"] {
        created.ensure_folder(layout.root().join(name))?;
    }
    // A site with rules of its own has no use for ours, and one that deleted them meant it.
    if read_rules(layout.root(), Path::new(RULES))?.is_empty() {
        created.ensure_file(layout.root().join(RULES).join("starter.yar"), STARTER_RULES)?;
    }

    require_no_lost_state(&layout)?;
    create_private_folders(&layout)?;
    Vault::create(&layout)?;
    create_site_key(&layout, &mut created)?;

    let site = Site::load(&layout)?;
    created.ensure_folder(site.inbox.path.clone())?;
    for destination in site.destinations.values() {
        created.ensure_folder(destination.path.clone())?;
    }
    for folder in site.published_folders().filter(|folder| !folder.exists()) {
        create_feed_folder(folder)?;
        created.paths.push(folder.clone());
    }

    let relative = |path: &PathBuf| path.strip_prefix(layout.root()).unwrap_or(path).to_owned();
    Ok((site, created.paths.iter().map(relative).collect()))
}

/// Fails if a site that has been in use has lost its ledger or its vault. An empty replacement
/// would hide the loss.
fn require_no_lost_state(layout: &Layout) -> Result<()> {
    let state = layout.state();
    let has_ledger = state.join("ledger.db").exists();
    let has_catalog = state.join("catalog.db").exists();
    let was_moved = state.join("moved").exists();
    let has_tables = has_entries(&state.join("warehouse"));

    let is_ledger_embedded = layout.storage().database.is_none();
    let needs_ledger_file = has_catalog || (is_ledger_embedded && (was_moved || has_tables));
    if needs_ledger_file && !has_ledger {
        return Err(
            Error::invalid("state/ledger.db is missing, and this site has been in use")
                .hint("restore it from a backup; a new ledger could not account for the tables"),
        );
    }

    if has_ledger
        && layout
            .vault()
            .folder()
            .is_some_and(|folder| !has_entries(folder))
    {
        return Err(Error::invalid(
            "state/vault is missing or empty, and this site has been in use",
        )
        .hint(
            "mount it, or copy vault/ from a backup; if it is lost for good, write 1 to \
             state/vault/FORMAT and run `icelock table repair` on each table",
        ));
    }
    Ok(())
}

fn create_private_folders(layout: &Layout) -> Result<()> {
    // A REST catalog decides by itself where the tables go.
    if layout.storage().catalog.is_none()
        && let Some(warehouse) = layout.warehouse().folder()
    {
        durable::create_private_folder(warehouse)?;
    }
    for folder in [layout.scratch(), layout.lock_folder(), layout.set_aside()] {
        durable::create_private_folder(&folder)?;
    }
    Ok(())
}

/// Creates whichever halves of the site's key are missing. Fails if the private half existed once
/// and is lost.
fn create_site_key(layout: &Layout, created: &mut Created) -> Result<()> {
    let secret_path = layout.site_key_path();
    let public_path = layout.root().join(SITE_PUBLIC_KEY);

    if !secret_path.exists() {
        if layout.state().join("ledger.db").exists() {
            return Err(Error::invalid(
                "state/site.key is missing, and this site's ledger was signed with it",
            )
            .hint("restore the key from a backup; a new one could not continue the ledger"));
        }
        if public_path.exists() {
            let problem =
                format!("{SITE_PUBLIC_KEY} exists, but its private half state/site.key does not");
            let hint = format!(
                "restore state/site.key, or remove {SITE_PUBLIC_KEY} to start a new site with a \
                 new key"
            );
            return Err(Error::invalid(problem).hint(hint));
        }
        SecretKey::generate()?.write(&secret_path, None)?;
        durable::sync_folder(&layout.state())?;
        created.paths.push(secret_path);
    }

    let public_key = layout.read_site_key()?.public();
    created.ensure_file(public_path, &format!("{public_key}\n"))
}

/// The files and folders that [`init`] has created so far.
#[derive(Default)]
struct Created {
    paths: Vec<PathBuf>,
}

impl Created {
    fn ensure_file(&mut self, path: PathBuf, content: &str) -> Result<()> {
        if !path.exists() {
            durable::write(&path, content.as_bytes())?;
            self.paths.push(path);
        }
        Ok(())
    }

    fn ensure_folder(&mut self, path: PathBuf) -> Result<()> {
        if !path.is_dir() {
            durable::create_folder(&path)?;
            self.paths.push(path);
        }
        Ok(())
    }
}

/// Creates a feed's folder, closed to all but its owner and its group, unless it exists.
pub fn create_feed_folder(folder: &Path) -> Result<()> {
    if !folder.exists() {
        durable::create_folder(folder)?;
        fs_err::set_permissions(folder, PermissionsExt::from_mode(0o750))?;
    }
    Ok(())
}
