//! `icelock check` and the linting of contracts: the site's checks on content, run without a site.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use icelock_base::{Check, Monitor, Report, Result, text};
use icelock_contracts::{Contract, show_value};
use icelock_lakehouse::{Design, Sql};
use icelock_site::{FeedTable, Inspection, RejectionLimit, Source, read_rules};
use icelock_validators::{Inspector, RuleSet};
use tokio::runtime::Handle;

use super::inputs::input_files;
use crate::blocked::Blocklist;
use crate::content::{ContentChecker, DeliveryChecker, Links, require_sound_queries};

/// Runs the site's checks on content on the sender's side.
pub struct Checker<'a> {
    pub contract: &'a Source,
    /// The one object of the contract to check against. Without it, each file finds its own.
    pub object: Option<&'a str>,
    /// The folder of the scan rules. Without it, the files are not scanned.
    pub rules: Option<&'a Path>,
    pub allow_unsandboxed: bool,
    pub runtime: &'a Handle,
    pub monitor: &'a Monitor,
}

/// A function that is given one typed row, as the name of each column with its value as text.
pub type ShowRow<'a> = &'a mut dyn FnMut(Vec<(String, Option<String>)>) -> Result<()>;

/// The result of checking files before they are sent.
pub struct Precheck {
    pub report: Report,
    /// The number of rows, if they could all be read.
    pub rows: Option<u64>,
    pub sandboxed: bool,
}

impl Checker<'_> {
    /// Checks the files together, as one delivery. If `show_row` is set, it is given every row.
    pub fn check(&self, paths: &[PathBuf], mut show_row: Option<ShowRow<'_>>) -> Result<Precheck> {
        let contracts = parse_objects(self.contract, self.object)?;
        let rules = self.compile_rules()?;
        let files = input_files(paths)?;

        // The rows are written to a temporary table, so that the same queries can run as at the
        // site.
        let settings = Inspection {
            allow_unsandboxed: self.allow_unsandboxed,
            ..Inspection::default()
        };
        let scratch = private_temp_dir()?;
        let mut tables = Vec::new();
        for (position, contract) in contracts.iter().enumerate() {
            let folder = scratch.path().join(position.to_string());
            fs_err::create_dir(&folder)?;
            let mut table =
                Design::unpartitioned(contract)?.scratch_table(&folder, self.runtime)?;
            if let Ok(name) = format!("contract.{}", contract.object.to_lowercase()).parse() {
                table.name = name;
            }
            // Only the site knows which tables a delivery must have.
            let settings = FeedTable {
                is_optional: true,
                ..FeedTable::appending(table.name.clone())
            };
            tables.push((contract, table, settings));
        }
        let links = Links::default();
        let blocklist = Blocklist::default();
        let sql = |_| Sql::new(self.runtime, scratch.path(), settings.timeout, self.monitor);
        let inspector = Inspector {
            rules: rules.as_ref(),
            ..Inspector::plain(&settings, scratch.path(), self.monitor)
        };
        let checkers = tables
            .iter()
            .map(|(contract, table, settings)| ContentChecker {
                blocklist: &blocklist,
                contract,
                settings,
                table,
                links: &links,
                delivery: "check",
                folder: "check",
                inspector,
                sql: &sql,
            });
        let checker = DeliveryChecker {
            tables: checkers.collect(),
            linked: None,
            max_rejected_rows: RejectionLimit::NONE,
            stated_rows: None,
        };

        let mut report = Report::default();
        let outcome = checker.check(&files, &mut report, &mut |contract, batch| {
            if let Some(show_row) = &mut show_row {
                for row in 0..batch.num_rows() {
                    show_row(row_as_text(contract, batch, row)?)?;
                }
            }
            Ok(())
        })?;

        record_checks_that_need_the_site(&contracts, &mut report);
        if rules.is_none() {
            report.not_run(
                Check::Scan,
                "needs the site's rules: give them with --rules",
            );
        }
        report.close(&[Check::Scan, Check::Format, Check::Contract]);
        let rows = if outcome.tables.is_empty() {
            None
        } else {
            outcome.tables.iter().map(|table| table.rows).sum()
        };
        Ok(Precheck {
            report,
            rows,
            sandboxed: outcome.sandboxed,
        })
    }

    fn compile_rules(&self) -> Result<Option<RuleSet>> {
        let Some(folder) = self.rules else {
            return Ok(None);
        };
        let sources = read_rules(Path::new(""), folder)?;
        let rules = RuleSet::compile(&sources).map_err(|error| error.at(folder.display()))?;
        Ok(Some(rules))
    }
}

/// Parses each object of a contract, or the one that is named, and plans its queries without any
/// rows.
pub fn lint(
    source: &Source,
    object: Option<&str>,
    runtime: &Handle,
    monitor: &Monitor,
) -> Result<Vec<Contract>> {
    let contracts = parse_objects(source, object)?;
    let scratch = tempfile::tempdir()?;
    let timeout = Inspection::default().timeout;

    for contract in &contracts {
        let table = Design::unpartitioned(contract)?.scratch_table(scratch.path(), runtime)?;
        require_sound_queries(contract, &table, None, &|_| {
            Sql::new(runtime, scratch.path(), timeout, monitor)
        })?;
    }
    Ok(contracts)
}

/// Parses the object that is named, or else each of the contract's objects.
fn parse_objects(source: &Source, object: Option<&str>) -> Result<Vec<Contract>> {
    let names = match object {
        Some(name) => vec![name.to_owned()],
        None => Contract::objects(source)?,
    };
    names
        .iter()
        .map(|name| Contract::parse(source, Some(name)))
        .collect()
}

/// Creates a temporary folder that only this user can read.
pub(super) fn private_temp_dir() -> Result<tempfile::TempDir> {
    Ok(tempfile::Builder::new()
        .prefix("icelock-")
        .permissions(std::fs::Permissions::from_mode(0o700))
        .tempdir()?)
}

fn row_as_text(
    contract: &Contract,
    batch: &RecordBatch,
    row: usize,
) -> Result<Vec<(String, Option<String>)>> {
    let mut cells = Vec::new();
    for (column, values) in contract.columns.iter().zip(batch.columns()) {
        cells.push((column.name.clone(), show_value(column, values, row)?));
    }
    Ok(cells)
}

/// Lists as not run the checks that only the site can make.
fn record_checks_that_need_the_site(contracts: &[Contract], report: &mut Report) {
    for check in [
        Check::Signature,
        Check::Sequence,
        Check::Label,
        Check::Checksum,
    ] {
        report.not_run(check, "needs the site");
    }

    let classified: Vec<_> = contracts
        .iter()
        .flat_map(|contract| &contract.columns)
        .filter(|column| !column.classifications.is_empty())
        .map(|column| &column.name)
        .collect();
    if !classified.is_empty() {
        let names = text::clipped(&text::list(classified));
        report.not_run(
            Check::Label,
            format!("the classification of {names}: needs the site's levels"),
        );
    }

    report.not_run(
        Check::Limit,
        "the feed's formats and partitions, and the site's own limits: need the site",
    );
}
