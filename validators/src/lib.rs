//! Untrusted bytes to typed Arrow batches and findings.
//!
//! [`Inspector`] runs in the caller's process and parses no delivered byte. Everything that does runs under
//! [`worker`], in a confined child process.

mod beside;
mod block;
mod builder;
mod clamav;
mod columnar;
mod columns;
mod csv;
mod draft;
mod format;
mod inspector;
mod job_output;
mod json;
mod masks;
mod members;
mod names;
mod parallel;
mod partitions;
mod protocol;
mod round;
mod rows;
mod rules;
mod sandbox;
mod scan;
mod screen;
mod sheet_cell;
mod tally;
mod unpack;
mod values;
pub mod worker;
mod xml;

use icelock_site::Limits;
use icelock_trust::{Check, Finding};

pub use draft::{Draft, DraftColumn, Setting};
pub use inspector::{Inspection, Inspector, Opened};
pub use names::{Partition, flat_name, is_job_marker, is_litter, partitions, unfinished_table};
pub use protocol::{InputFile, Labelling, Landmarks};
pub use rules::RuleSet;

/// The finding for going beyond the limit that `setting` sets.
pub fn limit(setting: &str, problem: String) -> Finding {
    Finding::error(Check::Limit, problem)
        .hint(format!("send less at a time, or have `{setting}` raised under [limits]"))
}

fn overexpanded(limits: &Limits) -> Finding {
    limit("expansion_ratio", format!("the delivery unpacks to more than {} times its size", limits.expansion_ratio))
}

fn overlong_record(longest: u64) -> Finding {
    let finding = limit("record_size", format!("this record is longer than {}", bytesize::ByteSize(longest)));
    finding.hint("look for a quote on this line that is never closed, or have `record_size` raised under [limits]")
}
