use std::fmt;
use std::str::FromStr;

use icelock_base::{Error, Result, text, word_enum};
use icelock_contracts::{Cell, ColumnType};
use icelock_lakehouse::string_literal;
use serde::{Deserialize, Serialize};

word_enum! {
    Comparison { NoneOf = "!=", AtLeast = ">=", AtMost = "<=", OneOf = "=" }
}

/// `DIM=A,B`, `DIM!=A,B`, `DIM>=A` or `DIM<=A`. Its values are only ever literals.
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

    /// The condition, for a dimension that is `expression` and has the type `kind`.
    pub fn to_sql(&self, expression: &str, kind: ColumnType) -> Result<String> {
        let literals = self.values.iter().map(|value| {
            literal(value, kind).map_err(|misfit| {
                Error::invalid(format!("in the filter on {}, {:?} {misfit}", self.dimension, text::clipped(value)))
                    .hint(format!("give a value of type {kind}"))
            })
        });
        let literals = text::list(literals.collect::<Result<Vec<_>>>()?);
        Ok(match self.comparison {
            Comparison::OneOf => format!("({expression}) IN ({literals})"),
            // "All but A" includes the rows that have no value, which SQL by itself would drop.
            Comparison::NoneOf => format!("(({expression}) NOT IN ({literals}) OR ({expression}) IS NULL)"),
            range => format!("({expression}) {range} {literals}"),
        })
    }
}

/// The value is first read as strictly as a delivered one, so a cast can neither round it nor fail.
fn literal(value: &str, kind: ColumnType) -> Result<String, icelock_contracts::ConversionError> {
    let typed = |name: &str, text: String| format!("CAST({} AS {name})", string_literal(&text));
    let time = |micros: i128| chrono::DateTime::from_timestamp_micros(micros as i64).unwrap_or_default();
    Ok(match (kind, kind.read(value)?) {
        (_, Cell::Text(text)) => string_literal(text),
        (ColumnType::Float, Cell::Float(number)) => typed("REAL", (number as f32).to_string()),
        (_, Cell::Float(number)) => typed("DOUBLE", number.to_string()),
        (ColumnType::Boolean, Cell::Integer(flag)) => (flag != 0).to_string(),
        (ColumnType::Decimal { precision, scale }, Cell::Integer(digits)) => {
            let (unit, sign) = (10_u128.pow(scale.into()), if digits < 0 { "-" } else { "" });
            let (whole, fraction, width) =
                (digits.unsigned_abs() / unit, digits.unsigned_abs() % unit, usize::from(scale));
            typed(&format!("DECIMAL({precision}, {scale})"), format!("{sign}{whole}.{fraction:0width$}"))
        }
        (ColumnType::Date, Cell::Integer(days)) => typed("DATE", time(days * 86_400_000_000).date_naive().to_string()),
        (ColumnType::Time, Cell::Integer(micros)) => typed("TIME(6)", time(micros).time().to_string()),
        (ColumnType::Timestamp, Cell::Integer(micros)) => typed("TIMESTAMP(6)", time(micros).naive_utc().to_string()),
        (ColumnType::Timestamptz, Cell::Integer(micros)) => {
            typed("TIMESTAMP(6) WITH TIME ZONE", format!("{}+00:00", time(micros).naive_utc()))
        }
        (_, Cell::Integer(number)) => number.to_string(),
        (_, Cell::Bytes(_)) => return Err("cannot be compared with bytes".into()),
    })
}

impl FromStr for Filter {
    type Err = Error;

    fn from_str(written: &str) -> Result<Self> {
        let malformed = || Error::invalid("write a filter as DIM=A,B or DIM!=A or DIM>=A or DIM<=A");
        let (dimension, rest) = written.split_at(written.find(['=', '!', '<', '>']).ok_or_else(malformed)?);
        let split = |comparison: &Comparison| Some((*comparison, rest.strip_prefix(comparison.as_str())?));
        let (comparison, values) =
            Comparison::ALL.iter().find_map(split).filter(|_| !dimension.trim().is_empty()).ok_or_else(malformed)?;
        let values = match comparison {
            Comparison::OneOf | Comparison::NoneOf => split_values(values),
            Comparison::AtLeast | Comparison::AtMost => vec![values.trim().to_owned()],
        };
        Ok(Self { dimension: dimension.trim().to_owned(), comparison, values })
    }
}

/// `\,` is a comma within a value.
fn split_values(list: &str) -> Vec<String> {
    let mut values: Vec<String> = Vec::new();
    for piece in list.split(',') {
        match values.last_mut().filter(|last| last.ends_with('\\')) {
            Some(last) => last.replace_range(last.len() - 1.., &format!(",{piece}")),
            None => values.push(piece.to_owned()),
        }
    }
    values.iter().map(|value| value.trim().to_owned()).collect()
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values: Vec<String> = self.values.iter().map(|value| value.replace(',', "\\,")).collect();
        write!(f, "{}{}{}", self.dimension, self.comparison, values.join(","))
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
        assert_eq!(sql("d=x') OR ('1'='1, a\\,b", ColumnType::String).unwrap(), "(d) IN ('x'') OR (''1''=''1', 'a,b')");
        assert_eq!(
            sql("d >= -0.5", ColumnType::Decimal { precision: 5, scale: 2 }).unwrap(),
            "(d) >= CAST('-0.50' AS DECIMAL(5, 2))"
        );
        for filter in ["d=1 OR 1=1", "d=1.5", "d>1", "=1", "d"] {
            assert!(sql(filter, ColumnType::Long).is_err(), "{filter}");
        }
    }
}
