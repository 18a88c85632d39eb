//! Describes a site: what its configuration says, and where each of its files and databases is.
//!
//! The crate reads `icelock.toml` and the files that it names into typed values, creates and tidies
//! the site's folders, and keeps the site's key, the vault of original files and the site's own
//! count of time. It may touch the site's folder, the inbox and destination folders that the
//! configuration names, the vault (which may be in S3), the locks, and the machine's boot id,
//! uptime and groups. Of our crates, it uses only `icelock-base`, `icelock-store` and
//! `icelock-trust`.
//!
//! It must not read or write the ledger, the catalog or the rows of a table, parse delivered files,
//! or decide whether a request or an edit is allowed. It only tells the crates above it where those
//! things are and what is configured.
//!
//! Start with [`Site`] in `config.rs`, which is the configuration, and [`Layout`] in `layout.rs`,
//! which has the paths. Then follow [`Site::load`] in `config_reader.rs`, which turns the raw
//! values of `settings_file.rs` into a `Site`.

mod access;
mod agents;
pub mod backup;
mod clock;
mod config;
mod config_reader;
mod console;
mod decryption;
mod feed;
mod file_type;
mod init;
mod layout;
mod limits;
mod monitoring;
mod people;
mod readers;
mod settings_file;
mod sources;
mod storage;
mod table;
mod upkeep;
mod vault;
mod warehouse;
pub mod yaml;

pub use access::EditedAccess;
pub use agents::{Agent, Tool};
pub use clock::{Clock, Time};
pub use config::{Destination, Inbox, Inspection, Quorum, Site};
pub use console::{Console, Oidc, Tls};
pub use decryption::Decryption;
pub use feed::{
    Companion, Feed, FeedTable, FileFeed, Mode, NameFacts, NamePattern, RejectionLimit,
};
pub use file_type::FileType;
pub use icelock_store::{Lock, LockName, durable, failpoint};
pub use init::create_feed_folder;
pub use init::init;
pub use layout::{Layout, SETTINGS, SITE_PUBLIC_KEY};
pub use limits::{Exports, FileFormat, Limits};
pub use monitoring::{Monitoring, Syslog};
pub use readers::{ReaderList, Reading};
pub use sources::{Source, read_rules};
pub use storage::{Access, CatalogAuth, RestSettings, Storage, TrinoSettings, without_storage};
pub use table::{PartitionField, TableName, Transform};
pub use upkeep::{Maintenance, Review};
pub use vault::{HashedCopy, LocalCopy, Vault};
