//! The places that another engine's table may not lead a reader to.
//!
//! Whoever can write to the catalog can make a table whose manifests name any file. Read under that
//! table's label, this would give away a staged delivery, a classified column, the vault or a
//! backup.

use icelock_base::{Error, Result};
use icelock_site::TableName;
use icelock_store::Store;

use crate::table::local_path;
use crate::{Lakehouse, Table};

/// The files of icelock's tables, the vault, and every local file outside the warehouse.
pub struct OffLimits {
    warehouse: Store,
    /// The vault, and the location of each table that icelock keeps.
    stores: Vec<Store>,
}

impl Lakehouse {
    /// `managed` are the tables that icelock keeps.
    pub fn off_limits<'t>(
        &self,
        managed: impl IntoIterator<Item = &'t TableName>,
    ) -> Result<OffLimits> {
        let mut stores = vec![self.layout.vault()];
        for name in managed {
            stores.push(self.files_of(name));
            if self.is_rest() {
                stores.extend(self.find(name)?.map(|table| table.files));
            }
        }
        Ok(OffLimits {
            warehouse: self.layout.warehouse(),
            stores,
        })
    }
}

impl OffLimits {
    /// Fails if a snapshot of another engine's table has a file that is off limits.
    pub fn require_none_in(&self, table: &Table, snapshot: Option<i64>) -> Result<()> {
        let files = table.live_files(snapshot)?;
        if !files.iter().any(|file| self.covers(file.uri())) {
            return Ok(());
        }
        Err(Error::refused(format!(
            "{} names files that belong to one of icelock's tables, or lie outside the warehouse",
            table.name
        ))
        .hint("have the other engine copy the rows into files of its own, in the warehouse"))
    }

    pub(crate) fn covers(&self, uri: &str) -> bool {
        if let Some((scheme, key)) = uri.split_once("://")
            && scheme != "file"
        {
            let is_indirect = key.split('/').any(|part| matches!(part, "" | "." | ".."));
            let uri = format!("s3://{key}");
            let is_within = |store: &Store| uri.starts_with(&format!("{store}/"));
            return is_indirect || self.stores.iter().any(is_within);
        }

        // A file that is not there gives nothing away, and whoever reads it says that it is
        // missing.
        let Ok(path) = local_path(uri).canonicalize() else {
            return false;
        };
        let is_within = |folder: &std::path::Path| {
            folder
                .canonicalize()
                .is_ok_and(|folder| path.starts_with(folder))
        };
        let is_in_store = |store: &Store| store.folder().is_some_and(is_within);
        self.stores.iter().any(is_in_store) || !is_in_store(&self.warehouse)
    }
}
