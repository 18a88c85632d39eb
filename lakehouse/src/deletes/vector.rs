//! The deletion vectors of Iceberg's format version 3, which are bitmaps in Puffin files.

use std::collections::HashMap;
use std::ops::Range;

use iceberg::io::FileIO;
use iceberg::metadata_columns::RESERVED_FIELD_ID_POS;
use iceberg::puffin::{Blob, CompressionCodec, DELETION_VECTOR_V1, PuffinWriter};
use iceberg::spec::DataFile;
use icelock_base::{Context, Error, Result};
use roaring::{RoaringBitmap, RoaringTreemap};
use serde_json::Value;

const PUFFIN_MAGIC: &[u8; 4] = b"PFA1";
const VECTOR_MAGIC: [u8; 4] = [0xd1, 0xd3, 0x39, 0x64];
const DATA_FILE_PROPERTY: &str = "referenced-data-file";
/// A vector's snapshot and sequence number are those of its entry in a manifest.
const INHERITED: i64 = -1;

/// Returns a Puffin file with one vector, and the place of that vector in it.
pub(super) async fn encode(
    data_uri: &str,
    positions: &RoaringBitmap,
) -> Result<(Vec<u8>, Range<usize>)> {
    let mut compact = positions.clone();
    compact.optimize();
    let mut body = VECTOR_MAGIC.to_vec();
    RoaringTreemap::from_bitmaps([(0, compact)]).serialize_into(&mut body)?;

    let length = (body.len() as u32).to_be_bytes();
    let checksum = crc32fast::hash(&body).to_be_bytes();
    let framed = [&length[..], &body, &checksum].concat();
    let place = PUFFIN_MAGIC.len()..PUFFIN_MAGIC.len() + framed.len();

    let blob = Blob::builder()
        .r#type(DELETION_VECTOR_V1.to_owned())
        .fields(vec![RESERVED_FIELD_ID_POS])
        .snapshot_id(INHERITED)
        .sequence_number(INHERITED)
        .data(framed)
        .properties(HashMap::from([
            (DATA_FILE_PROPERTY.to_owned(), data_uri.to_owned()),
            ("cardinality".to_owned(), positions.len().to_string()),
        ]))
        .build();
    let file = in_puffin_file(blob).await;
    Ok((file.or_fault("cannot encode a deletion vector")?, place))
}

/// Reads the vector that `entry` places in a Puffin file. Returns `None` if it is damaged.
pub(super) fn decode(file: &[u8], entry: &DataFile) -> Option<RoaringBitmap> {
    let start = usize::try_from(entry.content_offset()?).ok()?;
    let length = usize::try_from(entry.content_size_in_bytes()?).ok()?;
    let (_length, rest) = file.get(start..)?.get(..length)?.split_first_chunk::<4>()?;
    let (body, checksum) = rest.split_last_chunk::<4>()?;
    if crc32fast::hash(body).to_be_bytes() != *checksum {
        return None;
    }

    let positions = RoaringTreemap::deserialize_from(body.strip_prefix(&VECTOR_MAGIC)?).ok()?;
    positions
        .iter()
        .map(|position| u32::try_from(position).ok())
        .collect()
}

/// Returns a Puffin file whose footer gives each vector's data file under another URI. PyIceberg
/// goes by that URI, and would otherwise return the deleted rows. The vectors keep their places.
pub(crate) fn rename_data_files(file: &[u8], rename: impl Fn(&str) -> String) -> Result<Vec<u8>> {
    const FAILED: &str = "cannot rewrite a Puffin file, whose footer must not be compressed";

    let (before, footer) = split_at_footer(file).ok_or_else(|| Error::fault(FAILED))?;
    let mut footer: Value = serde_json::from_slice(footer).or_fault(FAILED)?;
    let blobs = footer.get_mut("blobs").and_then(Value::as_array_mut);
    for blob in blobs.into_iter().flatten() {
        let property = format!("/properties/{DATA_FILE_PROPERTY}");
        if let Some(Value::String(uri)) = blob.pointer_mut(&property) {
            *uri = rename(uri);
        }
    }

    let footer = footer.to_string();
    let length = (footer.len() as u32).to_le_bytes();
    let no_flags = [0; 4];
    Ok([before, footer.as_bytes(), &length, &no_flags, PUFFIN_MAGIC].concat())
}

async fn in_puffin_file(blob: Blob) -> iceberg::Result<Vec<u8>> {
    const URI: &str = "memory:/vector";

    let memory = FileIO::new_with_memory();
    let mut writer = PuffinWriter::new(&memory.new_output(URI)?, HashMap::new(), false).await?;
    writer.add(blob, CompressionCodec::None).await?;
    writer.close().await?;
    Ok(memory.new_input(URI)?.read().await?.into())
}

/// Returns all that comes before the footer's JSON, and that JSON.
fn split_at_footer(file: &[u8]) -> Option<(&[u8], &[u8])> {
    let (rest, _flags) = file.strip_suffix(PUFFIN_MAGIC)?.split_last_chunk::<4>()?;
    let (rest, length) = rest.split_last_chunk::<4>()?;
    let start = rest
        .len()
        .checked_sub(u32::from_le_bytes(*length) as usize)?;
    Some(rest.split_at(start))
}
