//! Encodes rows as the column chunks of one Parquet row group, each in the encoding that suits its
//! values.
//!
//! Flat columns of integers and of text, which are most of any table, are encoded here, because the
//! parquet crate's general writer takes several times as long. That crate frames the pages and the
//! file, and encodes every other column.
//!
//! Values are only ever plain or in a dictionary. Impala, and Spark's vectorized reader with
//! Iceberg before 1.10, read no other encoding.

mod bits;
mod dictionary;
mod integers;
mod pages;
mod sampling;
mod schema;
#[cfg(test)]
mod tests;
mod texts;

use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use bytes::Bytes;
use icelock_base::{Context, Error, Result};
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result as ParquetResult;
use parquet::file::properties::{WriterProperties, WriterVersion};
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::types::{SchemaDescriptor, Type};

use self::pages::{ChunkWriter, PageScratch};
pub use self::schema::{is_misstated_by_crate, parquet_schema};
use crate::Statistics;

const ROWS_PER_THREAD: usize = 16 << 10;
const FAILED: &str = "cannot encode a column";

/// A row group that other threads are encoding.
pub struct EncodingJob(JoinHandle<Result<EncodedRowGroup>>);

/// A row group that is ready to be appended to a file.
pub struct EncodedRowGroup {
    /// One chunk for each leaf of the Parquet schema.
    pub chunks: Vec<Chunk>,
    /// The statistics of each top-level column.
    pub statistics: Vec<Statistics>,
    pub rows: u64,
}

/// An encoded column chunk.
pub enum Chunk {
    /// A flat column that this module encoded.
    Flat(Bytes, ColumnCloseResult),
    /// A leaf that the parquet crate's general writer encoded.
    General(ArrowColumnChunk),
}

/// One top-level column, which has several chunks if it is nested.
struct EncodedColumn {
    chunks: Vec<Chunk>,
    statistics: Statistics,
}

impl EncodingJob {
    pub fn start(
        rows: Vec<RecordBatch>,
        schema: SchemaRef,
        leaves: Arc<SchemaDescriptor>,
        page_rows: usize,
    ) -> Result<Self> {
        let thread = std::thread::Builder::new()
            .spawn(move || encode(&rows, &schema, &leaves, page_rows))?;
        Ok(Self(thread))
    }

    pub fn is_done(&self) -> bool {
        self.0.is_finished()
    }

    pub fn wait(self) -> Result<EncodedRowGroup> {
        self.0
            .join()
            .map_err(|_| Error::fault("cannot encode rows"))?
    }
}

impl Chunk {
    pub fn append_to(
        self,
        group: &mut SerializedRowGroupWriter<'_, impl Write + Send>,
    ) -> ParquetResult<()> {
        match self {
            Self::Flat(bytes, closed) => group.append_column(&bytes, closed),
            Self::General(chunk) => chunk.append_to_row_group(group),
        }
    }
}

/// Encodes one row group. Several threads share the work, each taking the next column that is
/// waiting.
fn encode(
    batches: &[RecordBatch],
    schema: &SchemaRef,
    leaves: &SchemaDescriptor,
    page_rows: usize,
) -> Result<EncodedRowGroup> {
    let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    // Each top-level column is known by its first leaf.
    let mut first_leaves = Vec::from_iter(0..leaves.num_columns());
    first_leaves.dedup_by_key(|leaf| leaves.get_column_root_idx(*leaf));

    let waiting = Mutex::new(first_leaves.into_iter());
    let finished = Mutex::new(Vec::new());
    let take_next = || {
        waiting
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .next()
    };
    let work = |mut scratch: PageScratch| {
        while let Some(leaf) = take_next() {
            let column = leaves.get_column_root_idx(leaf);
            let parts = Vec::from_iter(batches.iter().map(|batch| batch.column(column)));
            let encoded =
                encode_column(&parts, &schema.fields()[column], leaves, leaf, &mut scratch);
            finished
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push((column, encoded));
        }
    };

    let threads = (rows / ROWS_PER_THREAD).min(*crate::CORES);
    std::thread::scope(|scope| -> std::io::Result<()> {
        // This thread is one of the workers.
        for _ in 1..threads {
            let scratch = PageScratch::new(page_rows)?;
            scope.spawn(|| work(scratch));
        }
        work(PageScratch::new(page_rows)?);
        Ok(())
    })?;

    let mut finished = finished
        .into_inner()
        .unwrap_or_else(PoisonError::into_inner);
    finished.sort_by_key(|(column, _)| *column);

    let mut group = EncodedRowGroup {
        chunks: Vec::new(),
        statistics: Vec::new(),
        rows: rows as u64,
    };
    for (_, encoded) in finished {
        let EncodedColumn { chunks, statistics } = encoded?;
        group.chunks.extend(chunks);
        group.statistics.push(statistics);
    }
    Ok(group)
}

/// Encodes one top-level column. `parts` has its values from each batch.
fn encode_column(
    parts: &[&ArrayRef],
    field: &FieldRef,
    leaves: &SchemaDescriptor,
    first_leaf: usize,
    scratch: &mut PageScratch,
) -> Result<EncodedColumn> {
    let leaf = leaves.column(first_leaf);
    let kind = field.data_type();
    let physical_type = leaf.physical_type();
    let encoding = if kind.is_nested() {
        Encoding::RLE_DICTIONARY
    } else {
        sampling::choose_encoding(parts, physical_type)?
    };

    if let Some(gather) = integers::gatherer_for(kind, physical_type) {
        return integers::encode(parts, gather, encoding, ChunkWriter::new(leaf, scratch))
            .or_fault(FAILED);
    }
    if *kind == DataType::Utf8 {
        return texts::encode(parts, encoding, ChunkWriter::new(leaf, scratch)).or_fault(FAILED);
    }

    let mut statistics = Statistics::default();
    for part in parts {
        statistics.add(part)?;
    }
    let parquet_type = leaves.get_column_root_ptr(first_leaf);
    let chunks =
        encode_with_general_writer(parts, field, parquet_type, encoding, scratch.page_rows)
            .or_fault(FAILED)?;
    Ok(EncodedColumn { chunks, statistics })
}

/// Has the parquet crate encode a column of any type, and returns a chunk for each of its leaves.
fn encode_with_general_writer(
    parts: &[&ArrayRef],
    field: &FieldRef,
    parquet_type: Arc<Type>,
    encoding: Encoding,
    page_rows: usize,
) -> ParquetResult<Vec<Chunk>> {
    let properties = WriterProperties::builder()
        // Under the second version, the crate falls back on delta encodings, and run-length encodes
        // booleans.
        .set_writer_version(WriterVersion::PARQUET_1_0)
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_write_batch_size(page_rows.min(8192))
        .set_data_page_row_count_limit(page_rows)
        .set_dictionary_enabled(encoding == Encoding::RLE_DICTIONARY);

    // The crate makes column writers only for a file, so it is given one that has just this column
    // and goes nowhere.
    let root = Type::group_type_builder("schema")
        .with_fields(vec![parquet_type])
        .build()?;
    let file = SerializedFileWriter::new(std::io::sink(), root.into(), properties.build().into())?;
    let mut writers = ArrowRowGroupWriterFactory::new(&file, Schema::new([field.clone()]).into())
        .create_column_writers(0)?;

    for part in parts {
        let leaves = compute_leaves(field, part)?;
        for (writer, leaf) in writers.iter_mut().zip(&leaves) {
            writer.write(leaf)?;
        }
    }
    writers
        .into_iter()
        .map(|writer| writer.close().map(Chunk::General))
        .collect()
}
