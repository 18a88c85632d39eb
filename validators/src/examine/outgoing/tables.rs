//! Reads the tables in CSV and Parquet files, as text.

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use icelock_base::text;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::file::metadata::KeyValue;
use parquet::file::reader::ChunkReader;

use super::Shown;
use crate::examine::blob::{Blob, unsound};
use crate::examine::facts::PreviewTable;
use crate::unpack::{Failure, UnpackResult};

/// The most that a page shows of the tables in one file.
const MAX_CELLS: usize = 50_000;
pub const MAX_BYTES: u64 = 2 << 20;
pub const TOO_LONG: &str = "it has more than 50,000 cells, or more than 2 MiB";

impl Shown {
    /// Adds as many rows as a page can show.
    pub(super) fn add_table(&mut self, name: &str, rows: impl IntoIterator<Item = Vec<String>>) {
        let size =
            |row: &Vec<String>| (row.len().max(1), row.iter().map(String::len).sum::<usize>());
        let earlier = self
            .preview
            .tables
            .iter()
            .flat_map(|table| &table.rows)
            .map(size);
        let (mut cells, mut bytes) =
            earlier.fold((0, 0), |all, row| (all.0 + row.0, all.1 + row.1));
        let mut table = PreviewTable {
            name: name.to_owned(),
            rows: Vec::new(),
        };
        for row in rows {
            cells += size(&row).0;
            bytes += size(&row).1;
            if cells > MAX_CELLS || bytes as u64 > MAX_BYTES {
                self.lacks(TOO_LONG);
                break;
            }
            table.rows.push(row);
        }
        self.preview.tables.push(table);
    }
}

/// Returns the delimiter that splits most of a text's first lines into the same number of fields,
/// if one does. The other lines may be a title or a note. A column of numbers needs no delimiter.
pub fn delimiter_of(content: &str) -> Option<u8> {
    let first_rows = |delimiter| Vec::from_iter(csv_rows(content, delimiter).take(50));
    let fields_with = |delimiter: &u8| {
        let mut lengths = Vec::from_iter(first_rows(*delimiter).iter().map(Vec::len));
        lengths.sort_unstable();
        let runs = lengths.chunk_by(|one, other| one == other);
        let common = runs.filter(|run| run.len() > 1 && 2 * run.len() >= lengths.len());
        common.map(|run| run[0]).max().unwrap_or(0)
    };
    let is_column_of_numbers = || {
        let rows = first_rows(b',');
        let is_number =
            |row: &&Vec<String>| matches!(&row[..], [only] if only.trim().parse::<f64>().is_ok());
        rows.len() > 1 && 2 * rows.iter().filter(is_number).count() >= rows.len()
    };
    let best = (*b"|;\t,").into_iter().max_by_key(fields_with);
    best.filter(|best| fields_with(best) > 1)
        .or_else(|| is_column_of_numbers().then_some(b','))
}

fn csv_rows(content: &str, delimiter: u8) -> impl Iterator<Item = Vec<String>> {
    let mut builder = csv::ReaderBuilder::new();
    builder
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true);
    // Text in memory has no error that a flexible reader could meet.
    let records = builder
        .from_reader(content.as_bytes())
        .into_records()
        .map_while(Result::ok);
    records.map(|record| record.iter().map(str::to_owned).collect())
}

pub(super) fn show_csv(content: &str, shown: &mut Shown) {
    shown.add_table("", csv_rows(content, delimiter_of(content).unwrap_or(b',')));
}

pub(super) fn show_parquet(blob: Blob<'_>, shown: &mut Shown) -> UnpackResult {
    let (batches, metadata) = open_parquet(blob)?;
    for KeyValue { key, value } in metadata {
        // These two repeat the schema, at length.
        if !["ARROW:schema", "pandas"].contains(&key.as_str()) {
            shown.add_metadata(&key, &value.unwrap_or_default());
        }
    }
    let schema = arrow::array::RecordBatchReader::schema(&batches);
    let mut rows = vec![Vec::from_iter(
        schema.fields().iter().map(|field| field.name().clone()),
    )];
    for batch in batches {
        rows.extend(rows_as_text(&batch.map_err(damaged)?, |_| true)?);
        if rows.len() * schema.fields().len().max(1) > MAX_CELLS {
            break;
        }
    }
    shown.add_table("", rows);
    Ok(())
}

/// Calls `on_text` with a Parquet file's metadata, and then with its cells, one on each line.
/// Columns of numbers are left out unless `with_numbers` is set.
pub fn each_parquet_text(
    blob: Blob<'_>,
    with_numbers: bool,
    mut on_text: impl FnMut(&str),
) -> UnpackResult {
    let (batches, metadata) = open_parquet(blob)?;
    for entry in metadata {
        on_text(&entry.value.unwrap_or_default());
    }
    for batch in batches {
        let rows = rows_as_text(&batch.map_err(damaged)?, |kind| {
            with_numbers || !kind.is_primitive()
        })?;
        on_text(&rows.concat().join("\n"));
    }
    Ok(())
}

fn open_parquet(blob: Blob<'_>) -> UnpackResult<(ParquetRecordBatchReader, Vec<KeyValue>)> {
    fn open(
        source: impl ChunkReader + 'static,
    ) -> UnpackResult<(ParquetRecordBatchReader, Vec<KeyValue>)> {
        let builder = ParquetRecordBatchReaderBuilder::try_new(source).map_err(damaged)?;
        let metadata = builder
            .metadata()
            .file_metadata()
            .key_value_metadata()
            .cloned();
        Ok((
            builder.build().map_err(damaged)?,
            metadata.unwrap_or_default(),
        ))
    }
    match blob {
        Blob::Memory(bytes) => open(bytes::Bytes::copy_from_slice(bytes)),
        Blob::File(file) => open(fs_err::File::open(&file.path)?.into_parts().0),
    }
}

fn rows_as_text(
    batch: &RecordBatch,
    is_wanted: impl Fn(&DataType) -> bool,
) -> UnpackResult<Vec<Vec<String>>> {
    let mut rows = vec![Vec::new(); batch.num_rows()];
    for column in batch
        .columns()
        .iter()
        .filter(|column| is_wanted(column.data_type()))
    {
        // Bytes would otherwise be written in hex, which hides any text in them.
        let as_text = match column.data_type() {
            DataType::Binary | DataType::LargeBinary | DataType::BinaryView => {
                let cast = arrow::compute::cast(column, &DataType::LargeUtf8).ok();
                cast.filter(|texts| texts.null_count() == column.null_count())
            }
            _ => None,
        };
        let options = FormatOptions::default();
        let formatter = ArrayFormatter::try_new(as_text.as_ref().unwrap_or(column), &options)
            .map_err(damaged)?;
        for (position, row) in rows.iter_mut().enumerate() {
            row.push(formatter.value(position).try_to_string().map_err(damaged)?);
        }
    }
    Ok(rows)
}

fn damaged(cause: impl ToString) -> Failure {
    unsound("Parquet file", text::clipped(&cause.to_string()))
}
