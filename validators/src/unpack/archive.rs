//! Unpacks zip and tar archives. A member's name is only ever shown; nothing is stored under it.

use std::io::{BufReader, Read, Seek, SeekFrom};

use icelock_base::text;
use icelock_site::FileFormat;
use icelock_trust::ListedFile;
use zip::ZipArchive;

use super::workbook::{Document, detect_document};
use super::{Failure, UnpackResult, Unpacker, damaged, refusal, unreadable};
use crate::format::cannot_load;
use crate::protocol::{InputFile, Job, Made, Purpose};

/// What becomes of an archive's links, devices and sparse files.
#[derive(Clone, Copy, PartialEq)]
pub enum Links {
    Refuse,
    /// They count as files, with whatever content the archive has for them.
    Keep,
}

impl Unpacker<'_> {
    pub(super) fn unpack_tar(&mut self, mut source: impl Read + Seek) -> UnpackResult {
        require_tar_end(&mut source)?;
        source.rewind()?;
        self.send_tar_members(source)
    }

    /// Sends the members of an archived bag, which may be zip, tar, or tar in gzip or zstd. Any
    /// other format gives no member.
    pub fn open_bag(&mut self, format: FileFormat) -> UnpackResult {
        let file = &self.item().file;
        let source = BufReader::new(fs_err::File::open(&file.path)?);
        let max_bytes = self.job.limits.max_unpacked_bytes(file.bytes);
        match format {
            FileFormat::Zip => self.unpack_zip(source),
            FileFormat::Tar => {
                self.send_tar_members(source)?;
                require_tar_end(fs_err::File::open(&self.item().file.path)?)
            }
            FileFormat::Gzip => {
                self.send_tar_members(flate2::bufread::MultiGzDecoder::new(source).take(max_bytes))
            }
            FileFormat::Zstd => {
                self.send_tar_members(zstd::Decoder::with_buffer(source)?.take(max_bytes))
            }
            _ => Ok(()),
        }
    }

    fn send_tar_members(&mut self, source: impl Read) -> UnpackResult {
        let job = self.job;
        each_tar_member(
            source,
            Links::Refuse,
            |name| is_wanted(job, name),
            |name, content| self.send_archive_member(name, FileFormat::Tar, content),
        )
    }

    /// Unpacks a zip, which may turn out to be a workbook or another kind of document.
    pub(super) fn unpack_zip(&mut self, source: impl Read + Seek) -> UnpackResult {
        let job = self.job;
        let mut archive = ZipArchive::new(source).map_err(damaged)?;
        let is_bag = matches!(job.purpose, Purpose::OpenBag { .. });
        let document = if is_bag {
            None
        } else {
            detect_document(&mut archive)
        };
        if let Some(Document::Other(what)) = document
            && self.item().file.holds_rows
        {
            return Err(Failure::Refused(
                cannot_load(what, "save the rows as xlsx or CSV").into(),
            ));
        }

        let is_workbook = document == Some(Document::Workbook);
        self.require_allowed(if is_workbook {
            FileFormat::Xlsx
        } else {
            FileFormat::Zip
        })?;
        if is_workbook {
            self.require_parts_within_limits(&mut archive)?;
            self.send_sheets(&mut archive)?;
        }

        each_zip_member(
            archive,
            Links::Refuse,
            |name| is_wanted(job, name),
            |name, content| {
                if is_workbook {
                    self.send_workbook_part(name, content)
                } else {
                    self.send_archive_member(name, FileFormat::Zip, content)
                }
            },
        )
    }

    fn send_archive_member(
        &mut self,
        name: &str,
        format: FileFormat,
        content: impl Read,
    ) -> UnpackResult {
        let archive = &self.item().file;
        let name = format!("{}/{}", archive.name, name.trim_start_matches("./"));
        let holds_rows = archive.holds_rows && !ListedFile::is_attachment(&name);
        self.send_member(name, holds_rows, Made::Unpacked(format), content)
    }
}

/// Returns whether a zip is a workbook or another document, and not an archive of files.
pub(super) fn is_document(file: &InputFile) -> UnpackResult<bool> {
    let source = BufReader::new(fs_err::File::open(&file.path)?);
    let mut archive = ZipArchive::new(source).map_err(damaged)?;
    Ok(detect_document(&mut archive).is_some())
}

/// Calls `visit` with the name and the content of each wanted file in a tar archive. `visit` must
/// read the content to its end.
pub fn each_tar_member(
    source: impl Read,
    links: Links,
    is_wanted: impl Fn(&str) -> bool,
    mut visit: impl FnMut(&str, &mut dyn Read) -> UnpackResult,
) -> UnpackResult {
    let mut archive = tar::Archive::new(source);
    // Two archives that were joined end to end have zero blocks between them, and the second must
    // not be lost.
    archive.set_ignore_zeros(true);

    for entry in archive.entries().map_err(unreadable)? {
        let mut entry = entry.map_err(unreadable)?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let kind = entry.header().entry_type();
        if !is_wanted(&name) || kind.is_dir() || kind.is_pax_global_extensions() {
            continue;
        }
        if !kind.is_file() && !kind.is_contiguous() && links == Links::Refuse {
            return Err(not_a_file(&name));
        }

        let size = entry.size();
        let mut content = entry.by_ref().take(size);
        visit(&name, &mut content)?;
        if content.limit() > 0 {
            return Err(damaged(format_args!(
                "it ends in the middle of {}",
                text::clipped(&name)
            )));
        }
    }
    Ok(())
}

