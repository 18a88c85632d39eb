//! Rewrites the files that name other files, for a table in a folder. Each also states the size of
//! the files that it names, and engines rely on that, so those are rewritten first.

use apache_avro::types::Value;
use arrow::array::{AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use bytes::Bytes;
use iceberg::metadata_columns::RESERVED_FIELD_ID_DELETE_FILE_PATH;
use icelock_base::{Context, Result};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::avro::{edit_records, field};
use super::{FileKind, Files, PublishedFile, PublishedTable};

impl PublishedTable {
    pub(super) fn relocate_manifest_list(&self, list: &[u8], files: &mut Files) -> Result<Vec<u8>> {
        edit_records(list, |manifest| {
            if let Some(name) = self.relocate_uri(field(manifest, "manifest_path"))
                && matches!(files.kinds.get(&name), Some(FileKind::Manifest))
            {
                set_size(field(manifest, "manifest_length"), self.open(&name, files)?);
            }
            Ok(())
        })
    }

    pub(super) fn relocate_manifest(&self, manifest: &[u8], files: &mut Files) -> Result<Vec<u8>> {
        edit_records(manifest, |entry| {
            let Some(file) = field(entry, "data_file") else {
                return Ok(());
            };
            self.relocate_uri(field(file, "referenced_data_file"));
            let Some(name) = self.relocate_uri(field(file, "file_path")) else {
                return Ok(());
            };

            // The bounds of a delete file's paths would no longer hold.
            for bounds in ["lower_bounds", "upper_bounds"] {
                if let Some(Value::Array(pairs)) = field(file, bounds) {
                    let path_column = Value::Int(RESERVED_FIELD_ID_DELETE_FILE_PATH);
                    pairs.retain_mut(|pair| {
                        field(pair, "key").is_none_or(|key| *key != path_column)
                    });
                }
            }
            if matches!(
                files.kinds.get(&name),
                Some(FileKind::PositionDeletes { .. } | FileKind::DeletionVectors { .. })
            ) {
                set_size(field(file, "file_size_in_bytes"), self.open(&name, files)?);
                if let Some(Value::Array(offsets)) = field(file, "split_offsets") {
                    offsets.clear();
                }
            }
            Ok(())
        })
    }

    pub(super) fn relocate_position_deletes(&self, file: Vec<u8>) -> Result<Vec<u8>> {
        const FAILED: &str = "cannot rewrite a delete file, which must be Parquet";

        let reader =
            ParquetRecordBatchReaderBuilder::try_new(Bytes::from(file)).or_fault(FAILED)?;
        let schema = reader.schema().clone();
        let position = schema.index_of("file_path").or_fault(FAILED)?;
        let mut writer = ArrowWriter::try_new(Vec::new(), schema.clone(), None).or_fault(FAILED)?;
        for batch in reader.build().or_fault(FAILED)? {
            let mut columns = batch.or_fault(FAILED)?.columns().to_vec();
            let uris = cast(&columns[position], &DataType::Utf8).or_fault(FAILED)?;
            let uris = uris.as_string::<i32>().iter();
            let offered: StringArray = uris.map(|uri| Some(self.offered_uri(uri?))).collect();
            let kind = schema.field(position).data_type();
            columns[position] = cast(&offered, kind).or_fault(FAILED)?;

            let batch = RecordBatch::try_new(schema.clone(), columns).or_fault(FAILED)?;
            writer.write(&batch).or_fault(FAILED)?;
        }
        writer.into_inner().or_fault(FAILED)
    }

    /// Replaces a URI by the one that engines are offered, and returns the file's name.
    fn relocate_uri(&self, value: Option<&mut Value>) -> Option<String> {
        let Some(Value::String(uri)) = value else {
            return None;
        };
        let name = self.name_of(uri)?;
        *uri = self.offered_uri(uri);
        Some(name)
    }
}

fn set_size(value: Option<&mut Value>, file: Option<PublishedFile>) {
    if let (Some(value), Some(file)) = (value, file) {
        *value = Value::Long(file.size().cast_signed());
    }
}
