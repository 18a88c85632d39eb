//! A query's result: how the child writes it, and how it is read back.
//!
//! A few bytes of Arrow can stand for gigabytes of text, so the child, whose memory is limited,
//! writes the result in the form in which it is sent.

use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions, UInt64Array};
use arrow::compute::{cast, take_record_batch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use icelock_base::{Context, Error, Result, text};
use serde::de::DeserializeOwned;

use super::json::JsonWriter;
use super::{Form, Job};
use crate::sql::names::fold_case;

const UNREADABLE: &str = "cannot read a query's result";
pub(super) const UNWRITABLE: &str = "cannot keep a query's result in state/scratch/";
/// The server holds one batch of each result that it is sending.
const BATCH_BYTES: usize = 8 << 20;
const MAX_ROW_BYTES: usize = 64 << 20;

/// A whole result, in a file that has no name.
pub struct Answer(pub(super) File);

/// The batches of a result in [`Form::Arrow`].
pub struct Batches(StreamReader<BufReader<File>>);

/// Writes a result, and fails as soon as it is too large.
pub(super) struct AnswerWriter<'a> {
    job: &'a Job,
    output: &'a File,
    /// The names of the tables' columns, as their contracts spell them.
    spellings: Vec<String>,
    encoder: Option<(SchemaRef, Encoder<'a>)>,
    rows: u64,
}

enum Encoder<'a> {
    Arrow(Box<StreamWriter<BufWriter<&'a File>>>),
    Json(JsonWriter<'a>),
}

impl Answer {
    /// Opens a result in [`Form::Arrow`].
    pub fn into_batches(self) -> Result<Batches> {
        Ok(Batches(
            StreamReader::try_new_buffered(self.0, None).or_fault(UNREADABLE)?,
        ))
    }

    /// Reads a result in [`Form::Json`].
    pub fn into_json<T: DeserializeOwned>(self) -> Result<T> {
        serde_json::from_str(&std::io::read_to_string(self.0)?).or_fault(UNREADABLE)
    }
}

impl Batches {
    pub fn schema(&self) -> SchemaRef {
        self.0.schema()
    }
}

impl Iterator for Batches {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next()?.or_fault(UNREADABLE))
    }
}

impl<'a> AnswerWriter<'a> {
    pub fn new(job: &'a Job, output: &'a File, spellings: Vec<String>) -> Self {
        Self {
            job,
            output,
            spellings,
            encoder: None,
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

        let (schema, encoder) = self.encoder(batch.schema_ref())?;
        let mut columns = Vec::new();
        for (column, field) in batch.columns().iter().zip(schema.fields()) {
            columns.push(cast(column, field.data_type()).or_fault(UNWRITABLE)?);
        }
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        let batch = RecordBatch::try_new_with_options(schema.clone(), columns, &options)
            .or_fault(UNWRITABLE)?;
        match encoder {
            Encoder::Arrow(stream) => write_in_parts(stream, &batch),
            Encoder::Json(json) => json.write(&batch),
        }
    }

    /// `schema` is used if there was no batch.
    pub fn finish(mut self, schema: &Schema) -> Result<()> {
        match &mut self.encoder(schema)?.1 {
            Encoder::Arrow(stream) => {
                stream.finish().or_fault(UNWRITABLE)?;
                stream.flush().or_fault(UNWRITABLE)
            }
            Encoder::Json(json) => json.finish(),
        }
    }

    fn encoder(&mut self, schema: &Schema) -> Result<&mut (SchemaRef, Encoder<'a>)> {
        let encoder = match self.encoder.take() {
            Some(encoder) => encoder,
            None => {
                let schema = Arc::new(self.for_clients(schema));
                let encoder = match self.job.form {
                    Form::Arrow | Form::Schema => Encoder::Arrow(Box::new(
                        StreamWriter::try_new_buffered(self.output, &schema)
                            .or_fault(UNWRITABLE)?,
                    )),
                    Form::Json => Encoder::Json(JsonWriter::new(self.output, &schema)?),
                };
                (schema, encoder)
            }
        };
        Ok(self.encoder.insert(encoder))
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

/// Writes a batch, halved until its parts are small.
fn write_in_parts(stream: &mut StreamWriter<BufWriter<&File>>, batch: &RecordBatch) -> Result<()> {
    let bytes = batch.get_array_memory_size();
    let rows = batch.num_rows() as u64;
    if bytes <= BATCH_BYTES || rows == 0 {
        return stream.write(batch).or_fault(UNWRITABLE);
    }

    // A slice would keep the whole batch's buffers, so each part is copied.
    for part in [0..rows / 2, rows / 2..rows] {
        let part =
            take_record_batch(batch, &UInt64Array::from_iter_values(part)).or_fault(UNWRITABLE)?;
        match part.num_rows() {
            0 => {}
            1 if part.get_array_memory_size() > MAX_ROW_BYTES => {
                return Err(Error::refused("a row of the result has more than 64 MiB")
                    .hint("ask for shorter values"));
            }
            1 => stream.write(&part).or_fault(UNWRITABLE)?,
            _ => write_in_parts(stream, &part)?,
        }
    }
    Ok(())
}
