//! Detects a file's format from its first bytes, and never from its name.

use std::io::Read;

use icelock_base::{Check, Finding, Result, text};
use icelock_site::FileFormat;

use crate::InputFile;

/// UTF-8's byte-order mark.
pub const UTF_8_MARK: &[u8] = b"\xef\xbb\xbf";
/// The hint for text that is not in the expected encoding.
pub const STATE_ENCODING: &str = "\
    state its `encoding` in the contract's customProperties, such as windows-1252 or macintosh, \
    or save the file as UTF-8";
/// The number of bytes that are looked at. It is enough for tar's magic number, which lies furthest
/// in.
const SNIFFED_BYTES: u64 = 512;
const SEND_ANOTHER: &str =
    "send CSV, JSON, XML, Parquet, Avro, Arrow or xlsx: alone, or in gzip, zstd, zip or tar";
const DECRYPT: &str = "nothing encrypted can be scanned: encrypt the whole delivered file with \
                       OpenPGP or age, and end its name in .gpg, .pgp, .asc or .age";
const RECOMPRESS: &str = "unpack it, or pack it with gzip, zstd, zip or tar";

/// The first bytes of formats that icelock does not load, each with what the file is and a hint for
/// the sender.
const UNSUPPORTED_MAGIC: &[(&[u8], &str, &str)] = &[
    (
        b"\xd0\xcf\x11\xe0",
        "an encrypted Office file or an old xls workbook",
        "save it as xlsx, without a password",
    ),
    (b"\xfd7zXZ\0", "xz-compressed", RECOMPRESS),
    (b"7z\xbc\xaf", "a 7z archive", RECOMPRESS),
    (b"Rar!\x1a\x07", "a RAR archive", RECOMPRESS),
    (b"\x04\x22\x4d\x18", "LZ4-compressed", RECOMPRESS),
    (b"\xff\x06\0\0sNaPpY", "Snappy-compressed", RECOMPRESS),
    (b"\x89LZO", "LZO-compressed", RECOMPRESS),
    (b"\x1f\x9d", "packed with Unix compress", RECOMPRESS),
    (
        b"\x78\x9c",
        "a zlib stream, as Hadoop's .deflate files are",
        RECOMPRESS,
    ),
    (b"Salted__", "encrypted with OpenSSL", DECRYPT),
    (b"age-encryption.org/", "encrypted with age", DECRYPT),
    (b"%PDF-", "a PDF document", SEND_ANOTHER),
    (b"\x89PNG", "a PNG image", SEND_ANOTHER),
    (b"\xff\xd8\xff", "a JPEG image", SEND_ANOTHER),
    (b"\x7fELF", "a program", SEND_ANOTHER),
    (b"SQLite format 3\0", "an SQLite database", SEND_ANOTHER),
    (
        b"PGDMP",
        "a PostgreSQL dump",
        "export each table with COPY, as text or CSV",
    ),
    (
        b"PGCOPY\n\xff",
        "PostgreSQL's binary COPY",
        "export the table with COPY, as text or CSV",
    ),
    (b"\0\x01\0\0Standard ", "an Access database", SEND_ANOTHER),
    (
        b"\0\0\0\0\0\0\0\0\0\0\0\0\xc2\xea\x81\x60",
        "a SAS data set",
        SEND_ANOTHER,
    ),
    (
        b"HEADER RECORD*******LIB",
        "a SAS transport file",
        SEND_ANOTHER,
    ),
    (b"$FL2@(#)", "an SPSS data set", SEND_ANOTHER),
    (b"$FL3@(#)", "an SPSS data set", SEND_ANOTHER),
    (b"<stata_dta>", "a Stata data set", SEND_ANOTHER),
    (b"RDX3\nX\n", "R data", SEND_ANOTHER),
    (b"X\n\0\0\0", "R data", SEND_ANOTHER),
    (b"\x89HDF\r\n", "HDF5", SEND_ANOTHER),
    (b"\x93NUMPY", "a NumPy array", SEND_ANOTHER),
    (
        b"FEA1\0",
        "Feather version 1",
        "write it as version 2, which is Arrow",
    ),
    (b"SEQ\x06", "a Hadoop sequence file", SEND_ANOTHER),
    (b"\xff\xfe\0\0", "UTF-32 text", "save it as UTF-8"),
    (b"\0\0\xfe\xff", "UTF-32 text", "save it as UTF-8"),
];

