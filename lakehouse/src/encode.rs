//! Rows to the column chunks of one Parquet row group, each in the encoding that suits its values.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use icelock_contracts::{Cell, each_cell};
use icelock_trust::{Context, Error, Result};
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding, Type as PhysicalType, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::SchemaDescriptor;

use crate::bounds::Statistics;

/// A sample is so many runs of neighbouring rows, spread over the row group.
const RUNS: usize = 32;
const RUN_ROWS: usize = 32;
const ROWS_FOR_EACH_THREAD: usize = 16 << 10;

/// A row group that other threads are encoding.
pub struct Underway(JoinHandle<Result<Encoded>>);

pub struct Encoded {
    /// One for each leaf.
    pub chunks: Vec<ArrowColumnChunk>,
    /// One for each column.
    pub statistics: Vec<Statistics>,
    pub rows: u64,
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

fn encode(batches: &[RecordBatch], schema: &SchemaRef, leaves: &SchemaDescriptor) -> Result<Encoded> {
    let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    let properties = properties(batches, rows, leaves)?;
    let writers = SerializedFileWriter::new(std::io::sink(), leaves.root_schema_ptr(), properties.into())
        .and_then(|file| ArrowRowGroupWriterFactory::new(&file, schema.clone()).create_column_writers(0));
    let mut of_columns = Vec::from_iter(schema.fields().iter().map(|_| Vec::new()));
    for (leaf, writer) in writers.or_fault("cannot encode rows")?.into_iter().enumerate() {
        of_columns[leaves.get_column_root_idx(leaf)].push(writer);
    }

    let (waiting, done) = (Mutex::new(of_columns.into_iter().enumerate()), Mutex::new(Vec::new()));
    let next = || waiting.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || {
        while let Some((column, writers)) = next() {
            let encoded = encode_column(batches, column, writers);
            done.lock().unwrap_or_else(PoisonError::into_inner).push((column, encoded));
        }
    };
    let threads = (rows / ROWS_FOR_EACH_THREAD).min(*crate::CORES);
    std::thread::scope(|scope| {
        (1..threads).for_each(|_| drop(scope.spawn(work)));
        work();
    });

    let mut done = done.into_inner().unwrap_or_else(PoisonError::into_inner);
    done.sort_by_key(|(column, _)| *column);
    let (chunks, statistics): (Vec<_>, _) = done.into_iter().map(|(_, encoded)| encoded).collect::<Result<_>>()?;
    Ok(Encoded { chunks: chunks.into_iter().flatten().collect(), statistics, rows: rows as u64 })
}

fn encode_column(
    batches: &[RecordBatch],
    column: usize,
    mut writers: Vec<ArrowColumnWriter>,
) -> Result<(Vec<ArrowColumnChunk>, Statistics)> {
    let (mut statistics, failed) = (Statistics::default(), "cannot encode a column");
    for batch in batches {
        let values = batch.column(column);
        statistics.add(values)?;
        let leaves = compute_leaves(batch.schema_ref().field(column), values).or_fault(failed)?;
        writers.iter_mut().zip(&leaves).try_for_each(|(writer, leaf)| writer.write(leaf)).or_fault(failed)?;
    }
    let mut chunks =
        writers.into_iter().map(ArrowColumnWriter::close).collect::<Result<Vec<_>, _>>().or_fault(failed)?;
    if let [chunk] = &mut chunks[..]
        && is_text(batches, column)
    {
        let metadata = &mut chunk.close_mut().metadata;
        *metadata = metadata.clone().into_builder().set_statistics(statistics.of_texts()).build().or_fault(failed)?;
    }
    Ok((chunks, statistics))
}

/// The crate would find such a column's bounds a second time, and more slowly. It is given ours.
fn is_text(batches: &[RecordBatch], column: usize) -> bool {
    batches.first().is_some_and(|batch| *batch.column(column).data_type() == DataType::Utf8)
}

/// A dictionary costs a lookup for each value, so a column has one only where that makes it smaller.
fn properties(batches: &[RecordBatch], rows: usize, leaves: &SchemaDescriptor) -> Result<WriterProperties> {
    let mut properties =
        WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default())).set_write_batch_size(8192);
    for (position, leaf) in leaves.columns().iter().enumerate().filter(|(_, leaf)| leaf.path().parts().len() == 1) {
        let column = leaves.get_column_root_idx(position);
        if is_text(batches, column) {
            properties = properties.set_column_statistics_enabled(leaf.path().clone(), EnabledStatistics::None);
        }
        if rows < RUNS * RUN_ROWS {
            continue;
        }
        let sample = Sample::of(batches, rows, column)?;
        let (distinct, rows) = (sample.distinct(), rows as f64);
        let is_whole = matches!(leaf.physical_type(), PhysicalType::INT32 | PhysicalType::INT64);
        let with_dictionary = distinct.log2() + 32.0 * distinct / rows;
        if is_whole && sample.bits_of_a_step() < with_dictionary + 2.0 {
            properties = properties
                .set_column_dictionary_enabled(leaf.path().clone(), false)
                .set_column_encoding(leaf.path().clone(), Encoding::DELTA_BINARY_PACKED);
        } else if distinct > rows / 2.0 {
            properties = properties.set_column_dictionary_enabled(leaf.path().clone(), false);
        }
    }
    Ok(properties.build())
}

#[derive(Default)]
struct Sample {
    /// Each value's bytes, unless the one before it was the same.
    values: Vec<Vec<u8>>,
    /// For each run of whole numbers, how many bits the steps within it need.
    widths: Vec<u32>,
}

impl Sample {
    fn of(batches: &[RecordBatch], rows: usize, column: usize) -> Result<Self> {
        let (mut sample, mut first) = (Self::default(), 0);
        let mut starts = (0..RUNS).map(|run| run * rows / RUNS).peekable();
        for batch in batches {
            while let Some(start) = starts.next_if(|start| *start < first + batch.num_rows()) {
                let run = batch.column(column).slice(start - first, RUN_ROWS.min(first + batch.num_rows() - start));
                let mut wholes = Vec::new();
                each_cell(&run, |_, cell| {
                    sample.values.push(match cell {
                        Cell::Whole(number) => wholes.push_mut(number).to_le_bytes().to_vec(),
                        Cell::Float(number) => number.to_le_bytes().to_vec(),
                        Cell::Text(text) => text.as_bytes().iter().take(256).copied().collect(),
                        Cell::Bytes(bytes) => bytes.iter().take(256).copied().collect(),
                    })
                })?;
                let steps = || wholes.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
                sample.widths.extend(
                    steps().max().zip(steps().min()).map(|(most, least)| 128 - most.abs_diff(least).leading_zeros()),
                );
            }
            first += batch.num_rows();
        }
        sample.values.dedup();
        Ok(sample)
    }

    /// In the whole column, judged by how often two values of the sample are equal.
    fn distinct(&self) -> f64 {
        let (drawn, seen) = (self.values.len() as f64, HashSet::<&Vec<u8>>::from_iter(&self.values).len() as f64);
        if seen * 2.0 <= drawn || seen <= 1.0 {
            seen.max(1.0)
        } else {
            (drawn * drawn / (2.0 * (drawn - seen))).max(seen)
        }
    }

    fn bits_of_a_step(&self) -> f64 {
        f64::from(self.widths.iter().sum::<u32>()) / self.widths.len().max(1) as f64
    }
}
