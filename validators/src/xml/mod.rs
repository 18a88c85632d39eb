//! Reads XML in which one kind of element, the contract's `recordElement`, is a row.

mod elements;

use std::collections::BTreeMap;
use std::io::{Seek, SeekFrom};

use icelock_base::{Check, Finding, Result, text};
use icelock_contracts::{Column, ColumnType, ConversionError};
use icelock_site::Limits;

pub use self::elements::Element;
use self::elements::{Elements, Found};
use crate::block::{Block, FileRead, ReadSummary, Reader};
use crate::builder::ColumnBuilder;
use crate::columns::{column_named, is_ignored, undeclared_column};
use crate::csv::push_as_stated;
use crate::format::{UTF_8_MARK, first_bytes};
use crate::tally::Kind;
use crate::{InputFile, parallel, shapes};

const CHUNK_BYTES: u64 = 512 << 10;
/// The most cells that one block may have. An element that is left out takes no room in the file,
/// but its null does in memory.
const MAX_CELLS: usize = 1 << 20;
/// How many elements a draft looks at to decide which of them are the records.
const ELEMENTS_TO_GUESS_FROM: usize = 10_000;

/// Consecutive records of a file.
#[derive(Default)]
struct Chunk {
    records: Vec<Element>,
    bytes: u64,
    /// What is wrong after those records. Nothing further is read.
    refusal: Option<Finding>,
    /// The lines of elements outside the records that have a value.
    outside_lines: Vec<u64>,
    is_last: bool,
}

/// Where in the file one of the contract's columns has been seen.
#[derive(Clone, Default)]
struct Sighting {
    /// The first line outside the records that gives the column a value.
    first_line_outside: Option<u64>,
    is_in_record: bool,
}

/// What all the chunks of a file have held.
#[derive(Default)]
struct Totals {
    has_records: bool,
    /// The line of the first element outside the records that has a value.
    first_line_outside: Option<u64>,
    /// The number of such elements.
    elements_outside: usize,
}

/// Reads an XML file, and passes its checked blocks to `collect` in order.
pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let Some(record_name) = &reader.contract.reading.record_element else {
        let refusal = Finding::error(
            Check::Format,
            "the file is XML, and the contract does not say which element is a row",
        );
        return Ok(Err(vec![refusal.hint(
            "state `recordElement` in the contract's customProperties",
        )]));
    };

    let mut elements = Some(open(reader.file, record_name, reader.limits)?);
    let mut sightings = vec![Sighting::default(); reader.contract.columns.len()];
    let chunks = std::iter::from_fn(|| {
        let chunk = next_chunk(reader, elements.as_mut()?, &mut sightings);
        if chunk.is_last {
            elements = None;
        }
        Some(chunk)
    });

    let work = |mut chunk: Chunk, emit: &mut dyn FnMut(_) -> bool| {
        let outside_lines = std::mem::take(&mut chunk.outside_lines);
        emit(read_block(reader, chunk).map(|block| (block, outside_lines)));
    };
    let mut totals = Totals::default();
    parallel::in_order(
        reader.threads,
        chunks,
        work,
        |result: Result<(Block, Vec<u64>)>| {
            let (block, outside_lines) = result?;
            totals.has_records |= !block.lines.is_empty() || block.tally.is_incomplete();
            totals.first_line_outside =
                totals.first_line_outside.or(outside_lines.first().copied());
            totals.elements_outside += outside_lines.len();
            collect(block)
        },
    )?;

    Ok(check_values_outside(
        reader,
        record_name,
        &sightings,
        &totals,
    ))
}