/// Returns the file's format, or the finding that icelock does not load such a file. An xlsx
/// workbook counts as zip until it is opened.
pub fn sniff(file: &InputFile) -> Result<Result<FileFormat, Finding>> {
    let start = first_bytes(file)?;
    if let Some(format) = wrapping_of(&start).or_else(|| columnar_format_of(&start)) {
        return Ok(Ok(format));
    }

    let text = start
        .strip_prefix(UTF_8_MARK)
        .unwrap_or(&start)
        .trim_ascii_start();
    if let Some((what, hint)) = unsupported_binary(&start).or_else(|| unsupported_text(text)) {
        return Ok(Err(cannot_load(what, hint).in_file(&file.name)));
    }

    let format = match text {
        [b'[', rest @ ..] if matches!(rest.trim_ascii_start(), [] | [b'{' | b']', ..]) => {
            FileFormat::Json
        }
        [b'{', rest @ ..] if matches!(rest.trim_ascii_start(), [] | [b'"' | b'}', ..]) => {
            FileFormat::Json
        }
        _ if is_xml(text) => FileFormat::Xml,
        _ => FileFormat::Csv,
    };
    Ok(Ok(format))
}

/// Returns the finding for a format that icelock does not load. `what` continues "the file is".
pub fn cannot_load(what: &str, hint: &str) -> Finding {
    Finding::error(
        Check::Format,
        format!("the file is {what}, which icelock does not load"),
    )
    .hint(hint)
}

/// Returns the finding for a binary file of no known format.
pub fn unknown_binary() -> Finding {
    cannot_load("binary", SEND_ANOTHER)
}

/// Returns the archive format or the compression that these bytes begin with, if any.
pub fn wrapping_of(bytes: &[u8]) -> Option<FileFormat> {
    let start = &bytes[..bytes.len().min(SNIFFED_BYTES as usize)];
    match start {
        _ if start.get(257..262) == Some(b"ustar") && start.contains(&0) => Some(FileFormat::Tar),
        [0x1f, 0x8b, ..] => Some(FileFormat::Gzip),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Some(FileFormat::Zstd)
        }
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Some(FileFormat::Zip),
        _ => None,
    }
}

fn columnar_format_of(start: &[u8]) -> Option<FileFormat> {
    match start {
        // A CSV file's first column may be called PAR1; Parquet goes on with a Thrift field header.
        [b'P', b'A', b'R', b'1', next, ..]
            if !next.is_ascii_graphic() && !b" \t\r\n".contains(next) =>
        {
            Some(FileFormat::Parquet)
        }
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] | [0xff, 0xff, 0xff, 0xff, ..] => {
            Some(FileFormat::Arrow)
        }
        [b'O', b'b', b'j', 1, ..] => Some(FileFormat::Avro),
        _ => None,
    }
}

