//! JSON Lines, and arrays of objects. Numbers are read from their own digits, never by way of a float.

mod chunks;
mod regular;
mod size;
mod value;

use std::collections::HashMap;
use std::io::{Read as _, Seek, SeekFrom, Take};

use icelock_contracts::{Column, ColumnType, json_of};
use icelock_site::Limits;
use icelock_trust::{Check, Finding, Result, text};

use self::chunks::{Chunk, Chunks};
use self::regular::{Member, NULL, NUMBER, Regular, TEXT};
pub use self::size::{MOST_VALUES, TOO_MANY_VALUES, has_too_many_values, too_many_values};
pub use self::value::{Members, Text, push_embedded};
use crate::block::{Block, FileRead, Read, Reader};
use crate::builder::{ColumnBuilder, Typed};
use crate::columns::{column_named, is_ignored, undeclared};
use crate::csv::{PlainColumn, Spelling};
use crate::format::{UTF_8_MARK, first_bytes};
use crate::tally::{Kind, Tally};
use crate::{InputFile, limit, parallel};

/// In one block. A key that is left out takes no room in the file, but its null does in memory.
const MOST_CELLS: usize = 1 << 20;

pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let fields = reader.contract.columns.iter().flat_map(|column| column.family()).count();
    let most_objects = (MOST_CELLS / fields.max(1)).max(1);
    let work = |chunk: Result<Chunk>, emit: &mut dyn FnMut(Result<Block>) -> bool| match chunk {
        Ok(chunk) => _ = chunk.cut(most_objects).into_iter().all(|piece| emit(block(reader, piece))),
        Err(fault) => _ = emit(Err(fault)),
    };
    parallel::in_order(reader.threads, chunks(reader.file, reader.limits)?, work, |block| collect(block?))?;
    Ok(Ok(Read::plainly("JSON")))
}

fn block(reader: &Reader<'_>, chunk: Chunk) -> Result<Block> {
    let (contract, mut block) = (reader.contract, Block { source_bytes: chunk.bytes.len() as u64, ..Block::default() });
    let columns = match contract.record_schema.is_none().then(|| Regular::of(&chunk, &contract.columns)).flatten() {
        Some(regular) => by_column(reader, &chunk, &regular, &mut block)?,
        None => by_object(reader, &chunk, &mut block)?,
    };
    let columns = reader.with_partitions(columns.into_iter().map(Some).collect(), &mut block)?;
    if let Some(refusal) = chunk.refusal {
        block.tally.note(Kind::Unreadable(refusal.check), || refusal.in_file(&reader.file.name));
    }
    if memchr::memchr(b'\\', &chunk.bytes).is_some() || reader.has_encoded_cells() {
        // Escapes hide text from a scan of the raw file.
        reader.screen_cells(&columns, &mut block);
    }
    reader.check(columns, block)
}

fn by_column(reader: &Reader<'_>, chunk: &Chunk, regular: &Regular<'_>, block: &mut Block) -> Result<Vec<Typed>> {
    let (contract, Regular { grid, members }, null) = (reader.contract, regular, ["null".to_owned()]);
    block.lines.extend(chunk.objects.iter().map(|(_, line)| line));
    let read = |(position, (column, &Member { in_file, kinds })): (usize, (&Column, _))| {
        let plain_kinds = match column.kind {
            ColumnType::String => NULL | TEXT,
            ColumnType::Date if column.notation.null_tokens.is_empty() => NULL | TEXT,
            ColumnType::Date => NULL,
            _ => NULL | NUMBER,
        };
        let plain = PlainColumn { grid, in_file, null_tokens: if kinds & NULL == 0 { &[] } else { &null } };
        if let Some(array) = (kinds & !plain_kinds == 0).then(|| plain.read(column)).flatten() {
            return Ok(Typed { array, misfits: Vec::new() });
        }
        let mut builder = ColumnBuilder::new(column, grid.rows);
        for (range, line) in grid.column(in_file).zip(&block.lines) {
            push(reader, &mut builder, position, &grid.text[range], *line, &mut block.tally);
        }
        builder.finish()
    };
    contract.columns.iter().zip(members).enumerate().map(read).collect()
}

fn by_object(reader: &Reader<'_>, chunk: &Chunk, block: &mut Block) -> Result<Vec<Typed>> {
    let contract = reader.contract;
    let mut builders =
        Vec::from_iter(contract.columns.iter().map(|column| ColumnBuilder::new(column, chunk.objects.len())));
    let mut positions: HashMap<String, Option<usize>> = HashMap::new();
    // Objects mostly have their keys in the order of the one before.
    let mut usual: Vec<(String, Option<usize>)> = Vec::new();
    for (range, line) in chunk.objects.iter().cloned() {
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
        if members.len() as u64 > reader.limits.columns {
            let problem = format!("this record has more than {}", text::counted(reader.limits.columns, "key"));
            let refusal = limit("columns", problem).in_file(&reader.file.name).on_line(line);
            block.tally.note(Kind::Unreadable(Check::Limit), || refusal);
            continue;
        }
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
                None if is_ignored(contract, &key) => {}
                None => block.tally.note(Kind::Keys, || {
                    undeclared(&key, contract.columns.iter().map(|column| column.name.as_str()))
                        .in_file(&reader.file.name)
                        .on_line(line)
                }),
            }
        }
        block.lines.push(line);
        for (position, (builder, value)) in builders.iter_mut().zip(values).enumerate() {
            push(reader, builder, position, value.unwrap_or("null"), line, &mut block.tally);
        }
        if let Some(schema) = &contract.record_schema {
            reader.check_record(schema, as_loaded(reader, &chunk.bytes[range])?, line, &mut block.tally);
        }
    }
    builders.into_iter().map(ColumnBuilder::finish).collect()
}

