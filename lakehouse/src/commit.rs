use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use iceberg::TableUpdate;
use iceberg::spec::{TableMetadata, TableMetadataBuildResult};
use icelock_base::{Context, Error, Result};
use icelock_site::{Layout, Lock, TableName, failpoint};
use icelock_store::Store;
use tokio::runtime::Handle;

use crate::catalog::{Catalog, RestCatalog, SqlCatalog};
use crate::table::{local_path, location_of};
use crate::{Design, Table};

const ATTEMPTS: u32 = 50;

/// A site's catalog and warehouse. Its methods block, so a server calls them from a blocking thread.
#[derive(Clone)]
pub struct Lakehouse {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) layout: Layout,
    pub(crate) runtime: Handle,
    /// The metadata that was last read or written, and its text. With many branches, parsing it again would be most
    /// of a small delivery's time.
    last: Arc<Mutex<Option<Parsed>>>,
}

type Parsed = (Table, Vec<u8>);

/// Losing a race is an ordinary outcome of a commit.
pub(crate) enum Attempt<T> {
    Done(T),
    Conflict,
}

impl Lakehouse {
    /// Opens the catalog, creating it if the site has none.
    pub fn create(layout: &Layout, runtime: Handle) -> Result<Self> {
        Self::connect(layout, runtime, SqlCatalog::create)
    }

    pub fn open(layout: &Layout, runtime: Handle) -> Result<Self> {
        Self::connect(layout, runtime, SqlCatalog::open)
    }

    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    pub fn is_rest(&self) -> bool {
        matches!(*self.catalog, Catalog::Rest(_))
    }

    pub fn find(&self, name: &TableName) -> Result<Option<Table>> {
        self.find_at(name, |pointer| {
            // Iceberg stores absolute paths, so a copied site would go on writing into the original.
            let inside = self.name_inside(name, pointer)?.ok_or_else(|| {
                Error::invalid(format!("the catalog has {name} at {pointer}, outside this site's warehouse"))
                    .hint("put the site back at its old path; `icelock backup` and `icelock restore` then move it")
            })?;
            self.files_of(name).find(inside)
        })
    }

    /// For reading only, so it may lie outside the warehouse, as another engine's may.
    pub fn find_anywhere(&self, name: &TableName) -> Result<Option<Table>> {
        self.find_at(name, |pointer| {
            let (folder, file) = pointer.rsplit_once('/').unwrap_or_default();
            self.store_at(folder).find(file)
        })
    }

    /// `read` gives the file that an SQL catalog points at.
    pub(crate) fn find_at(
        &self,
        name: &TableName,
        read: impl Fn(&str) -> Result<Option<Vec<u8>>>,
    ) -> Result<Option<Table>> {
        let catalog = match &*self.catalog {
            Catalog::Rest(catalog) => return catalog.load(name),
            Catalog::Sql(catalog) => catalog,
        };
        loop {
            let Some(pointer) = catalog.pointer(name)? else { return Ok(None) };
            match read(&pointer)? {
                Some(json) => return self.parse(name, json, pointer).map(Some),
                // A purge deletes the last version but one at once.
                None if catalog.pointer(name)?.as_ref() != Some(&pointer) => {}
                None => {
                    return Err(needs_repair(name, format!("the catalog has {name} at {pointer}, which is missing")));
                }
            }
        }
    }

