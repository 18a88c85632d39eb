//! Keeping a site for years: holds, maintenance, backups, restoring, moving to servers, and a new key.

mod backup;
mod clock;
mod holds;
mod maintain;
mod moving;
mod reconcile;
mod restore;
mod rotate;

pub use self::backup::{BackedUp, VerifiedBackup};
pub use self::holds::{HoldBody, HoldView};
pub use self::moving::Moved;
pub use self::reconcile::Reconciliation;
pub use self::restore::{RestoreOptions, Restored};
pub use self::rotate::Rotated;
