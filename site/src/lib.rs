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
mod vault;
pub mod yaml;

pub use agents::{Agent, Tool};
pub use config::{Destination, Feed, Inbox, Inspection, Quorum, Site};
pub use console::{Console, Oidc, Tls};
pub use init::init;
pub use layout::Layout;
pub use limits::{Exports, FileFormat, Limits};
pub use lock::Lock;
pub use sources::{Source, read_rules};
pub use table::{PartitionField, TableName, Transform};
pub use vault::Vault;
