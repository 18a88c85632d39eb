//! Checks the lengths that an Arrow IPC file claims. Arrow's readers allocate whatever length is
//! claimed, so a few damaged bytes could take gigabytes. These checks run first, and leave the file
//! at its start.

use std::io::{Read, Seek, SeekFrom};

use arrow::error::ArrowError;
use arrow::ipc::{root_as_footer, root_as_message};

/// The name of the verifier's error for a message whose tables nest too deeply, as those of a deep
/// schema do.
pub const TOO_DEEP: &str = "DepthLimitReached";
/// The marker that may stand before the length of a message.
const CONTINUATION: i32 = -1;
/// A file ends with the length of its footer, in four bytes, and then `ARROW1`.
const TRAILER_BYTES: u64 = 10;

/// Fails unless every message of an IPC stream lies within the stream's `size` bytes.
pub fn require_messages_within(
    stream: &mut (impl Read + Seek),
    size: u64,
) -> Result<(), ArrowError> {
    while stream.stream_position()? < size {
        let mut length = read_i32(stream)?;
        if length == CONTINUATION {
            length = read_i32(stream)?;
        }
        if length == 0 {
            break;
        }

        let message = read_bytes(stream, length, size)?;
        let body_length = root_as_message(&message).map_err(malformed)?.bodyLength();
        let bytes_left = size.saturating_sub(stream.stream_position()?);
        require_at_most(body_length, bytes_left)?;
        stream.seek(SeekFrom::Current(body_length))?;
    }

    stream.rewind()?;
    Ok(())
}

/// Fails if the footer of an IPC file claims an offset or a length beyond the file's `size` bytes.
pub fn require_blocks_within(file: &mut (impl Read + Seek), size: u64) -> Result<(), ArrowError> {
    let footer_end = size.checked_sub(TRAILER_BYTES).ok_or_else(damaged)?;
    file.seek(SeekFrom::Start(footer_end))?;
    let footer_length = read_i32(file)?;
    let footer_start = footer_end - require_at_most(footer_length.into(), footer_end)?;

    file.seek(SeekFrom::Start(footer_start))?;
    let footer_bytes = read_bytes(file, footer_length, size)?;
    let footer = root_as_footer(&footer_bytes).map_err(malformed)?;

    for blocks in [footer.recordBatches(), footer.dictionaries()] {
        let Some(blocks) = blocks else { continue };
        for block in blocks {
            require_at_most(block.offset(), size)?;
            require_at_most(block.metaDataLength().into(), size)?;
            require_at_most(block.bodyLength(), size)?;
        }
    }

    file.rewind()?;
    Ok(())
}

fn read_i32(source: &mut impl Read) -> Result<i32, ArrowError> {
    let mut bytes = [0; 4];
    source.read_exact(&mut bytes).map_err(|_| damaged())?;
    Ok(i32::from_le_bytes(bytes))
}

/// Reads `length` bytes, but allocates nothing if that is more than the whole file's `size`.
fn read_bytes(source: &mut impl Read, length: i32, size: u64) -> Result<Vec<u8>, ArrowError> {
    let length = require_at_most(length.into(), size)?;
    let mut bytes = vec![0; length as usize];
    source.read_exact(&mut bytes).map_err(|_| damaged())?;
    Ok(bytes)
}

/// Returns a claimed length or offset, unless it is negative or larger than `max`.
fn require_at_most(claimed: i64, max: u64) -> Result<u64, ArrowError> {
    match u64::try_from(claimed) {
        Ok(claimed) if claimed <= max => Ok(claimed),
        _ => Err(damaged()),
    }
}

fn malformed(cause: impl std::fmt::Debug) -> ArrowError {
    if format!("{cause:?}") == TOO_DEEP {
        ArrowError::IpcError(TOO_DEEP.to_owned())
    } else {
        damaged()
    }
}

fn damaged() -> ArrowError {
    ArrowError::IpcError("it is cut short, or claims more bytes than it has".to_owned())
}
