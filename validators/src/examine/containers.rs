//! Opens the archives, packages and compressed files in which software and models travel.

use std::io::{self, BufRead, Read};

use icelock_base::{Check, Finding, text};
use zip::ZipArchive;

use super::blob::{Blob, Source};
use super::identify::Compression;
use crate::unpack::{
    Failure, Links, UnpackResult, damaged, each_tar_member, each_zip_member, require_tar_end,
    unreadable,
};

/// A function that is given the name and the content of each member. It reads that to its end.
pub type OnMember<'a> = &'a mut dyn FnMut(&str, &mut dyn Read) -> UnpackResult;

/// The most memory that xz may ask for, in KiB. Its strongest preset needs 65 MiB.
const XZ_MEMORY: u32 = 256 << 10;

/// Gives `on_content` what a compressed file holds.
pub fn decompress(
    blob: Blob<'_>,
    compression: Compression,
    on_content: impl FnOnce(&mut dyn Read) -> UnpackResult,
) -> UnpackResult {
    let mut source = blob.open()?;
    on_content(&mut decoder(&mut source, compression)?)?;
    if !source.fill_buf()?.is_empty() {
        return Err(damaged("it has other bytes after its end"));
    }
    Ok(())
}

fn decoder<'a>(
    source: &'a mut dyn Source,
    compression: Compression,
) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match compression {
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(source)?),
        Compression::Xz => Box::new(lzma_rust2::XzReader::new_mem_limit(source, true, XZ_MEMORY)),
        Compression::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(source)),
        Compression::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(source)),
    })
}

pub fn open_zip(blob: Blob<'_>, on_member: OnMember<'_>) -> UnpackResult {
    let archive = ZipArchive::new(blob.open()?).map_err(damaged)?;
    each_zip_member(archive, Links::Keep, |_| true, on_member)
}

pub fn open_tar(blob: Blob<'_>, on_member: OnMember<'_>) -> UnpackResult {
    require_tar_end(blob.open()?)?;
    each_tar_member(blob.open()?, Links::Keep, |_| true, on_member)
}

pub fn open_ar(blob: Blob<'_>, on_member: OnMember<'_>) -> UnpackResult {
    let mut archive = ar::Archive::new(blob.open()?);
    while let Some(entry) = archive.next_entry() {
        let mut entry = entry.map_err(unreadable)?;
        let name = String::from_utf8_lossy(entry.header().identifier()).into_owned();
        let mut content = Read::take(&mut entry, u64::MAX);
        on_member(&name, &mut content)?;
        if u64::MAX - content.limit() < entry.header().size() {
            return Err(cut_short(&name));
        }
    }
    Ok(())
}

/// An RPM package has a lead, a header with its signatures, a header that describes it, and then a
/// compressed cpio archive.
pub fn open_rpm(blob: Blob<'_>, on_member: OnMember<'_>) -> UnpackResult {
    let mut input = blob.input("RPM package")?;
    input.skip(96)?;
    for is_padded in [true, false] {
        if !input.array::<8>()?.starts_with(b"\x8e\xad\xe8\x01") {
            return Err(input.unsound("one of its headers is missing"));
        }
        let entries = u64::from(u32::from_be_bytes(input.array()?));
        let bytes = u64::from(u32::from_be_bytes(input.array()?));
        let padded = if is_padded {
            bytes.next_multiple_of(8)
        } else {
            bytes
        };
        input.skip(entries * 16 + padded)?;
    }
    if input.remaining() == 0 {
        return Err(input.unsound("it lacks its files"));
    }
    let mut payload = blob.open()?;
    payload.seek_relative(input.position.cast_signed())?;
    on_member("payload", &mut payload)
}

pub fn open_cpio(blob: Blob<'_>, on_member: OnMember<'_>) -> UnpackResult {
    let mut source = blob.open()?;
    loop {
        require_short_name(&mut *source)?;
        let mut member = cpio::NewcReader::new(source).map_err(unreadable)?;
        let entry = member.entry().clone();
        let is_regular_file = entry.mode() & 0o170_000 == 0o100_000;
        if is_regular_file && !entry.is_trailer() {
            on_member(entry.name(), &mut member)?;
        }
        source = member.finish().map_err(unreadable)?;
        if entry.is_trailer() {
            break;
        }
    }
    // Linux's initial file system is several archives in a row.
    let mut rest = source.bytes().skip_while(|byte| matches!(byte, Ok(0)));
    match rest.next() {
        None => Ok(()),
        Some(_) => Err(damaged("it has other bytes after its end")),
    }
}

/// The cpio crate allocates as much for a member's name as its header claims.
fn require_short_name(source: &mut dyn Source) -> UnpackResult {
    let mut header = [0; 110];
    source.read_exact(&mut header).map_err(unreadable)?;
    source.seek_relative(-110)?;
    if !header[94..102].starts_with(b"0000") {
        return Err(damaged("the name of one of its members is too long"));
    }
    Ok(())
}

/// Returns an error if unpacking a member would write outside the folder that it is unpacked in.
pub fn escaping_path(name: &str) -> Option<Finding> {
    if !name.split(['/', '\\']).any(|part| part == "..") {
        return None;
    }
    let problem = "unpacking this member would write outside its archive's folder";
    Some(Finding::error(Check::Format, problem).hint("pack it under a name without `..`"))
}

fn cut_short(name: &str) -> Failure {
    damaged(format_args!(
        "it ends in the middle of {}",
        text::clipped(name)
    ))
}
