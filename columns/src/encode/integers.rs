//! Encodes a flat column that Parquet stores as integers: whole numbers, short decimals, dates and
//! times.

use arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Int32Type, Int64Type, Time64MicrosecondType, TimeUnit,
    TimestampMicrosecondType, TimestampNanosecondType,
};
use icelock_contracts::{Cell, RecentCache, vectorized};
use parquet::basic::{Encoding, Type as PhysicalType};
use parquet::errors::Result;
use parquet::file::metadata::ColumnIndexBuilder;
use parquet::file::statistics::Statistics as ChunkStatistics;

use super::EncodedColumn;
use super::dictionary::Dictionary;
use super::pages::{self, ChunkWriter};
use crate::Statistics;

/// A function that appends those of an array's values that are not null.
pub type Gather = fn(&dyn Array, &mut Vec<i64>);

/// Returns the function that reads a column of this type, or `None` if this module cannot encode
/// the column.
pub fn gatherer_for(kind: &DataType, physical_type: PhysicalType) -> Option<Gather> {
    if !matches!(physical_type, PhysicalType::INT32 | PhysicalType::INT64) {
        return None;
    }

    let gatherer: Gather = match kind {
        DataType::Int32 => gather::<Int32Type>,
        DataType::Int64 => gather::<Int64Type>,
        DataType::Date32 => gather::<Date32Type>,
        DataType::Decimal128(..) => gather::<Decimal128Type>,
        DataType::Time64(TimeUnit::Microsecond) => gather::<Time64MicrosecondType>,
        DataType::Timestamp(TimeUnit::Microsecond, _) => gather::<TimestampMicrosecondType>,
        DataType::Timestamp(TimeUnit::Nanosecond, _) => gather::<TimestampNanosecondType>,
        _ => return None,
    };
    Some(gatherer)
}

/// The casts lose nothing, because a decimal is stored as an integer only if its precision fits
/// one.
fn gather<T: ArrowPrimitiveType<Native: Into<i128>>>(array: &dyn Array, values: &mut Vec<i64>) {
    let array = array.as_primitive::<T>();
    if array.null_count() == 0 {
        values.extend(array.values().iter().map(|value| (*value).into() as i64));
    } else {
        values.extend(array.iter().flatten().map(|value| value.into() as i64));
    }
}

/// Encodes a column as one chunk. If a dictionary is wanted and grows too large, the remaining
/// pages are plain.
pub fn encode(
    parts: &[&ArrayRef],
    gather: Gather,
    wanted: Encoding,
    mut writer: ChunkWriter<'_>,
) -> Result<EncodedColumn> {
    let physical_type = writer.leaf.physical_type();
    let width = if physical_type == PhysicalType::INT32 {
        Width::Bits32
    } else {
        Width::Bits64
    };
    let write_plain = |value: i64, out: &mut Vec<u8>| width.write_plain(value, out);

    let total_rows = parts.iter().map(|part| part.len()).sum();
    let mut dictionary_and_cache = if wanted == Encoding::RLE_DICTIONARY {
        Some((Dictionary::default(), RecentCache::new(total_rows)))
    } else {
        None
    };
    let mut summary = ChunkSummary {
        width,
        page_index: ColumnIndexBuilder::new(physical_type),
        nulls: 0,
        range: None,
    };
    let mut values: Vec<i64> = Vec::new();
    let mut codes = Vec::new();

    // Integers are so small that only the number of rows limits a page.
    for rows in pages::split_into_pages(parts, writer.page_rows(), |_| 0) {
        values.clear();
        for part in &rows {
            gather(part, &mut values);
        }
        summary.add_page(&values, pages::count_rows(&rows) - values.len());

        if let Some((dictionary, cache)) = &mut dictionary_and_cache
            && dictionary.has_room()
        {
            let code_of = |value: &i64| {
                u64::from(cache.get_or_compute(*value, || dictionary.code(*value, write_plain)))
            };
            codes.clear();
            codes.extend(values.iter().map(code_of));
            writer.add_codes_page(&rows, &codes, dictionary.entries())?;
        } else {
            width.write_all_plain(&values, writer.begin_page(&rows));
            writer.end_page(&rows, Encoding::PLAIN)?;
        }
    }
    if let Some((dictionary, _)) = dictionary_and_cache {
        writer.add_dictionary_page(&dictionary.plain, dictionary.entries())?;
    }

    let statistics = summary.iceberg_statistics();
    let footer_statistics = summary.footer_statistics();
    let chunk = writer.close(footer_statistics, Some(summary.page_index))?;
    Ok(EncodedColumn {
        chunks: vec![chunk],
        statistics,
    })
}

