//! Computes a data file's column statistics from the values themselves. Those that the iceberg
//! crate derives from Parquet's can be wrong for long strings, and a wrong bound makes filtered
//! reads lose rows.

use arrow::array::Array;
use iceberg::spec::{Datum, PrimitiveType};
use icelock_base::Result;
use icelock_contracts::{Cell, Value, each_cell, extremes};
use parquet::data_type::ByteArray;
use parquet::file::statistics::{Statistics as ChunkStatistics, ValueStatistics};

/// A bound of a text column has at most this many characters.
const LONGEST_TEXT_BOUND: usize = 32;

/// The statistics of one column.
#[derive(Default)]
pub struct Statistics {
    pub nulls: u64,
    pub nans: u64,
    /// The lowest and the highest value, leaving out nulls and NaNs.
    range: Option<(Value, Value)>,
}

impl Statistics {
    pub fn add(&mut self, array: &dyn Array) -> Result<()> {
        self.nulls += array.null_count() as u64;
        if array.data_type().is_floating() {
            each_cell(array, |_, cell| {
                let is_nan = matches!(cell, Cell::Float(value) if value.is_nan());
                self.nans += u64::from(is_nan);
            })?;
        }

        if let Some(range) = extremes(array, |value| !value.is_nan())? {
            self.widen(range);
        }
        Ok(())
    }

    pub fn merge(&mut self, other: &Self) {
        self.nulls += other.nulls;
        self.nans += other.nans;
        if let Some((low, high)) = &other.range {
            self.widen([low.as_cell(), high.as_cell()]);
        }
    }

    /// Widens the range so that it encloses these two values.
    pub fn widen(&mut self, [lower, higher]: [Cell<'_>; 2]) {
        let (low, high) = self
            .range
            .get_or_insert_with(|| (lower.to_value(), higher.to_value()));
        if lower < low.as_cell() {
            *low = lower.to_value();
        }
        if higher > high.as_cell() {
            *high = higher.to_value();
        }
    }

    /// Returns the column's lower bound for an Iceberg manifest.
    pub fn lower(&self, kind: &PrimitiveType) -> Option<Datum> {
        let (low, _) = self.range.as_ref()?;
        match low.as_cell() {
            Cell::Text(text) => Some(Datum::string(
                text.chars().take(LONGEST_TEXT_BOUND).collect::<String>(),
            )),
            // Iceberg sorts -0.0 before 0.0, and the comparison in `widen` does not tell them
            // apart.
            Cell::Float(0.0) => datum(Cell::Float(-0.0), kind),
            low => datum(low, kind),
        }
    }

    /// Returns the column's upper bound for an Iceberg manifest.
    pub fn upper(&self, kind: &PrimitiveType) -> Option<Datum> {
        let (_, high) = self.range.as_ref()?;
        match high.as_cell() {
            Cell::Text(text) if is_too_long_for_bound(text) => {
                shortened_upper_bound(text).map(Datum::string)
            }
            // This pattern matches -0.0 too.
            Cell::Float(0.0) => datum(Cell::Float(0.0), kind),
            high => datum(high, kind),
        }
    }

    /// Returns a text column's statistics for a Parquet footer, with both bounds or neither. A
    /// shortened bound must not claim to be exact, or an engine answers `min()` with it.
    pub fn for_text_chunk(&self) -> ChunkStatistics {
        let to_bytes =
            |bound: Option<Datum>| Some(ByteArray::from(bound?.to_bytes().ok()?.into_vec()));
        let is_exact = |value: &Value| matches!(value.as_cell(), Cell::Text(text) if !is_too_long_for_bound(text));

        if let Some((low, high)) = &self.range
            && let Some(lower) = to_bytes(self.lower(&PrimitiveType::String))
            && let Some(upper) = to_bytes(self.upper(&PrimitiveType::String))
        {
            let statistics =
                ValueStatistics::new(Some(lower), Some(upper), None, Some(self.nulls), false);
            return statistics
                .with_min_is_exact(is_exact(low))
                .with_max_is_exact(is_exact(high))
                .into();
        }
        ValueStatistics::<ByteArray>::new(None, None, None, Some(self.nulls), false).into()
    }
}

fn is_too_long_for_bound(text: &str) -> bool {
    text.chars().nth(LONGEST_TEXT_BOUND).is_some()
}

/// Returns a short text that sorts above `text`. A mere prefix sorts below it, so the last
/// character of the prefix that can be raised is raised. Returns `None` if none can.
fn shortened_upper_bound(text: &str) -> Option<String> {
    let mut prefix: String = text.chars().take(LONGEST_TEXT_BOUND).collect();
    while let Some(last) = prefix.pop() {
        if let Some(raised) = char::from_u32(u32::from(last) + 1) {
            prefix.push(raised);
            return Some(prefix);
        }
    }
    None
}

/// Converts a value to a bound of this type. Binary values get no bounds.
fn datum(cell: Cell<'_>, kind: &PrimitiveType) -> Option<Datum> {
    let bytes = match (cell, kind) {
        (Cell::Text(text), _) => text.as_bytes().to_vec(),
        (Cell::Bytes(_), _) => return None,
        (Cell::Float(value), PrimitiveType::Float) => (value as f32).to_le_bytes().to_vec(),
        (Cell::Float(value), _) => value.to_le_bytes().to_vec(),
        (Cell::Integer(value), PrimitiveType::Boolean) => vec![value as u8],
        (Cell::Integer(value), PrimitiveType::Int | PrimitiveType::Date) => {
            (value as i32).to_le_bytes().to_vec()
        }
        (Cell::Integer(value), PrimitiveType::Decimal { .. }) => value.to_be_bytes().to_vec(),
        (Cell::Integer(value), _) => (value as i64).to_le_bytes().to_vec(),
    };
    Datum::try_from_bytes(&bytes, kind.clone()).ok()
}

#[cfg(test)]
mod tests {
    use arrow::array::{Float64Array, StringArray};

    use super::*;

    #[test]
    fn long_strings_get_short_bounds_that_still_enclose_them() {
        let mut statistics = Statistics::default();
        statistics
            .add(&StringArray::from(vec![Some("m"), None]))
            .unwrap();
        statistics
            .add(&StringArray::from(vec!["a".repeat(100), "z".repeat(100)]))
            .unwrap();
        assert_eq!(
            statistics.lower(&PrimitiveType::String),
            Some(Datum::string("a".repeat(32)))
        );
        assert_eq!(
            statistics.upper(&PrimitiveType::String),
            Some(Datum::string("z".repeat(31) + "{"))
        );
        let footer = statistics.for_text_chunk();
        assert_eq!(
            (footer.min_bytes_opt(), footer.null_count_opt()),
            (Some(&[b'a'; 32][..]), Some(1))
        );
        assert!(!footer.min_is_exact() && !footer.max_is_exact());
    }

    #[test]
    fn not_a_number_is_counted_and_bounds_nothing() {
        let mut statistics = Statistics::default();
        statistics
            .add(&Float64Array::from(vec![f64::NAN, 2.0, -1.0]))
            .unwrap();
        assert_eq!(statistics.nans, 1);
        assert_eq!(
            statistics.lower(&PrimitiveType::Double),
            Some(Datum::double(-1.0))
        );
        assert_eq!(
            statistics.upper(&PrimitiveType::Double),
            Some(Datum::double(2.0))
        );
    }
}
