//! A site: its typed configuration, its folders, and the vault.

mod access;
mod agents;
mod clock;
mod config;
mod config_reader;
mod console;
mod init;
mod layout;
mod limits;
mod monitoring;
mod people;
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
pub use config::{Destination, Feed, Inbox, Inspection, Mode, Quorum, Site};
pub use console::{Console, Oidc, Tls};
pub use icelock_store::{Lock, durable, failpoint};
pub use init::init;
pub use layout::{Layout, SETTINGS, SITE_PUBLIC_KEY};
pub use limits::{Exports, FileFormat, Limits};
pub use monitoring::{Monitoring, Syslog};
pub use sources::{Source, read_rules};
pub use storage::{Access, CatalogAuth, RestSettings, Storage, TrinoSettings, without_storage};
pub use table::{PartitionField, TableName, Transform};
pub use upkeep::{Maintenance, Review};
pub use vault::{LocalCopy, Vault};
