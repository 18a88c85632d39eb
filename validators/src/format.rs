use std::io::Read;

use icelock_trust::{Check, Finding, Result};

use crate::InputFile;

/// What a file is, judged by its first bytes and never by its name.
pub enum Format {
    Csv,
    Parquet,
}

impl Format {
    pub fn of(file: &InputFile) -> Result<Result<Self, Finding>> {
        let mut start = Vec::new();
        fs_err::File::open(&file.path)?.take(16).read_to_end(&mut start)?;
        let name = match start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start) {
            // A CSV file's first column may be called PAR1; Parquet goes on with a Thrift field header.
            [b'P', b'A', b'R', b'1', next, ..] if !next.is_ascii_graphic() && !b" \t\r\n".contains(next) => {
                return Ok(Ok(Self::Parquet));
            }
            [b'P', b'A', b'R', b'E', rest @ ..] if rest.contains(&0) => "encrypted Parquet",
            [] => "empty",
            [0x1f, 0x8b, ..] => "gzip-compressed",
            [0x28, 0xb5, 0x2f, 0xfd, ..] => "zstd-compressed",
            [b'P', b'K', 3, 4, ..] => "a zip archive or an xlsx workbook",
            [0xd0, 0xcf, 0x11, 0xe0, ..] => "an xls workbook or another Office file",
            [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] => "Arrow IPC",
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "UTF-16 text",
            [b'{', ..] | [b'[', b'{' | b']' | b'\r' | b'\n' | b' ', ..] => "JSON",
            binary if binary.contains(&0) => "binary",
            _ => return Ok(Ok(Self::Csv)),
        };
        Ok(Err(Finding::error(Check::Format, format!("the file is {name}, which icelock does not load"))
            .hint("send CSV in UTF-8 with a header line, or unencrypted Parquet")))
    }
}
