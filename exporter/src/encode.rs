//! A protected result as the bytes that leave.

use arrow::array::{RecordBatch, StringArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use icelock_base::{Context, Result, word_enum};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use crate::Sheet;

word_enum! {
    Format { Csv = "csv", Parquet = "parquet" }
}

/// From the very text that the reviewers see, with no statistics, and nothing in it but these rows.
pub fn parquet(sheet: &Sheet, kinds: &[DataType]) -> Result<Vec<u8>> {
    let column = |(place, (name, kind)): (usize, (&String, &DataType))| {
        let texts = StringArray::from_iter(sheet.rows.iter().map(|row| row[place].as_deref()));
        cast_with_options(&texts, kind, &CastOptions { safe: false, ..CastOptions::default() })
            .map(|values| (name.clone(), values, true))
    };
    let columns = sheet.columns.iter().zip(kinds).enumerate().map(column).collect::<Result<Vec<_>, _>>();
    let batch =
        columns.and_then(RecordBatch::try_from_iter_with_nullable).or_fault("cannot give the result its types")?;
    let properties = WriterProperties::builder()
        .set_statistics_enabled(EnabledStatistics::None)
        .set_compression(Compression::ZSTD(Default::default()));
    let written = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build()))
        .and_then(|mut writer| writer.write(&batch).and_then(|()| writer.into_inner()));
    written.or_fault("cannot write the result as Parquet")
}
