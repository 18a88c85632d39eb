//! What a site's administrator does: setting up, backup and restore, maintenance, health, and
//! forwarding the ledger.
//!
//! This crate may touch all of a site's storage, its backups, and the servers that `[monitoring]`
//! names. It may move main only by compaction, which keeps the rows as they are, and it never
//! decides a request. Each module is one task, and can be read by itself.

pub mod backup;
pub mod clock;
pub mod declare;
pub mod doctor;
pub mod forward;
pub mod health;
pub mod init;
pub mod maintain;
pub mod moving;
pub mod reconcile;
pub mod restore;
pub mod rotate;
