//! Locks among workers on several machines. Only the database's clock counts.
//!
//! These statements have their values written into them, so that each is a single exchange with the server. With
//! arguments it would take several, and a worker that stalled between two would keep its rows locked.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use icelock_trust::{Error, Result, random_hex};

use crate::lock::held_leases;
use crate::postgres::literal;
use crate::{Database, Postgres};

pub struct Leases {
    postgres: Postgres,
    database: Mutex<Database>,
    /// Each lease has a holder's name of its own, so threads exclude each other as processes do.
    holders: Mutex<BTreeSet<String>>,
    heartbeat: Once,
}

pub struct Lease {
    leases: Arc<Leases>,
    pub holder: String,
}

impl Leases {
    pub fn new(postgres: &Postgres) -> Arc<Self> {
        let mut database = Database::unconnected(postgres, Error::fault);
        database.patience = postgres.lease;
        Arc::new(Self {
            postgres: postgres.clone(),
            database: database.into(),
            holders: Mutex::default(),
            heartbeat: Once::new(),
        })
    }

    pub fn attempt(self: &Arc<Self>, name: &str) -> Result<Option<Lease>> {
        self.heartbeat.call_once(|| self.keep_alive());
        let holder = random_hex::<16>()?;
        let name = literal(name);
        // One whose holder is in the middle of a transaction is left until that has ended.
        let take_over = format!(
            "DELETE FROM leases WHERE name IN
             (SELECT name FROM leases WHERE name = {name} AND ends_at < clock_timestamp() FOR UPDATE SKIP LOCKED) RETURNING 1"
        );
        let take = format!(
            "INSERT INTO leases (holder, ends_at, name) VALUES ({}, {}, {name}) ON CONFLICT DO NOTHING RETURNING 1",
            literal(&holder),
            self.end()
        );
        let mut database = locked(&self.database);
        while database.rows::<()>(&take, &[])?.is_empty() {
            if database.rows::<()>(&take_over, &[])?.is_empty() {
                return Ok(None);
            }
        }
        locked(&self.holders).insert(holder.clone());
        Ok(Some(Lease { leases: self.clone(), holder }))
    }

    /// Gives each its whole length again, and fails if one has been taken over.
    pub fn renew(&self, holders: &[String]) -> Result<()> {
        if holders.is_empty() {
            return Ok(());
        }
        let sql = format!("UPDATE leases SET ends_at = {} WHERE {} RETURNING 1", self.end(), held_by(holders));
        let renewed = locked(&self.database).rows::<()>(&sql, &[])?;
        require_all(renewed.len(), holders)
    }

    fn keep_alive(self: &Arc<Self>) {
        let (leases, pause) = (Arc::downgrade(self), self.postgres.lease / 4);
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(pause);
                let Some(leases) = leases.upgrade() else { return };
                let holders = Vec::from_iter(locked(&leases.holders).iter().cloned());
                // A holder learns of a loss when it next writes.
                let _ = leases.renew(&holders);
            }
        });
    }

    fn end(&self) -> String {
        format!("clock_timestamp() + {} * INTERVAL '1 millisecond'", self.postgres.lease.as_millis())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        locked(&self.leases.holders).remove(&self.holder);
        let sql = format!("DELETE FROM leases WHERE holder = {}", literal(&self.holder));
        // Failing this, it ends by itself.
        let _ = locked(&self.leases.database).execute(&sql, &[]);
    }
}

/// Within a transaction: pins this thread's leases until it ends.
pub fn fence(database: &mut Database) -> Result<()> {
    let holders = held_leases();
    if holders.is_empty() {
        return Ok(());
    }
    let pinned =
        database.rows::<()>(&format!("SELECT 1 FROM leases WHERE {} FOR KEY SHARE", held_by(&holders)), &[])?;
    require_all(pinned.len(), &holders)
}

fn held_by(holders: &[String]) -> String {
    format!("holder = ANY (string_to_array({}, ' '))", literal(&holders.join(" ")))
}

fn require_all(found: usize, holders: &[String]) -> Result<()> {
    if found == holders.len() {
        return Ok(());
    }
    Err(Error::fault("this worker's lease ran out, and another has taken its work over")
        .hint("nothing is lost; if this happens often, raise `lease` under [workers]"))
}

fn locked<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
