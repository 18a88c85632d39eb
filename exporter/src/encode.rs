//! Encoding a protected result in the file format in which it leaves.

use arrow::array::{RecordBatch, StringArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use icelock_base::{Context, Result, word_enum};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use crate::Sheet;

word_enum! {
    /// The file format of a release of aggregates.
    Format { Csv = "csv", Parquet = "parquet" }
}

/// Encodes a sheet as Parquet, from the very text that the reviewers see. The file has no
/// statistics, and holds nothing but these rows.
pub fn parquet(sheet: &Sheet, column_types: &[DataType]) -> Result<Vec<u8>> {
    let batch = to_typed_batch(sheet, column_types).or_fault("cannot give the result its types")?;
    write_parquet(&batch).or_fault("cannot write the result as Parquet")
}

fn to_typed_batch(sheet: &Sheet, column_types: &[DataType]) -> Result<RecordBatch, ArrowError> {
    // A "safe" cast would turn a value that does not fit into a null, instead of failing.
    let options = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    let is_nullable = true;

    let mut columns = Vec::new();
    for (index, (name, column_type)) in sheet.columns.iter().zip(column_types).enumerate() {
        let texts = StringArray::from_iter(sheet.rows.iter().map(|row| row[index].as_deref()));
        let values = cast_with_options(&texts, column_type, &options)?;
        columns.push((name.clone(), values, is_nullable));
    }
    RecordBatch::try_from_iter_with_nullable(columns)
}

fn write_parquet(batch: &RecordBatch) -> Result<Vec<u8>, ParquetError> {
    let properties = WriterProperties::builder()
        .set_statistics_enabled(EnabledStatistics::None)
        .set_compression(Compression::ZSTD(Default::default()))
        .build();

    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties))?;
    writer.write(batch)?;
    writer.into_inner()
}