/// The bytes of a zip that one member takes, from its local header to the end of its data.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Extent {
    start: u64,
    end: u64,
}

/// Calls `visit` with the name and the content of each wanted file in a zip archive. Encrypted
/// members are refused, and so is an archive in which anything could have been missed.
pub fn each_zip_member(
    mut archive: ZipArchive<impl Read + Seek>,
    links: Links,
    is_wanted: impl Fn(&str) -> bool,
    mut visit: impl FnMut(&str, &mut dyn Read) -> UnpackResult,
) -> UnpackResult {
    let mut extents = Vec::new();
    for index in 0..archive.len() {
        let stored = archive.by_index_raw(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(stored.name_raw()).into_owned();
        let end = stored
            .data_start()
            .unwrap_or(0)
            .saturating_add(stored.compressed_size());
        extents.push(Extent {
            start: stored.header_start(),
            end,
        });

        if !is_wanted(&name) {
            continue;
        }
        if stored.encrypted() {
            let problem = format!(
                "{} is encrypted, so it cannot be scanned",
                text::clipped(&name)
            );
            return Err(refusal(problem, "send it without a password"));
        }
        if stored.is_symlink() && links == Links::Refuse {
            return Err(not_a_file(&name));
        }
        let is_folder = stored.is_dir() || name.ends_with('\\');
        if is_folder && stored.size() == 0 {
            continue;
        }

        drop(stored);
        let mut content = archive.by_index(index).map_err(damaged)?;
        visit(&name, &mut content)?;
    }
    require_nothing_missed(archive, extents)
}

/// Refuses a zip that has more in it than the members that the zip crate lists, whose `extents` are
/// given.
fn require_nothing_missed(
    archive: ZipArchive<impl Read + Seek>,
    extents: Vec<Extent>,
) -> UnpackResult {
    let distinct_names = archive.len();
    let directory_start = archive.central_directory_start();
    let mut source = archive.into_inner();

    if count_directory_entries(&mut source, directory_start)? > distinct_names {
        return Err(refusal(
            "two of its members have the same name, so one would be lost".into(),
            "give each its own name",
        ));
    }
    if has_unlisted_content(&mut source, extents, directory_start)? {
        return Err(refusal(
            "it has content that its directory does not list, as two joined zip files do".into(),
            "pack all the files into one new archive",
        ));
    }
    Ok(())
}

/// Returns whether a member is to be unpacked. Before a bag's signature is verified, only the
/// signature and what it signs are.
fn is_wanted(job: &Job, name: &str) -> bool {
    if !matches!(job.purpose, Purpose::OpenBag { is_whole: false }) {
        return true;
    }
    let file_name = name.rsplit(['/', '\\']).next().unwrap_or(name);
    file_name.starts_with("tagmanifest-") || file_name == icelock_trust::bag::DECLARATION
}

/// Refuses a tar archive that lacks its end marker. One that was cut between two members would
/// otherwise look whole.
pub fn require_tar_end(mut source: impl Read + Seek) -> UnpackResult {
    let mut end = [1; 1024];
    let was_read = source.seek(SeekFrom::End(-1024)).is_ok() && source.read_exact(&mut end).is_ok();
    if !was_read || end != [0; 1024] {
        return Err(damaged(
            "it lacks the two empty blocks that end a tar archive",
        ));
    }
    Ok(())
}

fn not_a_file(name: &str) -> Failure {
    refusal(
        format!(
            "{} is a link, a device or a sparse file",
            text::clipped(name)
        ),
        "pack regular files only",
    )
}

/// Returns whether anything but a data descriptor or padding lies before any member, or before the
/// directory.
fn has_unlisted_content(
    mut source: impl Read + Seek,
    mut extents: Vec<Extent>,
    directory_start: u64,
) -> UnpackResult<bool> {
    extents.sort_unstable();
    let mut previous_end = 0;
    for extent in extents {
        if has_content_in_gap(&mut source, previous_end, extent.start)? {
            return Ok(true);
        }
        previous_end = extent.end;
    }
    has_content_in_gap(&mut source, previous_end, directory_start)
}

/// Returns whether the bytes from `start` to `end` are anything but room for a data descriptor
/// followed by zeros.
fn has_content_in_gap(source: &mut (impl Read + Seek), start: u64, end: u64) -> UnpackResult<bool> {
    const MAX_DESCRIPTOR_BYTES: u64 = 24;
    let padding_start = start.saturating_add(MAX_DESCRIPTOR_BYTES);
    if end <= padding_start {
        return Ok(false);
    }

    source.seek(SeekFrom::Start(padding_start))?;
    for byte in BufReader::new(source.take(end - padding_start)).bytes() {
        if byte? != 0 {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Counts the entries of a zip's central directory. The zip crate keeps one entry for each name,
/// and does not say that it dropped the others.
fn count_directory_entries(mut source: impl Read + Seek, start: u64) -> UnpackResult<usize> {
    source.seek(SeekFrom::Start(start))?;
    let mut header = [0; 46];
    let mut count = 0;
    while source.read_exact(&mut header).is_ok() && header.starts_with(b"PK\x01\x02") {
        // These are the lengths of the name, the extra field and the comment, which follow the
        // fixed header.
        let lengths =
            [28, 30, 32].map(|at| i64::from(u16::from_le_bytes([header[at], header[at + 1]])));
        source.seek_relative(lengths.iter().sum())?;
        count += 1;
    }
    Ok(count)
}
