//! Arrow's readers set aside whatever length a file claims, so a few damaged bytes could take gigabytes.
//! These look first, and leave the file at its start.

use std::io::{Read, Seek, SeekFrom};

use arrow::error::ArrowError;
use arrow::ipc::{root_as_footer, root_as_message};

/// How the library's verifier calls a message whose tables nest too deeply, as those of a deep schema do.
pub const TOO_DEEP: &str = "DepthLimitReached";

pub fn require_messages_within(stream: &mut (impl Read + Seek), size: u64) -> Result<(), ArrowError> {
    while stream.stream_position()? < size {
        let length = match number(stream)? {
            -1 => number(stream)?,
            length => length,
        };
        if length == 0 {
            break;
        }
        let message = bytes(stream, length, size)?;
        let body = root_as_message(&message).map_err(malformed)?.bodyLength();
        fitting(body, size.saturating_sub(stream.stream_position()?))?;
        stream.seek(SeekFrom::Current(body))?;
    }
    Ok(stream.rewind()?)
}

pub fn require_blocks_within(file: &mut (impl Read + Seek), size: u64) -> Result<(), ArrowError> {
    let end = file.seek(SeekFrom::Start(size.checked_sub(10).ok_or_else(damaged)?))?;
    let length = number(file)?;
    file.seek(SeekFrom::Start(end - fitting(length.into(), end)?))?;
    let footer = bytes(file, length, size)?;
    let footer = root_as_footer(&footer).map_err(malformed)?;
    for block in footer.recordBatches().into_iter().chain(footer.dictionaries()).flatten() {
        [block.offset(), block.metaDataLength().into(), block.bodyLength()]
            .into_iter()
            .try_for_each(|claim| fitting(claim, size).map(drop))?;
    }
    Ok(file.rewind()?)
}

fn number(source: &mut impl Read) -> Result<i32, ArrowError> {
    let mut bytes = [0; 4];
    source.read_exact(&mut bytes).map(|()| i32::from_le_bytes(bytes)).map_err(|_| damaged())
}

fn bytes(source: &mut impl Read, length: i32, size: u64) -> Result<Vec<u8>, ArrowError> {
    let mut bytes = vec![0; fitting(length.into(), size)? as usize];
    source.read_exact(&mut bytes).map(|()| bytes).map_err(|_| damaged())
}

fn fitting(claimed: i64, room: u64) -> Result<u64, ArrowError> {
    u64::try_from(claimed).ok().filter(|claimed| *claimed <= room).ok_or_else(damaged)
}

fn malformed(cause: impl std::fmt::Debug) -> ArrowError {
    if format!("{cause:?}") == TOO_DEEP { ArrowError::IpcError(TOO_DEEP.to_owned()) } else { damaged() }
}

fn damaged() -> ArrowError {
    ArrowError::IpcError("it is cut short, or claims more bytes than it has".to_owned())
}
