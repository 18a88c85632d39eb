//! The [`Lakehouse`] itself: finding tables in the catalog, and committing new versions of their
//! metadata.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use iceberg::TableUpdate;
use iceberg::spec::{TableMetadata, TableMetadataBuildResult};
use icelock_base::{Context, Error, Result};
use icelock_site::{Layout, Lock, TableName, failpoint};
use icelock_store::{Address, Store};
use serde_json::value::RawValue;
use tokio::runtime::Handle;

use crate::catalog::{Catalog, Move, RestCatalog, SqlCatalog, Transacted};
use crate::table::{local_path, location_of};
use crate::{Design, Table};

/// How many times a commit is tried while it keeps losing races.
const MAX_ATTEMPTS: u32 = 50;

/// A site's catalog and warehouse. Its methods block, so a server calls them from a blocking
/// thread.
#[derive(Clone)]
pub struct Lakehouse {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) layout: Layout,
    pub(crate) runtime: Handle,
    /// The metadata that was last read or written. With many branches, parsing it again would take
    /// most of a small delivery's time.
    cache: Arc<Mutex<Option<CachedMetadata>>>,
}

/// A version of a table, and the text from which it was parsed.
struct CachedMetadata {
    table: Table,
    json: Vec<u8>,
}

/// A table's next version with the text of its metadata, which a commit stores twice.
pub(crate) struct EncodedTable {
    pub table: Table,
    pub json: Box<RawValue>,
}

/// The outcome of one attempt to commit. Losing a race is an ordinary outcome, and not an error.
pub(crate) enum Attempt<T> {
    Done(T),
    Conflict,
}

impl Lakehouse {
    /// Opens the catalog, creating it if the site has none.
    pub fn create(layout: &Layout, runtime: Handle) -> Result<Self> {
        Self::connect(layout, runtime, SqlCatalog::create)
    }

    /// Opens the site's existing catalog.
    pub fn open(layout: &Layout, runtime: Handle) -> Result<Self> {
        Self::connect(layout, runtime, SqlCatalog::open)
    }

    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Returns whether the catalog is a REST catalog, and not an SQL catalog.
    pub fn is_rest(&self) -> bool {
        matches!(*self.catalog, Catalog::Rest(_))
    }

    /// Returns the current version of a table, or `None` if the catalog does not have it.
    pub fn find(&self, name: &TableName) -> Result<Option<Table>> {
        self.find_with(name, |pointer| {
            // Iceberg stores absolute paths, so a copied site would go on writing into the
            // original.
            let Some(file) = self.name_in_warehouse(name, pointer)? else {
                return Err(Error::invalid(format!(
                    "the catalog has {name} at {pointer}, outside this site's warehouse"
                ))
                .hint(
                    "put the site back at its old path; `icelock backup` and `icelock \
                     restore` then move it",
                ));
            };
            self.files_of(name).find(file)
        })
    }

    /// Finds a table that will only be read. It may lie outside the warehouse, as another engine's
    /// table may.
    pub fn find_anywhere(&self, name: &TableName) -> Result<Option<Table>> {
        self.find_with(name, |pointer| {
            let (folder, file) = pointer.rsplit_once('/').unwrap_or_default();
            self.store_at(folder).find(file)
        })
    }

    /// Returns the current version of a table, and fails if the catalog does not have it.
    pub fn load(&self, name: &TableName) -> Result<Table> {
        self.find(name)?.ok_or_else(|| missing_table_error(name))
    }

    /// Returns the names of all tables in the catalog, in order. Those of other engines are
    /// included.
    pub fn names(&self) -> Result<Vec<TableName>> {
        let listed = match &*self.catalog {
            Catalog::Sql(catalog) => catalog.tables()?,
            Catalog::Rest(catalog) => catalog.tables()?,
        };
        let mut names: Vec<TableName> =
            listed.iter().filter_map(|name| name.parse().ok()).collect();
        names.sort();
        Ok(names)
    }

