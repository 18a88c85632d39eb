//! The `report` commands, which list saved reports and run them.

use clap::Subcommand;
use icelock_api::NoInput;
use icelock_api::operations::metrics;
use icelock_base::Result;
use icelock_review::reports::RunBody;

use super::requests::report_outcome;
use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Subcommand)]
pub enum ReportCommand {
    /// List the saved reports within your clearance, and the last run of each
    List,
    /// Ask for the release of all of a report's tables for one period, as one request
    Run {
        /// The report's name, as its metric file declares it
        name: String,
        /// The period: 2026-03-31, 2026-W14, 2026-03, 2026-Q1 or 2026, whichever the report has
        /// [default: the last that has ended]
        #[arg(long)]
        period: Option<String>,
    },
}

pub fn run(context: &Context, command: ReportCommand) -> Result<Status> {
    let backend = context.backend()?;
    match command {
        ReportCommand::List => {
            let reports = backend.call(&metrics::REPORTS, (), NoInput {})?;
            context.print(&reports, |reports| render::reports(reports))?;
            if reports.is_empty() {
                terminal::note(
                    "There are no reports that you may see. A metric file declares them under \
                     `reports`.",
                );
            }
            Ok(Status::Done)
        }
        ReportCommand::Run { name, period } => report_outcome(
            context,
            &backend.call(&metrics::RUN_REPORT, name, RunBody { period })?,
        ),
    }
}
