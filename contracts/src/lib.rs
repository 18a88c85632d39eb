//! Data contracts, read into one form in which every rule can be enforced.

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
pub use column::{Column, ColumnType, Constraint, DOES_NOT_MATCH, Misfit, UTC};
pub use compare::Weakening;
pub use contract::{Contract, DELIVERY_COLUMN, RECORD_COLUMN, Relationship};
pub use epoch::{Epoch, TOO_FINE, millis_of_day};
pub use extremes::{extremes, text_extremes};
pub use json_schema::{Breach, JsonSchema};
pub use json_text::JsonText;
pub use pattern::{OverBudget, Pattern};
pub use quality::{Measure, QualityRule, ValueSet};
pub use reading::{Claim, MergedCells, Notation, Preset, Reading, TextFormulas, TrailerPattern};
pub use recent::{Recent, ShortText};
pub use shape::Shape;
pub use time_format::TimeFormat;
pub use vectorized::vectorized;

/// How deeply types may nest.
pub const DEEPEST_NESTING: usize = 16;
/// How many columns and nested fields a contract may have.
pub const MOST_FIELDS: usize = 20_000;
