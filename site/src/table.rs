//! The names of tables and their partition fields, as the configuration writes them.

use std::fmt;
use std::str::FromStr;

use icelock_base::{Error, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The name of a table, written `namespace.table`. Both parts become folder names, so they may have
/// only plain characters.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(into = "String", try_from = "String")]
pub struct TableName {
    namespace: String,
    name: String,
}

impl TableName {
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

impl FromStr for TableName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.rsplit_once('.') {
            Some((namespace, name)) if text.split('.').all(is_plain_part) => Ok(Self {
                namespace: namespace.to_owned(),
                name: name.to_owned(),
            }),
            _ => Err(Error::invalid(format!("{text:?} is not a table name"))
                .hint("write namespace.table, with letters, digits, `_` and `-`")),
        }
    }
}

fn is_plain_part(part: &str) -> bool {
    (1..=100).contains(&part.len())
        && part
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.namespace, self.name)
    }
}

impl TryFrom<String> for TableName {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<TableName> for String {
    fn from(name: TableName) -> Self {
        name.to_string()
    }
}

/// One entry of a feed's `partition_by`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PartitionField {
    pub column: String,
    pub transform: Transform,
}

/// An Iceberg partition transform, which derives a row's partition from the value of a column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transform {
    Identity,
    Year,
    Month,
    Day,
    Hour,
    Bucket(u32),
    Truncate(u32),
}

impl FromStr for PartitionField {
    type Err = Error;

    /// Engines disagree on where the width goes, so `bucket(16, id)`, `bucket(id, 16)` and
    /// `bucket[16](id)` all work.
    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let field = |column: &str, transform| {
            Ok(Self {
                column: column.trim().to_owned(),
                transform,
            })
        };
        let Some((function, argument)) =
            text.strip_suffix(')').and_then(|call| call.split_once('('))
        else {
            return field(text, Transform::Identity);
        };

        let function = function.trim().to_lowercase();
        let (function, bracketed) = function.split_once('[').unwrap_or((&function, ""));
        let with_width = |transform: fn(u32) -> Transform| {
            let Some((width, column)) = width_and_column(bracketed, argument) else {
                return Err(
                    Error::invalid(format!("{text:?} needs a width of at least 1"))
                        .hint(format!("write {function}(16, column)")),
                );
            };
            field(column, transform(width))
        };

        match function {
            "identity" => field(argument, Transform::Identity),
            "year" | "years" => field(argument, Transform::Year),
            "month" | "months" => field(argument, Transform::Month),
            "day" | "days" => field(argument, Transform::Day),
            "hour" | "hours" => field(argument, Transform::Hour),
            "bucket" => with_width(Transform::Bucket),
            "truncate" => with_width(Transform::Truncate),
            // A column may itself be named like `weight (kg)`.
            _ => field(text, Transform::Identity),
        }
    }
}

/// Finds the width and the column of a call like `bucket(16, id)`. `bracketed` is what follows a
/// `[` in the function's name, and `argument` is what stands between the parentheses.
fn width_and_column<'a>(bracketed: &str, argument: &'a str) -> Option<(u32, &'a str)> {
    if let Some(number) = bracketed.strip_suffix(']')
        && let Some(width) = parse_width(number)
    {
        return Some((width, argument));
    }
    if let Some((number, column)) = argument.split_once(',')
        && let Some(width) = parse_width(number)
    {
        return Some((width, column));
    }
    let (column, number) = argument.rsplit_once(',')?;
    Some((parse_width(number)?, column))
}

/// Parses a width, which must be positive and fit Iceberg's signed 32-bit integer.
fn parse_width(text: &str) -> Option<u32> {
    let width: i32 = text.trim().parse().ok()?;
    if width <= 0 {
        return None;
    }
    Some(width.unsigned_abs())
}

impl fmt::Display for PartitionField {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let column = &self.column;
        match self.transform {
            Transform::Identity => write!(f, "{column}"),
            Transform::Year => write!(f, "year({column})"),
            Transform::Month => write!(f, "month({column})"),
            Transform::Day => write!(f, "day({column})"),
            Transform::Hour => write!(f, "hour({column})"),
            Transform::Bucket(count) => write!(f, "bucket({count}, {column})"),
            Transform::Truncate(width) => write!(f, "truncate({width}, {column})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partition_fields_are_read_in_each_engines_spelling() {
        for (written, meant) in [
            ("bucket(id, 16)", "bucket(16, id)"),
            ("Bucket[16](id)", "bucket(16, id)"),
            ("days( seen at )", "day(seen at)"),
            ("identity(day(x))", "day(x)"),
            ("weight (kg)", "weight (kg)"),
        ] {
            assert_eq!(
                written.parse::<PartitionField>().unwrap().to_string(),
                meant
            );
        }
        assert!("bucket(0, id)".parse::<PartitionField>().is_err());
    }

    #[test]
    fn a_table_name_cannot_leave_the_warehouse() {
        for name in ["flights", "a..b", "../a.b", "a/b.c", "a."] {
            assert!(name.parse::<TableName>().is_err(), "{name}");
        }
    }
}
