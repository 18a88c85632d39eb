//! The command line: it parses the arguments, calls an operation or an administrator's task, and
//! prints the result.
//!
//! It may touch the terminal, and the files that the user names. It holds no rule on who may see or
//! do what, and never touches a site's storage itself. Start with [`commands`].

mod cli;
mod commands;
mod context;
mod demo;
mod logging;
mod render;
mod terminal;

use std::process::ExitCode;

use clap::Parser;
use icelock_base::Result;
use icelock_review::reading::query_worker;
use icelock_validators::worker;

use crate::cli::Cli;
use crate::context::{Context, Status};

fn main() -> ExitCode {
    // glibc maps each large buffer anew until it has seen a larger one freed, so one is freed here.
    // Rows pass in buffers of a few megabytes, and their page faults would otherwise cost as much
    // as parsing them.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(30 << 20)));

    // icelock starts its sandboxed inspector, and each query, by running itself with an argument.
    if std::env::args_os()
        .nth(1)
        .is_some_and(|argument| argument == worker::ARGUMENT)
    {
        return worker::main();
    }

    if std::env::args_os()
        .nth(1)
        .is_some_and(|argument| argument == query_worker::ARGUMENT)
    {
        return query_worker::main();
    }

    let cli = Cli::parse();
    logging::start(cli.global.log_format, cli.global.log_level);

    let status = match run(cli) {
        Ok(status) => status,
        Err(error) => {
            terminal::error(&error);
            Status::from(error.kind)
        }
    };
    ExitCode::from(status as u8)
}

fn run(cli: Cli) -> Result<Status> {
    let context = Context::new(cli.global)?;
    commands::run(cli.command, &context)
}
