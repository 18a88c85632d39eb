//! Reads a data contract (ODCS version 3, or a JSON Schema) into one form in which every rule can
//! be enforced.
//!
//! A contract that has a rule which icelock cannot enforce is refused, because a rule that is
//! skipped would look like a rule that passed. The resulting types also say what each rule means
//! for a single value: they convert text to a column's type, exactly or not at all, and test the
//! column's constraints. The `validators` crate applies them to delivered files.
//!
//! This crate works only on what its caller hands it in memory: a contract's text, single values
//! and Arrow arrays. It may not read or write files, use the network or touch the ledger. In
//! particular, it never opens a file or a URL that a contract refers to.
//!
//! Start with [`Contract::parse`] in `contract.rs`, and then read [`Column`] in `column.rs`. After
//! those:
//!
//! - `odcs/` and `json_schema/` turn the two contract languages into a [`Contract`].
//! - `reading/` holds the settings that say how a feed's files and values are written.
//! - `number.rs`, `time.rs` and `bytes.rs` convert text to values, and `pattern/` matches regular
//!   expressions.
//! - `quality.rs` holds the rules about a whole delivery, and `compare.rs` finds where a new
//!   version is weaker.

mod bytes;
mod cell;
mod column;
mod compare;
mod contract;
mod epoch;
mod extremes;
mod json_schema;
mod json_text;
mod number;
mod odcs;
mod pattern;
mod quality;
mod reading;
mod recent;
mod shape;
mod string_format;
mod time;
mod time_format;
mod vectorized;

pub use cell::{Cell, Value, each_cell, json_of, show_cell, show_value};
pub use column::{Column, ColumnType, Constraint, ConversionError, DOES_NOT_MATCH, UTC};
pub use compare::Weakening;
pub use contract::{Contract, DELIVERY_COLUMN, Leniency, RECORD_COLUMN, Relationship};
pub use epoch::{Epoch, TOO_FINE, millis_of_day};
pub use extremes::{extremes, text_extremes};
pub use json_schema::{Breach, JsonSchema};
pub use json_text::JsonText;
pub use pattern::{OverBudget, Pattern};
pub use quality::{Measure, QualityRule, ValueSet};
pub use reading::{Claim, MergedCells, Notation, Preset, Reading, TextFormulas, TrailerPattern};
pub use recent::{RecentCache, ShortText};
pub use shape::Shape;
pub use time::{IsoKind, NEEDS_NANOSECONDS, iso_kind, nanos_in_range};
pub use time_format::TimeFormat;
pub use vectorized::vectorized;

/// The greatest depth to which a column's types may nest.
pub const MAX_NESTING_DEPTH: usize = 16;
/// The greatest number of columns and nested fields that a contract may have.
pub const MAX_CONTRACT_FIELDS: usize = 20_000;