    /// Fails unless the catalog answers.
    pub fn ping(&self) -> Result<()> {
        match &*self.catalog {
            Catalog::Sql(catalog) => {
                catalog.tables()?;
                Ok(())
            }
            Catalog::Rest(catalog) => catalog.ping(),
        }
    }

    /// Returns the table as it is or, before its first delivery, as it will be. A table enters the
    /// catalog with its first branch, so a delivery that is quarantined leaves no table behind.
    pub fn find_or_draft(&self, name: &TableName, design: &Design) -> Result<Table> {
        let pointer = match self.find(name)? {
            Some(table) if !table.is_unused() => return Ok(table),
            // A table whose deliveries were all rejected holds nothing, so a corrected contract may
            // replace it.
            Some(unused) => unused.pointer,
            None => None,
        };
        let draft = design.draft(name, self.files_of(name), &self.runtime)?;
        Ok(Table { pointer, ..draft })
    }

    /// Works like [`Self::find_or_draft`], for a caller that will write files. A REST catalog
    /// decides where a table's files go, so with such a catalog the table is created now.
    pub fn find_or_create(&self, name: &TableName, design: &Design) -> Result<Table> {
        let Catalog::Rest(catalog) = &*self.catalog else {
            return self.find_or_draft(name, design);
        };
        if let Some(table) = catalog.load(name)?
            && !table.is_unused()
        {
            return Ok(table);
        }

        let _table_lock = self.lock_unless_held(name)?;
        let fits_design = |table: &Table| {
            design
                .evolution(table)
                .is_ok_and(|evolution| evolution.points.is_empty())
        };
        let table = match catalog.load(name)? {
            Some(table) if !table.is_unused() => return Ok(table),
            Some(table) if !table.is_ours() => {
                return Err(
                    Error::fault(format!("another engine has made a table {name}"))
                        .hint("have it dropped, or give the feed another table"),
                );
            }
            Some(table) if fits_design(&table) => table,
            Some(_) => {
                catalog.drop_table(name)?;
                self.create_in_rest_catalog(catalog, name, design)?
            }
            None => self.create_in_rest_catalog(catalog, name, design)?,
        };
        self.complete_properties(name, table, design)
    }

    /// Returns where the warehouse keeps a table. A REST catalog may keep it anywhere else.
    pub fn files_of(&self, name: &TableName) -> Store {
        crate::table_folder(&self.layout.warehouse(), name)
    }

    /// Makes `after` the table's current version, if the catalog still has `base`. This is the only
    /// way in which a table changes. After an error the outcome is unknown, so no file may be
    /// deleted.
    pub(crate) fn swap(&self, base: &Table, after: Table) -> Result<Attempt<Table>> {
        self.swap_encoded(base, &after.encode()?)
    }

    /// Works like [`Self::swap`], for a version that is encoded already.
    pub(crate) fn swap_encoded(
        &self,
        base: &Table,
        after: &EncodedTable,
    ) -> Result<Attempt<Table>> {
        match &*self.catalog {
            Catalog::Rest(catalog) => {
                self.layout.locks().confirm()?;
                failpoint::around("committing to the REST catalog", || {
                    catalog.commit(base, &after.table)
                })
            }
            Catalog::Sql(catalog) => self.swap_pointer(catalog, base, after),
        }
    }

    /// Takes the lock, if any, that a commit outside a table transaction needs. An SQL catalog's
    /// swap of the pointer detects every other commit. No REST requirement detects that a snapshot
    /// has expired, so with a REST catalog such a commit waits for the table's lock.
    pub(crate) fn lock_if_rest(&self, name: &TableName) -> Result<Option<Lock>> {
        if self.is_rest() {
            self.lock_unless_held(name)
        } else {
            Ok(None)
        }
    }

    /// Returns the bucket or the folder that a location names.
    pub(crate) fn store_at(&self, location: &str) -> Store {
        self.layout
            .storage()
            .bucket(location)
            .unwrap_or_else(|| Store::Folder(local_path(location).to_owned()))
    }

