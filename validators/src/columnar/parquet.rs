//! Parquet, one row group to a thread.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema, TimeUnit};
use icelock_trust::{Check, Finding, Result};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type as PhysicalType;
use parquet::errors::ParquetError;

use super::calendar::Calendar;
use super::size::rows_in_batch;
use super::{Mapping, parquet_claims};
use crate::block::{Block, FileRead, Read, Reader};
use crate::{InputFile, parallel};

const BATCH_BYTES: i64 = 2 << 20;

struct Plan<'a> {
    reader: &'a Reader<'a>,
    metadata: ArrowReaderMetadata,
    mapping: Mapping,
    /// Arrow wraps an INT96 timestamp that is far off when it reads nanoseconds, and cuts one that is fine when it
    /// reads microseconds. So these columns are read both ways, and a value counts only if the two agree.
    int96_columns: Vec<usize>,
    int96_in_nanos: ArrowReaderMetadata,
}

pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let planned = open(reader.file)?.map_err(|refusal| vec![refusal]).and_then(|metadata| Plan::new(reader, metadata));
    let plan = match planned {
        Ok(plan) => plan,
        Err(refusals) => return Ok(Err(refusals)),
    };
    let groups = plan.metadata.metadata().row_groups().iter().enumerate().scan(1_u64, |line, (group, metadata)| {
        let first_line = *line;
        *line = line.saturating_add(metadata.num_rows().unsigned_abs());
        Some((group, first_line))
    });
    let work = |(group, first_line), emit: &mut dyn FnMut(Result<Block>) -> bool| match plan
        .read_group(group, first_line, emit)
    {
        Ok(Ok(())) => {}
        Ok(Err(cause)) => {
            _ = emit(Ok(Block::refused(unreadable(&cause).in_file(&reader.file.name).on_line(first_line))))
        }
        Err(fault) => _ = emit(Err(fault)),
    };
    parallel::in_order(reader.threads, groups, work, |block| collect(block?))?;
    Ok(Ok(Read::plainly("Parquet")))
}

pub fn open(file: &InputFile) -> Result<Result<ArrowReaderMetadata, Finding>> {
    if let Some(excess) = parquet_claims::footer_excess(file)? {
        return Ok(Err(excess));
    }
    // The writer's own Arrow schema only brings other layouts of the same values.
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    Ok(ArrowReaderMetadata::load(fs_err::File::open(&file.path)?.file(), options).map_err(|cause| unreadable(&cause)))
}

impl<'a> Plan<'a> {
    fn new(reader: &'a Reader<'a>, plain: ArrowReaderMetadata) -> Result<Self, Vec<Finding>> {
        let file = plain.metadata();
        let in_groups: i128 = file.row_groups().iter().map(|group| i128::from(group.num_rows())).sum();
        if in_groups != file.file_metadata().num_rows().into() {
            return Err(vec![unreadable(&"its row groups do not add up to its stated number of rows")]);
        }
        let mut fields: Vec<_> = plain.schema().fields().iter().map(|field| field.as_ref().clone()).collect();
        let mut int96_columns = Vec::new();
        for (in_file, (field, stored)) in
            fields.iter_mut().zip(plain.parquet_schema().root_schema().get_fields()).enumerate()
        {
            if stored.is_primitive()
                && stored.get_physical_type() == PhysicalType::INT96
                && !field.data_type().is_nested()
            {
                field.set_data_type(DataType::Timestamp(TimeUnit::Microsecond, None));
                int96_columns.push(in_file);
            }
        }
        let leaves = plain.parquet_schema().columns().iter();
        if leaves.filter(|leaf| leaf.physical_type() == PhysicalType::INT96).count() > int96_columns.len() {
            let refusal = Finding::error(
                Check::Format,
                "the file has INT96 timestamps inside a nested column, where they cannot be read exactly",
            );
            return Err(vec![refusal.hint(
                "write them as INT64; in Spark, set spark.sql.parquet.outputTimestampType to TIMESTAMP_MICROS",
            )]);
        }
        let schema = Arc::new(Schema::new(fields));
        let stated = |key: &str| {
            let pair = file.file_metadata().key_value_metadata()?.iter().find(|pair| pair.key == key)?;
            Some(pair.value.as_deref().unwrap_or_default())
        };
        let mapping = Mapping::new(reader, &schema, &int96_columns, Calendar::of_writer(stated))?;
        let in_micros = ArrowReaderOptions::new().with_schema(schema);
        let metadata = if int96_columns.is_empty() {
            Ok(plain.clone())
        } else {
            ArrowReaderMetadata::try_new(file.clone(), in_micros)
        };
        Ok(Self {
            reader,
            metadata: metadata.map_err(|cause| vec![unreadable(&cause)])?,
            mapping,
            int96_columns,
            int96_in_nanos: plain,
        })
    }

