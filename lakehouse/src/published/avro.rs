//! Edits the records of an Avro file, and keeps its schema and its metadata exactly as they were.

use std::collections::{BTreeMap, HashMap};

use apache_avro::types::Value;
use apache_avro::{Codec, DeflateSettings, Reader, Schema, from_avro_datum, to_avro_datum};
use icelock_base::{Context, Error, Result};

const MAGIC: &[u8] = b"Obj\x01";
/// The marker is fixed, so that every worker makes the same bytes of the same file.
const MARKER: &[u8; 16] = b"icelock.relocate";
const FAILED: &str = "cannot rewrite an Avro file";

/// Returns a copy of a file in which `edit` has been applied to each record.
pub fn edit_records(
    file: &[u8],
    mut edit: impl FnMut(&mut Value) -> Result<()>,
) -> Result<Vec<u8>> {
    let (mut header, blocks) = split_header(file)?;

    // Without its logical types, each value is written back just as it was read.
    let mut schema = serde_json::from_slice(header.get("avro.schema").map_or(&[], Vec::as_slice))
        .or_fault(FAILED)?;
    remove_logical_types(&mut schema);
    let mut plain_header = header.clone();
    plain_header.insert("avro.schema".to_owned(), schema.to_string().into());
    let plain_file = [&encode_header(&plain_header)?, blocks].concat();

    let reader = Reader::new(plain_file.as_slice()).or_fault(FAILED)?;
    let schema = reader.writer_schema().clone();
    let mut block = Vec::new();
    let mut records = 0;
    for record in reader {
        let mut record = record.or_fault(FAILED)?;
        edit(&mut record)?;
        block.extend(to_avro_datum(&schema, record).or_fault(FAILED)?);
        records += 1;
    }

    header.insert("avro.codec".to_owned(), b"deflate".to_vec());
    let mut copy = encode_header(&header)?;
    copy.extend(MARKER);
    if records > 0 {
        Codec::Deflate(DeflateSettings::default())
            .compress(&mut block)
            .or_fault(FAILED)?;
        copy.extend(encode_long(records)?);
        copy.extend(encode_long(block.len())?);
        copy.extend(block);
        copy.extend(MARKER);
    }
    Ok(copy)
}

/// Returns a field of a record. The union of an optional field is looked through.
pub fn field<'v>(record: &'v mut Value, name: &str) -> Option<&'v mut Value> {
    let Value::Record(fields) = record else {
        return None;
    };
    match fields.iter_mut().find(|(own, _)| own == name)? {
        (_, Value::Union(_, value)) => Some(value),
        (_, value) => Some(value),
    }
}

type Metadata = BTreeMap<String, Vec<u8>>;

/// Returns a file's metadata, and all that follows it.
fn split_header(file: &[u8]) -> Result<(Metadata, &[u8])> {
    let mut rest = file
        .strip_prefix(MAGIC)
        .ok_or_else(|| Error::fault(FAILED))?;
    let header = from_avro_datum(&Schema::map(Schema::Bytes), &mut rest, None).or_fault(FAILED)?;
    let entries = match header {
        Value::Map(entries) => entries,
        _ => HashMap::new(),
    };

    let mut metadata = BTreeMap::new();
    for (key, value) in entries {
        if let Value::Bytes(bytes) = value {
            metadata.insert(key, bytes);
        }
    }
    Ok((metadata, rest))
}

/// Encodes a file's start, up to its marker. The crate would write the entries in a random order.
fn encode_header(metadata: &BTreeMap<String, Vec<u8>>) -> Result<Vec<u8>> {
    let mut header = [MAGIC, &encode_long(metadata.len())?].concat();
    for (key, value) in metadata {
        for bytes in [key.as_bytes(), value] {
            header.extend(encode_long(bytes.len())?);
            header.extend(bytes);
        }
    }
    header.extend(encode_long(0)?);
    Ok(header)
}

fn encode_long(number: usize) -> Result<Vec<u8>> {
    to_avro_datum(&Schema::Long, number as i64).or_fault(FAILED)
}

fn remove_logical_types(schema: &mut serde_json::Value) {
    match schema {
        serde_json::Value::Object(members) => {
            members.remove("logicalType");
            members.values_mut().for_each(remove_logical_types);
        }
        serde_json::Value::Array(items) => items.iter_mut().for_each(remove_logical_types),
        _ => {}
    }
}
