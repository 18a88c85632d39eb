use std::path::{Path, PathBuf};
use std::time::Duration;

use iceberg::spec::TableMetadata;
use iceberg::{TableRequirement, TableUpdate};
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
    warehouse: PathBuf,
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
        let Some(pointer) = self.runtime.block_on(self.catalog.pointer(name))? else { return Ok(None) };
        // Iceberg stores absolute paths, so a copied site would go on writing into the original.
        if !local_path(&pointer).starts_with(self.folder_of(name)) {
            return Err(Error::invalid(format!("the catalog has {name} at {pointer}, outside this site's warehouse"))
                .hint("a site cannot be moved or copied to another path: put it back, or mount it at its old path"));
        }
        let metadata = fs_err::read(local_path(&pointer))?;
        Table::parse(name, &metadata, pointer, &self.runtime).map(Some)
    }

    /// For reading only, so it may lie outside the warehouse, as another engine's may.
    pub fn find_anywhere(&self, name: &TableName) -> Result<Option<Table>> {
        let read = |pointer: String| Table::parse(name, &fs_err::read(local_path(&pointer))?, pointer, &self.runtime);
        self.runtime.block_on(self.catalog.pointer(name))?.map(read).transpose()
    }

    pub fn load(&self, name: &TableName) -> Result<Table> {
        self.find(name)?.ok_or_else(|| {
            Error::fault(format!("the table {name} is missing from the catalog"))
                .hint("run `icelock audit verify`, and restore state/catalog.db from a backup")
        })
    }

    /// The table as it is or, before its first delivery, as it will be. It enters the catalog with its first
    /// branch, so a delivery that is quarantined leaves no table behind.
    pub fn find_or_draft(&self, name: &TableName, design: &Design) -> Result<Table> {
        match self.find(name)? {
            // A table whose deliveries were all rejected holds nothing, so a corrected contract may replace it.
            Some(table) if table.metadata.snapshots().len() == 0 && design.require_match(&table).is_err() => {
                Ok(Table { pointer: table.pointer, ..design.draft(name, &self.folder_of(name), &self.runtime)? })
            }
            Some(table) => design.require_match(&table).map(|()| table),
            None => design.draft(name, &self.folder_of(name), &self.runtime),
        }
    }

    pub(crate) fn folder_of(&self, name: &TableName) -> PathBuf {
        self.warehouse.join(name.namespace()).join(name.name())
    }

    /// The one way in which a table changes. After an error the outcome is unknown, and no file may be deleted.
    pub(crate) fn commit(
        &self,
        base: &Table,
        requirements: &[TableRequirement],
        updates: Vec<TableUpdate>,
    ) -> Result<Attempt<()>> {
        if requirements.iter().any(|requirement| requirement.check(Some(&base.metadata)).is_err()) {
            return Ok(Attempt::Conflict);
        }
        let behind = base.metadata.last_updated_ms() - chrono::Utc::now().timestamp_millis();
        if behind > 0 {
            return Err(Error::fault(format!(
                "this machine's clock is {} s behind the last change to {}",
                behind / 1000 + 1,
                base.name
            ))
            .hint(
                "set the clock right, or wait: a commit dated before its predecessor would make the table unreadable",
            ));
        }
        let failed = format!("cannot change {}", base.name);
        let builder = TableMetadata::clone(&base.metadata).into_builder(base.pointer.clone());
        let builder =
            updates.into_iter().try_fold(builder, |builder, update| update.apply(builder)).or_fault(&failed)?;
        let json = serde_json::to_vec(&builder.build().or_fault(&failed)?.metadata).or_fault(&failed)?;
        // The crate can write metadata that it then refuses to load.
        serde_json::from_slice::<TableMetadata>(&json).or_fault(&failed)?;

        let version = base.pointer.as_deref().and_then(version_of).map_or(0, |version| version + 1);
        let path = base.path(&format!("metadata/{version:05}-{}.metadata.json", uuid::Uuid::new_v4()));
        durable::create_folder(durable::parent(&path))?;
        durable::write(&path, &json)?;
        if self.runtime.block_on(self.catalog.swap(&base.name, base.pointer.as_deref(), &location_of(&path)?))? {
            return Ok(Attempt::Done(()));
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
        Ok(Self { catalog, warehouse: layout.warehouse(), runtime })
    }
}

fn version_of(pointer: &str) -> Option<u64> {
    Path::new(pointer).file_name()?.to_str()?.split('-').next()?.parse::<u32>().ok().map(u64::from)
}
