//! Exclusive locks among a site's processes and threads.
//!
//! Whoever obtains a lock knows that any unfinished work under it has no owner who could still
//! commit it.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use icelock_base::Result;

use crate::file_lock::FileLock;
use crate::lease::{Lease, Leases};
use crate::{LockName, Postgres};

thread_local! {
    /// The locks that this thread holds. They are kept here so that no write can forget to check
    /// its leases.
    static HELD: RefCell<Vec<Held>> = const { RefCell::new(Vec::new()) };
}

struct Held {
    name: LockName,
    /// The name under which the lease was taken, if the lock is a lease.
    lease_holder: Option<String>,
}

/// A site's locks: leases in PostgreSQL if the site has that server, and file locks otherwise.
#[derive(Clone)]
pub struct Locks {
    folder: PathBuf,
    leases: Option<Arc<Leases>>,
}

/// A lock that is held until this is dropped.
pub struct Lock {
    name: LockName,
    _file: Option<FileLock>,
    _lease: Option<Lease>,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Locks {
    /// `folder` is where the lock files go if there is no server.
    pub fn new(folder: PathBuf, postgres: Option<&Postgres>) -> Self {
        Self {
            folder,
            leases: postgres.map(Leases::new),
        }
    }

    /// Waits until the lock is free, and takes it. See [`LockName`] for the order in which to take
    /// several.
    pub fn wait(&self, name: LockName) -> Result<Lock> {
        HELD.with_borrow(|held| {
            for earlier in held {
                debug_assert!(
                    earlier.name < name,
                    "the lock `{name}` must be taken before `{}`",
                    earlier.name
                );
            }
        });

        if self.leases.is_none() {
            let file = FileLock::wait(self.folder.join(name.to_string()))?;
            return Ok(Lock::new(name, Some(file), None));
        }

        let mut longest_pause = 4;
        loop {
            if let Some(lock) = self.attempt(name.clone())? {
                return Ok(lock);
            }
            longest_pause = (longest_pause * 2).min(200);
            std::thread::sleep(Duration::from_millis(fastrand::u64(1..longest_pause)));
        }
    }

    /// Takes the lock if it is free, and returns `None` if it is not.
    pub fn attempt(&self, name: LockName) -> Result<Option<Lock>> {
        self.confirm()?;

        if let Some(leases) = &self.leases {
            let Some(lease) = leases.attempt(&name.to_string())? else {
                return Ok(None);
            };
            return Ok(Some(Lock::new(name, None, Some(lease))));
        }
        let Some(file) = FileLock::attempt(self.folder.join(name.to_string()))? else {
            return Ok(None);
        };
        Ok(Some(Lock::new(name, Some(file), None)))
    }

    /// Removes the file of a file lock, unless a living process holds that lock.
    pub fn remove_if_abandoned(file: PathBuf) -> Result<()> {
        // Releasing a file lock removes its file.
        drop(FileLock::attempt(file)?);
        Ok(())
    }

    /// Fails if this thread has lost a lease. Call it just before a write that no transaction
    /// guards, such as deleting a file.
    pub fn confirm(&self) -> Result<()> {
        match &self.leases {
            Some(leases) => leases.renew(&held_leases()),
            None => Ok(()),
        }
    }

    /// Returns whether this thread holds the lock.
    pub fn is_held_here(&self, name: &LockName) -> bool {
        HELD.with_borrow(|held| held.iter().any(|lock| lock.name == *name))
    }
}

impl std::fmt::Debug for Locks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.leases.is_some() {
            "leases"
        } else {
            "file locks"
        })
    }
}

impl Lock {
    fn new(name: LockName, file: Option<FileLock>, lease: Option<Lease>) -> Self {
        let lease_holder = lease.as_ref().map(|lease| lease.holder.clone());
        HELD.with_borrow_mut(|held| {
            held.push(Held {
                name: name.clone(),
                lease_holder,
            })
        });
        Self {
            name,
            _file: file,
            _lease: lease,
            _stays_on_its_thread: PhantomData,
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        HELD.with_borrow_mut(|held| held.retain(|lock| lock.name != self.name));
    }
}

/// Returns the holder's name of each lease that this thread has.
pub(crate) fn held_leases() -> Vec<String> {
    HELD.with_borrow(|held| {
        held.iter()
            .filter_map(|lock| lock.lease_holder.clone())
            .collect()
    })
}

#[cfg(test)]
mod tests {
    use super::{LockName, Locks};

    fn table() -> LockName {
        LockName::Table("sales".to_owned(), "orders".to_owned())
    }

    #[test]
    #[cfg(debug_assertions)]
    #[should_panic(expected = "the lock `I-1` must be taken before `table sales.orders`")]
    fn waiting_for_an_earlier_lock_is_a_bug() {
        let folder = tempfile::tempdir().unwrap();
        let locks = Locks::new(folder.path().to_owned(), None);

        let _table = locks.wait(table()).unwrap();
        let _request = locks.wait(LockName::Import(1));
    }

    #[test]
    fn an_earlier_lock_may_be_tried_or_taken_after_the_later_one_is_released() {
        let folder = tempfile::tempdir().unwrap();
        let locks = Locks::new(folder.path().to_owned(), None);

        let later = locks.wait(table()).unwrap();
        assert!(locks.attempt(LockName::Import(1)).unwrap().is_some());
        drop(later);

        let _intake = locks.wait(LockName::Intake).unwrap();
        assert!(locks.is_held_here(&LockName::Intake));
        assert!(!locks.is_held_here(&table()));
    }
}
