//! Tells what a file is from its content, and never from its name.

use std::io::{self, BufRead, Read};

use icelock_site::{FileFormat, FileType};

use super::blob::Blob;
use super::models::{onnx, pickle};
use crate::format::wrapping_of;
use crate::unpack::UnpackResult;

/// What has to be done with a file.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Compressed(Compression),
    Zip,
    Tar,
    /// A Debian package, or a static library.
    Ar,
    Rpm,
    Cpio,
    /// A container that cannot be looked into. The text continues "the file is".
    Closed(&'static str),
    /// A file that holds no others. All text is [`FileType::Text`] at this point.
    Plain(FileType),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Compression {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
    Zlib,
}

/// The first bytes of each format that those alone identify.
const MAGIC: &[(&[u8], Kind)] = &[
    (b"\xfd7zXZ\0", Kind::Compressed(Compression::Xz)),
    (b"!<arch>\n", Kind::Ar),
    (b"\xed\xab\xee\xdb", Kind::Rpm),
    (b"7z\xbc\xaf", Kind::Closed("a 7z archive")),
    (b"Rar!\x1a\x07", Kind::Closed("a RAR archive")),
    (b"MSCF\0\0\0\0", Kind::Closed("a cabinet")),
    (b"hsqs", Kind::Closed("a SquashFS image")),
    (
        b"\xd0\xcf\x11\xe0",
        Kind::Closed("an OLE file, such as an installer or a macro"),
    ),
    (b"\x04\x22\x4d\x18", Kind::Closed("LZ4-compressed")),
    (b"\x5d\0\0", Kind::Closed("LZMA-compressed")),
    (b"LZIP\x01", Kind::Closed("lzip-compressed")),
    (b"\x89LZO", Kind::Closed("LZO-compressed")),
    (b"\xff\x06\0\0sNaPpY", Kind::Closed("Snappy-compressed")),
    (b"\x1f\x9d", Kind::Closed("packed with Unix compress")),
    (b"ZF0x", Kind::Closed("an old joblib file")),
    (b"Salted__", Kind::Closed("encrypted with OpenSSL")),
    (b"age-encryption.org/", Kind::Closed("encrypted with age")),
    (
        b"-----BEGIN AGE ENCRYPTED",
        Kind::Closed("encrypted with age"),
    ),
    (
        b"-----BEGIN PGP MESSAGE",
        Kind::Closed("encrypted with OpenPGP"),
    ),
    (b"\x7fELF", Kind::Plain(FileType::Executable)),
    (b"\xce\xfa\xed\xfe", Kind::Plain(FileType::Executable)),
    (b"\xcf\xfa\xed\xfe", Kind::Plain(FileType::Executable)),
    (b"\xca\xfe\xba\xbe", Kind::Plain(FileType::Executable)),
    (b"\0asm", Kind::Plain(FileType::Executable)),
    (b"\x93NUMPY", Kind::Plain(FileType::Numpy)),
    (b"\x89HDF\r\n", Kind::Plain(FileType::Hdf5)),
    (b"%PDF-", Kind::Plain(FileType::Pdf)),
    (b"\x89PNG\r\n\x1a\n", Kind::Plain(FileType::Png)),
    (b"\xff\xd8\xff", Kind::Plain(FileType::Jpeg)),
];

/// The offset of the mark of an ISO 9660 disc image, which lies furthest in.
const DISC_IMAGE_MARK: usize = 32769;

pub fn identify(blob: Blob<'_>) -> UnpackResult<Kind> {
    // A file can be a pickle and something else at once, so this is asked first.
    if pickle::is_pickle(blob)? {
        return Ok(Kind::Plain(FileType::Pickle));
    }
    let head = blob.head(DISC_IMAGE_MARK as u64 + 5)?;
    // The length of a header can spell any short mark, so this comes before those.
    if let [_, _, _, _, 0, 0, 0, 0, b'{', b'"' | b'}' | b' ' | b'\n', ..] = &head[..] {
        return Ok(Kind::Plain(FileType::Safetensors));
    }
    match wrapping_of(&head) {
        Some(FileFormat::Tar) => return Ok(Kind::Tar),
        Some(FileFormat::Zip) => return Ok(Kind::Zip),
        Some(FileFormat::Gzip) => return Ok(Kind::Compressed(Compression::Gzip)),
        Some(_) => return Ok(Kind::Compressed(Compression::Zstd)),
        None => {}
    }
    if let Some((_, kind)) = MAGIC.iter().find(|(mark, _)| head.starts_with(mark)) {
        return Ok(*kind);
    }
    if is_text(blob, &head)? {
        return Ok(Kind::Plain(FileType::Text));
    }

    // Text could begin with any of these marks.
    Ok(match &head[..] {
        [b'G', b'G', b'U', b'F', ..] => Kind::Plain(FileType::Gguf),
        [b'P', b'A', b'R', b'1', ..] => Kind::Plain(FileType::Parquet),
        [b'M', b'Z', ..] => Kind::Plain(FileType::Executable),
        [b'0', b'7', b'0', b'7', b'0', b'1' | b'2', ..] => Kind::Cpio,
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => Kind::Compressed(Compression::Bzip2),
        _ if begins_zlib_stream(&head) => Kind::Compressed(Compression::Zlib),
        _ if head.get(DISC_IMAGE_MARK..) == Some(b"CD001") => Kind::Closed("a disc image"),
        _ if onnx::begins_model(&head) => Kind::Plain(FileType::Onnx),
        _ => Kind::Plain(FileType::Binary),
    })
}

/// Returns whether the whole file is free of the control characters that no text has, or has the
/// byte-order mark of UTF-16 and is that.
fn is_text(blob: Blob<'_>, head: &[u8]) -> io::Result<bool> {
    let is_control = |byte: &u8| matches!(byte, 0..=8 | 0x0e..=0x19 | 0x1c..=0x1f);
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = head {
        let Some(whole) = blob.whole()? else {
            return Ok(false);
        };
        let (text, _, has_errors) = encoding_rs::UTF_8.decode(&whole);
        return Ok(!has_errors && !text.as_bytes().iter().any(is_control));
    }
    let mut source = blob.open()?;
    loop {
        let chunk = source.fill_buf()?;
        if chunk.is_empty() {
            return Ok(true);
        }
        if chunk.iter().any(is_control) {
            return Ok(false);
        }
        let length = chunk.len();
        source.consume(length);
    }
}

/// The mark of zlib is so short that the stream's start must also decode.
fn begins_zlib_stream(head: &[u8]) -> bool {
    let [first, second, ..] = *head else {
        return false;
    };
    if first & 0x8f != 0x08 || !u16::from_be_bytes([first, second]).is_multiple_of(31) {
        return false;
    }
    let mut decoder = flate2::bufread::ZlibDecoder::new(head).take(1024);
    decoder
        .read_to_end(&mut Vec::new())
        .is_ok_and(|length| length > 0)
}