    /// Repeats `attempt`, with growing pauses, until it ends without a conflict. It must load the
    /// table and build its snapshot anew each time, because a commit to any branch makes a prepared
    /// sequence number stale.
    pub(crate) fn retry_on_conflict<T>(
        &self,
        name: &TableName,
        mut attempt: impl FnMut() -> Result<Attempt<T>>,
    ) -> Result<T> {
        for attempts_made in 0..MAX_ATTEMPTS {
            if let Attempt::Done(outcome) = attempt()? {
                return Ok(outcome);
            }
            let max_pause_ms: u64 = 10 << attempts_made.min(6);
            std::thread::sleep(Duration::from_millis(fastrand::u64(1..max_pause_ms)));
        }
        Err(Error::fault(format!(
            "{name} changed under each of {MAX_ATTEMPTS} attempts to commit"
        ))
        .hint("run the command again"))
    }

    fn connect(
        layout: &Layout,
        runtime: Handle,
        open_sql: fn(Address) -> Result<SqlCatalog>,
    ) -> Result<Self> {
        let storage = layout.storage();
        let catalog = match (&storage.catalog, &storage.s3) {
            (Some(rest), Some(s3)) => Catalog::Rest(RestCatalog::new(rest, s3, &runtime)),
            _ => Catalog::Sql(open_sql(layout.catalog())?),
        };
        Ok(Self {
            catalog: Arc::new(catalog),
            layout: layout.clone(),
            runtime,
            cache: Arc::default(),
        })
    }

    /// Finds a table. With an SQL catalog, `read_metadata` is called to read the file that the
    /// catalog points at.
    fn find_with(
        &self,
        name: &TableName,
        read_metadata: impl Fn(&str) -> Result<Option<Vec<u8>>>,
    ) -> Result<Option<Table>> {
        let table = self.find_in_catalog(name, read_metadata)?;
        Ok(table.map(|table| Table {
            index_folder: self.layout.key_indexes(name),
            ..table
        }))
    }

    fn find_in_catalog(
        &self,
        name: &TableName,
        read_metadata: impl Fn(&str) -> Result<Option<Vec<u8>>>,
    ) -> Result<Option<Table>> {
        let catalog = match &*self.catalog {
            Catalog::Rest(catalog) => return catalog.load(name),
            Catalog::Sql(catalog) => catalog,
        };
        loop {
            let Some(pointer) = catalog.pointer(name)? else {
                return Ok(None);
            };
            if let Some(json) = read_metadata(&pointer)? {
                return Ok(Some(self.parse_cached(name, json, pointer)?));
            }

            // A purge deletes the previous version at once, so a missing file is damage only if it
            // is still current.
            if catalog.pointer(name)?.as_ref() == Some(&pointer) {
                return Err(needs_repair(
                    name,
                    format!("the catalog has {name} at {pointer}, which is missing"),
                ));
            }
        }
    }

    fn parse_cached(&self, name: &TableName, json: Vec<u8>, pointer: String) -> Result<Table> {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(cached) = cache.as_ref()
            && cached.table.name == *name
            && cached.table.pointer.as_ref() == Some(&pointer)
            && cached.json == json
        {
            return Ok(Table {
                files: self.store_at(cached.table.location()),
                ..cached.table.clone()
            });
        }

        let table = Table::parse(
            name,
            &json,
            Some(pointer),
            |location| Ok(self.store_at(location)),
            &self.runtime,
        )?;
        *cache = Some(CachedMetadata {
            table: table.clone(),
            json,
        });
        Ok(table)
    }

