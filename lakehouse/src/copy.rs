//! The catalog and the warehouse, as a backup or a move takes them.

use icelock_site::TableName;
use icelock_store::{Address, Store};
use icelock_trust::{Context, Result};

use crate::Lakehouse;
use crate::catalog::{Catalog, SqlCatalog};
use crate::commit::version_name;

impl Lakehouse {
    /// Where the tables' files are, each place with the folder that it would have in a warehouse.
    pub fn places(&self, ours: &[TableName]) -> Result<Vec<(String, Store)>> {
        if !self.is_rest() {
            return Ok(vec![(String::new(), self.layout.warehouse())]);
        }
        ours.iter()
            .filter_map(|name| self.find(name).map(|table| Some((folder(name), table?.files))).transpose())
            .collect()
    }

    /// Into an SQL catalog. Of a REST catalog only `ours` are taken, and their metadata is written into `warehouse`.
    pub fn copy_catalog_to(&self, address: Address, ours: &[TableName], warehouse: &Store) -> Result<()> {
        let copy = SqlCatalog::create(address)?;
        if let Catalog::Sql(catalog) = &*self.catalog {
            return catalog.copy_to(&copy);
        }
        for name in ours {
            let (Some(table), file) = (self.find(name)?, version_name(0)) else { continue };
            warehouse
                .under(&folder(name))
                .write(&file, &serde_json::to_vec(&*table.metadata).or_fault("cannot encode a table's metadata")?)?;
            copy.swap(name, None, &table.uri(&file))?;
        }
        Ok(())
    }
}

fn folder(name: &TableName) -> String {
    format!("{}/{}", name.namespace(), name.name())
}