/// Recognises a binary format or an encoding that icelock does not load. Returns what the file is,
/// and a hint.
fn unsupported_binary(start: &[u8]) -> Option<(&'static str, &'static str)> {
    if let Some((_, what, hint)) = UNSUPPORTED_MAGIC
        .iter()
        .find(|(magic, ..)| start.starts_with(magic))
    {
        return Some((what, hint));
    }

    let has_controls = start.iter().any(|byte| matches!(byte, 1..=8 | 0x0e..=0x19));
    let is_utf_8 = match str::from_utf8(start) {
        Ok(_) => true,
        // The sniffed bytes may end in the middle of a character.
        Err(error) => error.error_len().is_none(),
    };

    Some(match start {
        [] => (
            "empty",
            "have it exported again; a file without rows still needs its header",
        ),
        [b'P', b'A', b'R', b'E', rest @ ..] if rest.contains(&0) => ("encrypted Parquet", DECRYPT),
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => ("bzip2-compressed", RECOMPRESS),
        [b'O', b'R', b'C', ..] if has_controls && (!is_utf_8 || start.contains(&0)) => {
            ("ORC", SEND_ANOTHER)
        }
        [_, _, _, _, _, _, _, _, b'D', b'U', b'C', b'K', ..] if has_controls => {
            ("a DuckDB database", SEND_ANOTHER)
        }
        [0x80, 2..=5, ..] => ("a Python pickle", SEND_ANOTHER),
        [b'M', b'Z', ..] if has_controls && start.contains(&0) => ("a program", SEND_ANOTHER),
        _ if has_controls && is_openpgp_encrypted(start) => ("encrypted with OpenPGP", DECRYPT),
        [0x30, 0x80..=0x84, ..] if has_enveloped_data(start) => {
            ("encrypted with CMS (S/MIME)", DECRYPT)
        }
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => return None,
        _ if detect_utf16(start).is_some() => return None,
        _ if !is_utf_8 && is_ebcdic(start) => {
            ("EBCDIC text", "convert it to UTF-8, as with iconv -f cp037")
        }
        _ if has_stray_nul(start) => ("binary", SEND_ANOTHER),
        _ => return None,
    })
}

/// An encrypted message begins with a session key's packet, of tag 1 or 3, in the old framing or
/// the new (RFC 9580).
fn is_openpgp_encrypted(start: &[u8]) -> bool {
    let (is_for_a_key, version) = match start {
        [first @ (0x84 | 0x8c), _, version, ..] => (*first == 0x84, version),
        [first @ (0x85 | 0x8d), _, _, version, ..] => (*first == 0x85, version),
        [first @ (0xc1 | 0xc3), ..192, version, ..] => (*first == 0xc1, version),
        [first @ (0xc1 | 0xc3), 192..224, _, version, ..] => (*first == 0xc1, version),
        _ => return false,
    };
    if is_for_a_key {
        matches!(version, 2 | 3 | 6)
    } else {
        matches!(version, 4..=6)
    }
}

/// Looks for the object identifiers of CMS's enveloped data, plain and authenticated.
fn has_enveloped_data(start: &[u8]) -> bool {
    let head = &start[..start.len().min(24)];
    let kinds: [&[u8]; 2] = [
        b"\x2a\x86\x48\x86\xf7\x0d\x01\x07\x03",
        b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x10\x01\x17",
    ];
    kinds
        .iter()
        .any(|kind| memchr::memmem::find(head, kind).is_some())
}

/// In EBCDIC the space is 0x40, letters and digits lie above 0x80, and only controls lie below the
/// space.
fn is_ebcdic(start: &[u8]) -> bool {
    let is_printable = |byte: &u8| *byte >= 0x40 || [0x05, 0x0d, 0x15, 0x25].contains(byte);
    let is_digit = |byte: &u8| (0xf0..=0xf9).contains(byte);
    start.contains(&0x40) && start.iter().any(is_digit) && start.iter().all(is_printable)
}

/// Looks for a NUL that text would not have. One NUL between delimiters does not count, because bcp
/// writes the empty string so.
fn has_stray_nul(start: &[u8]) -> bool {
    let is_break = |byte: Option<&u8>| {
        byte.is_none_or(|byte| b"\t\r\n".contains(byte) || byte.is_ascii_punctuation())
    };
    let is_alone = |at: usize| {
        let before = start[..at].last();
        let after = start.get(at + 1);
        is_break(before) && is_break(after)
    };
    (0..start.len().min(16)).any(|at| start[at] == 0 && !is_alone(at))
}

