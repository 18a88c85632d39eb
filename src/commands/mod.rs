mod agents;
mod audit;
mod backup;
mod contract;
mod decide;
mod declare;
mod intake;
mod operate;
mod papers;
mod requests;
mod schedule;
mod sender;
pub mod serve;
mod setup;
mod tables;
mod verify;
mod watching;

use icelock_ledger::{Action, Media};
use icelock_review::{RequestQuery, Sending};
use icelock_trust::Result;

use crate::cli::{AuditCommand, Command, ContractCommand, FeedCommand, MetricsCommand};
use crate::context::{Context, Status};
use crate::demo;

pub fn run(command: Command, context: &Context) -> Result<Status> {
    match command {
        Command::Demo { dir, serve, listen } => demo::run(context, dir, serve, listen),
        Command::Init { dir } => setup::init(context, dir.as_deref().unwrap_or(context.site())),
        Command::Keygen { path, passphrase } => setup::keygen(context, &path, passphrase),
        Command::Contract(ContractCommand::Lint { file, object }) => contract::lint(context, &file, object.as_deref()),
        Command::Contract(ContractCommand::Infer { files, allow_unsandboxed }) => {
            contract::infer(context, &files, allow_unsandboxed)
        }
        Command::Check(arguments) => sender::check(context, &arguments),
        Command::Pack(arguments) => sender::pack(context, &arguments),
        Command::Verify(arguments) => verify::verify(context, &arguments),
        Command::Serve { listen, monitor } => serve::serve(context, context.gate()?, [listen, monitor], |_| Ok(())),
        Command::Doctor => operate::doctor(context),
        Command::Clock { reason, .. } => operate::clock(context, reason.as_deref()),
        Command::Move => operate::move_site(context),
        Command::RotateKey(why) => operate::rotate_key(context, &why.reason),
        Command::Man { dir } => setup::man(&dir),
        Command::Completions { shell } => setup::completions(shell),
        Command::Login { lifetime } => serve::login(context, lifetime),
        Command::Openapi => serve::openapi(),
        Command::Ingest { dir, media_id, brought_by } => {
            intake::ingest(context, dir.as_deref(), &Media { id: media_id, brought_by })
        }
        Command::Recheck { id, feed } => intake::recheck(context, id, feed.as_deref()),
        Command::Status => intake::status(context),
        Command::Feed(FeedCommand::Receipt { feed, to, purpose }) => {
            papers::receipt(context, &feed, &Sending { destination: to, purpose })
        }
        Command::Queue => requests::queue(context),
        Command::List { state, kind, feed, limit } => {
            requests::list(context, &RequestQuery { state, kind, feed, limit, before: None })
        }
        Command::Show { id } => requests::show(context, id),
        Command::Approve(arguments) => decide::approve(context, &arguments),
        Command::Reject(arguments) => decide::reject(context, &arguments),
        Command::Waive(arguments) => decide::waive(context, &arguments),
        Command::Export(arguments) => requests::export(context, arguments),
        Command::Metrics(MetricsCommand::List) => requests::metrics(context),
        Command::Metrics(MetricsCommand::Show { metric }) => requests::metric(context, &metric),
        Command::Withdraw { id } => requests::withdraw(context, id),
        Command::Mcp => agents::mcp(context),
        Command::Token => agents::token(context),
        Command::Trace { table, filters } => audit::trace(context, &table, filters),
        Command::Rescan { feed } => audit::rescan(context, feed.as_deref()),
        Command::Audit(AuditCommand::Search(arguments)) => audit::search(context, arguments),
        Command::Audit(AuditCommand::Verify { checkpoint }) => audit::verify(context, checkpoint.as_deref()),
        Command::Audit(AuditCommand::Checkpoint) => audit::checkpoint(context),
        Command::Audit(AuditCommand::Evidence { id, out }) => papers::evidence(context, id, &out),
        Command::Audit(AuditCommand::Report(arguments)) => papers::report(context, arguments),
        Command::Audit(AuditCommand::Lineage { period, out }) => {
            papers::lineage(context, &period.into(), out.as_deref())
        }
        Command::Table(command) => tables::run(context, command),
        Command::Retract { id, why } => tables::undo(context, Action::Retract, &[id], why),
        Command::Purge { ids, why } => tables::undo(context, Action::Purge, &ids, why),
        Command::Feed(FeedCommand::Add(feed)) => declare::feed(context, feed),
        Command::Person(command) => declare::person(context, command),
        Command::Backup { dir, verify: true, .. } => backup::verify(context, &dir),
        Command::Backup { dir, without_site_key, .. } => backup::backup(context, &dir, !without_site_key),
        Command::Restore { dir, into, site_key, latest } => {
            backup::restore(context, &dir, &into, site_key.as_deref(), latest)
        }
        Command::Reconcile { releases, reason, .. } => backup::reconcile(context, &releases, reason.as_deref()),
    }
}
