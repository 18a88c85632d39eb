//! Encodes a flat column of text.

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use icelock_contracts::{Cell, RecentCache, text_extremes};
use parquet::basic::Encoding;
use parquet::errors::Result;

use super::EncodedColumn;
use super::dictionary::Dictionary;
use super::pages::{self, ChunkWriter};
use crate::Statistics;

/// Encodes a column as one chunk. If a dictionary is wanted and grows too large, the remaining
/// pages are plain.
pub fn encode(
    parts: &[&ArrayRef],
    wanted: Encoding,
    mut writer: ChunkWriter<'_>,
) -> Result<EncodedColumn> {
    let pages = pages::split_into_pages(parts, writer.page_rows(), |part| {
        total_bytes(part.as_string())
    });
    let total_rows = parts.iter().map(|part| part.len()).sum();
    let mut dictionary_and_cache = if wanted == Encoding::RLE_DICTIONARY {
        Some((Dictionary::default(), RecentCache::new(total_rows)))
    } else {
        None
    };
    let mut statistics = Statistics::default();
    let mut codes = Vec::new();

    for rows in &pages {
        statistics.nulls += rows
            .iter()
            .map(|part| part.null_count() as u64)
            .sum::<u64>();

        if let Some((dictionary, cache)) = &mut dictionary_and_cache
            && dictionary.has_room()
        {
            codes.clear();
            for part in rows {
                let texts = part.as_string::<i32>();
                let code_of_row = |row| {
                    u64::from(cache.get_or_compute_for_row(texts, row, || {
                        dictionary.code(texts.value(row), write_plain)
                    }))
                };
                match texts.nulls() {
                    Some(nulls) => codes.extend(nulls.valid_indices().map(code_of_row)),
                    None => codes.extend((0..texts.len()).map(code_of_row)),
                }
            }
            writer.add_codes_page(rows, &codes, dictionary.entries())?;
        } else {
            add_plain_page(rows, &mut writer, &mut statistics)?;
        }
    }

    if let Some((dictionary, _)) = dictionary_and_cache {
        // The dictionary has each value of the coded pages, so it gives their bounds.
        if let Some(low) = dictionary.values().min()
            && let Some(high) = dictionary.values().max()
        {
            statistics.widen([Cell::Text(low), Cell::Text(high)]);
        }
        writer.add_dictionary_page(&dictionary.plain, dictionary.entries())?;
    }

    let chunk = writer.close(statistics.for_text_chunk(), None)?;
    Ok(EncodedColumn {
        chunks: vec![chunk],
        statistics,
    })
}

/// Adds a page of plain values, and widens the column's bounds to enclose them.
fn add_plain_page(
    rows: &[ArrayRef],
    writer: &mut ChunkWriter<'_>,
    statistics: &mut Statistics,
) -> Result<()> {
    let page = writer.begin_page(rows);
    for part in rows {
        let texts = part.as_string::<i32>();
        if let Some(range) = text_extremes(texts) {
            statistics.widen(range);
        }
        write_all_plain(texts, page);
    }
    writer.end_page(rows, Encoding::PLAIN)
}

fn total_bytes(texts: &StringArray) -> usize {
    (texts.value_offsets()[texts.len()] - texts.value_offsets()[0]) as usize
}

/// Appends a text in Parquet's plain encoding: its length in four bytes, and then its bytes.
fn write_plain(text: &str, out: &mut Vec<u8>) {
    out.extend((text.len() as u32).to_le_bytes());
    out.extend_from_slice(text.as_bytes());
}

/// Does what [`write_plain`] does for each text that is not null, but faster.
fn write_all_plain(texts: &StringArray, out: &mut Vec<u8>) {
    const STRIDE: usize = 64;

    let bytes = texts.value_data();
    let nulls = texts.nulls();
    let mut at = out.len();
    out.resize(at + total_bytes(texts) + 4 * texts.len() + STRIDE, 0);

    for (row, [start, end]) in texts.value_offsets().array_windows().enumerate() {
        if nulls.is_some_and(|nulls| nulls.is_null(row)) {
            continue;
        }
        let length = (end - start) as usize;
        let start = *start as usize;

        out[at..at + 4].copy_from_slice(&(length as u32).to_le_bytes());
        at += 4;
        match bytes[start..].first_chunk::<STRIDE>() {
            // A copy of a fixed length needs no call. The next value overwrites the excess.
            Some(stride) if length <= STRIDE => out[at..at + STRIDE].copy_from_slice(stride),
            _ => out[at..at + length].copy_from_slice(&bytes[start..start + length]),
        }
        at += length;
    }
    out.truncate(at);
}