/// Recognises a text format that icelock does not load. Returns what the file is, and a hint.
fn unsupported_text(text: &[u8]) -> Option<(&'static str, &'static str)> {
    let lower = String::from_utf8_lossy(text).to_lowercase();
    let begins_with = |marks: &[&str]| marks.iter().any(|mark| lower.starts_with(mark));

    Some(if begins_with(&["-----begin pgp message"]) {
        ("encrypted with OpenPGP", DECRYPT)
    } else if begins_with(&["-----begin pgp signed message"]) {
        (
            "wrapped in an OpenPGP signature",
            "sign it with `gpg --sign` or `gpg --detach-sign`, and not with `--clearsign`",
        )
    } else if begins_with(&["-----begin age encrypted file"]) {
        ("encrypted with age", DECRYPT)
    } else if begins_with(&["-----begin cms", "-----begin pkcs7"])
        || (begins_with(&["mime-version"]) && lower.contains("pkcs7-mime"))
    {
        ("encrypted or signed with CMS (S/MIME)", DECRYPT)
    } else if begins_with(&["<!doctype html", "<html"]) {
        (
            "a web page (HTML), whatever its name",
            "open it in a spreadsheet, and save it as xlsx or CSV",
        )
    } else if begins_with(&["<"]) && lower.contains("urn:schemas-microsoft-com:office:spreadsheet")
    {
        (
            "an XML Spreadsheet 2003",
            "open it in a spreadsheet, and save it as xlsx",
        )
    } else if begins_with(&[
        "-- mysql dump",
        "-- mariadb dump",
        "--\n-- postgresql database dump",
        "/*m!999999",
    ]) {
        (
            "a dump of SQL statements",
            "export each table with COPY or SELECT INTO OUTFILE, and state its `dialect`",
        )
    } else if begins_with(&["version https://git-lfs."]) {
        (
            "a Git LFS pointer",
            "fetch the file itself with `git lfs pull`",
        )
    } else {
        return None;
    })
}

/// A CSV header such as `<TICKER>,<DATE>` begins with a bracket too, and has a delimiter after its
/// first name.
fn is_xml(text: &[u8]) -> bool {
    match text {
        [b'<', b'?' | b'!', ..] => true,
        [b'<', first, rest @ ..]
            if first.is_ascii_alphabetic() || *first == b'_' || !first.is_ascii() =>
        {
            let after_tag = rest
                .splitn(2, |byte| *byte == b'>')
                .nth(1)
                .unwrap_or_default();
            let is_header = matches!(after_tag, [b'\t', b'<', ..])
                && !text.windows(2).any(|pair| pair == b"</");
            matches!(after_tag.trim_ascii_start(), [] | [b'<', ..]) && !is_header
        }
        _ => false,
    }
}

/// Returns the finding for a format that icelock loads but the feed does not allow.
pub fn not_allowed(format: FileFormat, allowed: &[FileFormat]) -> Finding {
    Finding::error(
        Check::Format,
        format!("the file is {format}, which this feed does not allow"),
    )
    .hint(format!("send it as one of: {}", text::list(allowed)))
}

/// Reads the bytes from which a format is detected.
pub fn first_bytes(file: &InputFile) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    fs_err::File::open(&file.path)?
        .take(SNIFFED_BYTES)
        .read_to_end(&mut start)?;
    Ok(start)
}

/// Detects UTF-16 by its byte-order mark, or by the zeros between the letters of its first word.
/// Rows are never read on this evidence: it only lets the scan see such text, and a refusal name
/// it.
pub fn detect_utf16(start: &[u8]) -> Option<&'static encoding_rs::Encoding> {
    // Between tabs, a NUL is bcp's empty string.
    let is_letters = |bytes: [&u8; 3]| {
        bytes.iter().all(|byte| (9..0x7f).contains(*byte)) && bytes[1..] != [&b'\t'; 2]
    };
    match start {
        [0xff, 0xfe, ..] => Some(encoding_rs::UTF_16LE),
        [0xfe, 0xff, ..] => Some(encoding_rs::UTF_16BE),
        [a, 0, b, 0, c, 0, ..] if is_letters([a, b, c]) => Some(encoding_rs::UTF_16LE),
        [0, a, 0, b, 0, c, ..] if is_letters([a, b, c]) => Some(encoding_rs::UTF_16BE),
        _ => None,
    }
}
