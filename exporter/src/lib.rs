//! The way out: from a request for declared metrics to frozen bytes, and from their approval to a signed release.
//!
//! Each step returns a value that only it can construct and that the next step demands:
//! `Permitted`, `Protected`, and the ledger's `Approved`.

mod document;
mod filter;
mod freeze;
mod metrics;
mod permit;
mod protect;
mod query;
mod release;
mod sheet;

use std::collections::BTreeMap;

use icelock_lakehouse::Lakehouse;
use icelock_ledger::Ledger;
use icelock_site::{Site, TableName, Vault};
use icelock_trust::{Label, Monitor};

pub use document::Document;
pub use filter::Filter;
pub use freeze::Question;
pub use metrics::Metrics;
pub use permit::{Ask, Permitted};
pub use sheet::Sheet;

/// The parts of a site that the way out works with.
#[derive(Clone, Copy)]
pub struct Exporter<'a> {
    pub site: &'a Site,
    pub metrics: &'a Metrics,
    /// The label of each classified column, for each table that a feed fills.
    pub classified: &'a BTreeMap<TableName, BTreeMap<String, Label>>,
    pub ledger: &'a Ledger,
    pub lakehouse: &'a Lakehouse,
    pub vault: &'a Vault,
    pub monitor: &'a Monitor,
}
