//! Exclusive locks among a site's processes and threads. Whoever obtains one knows that unfinished work under it has no
//! owner who could still commit it.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use icelock_trust::Result;

use crate::Postgres;
use crate::file_lock::FileLock;
use crate::lease::{Lease, Leases};

thread_local! {
    /// The name of each lock that this thread has, with its holder's name if it is a lease. Kept here, so that no
    /// write can forget to check them.
    static HELD: RefCell<Vec<(String, Option<String>)>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone)]
pub struct Locks {
    folder: PathBuf,
    leases: Option<Arc<Leases>>,
}

pub struct Lock {
    name: String,
    _file: Option<FileLock>,
    _lease: Option<Lease>,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Locks {
    /// Leases if there is a server, and otherwise file locks in `folder`.
    pub fn new(folder: PathBuf, postgres: Option<&Postgres>) -> Self {
        Self { folder, leases: postgres.map(Leases::new) }
    }

    pub fn wait(&self, name: &str) -> Result<Lock> {
        if self.leases.is_none() {
            return Ok(Lock::new(name, Some(FileLock::wait(self.folder.join(name))?), None));
        }
        let mut pause = 4;
        loop {
            if let Some(lock) = self.attempt(name)? {
                return Ok(lock);
            }
            pause = (pause * 2).min(200);
            std::thread::sleep(Duration::from_millis(fastrand::u64(1..pause)));
        }
    }

    /// `None` if another has it.
    pub fn attempt(&self, name: &str) -> Result<Option<Lock>> {
        self.confirm()?;
        Ok(match &self.leases {
            None => FileLock::attempt(self.folder.join(name))?.map(|file| Lock::new(name, Some(file), None)),
            Some(leases) => leases.attempt(name)?.map(|lease| Lock::new(name, None, Some(lease))),
        })
    }

    /// Fails if this thread has lost a lock. For just before what no transaction guards, such as deleting a file.
    pub fn confirm(&self) -> Result<()> {
        self.leases.as_ref().map_or(Ok(()), |leases| leases.renew(&held_leases()))
    }

    pub fn is_held_here(&self, name: &str) -> bool {
        HELD.with_borrow(|held| held.iter().any(|(own, _)| own == name))
    }
}

impl std::fmt::Debug for Locks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.leases.is_some() { "leases" } else { "file locks" })
    }
}

impl Lock {
    fn new(name: &str, file: Option<FileLock>, lease: Option<Lease>) -> Self {
        HELD.with_borrow_mut(|held| held.push((name.to_owned(), lease.as_ref().map(|lease| lease.holder.clone()))));
        Self { name: name.to_owned(), _file: file, _lease: lease, _stays_on_its_thread: PhantomData }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        HELD.with_borrow_mut(|held| held.retain(|(name, _)| *name != self.name));
    }
}

pub(crate) fn held_leases() -> Vec<String> {
    HELD.with_borrow(|held| held.iter().filter_map(|(_, holder)| holder.clone()).collect())
}
