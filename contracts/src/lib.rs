//! Data contracts, read into one form in which every rule can be enforced.

mod cell;
mod column;
mod contract;
mod number;
mod odcs;
mod pattern;
mod quality;
mod string_format;
mod time;

pub use cell::{Cell, Value, each_cell, show_cell};
pub use column::{Column, ColumnType, Constraint, Misfit, UTC};
pub use contract::{Contract, DELIVERY_COLUMN, RECORD_COLUMN, Reading};
pub use pattern::Pattern;
pub use quality::{Measure, QualityRule, ValueSet};
