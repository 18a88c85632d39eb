//! Goes through the parts of a PNG or JPEG image, to find all that is in it besides its pixels.

use std::io::{self, Read};

use icelock_base::{Check, Finding, text};

use super::Shown;
use crate::examine::blob::{Blob, Input, unsound};
use crate::examine::search::TextSearch;
use crate::unpack::UnpackResult;

/// The most pixel data that an image may unpack to.
const MAX_PIXEL_BYTES: u64 = 1 << 30;

/// The chunks that only say how the pixels look, each with its greatest length.
const PLAIN_CHUNKS: [(&[u8], usize); 10] = [
    (b"PLTE", 768),
    (b"tRNS", 256),
    (b"gAMA", 4),
    (b"cHRM", 32),
    (b"sRGB", 1),
    (b"sBIT", 4),
    (b"bKGD", 6),
    (b"pHYs", 9),
    (b"tIME", 7),
    (b"cICP", 4),
];

/// The size of the usual colour profiles, such as that of sRGB.
const MAX_PROFILE_BYTES: usize = 4096;

pub(super) fn show_png(
    blob: Blob<'_>,
    shown: &mut Shown,
    search: &mut TextSearch<'_>,
) -> UnpackResult {
    let mut input = blob.input("PNG image")?;
    input.skip(8)?;
    let (first, header) = read_chunk(&mut input)?;
    let Some(expected_bytes) = pixel_bytes(&header, shown).filter(|_| first == *b"IHDR") else {
        return Err(input.unsound("its header is wrong, or it is too large"));
    };
    let mut pixels = Vec::new();
    loop {
        let (kind, content) = read_chunk(&mut input)?;
        let name = String::from_utf8_lossy(&kind);
        match &kind {
            b"IEND" if content.is_empty() => break,
            b"IDAT" => pixels.extend(content),
            b"tEXt" | b"zTXt" | b"iTXt" => {
                let (keyword, value) = text_chunk(&kind, &content)
                    .ok_or_else(|| input.unsound("its metadata is damaged"))?;
                search.add(&value);
                shown.add_metadata(&keyword, &value);
            }
            b"iCCP" if content.len() <= MAX_PROFILE_BYTES => {
                add_opaque_metadata("colour profile", &content, shown)
            }
            _ if PLAIN_CHUNKS
                .iter()
                .any(|(plain, longest)| *plain == kind && content.len() <= *longest) => {}
            _ => {
                search.add_binary(content.as_slice())?;
                shown.lacks(format!(
                    "it has a chunk {name:?} of {}, which is not drawn",
                    text::counted(content.len(), "byte")
                ));
            }
        }
    }
    refuse_trailing_bytes(&input, shown);

    let mut decoder = flate2::bufread::ZlibDecoder::new(pixels.as_slice());
    let found_bytes = io::copy(
        &mut decoder.by_ref().take(expected_bytes + 1),
        &mut io::sink(),
    );
    match found_bytes {
        Ok(found) if found == expected_bytes && decoder.get_ref().is_empty() => {}
        Ok(found) if found >= expected_bytes => shown.findings.push(hidden_data(
            "it has more pixel data than it draws".to_owned(),
        )),
        _ => return Err(unsound("PNG image", "its pixels are damaged, or cut short")),
    }
    shown.preview.is_image = true;
    Ok(())
}

fn read_chunk(input: &mut Input<'_>) -> UnpackResult<([u8; 4], Vec<u8>)> {
    let length = u32::from_be_bytes(input.array()?);
    let kind = input.array::<4>()?;
    let content = input.bytes(length.into())?;
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(&kind);
    checksum.update(&content);
    if checksum.finalize() != u32::from_be_bytes(input.array()?) {
        return Err(input.unsound(format_args!(
            "the chunk that ends at byte {} has a wrong checksum",
            input.position
        )));
    }
    Ok((kind, content))
}

/// Returns how many bytes the pixels of a PNG with this header unpack to.
fn pixel_bytes(header: &[u8], shown: &mut Shown) -> Option<u64> {
    /// Where each pass of an interlaced image begins, and its steps, across and down.
    const PASSES: [[u64; 4]; 7] = [
        [0, 0, 8, 8],
        [4, 0, 8, 8],
        [0, 4, 4, 8],
        [2, 0, 4, 4],
        [0, 2, 2, 4],
        [1, 0, 2, 2],
        [0, 1, 1, 2],
    ];

    let [
        w0,
        w1,
        w2,
        w3,
        h0,
        h1,
        h2,
        h3,
        depth,
        colour,
        0,
        0,
        interlace,
    ] = *header
    else {
        return None;
    };
    let width = u64::from(u32::from_be_bytes([w0, w1, w2, w3]));
    let height = u64::from(u32::from_be_bytes([h0, h1, h2, h3]));
    let channels = *[1, 0, 3, 1, 2, 0, 4].get(usize::from(colour))?;
    let passes: &[[u64; 4]] = if interlace == 0 {
        &[[0, 0, 1, 1]]
    } else {
        &PASSES
    };
    let mut bytes = 0_u64;
    for [left, top, across, down] in passes {
        let columns = width.saturating_sub(*left).div_ceil(*across);
        let rows = height.saturating_sub(*top).div_ceil(*down);
        if columns > 0 {
            // Each row begins with the number of its filter.
            let row_bytes = 1 + (columns * channels * u64::from(depth)).div_ceil(8);
            bytes = bytes.checked_add(rows.checked_mul(row_bytes)?)?;
        }
    }
    shown.add_metadata("size", &format!("{width} by {height} pixels"));
    Some(bytes).filter(|bytes| (1..=MAX_PIXEL_BYTES).contains(bytes))
}