/// Refuses the file if values outside its records suggest that data would be lost, and otherwise
/// warns of any.
fn check_values_outside(
    reader: &Reader<'_>,
    record_name: &str,
    sightings: &[Sighting],
    totals: &Totals,
) -> FileRead {
    for (sighting, column) in sightings.iter().zip(&reader.contract.columns) {
        let is_missing_from_records = totals.has_records && !sighting.is_in_record;
        if is_missing_from_records && let Some(line) = sighting.first_line_outside {
            let refusal = reader
                .finding(
                    Check::Format,
                    line,
                    "this column has a value outside the records, and none in them",
                )
                .in_column(&column.name)
                .hint("have it written into each record, or list its element in `ignoreColumns`");
            return Err(vec![refusal]);
        }
    }

    let mut read = ReadSummary::without_warnings("XML");
    let Some(line) = totals.first_line_outside else {
        return Ok(read);
    };
    if !totals.has_records {
        let refusal = reader.finding(
            Check::Format,
            line,
            format!("the file has values, and no <{record_name}> element"),
        );
        return Err(vec![refusal.hint(
            "correct `recordElement` in the contract's customProperties",
        )]);
    }

    let elements = text::counted(totals.elements_outside, "element");
    let warning = Finding::warning(
        Check::Format,
        format!("{elements} outside the records did not count as data"),
    );
    read.warnings.push(
        warning
            .on_line(line)
            .hint("list them in the contract's `ignoreColumns`"),
    );
    Ok(read)
}

/// Returns a reader of the file's elements, which begins after any byte-order mark.
fn open<'a>(
    file: &InputFile,
    record_name: &'a str,
    limits: &'a Limits,
) -> Result<Elements<'a, fs_err::File>> {
    let mut source = fs_err::File::open(&file.path)?;
    let start = if first_bytes(file)?.starts_with(UTF_8_MARK) {
        UTF_8_MARK.len() as u64
    } else {
        0
    };
    source.seek(SeekFrom::Start(start))?;
    Ok(Elements::new(source, record_name, limits))
}

/// Reads the next records, and adds to the `sightings`, of which there is one for each of the
/// contract's columns.
fn next_chunk(
    reader: &Reader<'_>,
    elements: &mut Elements<'_, fs_err::File>,
    sightings: &mut [Sighting],
) -> Chunk {
    let columns = &reader.contract.columns;
    let max_records = MAX_CELLS
        / columns
            .iter()
            .flat_map(Column::self_and_descendants)
            .count()
            .max(1)
        + 1;
    let start = elements.bytes_read();

    let mut chunk = Chunk::default();
    while chunk.bytes < CHUNK_BYTES && chunk.records.len() < max_records {
        match elements.next() {
            Ok(Some(Found::Record(record))) => {
                note_columns_in_record(&record, columns, sightings);
                chunk.records.push(record);
            }
            Ok(Some(Found::Other(other))) if is_ignored(reader.contract, &other.name) => {}
            Ok(Some(Found::Other(mut other))) => {
                other
                    .children
                    .retain(|child| !is_ignored(reader.contract, &child.name));
                if has_most_columns(&other, columns) {
                    return Chunk {
                        refusal: Some(misnamed_record(other.line)),
                        is_last: true,
                        ..chunk
                    };
                }
                note_values_outside(
                    &other,
                    elements.depth(),
                    columns,
                    sightings,
                    &mut chunk.outside_lines,
                );
            }
            Ok(None) => {
                return Chunk {
                    is_last: true,
                    ..chunk
                };
            }
            Err(refusal) => {
                return Chunk {
                    refusal: Some(*refusal),
                    is_last: true,
                    ..chunk
                };
            }
        }
        chunk.bytes = elements.bytes_read() - start;
    }
    chunk
}

fn note_columns_in_record(record: &Element, columns: &[Column], sightings: &mut [Sighting]) {
    if sightings.iter().all(|sighting| sighting.is_in_record) {
        return;
    }
    for child in &record.children {
        if let Some(position) = column_named(columns, &child.name) {
            sightings[position].is_in_record = true;
        }
    }
}

/// Notes the columns to which an element outside the records gives a value, and its line if it has
/// any value at all. `depth` is the number of elements around it.
fn note_values_outside(
    element: &Element,
    depth: usize,
    columns: &[Column],
    sightings: &mut [Sighting],
    outside_lines: &mut Vec<u64>,
) {
    let mut has_value = element.has_text();
    for child in &element.children {
        // The attributes of the root describe the document.
        let is_root_attribute = child.is_attribute && depth == 0;
        if is_root_attribute || !child.has_text() {
            continue;
        }
        has_value = true;
        if let Some(position) = column_named(columns, &child.name) {
            sightings[position]
                .first_line_outside
                .get_or_insert(child.line);
        }
    }

    if has_value {
        outside_lines.push(element.line);
    }
}

