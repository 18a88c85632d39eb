//! The catalog, as a backup or a move takes it.

use std::collections::BTreeMap;

use icelock_base::Result;
use icelock_site::{Layout, TableName};
use icelock_store::{Address, Store};

use crate::catalog::{Catalog, SqlCatalog};
use crate::{Lakehouse, Table};

impl Lakehouse {
    /// Into an SQL catalog. Of a REST catalog nothing is taken, and of a lost one there is nothing to take.
    pub fn copy_catalog_to(&self, address: Address) -> Result<()> {
        self.catalog_copied_to(address).map(drop)
    }

    /// The same into an embedded site, with `ours` in place of what the catalog has under their names.
    pub fn back_up_catalog(&self, to: &Layout, ours: &BTreeMap<TableName, Option<Table>>) -> Result<()> {
        let copy = self.catalog_copied_to(to.catalog())?;
        for (name, table) in ours {
            copy.remove(name)?;
            if let Some(table) = table {
                copy.swap(name, None, &table.write_metadata_to(&folder_in(&to.warehouse(), name))?)?;
            }
        }
        Ok(())
    }

    /// A table of a site that was copied here, so that its metadata still names the place that it came from.
    pub fn find_copied(&self, name: &TableName) -> Result<Option<Table>> {
        let Catalog::Sql(catalog) = &*self.catalog else { return Ok(None) };
        self.find_copied_in(catalog, name, &[self.files_of(name)])
    }

    /// The same in a backup, whose `shared` copy of the table's folder has its files.
    pub fn find_backed_up(&self, name: &TableName, shared: &Store) -> Result<Option<Table>> {
        let Catalog::Sql(catalog) = &*self.catalog else { return Ok(None) };
        self.find_copied_in(catalog, name, &[shared.clone(), self.files_of(name)])
    }

    fn find_copied_in(&self, catalog: &SqlCatalog, name: &TableName, folders: &[Store]) -> Result<Option<Table>> {
        let Some(pointer) = catalog.pointer(name)? else { return Ok(None) };
        let file = format!("metadata/{}", pointer.rsplit('/').next().unwrap_or_default());
        for folder in folders {
            if let Some(json) = folder.find(&file)? {
                return Table::parse(name, &json, Some(pointer), |_| Ok(folders[0].clone()), &self.runtime).map(Some);
            }
        }
        Ok(None)
    }

    fn catalog_copied_to(&self, address: Address) -> Result<SqlCatalog> {
        let copy = SqlCatalog::create(address)?;
        if let Catalog::Sql(catalog) = &*self.catalog
            && !catalog.is_lost()?
        {
            catalog.copy_to(&copy)?;
        }
        Ok(copy)
    }
}

/// Where a warehouse has a table.
pub fn folder_in(warehouse: &Store, name: &TableName) -> Store {
    warehouse.under(name.namespace()).under(name.name())
}