    fn parse(&self, name: &TableName, json: Vec<u8>, pointer: String) -> Result<Table> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let is_it = |(table, text): &&(Table, _)| {
            table.name == *name && table.pointer.as_ref() == Some(&pointer) && *text == json
        };
        if let Some((table, _)) = last.as_ref().filter(is_it) {
            return Ok(Table { files: self.store_at(table.location()), ..table.clone() });
        }
        let table = Table::parse(name, &json, Some(pointer), |location| Ok(self.store_at(location)), &self.runtime)?;
        Ok(last.insert((table, json)).0.clone())
    }

    /// All in the catalog, those of other engines too.
    pub fn names(&self) -> Result<Vec<TableName>> {
        let all = match &*self.catalog {
            Catalog::Sql(catalog) => catalog.tables(),
            Catalog::Rest(catalog) => catalog.tables(),
        };
        let mut names = Vec::from_iter(all?.iter().flat_map(|name| name.parse()));
        names.sort();
        Ok(names)
    }

    /// Fails unless the catalog answers.
    pub fn ping(&self) -> Result<()> {
        match &*self.catalog {
            Catalog::Sql(catalog) => catalog.tables().map(drop),
            Catalog::Rest(catalog) => catalog.ping(),
        }
    }

    pub fn load(&self, name: &TableName) -> Result<Table> {
        self.find(name)?.ok_or_else(|| missing(name))
    }

    /// The table as it is or, before its first delivery, as it will be. It enters the catalog with its first
    /// branch, so a delivery that is quarantined leaves no table behind.
    pub fn find_or_draft(&self, name: &TableName, design: &Design) -> Result<Table> {
        match self.find(name)? {
            Some(table) if !table.is_unused() => Ok(table),
            // A table whose deliveries were all rejected holds nothing, so a corrected contract may replace it.
            unused => {
                let pointer = unused.and_then(|table| table.pointer);
                Ok(Table { pointer, ..design.draft(name, self.files_of(name), &self.runtime)? })
            }
        }
    }

    /// The same, to write files for. A REST catalog says where those go, so there the table is created now.
    pub fn find_or_create(&self, name: &TableName, design: &Design) -> Result<Table> {
        let Catalog::Rest(catalog) = &*self.catalog else { return self.find_or_draft(name, design) };
        if let Some(table) = catalog.load(name)?.filter(|table| !table.is_unused()) {
            return Ok(table);
        }
        let _turn = self.lock_unless_held(name)?;
        let fits = |table: &Table| design.evolution(table).is_ok_and(|evolution| evolution.points.is_empty());
        let table = match catalog.load(name)? {
            Some(table) if !table.is_unused() => return Ok(table),
            Some(table) if !table.is_ours() => {
                return Err(Error::fault(format!("another engine has made a table {name}"))
                    .hint("have it dropped, or give the feed another table"));
            }
            Some(table) if fits(&table) => table,
            unfit => {
                unfit.map(|_| catalog.drop_table(name)).transpose()?;
                let place = self.layout.storage().warehouse.as_ref().map(|_| self.files_of(name));
                catalog.create(&design.draft(name, self.files_of(name), &self.runtime)?, place)?
            }
        };
        // Some properties name fields by the ids that the server chose.
        match design.evolution(&table)? {
            described if described.is_empty() => Ok(table),
            evolution => {
                match self.swap(&table, table.apply(evolution.updates)?)? {
                    Attempt::Done(table) => Ok(table),
                    Attempt::Conflict => Err(Error::fault(format!("{name} changed while it was being created"))
                        .hint("run the command again")),
                }
            }
        }
    }

    /// Where the warehouse has a table. A REST catalog may have it anywhere.
    pub fn files_of(&self, name: &TableName) -> Store {
        crate::folder_in(&self.layout.warehouse(), name)
    }

    pub(crate) fn name_inside<'p>(&self, name: &TableName, pointer: &'p str) -> Result<Option<&'p str>> {
        let location = format!("{}/", location_of(&self.files_of(name))?);
        Ok(local_path(pointer)
            .to_str()
            .zip(local_path(&location).to_str())
            .and_then(|(file, folder)| file.strip_prefix(folder)))
    }

    /// The one way in which a table changes. After an error the outcome is unknown, and no file may be deleted.
    pub(crate) fn swap(&self, base: &Table, after: Table) -> Result<Attempt<Table>> {
        let catalog = match &*self.catalog {
            Catalog::Rest(catalog) => {
                self.layout.locks().confirm()?;
                return failpoint::around("committing to the REST catalog", || catalog.commit(base, &after));
            }
            Catalog::Sql(catalog) => catalog,
        };
        let json = serde_json::to_vec(&*after.metadata).or_fault(format_args!("cannot change {}", base.name))?;
        // A repair goes on from an earlier version than the catalog has, or from one that the catalog has lost.
        let versions = [&base.pointer, &after.pointer].map(|pointer| pointer.as_deref().and_then(version_of));
        let name = version_name(versions.into_iter().flatten().max().map_or(0, |version| version + 1));
        let location = after.uri(&name);
        // The crate can write metadata that it then refuses to load.
        let after = after.version(&json, Some(location.clone()))?;
        after.files.write(&name, &json)?;
        if catalog.swap(&base.name, base.pointer.as_deref(), &location)? {
            *self.last.lock().unwrap_or_else(PoisonError::into_inner) = Some((after.clone(), json));
            return Ok(Attempt::Done(after));
        }
        after.files.delete([name]).map(|()| Attempt::Conflict)
    }

    /// For a commit outside a table's turn. A swap of the pointer sees every other commit, but no REST requirement
    /// sees a snapshot expire, so there such commits wait for the table.
    pub(crate) fn guard(&self, name: &TableName) -> Result<Option<Lock>> {
        if self.is_rest() { self.lock_unless_held(name) } else { Ok(None) }
    }

    pub(crate) fn store_at(&self, location: &str) -> Store {
        self.layout.storage().bucket(location).unwrap_or_else(|| Store::Folder(local_path(location).to_owned()))
    }

    /// `attempt` must load the table and build its snapshot anew each time: a commit to any branch
    /// makes a prepared sequence number stale.
    pub(crate) fn retrying<T>(&self, name: &TableName, mut attempt: impl FnMut() -> Result<Attempt<T>>) -> Result<T> {
        for tries in 0..ATTEMPTS {
            if let Attempt::Done(outcome) = attempt()? {
                return Ok(outcome);
            }
            std::thread::sleep(Duration::from_millis(fastrand::u64(1..10 << tries.min(6))));
        }
        Err(Error::fault(format!("{name} changed under each of {ATTEMPTS} attempts to commit"))
            .hint("run the command again"))
    }

    fn connect(
        layout: &Layout,
        runtime: Handle,
        sql: fn(icelock_store::Address) -> Result<SqlCatalog>,
    ) -> Result<Self> {
        let catalog = match layout.storage().catalog.as_ref().zip(layout.storage().s3.as_ref()) {
            Some((rest, s3)) => Catalog::Rest(RestCatalog::new(rest, s3, &runtime)),
            None => Catalog::Sql(sql(layout.catalog())?),
        };
        Ok(Self { catalog: catalog.into(), layout: layout.clone(), runtime, last: Arc::default() })
    }
}

