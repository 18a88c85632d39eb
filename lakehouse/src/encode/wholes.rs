//! A flat column that Parquet stores as integers: whole numbers, short decimals, dates and times.

use arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Int32Type, Int64Type, Time64MicrosecondType, TimeUnit,
    TimestampMicrosecondType,
};
use icelock_contracts::{Cell, Recent, vectorized};
use parquet::basic::{Encoding, Type as PhysicalType};
use parquet::errors::Result;
use parquet::file::metadata::ColumnIndexBuilder;
use parquet::file::statistics::Statistics as ChunkStatistics;

use super::Chunk;
use super::dictionary::Dictionary;
use super::pages::{self, Pages};
use crate::bounds::Statistics;

/// Appends an array's values that are not null.
pub type Gather = fn(&dyn Array, &mut Vec<i64>);

pub fn gatherer(kind: &DataType, stored: PhysicalType) -> Option<Gather> {
    Some(match kind {
        _ if !matches!(stored, PhysicalType::INT32 | PhysicalType::INT64) => return None,
        DataType::Int32 => gather::<Int32Type>,
        DataType::Int64 => gather::<Int64Type>,
        DataType::Date32 => gather::<Date32Type>,
        DataType::Decimal128(..) => gather::<Decimal128Type>,
        DataType::Time64(TimeUnit::Microsecond) => gather::<Time64MicrosecondType>,
        DataType::Timestamp(TimeUnit::Microsecond, _) => gather::<TimestampMicrosecondType>,
        _ => return None,
    })
}

/// A decimal is stored as an integer only if its precision fits one.
fn gather<T: ArrowPrimitiveType<Native: Into<i128>>>(array: &dyn Array, values: &mut Vec<i64>) {
    match array.as_primitive::<T>() {
        full if full.null_count() == 0 => values.extend(full.values().iter().map(|value| (*value).into() as i64)),
        some => values.extend(some.iter().flatten().map(|value| value.into() as i64)),
    }
}

pub fn encode(
    parts: &[&ArrayRef],
    gather: Gather,
    wanted: Encoding,
    mut pages: Pages<'_>,
) -> Result<(Chunk, Statistics)> {
    let is_32_bits = pages.leaf.physical_type() == PhysicalType::INT32;
    let plain = |value: i64, out: &mut Vec<u8>| match is_32_bits {
        true => out.extend((value as i32).to_le_bytes()),
        false => out.extend(value.to_le_bytes()),
    };
    let all_rows = parts.iter().map(|part| part.len()).sum();
    let mut coding = (wanted == Encoding::RLE_DICTIONARY).then(|| (Dictionary::default(), Recent::new(all_rows)));
    let (mut values, mut codes) = (Vec::new(), Vec::new());
    let (mut index, mut nulls, mut ends) = (ColumnIndexBuilder::new(pages.leaf.physical_type()), 0, None);
    for rows in pages::cut(parts, |_| 0) {
        values.clear();
        rows.iter().for_each(|part| gather(part, &mut values));
        let (low, high) = vectorized(
            #[inline(always)]
            || {
                let (mut low, mut high) = (i64::MAX, i64::MIN);
                for value in &values {
                    (low, high) = (low.min(*value), high.max(*value));
                }
                (low, high)
            },
        );
        let [mut lower, mut upper] = [Vec::new(), Vec::new()];
        if !values.is_empty() {
            ends = Some(ends.map_or((low, high), |(least, most)| (low.min(least), high.max(most))));
            plain(low, &mut lower);
            plain(high, &mut upper);
        }
        let absent = pages::count(&rows) - values.len();
        index.append(values.is_empty(), lower, upper, absent as i64);
        nulls += absent as u64;

        if let Some((dictionary, recent)) = coding.as_mut().filter(|(dictionary, _)| dictionary.has_room()) {
            codes.clear();
            codes
                .extend(values.iter().map(|value| u64::from(recent.or_ask(*value, || dictionary.code(*value, plain)))));
            pages.add_codes(&rows, &codes, dictionary.entries())?;
        } else {
            all_plain(&values, is_32_bits, pages.begin(&rows));
            pages.end(&rows, Encoding::PLAIN)?;
        }
    }
    if let Some((dictionary, _)) = coding {
        pages.add_dictionary(&dictionary.plain, dictionary.entries())?;
    }

    let (low, high) = ends.unzip();
    let in_footer = match is_32_bits {
        true => {
            ChunkStatistics::int32(low.map(|low| low as i32), high.map(|high| high as i32), None, Some(nulls), false)
        }
        false => ChunkStatistics::int64(low, high, None, Some(nulls), false),
    };
    let mut statistics = Statistics::default();
    statistics.nulls = nulls;
    ends.into_iter().for_each(|(low, high)| statistics.widen([Cell::Whole(low.into()), Cell::Whole(high.into())]));
    Ok((pages.close(in_footer, Some(index))?.into(), statistics))
}

/// With the room made first, the compiler copies many values at a time.
fn all_plain(values: &[i64], is_32_bits: bool, out: &mut Vec<u8>) {
    let start = out.len();
    if is_32_bits {
        out.resize(start + 4 * values.len(), 0);
        for (bytes, value) in out[start..].as_chunks_mut::<4>().0.iter_mut().zip(values) {
            *bytes = (*value as i32).to_le_bytes();
        }
    } else {
        out.resize(start + 8 * values.len(), 0);
        for (bytes, value) in out[start..].as_chunks_mut::<8>().0.iter_mut().zip(values) {
            *bytes = value.to_le_bytes();
        }
    }
}
