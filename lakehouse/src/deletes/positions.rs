//! The position delete files of Iceberg's format version 2, which are Parquet files with a data
//! file's URI and a position in each row.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::Int64Type;
use bytes::Bytes;
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::metadata_columns::{delete_file_path_field, delete_file_pos_field};
use iceberg::spec::Schema;
use icelock_base::{Context, Result};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;
use roaring::RoaringBitmap;

const BATCH_ROWS: usize = 8192;
const FAILED: &str = "cannot encode a delete file";

pub(super) fn encode(data_uri: &str, positions: &RoaringBitmap) -> Result<Vec<u8>> {
    let fields = [delete_file_path_field(), delete_file_pos_field()].map(Arc::clone);
    let schema = Schema::builder().with_fields(fields).build();
    let schema = Arc::new(schema_to_arrow_schema(&schema.or_fault(FAILED)?).or_fault(FAILED)?);

    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_column_dictionary_enabled(delete_file_pos_field().name.as_str().into(), false)
        // Engines look for a data file by these bounds, and URIs differ only at their ends.
        .set_statistics_truncate_length(None)
        .set_column_index_truncate_length(None);
    let options = ArrowWriterOptions::new()
        .with_properties(properties.build())
        .with_skip_arrow_metadata(true);
    let mut writer =
        ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options).or_fault(FAILED)?;

    let positions = Vec::from_iter(positions.iter().map(i64::from));
    for chunk in positions.chunks(BATCH_ROWS) {
        let columns: Vec<ArrayRef> = vec![
            Arc::new(StringArray::new_repeated(data_uri, chunk.len())),
            Arc::new(Int64Array::from(chunk.to_vec())),
        ];
        let batch = RecordBatch::try_new(schema.clone(), columns).or_fault(FAILED)?;
        writer.write(&batch).or_fault(FAILED)?;
    }
    writer.into_inner().or_fault(FAILED)
}

/// Returns `None` if the file is damaged.
pub(super) fn decode(content: Vec<u8>) -> Option<RoaringBitmap> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(Bytes::from(content)).ok()?;
    let name = delete_file_pos_field().name.as_str();
    let projection = ProjectionMask::columns(builder.parquet_schema(), [name]);

    let mut positions = RoaringBitmap::new();
    for batch in builder.with_projection(projection).build().ok()? {
        let batch = batch.ok()?;
        let column = batch
            .column_by_name(name)?
            .as_primitive_opt::<Int64Type>()?;
        for position in column {
            positions.insert(position?.try_into().ok()?);
        }
    }
    Some(positions)
}
