//! Leases, which are locks among workers on several machines. A lease is a row in PostgreSQL that
//! expires unless it is renewed. Only the database's clock decides when it has expired.
//!
//! The statements here have their values written into them, so that each is a single exchange with
//! the server. With arguments it would take several, and a worker that stalled between two would
//! keep its rows locked.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use icelock_base::{Error, Result, random_hex};

use crate::lock::held_leases;
use crate::postgres::literal;
use crate::{Database, Postgres};

/// The leases of one process, and the connection on which they are taken and renewed.
pub struct Leases {
    postgres: Postgres,
    database: Mutex<Database>,
    /// The holder names of the leases that this process has. Each lease gets a holder name of its
    /// own, so threads exclude each other just as processes do.
    holders: Mutex<BTreeSet<String>>,
    heartbeat: Once,
}

/// One lease, which is released when this is dropped.
pub struct Lease {
    leases: Arc<Leases>,
    pub holder: String,
}

impl Leases {
    pub fn new(postgres: &Postgres) -> Arc<Self> {
        let mut database = Database::unconnected(postgres, Error::fault);
        database.timeout = postgres.lease;
        Arc::new(Self {
            postgres: postgres.clone(),
            database: database.into(),
            holders: Mutex::default(),
            heartbeat: Once::new(),
        })
    }

    /// Takes the lease `name`, or returns `None` if someone else holds it. An expired lease is
    /// taken over.
    pub fn attempt(self: &Arc<Self>, name: &str) -> Result<Option<Lease>> {
        self.heartbeat.call_once(|| self.start_heartbeat());

        let holder = random_hex::<16>()?;
        let name = literal(name);
        // An expired lease whose holder is in the middle of a transaction is left alone until that
        // has ended.
        let delete_expired = format!(
            "DELETE FROM leases WHERE name IN
             (SELECT name FROM leases WHERE name = {name} AND ends_at < clock_timestamp() FOR UPDATE SKIP LOCKED) RETURNING 1"
        );
        let insert = format!(
            "INSERT INTO leases (holder, ends_at, name) VALUES ({}, {}, {name}) ON CONFLICT DO \
             NOTHING RETURNING 1",
            literal(&holder),
            self.expiry_sql()
        );

        let mut database = lock_ignoring_poison(&self.database);
        while database.rows::<()>(&insert, &[])?.is_empty() {
            if database.rows::<()>(&delete_expired, &[])?.is_empty() {
                return Ok(None);
            }
        }

        lock_ignoring_poison(&self.holders).insert(holder.clone());
        Ok(Some(Lease {
            leases: self.clone(),
            holder,
        }))
    }

    /// Extends the lease of each holder to its full length, and fails if one has been taken over.
    pub fn renew(&self, holders: &[String]) -> Result<()> {
        if holders.is_empty() {
            return Ok(());
        }
        let sql = format!(
            "UPDATE leases SET ends_at = {} WHERE {} RETURNING 1",
            self.expiry_sql(),
            held_by_sql(holders)
        );
        let renewed = lock_ignoring_poison(&self.database).rows::<()>(&sql, &[])?;
        require_all_held(renewed.len(), holders)
    }

    /// Starts the thread that renews all leases of this process. It ends after the `Leases` have
    /// been dropped.
    fn start_heartbeat(self: &Arc<Self>) {
        let weak_leases = Arc::downgrade(self);
        let interval = self.postgres.lease / 4;
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(interval);
                let Some(leases) = weak_leases.upgrade() else {
                    return;
                };
                let holders = Vec::from_iter(lock_ignoring_poison(&leases.holders).iter().cloned());
                // The error is ignored, because a holder learns that it lost a lease when it next
                // writes.
                let _ = leases.renew(&holders);
            }
        });
    }

    /// Returns the SQL for the time at which a lease expires if it is taken or renewed now.
    fn expiry_sql(&self) -> String {
        format!(
            "clock_timestamp() + {} * INTERVAL '1 millisecond'",
            self.postgres.lease.as_millis()
        )
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock_ignoring_poison(&self.leases.holders).remove(&self.holder);
        let sql = format!(
            "DELETE FROM leases WHERE holder = {}",
            literal(&self.holder)
        );
        // If this fails, the lease expires by itself.
        let _ = lock_ignoring_poison(&self.leases.database).execute(&sql, &[]);
    }
}

/// Keeps this thread's leases from being taken over until the current transaction ends. Fails if
/// one has been taken over already. It must be called within a transaction.
pub fn fence(database: &mut Database) -> Result<()> {
    let holders = held_leases();
    if holders.is_empty() {
        return Ok(());
    }

    let sql = format!(
        "SELECT 1 FROM leases WHERE {} FOR KEY SHARE",
        held_by_sql(&holders)
    );
    let pinned = database.rows::<()>(&sql, &[])?;
    require_all_held(pinned.len(), &holders)
}

fn held_by_sql(holders: &[String]) -> String {
    format!(
        "holder = ANY (string_to_array({}, ' '))",
        literal(&holders.join(" "))
    )
}

fn require_all_held(found: usize, holders: &[String]) -> Result<()> {
    if found == holders.len() {
        return Ok(());
    }
    Err(
        Error::fault("this worker's lease ran out, and another has taken its work over")
            .hint("nothing is lost; if this happens often, raise `lease` under [workers]"),
    )
}

fn lock_ignoring_poison<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
