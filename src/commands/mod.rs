mod audit;
mod contract;
mod intake;
mod requests;
mod sender;
mod serve;
mod setup;

use icelock_ledger::Verdict;
use icelock_trust::Result;

use crate::cli::{AuditCommand, Command, ContractCommand, TableCommand};
use crate::context::{Context, Status};
use crate::demo;

pub fn run(command: Command, context: &Context) -> Result<Status> {
    match command {
        Command::Demo { dir } => demo::run(context, dir),
        Command::Init { dir } => setup::init(context, dir.as_deref().unwrap_or(context.site())),
        Command::Keygen { path, passphrase } => setup::keygen(context, &path, passphrase),
        Command::Contract(ContractCommand::Lint { file, object }) => contract::lint(context, &file, object.as_deref()),
        Command::Contract(ContractCommand::Infer { files, allow_unsandboxed }) => {
            contract::infer(context, &files, allow_unsandboxed)
        }
        Command::Waive(arguments) => requests::waive(context, &arguments),
        Command::Check(arguments) => sender::check(context, &arguments),
        Command::Pack(arguments) => sender::pack(context, &arguments),
        Command::Verify { path, signer } => sender::verify(context, &path, &signer),
        Command::Serve => serve::serve(context),
        Command::Ingest { dir } => intake::ingest(context, dir.as_deref()),
        Command::Recheck { id, feed } => intake::recheck(context, id, feed.as_deref()),
        Command::Status => intake::status(context),
        Command::List { state, kind, feed } => requests::list(context, state, kind, feed.as_deref()),
        Command::Show { id } => requests::show(context, id),
        Command::Approve(arguments) => requests::decide(context, Verdict::Approve, &arguments),
        Command::Reject(arguments) => requests::decide(context, Verdict::Reject, &arguments),
        Command::Export(arguments) => requests::export(context, arguments),
        Command::Audit(AuditCommand::Search(arguments)) => audit::search(context, arguments),
        Command::Audit(AuditCommand::Verify { checkpoint }) => audit::verify(context, checkpoint.as_deref()),
        Command::Audit(AuditCommand::Checkpoint) => audit::checkpoint(context),
        Command::Table(TableCommand::List) => audit::tables(context),
        Command::Table(TableCommand::History { table }) => audit::table_history(context, &table),
    }
}
