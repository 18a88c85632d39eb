//! The readers' commands: `sql`, and `client` with its subcommands.

use std::io::Read;

use clap::{Args, Subcommand, ValueEnum};
use icelock_api::NoInput;
use icelock_api::operations::reading;
use icelock_base::{Context as _, Result, text};
use icelock_ledger::RequestId;
use icelock_review::reading::clients::{ClientView, NewClient, Renewal};
use icelock_review::reading::{QueryBody, QueryView};

use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Args)]
pub struct SqlArgs {
    /// One SELECT or DESCRIBE, or - to read it from standard input
    #[arg(allow_hyphen_values = true)]
    sql: String,
    /// Read the tables as they were at a time, such as 2026-03-31, or at a hold or a snapshot
    #[arg(long, value_name = "TIME|HOLD|SNAPSHOT", conflicts_with = "request")]
    as_of: Option<String>,
    /// Query a delivery that you review: `staged` has its rows, `main` the table today, and
    /// `result` the table as it would be
    #[arg(long, value_name = "ID")]
    request: Option<RequestId>,
    /// How to print the rows
    #[arg(long, default_value = "table", conflicts_with = "json")]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Csv,
}

#[derive(Subcommand)]
pub enum ClientCommand {
    /// Make credentials with which an engine reads in your name, and print them once
    Create {
        /// A name for the engine or the machine that will use them
        name: String,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// List your client credentials. An auditor and the administrator see everyone's
    List,
    /// Give your client credentials a new end. Their secret stays the same
    Renew {
        /// The client's id
        id: String,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// End client credentials at once, and for good
    Revoke {
        /// The client's id
        id: String,
    },
}

#[derive(Args)]
pub struct Lifetime {
    /// How long the credentials last from now, up to 366d [default: 90d]
    #[arg(long = "for", value_name = "TIME")]
    length: Option<String>,
}

pub fn sql(context: &Context, arguments: SqlArgs) -> Result<Status> {
    let SqlArgs {
        mut sql,
        as_of,
        request,
        format,
    } = arguments;
    if sql == "-" {
        sql.clear();
        std::io::stdin()
            .read_to_string(&mut sql)
            .or_invalid("cannot read the query, which must be UTF-8")?;
        // A comment ends only at a line feed, and would otherwise swallow the rest of such a file.
        if !sql.contains('\n') {
            sql = sql.replace('\r', "\n");
        }
    }
    // Some editors begin a file with a byte-order mark.
    let sql = sql.trim_start_matches('\u{feff}').to_owned();
    let answer = context.backend()?.call(
        &reading::SQL,
        (),
        QueryBody {
            sql,
            as_of,
            request,
        },
    )?;

    let output = match format {
        _ if context.wants_json() => rows_as_json(&answer)?,
        Format::Csv => answer
            .to_sheet(usize::MAX)?
            .with_formulas_escaped()
            .to_csv(),
        Format::Table => render::answer(&answer.to_sheet(usize::MAX)?, &answer.banner),
    };
    terminal::print(&output)?;
    for warning in &answer.warnings {
        terminal::warning(warning, "", None);
    }
    if request.is_some() {
        terminal::note(&format!(
            "To attach this query to your decision, give `approve` or `reject` --query {}.",
            answer.entry
        ));
    }
    Ok(Status::Done)
}

/// Writes an array with an object for each row. Each value is copied as it is, so that a decimal
/// keeps all its digits.
fn rows_as_json(answer: &QueryView) -> Result<String> {
    let names = Vec::from_iter(
        answer
            .columns
            .iter()
            .map(|column| serde_json::Value::from(column.name.as_str()).to_string()),
    );
    let mut objects = Vec::new();
    for row in answer.values(usize::MAX)? {
        let members = names
            .iter()
            .zip(row)
            .map(|(name, value)| format!("{name}: {value}"));
        objects.push(format!("\n  {{{}}}", text::list(members)));
    }
    let end = if objects.is_empty() { "" } else { "\n" };
    Ok(format!("[{}{end}]\n", objects.join(",")))
}

pub fn client(context: &Context, command: ClientCommand) -> Result<Status> {
    let backend = context.backend()?;
    let client = match command {
        ClientCommand::List => {
            let clients = backend.call(&reading::LIST_CLIENTS, (), NoInput {})?;
            context.print(&clients, |clients| render::clients(clients))?;
            if clients.is_empty() {
                terminal::note(
                    "There are no client credentials. `icelock client create` makes some.",
                );
            }
            return Ok(Status::Done);
        }
        ClientCommand::Create { name, lifetime } => backend.call(
            &reading::CREATE_CLIENT,
            (),
            NewClient {
                name,
                length: lifetime.length,
            },
        )?,
        ClientCommand::Renew { id, lifetime } => backend.call(
            &reading::RENEW_CLIENT,
            id,
            Renewal {
                length: lifetime.length,
            },
        )?,
        ClientCommand::Revoke { id } => backend.call(&reading::REVOKE_CLIENT, id, NoInput {})?,
    };

    context.print(&client, |client: &ClientView| render::client(client))?;
    if client.client_secret.is_some() {
        terminal::note(
            "Keep the secret now: it is not shown again. Whoever has it reads in your name.",
        );
    }
    Ok(Status::Done)
}
