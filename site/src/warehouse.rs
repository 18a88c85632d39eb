//! Controls which other accounts on this machine may read the warehouse. It holds unapproved rows
//! and classified columns, all unmasked.

use std::path::PathBuf;

use icelock_base::{Error, Result};
use icelock_store::permissions;

use crate::Site;

impl Site {
    /// Closes the warehouse to every other account, except for the members of `warehouse_group`.
    pub fn close_warehouse(&self) -> Result<()> {
        // A group that this machine does not know gets nothing.
        let group = self.warehouse_group_id().ok().flatten();
        for path in self.paths_read_by_engines() {
            permissions::close_to_others(&path, group).map_err(|cause| {
                cause
                    .at("cannot close the warehouse to other accounts")
                    .hint(format!(
                        "have the account that runs icelock own {}, or run `chmod go= {0}`",
                        path.display()
                    ))
            })?;
        }
        Ok(())
    }

    /// Lets the members of `warehouse_group` read the warehouse, if that setting is given.
    pub fn share_warehouse(&self) -> Result<()> {
        let Some(group) = self.warehouse_group_id()? else {
            return Ok(());
        };
        for path in self.paths_read_by_engines() {
            permissions::share_with_group(&path, group).map_err(|cause| {
                cause.hint(
                    "make the account that runs icelock a member of `warehouse_group`, and \
                     run `icelock init`",
                )
            })?;
        }
        Ok(())
    }

    /// Returns the id of `warehouse_group`, which may be written as a number or as a name.
    fn warehouse_group_id(&self) -> Result<Option<u32>> {
        let Some(name) = &self.warehouse_group else {
            return Ok(None);
        };
        if let Ok(id) = name.parse::<u32>() {
            return Ok(Some(id));
        }
        match uzers::get_group_by_name(name) {
            Some(group) => Ok(Some(group.gid())),
            None => Err(Error::invalid(format!(
                "icelock.toml: this machine has no group {name:?}"
            ))
            .hint("create it, or give its number as `warehouse_group` under [storage]")),
        }
    }

    fn paths_read_by_engines(&self) -> impl Iterator<Item = PathBuf> {
        let paths = ["warehouse", "catalog.db"].map(|name| self.layout.state().join(name));
        paths.into_iter().filter(|path| path.exists())
    }
}
