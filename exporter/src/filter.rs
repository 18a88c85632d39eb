//! A requester's filter on a dimension: how it is written, and how it becomes SQL.

use std::fmt;
use std::str::FromStr;

use icelock_base::{Error, Result, text, word_enum};
use icelock_contracts::{Cell, ColumnType, ConversionError};
use icelock_lakehouse::string_literal;
use serde::{Deserialize, Serialize};

const MICROSECONDS_PER_DAY: i128 = 86_400_000_000;
const SIGNS: [char; 4] = ['=', '!', '<', '>'];
const QUOTES: [char; 6] = ['"', '\'', '“', '”', '„', '‘'];

word_enum! {
    /// How a filter compares a dimension with its values.
    Comparison { NoneOf = "!=", AtLeast = ">=", AtMost = "<=", OneOf = "=" }
}

/// A filter that is written as `DIM=A,B`, `DIM!=A,B`, `DIM>=A` or `DIM<=A`. Its values are only
/// ever literals.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    pub dimension: String,
    pub comparison: Comparison,
    pub values: Vec<String>,
}

impl Filter {
    pub(crate) fn is_range(&self) -> bool {
        matches!(self.comparison, Comparison::AtLeast | Comparison::AtMost)
    }

    /// Returns the filter as a SQL condition, for a dimension whose SQL is `expression` and whose
    /// type is `kind`.
    pub fn to_sql(&self, expression: &str, kind: ColumnType) -> Result<String> {
        let mut literals = Vec::new();
        for value in &self.values {
            let literal = to_literal(value, kind).map_err(|cause| {
                Error::invalid(format!(
                    "in the filter on {}, {:?} {cause}",
                    self.dimension,
                    text::clipped(value)
                ))
                .hint(format!("give a value of type {kind}"))
                .in_field("filters")
            })?;
            literals.push(literal);
        }
        let literals = text::list(literals);

        Ok(match self.comparison {
            Comparison::OneOf => format!("({expression}) IN ({literals})"),
            // "All but A" includes the rows that have no value, which SQL by itself would drop.
            Comparison::NoneOf => {
                format!("(({expression}) NOT IN ({literals}) OR ({expression}) IS NULL)")
            }
            operator @ (Comparison::AtLeast | Comparison::AtMost) => {
                format!("({expression}) {operator} {literals}")
            }
        })
    }
}

/// Writes a value as a SQL literal. The value is first read as strictly as a delivered one, so a
/// cast can neither round it nor fail.
pub(crate) fn to_literal(value: &str, kind: ColumnType) -> Result<String, ConversionError> {
    let cast =
        |sql_type: &str, text: String| format!("CAST({} AS {sql_type})", string_literal(&text));
    let time =
        |micros: i128| chrono::DateTime::from_timestamp_micros(micros as i64).unwrap_or_default();
    let exact_time = |nanos: i128| chrono::DateTime::from_timestamp_nanos(nanos as i64).naive_utc();

    Ok(match (kind, kind.read(value)?) {
        (_, Cell::Text(text)) => string_literal(text),
        (ColumnType::Float, Cell::Float(number)) => cast("REAL", (number as f32).to_string()),
        (_, Cell::Float(number)) => cast("DOUBLE", number.to_string()),
        (ColumnType::Boolean, Cell::Integer(flag)) => (flag != 0).to_string(),
        (ColumnType::Decimal { precision, scale }, Cell::Integer(digits)) => {
            let sign = if digits < 0 { "-" } else { "" };
            let divisor = 10_u128.pow(scale.into());
            let whole = digits.unsigned_abs() / divisor;
            let fraction = digits.unsigned_abs() % divisor;
            let width = usize::from(scale);
            cast(
                &format!("DECIMAL({precision}, {scale})"),
                format!("{sign}{whole}.{fraction:0width$}"),
            )
        }
        (ColumnType::Date, Cell::Integer(days)) => cast(
            "DATE",
            time(days * MICROSECONDS_PER_DAY).date_naive().to_string(),
        ),
        (ColumnType::Time, Cell::Integer(micros)) => {
            cast("TIME(6)", time(micros).time().to_string())
        }
        (ColumnType::Timestamp, Cell::Integer(micros)) => {
            cast("TIMESTAMP(6)", time(micros).naive_utc().to_string())
        }
        (ColumnType::Timestamptz, Cell::Integer(micros)) => cast(
            "TIMESTAMP(6) WITH TIME ZONE",
            format!("{}+00:00", time(micros).naive_utc()),
        ),
        (ColumnType::TimestampNs, Cell::Integer(nanos)) => {
            cast("TIMESTAMP(9)", exact_time(nanos).to_string())
        }
        (ColumnType::TimestamptzNs, Cell::Integer(nanos)) => cast(
            "TIMESTAMP(9) WITH TIME ZONE",
            format!("{}+00:00", exact_time(nanos)),
        ),
        (_, Cell::Integer(number)) => number.to_string(),
        (_, Cell::Bytes(_)) => return Err("cannot be compared with bytes".into()),
    })
}

