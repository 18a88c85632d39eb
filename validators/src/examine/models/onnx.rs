//! Checks an ONNX model. Its Protocol Buffers are followed field by field, since a decoder would
//! hold all the weights in memory. The fields' numbers are those of `onnx.proto`.

use std::collections::BTreeSet;

use icelock_base::text;

use super::{Model, OnText, elements};
use crate::examine::blob::{Blob, Input};
use crate::unpack::UnpackResult;

/// The name and the bits of each data type, by its number. Strings have no fixed size.
const DATA_TYPES: [(&str, u64); 17] = [
    ("undefined", 0),
    ("F32", 32),
    ("U8", 8),
    ("I8", 8),
    ("U16", 16),
    ("I16", 16),
    ("I32", 32),
    ("I64", 64),
    ("string", 0),
    ("bool", 8),
    ("F16", 16),
    ("F64", 64),
    ("U32", 32),
    ("U64", 64),
    ("C64", 64),
    ("C128", 128),
    ("BF16", 16),
];

/// The domains of the operators that ONNX Runtime has built in.
const STANDARD_DOMAINS: [&str; 4] = ["", "ai.onnx", "ai.onnx.ml", "com.microsoft"];

const MAX_DEPTH: u8 = 60;

/// One field of a message. The content of one that has a length is still to be read.
enum Field {
    Number(u64),
    Length(u64),
    Fixed,
}

struct Reader<'a> {
    input: Input<'a>,
    on_text: OnText<'a>,
    model: Model,
    depth: u8,
    nodes: u64,
    operators: BTreeSet<String>,
    other_domains: BTreeSet<String>,
    /// The files that hold weights which the model itself does not.
    external_files: BTreeSet<String>,
}

/// Returns whether a file begins with a version of ONNX, and then another field of a model.
pub fn begins_model(head: &[u8]) -> bool {
    matches!(
        head,
        [
            0x08,
            3..=20,
            0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42,
            ..
        ]
    )
}

pub fn read<'a>(blob: Blob<'a>, on_text: OnText<'a>) -> UnpackResult<Model> {
    let mut reader = Reader {
        input: blob.input("ONNX model")?,
        on_text,
        model: Model::default(),
        depth: 0,
        nodes: 0,
        operators: BTreeSet::new(),
        other_domains: BTreeSet::new(),
        external_files: BTreeSet::new(),
    };
    reader.read_model()?;

    let mut model = reader.model;
    model.note("nodes", &text::thousands(reader.nodes));
    model.metadata.push((
        "operators".to_owned(),
        text::list(reader.operators.iter().take(200)),
    ));
    if !reader.external_files.is_empty() {
        model.note(
            "weights in other files",
            &text::list(&reader.external_files),
        );
    }
    model.weight_files = reader.external_files;
    if !reader.other_domains.is_empty() {
        let domains = text::clipped(&text::list(&reader.other_domains));
        model.warnings.push(format!(
            "it has operators from {domains}, which run code that is not in the model"
        ));
    }
    Ok(model)
}

