//! XML in which one kind of element is a row.

mod elements;

use std::collections::BTreeMap;
use std::io::{Seek, SeekFrom};

use icelock_contracts::{Column, ColumnType, Misfit};
use icelock_site::Limits;
use icelock_trust::{Check, Finding, Result, text};

pub use self::elements::Element;
use self::elements::{Elements, Found};
use crate::block::{Block, FileRead, Read, Reader};
use crate::builder::ColumnBuilder;
use crate::columns::{column_named, is_ignored, undeclared};
use crate::csv::push_as_stated;
use crate::format::{UTF_8_MARK, first_bytes};
use crate::tally::Kind;
use crate::{InputFile, parallel};

const CHUNK_BYTES: u64 = 512 << 10;
/// In one block. An element that is left out takes no room in the file, but its null does in memory.
const MOST_CELLS: usize = 1 << 20;

#[derive(Default)]
struct Chunk {
    records: Vec<Element>,
    bytes: u64,
    /// What is wrong after those records. Nothing further is read.
    refusal: Option<Finding>,
    /// The lines of elements outside the records that have a value.
    outside: Vec<u64>,
}

/// For each column: the first line outside the records that gives it a value, and whether any record does.
type Sources = Vec<(Option<u64>, bool)>;

pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let Some(record_name) = &reader.contract.reading.record_element else {
        let refusal =
            Finding::error(Check::Format, "the file is XML, and the contract does not say which element is a row");
        return Ok(Err(vec![refusal.hint("state `recordElement` in the contract's customProperties")]));
    };
    let mut elements = Some(open(reader.file, record_name, reader.limits)?);
    let mut sources = vec![(None, false); reader.contract.columns.len()];
    let chunks = std::iter::from_fn(|| {
        let (chunk, is_last) = next_chunk(reader, elements.as_mut()?, &mut sources);
        if is_last {
            elements = None;
        }
        Some(chunk)
    });
    let work = |mut chunk: Chunk, emit: &mut dyn FnMut(_) -> bool| {
        let outside = std::mem::take(&mut chunk.outside);
        emit(block(reader, chunk).map(|block| (block, outside)));
    };
    let mut has_records = false;
    let mut first_outside = None;
    let mut outside_count = 0;
    parallel::in_order(reader.threads, chunks, work, |read: Result<(Block, Vec<u64>)>| {
        let (block, outside) = read?;
        has_records |= !block.lines.is_empty() || block.tally.is_incomplete();
        first_outside = first_outside.or(outside.first().copied());
        outside_count += outside.len();
        collect(block)
    })?;

    let mut misplaced =
        sources.iter().zip(&reader.contract.columns).filter(|((_, is_in_record), _)| has_records && !is_in_record);
    if let Some((line, column)) = misplaced.find_map(|((line, _), column)| Some(((*line)?, column))) {
        let refusal =
            reader.finding(Check::Format, line, "this column has a value outside the records, and none in them");
        return Ok(Err(vec![
            refusal
                .in_column(&column.name)
                .hint("have it written into each record, or list its element in `ignoreColumns`"),
        ]));
    }
    let mut read = Read::plainly("XML");
    if let Some(line) = first_outside {
        if !has_records {
            let refusal =
                reader.finding(Check::Format, line, format!("the file has values, and no <{record_name}> element"));
            return Ok(Err(vec![refusal.hint("correct `recordElement` in the contract's customProperties")]));
        }
        let problem = format!("{} outside the records did not count as data", text::counted(outside_count, "element"));
        read.warnings.push(
            Finding::warning(Check::Format, problem).on_line(line).hint("list them in the contract's `ignoreColumns`"),
        );
    }
    Ok(Ok(read))
}

fn open<'a>(file: &InputFile, record_name: &'a str, limits: &'a Limits) -> Result<Elements<'a, fs_err::File>> {
    let mut source = fs_err::File::open(&file.path)?;
    source.seek(SeekFrom::Start(if first_bytes(file)?.starts_with(UTF_8_MARK) { 3 } else { 0 }))?;
    Ok(Elements::new(source, record_name, limits))
}

