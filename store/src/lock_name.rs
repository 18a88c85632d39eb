//! Every lock that a site has, in the order in which locks must be taken.

use std::fmt;

/// The name of a lock.
///
/// A thread may only wait for a lock that comes later in this order than every lock that it holds,
/// so no two threads can wait for each other. Locks of one variant are ordered by their contents.
/// Debug builds, and so all tests, assert the order. A thread may try any lock without waiting for
/// it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum LockName {
    /// Held for each call by this agent, so that parallel calls cannot exceed its rate or its
    /// budget together.
    Agent(String),
    /// Held while a command edits `icelock.toml`.
    Settings,
    /// Held while a backup is taken.
    Backup,
    /// Held while the ledger is passed on to this follower.
    Forwarding(&'static str),
    /// Held while a change is planned and opened, so that the same change is not opened twice.
    Proposals,
    /// Held while the change with this number is decided or carried out.
    Change(u32),
    /// Held while requests are opened for deliveries, and while files are removed from the inbox.
    Intake,
    /// Held while this feed's deliveries are checked, so that its sequence numbers are admitted one
    /// at a time. `None` stands for the deliveries that belong to no feed.
    Deliveries(Option<String>),
    /// Held during the first delivery to this table, if several feeds share the table.
    FirstDelivery(String),
    /// Held while a manifest that names no feed is checked. It has the manifest's digest in hex.
    Manifest(String),
    /// Held while the record of what was released from this table is read and then added to.
    ReleaseHistory(String),
    /// Held while the delivery with this number is checked, decided or published.
    Import(u32),
    /// Held while the export with this number is decided or released.
    Export(u32),
    /// Held while this table's main, columns or holds change. It has the table's namespace and
    /// name.
    Table(String, String),
    /// Held while the folders of the feeds of files are brought up to date.
    Folders,
}

/// This is the name of the lock's file or lease. Processes of different versions must agree on it,
/// so it never changes.
impl fmt::Display for LockName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agent(name) => write!(f, "agent {name}"),
            Self::Settings => f.write_str("icelock.toml"),
            Self::Backup => f.write_str("backup"),
            Self::Forwarding(follower) => write!(f, "forwarding to {follower}"),
            Self::Proposals => f.write_str("changes"),
            Self::Change(number) => write!(f, "C-{number}"),
            Self::Intake => f.write_str("intake"),
            Self::Deliveries(feed) => {
                write!(f, "deliveries of {}", feed.as_deref().unwrap_or_default())
            }
            Self::FirstDelivery(table) => write!(f, "first delivery to {table}"),
            Self::Manifest(digest) => write!(f, "manifest {digest}"),
            Self::ReleaseHistory(table) => write!(f, "memory of {table}"),
            Self::Import(number) => write!(f, "I-{number}"),
            Self::Export(number) => write!(f, "E-{number}"),
            Self::Folders => f.write_str("folders"),
            Self::Table(namespace, name) => write!(f, "table {namespace}.{name}"),
        }
    }
}
