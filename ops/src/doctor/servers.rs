//! The database, the vault, the warehouse, the catalog and Trino, each tried as the site would use it.

use chrono::TimeDelta;
use icelock_base::clock::SKEW;
use icelock_base::{Error, Monitor, Result, text};
use icelock_lakehouse::Lakehouse;
use icelock_ledger::{Ledger, Search, ServerFacts, new_folder};
use icelock_site::{Clock, Site, Vault};
use icelock_store::Store;
use tokio::runtime::Handle;

use super::{Diagnosis, Found, risky};

const LARGEST_SKEW: TimeDelta = TimeDelta::seconds(2);
const GRANTS: &str = "apply deploy/postgres/grants.sql, and put that role in `database` under [storage]";

impl Diagnosis {
    /// Returns whether all of them work.
    pub(super) fn examine_servers(&mut self, site: &Site, runtime: &Handle, monitor: &Monitor) -> bool {
        let (layout, first) = (&site.layout, self.checks.len());
        let opened = Ledger::open(layout).and_then(|ledger| {
            #[expect(
                clippy::disallowed_methods,
                reason = "this only tries whether a write can begin, and adds nothing"
            )]
            let (size, server) = ledger.write(|transaction| Ok((transaction.size()?, transaction.server()?)))?;
            Ok((ledger, size, server))
        });
        match opened {
            Ok((ledger, size, server)) => {
                self.note("database", Ok(database(site, size, server.as_ref())));
                server.iter().for_each(|server| _ = self.note("database role", Ok(role(server))));
                self.note("clock", clock(site, &ledger));
            }
            Err(error) => {
                self.note("database", Err(error));
                self.skip("clock", "it is held against the database's");
            }
        }
        self.note("vault", Vault::open(layout).and_then(|vault| probe(vault.store())));
        match Lakehouse::open(layout, runtime.clone()).and_then(|lakehouse| lakehouse.ping().map(|()| lakehouse)) {
            Ok(lakehouse) => {
                let tables = site
                    .feeds
                    .values()
                    .filter_map(|feed| lakehouse.find(&feed.table).transpose())
                    .collect::<Result<Vec<_>>>();
                let place = layout
                    .storage()
                    .catalog
                    .as_ref()
                    .map_or(layout.catalog().to_string(), |rest| rest.endpoint.url.clone());
                let found = tables.as_ref().map(|tables| {
                    Found::Sound(format!("{place} has the table of {}", text::counted(tables.len(), "feed")))
                });
                self.note("catalog", found.map_err(Error::clone));
                match tables.unwrap_or_default().pop() {
                    _ if !lakehouse.is_rest() => _ = self.note("warehouse", probe(&layout.warehouse())),
                    Some(table) => _ = self.note("warehouse", probe(&table.files)),
                    None => self.skip("warehouse", "the catalog gives access to a table, and there is none yet"),
                }
                if let Some(version) = lakehouse.ping_trino(monitor).transpose() {
                    self.note(
                        "trino",
                        version.map(|version| Found::Sound(format!("version {version} has the catalog"))),
                    );
                }
            }
            Err(error) => {
                self.note("catalog", Err(error));
                self.skip("warehouse", "it is reached through the catalog");
            }
        }
        self.checks[first..].iter().all(|probe| probe.outcome != icelock_base::Outcome::Failed || probe.name == "clock")
    }
}

fn database(site: &Site, entries: u64, server: Option<&ServerFacts>) -> Found {
    let layout = &site.layout;
    match server {
        Some(server) if !server.is_durable => {
            risky("PostgreSQL reports commits that are not on disk", "turn `fsync` and `synchronous_commit` on")
        }
        Some(_) if layout.storage().database.as_ref().is_some_and(|postgres| !postgres.is_private()) => {
            risky("the server's certificate is not checked", "add `?sslmode=verify-full&sslrootcert=FILE` to its URL")
        }
        _ => {
            let kind = server.map_or("SQLite".to_owned(), |server| format!("PostgreSQL {}", server.version));
            Found::Sound(format!(
                "{} ({kind}) has {} under a signed head",
                layout.ledger(),
                text::counted(entries, "entry")
            ))
        }
    }
}

fn role(ServerFacts { role, can_change_entries, can_scrub, .. }: &ServerFacts) -> Found {
    match (can_change_entries, can_scrub) {
        (true, _) => risky(format!("{role} can update and delete the ledger's entries"), GRANTS),
        (_, false) => risky(format!("{role} could not finish a purge"), GRANTS),
        _ => Found::Sound(format!("{role} can add to the ledger, and can change none of its entries")),
    }
}

fn clock(site: &Site, ledger: &Ledger) -> Result<Found> {
    let time = Clock::of(&site.layout).read()?;
    time.require_not_behind()?;
    if let Err(Error { message, hint, .. }) = time.require_no_jump() {
        return Ok(risky(message, hint.unwrap_or_default()));
    }
    let last = ledger.read()?.search(&Search { limit: Some(1), ..Search::default() })?.pop();
    if let Some(last) = last.filter(|last| last.time > time.now + SKEW) {
        let problem = format!("it is behind the ledger, whose last entry is from {}", text::time(last.time));
        return Err(Error::fault(problem)
            .hint("set this machine's clock right or, if it is right, run `icelock clock --confirm --reason TEXT`"));
    }
    let apart = ledger.read()?.server()?.map(|server| (server.now - time.now).abs());
    Ok(match apart {
        Some(apart) if apart > LARGEST_SKEW => risky(
            format!("it is {} s from the database's", apart.num_seconds()),
            "set this machine's clock, and keep it with the enclave's time server",
        ),
        _ => Found::Sound(format!(
            "{}, with no jump against the site's count{}",
            text::time(time.now),
            apart.map_or("", |_| ", and as the database's")
        )),
    })
}

fn probe(store: &Store) -> Result<Found> {
    // A table bucket takes only names like a table's own.
    let id = new_folder("doctor");
    let name = if store.folder().is_some() { format!("{id}.part") } else { format!("data/{id}/data/probe.parquet") };
    store.write(&name, id.as_bytes())?;
    let (read, listed) = (store.read(&name), store.under("data").under(&id).list());
    store.delete([&name])?;
    if read? != id.as_bytes() || (store.folder().is_none() && listed?.is_empty()) {
        return Err(Error::fault(format!("{store} does not give back what was just written"))
            .hint("use storage that is consistent at once"));
    }
    let works = format!("{store} can be written, read and cleared");
    if !store.keeps_versions()? {
        return Ok(Found::Sound(works));
    }
    // The file that was just deleted has left a version, on which to try what a purge does.
    let old_versions = store.under("data").under(&id).erase_old_versions().and_then(|()| store.count_old_versions());
    Ok(match old_versions {
        Err(error) => Found::Risky(error.at(format_args!("{store} keeps versions, and a purge could not finish"))),
        Ok(0) => Found::Sound(format!("{works}; it keeps versions, has no old ones, and lets a purge delete them")),
        Ok(count) => risky(
            format!("{store} still has deleted files, in {}", text::counted(count, "old version")),
            "have a lifecycle rule expire noncurrent versions and delete markers; otherwise only a purge deletes them",
        ),
    })
}