/// Returns the keyword and the text of one of the three kinds of text chunk.
fn text_chunk(kind: &[u8; 4], content: &[u8]) -> Option<(String, String)> {
    let (keyword, rest) = content.split_at(memchr::memchr(0, content)?);
    let inflate = |packed: &[u8]| {
        let mut text = Vec::new();
        let mut decoder = flate2::bufread::ZlibDecoder::new(packed);
        decoder
            .by_ref()
            .take(16 << 20)
            .read_to_end(&mut text)
            .ok()?;
        text.extend(*decoder.get_ref());
        Some(text)
    };
    let latin_1 = |bytes: &[u8]| String::from_iter(bytes.iter().copied().map(char::from));
    let value = match (kind, &rest[1..]) {
        (b"tEXt", value) => latin_1(value),
        (b"zTXt", [0, packed @ ..]) => latin_1(&inflate(packed)?),
        (b"iTXt", [is_packed, _, fields @ ..]) => {
            let mut fields = fields.splitn(3, |byte| *byte == 0);
            let (language, translated, value) = (fields.next()?, fields.next()?, fields.next()?);
            let value = if *is_packed == 0 {
                value.to_vec()
            } else {
                inflate(value)?
            };
            String::from_utf8_lossy([language, translated, &value].join(&b' ').trim_ascii())
                .into_owned()
        }
        _ => return None,
    };
    Some((latin_1(keyword), value))
}

pub(super) fn show_jpeg(blob: Blob<'_>, shown: &mut Shown) -> UnpackResult {
    let mut input = blob.input("JPEG image")?;
    input.skip(2)?;
    let mut is_in_scan = false;
    loop {
        let marker = next_marker(&mut input, is_in_scan)?;
        if marker == 0xd9 {
            break;
        }
        let length = u16::from_be_bytes(input.array()?).saturating_sub(2);
        let content = input.bytes(length.into())?;
        is_in_scan = marker == 0xda;
        match (marker, &content[..]) {
            (0xc0..=0xc2, [_, h0, h1, w0, w1, ..]) => {
                let (width, height) = (
                    u16::from_be_bytes([*w0, *w1]),
                    u16::from_be_bytes([*h0, *h1]),
                );
                shown.add_metadata("size", &format!("{width} by {height} pixels"));
            }
            (0xfe, comment) => shown.add_metadata("comment", &String::from_utf8_lossy(comment)),
            // These are the headers of JFIF and of Adobe, without a thumbnail.
            (0xe0 | 0xee, _) if length <= 14 => {}
            (0xe2, profile) if profile.len() <= MAX_PROFILE_BYTES => {
                add_opaque_metadata("colour profile", profile, shown)
            }
            (0xe0..=0xef, segment) => {
                add_opaque_metadata(&format!("segment APP{}", marker - 0xe0), segment, shown);
                shown.lacks("it has metadata, such as Exif, that can hold another image");
            }
            (0xc4 | 0xda | 0xdb | 0xdd, _) => {}
            _ => shown.lacks(format!(
                "it has a segment of the kind {marker:02X}, which is not drawn"
            )),
        }
    }
    refuse_trailing_bytes(&input, shown);
    shown.preview.is_image = true;
    Ok(())
}

/// Returns the next marker. Within a scan, that is after its compressed pixels.
fn next_marker(input: &mut Input<'_>, is_in_scan: bool) -> UnpackResult<u8> {
    let mut previous = input.byte()?;
    loop {
        let byte = input.byte()?;
        match (previous, byte) {
            (0xff, 0xff) => {}
            (0xff, 0 | 0xd0..=0xd7) if is_in_scan => {}
            (0xff, marker) => return Ok(marker),
            _ if is_in_scan => {}
            _ => {
                return Err(input.unsound(format_args!(
                    "it has stray bytes at byte {}",
                    input.position
                )));
            }
        }
        previous = byte;
    }
}

/// Shows the readable text in metadata whose format is not read.
fn add_opaque_metadata(name: &str, content: &[u8], shown: &mut Shown) {
    let runs = content
        .split(|byte| !byte.is_ascii_graphic() && *byte != b' ')
        .filter(|run| run.len() >= 5);
    let readable = text::list(runs.map(String::from_utf8_lossy));
    shown.add_metadata(
        name,
        &format!("{}: {readable}", text::counted(content.len(), "byte")),
    );
}

fn refuse_trailing_bytes(input: &Input<'_>, shown: &mut Shown) {
    if input.remaining() > 0 {
        let bytes = text::counted(input.remaining(), "byte");
        shown.findings.push(hidden_data(format!(
            "it has {bytes} after the image's end, which no viewer shows"
        )));
    }
}

fn hidden_data(problem: String) -> Finding {
    Finding::error(Check::Format, problem)
        .hint("save the image anew, from the program that drew it")
}