    /// The inner error is the file's fault, the outer one ours.
    fn read_group(
        &self,
        group: usize,
        first_line: u64,
        emit: &mut dyn FnMut(Result<Block>) -> bool,
    ) -> Result<Result<(), ParquetError>> {
        let stated = self.metadata.metadata().row_group(group);
        let rows = stated.num_rows().max(1);
        let row_bytes = match parquet_claims::row_bytes(self.reader.file, stated, self.reader.limits)? {
            Ok(row_bytes) => row_bytes,
            Err(excess) => {
                emit(Ok(Block::refused(excess.in_file(&self.reader.file.name).on_line(first_line))));
                return Ok(Ok(()));
            }
        };
        let usual_rows = (BATCH_BYTES / (stated.total_byte_size() / rows).max(1)).clamp(16, 16_384) as usize;
        let batch_rows = rows_in_batch(usual_rows, row_bytes);
        // Each reader opens the file for itself, because clones of one handle share their position.
        let open =
            |metadata: &ArrowReaderMetadata, columns| -> Result<Result<ParquetRecordBatchReader, ParquetError>> {
                let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(
                    fs_err::File::open(&self.reader.file.path)?.into_file(),
                    metadata.clone(),
                );
                Ok(builder.with_row_groups(vec![group]).with_projection(columns).with_batch_size(batch_rows).build())
            };
        let int96 = ProjectionMask::roots(self.metadata.parquet_schema(), self.int96_columns.clone());
        let (batches, mut in_nanos) =
            match (open(&self.metadata, ProjectionMask::all())?, open(&self.int96_in_nanos, int96)?) {
                (Ok(batches), Ok(in_nanos)) => (batches, in_nanos),
                (Err(cause), _) | (_, Err(cause)) => return Ok(Err(cause)),
            };
        let mut line = first_line;
        for batch in batches {
            let nanos = if self.int96_columns.is_empty() { None } else { in_nanos.next() };
            let (batch, nanos) = match (batch, nanos.transpose()) {
                (Ok(batch), Ok(nanos)) => (batch, nanos),
                (Err(cause), _) | (_, Err(cause)) => return Ok(Err(cause.into())),
            };
            let source_bytes = (stated.compressed_size() as f64 * batch.num_rows() as f64 / rows as f64) as u64;
            let in_nanos =
                |in_file| Some(nanos.as_ref()?.column(self.int96_columns.iter().position(|int96| *int96 == in_file)?));
            let block = self.mapping.block(self.reader, &batch, line, source_bytes, in_nanos);
            line = line.saturating_add(batch.num_rows() as u64);
            if !emit(block) {
                return Ok(Ok(()));
            }
        }
        let is_whole = i128::from(line - first_line) == stated.num_rows().into();
        Ok(if is_whole {
            Ok(())
        } else {
            Err(ParquetError::General("a row group does not have the rows that it states".into()))
        })
    }
}

fn unreadable(cause: &dyn std::fmt::Display) -> Finding {
    let cause = cause.to_string();
    // A page can unpack to more than its header says, and the decompressor then stops only at the memory limit.
    if cause.contains("out of memory") {
        return super::out_of_memory();
    }
    let cause = ["Parquet argument error: ", "Parquet error: ", "External: "]
        .iter()
        .fold(cause, |cause, noise| cause.replace(noise, ""));
    Finding::error(Check::Format, format!("the Parquet file cannot be read: {cause}")).hint(
        if cause.contains("ncrypt") {
            "write the file without encryption"
        } else {
            "the file is damaged: write it anew"
        },
    )
}
