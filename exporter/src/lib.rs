//! The way out: from a request for declared metrics to frozen bytes, and from their approval to a
//! signed release.
//!
//! Start with [`pipeline`], which reads from top to bottom as an export travels. This crate may
//! read tables through `lakehouse` and place holds on them, and may touch the ledger, the vault and
//! the site's key. It is the only crate that writes to a destination. It never changes a table's
//! rows, and does not decide who may approve anything.

mod aggregates;
mod bind;
mod catalogue;
mod document;
mod encode;
mod encrypt;
mod erase;
mod erase_messages;
mod filter;
mod freeze;
mod inquiry;
mod metrics;
mod period;
mod permit;
mod pin;
pub mod pipeline;
mod protect;
mod provenance;
mod question;
mod recall;
mod release;
mod repeat;
mod report;
mod revalidate;
mod run;
mod scan;
mod sheet;
mod submission;
mod table_update;
mod waiting;
mod whole_table;

use std::collections::BTreeMap;

use icelock_base::LazyMap;

pub use catalogue::MetricView;
pub use document::Document;
pub use encode::Format;
pub use encrypt::ENCRYPTED;
pub use filter::{Comparison, Filter};
use icelock_base::{Monitor, Result};
use icelock_lakehouse::{Design, Lakehouse, Sql};
use icelock_ledger::Ledger;
use icelock_site::{Site, TableName, Vault};
use icelock_trust::Label;
pub use metrics::{Dimension, Disclosure, Metric, Metrics, ReportTable, SavedReport, Schedule};
pub use period::{Period, PeriodLength};
pub use permit::{ExportParameters, Permitted, Query};
pub use pin::Freshness;
pub use protect::{ALL, Cost, Protected, Withheld};
pub use provenance::{Origin, PROVENANCE_SUFFIX, Provenance};
pub use question::{Question, ReportQuestion};
pub use report::{PastRun, ReportOrder};
pub use run::Computed;
pub use sheet::Sheet;
pub use submission::{
    ColumnHits, NOT_REMEMBERED, Screened, SubmissionBody, Upload, is_small_count,
    require_revisable, require_safe_name,
};
pub use table_update::Extent;

/// The parts of a site that the way out works with.
#[derive(Clone, Copy)]
pub struct Exporter<'a> {
    pub site: &'a Site,
    pub metrics: &'a Metrics,
    /// The label of each classified column, for each table that a feed fills.
    pub classified: &'a LazyMap<TableName, BTreeMap<String, Label>>,
    /// The design of each of those tables, and how often a delivery to it is due.
    pub designs: &'a LazyMap<TableName, (Design, Option<std::time::Duration>)>,
    pub ledger: &'a Ledger,
    pub lakehouse: &'a Lakehouse,
    pub vault: &'a Vault,
    pub monitor: &'a Monitor,
}

impl Exporter<'_> {
    /// Opens a SQL session in which no table is registered yet.
    fn sql(&self) -> Result<Sql> {
        Ok(self
            .lakehouse
            .sql(self.site.inspection.timeout, self.monitor)?
            .with_timeout_as_fault())
    }
}
