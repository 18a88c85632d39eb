use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use icelock_base::{Check, Monitor, Report, Result, text};
use icelock_contracts::{Contract, show_value};
use icelock_lakehouse::{Design, Sql};
use icelock_site::{Inspection, Mode, Source, read_rules};
use icelock_validators::{Inspector, RuleSet};
use tokio::runtime::Handle;

use super::inputs::input_files;
use crate::content::{Content, require_sound_queries};

/// The site's checks on content, on the sender's side.
pub struct Checker<'a> {
    pub contract: &'a Source,
    pub object: Option<&'a str>,
    pub rules: Option<&'a Path>,
    pub allow_unsandboxed: bool,
    pub runtime: &'a Handle,
    pub monitor: &'a Monitor,
}

pub type ShowRow<'a> = &'a mut dyn FnMut(Vec<(String, Option<String>)>) -> Result<()>;

pub struct Precheck {
    pub report: Report,
    pub rows: Option<u64>,
    pub sandboxed: bool,
}

impl Checker<'_> {
    /// The files together are taken as one delivery. `show_row` is given each typed row, by column, as text.
    pub fn check(&self, paths: &[PathBuf], mut show_row: Option<ShowRow<'_>>) -> Result<Precheck> {
        let contract = Contract::parse(self.contract, self.object)?;
        let rules = self
            .rules
            .map(|folder| {
                RuleSet::compile(&read_rules(Path::new(""), folder)?).map_err(|error| error.at(folder.display()))
            })
            .transpose()?;
        let files = input_files(paths)?;
        let settings = Inspection { allow_unsandboxed: self.allow_unsandboxed, ..Inspection::default() };
        let scratch = private_folder()?;
        let design = Design::unpartitioned(&contract)?;
        let content = Content {
            contract: &contract,
            mode: Mode::Append,
            table: &design.scratch_table(scratch.path(), self.runtime)?,
            referenced: None,
            delivery: "check",
            folder: "check",

            inspector: Inspector { rules: rules.as_ref(), ..Inspector::plain(&settings, scratch.path(), self.monitor) },
            sql: &|_| Sql::new(self.runtime, scratch.path(), settings.timeout, self.monitor),
        };
        let mut report = Report::default();
        let outcome = content.check(&files, None, &mut report, |batch| {
            let Some(show_row) = &mut show_row else { return Ok(()) };
            let cells = |row| {
                contract
                    .columns
                    .iter()
                    .zip(batch.columns())
                    .map(move |(column, values)| Ok((column.name.clone(), show_value(column, values, row)?)))
            };
            (0..batch.num_rows()).try_for_each(|row| show_row(cells(row).collect::<Result<_>>()?))
        })?;

        for check in [Check::Signature, Check::Sequence, Check::Label, Check::Checksum] {
            report.not_run(check, "needs the site");
        }
        let classified = Vec::from_iter(
            contract.columns.iter().filter(|column| !column.classifications.is_empty()).map(|column| &column.name),
        );
        if !classified.is_empty() {
            report.not_run(
                Check::Label,
                format!("the classification of {}: needs the site's levels", text::clipped(&text::list(classified))),
            );
        }
        report.not_run(Check::Limit, "the feed's formats and partitions, and the site's own limits: need the site");
        if rules.is_none() {
            report.not_run(Check::Scan, "needs the site's rules: give them with --rules");
        }
        report.close(&[Check::Scan, Check::Format, Check::Contract]);
        Ok(Precheck { report, rows: outcome.rows, sandboxed: outcome.sandboxed })
    }
}

/// Reads each object of a contract, or the one that is named, and plans its queries without any rows.
pub fn lint(source: &Source, object: Option<&str>, runtime: &Handle, monitor: &Monitor) -> Result<Vec<Contract>> {
    let (names, scratch) =
        (object.map_or_else(|| Contract::objects(source), |name| Ok(vec![name.to_owned()]))?, tempfile::tempdir()?);
    let one = |name: &String| {
        let contract = Contract::parse(source, Some(name))?;
        let table = Design::unpartitioned(&contract)?.scratch_table(scratch.path(), runtime)?;
        require_sound_queries(&contract, &table, &|_| {
            Sql::new(runtime, scratch.path(), Inspection::default().timeout, monitor)
        })?;
        Ok(contract)
    };
    names.iter().map(one).collect()
}

pub(super) fn private_folder() -> Result<tempfile::TempDir> {
    Ok(tempfile::Builder::new().prefix("icelock-").permissions(std::fs::Permissions::from_mode(0o700)).tempdir()?)
}