    /// Returns a metadata file's name within the table's folder in the warehouse, or `None` if it
    /// lies elsewhere.
    fn name_in_warehouse<'p>(&self, name: &TableName, pointer: &'p str) -> Result<Option<&'p str>> {
        let location = format!("{}/", location_of(&self.files_of(name))?);
        let Some(file) = local_path(pointer).to_str() else {
            return Ok(None);
        };
        let Some(folder) = local_path(&location).to_str() else {
            return Ok(None);
        };
        Ok(file.strip_prefix(folder))
    }

    fn create_in_rest_catalog(
        &self,
        catalog: &RestCatalog,
        name: &TableName,
        design: &Design,
    ) -> Result<Table> {
        // Without a warehouse in the configuration, the server chooses the table's location.
        let location = if self.layout.storage().warehouse.is_some() {
            Some(self.files_of(name))
        } else {
            None
        };
        let draft = design.draft(name, self.files_of(name), &self.runtime)?;
        catalog.create(&draft, location)
    }

    /// Commits whatever the design calls for that a new table in a REST catalog still lacks. Some
    /// properties name fields by the ids that the server chose, so they cannot be set earlier.
    fn complete_properties(
        &self,
        name: &TableName,
        table: Table,
        design: &Design,
    ) -> Result<Table> {
        let evolution = design.evolution(&table)?;
        if evolution.is_empty() {
            return Ok(table);
        }
        match self.swap(&table, table.apply(evolution.updates)?)? {
            Attempt::Done(table) => Ok(table),
            Attempt::Conflict => Err(Error::fault(format!(
                "{name} changed while it was being created"
            ))
            .hint("run the command again")),
        }
    }

    /// Commits to an SQL catalog, by writing a new metadata file and moving the table's pointer to
    /// it.
    fn swap_pointer(
        &self,
        catalog: &SqlCatalog,
        base: &Table,
        after: &EncodedTable,
    ) -> Result<Attempt<Table>> {
        let (written, file_name) = write_metadata_file(base, after)?;
        let after = written.table.clone();
        if !catalog.swap(&base.name, base.pointer.as_deref(), &after.uri(&file_name))? {
            after.files.delete([file_name])?;
            return Ok(Attempt::Conflict);
        }
        after.delete_superseded_metadata(base, written.json.len());
        *self.cache.lock().unwrap_or_else(PoisonError::into_inner) = Some(written);
        Ok(Attempt::Done(after))
    }

    /// Works like [`Self::swap_pointer`] for several tables, in one transaction of the database.
    /// Each pair has a table's present version and its next.
    pub(crate) fn swap_pointers(
        &self,
        catalog: &SqlCatalog,
        versions: &[(Table, EncodedTable)],
    ) -> Result<Transacted> {
        let mut file_names = Vec::new();
        let mut sizes = Vec::new();
        let mut moves = Vec::new();
        for (base, after) in versions {
            let (written, file_name) = write_metadata_file(base, after)?;
            sizes.push(written.json.len());
            moves.push(Move {
                table: &base.name,
                from: base.pointer.as_deref(),
                to: after.table.uri(&file_name),
            });
            file_names.push(file_name);
        }
        if catalog.swap_all(&moves)? {
            for ((base, after), size) in versions.iter().zip(sizes) {
                after.table.delete_superseded_metadata(base, size);
            }
            return Ok(Transacted::Committed);
        }
        for ((_, after), file_name) in versions.iter().zip(file_names) {
            after.table.files.delete([file_name])?;
        }
        Ok(Transacted::Conflict)
    }
}

/// Writes the metadata of a table's next version, and returns that version with the file's name.
fn write_metadata_file(base: &Table, encoded: &EncodedTable) -> Result<(CachedMetadata, String)> {
    let after = &encoded.table;
    let json = encoded.json.get().as_bytes().to_vec();

    // A repair goes on from an earlier version than the catalog has, or from one that the
    // catalog has lost.
    let version = match base.version_number().max(after.version_number()) {
        Some(newest) => newest + 1,
        None => 0,
    };
    let file_name = new_metadata_file_name(version);
    let pointer = after.uri(&file_name);

    // The iceberg crate can write metadata that it then refuses to load, so the text is parsed
    // before it is stored.
    let after = after.parse_version(&json, Some(pointer.clone()))?;
    after.files.write(&file_name, &json)?;
    Ok((CachedMetadata { table: after, json }, file_name))
}

