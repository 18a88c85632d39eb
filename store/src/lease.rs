//! Locks among workers on several machines. Only the database's clock counts.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use icelock_trust::{Error, Result, random_hex};

use crate::lock::held_leases;
use crate::{Address, Argument, Database, Postgres};

const ENDS: &str = "clock_timestamp() + $2::bigint * INTERVAL '1 millisecond'";
const AMONG: &str = "holder = ANY (string_to_array($1, ' '))";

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
        let mut database = Database::unconnected(Address::Postgres(postgres.clone()), Error::fault);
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
        // One whose holder is in the middle of a transaction is left until that has ended.
        let take_over = "DELETE FROM leases WHERE name IN
                         (SELECT name FROM leases WHERE name = $1 AND ends_at < clock_timestamp() FOR UPDATE SKIP LOCKED) RETURNING 1";
        let take = format!(
            "INSERT INTO leases (holder, ends_at, name) VALUES ($1, {ENDS}, $3) ON CONFLICT DO NOTHING RETURNING 1"
        );
        let (arguments, mut database) =
            ([Argument::text(&holder), self.length(), Argument::text(name)], locked(&self.database));
        while database.rows::<()>(&take, &arguments)?.is_empty() {
            if database.rows::<()>(take_over, &arguments[2..])?.is_empty() {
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
        let sql = format!("UPDATE leases SET ends_at = {ENDS} WHERE {AMONG} RETURNING 1");
        let renewed = locked(&self.database).rows::<()>(&sql, &[Argument::text(holders.join(" ")), self.length()])?;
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

    fn length(&self) -> Argument {
        Argument::number(self.postgres.lease.as_millis())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        locked(&self.leases.holders).remove(&self.holder);
        // Failing this, it ends by itself.
        let _ = locked(&self.leases.database)
            .execute("DELETE FROM leases WHERE holder = $1", &[Argument::text(&self.holder)]);
    }
}

/// Within a transaction: pins this thread's leases until it ends.
pub fn fence(database: &mut Database) -> Result<()> {
    let holders = held_leases();
    if holders.is_empty() {
        return Ok(());
    }
    let pinned = database.rows::<()>(
        &format!("SELECT 1 FROM leases WHERE {AMONG} FOR KEY SHARE"),
        &[Argument::text(holders.join(" "))],
    )?;
    require_all(pinned.len(), &holders)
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
