//! Reads JSON Lines, and JSON arrays of objects. Numbers are read from their own digits, never by
//! way of a float.
//!
//! A file is cut into chunks of whole objects. A chunk whose objects all have the same flat layout
//! is converted a column at a time. Any other chunk is parsed object by object, which is slower but
//! can say what is wrong.

mod chunks;
mod regular;
mod size;
mod value;

use std::collections::HashMap;
use std::io::{Read as _, Seek, SeekFrom, Take};

use icelock_base::{Check, Finding, Result, text};
use icelock_contracts::{Column, ColumnType, json_of};
use icelock_site::Limits;
use serde_json::value::RawValue;

use self::chunks::{Chunk, Chunks};
use self::regular::{NULL, NUMBER, RegularChunk, TEXT};
pub use self::size::{MAX_VALUES, TOO_MANY_VALUES, has_too_many_values, too_many_values};
use self::value::Origin;
pub use self::value::{Members, Text, push_embedded};
use crate::block::{Block, FileRead, ReadSummary, Reader};
use crate::builder::{ColumnBuilder, TypedColumn};
use crate::columns::{column_named, is_ignored, undeclared_column};
use crate::csv::{PlainColumn, Spelling};
use crate::format::{UTF_8_MARK, first_bytes};
use crate::tally::{Kind, Tally};
use crate::{InputFile, limit, parallel, shapes};

/// The most cells that one block may have. A key that is left out takes no room in the file, but
/// its null does in memory.
const MAX_CELLS: usize = 1 << 20;
/// The character with which DOS marks the end of a file.
const CTRL_Z: u8 = 0x1a;

/// Reads a JSON file, and passes its checked blocks to `collect` in order.
pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let fields = reader
        .contract
        .columns
        .iter()
        .flat_map(|column| column.self_and_descendants())
        .count();
    let max_objects = (MAX_CELLS / fields.max(1)).max(1);

    let work = |chunk: Result<Chunk>, emit: &mut dyn FnMut(Result<Block>) -> bool| match chunk {
        Ok(chunk) => {
            for piece in chunk.split(max_objects) {
                if !emit(read_block(reader, piece)) {
                    break;
                }
            }
        }
        Err(fault) => {
            emit(Err(fault));
        }
    };
    let chunks = open_chunks(reader.file, reader.limits)?;
    parallel::in_order(reader.threads, chunks, work, |block| collect(block?))?;
    Ok(Ok(ReadSummary::without_warnings("JSON")))
}

/// Converts a chunk to the contract's types and checks it.
fn read_block(reader: &Reader<'_>, chunk: Chunk) -> Result<Block> {
    let contract = reader.contract;
    let mut block = Block {
        source_bytes: chunk.bytes.len() as u64,
        ..Block::default()
    };

    // A record schema has to see each object as a whole.
    let columns = if contract.record_schema.is_none()
        && let Some(regular) = RegularChunk::parse(&chunk, &contract.columns)
    {
        read_by_column(reader, &chunk, &regular, &mut block)?
    } else {
        read_by_object(reader, &chunk, &mut block)?
    };
    let columns = reader.with_partitions(columns.into_iter().map(Some).collect(), &mut block)?;

    if let Some(refusal) = chunk.refusal {
        block.tally.note(Kind::Unreadable(refusal.check), || {
            refusal.in_file(&reader.file.name)
        });
    }
    // Escapes hide text from a scan of the raw file.
    let has_escapes = memchr::memchr(b'\\', &chunk.bytes).is_some();
    if has_escapes || reader.has_encoded_cells() {
        reader.screen_cells(&columns, &mut block);
    }
    reader.check(columns, block)
}