impl Table {
    /// As it would be after these updates.
    pub(crate) fn apply(&self, updates: Vec<TableUpdate>) -> Result<Self> {
        let mut refs = BTreeMap::clone(&self.refs);
        for update in &updates {
            match update {
                TableUpdate::SetSnapshotRef { ref_name, reference } => {
                    _ = refs.insert(ref_name.clone(), reference.clone())
                }
                TableUpdate::RemoveSnapshotRef { ref_name } => _ = refs.remove(ref_name),
                _ => {}
            }
        }
        let (metadata, changes) = self.metadata_after(updates).or_fault(format_args!("cannot change {}", self.name))?;
        let changes = self.changes.iter().cloned().chain(changes).collect();
        refs.retain(|_, reference| metadata.snapshot_by_id(reference.snapshot_id).is_some());
        Ok(Self { metadata: metadata.into(), refs: refs.into(), changes, ..self.clone() })
    }

    /// Also gives those of the updates that changed something.
    pub(crate) fn metadata_after(
        &self,
        updates: Vec<TableUpdate>,
    ) -> iceberg::Result<(TableMetadata, Vec<TableUpdate>)> {
        let is_logged = self.metadata.metadata_log().last().map(|last| &last.metadata_file) == self.pointer.as_ref();
        let builder = TableMetadata::clone(&self.metadata).into_builder(self.pointer.clone().filter(|_| !is_logged));
        // The crate dates a change by the snapshot that it adds, or else by its own reading of the clock. A snapshot
        // that is added and removed at once gives it our time.
        let has_time = updates.iter().any(|update| matches!(update, TableUpdate::AddSnapshot { .. }));
        let stamp = if has_time { Vec::new() } else { self.timestamp_updates() };
        let stamping = stamp.len();
        let builder = stamp.into_iter().chain(updates).try_fold(builder, |builder, update| update.apply(builder))?;
        let TableMetadataBuildResult { metadata, changes, .. } = builder.build()?;
        Ok((metadata, changes.into_iter().skip(stamping).collect()))
    }
}

/// For damage that `table repair` mends.
pub fn needs_repair(name: &TableName, problem: impl Into<String>) -> Error {
    Error::refused(problem)
        .hint(format!("`icelock table repair {name} --key KEY --reason TEXT` shows what happened, and asks to undo it"))
}

pub(crate) fn missing(name: &TableName) -> Error {
    needs_repair(name, format!("the table {name} is missing from the catalog"))
}

pub(crate) fn version_name(version: u64) -> String {
    format!("metadata/{version:05}-{}.metadata.json", uuid::Uuid::new_v4())
}

/// Of `00012-UUID.metadata.json`, or of `v12.metadata.json`.
pub(crate) fn version_of(pointer: &str) -> Option<u64> {
    Path::new(pointer)
        .file_name()?
        .to_str()?
        .trim_start_matches('v')
        .split(['-', '.'])
        .next()?
        .parse::<u32>()
        .ok()
        .map(u64::from)
}
