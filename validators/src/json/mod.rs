//! JSON Lines, and arrays of objects. Numbers are read from their own digits, never by way of a float.

mod chunks;

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{Seek, SeekFrom};

use icelock_contracts::{Column, ColumnType};
use icelock_trust::{Check, Result};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use self::chunks::{Chunk, Chunks};
use crate::block::{Block, FileRead, Read, Reader};
use crate::builder::ColumnBuilder;
use crate::columns::{column_named, undeclared};
use crate::format::first_bytes;
use crate::parallel;
use crate::tally::Kind;

/// An object's members in their order. A map would drop a repeated key without a word.
struct Members<'a>(Vec<(Text<'a>, &'a RawValue)>);

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let mut file = fs_err::File::open(&reader.file.path)?;
    file.seek(SeekFrom::Start(if first_bytes(reader.file)?.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 }))?;
    let work =
        |chunk: Result<Chunk>, emit: &mut dyn FnMut(_) -> bool| _ = emit(chunk.and_then(|chunk| block(reader, chunk)));
    parallel::in_order(reader.threads, Chunks::new(file, reader.limits.record_size), work, |block| collect(block?))?;
    Ok(Ok(Read::plainly("JSON")))
}

fn block(reader: &Reader<'_>, chunk: Chunk) -> Result<Block> {
    let (contract, mut block) = (reader.contract, Block { source_bytes: chunk.bytes.len() as u64, ..Block::default() });
    let mut builders =
        Vec::from_iter(contract.columns.iter().map(|column| ColumnBuilder::new(column.kind, chunk.objects.len())));
    let mut positions: HashMap<String, Option<usize>> = HashMap::new();
    for (range, line) in chunk.objects {
        let members = match serde_json::from_slice::<Members<'_>>(&chunk.bytes[range]) {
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
        for (Text(key), value) in members {
            let position = positions
                .get(&*key)
                .copied()
                .unwrap_or_else(|| *positions.entry(key.to_string()).or_insert(column_named(contract, &key)));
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
        for ((builder, column), value) in builders.iter_mut().zip(&contract.columns).zip(values) {
            push(builder, column, value.unwrap_or("null"), &contract.reading.null_tokens);
        }
    }
    if let Some(refusal) = chunk.refusal {
        block.tally.note(Kind::Unreadable(refusal.check), || refusal.in_file(&reader.file.name));
    }
    let columns = builders.into_iter().map(ColumnBuilder::finish).collect::<Result<Vec<_>>>()?;
    // Escapes hide text from a scan of the raw file.
    if chunk.bytes.contains(&b'\\') {
        reader.scan_cells(&columns, &mut block);
    }
    reader.check(columns, block)
}

fn push(builder: &mut ColumnBuilder, column: &Column, json: &str, null_tokens: &[String]) {
    let is_text = column.kind == ColumnType::String;
    match json.as_bytes().first() {
        Some(b'n') => builder.push_null(),
        Some(b'"') => match serde_json::from_str(json) {
            Ok(Text(text)) if !is_text && (text.is_empty() || null_tokens.iter().any(|token| *token == text)) => {
                builder.push_null()
            }
            Ok(Text(text)) => builder.push(column.read(&text), || text.to_string()),
            Err(_) => builder.push(Err("is not valid Unicode".into()), || json.to_owned()),
        },
        Some(b'{' | b'[') => builder
            .push(Err(format!("is nested, and the column has the type {}", column.kind).into()), || json.to_owned()),
        _ if is_text => builder.push(Err("is not a JSON string".into()), || json.to_owned()),
        _ => builder.push(column.read(json), || json.to_owned()),
    }
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
