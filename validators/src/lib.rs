//! Turns untrusted bytes into typed Arrow batches and findings.
//!
//! # What runs where
//!
//! The crate has two halves, which run in different processes and exchange the frames of
//! `protocol.rs` over pipes.
//!
//! - **The parent** is the caller's process: [`Inspector`] and [`RuleSet`], with `supervisor.rs`,
//!   `concurrent_scan.rs`, `members.rs` and `clamav.rs`. It must never parse a delivered byte. It
//!   starts workers, limits their time, and validates what they send back.
//! - **The worker** is a sandboxed child process: [`worker`] and all that it calls, which is the
//!   YARA scan, unpacking, the reader of each format, the checks on values, and drafting.
//!   `sandbox.rs` confines it before it reads a delivered byte. Where the kernel cannot confine it,
//!   it runs only if `allow_unsandboxed` is set. [`worker::work_unconfined`] bypasses the sandbox,
//!   and is for fuzzing alone.
//!
//! # What it may touch
//!
//! - **Files.** The worker may read the files that it was given, and may write no file. The parent
//!   stores what a worker unpacks, unread, in the scratch folder. If ClamAV is configured, the
//!   parent also reads its configuration and its signatures, and streams the files to it.
//! - **Network.** The worker can open no socket. The parent connects only to clamd's local Unix
//!   socket.
//! - **Keys.** The parent has the caller's keys unwrap an encrypted file's session key, and the
//!   worker gets only that. Neither half uses the ledger or the catalog. The caller decides what
//!   happens to the findings.
//!
//! # Where to start
//!
//! Read [`Inspector::inspect`] in `inspector.rs`, then `supervisor.rs` for the life of one worker,
//! then `worker/` for the steps inside it. The reader of each format (`csv/`, `json/`, `xml/`,
//! `columnar/`) builds blocks of typed rows, and `block.rs` checks them. Files that cross the gate
//! as they are go through `examine/` instead.

mod batch_codec;
mod block;
mod builder;
mod clamav;
mod columnar;
mod columns;
mod concurrent_scan;
mod constraints;
mod csv;
mod decrypt;
mod draft;
mod examine;
mod format;
mod inspector;
mod job_output;
mod json;
mod members;
mod names;
mod parallel;
mod partitions;
mod protocol;
mod rejection;
mod rules;
mod sandbox;
mod scan;
mod screen;
mod shapes;
mod sheet_cell;
mod simd_masks;
mod supervisor;
mod tally;
mod unpack;
pub mod worker;
mod xml;

pub use decrypt::{Decrypted, is_wrapped};
pub use draft::{Draft, DraftColumn, Setting};
pub use examine::{
    Advisories, Brief, Component, Facts, FileFacts, Hits, KnownValues, Preview, PreviewTable,
    RuleFile, Vulnerability,
};
use icelock_base::{Check, Finding};
use icelock_site::Limits;
pub use inspector::{Inspection, Inspector, OpenedArchive, Unpacked};
pub use names::{
    Partition, flat_name, is_job_marker, is_litter, partitions, unfinished_table, unflattened_name,
};
pub use protocol::{InputFile, Labelling, Landmarks, Rejections};
pub use rules::RuleSet;

/// Returns the finding for going beyond the limit that `setting` sets.
pub fn limit(setting: &str, problem: String) -> Finding {
    Finding::error(Check::Limit, problem).hint(format!(
        "send less at a time, or have `{setting}` raised under [limits]"
    ))
}

/// Returns the finding for a delivery that unpacks to too many times its size.
fn overexpanded(limits: &Limits) -> Finding {
    limit(
        "expansion_ratio",
        format!(
            "the delivery unpacks to more than {} times its size",
            limits.expansion_ratio
        ),
    )
}

/// Returns the finding for a record of more than `longest` bytes.
fn overlong_record(longest: u64) -> Finding {
    let finding = limit(
        "record_size",
        format!("this record is longer than {}", bytesize::ByteSize(longest)),
    );
    finding.hint(
        "look for a quote on this line that is never closed, or have `record_size` raised \
         under [limits]",
    )
}
