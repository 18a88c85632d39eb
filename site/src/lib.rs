//! A site: its typed configuration, its folders, and the vault.

mod agents;
mod config;
mod config_reader;
mod console;
pub mod durable;
mod init;
mod layout;
mod limits;
mod lock;
mod people;
mod settings_file;
mod sources;
mod table;
mod upkeep;
mod vault;
pub mod yaml;

pub use agents::{Agent, Tool};
pub use config::{Destination, Feed, Inbox, Inspection, Mode, Quorum, Site};
pub use console::{Console, Oidc, Tls};
pub use init::init;
pub use layout::{Layout, SETTINGS, SITE_PUBLIC_KEY};
pub use limits::{Exports, FileFormat, Limits};
pub use lock::Lock;
pub use sources::{Source, read_rules};
pub use table::{PartitionField, TableName, Transform};
pub use upkeep::{Maintenance, Review};
pub use vault::Vault;
