//! JSON Lines, and arrays of objects. Numbers are read from their own digits, never by way of a float.

mod chunks;
mod value;

use std::collections::HashMap;
use std::io::{Seek, SeekFrom};

use icelock_contracts::Column;
use icelock_site::Limits;
use icelock_trust::{Check, Finding, Result};

use self::chunks::{Chunk, Chunks};
pub use self::value::{Members, Text, push_embedded};
use crate::block::{Block, FileRead, Read, Reader};
use crate::builder::ColumnBuilder;
use crate::columns::{column_named, undeclared};
use crate::csv::Spelling;
use crate::format::first_bytes;
use crate::tally::Kind;
use crate::{InputFile, parallel};

pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let work =
        |chunk: Result<Chunk>, emit: &mut dyn FnMut(_) -> bool| _ = emit(chunk.and_then(|chunk| block(reader, chunk)));
    parallel::in_order(reader.threads, chunks(reader.file, reader.limits)?, work, |block| collect(block?))?;
    Ok(Ok(Read::plainly("JSON")))
}

fn block(reader: &Reader<'_>, chunk: Chunk) -> Result<Block> {
    let (contract, mut block) = (reader.contract, Block { source_bytes: chunk.bytes.len() as u64, ..Block::default() });
    let mut builders =
        Vec::from_iter(contract.columns.iter().map(|column| ColumnBuilder::new(column, chunk.objects.len())));
    let mut positions: HashMap<String, Option<usize>> = HashMap::new();
    // Objects mostly have their keys in the order of the one before.
    let mut usual: Vec<(String, Option<usize>)> = Vec::new();
    for (range, line) in chunk.objects {
        let members = match serde_json::from_slice::<Members<'_>>(&chunk.bytes[range.clone()]) {
            Ok(Members(members)) => members,
            Err(cause) => {
                let invalid = || {
                    reader.finding(
                        Check::Format,
                        line + cause.line().saturating_sub(1) as u64,
                        "this is not valid JSON in UTF-8",
                    )
                };
                block.tally.note(Kind::Unreadable(Check::Format), || {
                    invalid().hint("look for a missing comma or quote, NaN, or a line break inside a string")
                });
                continue;
            }
        };
        // A key that is left out is a null.
        let mut values = vec![None; contract.columns.len()];
        for (place, (Text(key), value)) in members.into_iter().enumerate() {
            if usual.get(place).is_none_or(|(usual, _)| *usual != key) {
                let position = positions.get(&*key).copied().unwrap_or_else(|| {
                    *positions.entry(key.to_string()).or_insert(column_named(&contract.columns, &key))
                });
                usual.truncate(place);
                usual.push((key.to_string(), position));
            }
            let position = usual[place].1;
            match position {
                Some(position) if values[position].replace(value.get()).is_none() => {}
                Some(position) => block.tally.note(Kind::Keys, || {
                    reader
                        .finding(Check::Contract, line, "this key stands twice")
                        .in_column(&contract.columns[position].name)
                }),
                None => block.tally.note(Kind::Keys, || {
                    undeclared(&key, contract.columns.iter().map(|column| column.name.as_str()))
                        .in_file(&reader.file.name)
                        .on_line(line)
                }),
            }
        }
        block.lines.push(line);
        for (position, (builder, value)) in builders.iter_mut().zip(values).enumerate() {
            let (json, column) = (value.unwrap_or("null"), builder.column);
            match respelt_moment(column, json).filter(|_| contract.record_schema.is_none()) {
                Some(standard) => {
                    builder.push(column.read(&standard), || json.to_owned());
                    let told =
                        Finding::warning(Check::Format, "a value was read from a spelling other than the standard one");
                    block.tally.note(Kind::Respelt(position), || {
                        told.in_file(&reader.file.name).on_line(line).in_column(&column.name)
                    });
                }
                None => value::push(builder, json, &contract.reading.null_tokens),
            }
        }
        if let Some(schema) = &contract.record_schema {
            reader.check_record(schema, serde_json::from_slice(&chunk.bytes[range]).ok(), line, &mut block.tally);
        }
    }
    if let Some(refusal) = chunk.refusal {
        block.tally.note(Kind::Unreadable(refusal.check), || refusal.in_file(&reader.file.name));
    }
    let columns = builders.into_iter().map(ColumnBuilder::finish).collect::<Result<Vec<_>>>()?;
    if chunk.bytes.contains(&b'\\') || reader.has_encoded_cells() {
        // Escapes hide text from a scan of the raw file.
        reader.screen_cells(&columns, &mut block);
    }
    reader.check(columns, block)
}

/// A date or a time in another spelling, if that can be read in one way only.
fn respelt_moment(column: &Column, json: &str) -> Option<String> {
    let rivals = Spelling::rivals(column.kind).filter(|_| !column.kind.is_numeric() && !column.has_format())?;
    let Text(text) = Text::of(json).filter(|Text(text)| column.read(text).is_err())?;
    match rivals.map(|spelling| spelling.respell(text.trim(), column.kind)) {
        [Some(one), Some(other)] if one != other => None,
        [one, other] => one.or(other).filter(|standard| column.read(standard).is_ok()),
    }
}

/// Gives each object of a file, for a draft of its contract.
pub fn sample(file: &InputFile, limits: &Limits, mut visit: impl FnMut(&str)) -> Result<Option<Finding>> {
    for chunk in chunks(file, limits)? {
        let chunk = chunk?;
        chunk
            .objects
            .iter()
            .filter_map(|(range, _)| str::from_utf8(&chunk.bytes[range.clone()]).ok())
            .for_each(&mut visit);
        if chunk.refusal.is_some() {
            return Ok(chunk.refusal);
        }
    }
    Ok(None)
}

fn chunks(file: &InputFile, limits: &Limits) -> Result<Chunks<fs_err::File>> {
    let mut source = fs_err::File::open(&file.path)?;
    source.seek(SeekFrom::Start(if first_bytes(file)?.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 }))?;
    Ok(Chunks::new(source, limits.record_size))
}
