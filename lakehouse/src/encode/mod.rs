//! Rows to the column chunks of one Parquet row group, each in the encoding that suits its values.
//!
//! Flat columns of integers and of text, which are most of any table, are encoded here, because the parquet crate's
//! general writer takes several times as long. It frames the pages and the file, and encodes every other column.
//!
//! Values are only ever plain or in a dictionary. Impala, and Spark's vectorized reader with Iceberg before 1.10, read
//! no other encoding.

mod bits;
mod choice;
mod dictionary;
mod pages;
mod schema;
#[cfg(test)]
mod tests;
mod texts;
mod wholes;

use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use bytes::Bytes;
use icelock_trust::{Context, Error, Result};
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result as ParquetResult;
use parquet::file::properties::{WriterProperties, WriterVersion};
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::types::{SchemaDescriptor, Type};

use self::pages::{Pages, Workbench};
pub use self::schema::{is_misstated_by_crate, parquet_schema};
use crate::bounds::Statistics;

const ROWS_FOR_EACH_THREAD: usize = 16 << 10;
const FAILED: &str = "cannot encode a column";

/// A row group that other threads are encoding.
pub struct Underway(JoinHandle<Result<Encoded>>);

pub struct Encoded {
    /// One for each leaf.
    pub chunks: Vec<Chunk>,
    /// One for each column.
    pub statistics: Vec<Statistics>,
    pub rows: u64,
}

pub enum Chunk {
    Flat(Bytes, ColumnCloseResult),
    General(ArrowColumnChunk),
}

impl Underway {
    pub fn start(rows: Vec<RecordBatch>, schema: SchemaRef, leaves: Arc<SchemaDescriptor>) -> Result<Self> {
        Ok(Self(std::thread::Builder::new().spawn(move || encode(&rows, &schema, &leaves))?))
    }

    pub fn is_done(&self) -> bool {
        self.0.is_finished()
    }

    pub fn wait(self) -> Result<Encoded> {
        self.0.join().map_err(|_| Error::fault("cannot encode rows"))?
    }
}

impl Chunk {
    pub fn append_to(self, group: &mut SerializedRowGroupWriter<'_, impl Write + Send>) -> ParquetResult<()> {
        match self {
            Self::Flat(bytes, closed) => group.append_column(&bytes, closed),
            Self::General(chunk) => chunk.append_to_row_group(group),
        }
    }
}

impl From<(Bytes, ColumnCloseResult)> for Chunk {
    fn from((bytes, closed): (Bytes, ColumnCloseResult)) -> Self {
        Self::Flat(bytes, closed)
    }
}

fn encode(batches: &[RecordBatch], schema: &SchemaRef, leaves: &SchemaDescriptor) -> Result<Encoded> {
    let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    let mut first_leaves = Vec::from_iter(0..leaves.num_columns());
    first_leaves.dedup_by_key(|leaf| leaves.get_column_root_idx(*leaf));

    let (waiting, done) = (Mutex::new(first_leaves.into_iter()), Mutex::new(Vec::new()));
    let next = || waiting.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = |mut bench: Workbench| {
        while let Some(leaf) = next() {
            let column = leaves.get_column_root_idx(leaf);
            let parts = Vec::from_iter(batches.iter().map(|batch| batch.column(column)));
            let encoded = encode_column(&parts, &schema.fields()[column], leaves, leaf, &mut bench);
            done.lock().unwrap_or_else(PoisonError::into_inner).push((column, encoded));
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..(rows / ROWS_FOR_EACH_THREAD).min(*crate::CORES) {
            let bench = Workbench::new()?;
            scope.spawn(|| work(bench));
        }
        Workbench::new().map(work)
    })?;

    let mut done = done.into_inner().unwrap_or_else(PoisonError::into_inner);
    done.sort_by_key(|(column, _)| *column);
    let (chunks, statistics): (Vec<_>, _) = done.into_iter().map(|(_, encoded)| encoded).collect::<Result<_>>()?;
    Ok(Encoded { chunks: chunks.into_iter().flatten().collect(), statistics, rows: rows as u64 })
}

fn encode_column(
    parts: &[&ArrayRef],
    field: &FieldRef,
    leaves: &SchemaDescriptor,
    first_leaf: usize,
    bench: &mut Workbench,
) -> Result<(Vec<Chunk>, Statistics)> {
    let (leaf, kind) = (leaves.column(first_leaf), field.data_type());
    let stored = leaf.physical_type();
    let encoding = if kind.is_nested() { Encoding::RLE_DICTIONARY } else { choice::encoding(parts, stored)? };
    let flat = match wholes::gatherer(kind, stored) {
        Some(gather) => wholes::encode(parts, gather, encoding, Pages::new(leaf, bench)),
        None if *kind == DataType::Utf8 => texts::encode(parts, encoding, Pages::new(leaf, bench)),
        None => {
            let mut statistics = Statistics::default();
            parts.iter().try_for_each(|part| statistics.add(part))?;
            let chunks = in_general(parts, field, leaves.get_column_root_ptr(first_leaf), encoding);
            return Ok((chunks.or_fault(FAILED)?, statistics));
        }
    };
    flat.map(|(chunk, statistics)| (vec![chunk], statistics)).or_fault(FAILED)
}

fn in_general(
    parts: &[&ArrayRef],
    field: &FieldRef,
    stored: Arc<Type>,
    encoding: Encoding,
) -> ParquetResult<Vec<Chunk>> {
    let properties = WriterProperties::builder()
        // Under the second version, the crate falls back on delta encodings, and run-length encodes booleans.
        .set_writer_version(WriterVersion::PARQUET_1_0)
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_write_batch_size(8192)
        .set_dictionary_enabled(encoding == Encoding::RLE_DICTIONARY);
    let alone = Type::group_type_builder("schema").with_fields(vec![stored]).build()?;
    let file = SerializedFileWriter::new(std::io::sink(), alone.into(), properties.build().into())?;
    let mut writers =
        ArrowRowGroupWriterFactory::new(&file, Schema::new([field.clone()]).into()).create_column_writers(0)?;
    for part in parts {
        writers.iter_mut().zip(&compute_leaves(field, part)?).try_for_each(|(writer, leaf)| writer.write(leaf))?;
    }
    writers.into_iter().map(|writer| writer.close().map(Chunk::General)).collect()
}
