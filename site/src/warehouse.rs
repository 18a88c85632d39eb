//! Who else on this machine may read the warehouse. It has unapproved rows and classified columns, all unmasked.

use std::path::PathBuf;

use icelock_store::private;
use icelock_trust::{Error, Result};

use crate::Site;

impl Site {
    /// Closes it to every other account, but for the members of `warehouse_group`.
    pub fn close_warehouse(&self) -> Result<()> {
        // A group that this machine does not know gets nothing.
        let group = self.warehouse_group_id().ok().flatten();
        for path in self.read_by_engines() {
            private::close(&path, group).map_err(|cause| {
                cause
                    .at("cannot close the warehouse to other accounts")
                    .hint(format!("have the account that runs icelock own {}, or run `chmod go= {0}`", path.display()))
            })?;
        }
        Ok(())
    }

    /// Lets the members of `warehouse_group` read it, if there is one.
    pub fn share_warehouse(&self) -> Result<()> {
        let Some(group) = self.warehouse_group_id()? else { return Ok(()) };
        for path in self.read_by_engines() {
            private::open_to(&path, group).map_err(|cause| {
                cause.hint("make the account that runs icelock a member of `warehouse_group`, and run `icelock init`")
            })?;
        }
        Ok(())
    }

    fn warehouse_group_id(&self) -> Result<Option<u32>> {
        let Some(name) = &self.warehouse_group else { return Ok(None) };
        match name.parse().ok().or_else(|| Some(uzers::get_group_by_name(name)?.gid())) {
            Some(id) => Ok(Some(id)),
            None => Err(Error::invalid(format!("icelock.toml: this machine has no group {name:?}"))
                .hint("create it, or give its number as `warehouse_group` under [storage]")),
        }
    }

    fn read_by_engines(&self) -> impl Iterator<Item = PathBuf> {
        ["warehouse", "catalog.db"].map(|name| self.layout.state().join(name)).into_iter().filter(|path| path.exists())
    }
}