/// Converts a regular chunk one column at a time.
fn read_by_column(
    reader: &Reader<'_>,
    chunk: &Chunk,
    regular: &RegularChunk<'_>,
    block: &mut Block,
) -> Result<Vec<TypedColumn>> {
    let grid = &regular.grid;
    let null_token = ["null".to_owned()];
    block
        .lines
        .extend(chunk.objects.iter().map(|(_, line)| line));

    let mut columns = Vec::with_capacity(regular.members.len());
    for (position, (column, member)) in reader
        .contract
        .columns
        .iter()
        .zip(&regular.members)
        .enumerate()
    {
        let null_tokens: &[String] = if member.kinds & NULL == 0 {
            &[]
        } else {
            &null_token
        };
        let plain = PlainColumn {
            grid,
            in_file: member.in_file,
            null_tokens,
        };
        let has_only_plain_kinds = member.kinds & !plain_kinds(column) == 0;
        if has_only_plain_kinds && let Some(array) = plain.read(column) {
            columns.push(TypedColumn {
                array,
                misfits: Vec::new(),
            });
            continue;
        }

        let mut builder = ColumnBuilder::new(column, grid.rows);
        for (range, line) in grid.column(member.in_file).zip(&block.lines) {
            push_cell(
                reader,
                &mut builder,
                position,
                &grid.text[range],
                *line,
                &mut block.tally,
            );
        }
        columns.push(builder.finish()?);
    }
    Ok(columns)
}

/// Returns, as bits, the kinds of JSON values that [`PlainColumn`] can read for this column.
fn plain_kinds(column: &Column) -> u8 {
    match column.kind {
        ColumnType::String => NULL | TEXT,
        ColumnType::Date if column.notation.null_tokens.is_empty() => NULL | TEXT,
        ColumnType::Date => NULL,
        _ => NULL | NUMBER,
    }
}

/// Converts any chunk one object at a time, and notes what is wrong with each object.
fn read_by_object(
    reader: &Reader<'_>,
    chunk: &Chunk,
    block: &mut Block,
) -> Result<Vec<TypedColumn>> {
    let contract = reader.contract;
    let mut builders = Vec::from_iter(
        contract
            .columns
            .iter()
            .map(|column| ColumnBuilder::new(column, chunk.objects.len())),
    );
    let mut key_cache = KeyCache::default();
    let mut is_named = vec![false; contract.columns.len()];

    for (range, line) in chunk.objects.iter().cloned() {
        let json = &chunk.bytes[range];
        let members = match serde_json::from_slice::<Members<'_>>(json) {
            Ok(Members(members)) => members,
            Err(cause) => {
                block.tally.note(Kind::Unreadable(Check::Format), || {
                    invalid_json(reader, line, &cause)
                });
                continue;
            }
        };
        if members.len() as u64 > reader.limits.columns {
            block.tally.note(Kind::Unreadable(Check::Limit), || {
                too_many_keys(reader, line)
            });
            continue;
        }

        let values = values_by_column(reader, members, &mut key_cache, line, &mut block.tally);
        block.lines.push(line);
        for (position, (builder, value)) in builders.iter_mut().zip(values).enumerate() {
            is_named[position] |= value.is_some();
            // A key that is left out is a null.
            push_cell(
                reader,
                builder,
                position,
                value.unwrap_or("null"),
                line,
                &mut block.tally,
            );
        }
        if let Some(schema) = &contract.record_schema {
            reader.check_record(
                schema,
                record_for_schema(reader, json)?,
                block.lines.len() - 1,
                line,
                &mut block.tally,
            );
        }
    }
    block.absent = shapes::unset_positions(&is_named);
    builders.into_iter().map(ColumnBuilder::finish).collect()
}

/// Returns an object's value for each of the contract's columns, and notes keys that are repeated
/// or unknown.
fn values_by_column<'a>(
    reader: &Reader<'_>,
    members: Vec<(Text<'a>, &'a RawValue)>,
    key_cache: &mut KeyCache,
    line: u64,
    tally: &mut Tally,
) -> Vec<Option<&'a str>> {
    let columns = &reader.contract.columns;
    let mut values = vec![None; columns.len()];
    for (index, (Text(key), value)) in members.into_iter().enumerate() {
        match key_cache.column_of(index, &key, columns) {
            Some(position) => {
                let earlier = values[position].replace(value.get());
                if earlier.is_some() {
                    tally.note(Kind::Keys, || {
                        let finding =
                            reader.finding(Check::Contract, line, "this key stands twice");
                        finding.in_column(&columns[position].name)
                    });
                }
            }
            None if is_ignored(reader.contract, &key) => {}
            None => tally.note(Kind::Keys, || {
                let names = columns.iter().map(|column| column.name.as_str());
                undeclared_column(&key, names)
                    .in_file(&reader.file.name)
                    .on_line(line)
            }),
        }
    }
    values
}