/// A record as its schema is to judge it: without ignored keys, and with the values of its folder.
fn as_loaded(reader: &Reader<'_>, json: &[u8]) -> Result<Option<serde_json::Value>> {
    let Ok(mut record) = serde_json::from_slice::<serde_json::Map<_, _>>(json) else { return Ok(None) };
    if !reader.contract.reading.ignored_names.is_empty() {
        record.retain(|key, _| !is_ignored(reader.contract, key));
    }
    for partition in reader.partitions {
        let column = &reader.contract.columns[partition.position];
        if partition.value.is_valid(0) || column.is_kept_as_null {
            record.entry(&column.name).or_insert(json_of(column, &partition.value, 0)?);
        }
    }
    Ok(Some(record.into()))
}

fn push(
    reader: &Reader<'_>,
    builder: &mut ColumnBuilder<'_>,
    position: usize,
    json: &str,
    line: u64,
    tally: &mut Tally,
) {
    let (contract, column) = (reader.contract, builder.column);
    let Some(standard) = respelt_moment(column, json).filter(|_| contract.record_schema.is_none()) else {
        return value::push(builder, json, true);
    };
    builder.push(column.read(&standard), || json.to_owned());
    let told = Finding::warning(Check::Format, "a value was read from a spelling other than the standard one");
    tally.note(Kind::Respelt(position), || told.in_file(&reader.file.name).on_line(line).in_column(&column.name));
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

/// Without a byte-order mark, and without DOS's final Ctrl-Z.
fn chunks(file: &InputFile, limits: &Limits) -> Result<Chunks<Take<fs_err::File>>> {
    let mut source = fs_err::File::open(&file.path)?;
    let mut last = Vec::new();
    source.seek(SeekFrom::Start(file.bytes.saturating_sub(1)))?;
    source.read_to_end(&mut last)?;
    let start = if first_bytes(file)?.starts_with(UTF_8_MARK) { UTF_8_MARK.len() as u64 } else { 0 };
    let length = if last == [0x1a] { file.bytes.saturating_sub(start + 1) } else { u64::MAX };
    source.seek(SeekFrom::Start(start))?;
    Ok(Chunks::new(source.take(length), limits.record_size))
}

#[cfg(test)]
mod tests {
    use icelock_contracts::Contract;
    use icelock_site::Source;

    use super::*;
    use crate::protocol::Made;
    use crate::screen::Screen;

    #[test]
    fn a_regular_chunk_gives_the_same_by_column_as_by_object() {
        let kinds = ["string", "bigint", "date", "decimal(5,2)", "double", "boolean"];
        let usual = ["\"a text of é and more, {too}\"", "-12", "\"2024-02-29\"", "1.50", "2e-3", "true"];
        let odd = r#"null "null" "" "NA" "7" 007 0 1. 1.505 1E+2 - "3/25/2024" "a\\"b" [1] {} nul 1,"c0":1 "#;
        let odd = Vec::from_iter(odd.split(' ').chain(usual).chain(["\"a\tb\"", " 1", "1 "]));
        let columns = kinds.iter().zip(0..).map(|(kind, n)| format!("{{name: c{n}, physicalType: '{kind}'}}"));
        let text = format!(
            "{{apiVersion: v3.1.0, schema: [{{name: t, properties: [{}]}}]}}",
            Vec::from_iter(columns).join(", ")
        );
        let mut contract = Contract::parse(&Source::new("c.yaml", text.as_bytes()), None).unwrap();
        let file = InputFile {
            name: "a".into(),
            path: "a".into(),
            bytes: 0,
            holds_rows: true,
            delivered: None,
            waived: Vec::new(),
            is_escaped: false,
        };
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..10_000 {
            let null_tokens = ["NA", "2024-02-29", "-12"].map(String::from)[..random.usize(..4)].to_vec();
            contract.columns.iter_mut().for_each(|column| column.notation.null_tokens = null_tokens.clone());
            let (mut order, mut text) = (Vec::from_iter(0..kinds.len()), String::new());
            random.shuffle(&mut order);
            for _ in 0..4 {
                let mut value = |n: usize| if random.u8(..12) == 0 { odd[random.usize(..odd.len())] } else { usual[n] };
                text += &format!(
                    "{{{}}}\n",
                    Vec::from_iter(order.iter().map(|n| format!("\"c{n}\": {}", value(*n)))).join(",")
                );
            }
            let chunk = Chunks::new(text.as_bytes(), 1000).next().unwrap().unwrap();
            let Some(regular) = Regular::of(&chunk, &contract.columns) else { continue };
            let (schema, screen) = (contract.arrow_schema(), &Screen { scan: None, labels: None });
            let (made, limits) = (&Made::Delivered, &Limits::default());
            let reader =
                Reader { file: &file, contract: &contract, schema, screen, made, partitions: &[], limits, threads: 1 };
            let [mut quick, mut careful] = [Block::default(), Block::default()];
            let both = [by_column(&reader, &chunk, &regular, &mut quick), by_object(&reader, &chunk, &mut careful)];
            let [by_column, by_object] = both.map(|columns| {
                Vec::from_iter(columns.unwrap().into_iter().map(|typed| (typed.array, typed.misfits.len())))
            });
            assert_eq!((by_column, quick.lines), (by_object, careful.lines), "{text}");
            taken += 1;
        }
        assert!(taken > 3000, "{taken}");
    }
}
