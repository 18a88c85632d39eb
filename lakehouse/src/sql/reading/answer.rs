//! A query's result: how the child writes it, and how it is read back.

use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type, Schema, SchemaRef};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use arrow::json::writer::{EncoderOptions, make_encoder};
use icelock_base::{Context, Error, Result, text};
use icelock_contracts::show_cell;

use super::Job;
use crate::sql::names::fold_case;

const UNREADABLE: &str = "cannot read a query's result";
const UNWRITABLE: &str = "cannot keep a query's result in state/scratch/";
/// JSON is put together in memory, unlike a result that is passed on as Arrow.
const MAX_JSON_BYTES: usize = 256 << 20;

/// A whole result, in a file that has no name.
pub struct Answer(StreamReader<BufReader<File>>);

/// Writes a result, and fails as soon as it is too large.
pub(super) struct AnswerWriter<'a> {
    job: &'a Job,
    output: &'a File,
    /// The names of the tables' columns, as their contracts spell them.
    spellings: Vec<String>,
    stream: Option<(SchemaRef, StreamWriter<BufWriter<&'a File>>)>,
    rows: u64,
}

impl Answer {
    pub(super) fn open(file: File) -> Result<Self> {
        Ok(Self(
            StreamReader::try_new_buffered(file, None).or_fault(UNREADABLE)?,
        ))
    }

    pub fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    /// Returns the rows as a JSON array, with an array of values for each. A number keeps all its
    /// digits, and what JSON has no form for is text.
    pub fn into_json(self) -> Result<String> {
        let schema = self.schema();
        let mut json = vec![b'['];
        for batch in self {
            let batch = batch?;
            let mut columns = Vec::new();
            for (field, column) in schema.fields().iter().zip(batch.columns()) {
                columns.push(json_values(field, column)?);
            }
            for row in 0..batch.num_rows() {
                if json.len() > 1 {
                    json.push(b',');
                }
                let values = Vec::from_iter(columns.iter().map(|values| values[row].as_slice()));
                json.extend([b"[", values.join(&b',').as_slice(), b"]"].concat());
            }
            if json.len() > MAX_JSON_BYTES {
                return Err(Error::refused("the result is more than 256 MiB of text")
                    .hint("ask for fewer rows or columns, or use Flight SQL"));
            }
        }
        json.push(b']');
        String::from_utf8(json).or_fault(UNREADABLE)
    }
}

impl Iterator for Answer {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next()?.or_fault(UNREADABLE))
    }
}

/// Encodes each value of a column.
fn json_values(field: &FieldRef, column: &dyn Array) -> Result<Vec<Vec<u8>>> {
    let kind = field.data_type();
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let mut encoder = None;
    if kind.is_numeric() || kind.is_nested() || *kind == DataType::Boolean {
        encoder = make_encoder(field, column, &options).ok();
    }
    let mut floats = None;
    if kind.is_floating() {
        floats = Some(cast(column, &DataType::Float64).or_fault(UNREADABLE)?);
    }

    let mut values = Vec::new();
    for row in 0..column.len() {
        let is_finite = floats
            .as_ref()
            .is_none_or(|floats| floats.as_primitive::<Float64Type>().value(row).is_finite());
        let mut value = Vec::new();
        match &mut encoder {
            Some(encoder) if is_finite && !encoder.is_null(row) => encoder.encode(row, &mut value),
            _ => {
                serde_json::to_writer(&mut value, &show_cell(column, row)?).or_fault(UNREADABLE)?
            }
        }
        values.push(value);
    }
    Ok(values)
}

impl<'a> AnswerWriter<'a> {
    pub fn new(job: &'a Job, output: &'a File, spellings: Vec<String>) -> Self {
        Self {
            job,
            output,
            spellings,
            stream: None,
            rows: 0,
        }
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.rows += batch.num_rows() as u64;
        if self.rows > self.job.max_rows {
            let most = text::counted(self.job.max_rows, "row");
            return Err(Error::refused(format!("the result has more than {most}"))
                .hint("add a LIMIT or a condition, or have `max_rows` raised under [reading]"));
        }
        if self.output.metadata()?.len() > self.job.memory {
            return Err(Error::refused("the result is larger than a query's memory")
                .hint("ask for fewer rows or columns, or have `memory` raised under [reading]"));
        }

        let (schema, stream) = self.stream(batch.schema_ref())?;
        let mut columns = Vec::new();
        for (column, field) in batch.columns().iter().zip(schema.fields()) {
            columns.push(cast(column, field.data_type()).or_fault(UNWRITABLE)?);
        }
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        let batch = RecordBatch::try_new_with_options(schema.clone(), columns, &options);
        stream
            .write(&batch.or_fault(UNWRITABLE)?)
            .or_fault(UNWRITABLE)
    }

    /// `schema` is used if there was no batch.
    pub fn finish(mut self, schema: &Schema) -> Result<()> {
        let (_, stream) = self.stream(schema)?;
        stream.finish().or_fault(UNWRITABLE)?;
        stream.flush().or_fault(UNWRITABLE)
    }

    fn stream(
        &mut self,
        schema: &Schema,
    ) -> Result<&mut (SchemaRef, StreamWriter<BufWriter<&'a File>>)> {
        let stream = match self.stream.take() {
            Some(stream) => stream,
            None => {
                let schema = Arc::new(self.for_clients(schema));
                let stream = StreamWriter::try_new_buffered(self.output, &schema);
                (schema, stream.or_fault(UNWRITABLE)?)
            }
        };
        Ok(self.stream.insert(stream))
    }

    /// Gives the columns distinct names as people spell them, and types that older clients know.
    fn for_clients(&self, schema: &Schema) -> Schema {
        let mut fields = Vec::<Field>::new();
        for field in schema.fields() {
            // The engine knows every name in lower case.
            let quoted_in_query = self.job.sql.split('"').skip(1).step_by(2);
            let mut spellings = quoted_in_query.chain(self.spellings.iter().map(String::as_str));
            let spelling = spellings.find(|spelling| fold_case(spelling) == *field.name());
            let spelling = spelling.unwrap_or(field.name());

            let mut name = spelling.to_owned();
            let mut number = 1;
            while fields.iter().any(|earlier| *earlier.name() == name) {
                number += 1;
                name = format!("{spelling}_{number}");
            }
            fields.push(Field::new(name, plain_type(field.data_type()), true));
        }
        Schema::new(fields)
    }
}

fn plain_type(kind: &DataType) -> DataType {
    match kind {
        DataType::Utf8View | DataType::LargeUtf8 => DataType::Utf8,
        DataType::BinaryView | DataType::LargeBinary => DataType::Binary,
        DataType::Dictionary(_, values) => plain_type(values),
        other => other.clone(),
    }
}
