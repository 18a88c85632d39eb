//! Copies the catalog for a backup or a move, and finds tables in such a copy.

use std::collections::BTreeMap;

use icelock_base::Result;
use icelock_site::{Layout, TableName};
use icelock_store::{Address, Store};

use crate::catalog::{Catalog, SqlCatalog};
use crate::{Lakehouse, Table};

impl Lakehouse {
    /// Copies the catalog into a new SQL catalog. Nothing is copied from a REST catalog, or from
    /// one that is lost.
    pub fn copy_catalog_to(&self, address: Address) -> Result<()> {
        self.create_catalog_copy(address)?;
        Ok(())
    }

    /// Copies the catalog into the embedded site `to`. Each of `replacements` takes the place of
    /// what the catalog has under its name, and `None` leaves that table out.
    pub fn back_up_catalog(
        &self,
        to: &Layout,
        replacements: &BTreeMap<TableName, Option<Table>>,
    ) -> Result<()> {
        let copy = self.create_catalog_copy(to.catalog())?;
        for (name, table) in replacements {
            copy.remove(name)?;
            if let Some(table) = table {
                let pointer = table.write_metadata_to(&table_folder(&to.warehouse(), name))?;
                copy.swap(name, None, &pointer)?;
            }
        }
        Ok(())
    }

    /// Finds a table of a site that was copied here. Its metadata still names the place that it
    /// came from.
    pub fn find_copied(&self, name: &TableName) -> Result<Option<Table>> {
        let Catalog::Sql(catalog) = &*self.catalog else {
            return Ok(None);
        };
        self.find_copied_in(catalog, name, &[self.files_of(name)])
    }

    /// Finds a table in a backup. `shared` is the backup's shared copy of the table's folder, which
    /// has its files.
    pub fn find_backed_up(&self, name: &TableName, shared: &Store) -> Result<Option<Table>> {
        let Catalog::Sql(catalog) = &*self.catalog else {
            return Ok(None);
        };
        self.find_copied_in(catalog, name, &[shared.clone(), self.files_of(name)])
    }

    /// Looks for a table's metadata file in each of `folders`. The table reads its other files from
    /// the first of them.
    fn find_copied_in(
        &self,
        catalog: &SqlCatalog,
        name: &TableName,
        folders: &[Store],
    ) -> Result<Option<Table>> {
        let Some(pointer) = catalog.pointer(name)? else {
            return Ok(None);
        };
        let file = format!(
            "metadata/{}",
            pointer.rsplit('/').next().unwrap_or_default()
        );
        for folder in folders {
            if let Some(json) = folder.find(&file)? {
                let table = Table::parse(
                    name,
                    &json,
                    Some(pointer),
                    |_| Ok(folders[0].clone()),
                    &self.runtime,
                )?;
                return Ok(Some(table));
            }
        }
        Ok(None)
    }

    fn create_catalog_copy(&self, address: Address) -> Result<SqlCatalog> {
        let copy = SqlCatalog::create(address)?;
        if let Catalog::Sql(catalog) = &*self.catalog
            && !catalog.is_lost()?
        {
            catalog.copy_to(&copy)?;
        }
        Ok(copy)
    }
}

/// Returns a table's folder in a warehouse.
pub fn table_folder(warehouse: &Store, name: &TableName) -> Store {
    warehouse.under(name.namespace()).under(name.name())
}