/// Also returns whether it is the last.
fn next_chunk(reader: &Reader<'_>, elements: &mut Elements<'_, fs_err::File>, sources: &mut Sources) -> (Chunk, bool) {
    let columns = &reader.contract.columns;
    let most_records = MOST_CELLS / columns.iter().flat_map(Column::family).count().max(1) + 1;
    let start = elements.bytes_read();
    let mut chunk = Chunk::default();
    while chunk.bytes < CHUNK_BYTES && chunk.records.len() < most_records {
        match elements.next() {
            Ok(Some(Found::Record(record))) => {
                if sources.iter().any(|(_, is_in_record)| !is_in_record) {
                    for position in record.children.iter().filter_map(|child| column_named(columns, &child.name)) {
                        sources[position].1 = true;
                    }
                }
                chunk.records.push(record);
            }
            Ok(Some(Found::Other(other))) if is_ignored(reader.contract, &other.name) => {}
            Ok(Some(Found::Other(mut other))) => {
                other.children.retain(|child| !is_ignored(reader.contract, &child.name));
                let known = other.children.iter().filter(|child| column_named(columns, &child.name).is_some()).count();
                if known * 2 > columns.len() {
                    let problem = "this element has the columns of a record, and another name";
                    let refusal = Finding::error(Check::Format, problem).on_line(other.line);
                    chunk.refusal =
                        Some(refusal.hint("have it renamed, correct `recordElement`, or list it in `ignoreColumns`"));
                    return (chunk, true);
                }
                // The attributes of the root describe the document.
                let is_value = |child: &Element| child.has_text() && !(child.is_attribute && elements.depth() == 0);
                for child in other.children.iter().filter(|child| is_value(child)) {
                    if let Some(position) = column_named(columns, &child.name) {
                        sources[position].0.get_or_insert(child.line);
                    }
                }
                if other.has_text() || other.children.iter().any(is_value) {
                    chunk.outside.push(other.line);
                }
            }
            Ok(None) => return (chunk, true),
            Err(refusal) => return (Chunk { refusal: Some(*refusal), ..chunk }, true),
        }
        chunk.bytes = elements.bytes_read() - start;
    }
    (chunk, false)
}

fn block(reader: &Reader<'_>, chunk: Chunk) -> Result<Block> {
    let columns = &reader.contract.columns;
    let mut block = Block { source_bytes: chunk.bytes, ..Block::default() };
    let mut builders = Vec::from_iter(columns.iter().map(|column| ColumnBuilder::new(column, chunk.records.len())));
    for record in &chunk.records {
        let mut values = vec![Vec::new(); columns.len()];
        let mut refuse =
            |refusal: Finding| block.tally.note(Kind::Keys, || refusal.in_file(&reader.file.name).on_line(record.line));
        for child in &record.children {
            match column_named(columns, &child.name) {
                Some(position) => values[position].push(child),
                None if is_ignored(reader.contract, &child.name) => {}
                None => refuse(undeclared(&child.name, columns.iter().map(|column| column.name.as_str()))),
            }
        }
        // The text of <price currency="EUR">5</price> is the column that has the element's name.
        let own_text = Element { text: record.text.clone(), ..Element::default() };
        match column_named(columns, &record.name) {
            _ if !record.has_text() => {}
            Some(position) => values[position].push(&own_text),
            None => refuse(undeclared(&record.name, [])),
        }
        block.lines.push(record.line);
        for (builder, elements) in builders.iter_mut().zip(values) {
            push(builder, &elements);
        }
    }
    if let Some(refusal) = chunk.refusal {
        block.tally.note(Kind::Unreadable(refusal.check), || refusal.in_file(&reader.file.name));
    }
    let typed = builders.into_iter().map(|builder| builder.finish().map(Some)).collect::<Result<_>>()?;
    let typed = reader.with_partitions(typed, &mut block)?;
    // Character references and comments hide text from a scan of the raw file.
    reader.screen_cells(&typed, &mut block);
    reader.check_records(&typed, &mut block)?;
    reader.check(typed, block)
}

