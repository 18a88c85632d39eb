//! Keeping a site for years: holds, maintenance, backups and restoring from them.

mod backup;
mod holds;
mod maintain;
mod reconcile;
mod restore;

pub use self::backup::BackedUp;
pub use self::holds::{HoldBody, HoldView};
pub use self::reconcile::Reconciliation;
pub use self::restore::Restored;