/// Remembers the position of the column that each key names, or `None` for a key that names no
/// column.
#[derive(Default)]
struct KeyCache {
    by_key: HashMap<String, Option<usize>>,
    /// The keys in the order in which they were last seen. Most objects have the order of the one
    /// before.
    in_order: Vec<(String, Option<usize>)>,
}

impl KeyCache {
    /// Returns the position of the column that `key` names. `index` is the key's place in its
    /// object, and an object's keys must be looked up in order.
    #[inline]
    fn column_of(&mut self, index: usize, key: &str, columns: &[Column]) -> Option<usize> {
        if let Some((expected_key, position)) = self.in_order.get(index)
            && expected_key == key
        {
            return *position;
        }

        let position = match self.by_key.get(key) {
            Some(&position) => position,
            None => {
                let position = column_named(columns, key);
                self.by_key.insert(key.to_owned(), position);
                position
            }
        };
        self.in_order.truncate(index);
        self.in_order.push((key.to_owned(), position));
        position
    }
}

fn invalid_json(reader: &Reader<'_>, first_line: u64, cause: &serde_json::Error) -> Finding {
    let line = first_line + cause.line().saturating_sub(1) as u64;
    reader
        .finding(Check::Format, line, "this is not valid JSON in UTF-8")
        .hint("look for a missing comma or quote, NaN, or a line break inside a string")
}

fn too_many_keys(reader: &Reader<'_>, line: u64) -> Finding {
    let problem = format!(
        "this record has more than {}",
        text::counted(reader.limits.columns, "key")
    );
    limit("columns", problem)
        .in_file(&reader.file.name)
        .on_line(line)
}

/// Returns a record as the contract's JSON Schema should see it: without ignored keys, and with the
/// partition values of its folder. Returns `None` if serde cannot hold the record.
fn record_for_schema(reader: &Reader<'_>, json: &[u8]) -> Result<Option<serde_json::Value>> {
    let Ok(mut record) = serde_json::from_slice::<serde_json::Map<_, _>>(json) else {
        return Ok(None);
    };
    if !reader.contract.reading.ignored_names.is_empty() {
        record.retain(|key, _| !is_ignored(reader.contract, key));
    }
    for partition in reader.partitions {
        let column = &reader.contract.columns[partition.position];
        if partition.value.is_valid(0) || column.is_kept_as_null {
            record
                .entry(&column.name)
                .or_insert(json_of(column, &partition.value, 0)?);
        }
    }
    Ok(Some(record.into()))
}

/// Pushes one value to the column at `position`, and warns if it is a date or a time that had to be
/// respelt.
fn push_cell(
    reader: &Reader<'_>,
    builder: &mut ColumnBuilder<'_>,
    position: usize,
    json: &str,
    line: u64,
    tally: &mut Tally,
) {
    let column = builder.column;
    match respelt_time(column, json) {
        Some(standard) if reader.contract.record_schema.is_none() => {
            builder.push(column.read(&standard), || json.to_owned());
            tally.note(Kind::Respelt(position), || {
                Finding::warning(
                    Check::Format,
                    "a value was read from a spelling other than the standard one",
                )
                .in_file(&reader.file.name)
                .on_line(line)
                .in_column(&column.name)
            });
        }
        _ => value::push(builder, json, Origin::File),
    }
}

/// Returns the standard spelling of a date or a time that is spelt otherwise, if it can be read in
/// one way only.
fn respelt_time(column: &Column, json: &str) -> Option<String> {
    if column.kind.is_numeric() || column.has_format() {
        return None;
    }
    let spellings = Spelling::alternatives(column.kind)?;
    let Text(text) = Text::from_json(json)?;
    if column.read(&text).is_ok() {
        return None;
    }

    let standard = match spellings.map(|spelling| spelling.normalize(text.trim(), column.kind)) {
        [Some(one), Some(other)] if one != other => return None,
        [one, other] => one.or(other)?,
    };
    if column.read(&standard).is_err() {
        return None;
    }
    Some(standard)
}

/// Calls `visit` with each object of a file, for a draft of its contract. Returns the finding that
/// ended the reading, if there is one.
pub fn sample(
    file: &InputFile,
    limits: &Limits,
    mut visit: impl FnMut(&str),
) -> Result<Option<Finding>> {
    for chunk in open_chunks(file, limits)? {
        let chunk = chunk?;
        for (range, _) in &chunk.objects {
            if let Ok(object) = str::from_utf8(&chunk.bytes[range.clone()]) {
                visit(object);
            }
        }
        if chunk.refusal.is_some() {
            return Ok(chunk.refusal);
        }
    }
    Ok(None)
}

