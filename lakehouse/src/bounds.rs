//! A data file's column statistics, computed from the values themselves. Those that the iceberg crate derives from
//! Parquet's can be wrong for long strings, and a wrong bound makes filtered reads lose rows.

use arrow::array::Array;
use iceberg::spec::{DataFile, Datum, PrimitiveType};
use icelock_contracts::{Cell, Value, each_cell, extremes};
use icelock_trust::Result;
use parquet::data_type::ByteArray;
use parquet::file::statistics::{Statistics as ChunkStatistics, ValueStatistics};

use crate::Stored;

const LONGEST_TEXT_BOUND: usize = 32;

#[derive(Default)]
pub struct Statistics {
    pub nulls: u64,
    pub nans: u64,
    range: Option<(Value, Value)>,
}

impl Statistics {
    pub fn add(&mut self, array: &dyn Array) -> Result<()> {
        self.nulls += array.null_count() as u64;
        if array.data_type().is_floating() {
            each_cell(array, |_, cell| self.nans += u64::from(matches!(cell, Cell::Float(value) if value.is_nan())))?;
        }
        extremes(array, |value| !value.is_nan())?.into_iter().for_each(|ends| self.widen(ends));
        Ok(())
    }

    pub fn merge(&mut self, other: &Self) {
        (self.nulls, self.nans) = (self.nulls + other.nulls, self.nans + other.nans);
        other.range.iter().for_each(|(low, high)| self.widen([low.as_cell(), high.as_cell()]));
    }

    pub fn widen(&mut self, [lower, higher]: [Cell<'_>; 2]) {
        let (low, high) = self.range.get_or_insert_with(|| (lower.to_value(), higher.to_value()));
        if lower < low.as_cell() {
            *low = lower.to_value();
        }
        if higher > high.as_cell() {
            *high = higher.to_value();
        }
    }

    pub fn lower(&self, kind: &PrimitiveType) -> Option<Datum> {
        match self.range.as_ref()?.0.as_cell() {
            Cell::Text(text) => Some(Datum::string(text.chars().take(LONGEST_TEXT_BOUND).collect::<String>())),
            // Iceberg sorts -0.0 before 0.0, and the comparison above does not tell them apart.
            Cell::Float(0.0) => datum(Cell::Float(-0.0), kind),
            low => datum(low, kind),
        }
    }

    pub fn upper(&self, kind: &PrimitiveType) -> Option<Datum> {
        match self.range.as_ref()?.1.as_cell() {
            Cell::Text(text) if text.chars().nth(LONGEST_TEXT_BOUND).is_some() => {
                // A prefix is below the value, so its last character that can be raised is raised.
                let mut prefix: Vec<char> = text.chars().take(LONGEST_TEXT_BOUND).collect();
                let raised =
                    std::iter::from_fn(|| prefix.pop()).find_map(|last| char::from_u32(u32::from(last) + 1))?;
                Some(Datum::string(prefix.into_iter().chain([raised]).collect::<String>()))
            }
            Cell::Float(0.0) => datum(Cell::Float(0.0), kind),
            high => datum(high, kind),
        }
    }

    /// For a Parquet footer. A shortened bound must not claim to be a value, or an engine answers `min()` with it.
    pub fn of_texts(&self) -> ChunkStatistics {
        let bytes = |bound: Option<Datum>| Some(ByteArray::from(bound?.to_bytes().ok()?.into_vec()));
        let (lower, upper) =
            bytes(self.lower(&PrimitiveType::String)).zip(bytes(self.upper(&PrimitiveType::String))).unzip();
        let is_whole =
            |end: &Value| matches!(end.as_cell(), Cell::Text(text) if text.chars().nth(LONGEST_TEXT_BOUND).is_none());
        let ends = self.range.as_ref().filter(|_| lower.is_some());
        let statistics = ValueStatistics::new(lower, upper, None, Some(self.nulls), false);
        statistics
            .with_min_is_exact(ends.is_some_and(|(low, _)| is_whole(low)))
            .with_max_is_exact(ends.is_some_and(|(_, high)| is_whole(high)))
            .into()
    }
}

/// Whether two files could hold the same value in each of these fields. Unless bounds or partitions tell, they could.
pub fn may_overlap(a: &Stored, b: &Stored, fields: &[i32]) -> bool {
    let partitions = a.form.spec.fields().iter().zip(a.file.partition().iter().zip(b.file.partition().iter()));
    let mut of_the_key =
        partitions.filter(|(field, _)| a.form.key() == b.form.key() && fields.contains(&field.source_id));
    if of_the_key.any(|(_, (own, theirs))| own != theirs) {
        return false;
    }
    let (a, b) = (&a.file, &b.file);
    let is_wholly_below = |a: &DataFile, b: &DataFile, field| {
        let bounds = a.upper_bounds().get(field).zip(b.lower_bounds().get(field));
        bounds.is_some_and(|(high, low)| {
            !high.data_type().eq(&PrimitiveType::Float) && !high.data_type().eq(&PrimitiveType::Double) && high < low
        })
    };
    !fields.iter().any(|field| is_wholly_below(a, b, field) || is_wholly_below(b, a, field))
}

fn datum(cell: Cell<'_>, kind: &PrimitiveType) -> Option<Datum> {
    let bytes = match (cell, kind) {
        (Cell::Text(text), _) => text.as_bytes().to_vec(),
        (Cell::Bytes(_), _) => return None,
        (Cell::Float(value), PrimitiveType::Float) => (value as f32).to_le_bytes().to_vec(),
        (Cell::Float(value), _) => value.to_le_bytes().to_vec(),
        (Cell::Whole(value), PrimitiveType::Boolean) => vec![value as u8],
        (Cell::Whole(value), PrimitiveType::Int | PrimitiveType::Date) => (value as i32).to_le_bytes().to_vec(),
        (Cell::Whole(value), PrimitiveType::Decimal { .. }) => value.to_be_bytes().to_vec(),
        (Cell::Whole(value), _) => (value as i64).to_le_bytes().to_vec(),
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
        statistics.add(&StringArray::from(vec![Some("m"), None])).unwrap();
        statistics.add(&StringArray::from(vec!["a".repeat(100), "z".repeat(100)])).unwrap();
        assert_eq!(statistics.lower(&PrimitiveType::String), Some(Datum::string("a".repeat(32))));
        assert_eq!(statistics.upper(&PrimitiveType::String), Some(Datum::string("z".repeat(31) + "{")));
        let footer = statistics.of_texts();
        assert_eq!((footer.min_bytes_opt(), footer.null_count_opt()), (Some(&[b'a'; 32][..]), Some(1)));
        assert!(!footer.min_is_exact() && !footer.max_is_exact());
    }

    #[test]
    fn not_a_number_is_counted_and_bounds_nothing() {
        let mut statistics = Statistics::default();
        statistics.add(&Float64Array::from(vec![f64::NAN, 2.0, -1.0])).unwrap();
        assert_eq!(statistics.nans, 1);
        assert_eq!(statistics.lower(&PrimitiveType::Double), Some(Datum::double(-1.0)));
        assert_eq!(statistics.upper(&PrimitiveType::Double), Some(Datum::double(2.0)));
    }
}