/// Returns whether the element has children for more than half of the columns, and so looks like a
/// record.
fn has_most_columns(element: &Element, columns: &[Column]) -> bool {
    let known = element
        .children
        .iter()
        .filter(|child| column_named(columns, &child.name).is_some())
        .count();
    known * 2 > columns.len()
}

fn misnamed_record(line: u64) -> Finding {
    Finding::error(
        Check::Format,
        "this element has the columns of a record, and another name",
    )
    .on_line(line)
    .hint("have it renamed, correct `recordElement`, or list it in `ignoreColumns`")
}

/// Converts a chunk to the contract's types and checks it.
fn read_block(reader: &Reader<'_>, chunk: Chunk) -> Result<Block> {
    let columns = &reader.contract.columns;
    let mut block = Block {
        source_bytes: chunk.bytes,
        ..Block::default()
    };
    let mut builders = Vec::from_iter(
        columns
            .iter()
            .map(|column| ColumnBuilder::new(column, chunk.records.len())),
    );
    let mut is_named = vec![false; columns.len()];
    for record in &chunk.records {
        push_record(reader, record, &mut builders, &mut is_named, &mut block);
    }
    block.absent = shapes::unset_positions(&is_named);
    if let Some(refusal) = chunk.refusal {
        block.tally.note(Kind::Unreadable(refusal.check), || {
            refusal.in_file(&reader.file.name)
        });
    }

    let typed = builders
        .into_iter()
        .map(|builder| builder.finish().map(Some))
        .collect::<Result<_>>()?;
    let typed = reader.with_partitions(typed, &mut block)?;
    // Character references and comments hide text from a scan of the raw file.
    reader.screen_cells(&typed, &mut block);
    reader.check_records(&typed, &mut block)?;
    reader.check(typed, block)
}