/// Returns the chunks of a file, which leave out a byte-order mark and a final Ctrl-Z.
fn open_chunks(file: &InputFile, limits: &Limits) -> Result<Chunks<Take<fs_err::File>>> {
    let mut source = fs_err::File::open(&file.path)?;
    let mut last_byte = Vec::new();
    source.seek(SeekFrom::Start(file.bytes.saturating_sub(1)))?;
    source.read_to_end(&mut last_byte)?;

    let start = if first_bytes(file)?.starts_with(UTF_8_MARK) {
        UTF_8_MARK.len() as u64
    } else {
        0
    };
    let length = if last_byte == [CTRL_Z] {
        file.bytes.saturating_sub(start + 1)
    } else {
        u64::MAX
    };
    source.seek(SeekFrom::Start(start))?;
    Ok(Chunks::new(source.take(length), limits.record_size))
}

#[cfg(test)]
mod tests {
    use arrow::array::ArrayRef;
    use icelock_contracts::Contract;
    use icelock_site::Source;

    use super::*;
    use crate::protocol::Made;
    use crate::screen::Screen;

    #[test]
    fn a_regular_chunk_gives_the_same_by_column_as_by_object() {
        let kinds = [
            "string",
            "bigint",
            "date",
            "decimal(5,2)",
            "double",
            "boolean",
        ];
        let usual = [
            "\"a text of é and more, {too}\"",
            "-12",
            "\"2024-02-29\"",
            "1.50",
            "2e-3",
            "true",
        ];
        let odd = r#"null "null" "" "NA" "7" 007 0 1. 1.505 1E+2 - "3/25/2024" "a\\"b" [1] {} nul 1,"c0":1 "#;
        let odd = Vec::from_iter(odd.split(' ').chain(usual).chain(["\"a\tb\"", " 1", "1 "]));
        let columns = kinds
            .iter()
            .zip(0..)
            .map(|(kind, n)| format!("{{name: c{n}, physicalType: '{kind}'}}"));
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
            is_scanned: false,
            waived: Vec::new(),
            is_escaped: false,
        };

        let mut random = fastrand::Rng::with_seed(1);
        let mut taken = 0;
        for _ in 0..10_000 {
            let null_tokens =
                ["NA", "2024-02-29", "-12"].map(String::from)[..random.usize(..4)].to_vec();
            for column in &mut contract.columns {
                column.notation.null_tokens = null_tokens.clone();
            }

            let mut order = Vec::from_iter(0..kinds.len());
            random.shuffle(&mut order);
            let mut text = String::new();
            for _ in 0..4 {
                let mut members = Vec::new();
                for &n in &order {
                    let value = if random.u8(..12) == 0 {
                        odd[random.usize(..odd.len())]
                    } else {
                        usual[n]
                    };
                    members.push(format!("\"c{n}\": {value}"));
                }
                text += &format!("{{{}}}\n", members.join(","));
            }

            let chunk = Chunks::new(text.as_bytes(), 1000).next().unwrap().unwrap();
            let Some(regular) = RegularChunk::parse(&chunk, &contract.columns) else {
                continue;
            };
            let reader = Reader {
                file: &file,
                contract: &contract,
                schema: contract.arrow_schema(),
                screen: &Screen {
                    scan: None,
                    labels: None,
                },
                made: &Made::Delivered,
                partitions: &[],
                limits: &Limits::default(),
                threads: 1,
            };

            let mut quick = Block::default();
            let mut careful = Block::default();
            let by_column =
                arrays_and_misfits(read_by_column(&reader, &chunk, &regular, &mut quick).unwrap());
            let by_object =
                arrays_and_misfits(read_by_object(&reader, &chunk, &mut careful).unwrap());
            assert_eq!(
                (by_column, quick.lines),
                (by_object, careful.lines),
                "{text}"
            );
            taken += 1;
        }
        assert!(taken > 3000, "{taken}");
    }

    fn arrays_and_misfits(columns: Vec<TypedColumn>) -> Vec<(ArrayRef, usize)> {
        columns
            .into_iter()
            .map(|typed| (typed.array, typed.misfits.len()))
            .collect()
    }
}
