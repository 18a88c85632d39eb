use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use iceberg::TableUpdate;
use iceberg::spec::TableMetadata;
use icelock_site::{Layout, TableName, durable};
use icelock_trust::{Context, Error, Result};
use tokio::runtime::Handle;

use crate::catalog::Catalog;
use crate::table::{local_path, location_of};
use crate::{Design, Table};

const ATTEMPTS: u32 = 50;

/// A site's catalog and warehouse. Its methods block, so a server calls them from a blocking thread.
pub struct Lakehouse {
    catalog: Catalog,
    pub(crate) layout: Layout,
    runtime: Handle,
}

/// Losing a race is an ordinary outcome of a commit.
pub(crate) enum Attempt<T> {
    Done(T),
    Conflict,
}

impl Lakehouse {
    /// Opens the catalog, creating it if the site has none.
    pub fn create(layout: &Layout, runtime: Handle) -> Result<Self> {
        Self::connect(layout, runtime, true)
    }

    pub fn open(layout: &Layout, runtime: Handle) -> Result<Self> {
        Self::connect(layout, runtime, false)
    }

    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    pub fn find(&self, name: &TableName) -> Result<Option<Table>> {
        self.find_at(name, |pointer| {
            // Iceberg stores absolute paths, so a copied site would go on writing into the original.
            if local_path(pointer).starts_with(self.folder_of(name)) {
                return Ok(local_path(pointer).to_owned());
            }
            Err(Error::invalid(format!("the catalog has {name} at {pointer}, outside this site's warehouse"))
                .hint("put the site back at its old path; `icelock backup` and `icelock restore` then move it"))
        })
    }

    /// For reading only, so it may lie outside the warehouse, as another engine's may.
    pub fn find_anywhere(&self, name: &TableName) -> Result<Option<Table>> {
        self.find_at(name, |pointer| Ok(local_path(pointer).to_owned()))
    }

    pub(crate) fn find_at(&self, name: &TableName, locate: impl Fn(&str) -> Result<PathBuf>) -> Result<Option<Table>> {
        loop {
            let Some(pointer) = self.pointer(name)? else { return Ok(None) };
            match fs_err::read(locate(&pointer)?) {
                // A purge deletes the last version but one at once.
                Err(_) if self.pointer(name)?.as_ref() != Some(&pointer) => {}
                read => return Table::parse(name, &read?, Some(pointer), &self.runtime).map(Some),
            }
        }
    }

    pub(crate) fn pointer(&self, name: &TableName) -> Result<Option<String>> {
        self.runtime.block_on(self.catalog.pointer(name))
    }

    /// All in the catalog, those of other engines too.
    pub fn names(&self) -> Result<Vec<TableName>> {
        Ok(self.runtime.block_on(self.catalog.tables())?.iter().flat_map(|name| name.parse()).collect())
    }

    /// Writes the catalog as it is at one moment to a file that does not exist.
    pub fn copy_catalog_to(&self, path: &Path) -> Result<()> {
        self.runtime.block_on(self.catalog.copy_to(path))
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
                Ok(Table { pointer, ..design.draft(name, &self.folder_of(name), &self.runtime)? })
            }
        }
    }

    pub(crate) fn folder_of(&self, name: &TableName) -> PathBuf {
        self.layout.warehouse().join(name.namespace()).join(name.name())
    }

    /// The one way in which a table changes. After an error the outcome is unknown, and no file may be deleted.
    pub(crate) fn swap(&self, base: &Table, after: Table) -> Result<Attempt<Table>> {
        let failed = format!("cannot change {}", base.name);
        let json = serde_json::to_vec(&*after.metadata).or_fault(&failed)?;
        let version = base.pointer.as_deref().and_then(version_of).map_or(0, |version| version + 1);
        let path = after.path(&format!("metadata/{version:05}-{}.metadata.json", uuid::Uuid::new_v4()));
        let location = location_of(&path)?;
        // The crate can write metadata that it then refuses to load.
        let after = Table::parse(&base.name, &json, Some(location.clone()), &self.runtime)?;
        durable::create_folder(durable::parent(&path))?;
        durable::write(&path, &json)?;
        if self.runtime.block_on(self.catalog.swap(&base.name, base.pointer.as_deref(), &location))? {
            return Ok(Attempt::Done(after));
        }
        fs_err::remove_file(&path)?;
        Ok(Attempt::Conflict)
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

    fn connect(layout: &Layout, runtime: Handle, create: bool) -> Result<Self> {
        let catalog = runtime.block_on(Catalog::open(&layout.catalog(), create))?;
        Ok(Self { catalog, layout: layout.clone(), runtime })
    }
}

impl Table {
    /// As it would be after these updates.
    pub(crate) fn apply(&self, updates: Vec<TableUpdate>) -> Result<Self> {
        let behind = self.metadata.last_updated_ms() - chrono::Utc::now().timestamp_millis();
        if behind > 0 {
            return Err(Error::fault(format!(
                "this machine's clock is {} s behind the last change to {}",
                behind / 1000 + 1,
                self.name
            ))
            .hint(
                "set the clock right, or wait: a commit dated before its predecessor would make the table unreadable",
            ));
        }
        let (failed, mut refs) = (format!("cannot change {}", self.name), BTreeMap::clone(&self.refs));
        for update in &updates {
            match update {
                TableUpdate::SetSnapshotRef { ref_name, reference } => {
                    _ = refs.insert(ref_name.clone(), reference.clone())
                }
                TableUpdate::RemoveSnapshotRef { ref_name } => _ = refs.remove(ref_name),
                _ => {}
            }
        }
        let is_logged = self.metadata.metadata_log().last().map(|last| &last.metadata_file) == self.pointer.as_ref();
        let builder = TableMetadata::clone(&self.metadata).into_builder(self.pointer.clone().filter(|_| !is_logged));
        let builder =
            updates.into_iter().try_fold(builder, |builder, update| update.apply(builder)).or_fault(&failed)?;
        let metadata = builder.build().or_fault(&failed)?.metadata;
        refs.retain(|_, reference| metadata.snapshot_by_id(reference.snapshot_id).is_some());
        Ok(Self { metadata: metadata.into(), refs: refs.into(), ..self.clone() })
    }
}

pub(crate) fn missing(name: &TableName) -> Error {
    Error::fault(format!("the table {name} is missing from the catalog"))
        .hint("run `icelock audit verify`, and restore state/catalog.db from a backup")
}

pub(crate) fn version_of(pointer: &str) -> Option<u64> {
    Path::new(pointer).file_name()?.to_str()?.split('-').next()?.parse::<u32>().ok().map(u64::from)
}
