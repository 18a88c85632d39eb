//! The folder in which a feed's published files appear.
//!
//! Each delivery is a folder named after its id, which appears and disappears in one step. The link
//! `latest` leads to the one in force. The ledger says what belongs there, so this can always be
//! run again.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use icelock_base::{Error, Result};
use icelock_ledger::{Entry, Event, EventKind, Kind, Request, RequestFilter, RequestId};
use icelock_site::{Feed, LockName, create_feed_folder, durable, failpoint};

use crate::Landing;

const LATEST: &str = "latest";

/// The name under which a delivery's folder, or the link, is made or taken apart.
const DRAFT: &str = ".icelock-draft";

impl Landing<'_> {
    /// Brings each feed's folder up to date, and returns what went wrong, each with its feed's newest
    /// delivery. Unless `waits` is set,
    /// it does nothing while another process is at work on the folders.
    pub fn update_folders(&self, waits: bool) -> Result<Vec<(RequestId, Error)>> {
        if self.site.published_folders().next().is_none() {
            return Ok(Vec::new());
        }
        let layout = &self.site.layout;
        let lock = if waits {
            Some(layout.lock(LockName::Folders)?)
        } else {
            layout.try_lock(LockName::Folders)?
        };
        if lock.is_none() {
            return Ok(Vec::new());
        }
        let mut faults = Vec::new();
        for feed in self.site.feeds.values() {
            if let Some(folder) = feed.files.as_ref().and_then(|files| files.folder.as_ref())
                && let Err(fault) = self.update_folder(feed, folder)
            {
                let newest = RequestFilter {
                    kind: Some(Kind::Import),
                    channel: Some(feed.name.clone()),
                    limit: Some(1),
                    ..RequestFilter::default()
                };
                let newest = self.ledger.read()?.requests(&newest)?.pop();
                let fault = fault.at(format_args!(
                    "the folder of the feed {} is not up to date",
                    feed.name
                ));
                faults.extend(newest.map(|request| (request.id, fault)));
            }
        }
        Ok(faults)
    }

    /// Removes a delivery from every folder in which it has ever appeared.
    pub fn erase_folder_copies(&self, id: RequestId) -> Result<()> {
        let _lock = self.site.layout.lock(LockName::Folders)?;
        for recorded in self.ledger.read()?.history(id)? {
            if let Event::Copied { folder } = recorded.entry.event {
                let folder = Path::new(&folder);
                remove(folder, &id.to_string())?;
                // The feed may have another folder by now, and nothing else would mend this link.
                if !folder.join(LATEST).exists() {
                    point_latest_at(folder, None)?;
                }
            }
        }
        Ok(())
    }

    fn update_folder(&self, feed: &Feed, folder: &Path) -> Result<()> {
        let mut session = self.ledger.read()?;
        let mut wanted = session.published_deliveries(&feed.name)?;
        wanted.retain(|request| request.concealed_by().is_none());
        let mut copied = BTreeSet::new();
        for table in feed.table_names() {
            if session.dropped(table)?.is_some() {
                wanted.clear();
            }
            for recorded in session.all(EventKind::Copied, Some(table))? {
                if matches!(&recorded.entry.event, Event::Copied { folder: then } if Path::new(then) == folder)
                {
                    copied.extend(recorded.entry.request);
                }
            }
        }
        drop(session);
        if wanted.is_empty() && copied.is_empty() {
            return Ok(());
        }

        // What must go comes first, so that a full disk does not keep it there.
        let wanted_by_id = BTreeMap::from_iter(wanted.iter().map(|request| (request.id, request)));
        for id in copied.iter().filter(|id| !wanted_by_id.contains_key(id)) {
            remove(folder, &id.to_string())?;
        }
        for request in wanted.iter().rev() {
            // A folder that the ledger does not know was left by a site that has since been restored.
            if !copied.contains(&request.id) || !folder.join(request.id.to_string()).is_dir() {
                self.copy_to_folder(request, folder)?;
            }
        }
        point_latest_at(
            folder,
            wanted.last().map(|request| request.id.to_string().into()),
        )
    }

    fn copy_to_folder(&self, request: &Request, folder: &Path) -> Result<()> {
        let dossier = self.ledger.read()?.dossier(request)?;
        let Some(set) = dossier.file_set() else {
            return Ok(());
        };
        create_feed_folder(folder)?;
        let name = request.id.to_string();
        remove(folder, &name)?;
        // The entry comes first, so that a purge knows of every copy.
        let copied = Event::Copied {
            folder: folder.to_string_lossy().into_owned(),
        };
        let history = self.ledger.read()?.history(request.id)?;
        let is_recorded = history.iter().any(|recorded| matches!(&recorded.entry.event, Event::Copied { folder: then } if Path::new(then) == folder));
        if !is_recorded {
            self.ledger
                .write(|transaction| transaction.append(Entry::about(request, copied)))?;
        }

        let draft = folder.join(DRAFT);
        let task = self.monitor.task(
            "copying to the feed's folder",
            set.files.iter().map(|typed| typed.file.bytes).sum(),
        );
        for file in set.files.iter().map(|typed| &typed.file) {
            let path = draft.join(&file.name);
            durable::create_folder(durable::parent(&path))?;
            // Who may read is for the feed's folder itself to say.
            for inner in path
                .ancestors()
                .skip(1)
                .take_while(|inner| *inner != folder)
            {
                fs_err::set_permissions(inner, PermissionsExt::from_mode(0o755))?;
            }
            let mut copy = durable::draft(durable::parent(&path))?;
            self.vault.copy_out(&file.digest, &mut copy, &task)?;
            fs_err::set_permissions(copy.path(), PermissionsExt::from_mode(0o444))?;
            durable::publish(copy, &path)?;
        }
        failpoint::at("placing a delivery in its feed's folder")?;
        fs_err::rename(&draft, folder.join(name))?;
        durable::sync_folder(folder)
    }
}

/// Takes a delivery's folder away in one step, and then deletes it. That also deletes whatever an
/// interrupted process has left.
fn remove(folder: &Path, name: &str) -> Result<()> {
    remove_draft(folder)?;
    let path = folder.join(name);
    if path.exists() {
        fs_err::rename(path, folder.join(DRAFT))?;
        remove_draft(folder)?;
    }
    Ok(())
}

fn remove_draft(folder: &Path) -> Result<()> {
    let draft = folder.join(DRAFT);
    match draft.symlink_metadata() {
        Ok(found) if found.is_dir() => durable::remove_folder(&draft),
        Ok(_) => durable::remove_file(&draft),
        Err(_) => Ok(()),
    }
}

fn point_latest_at(folder: &Path, target: Option<PathBuf>) -> Result<()> {
    let link = folder.join(LATEST);
    if fs_err::read_link(&link).ok() == target {
        return Ok(());
    }
    let Some(target) = target else {
        return durable::remove_file(&link);
    };
    remove_draft(folder)?;
    fs_err::os::unix::fs::symlink(target, folder.join(DRAFT))?;
    fs_err::rename(folder.join(DRAFT), link)?;
    durable::sync_folder(folder)
}