/// `elements` are all that have the column's name in one parent.
fn push(builder: &mut ColumnBuilder<'_>, elements: &[&Element]) {
    let kind = builder.column.kind;
    let pushed = match elements {
        [] => return builder.push_null(),
        [only] if only.is_nil && !only.has_text() && only.children.is_empty() => return builder.push_null(),
        _ if kind == ColumnType::List => return push_list(builder, elements),
        [only] if kind == ColumnType::Struct && (!only.children.is_empty() || !only.has_text()) => {
            push_struct(builder, only)
        }
        [only] if only.children.is_empty() => return push_as_stated(builder, &only.text),
        [_] => Err(format!("has attributes or elements in it, and the column has the type {kind}").into()),
        _ => Err("stands twice in its record, and the column is no array".into()),
    };
    if let Err(misfit) = pushed {
        builder.push(Err(misfit), || elements[0].text.trim().to_owned());
    }
}

/// The items are the elements themselves, unless one element wraps them.
fn push_list(builder: &mut ColumnBuilder<'_>, elements: &[&Element]) {
    let item = builder.children[0].column;
    let wraps = |element: &Element| {
        let is_item = |child: &Element| {
            !child.is_attribute
                && child.name == element.children[0].name
                && column_named(&item.children, &child.name).is_none()
        };
        !element.has_text() && element.children.iter().all(is_item)
    };
    let items = match elements {
        [wrapper] if wraps(wrapper) => wrapper.children.iter().collect(),
        _ => elements.to_vec(),
    };
    for item in items {
        push(&mut builder.children[0], &[item]);
    }
    builder.close_nested(true);
}

fn push_struct(builder: &mut ColumnBuilder<'_>, element: &Element) -> Result<(), Misfit> {
    let fields = &builder.column.children;
    let mut values = vec![Vec::new(); fields.len()];
    for child in &element.children {
        values
            [column_named(fields, &child.name).ok_or("has an element or an attribute that is not in the contract")?]
        .push(child);
    }
    let own_text = Element { text: element.text.clone(), ..Element::default() };
    if element.has_text() {
        let position =
            column_named(fields, &element.name).ok_or("has text of its own, and no field of its own name for it")?;
        values[position].push(&own_text);
    }
    for (field, elements) in builder.children.iter_mut().zip(values) {
        push(field, &elements);
    }
    builder.close_nested(true);
    Ok(())
}

/// For a draft: gives each record, and returns the name of their element. That is the outermost that repeats and has
/// children, or else the outermost whose children have none.
pub fn sample(file: &InputFile, limits: &Limits, mut visit: impl FnMut(&Element)) -> Result<Result<String, Finding>> {
    const CONSIDERED: usize = 10_000;
    let mut counts = BTreeMap::<(usize, String), (u64, bool)>::new();
    let mut outline = open(file, "", limits)?;
    for _ in 0..CONSIDERED {
        match outline.next() {
            Ok(Some(Found::Other(element) | Found::Record(element))) => {
                let has_values = element.children.iter().any(|child| !child.is_attribute || outline.depth() > 0);
                let (count, any_has_values) = counts.entry((outline.depth(), element.name)).or_default();
                *count += 1;
                *any_has_values |= has_values;
            }
            Ok(None) => break,
            Err(refusal) => return Ok(Err(*refusal)),
        }
    }
    let repeated = counts.iter().find(|(_, (count, _))| *count > 1);
    let inner = || counts.iter().find(|((depth, _), (_, has_values))| *depth > 0 && *has_values);
    let Some(((_, name), _)) = repeated.or_else(inner).or(counts.iter().next()) else {
        return Ok(Err(Finding::error(Check::Format, "the XML has no records").hint("give a file with some rows")));
    };
    let mut elements = open(file, name, limits)?;
    loop {
        match elements.next() {
            Ok(Some(Found::Record(record))) => visit(&record),
            Ok(Some(Found::Other(_))) => {}
            Ok(None) => return Ok(Ok(name.clone())),
            Err(refusal) => return Ok(Err(*refusal)),
        }
    }
}
