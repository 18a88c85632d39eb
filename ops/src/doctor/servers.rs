//! Checking the database, the clock, the vault, the catalog, the warehouse and Trino, each as the
//! site would use it.

use chrono::TimeDelta;
use icelock_base::clock::SKEW;
use icelock_base::{Error, Monitor, Outcome, Result, text};
use icelock_lakehouse::{Lakehouse, Table};
use icelock_ledger::{Ledger, Search, ServerFacts, new_folder};
use icelock_site::{Clock, Feed, Layout, Site, Vault};
use icelock_store::Store;
use tokio::runtime::Handle;

use super::{Condition, Diagnosis, risky};

/// The greatest difference between this machine's clock and the database's that brings no warning.
const MAX_DATABASE_SKEW: TimeDelta = TimeDelta::seconds(2);
const GRANTS_HINT: &str =
    "apply deploy/postgres/grants.sql, and put that role in `database` under [storage]";

/// A ledger on which a write can begin.
struct WritableLedger {
    ledger: Ledger,
    entries: u64,
    /// The facts about PostgreSQL, or `None` for SQLite.
    server: Option<ServerFacts>,
}

impl Diagnosis {
    /// Checks each server, and returns whether all of them work. A wrong clock does not count
    /// against them.
    pub(super) fn check_servers(
        &mut self,
        site: &Site,
        runtime: &Handle,
        monitor: &Monitor,
    ) -> bool {
        let first = self.checks.len();
        self.check_ledger(site);
        self.record("vault", check_vault(&site.layout));
        self.check_lakehouse(site, runtime, monitor);

        self.checks[first..]
            .iter()
            .all(|probe| probe.outcome != Outcome::Failed || probe.name == "clock")
    }

    /// Checks the database, its role and the clock.
    fn check_ledger(&mut self, site: &Site) {
        let WritableLedger {
            ledger,
            entries,
            server,
        } = match open_writable_ledger(&site.layout) {
            Ok(opened) => opened,
            Err(error) => {
                self.record("database", Err(error));
                self.skip("clock", "it is held against the database's");
                return;
            }
        };

        self.record(
            "database",
            Ok(check_database(&site.layout, entries, server.as_ref())),
        );
        if let Some(server) = &server {
            self.record("database role", Ok(check_role(server)));
        }
        self.record("clock", check_clock(&site.layout, &ledger));
    }

    /// Checks the catalog, the warehouse and Trino.
    fn check_lakehouse(&mut self, site: &Site, runtime: &Handle, monitor: &Monitor) {
        let layout = &site.layout;
        let lakehouse = match open_lakehouse(layout, runtime) {
            Ok(lakehouse) => lakehouse,
            Err(error) => {
                self.record("catalog", Err(error));
                self.skip("warehouse", "it is reached through the catalog");
                return;
            }
        };

        let tables = match find_tables_of_feeds(site, &lakehouse) {
            Ok(tables) => {
                self.record("catalog", Ok(describe_catalog(layout, tables.len())));
                tables
            }
            Err(error) => {
                self.record("catalog", Err(error));
                Vec::new()
            }
        };

        if !lakehouse.is_rest() {
            self.record("warehouse", check_store(&layout.warehouse()));
        } else if let Some(table) = tables.last() {
            self.record("warehouse", check_store(&table.files));
        } else {
            self.skip(
                "warehouse",
                "the catalog gives access to a table, and there is none yet",
            );
        }

        match lakehouse.ping_trino(monitor) {
            Ok(Some(version)) => self.record(
                "trino",
                Ok(Condition::Sound(format!(
                    "version {version} has the catalog"
                ))),
            ),
            Ok(None) => {}
            Err(error) => self.record("trino", Err(error)),
        }
    }
}

fn open_writable_ledger(layout: &Layout) -> Result<WritableLedger> {
    let ledger = Ledger::open(layout)?;
    #[expect(
        clippy::disallowed_methods,
        reason = "this only tries whether a write can begin, and adds nothing"
    )]
    let (entries, server) =
        ledger.write(|transaction| Ok((transaction.size()?, transaction.server()?)))?;
    Ok(WritableLedger {
        ledger,
        entries,
        server,
    })
}

fn check_database(layout: &Layout, entries: u64, server: Option<&ServerFacts>) -> Condition {
    if let Some(server) = server {
        if !server.is_durable {
            return risky(
                "PostgreSQL reports commits that are not on disk",
                "turn `fsync` and `synchronous_commit` on",
            );
        }
        if layout
            .storage()
            .database
            .as_ref()
            .is_some_and(|postgres| !postgres.is_private())
        {
            return risky(
                "the server's certificate is not checked",
                "add `?sslmode=verify-full&sslrootcert=FILE` to its URL",
            );
        }
    }

    let kind = match server {
        Some(server) => format!("PostgreSQL {}", server.version),
        None => "SQLite".to_owned(),
    };
    let entries = text::counted(entries, "entry");
    Condition::Sound(format!(
        "{} ({kind}) has {entries} under a signed head",
        layout.ledger()
    ))
}