impl Reader<'_> {
    fn read_model(&mut self) -> UnpackResult {
        let mut has_graph = false;
        let mut operator_sets = Vec::new();
        self.each_field(self.input.end, |reader, number, field| {
            match (number, field) {
                (1, Field::Number(version)) => {
                    reader.model.note("IR version", &version.to_string())
                }
                (2, Field::Length(length)) => reader.note_text("producer", length)?,
                (3, Field::Length(length)) => reader.note_text("producer's version", length)?,
                (6, Field::Length(length)) => reader.note_text("description", length)?,
                (7, Field::Length(length)) => {
                    has_graph = true;
                    reader.read_graph(length)?;
                }
                (8, Field::Length(length)) => {
                    let (domain, version) = reader.read_pair(length)?;
                    operator_sets.push(format!("{domain} {version}").trim().to_owned());
                }
                (14, Field::Length(length)) => {
                    let (key, value) = reader.read_pair(length)?;
                    reader.model.note(&key, &value);
                }
                (25, Field::Length(length)) => reader.read_function(length)?,
                (1 | 4 | 5 | 20 | 26, _) => {}
                _ => {
                    return Err(reader.input.unsound(format_args!(
                        "it has a field {number} that a model does not, such as bytes after its end"
                    )));
                }
            }
            Ok(())
        })?;
        if !has_graph || operator_sets.is_empty() {
            return Err(self
                .input
                .unsound("it lacks its graph, or the versions of its operators"));
        }
        self.model.note("operator sets", &text::list(operator_sets));
        Ok(())
    }

    fn read_graph(&mut self, length: u64) -> UnpackResult {
        self.each_field(length, |reader, number, field| match (number, field) {
            (1, Field::Length(length)) => reader.read_node(length),
            (5, Field::Length(length)) => reader.read_tensor(length),
            (2 | 10, Field::Length(length)) => reader.read_text(length).map(drop),
            (11..=13 | 16, Field::Length(length)) => reader.read_pair(length).map(drop),
            _ => Ok(()),
        })
    }

    fn read_function(&mut self, length: u64) -> UnpackResult {
        self.each_field(length, |reader, number, field| match (number, field) {
            (7, Field::Length(length)) => reader.read_node(length),
            _ => Ok(()),
        })
    }

    fn read_node(&mut self, length: u64) -> UnpackResult {
        self.nodes += 1;
        self.each_field(length, |reader, number, field| {
            match (number, field) {
                (4, Field::Length(length)) => {
                    let operator = reader.read_text(length)?;
                    reader.operators.insert(text::clipped(&operator));
                }
                (7, Field::Length(length)) => {
                    let domain = reader.read_text(length)?;
                    if !STANDARD_DOMAINS.contains(&domain.as_str()) {
                        reader.other_domains.insert(domain);
                    }
                }
                (5, Field::Length(length)) => reader.read_attribute(length)?,
                (3 | 6, Field::Length(length)) => _ = reader.read_text(length)?,
                _ => {}
            }
            Ok(())
        })
    }

    fn read_attribute(&mut self, length: u64) -> UnpackResult {
        self.each_field(length, |reader, number, field| match (number, field) {
            (4 | 9 | 13, Field::Length(length)) => reader.read_text(length).map(drop),
            (5 | 10, Field::Length(length)) => reader.read_tensor(length),
            (6 | 11, Field::Length(length)) => reader.read_graph(length),
            (8, Field::Number(value)) => {
                (reader.on_text)(&value.to_string());
                Ok(())
            }
            _ => Ok(()),
        })
    }

    fn read_tensor(&mut self, length: u64) -> UnpackResult {
        let mut name = format!("constant {}", self.model.shapes.len());
        let mut shape = Vec::new();
        let mut data_type = 0;
        let mut raw_bytes = None;
        self.each_field(length, |reader, number, field| {
            match (number, field) {
                (1, Field::Number(size)) => shape.push(size),
                (1, Field::Length(length)) => {
                    let end = reader.input.position + length;
                    while reader.input.position < end {
                        shape.push(reader.read_number()?);
                    }
                }
                (2, Field::Number(number)) => data_type = number as usize,
                (8, Field::Length(length)) => name = reader.read_text(length)?,
                (9, Field::Length(length)) => raw_bytes = Some(length),
                (6 | 12, Field::Length(length)) => _ = reader.read_text(length)?,
                (13, Field::Length(length)) => reader.read_external_data(length)?,
                _ => {}
            }
            Ok(())
        })?;

        let (type_name, bits) = DATA_TYPES.get(data_type).copied().unwrap_or(("other", 0));
        let needed = elements(&shape).and_then(|count| count.checked_mul(bits / 8));
        if needed.is_none() || (bits > 0 && raw_bytes.is_some() && raw_bytes != needed) {
            return Err(self.input.unsound(format_args!(
                "the data of the tensor {} does not fit its shape",
                text::clipped(&name)
            )));
        }
        self.model.add_tensor(name, type_name, shape);
        Ok(())
    }

    /// A location outside the model's folder would have the runtime read any file as weights.
    fn read_external_data(&mut self, length: u64) -> UnpackResult {
        let (key, location) = self.read_pair(length)?;
        if key != "location" {
            return Ok(());
        }
        if icelock_trust::safe_relative_name(&location.replace('\\', "/")).is_err() {
            return Err(self.input.unsound(format_args!(
                "it takes weights from {:?}, which is outside its folder",
                text::clipped(&location)
            )));
        }
        self.external_files.insert(location);
        Ok(())
    }

    /// Reads a message of a key and a value.
    fn read_pair(&mut self, length: u64) -> UnpackResult<(String, String)> {
        let (mut key, mut value) = (String::new(), String::new());
        self.each_field(length, |reader, number, field| {
            match (number, field) {
                (1, Field::Length(length)) => key = reader.read_text(length)?,
                (2, Field::Length(length)) => value = reader.read_text(length)?,
                (2, Field::Number(number)) => value = number.to_string(),
                _ => {}
            }
            Ok(())
        })?;
        Ok((key, value))
    }

    fn note_text(&mut self, name: &str, length: u64) -> UnpackResult {
        let value = self.read_text(length)?;
        if !value.is_empty() {
            self.model.note(name, &value);
        }
        Ok(())
    }

    fn read_text(&mut self, length: u64) -> UnpackResult<String> {
        let text = self.input.text(length)?;
        (self.on_text)(&text);
        Ok(text)
    }

    /// Calls `visit` for each field of the message in the next `length` bytes, and skips whatever
    /// it leaves unread.
    fn each_field(
        &mut self,
        length: u64,
        mut visit: impl FnMut(&mut Self, u64, Field) -> UnpackResult,
    ) -> UnpackResult {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(self.input.unsound("its graphs are nested too deeply"));
        }
        let end = self.input.position + length;
        while self.input.position < end {
            let tag = self.read_number()?;
            let (field, length) = match tag & 7 {
                0 => (Field::Number(self.read_number()?), 0),
                1 => (Field::Fixed, 8),
                2 => {
                    let length = self.read_number()?;
                    (Field::Length(length), length)
                }
                5 => (Field::Fixed, 4),
                _ => {
                    return Err(self
                        .input
                        .unsound(format_args!("byte {} begins no field", self.input.position)));
                }
            };
            let field_end = self.input.position.saturating_add(length);
            if field_end > end {
                return Err(self
                    .input
                    .unsound("it is cut short, or a field is longer than what holds it"));
            }
            visit(self, tag >> 3, field)?;
            self.input
                .skip(field_end.saturating_sub(self.input.position))?;
        }
        self.depth -= 1;
        Ok(())
    }

    fn read_number(&mut self) -> UnpackResult<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.input.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(self
            .input
            .unsound("one of its numbers has more than ten bytes"))
    }
}
