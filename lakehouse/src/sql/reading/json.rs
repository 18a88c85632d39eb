//! Writes a query's result as JSON. A number keeps all its digits, and what JSON has no form for is
//! text.

use std::fs::File;
use std::io::{BufWriter, Write};

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Float64Type, Schema};
use arrow::json::writer::{EncoderOptions, make_encoder};
use icelock_base::{Context, Error, Result};
use icelock_contracts::show_cell;
use serde_json::{Value, json};

use super::answer::UNWRITABLE;

/// JSON is held in memory as a whole, unlike a result that is passed on as Arrow.
const MAX_BYTES: usize = 256 << 20;

/// Writes an object with `columns`, each with its `name` and `type`, and `rows`, each an array.
pub(super) struct JsonWriter<'a> {
    output: BufWriter<&'a File>,
    bytes: usize,
    has_rows: bool,
}

impl<'a> JsonWriter<'a> {
    pub fn new(output: &'a File, schema: &Schema) -> Result<Self> {
        let columns = schema
            .fields()
            .iter()
            .map(|field| json!({ "name": field.name(), "type": field.data_type().to_string() }));
        let mut writer = Self {
            output: BufWriter::new(output),
            bytes: 0,
            has_rows: false,
        };
        writer.put(format!(r#"{{"columns":{},"rows":["#, Value::from_iter(columns)).as_bytes())?;
        Ok(writer)
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut columns = Vec::new();
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            columns.push(encode_column(field, column)?);
        }
        for row in 0..batch.num_rows() {
            self.put(if self.has_rows { b",[" } else { b"[" })?;
            self.has_rows = true;
            let values = Vec::from_iter(columns.iter().map(|values| values[row].as_slice()));
            self.put(&values.join(&b','))?;
            self.put(b"]")?;
        }
        Ok(())
    }

    pub fn finish(&mut self) -> Result<()> {
        self.put(b"]}")?;
        self.output.flush().or_fault(UNWRITABLE)
    }

    fn put(&mut self, text: &[u8]) -> Result<()> {
        self.bytes += text.len();
        if self.bytes > MAX_BYTES {
            return Err(Error::refused("the result is more than 256 MiB of text")
                .hint("ask for fewer rows or columns, or use Flight SQL"));
        }
        self.output.write_all(text).or_fault(UNWRITABLE)
    }
}

fn encode_column(field: &FieldRef, column: &dyn Array) -> Result<Vec<Vec<u8>>> {
    let kind = field.data_type();
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let mut encoder = None;
    if kind.is_numeric() || kind.is_nested() || *kind == DataType::Boolean {
        encoder = make_encoder(field, column, &options).ok();
    }
    let mut floats = None;
    if kind.is_floating() {
        floats = Some(cast(column, &DataType::Float64).or_fault(UNWRITABLE)?);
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
                serde_json::to_writer(&mut value, &show_cell(column, row)?).or_fault(UNWRITABLE)?
            }
        }
        values.push(value);
    }
    Ok(values)
}
