//! Reads metadata files that another engine may have compressed.

use std::borrow::Cow;
use std::io::Read;

use flate2::read::MultiGzDecoder;
use icelock_base::{Context, Error, Result};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const MAX_JSON_BYTES: u64 = 256 << 20;

/// Returns the JSON in a metadata file. Writers name a compressed one `*.gz.metadata.json` or
/// `*.metadata.json.gz`, so its first bytes decide and its name does not.
pub fn metadata_json(file: &[u8]) -> Result<Cow<'_, [u8]>> {
    if !file.starts_with(&GZIP_MAGIC) {
        return Ok(Cow::Borrowed(file));
    }

    let mut json = Vec::new();
    let read = MultiGzDecoder::new(file)
        .take(MAX_JSON_BYTES + 1)
        .read_to_end(&mut json);
    read.or_fault("its gzip is damaged")
        .map_err(|error| error.hint("restore that file from a backup"))?;
    if json.len() as u64 > MAX_JSON_BYTES {
        return Err(Error::fault(format!(
            "it unpacks to more than {} MiB",
            MAX_JSON_BYTES >> 20
        ))
        .hint("have the engine that keeps the table expire its old snapshots"));
    }

    Ok(Cow::Owned(json))
}