/// The bounds and the nulls of a chunk, and of each of its pages.
struct ChunkSummary {
    width: Width,
    page_index: ColumnIndexBuilder,
    nulls: u64,
    /// The lowest and the highest value, or `None` while there have been only nulls.
    range: Option<(i64, i64)>,
}

impl ChunkSummary {
    fn add_page(&mut self, values: &[i64], nulls: usize) {
        let mut lower_bound = Vec::new();
        let mut upper_bound = Vec::new();
        if !values.is_empty() {
            let (low, high) = min_and_max(values);
            self.width.write_plain(low, &mut lower_bound);
            self.width.write_plain(high, &mut upper_bound);
            self.range = match self.range {
                Some((lowest, highest)) => Some((lowest.min(low), highest.max(high))),
                None => Some((low, high)),
            };
        }

        self.page_index
            .append(values.is_empty(), lower_bound, upper_bound, nulls as i64);
        self.nulls += nulls as u64;
    }

    fn iceberg_statistics(&self) -> Statistics {
        let mut statistics = Statistics::default();
        statistics.nulls = self.nulls;
        if let Some((low, high)) = self.range {
            statistics.widen([Cell::Integer(low.into()), Cell::Integer(high.into())]);
        }
        statistics
    }

    fn footer_statistics(&self) -> ChunkStatistics {
        let (low, high) = self.range.unzip();
        let nulls = Some(self.nulls);
        match self.width {
            Width::Bits32 => ChunkStatistics::int32(
                low.map(|low| low as i32),
                high.map(|high| high as i32),
                None,
                nulls,
                false,
            ),
            Width::Bits64 => ChunkStatistics::int64(low, high, None, nulls, false),
        }
    }
}

fn min_and_max(values: &[i64]) -> (i64, i64) {
    vectorized(
        #[inline(always)]
        || {
            let mut low = i64::MAX;
            let mut high = i64::MIN;
            for value in values {
                low = low.min(*value);
                high = high.max(*value);
            }
            (low, high)
        },
    )
}

/// The size in which Parquet stores a column's integers.
#[derive(Clone, Copy)]
enum Width {
    Bits32,
    Bits64,
}

impl Width {
    /// Appends a value in Parquet's plain encoding.
    fn write_plain(self, value: i64, out: &mut Vec<u8>) {
        match self {
            Self::Bits32 => out.extend((value as i32).to_le_bytes()),
            Self::Bits64 => out.extend(value.to_le_bytes()),
        }
    }

    /// Appends all values in that encoding. The room is made first, so that the compiler copies
    /// many at a time.
    fn write_all_plain(self, values: &[i64], out: &mut Vec<u8>) {
        let start = out.len();
        match self {
            Self::Bits32 => {
                out.resize(start + 4 * values.len(), 0);
                for (bytes, value) in out[start..].as_chunks_mut::<4>().0.iter_mut().zip(values) {
                    *bytes = (*value as i32).to_le_bytes();
                }
            }
            Self::Bits64 => {
                out.resize(start + 8 * values.len(), 0);
                for (bytes, value) in out[start..].as_chunks_mut::<8>().0.iter_mut().zip(values) {
                    *bytes = value.to_le_bytes();
                }
            }
        }
    }
}
