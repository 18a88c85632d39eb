use std::io::Read;

use icelock_site::FileFormat;
use icelock_trust::{Check, Finding, Result, text};

use crate::InputFile;

/// Enough for tar's mark, which is the furthest in.
const SNIFFED_BYTES: u64 = 512;

/// What a file is, judged by its first bytes and never by its name. An xlsx workbook counts as zip until it is opened.
pub fn sniff(file: &InputFile) -> Result<Result<FileFormat, Finding>> {
    let start = first_bytes(file)?;
    if let Some(format) = wrapping_of(&start) {
        return Ok(Ok(format));
    }
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start).trim_ascii_start();
    let is_json = match text {
        [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]),
        [b'{', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b'"' | b'}', ..]),
        _ => false,
    };
    let name = match &start[..] {
        // A CSV file's first column may be called PAR1; Parquet goes on with a Thrift field header.
        [b'P', b'A', b'R', b'1', next, ..] if !next.is_ascii_graphic() && !b" \t\r\n".contains(next) => {
            return Ok(Ok(FileFormat::Parquet));
        }
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] | [0xff, 0xff, 0xff, 0xff, ..] => return Ok(Ok(FileFormat::Arrow)),
        [] => "empty",
        [b'P', b'A', b'R', b'E', rest @ ..] if rest.contains(&0) => "encrypted Parquet",
        [0xd0, 0xcf, 0x11, 0xe0, ..] => "an encrypted Office file or an old xls workbook",
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => "bzip2-compressed",
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => "xz-compressed",
        [b'7', b'z', 0xbc, 0xaf, ..] => "a 7z archive",
        [b'%', b'P', b'D', b'F', b'-', ..] => "a PDF document",
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => "UTF-32 text",
        _ if text.starts_with(b"-----BEGIN PGP MESSAGE") || text.starts_with(b"age-encryption.org/") => "encrypted",
        _ if is_json => return Ok(Ok(FileFormat::Json)),
        binary if binary.iter().take(16).any(|byte| *byte == 0) && utf16_of(binary).is_none() => "binary",
        _ => return Ok(Ok(FileFormat::Csv)),
    };
    let refusal =
        Finding::error(Check::Format, format!("the file is {name}, which icelock does not load")).in_file(&file.name);
    Ok(Err(
        refusal.hint("send CSV, JSON, Parquet, Arrow or xlsx without encryption: alone, or in gzip, zstd, zip or tar")
    ))
}

/// The archive or the compression that these bytes begin with, if any.
pub fn wrapping_of(bytes: &[u8]) -> Option<FileFormat> {
    let start = &bytes[..bytes.len().min(SNIFFED_BYTES as usize)];
    match start {
        _ if start.get(257..262) == Some(b"ustar") && start.contains(&0) => Some(FileFormat::Tar),
        [0x1f, 0x8b, ..] => Some(FileFormat::Gzip),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(FileFormat::Zstd),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Some(FileFormat::Zip),
        _ => None,
    }
}

pub fn not_allowed(format: FileFormat, allowed: &[FileFormat]) -> Finding {
    Finding::error(Check::Format, format!("the file is {format}, which this feed does not allow"))
        .hint(format!("send it as one of: {}", text::list(allowed)))
}

pub fn first_bytes(file: &InputFile) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    fs_err::File::open(&file.path)?.take(SNIFFED_BYTES).read_to_end(&mut start)?;
    Ok(start)
}

/// By its byte-order mark, or by the zeros between the letters of its first word.
pub fn utf16_of(start: &[u8]) -> Option<&'static encoding_rs::Encoding> {
    match start {
        [0xff, 0xfe, ..] | [9..0x7f, 0, 9..0x7f, 0, 9..0x7f, 0, ..] => Some(encoding_rs::UTF_16LE),
        [0xfe, 0xff, ..] | [0, 9..0x7f, 0, 9..0x7f, 0, 9..0x7f, ..] => Some(encoding_rs::UTF_16BE),
        _ => None,
    }
}

/// What file managers and office programs leave beside the real files.
pub fn is_litter(name: &str) -> bool {
    let base = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    name.split('/').any(|part| part == "__MACOSX")
        || base.starts_with("._")
        || base.starts_with("~$")
        || [".ds_store", "thumbs.db", "desktop.ini"].contains(&&*base)
}
