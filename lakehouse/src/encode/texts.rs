//! A flat column of text.

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use icelock_contracts::{Cell, Recent, text_extremes};
use parquet::basic::Encoding;
use parquet::errors::Result;

use super::Chunk;
use super::dictionary::Dictionary;
use super::pages::{self, Pages};
use crate::bounds::Statistics;

pub fn encode(parts: &[&ArrayRef], wanted: Encoding, mut pages: Pages<'_>) -> Result<(Chunk, Statistics)> {
    let (all, mut statistics) = (pages::cut(parts, |part| bytes_of(part.as_string())), Statistics::default());
    let all_rows = parts.iter().map(|part| part.len()).sum();
    let mut coding = (wanted == Encoding::RLE_DICTIONARY).then(|| (Dictionary::default(), Recent::new(all_rows)));
    let mut codes = Vec::new();
    for rows in &all {
        let texts = || rows.iter().map(|part| part.as_string::<i32>());
        statistics.nulls += texts().map(|part| part.null_count() as u64).sum::<u64>();
        if let Some((dictionary, recent)) = coding.as_mut().filter(|(dictionary, _)| dictionary.has_room()) {
            codes.clear();
            for part in texts() {
                let code = |row| u64::from(recent.or_ask_about(part, row, || dictionary.code(part.value(row), plain)));
                match part.nulls() {
                    Some(nulls) => codes.extend(nulls.valid_indices().map(code)),
                    None => codes.extend((0..part.len()).map(code)),
                }
            }
            pages.add_codes(rows, &codes, dictionary.entries())?;
        } else {
            let page = pages.begin(rows);
            for part in texts() {
                text_extremes(part).into_iter().for_each(|ends| statistics.widen(ends));
                all_plain(part, page);
            }
            pages.end(rows, Encoding::PLAIN)?;
        }
    }
    if let Some((dictionary, _)) = coding {
        let ends = dictionary.values().min().zip(dictionary.values().max());
        ends.into_iter().for_each(|(low, high)| statistics.widen([Cell::Text(low), Cell::Text(high)]));
        pages.add_dictionary(&dictionary.plain, dictionary.entries())?;
    }
    Ok((pages.close(statistics.of_texts(), None)?.into(), statistics))
}

fn bytes_of(texts: &StringArray) -> usize {
    (texts.value_offsets()[texts.len()] - texts.value_offsets()[0]) as usize
}

fn plain(text: &str, out: &mut Vec<u8>) {
    out.extend((text.len() as u32).to_le_bytes());
    out.extend_from_slice(text.as_bytes());
}

fn all_plain(texts: &StringArray, out: &mut Vec<u8>) {
    const STRIDE: usize = 64;
    let (bytes, nulls, mut at) = (texts.value_data(), texts.nulls(), out.len());
    out.resize(at + bytes_of(texts) + 4 * texts.len() + STRIDE, 0);
    for (row, [start, end]) in texts.value_offsets().array_windows().enumerate() {
        if nulls.is_some_and(|nulls| nulls.is_null(row)) {
            continue;
        }
        let (start, length) = (*start as usize, (end - start) as usize);
        out[at..at + 4].copy_from_slice(&(length as u32).to_le_bytes());
        at += 4;
        match bytes[start..].first_chunk::<STRIDE>() {
            // A copy of a fixed length needs no call. The next value overwrites the excess.
            Some(more) if length <= STRIDE => out[at..at + STRIDE].copy_from_slice(more),
            _ => out[at..at + length].copy_from_slice(&bytes[start..start + length]),
        }
        at += length;
    }
    out.truncate(at);
}
