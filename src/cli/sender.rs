//! The arguments of the commands that need no site.

use std::path::PathBuf;

use clap::{Args, Subcommand};

#[derive(Args)]
pub struct CheckArgs {
    /// The feed's contract
    #[arg(long, value_name = "FILE")]
    pub contract: PathBuf,
    #[command(flatten)]
    pub inspection: InspectionArgs,
    /// Print the typed rows, one JSON object to a line, in place of the checks
    #[arg(long)]
    pub rows: bool,
    /// Data files or folders, taken together as one delivery
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
}

#[derive(Args)]
pub struct InspectionArgs {
    /// Which object, if the contract has several
    #[arg(long, value_name = "NAME", requires = "contract")]
    pub object: Option<String>,
    /// Also scan with the YARA rules in this folder
    #[arg(long, value_name = "DIR", requires = "contract")]
    pub rules: Option<PathBuf>,
    /// Go on where the kernel has no Landlock or seccomp
    #[arg(long)]
    pub allow_unsandboxed: bool,
}

#[derive(Args)]
pub struct PackArgs {
    /// The feed's name at the site
    #[arg(long)]
    pub feed: String,
    /// This delivery's number in the feed, from 1, or `next` for the one after the highest in the log
    #[arg(long, value_name = "N", value_parser = sequence)]
    pub sequence: Sequence,
    /// The log of what was packed [default: the key's path, with .sent.jsonl added]
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// The data's classification, such as INTERNAL
    #[arg(long)]
    pub label: String,
    /// Where to write the delivery
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Check the files first, and state their number of rows in the manifest
    #[arg(long, value_name = "FILE")]
    pub contract: Option<PathBuf>,
    #[command(flatten)]
    pub inspection: InspectionArgs,
    /// The files or folders to send
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
}

#[derive(Args)]
pub struct VerifyArgs {
    /// A manifest, a folder with manifests, or a bag
    pub path: PathBuf,
    /// The public key that must have signed
    #[arg(long, value_name = "KEY.pub")]
    pub signer: PathBuf,
    /// Hold a feed's receipt against this log, which `pack` keeps
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum ContractCommand {
    /// Show the table that a contract makes, or its first mistake
    Lint {
        file: PathBuf,
        /// Only this object of the contract
        #[arg(long, value_name = "NAME")]
        object: Option<String>,
    },
    /// Print a draft of a contract that sample files fit
    Infer {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Go on where the kernel has no Landlock or seccomp
        #[arg(long)]
        allow_unsandboxed: bool,
    },
}

#[derive(Clone, Copy)]
pub enum Sequence {
    Next,
    Number(u64),
}

fn sequence(text: &str) -> Result<Sequence, &'static str> {
    match text.parse() {
        Ok(number @ ..0x20_0000_0000_0000) => Ok(Sequence::Number(number)),
        _ if text == "next" => Ok(Sequence::Next),
        _ => Err("give a whole number, or `next`"),
    }
}