/// Pushes one value to each column, and notes the record's elements that are not in the contract.
fn push_record(
    reader: &Reader<'_>,
    record: &Element,
    builders: &mut [ColumnBuilder<'_>],
    is_named: &mut [bool],
    block: &mut Block,
) {
    let columns = &reader.contract.columns;
    let mut refuse = |refusal: Finding| {
        block.tally.note(Kind::Keys, || {
            refusal.in_file(&reader.file.name).on_line(record.line)
        })
    };

    let mut values = vec![Vec::new(); columns.len()];
    for child in &record.children {
        match column_named(columns, &child.name) {
            Some(position) => {
                is_named[position] = true;
                values[position].push(child);
            }
            None if is_ignored(reader.contract, &child.name) => {}
            None => refuse(undeclared_column(
                &child.name,
                columns.iter().map(|column| column.name.as_str()),
            )),
        }
    }

    // The text of <price currency="EUR">5</price> is the column that has the element's name.
    let record_text = Element {
        text: record.text.clone(),
        ..Element::default()
    };
    if record.has_text() {
        match column_named(columns, &record.name) {
            Some(position) => values[position].push(&record_text),
            None => refuse(undeclared_column(&record.name, [])),
        }
    }

    block.lines.push(record.line);
    for (builder, elements) in builders.iter_mut().zip(values) {
        push_value(builder, &elements);
    }
}

/// Pushes one value, which is made of all the `elements` that have the column's name in one parent.
fn push_value(builder: &mut ColumnBuilder<'_>, elements: &[&Element]) {
    let kind = builder.column.kind;
    let pushed = match elements {
        [] => return builder.push_null(),
        [only] if only.is_nil && !only.has_text() && only.children.is_empty() => {
            return builder.push_null();
        }
        _ if kind == ColumnType::List => return push_list(builder, elements),
        [only] if kind == ColumnType::Struct && (!only.children.is_empty() || !only.has_text()) => {
            push_struct(builder, only)
        }
        [only] if only.children.is_empty() => return push_as_stated(builder, &only.text),
        [_] => Err(
            format!("has attributes or elements in it, and the column has the type {kind}").into(),
        ),
        _ => Err("stands twice in its record, and the column is no array".into()),
    };
    if let Err(misfit) = pushed {
        builder.push(Err(misfit), || elements[0].text.trim().to_owned());
    }
}

/// Pushes a list. Its items are the elements themselves, unless there is one element that wraps
/// them.
fn push_list(builder: &mut ColumnBuilder<'_>, elements: &[&Element]) {
    let item_column = builder.children[0].column;
    let items = match elements {
        [wrapper] if wraps_items(wrapper, item_column) => wrapper.children.iter().collect(),
        _ => elements.to_vec(),
    };
    for item in items {
        push_value(&mut builder.children[0], &[item]);
    }
    builder.close_nested(true);
}

/// Returns whether an element only wraps the items of a list: it has no text and no attributes, and
/// its children all have one name, which is not that of a field of an item.
fn wraps_items(element: &Element, item_column: &Column) -> bool {
    let is_item = |child: &Element| {
        !child.is_attribute
            && child.name == element.children[0].name
            && column_named(&item_column.children, &child.name).is_none()
    };
    !element.has_text() && element.children.iter().all(is_item)
}

fn push_struct(builder: &mut ColumnBuilder<'_>, element: &Element) -> Result<(), ConversionError> {
    let fields = &builder.column.children;
    let mut values = vec![Vec::new(); fields.len()];
    for child in &element.children {
        let position = column_named(fields, &child.name)
            .ok_or("has an element or an attribute that is not in the contract")?;
        values[position].push(child);
    }

    let element_text = Element {
        text: element.text.clone(),
        ..Element::default()
    };
    if element.has_text() {
        let position = column_named(fields, &element.name)
            .ok_or("has text of its own, and no field of its own name for it")?;
        values[position].push(&element_text);
    }

    for (field, elements) in builder.children.iter_mut().zip(values) {
        push_value(field, &elements);
    }
    builder.close_nested(true);
    Ok(())
}

/// Calls `visit` with each record of a file, for a draft of its contract. Returns the name of the
/// records' element.
pub fn sample(
    file: &InputFile,
    limits: &Limits,
    mut visit: impl FnMut(&Element),
) -> Result<Result<String, Finding>> {
    let record_name = match guess_record_name(file, limits)? {
        Ok(record_name) => record_name,
        Err(refusal) => return Ok(Err(refusal)),
    };

    let mut elements = open(file, &record_name, limits)?;
    loop {
        match elements.next() {
            Ok(Some(Found::Record(record))) => visit(&record),
            Ok(Some(Found::Other(_))) => {}
            Ok(None) => return Ok(Ok(record_name.clone())),
            Err(refusal) => return Ok(Err(*refusal)),
        }
    }
}

/// What is known of the elements with one name at one depth.
#[derive(Default)]
struct Candidate {
    count: u64,
    has_values: bool,
}

/// Guesses which element is a row. That is the outermost that repeats and has children, or else the
/// outermost below the root that has values, or else the outermost of all.
fn guess_record_name(file: &InputFile, limits: &Limits) -> Result<Result<String, Finding>> {
    // The key is a depth and a name, so the outermost elements come first.
    let mut candidates = BTreeMap::<(usize, String), Candidate>::new();
    let mut elements = open(file, "", limits)?;
    for _ in 0..ELEMENTS_TO_GUESS_FROM {
        let element = match elements.next() {
            Ok(Some(Found::Other(element) | Found::Record(element))) => element,
            Ok(None) => break,
            Err(refusal) => return Ok(Err(*refusal)),
        };
        let depth = elements.depth();
        let has_values = element
            .children
            .iter()
            .any(|child| !child.is_attribute || depth > 0);
        let candidate = candidates.entry((depth, element.name)).or_default();
        candidate.count += 1;
        candidate.has_values |= has_values;
    }

    let repeated = candidates.iter().find(|(_, candidate)| candidate.count > 1);
    let with_values = candidates
        .iter()
        .find(|((depth, _), candidate)| *depth > 0 && candidate.has_values);
    let outermost = candidates.first_key_value();
    match repeated.or(with_values).or(outermost) {
        Some(((_, name), _)) => Ok(Ok(name.clone())),
        None => Ok(Err(Finding::error(Check::Format, "the XML has no records")
            .hint("give a file with some rows"))),
    }
}
