//! The command line: it parses the arguments, calls an operation or an administrator's task, and prints the result.
//!
//! It may touch the terminal, and the files that the user names. It holds no rule on who may see or do what, and never
//! touches a site's storage itself. Start with [`commands`].

mod cli;
mod commands;
mod context;
mod demo;
mod logging;
mod render;
mod terminal;

use std::process::ExitCode;

use clap::Parser;
use icelock_validators::worker;

use crate::context::{Context, Status};

fn main() -> ExitCode {
    // glibc maps each large buffer anew until it has seen a larger one freed. Rows pass in buffers of a few megabytes,
    // and their page faults would cost as much as parsing them.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(30 << 20)));
    if std::env::args_os().nth(1).is_some_and(|argument| argument == worker::ARGUMENT) {
        return worker::main();
    }
    let cli = cli::Cli::parse();
    logging::start(cli.global.log_format, cli.global.log_level);
    let outcome = Context::new(cli.global).and_then(|context| commands::run(cli.command, &context));
    let status = outcome.unwrap_or_else(|error| {
        terminal::error(&error);
        Status::from(error.kind)
    });
    ExitCode::from(status as u8)
}