/// Checks that the database's role has the rights that icelock needs, and no more.
fn check_role(server: &ServerFacts) -> Condition {
    let role = &server.role;
    if server.can_change_entries {
        risky(
            format!("{role} can update and delete the ledger's entries"),
            GRANTS_HINT,
        )
    } else if !server.can_scrub {
        risky(format!("{role} could not finish a purge"), GRANTS_HINT)
    } else {
        Condition::Sound(format!(
            "{role} can add to the ledger, and can change none of its entries"
        ))
    }
}

/// Compares this machine's clock with the site's count of time, the ledger's last entry and the
/// database's clock.
fn check_clock(layout: &Layout, ledger: &Ledger) -> Result<Condition> {
    let time = Clock::of(layout).read()?;
    time.require_not_behind()?;
    if let Err(jump) = time.require_no_jump() {
        return Ok(risky(jump.message, jump.hint.unwrap_or_default()));
    }

    let last_entry = ledger
        .read()?
        .search(&Search {
            limit: Some(1),
            ..Search::default()
        })?
        .pop();
    if let Some(last_entry) = last_entry
        && last_entry.time > time.now + SKEW
    {
        let problem = format!(
            "it is behind the ledger, whose last entry is from {}",
            text::time(last_entry.time)
        );
        return Err(Error::fault(problem).hint(
            "set this machine's clock right or, if it is right, run `icelock clock \
                 --confirm --reason TEXT`",
        ));
    }

    let skew = ledger
        .read()?
        .server()?
        .map(|server| (server.now - time.now).abs());
    if let Some(skew) = skew
        && skew > MAX_DATABASE_SKEW
    {
        return Ok(risky(
            format!("it is {} s from the database's", skew.num_seconds()),
            "set this machine's clock, and keep it with the enclave's time server",
        ));
    }

    let agreement = if skew.is_some() {
        ", and as the database's"
    } else {
        ""
    };
    Ok(Condition::Sound(format!(
        "{}, with no jump against the site's count{agreement}",
        text::time(time.now)
    )))
}

fn check_vault(layout: &Layout) -> Result<Condition> {
    let vault = Vault::open(layout)?;
    check_store(vault.store())
}

fn open_lakehouse(layout: &Layout, runtime: &Handle) -> Result<Lakehouse> {
    let lakehouse = Lakehouse::open(layout, runtime.clone())?;
    lakehouse.ping()?;
    Ok(lakehouse)
}

/// Returns the table of each feed that has one yet.
fn find_tables_of_feeds(site: &Site, lakehouse: &Lakehouse) -> Result<Vec<Table>> {
    let mut tables = Vec::new();
    for name in site.feeds.values().flat_map(Feed::table_names) {
        if let Some(table) = lakehouse.find(name)? {
            tables.push(table);
        }
    }
    Ok(tables)
}

fn describe_catalog(layout: &Layout, table_count: usize) -> Condition {
    let address = match &layout.storage().catalog {
        Some(rest) => rest.endpoint.url.clone(),
        None => layout.catalog().to_string(),
    };
    Condition::Sound(format!(
        "{address} has the table of {}",
        text::counted(table_count, "feed")
    ))
}

/// Checks a folder or a bucket, by writing, reading, listing and deleting a small file.
fn check_store(store: &Store) -> Result<Condition> {
    // A table bucket accepts only names like those of a table's own files.
    let id = new_folder("doctor");
    let is_folder = store.folder().is_some();
    let name = if is_folder {
        format!("{id}.part")
    } else {
        format!("data/{id}/data/probe.parquet")
    };
    let probe_folder = store.under("data").under(&id);

    // The file is deleted even if reading or listing it fails.
    store.write(&name, id.as_bytes())?;
    let content = store.read(&name);
    let listing = probe_folder.list();
    store.delete([&name])?;
    if content? != id.as_bytes() || (!is_folder && listing?.is_empty()) {
        return Err(
            Error::fault(format!("{store} does not give back what was just written"))
                .hint("use storage that is consistent at once"),
        );
    }

    let detail = format!("{store} can be written, read and cleared");
    if !store.keeps_versions()? {
        return Ok(Condition::Sound(detail));
    }

    // The file that was just deleted has left an old version, on which to try what a purge does.
    let old_versions = probe_folder
        .erase_old_versions()
        .and_then(|()| store.count_old_versions());
    Ok(match old_versions {
        Err(error) => Condition::Risky(error.at(format_args!(
            "{store} keeps versions, and a purge could not finish"
        ))),
        Ok(0) => Condition::Sound(format!(
            "{detail}; it keeps versions, has no old ones, and lets a purge delete them"
        )),
        Ok(count) => risky(
            format!(
                "{store} still has deleted files, in {}",
                text::counted(count, "old version")
            ),
            "have a lifecycle rule expire noncurrent versions and delete markers; otherwise only \
             a purge deletes them",
        ),
    })
}