impl FromStr for Filter {
    type Err = Error;

    fn from_str(written: &str) -> Result<Self> {
        let malformed = || {
            Error::invalid("write a filter as DIM=A,B or DIM!=A or DIM>=A or DIM<=A")
                .in_field("filters")
        };

        let operator_start = written.find(SIGNS).ok_or_else(malformed)?;
        let (dimension, rest) = written.split_at(operator_start);
        let dimension = dimension.trim();
        if dimension.is_empty() {
            return Err(malformed());
        }

        let (comparison, values) = split_comparison(rest).ok_or_else(malformed)?;
        let typed = match comparison {
            Comparison::OneOf | Comparison::NoneOf => split_values(values),
            Comparison::AtLeast | Comparison::AtMost => vec![values.trim().to_owned()],
        };
        let mut values = Vec::new();
        for value in &typed {
            values.push(
                unescape(value)
                    .map_err(|error| {
                        error
                            .at(format_args!(
                                "in the filter {}",
                                text::clipped(written.trim())
                            ))
                            .in_field("filters")
                    })?
                    .to_owned(),
            );
        }
        Ok(Self {
            dimension: dimension.to_owned(),
            comparison,
            values,
        })
    }
}

/// Returns whether a value is more likely a slip than meant, as `=surgery` is in `ward==surgery`.
fn is_suspect(value: &str) -> bool {
    value.is_empty() || value.starts_with(SIGNS) || value.starts_with(QUOTES)
}

/// Returns a value as it is meant. One that looks like a slip needs a backslash before it, because
/// it would otherwise match nothing, and no one would be told.
fn unescape(typed: &str) -> Result<&str> {
    if let Some(value) = typed.strip_prefix('\\')
        && is_suspect(value)
    {
        return Ok(value);
    }
    let shown = text::clipped(typed);
    if typed.is_empty() {
        Err(Error::invalid("a value is missing")
            .hint("give one; a backslash alone stands for the empty text"))
    } else if typed.starts_with(SIGNS) {
        Err(Error::invalid(format!(
            "the value {shown} begins with a sign of comparison"
        ))
        .hint(format!(
            "compare with one of =, !=, >= and <=; if the sign is part of the value, write \
             \\{shown}"
        )))
    } else if typed.starts_with(QUOTES) {
        Err(
            Error::invalid(format!("the value {shown} begins with a quotation mark")).hint(
                format!("leave the marks out; if they are part of the value, write \\{shown}"),
            ),
        )
    } else {
        Ok(typed)
    }
}

/// Returns the comparison with which a text begins, and the rest of the text.
fn split_comparison(written: &str) -> Option<(Comparison, &str)> {
    for &comparison in Comparison::ALL {
        if let Some(rest) = written.strip_prefix(comparison.as_str()) {
            return Some((comparison, rest));
        }
    }
    None
}

/// Splits a list at its commas. A comma that belongs to a value is written `\,`.
fn split_values(list: &str) -> Vec<String> {
    let mut values: Vec<String> = Vec::new();
    for piece in list.split(',') {
        if let Some(last) = values.last_mut()
            && last.ends_with('\\')
        {
            last.pop();
            last.push(',');
            last.push_str(piece);
        } else {
            values.push(piece.to_owned());
        }
    }
    values.iter().map(|value| value.trim().to_owned()).collect()
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values: Vec<String> = self
            .values
            .iter()
            .map(|value| {
                let escape = if is_suspect(value) { "\\" } else { "" };
                format!("{escape}{}", value.replace(',', "\\,"))
            })
            .collect();
        write!(
            f,
            "{}{}{}",
            self.dimension,
            self.comparison,
            values.join(",")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sql(filter: &str, kind: ColumnType) -> Result<String> {
        filter.parse::<Filter>()?.to_sql("d", kind)
    }

    #[test]
    fn values_stay_literals() {
        assert_eq!(
            sql("d=x') OR ('1'='1, a\\,b", ColumnType::String).unwrap(),
            "(d) IN ('x'') OR (''1''=''1', 'a,b')"
        );
        assert_eq!(
            sql(
                "d >= -0.5",
                ColumnType::Decimal {
                    precision: 5,
                    scale: 2
                }
            )
            .unwrap(),
            "(d) >= CAST('-0.50' AS DECIMAL(5, 2))"
        );
        for filter in ["d=1 OR 1=1", "d=1.5", "d>1", "=1", "d"] {
            assert!(sql(filter, ColumnType::Long).is_err(), "{filter}");
        }
    }
}
