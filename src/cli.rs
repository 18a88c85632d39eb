//! The options that every command takes. The commands themselves are in [`crate::commands`].

use std::path::PathBuf;

use clap::{Args, Parser, ValueEnum};

use crate::commands::Command;

const EXIT_STATUS: &str =
    "Exit status: 0 done; 1 refused; 2 wrong usage or configuration; 3 a fault worth retrying.
New here? Run `icelock demo`.";

/// The gate of an air-gapped Apache Iceberg lakehouse.
///
/// Data comes in as signed deliveries, which are checked and reviewed. Aggregate figures go out
/// after review. Every step is recorded on a ledger.
#[derive(Parser)]
#[command(name = "icelock", version, after_help = EXIT_STATUS)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The site's folder [default: the current folder]
    #[arg(long, global = true, env = "ICELOCK_SITE", value_name = "DIR")]
    pub site: Option<PathBuf>,
    /// Send the command to a site's server, from any machine. Needs --key
    #[arg(long, global = true, env = "ICELOCK_SERVER", value_name = "URL")]
    pub server: Option<String>,
    /// Trust the certificates in this file for --server, instead of the system's
    #[arg(long, global = true, env = "ICELOCK_CA", value_name = "FILE")]
    pub ca: Option<PathBuf>,
    /// Allow a --server on another machine to be used without TLS
    #[arg(long, global = true)]
    pub allow_plain_http: bool,
    /// Your private key, or its .pub file to sign through ssh-agent. Without it, you read as the
    /// site's administrator
    #[arg(long, global = true, env = "ICELOCK_KEY", value_name = "FILE")]
    pub key: Option<PathBuf>,
    /// Print JSON on standard output
    #[arg(long, global = true)]
    pub json: bool,
    /// The format of messages on standard error
    #[arg(
        long,
        global = true,
        env = "ICELOCK_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    pub log_format: LogFormat,
    /// The lowest level of message to show
    #[arg(
        long,
        global = true,
        env = "ICELOCK_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    pub log_level: LogLevel,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogLevel {
    Error,
    Warning,
    Info,
    Debug,
}