impl Table {
    pub(crate) fn encode(self) -> Result<EncodedTable> {
        let json = serde_json::value::to_raw_value(&*self.metadata)
            .or_fault(format_args!("cannot change {}", self.name))?;
        Ok(EncodedTable { table: self, json })
    }

    /// Returns the table as it would be after these updates. Nothing is committed.
    pub(crate) fn apply(&self, updates: Vec<TableUpdate>) -> Result<Self> {
        let mut refs = BTreeMap::clone(&self.refs);
        for update in &updates {
            match update {
                TableUpdate::SetSnapshotRef {
                    ref_name,
                    reference,
                } => {
                    refs.insert(ref_name.clone(), reference.clone());
                }
                TableUpdate::RemoveSnapshotRef { ref_name } => {
                    refs.remove(ref_name);
                }
                _ => {}
            }
        }

        let (metadata, changes) = self
            .metadata_after(updates)
            .or_fault(format_args!("cannot change {}", self.name))?;
        let changes = self.changes.iter().cloned().chain(changes).collect();
        refs.retain(|_, reference| metadata.snapshot_by_id(reference.snapshot_id).is_some());
        Ok(Self {
            metadata: metadata.into(),
            refs: refs.into(),
            changes,
            ..self.clone()
        })
    }

    /// Returns the metadata after these updates, and those of the updates that changed something.
    pub(crate) fn metadata_after(
        &self,
        updates: Vec<TableUpdate>,
    ) -> iceberg::Result<(TableMetadata, Vec<TableUpdate>)> {
        // One commit may apply updates several times, and the log must name the previous metadata
        // file only once.
        let last_logged = self
            .metadata
            .metadata_log()
            .last()
            .map(|entry| &entry.metadata_file);
        let file_to_log = if last_logged == self.pointer.as_ref() {
            None
        } else {
            self.pointer.clone()
        };
        let mut builder = TableMetadata::clone(&self.metadata).into_builder(file_to_log);

        // The iceberg crate dates a change by the snapshot that it adds, or else by its own reading
        // of the clock. A snapshot that is added and removed at once gives it our time.
        let adds_snapshot = updates
            .iter()
            .any(|update| matches!(update, TableUpdate::AddSnapshot { .. }));
        let timestamp_updates = if adds_snapshot {
            Vec::new()
        } else {
            self.timestamp_updates()
        };
        let timestamp_update_count = timestamp_updates.len();

        for update in timestamp_updates.into_iter().chain(updates) {
            builder = update.apply(builder)?;
        }
        let TableMetadataBuildResult {
            metadata, changes, ..
        } = builder.build()?;
        Ok((
            metadata,
            changes.into_iter().skip(timestamp_update_count).collect(),
        ))
    }

    /// Returns the version number in the name of the table's metadata file.
    pub(crate) fn version_number(&self) -> Option<u64> {
        parse_version_number(self.pointer.as_deref()?)
    }
}

/// Returns the error for damage that `table repair` can undo.
pub fn needs_repair(name: &TableName, problem: impl Into<String>) -> Error {
    Error::refused(problem).hint(format!(
        "`icelock table repair {name} --key KEY --reason TEXT` shows what happened, and \
             asks to undo it"
    ))
}

pub(crate) fn missing_table_error(name: &TableName) -> Error {
    needs_repair(
        name,
        format!("the table {name} is missing from the catalog"),
    )
}

/// Returns a new, unique name for a metadata file with this version number.
pub(crate) fn new_metadata_file_name(version: u64) -> String {
    format!(
        "metadata/{version:05}-{}.metadata.json",
        uuid::Uuid::new_v4()
    )
}

/// Returns the version number of a metadata file that is named like `00012-UUID.metadata.json` or
/// `v12.metadata.json`.
pub(crate) fn parse_version_number(path: &str) -> Option<u64> {
    let file_name = Path::new(path).file_name()?.to_str()?;
    let digits = file_name.trim_start_matches('v').split(['-', '.']).next()?;
    digits.parse::<u32>().ok().map(u64::from)
}
