//! Creating whatever a site lacks.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use icelock_base::{ErrorKind, Monitor, Result};
use icelock_changes::Purpose;
use icelock_lakehouse::{Lakehouse, needs_repair};
use icelock_ledger::{Kind, Ledger};
use icelock_review::Gate;
use icelock_review::changes::follow_configuration;
use icelock_site::durable;
use tokio::runtime::Handle;

/// Creates what the site in `folder` lacks, and returns the paths of what it created.
pub fn init(folder: &Path, runtime: &Handle) -> Result<Vec<PathBuf>> {
    Gate::require_restored(folder)?;
    let (site, mut created) = icelock_site::init(folder)?;
    let layout = site.layout.clone();
    let exists = |name: &Path| layout.root().join(name).exists();

    let mut missing_databases = vec![
        PathBuf::from("state/ledger.db"),
        PathBuf::from("state/catalog.db"),
    ];
    missing_databases.retain(|name| !exists(name));

    let is_new_ledger = Ledger::create(&layout)?;
    if is_new_ledger && layout.storage().database.is_some() {
        created.push(format!("the ledger in {}", layout.ledger()).into());
    }
    let ledger = Ledger::open(&layout)?;

    require_used_tables(&ledger, &Lakehouse::open(&layout, runtime.clone())?)?;
    let lakehouse = Lakehouse::create(&layout, runtime.clone())?;
    created.extend(missing_databases.into_iter().filter(|name| exists(name)));

    site.decryption.read_keys()?;
    for folder in site
        .feeds
        .values()
        .filter_map(|feed| feed.unsigned_folder.as_ref())
    {
        let path = site.inbox.path.join(folder);
        if site.inbox.path.is_dir() && !path.exists() {
            durable::create_folder(&path)?;
            created.push(path.strip_prefix(layout.root()).unwrap_or(&path).to_owned());
        }
    }

    let gate = Gate::assemble(
        Purpose::Anything,
        site,
        ledger,
        lakehouse,
        Monitor::default(),
    )?;
    gate.check_configuration()?;
    follow_configuration(&gate)?;
    gate.site().share_warehouse()?;
    Ok(created)
}

/// Fails if the catalog lacks a table that has been in use, since a new, empty catalog would not
/// bring it back.
fn require_used_tables(ledger: &Ledger, lakehouse: &Lakehouse) -> Result<()> {
    let mut session = ledger.read()?;
    let mut used = BTreeSet::from_iter(session.last_commits()?.into_keys());
    for request in session.pending_or_approved(Kind::Import)? {
        if session
            .dossier(&request)?
            .staging()
            .is_some_and(|staging| staging.branch.is_some())
        {
            used.extend(request.tables().cloned());
        }
    }
    drop(session);

    for name in &used {
        match lakehouse.load(name) {
            Ok(_) => {}
            Err(damage) if damage.kind == ErrorKind::Refused => {
                let problem = format!(
                    "this site has been in use, so `init` makes no new catalog for it: {damage}"
                );
                return Err(needs_repair(name, problem).with_kind(ErrorKind::Invalid));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
