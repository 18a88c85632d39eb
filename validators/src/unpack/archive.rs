//! zip and tar. A member's name is only ever shown; nothing is stored under it.

use std::io::{BufReader, Read, Seek, SeekFrom};

use icelock_site::FileFormat;
use icelock_trust::{Listed, text};
use zip::ZipArchive;

use super::workbook::{Document, document_in};
use super::{Failure, Unpacked, Unpacker, damaged, refusal, unreadable};
use crate::format::cannot_load;
use crate::protocol::{Job, Made, Purpose};

impl Unpacker<'_> {
    pub(super) fn tar(&mut self, mut source: impl Read + Seek) -> Unpacked {
        require_tar_end(&mut source)?;
        source.rewind()?;
        self.tar_members(source)
    }

    /// An archived bag may be zip, tar, or tar in gzip or zstd. Anything else gives no member.
    pub fn open_bag(&mut self, format: FileFormat) -> Unpacked {
        let file = &self.item().file;
        let (source, most) =
            (BufReader::new(fs_err::File::open(&file.path)?), self.job.limits.most_unpacked(file.bytes));
        match format {
            FileFormat::Zip => self.zip(source),
            FileFormat::Tar => {
                self.tar_members(source).and_then(|()| require_tar_end(fs_err::File::open(&self.item().file.path)?))
            }
            FileFormat::Gzip => self.tar_members(flate2::bufread::MultiGzDecoder::new(source).take(most)),
            FileFormat::Zstd => self.tar_members(zstd::Decoder::with_buffer(source)?.take(most)),
            _ => Ok(()),
        }
    }

    fn tar_members(&mut self, source: impl Read) -> Unpacked {
        let job = self.job;
        each_tar_member(
            source,
            |name| is_wanted(job, name),
            |name, content| self.member(name, FileFormat::Tar, content),
        )
    }

    pub(super) fn zip(&mut self, source: impl Read + Seek) -> Unpacked {
        let job = self.job;
        let mut archive = ZipArchive::new(source).map_err(damaged)?;
        let document = if matches!(job.purpose, Purpose::OpenBag { .. }) { None } else { document_in(&mut archive) };
        if let Some(Document::Other(what)) = document
            && self.item().file.holds_rows
        {
            return Err(Failure::Refused(cannot_load(what, "save the rows as xlsx or CSV").into()));
        }
        let is_workbook = document == Some(Document::Workbook);
        self.require_allowed(if is_workbook { FileFormat::Xlsx } else { FileFormat::Zip })?;
        if is_workbook {
            self.require_modest_parts(&mut archive)?;
            self.workbook(&mut archive)?;
        }
        each_zip_member(
            archive,
            |name| is_wanted(job, name),
            |name, content| {
                if is_workbook {
                    self.workbook_part(name, content)
                } else {
                    self.member(name, FileFormat::Zip, content)
                }
            },
        )
    }

    fn member(&mut self, name: &str, format: FileFormat, content: impl Read) -> Unpacked {
        let archive = &self.item().file;
        let name = format!("{}/{}", archive.name, name.trim_start_matches("./"));
        self.send(name.clone(), archive.holds_rows && !Listed::is_attachment(&name), Made::Unpacked(format), content)
    }
}

pub(super) fn each_tar_member(
    source: impl Read,
    is_wanted: impl Fn(&str) -> bool,
    mut visit: impl FnMut(&str, &mut dyn Read) -> Unpacked,
) -> Unpacked {
    let mut archive = tar::Archive::new(source);
    // Two archives that were joined end to end have zero blocks between them, and the second must not be lost.
    archive.set_ignore_zeros(true);
    for entry in archive.entries().map_err(unreadable)? {
        let mut entry = entry.map_err(unreadable)?;
        let (name, kind) = (String::from_utf8_lossy(&entry.path_bytes()).into_owned(), entry.header().entry_type());
        if !is_wanted(&name) {
            continue;
        } else if kind.is_file() || kind.is_contiguous() {
            let size = entry.size();
            let mut content = entry.by_ref().take(size);
            visit(&name, &mut content)?;
            if content.limit() > 0 {
                return Err(damaged(format_args!("it ends in the middle of {}", text::clipped(&name))));
            }
        } else if !kind.is_dir() && !kind.is_pax_global_extensions() {
            return Err(not_a_file(&name));
        }
    }
    Ok(())
}

pub(super) fn each_zip_member(
    mut archive: ZipArchive<impl Read + Seek>,
    is_wanted: impl Fn(&str) -> bool,
    mut visit: impl FnMut(&str, &mut dyn Read) -> Unpacked,
) -> Unpacked {
    let mut extents = Vec::new();
    for index in 0..archive.len() {
        let stored = archive.by_index_raw(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(stored.name_raw()).into_owned();
        extents
            .push((stored.header_start(), stored.data_start().unwrap_or(0).saturating_add(stored.compressed_size())));
        if !is_wanted(&name) {
            continue;
        } else if stored.encrypted() {
            return Err(refusal(
                format!("{} is encrypted, so it cannot be scanned", text::clipped(&name)),
                "send it without a password",
            ));
        } else if stored.is_symlink() {
            return Err(not_a_file(&name));
        } else if (stored.is_dir() || name.ends_with('\\')) && stored.size() == 0 {
            continue;
        }
        drop(stored);
        let mut content = archive.by_index(index).map_err(damaged)?;
        visit(&name, &mut content)?;
    }
    let (unique, directory) = (archive.len(), archive.central_directory_start());
    let mut source = archive.into_inner();
    if count_directory_entries(&mut source, directory)? > unique {
        return Err(refusal(
            "two of its members have the same name, so one would be lost".into(),
            "give each its own name",
        ));
    }
    if has_unlisted_content(&mut source, extents, directory)? {
        return Err(refusal(
            "it has content that its directory does not list, as two joined zip files do".into(),
            "pack all the files into one new archive",
        ));
    }
    Ok(())
}

/// Before a bag's signature is verified, only that and what it signs are unpacked.
fn is_wanted(job: &Job, name: &str) -> bool {
    let base = name.rsplit(['/', '\\']).next().unwrap_or(name);
    let is_envelope = || base.starts_with("tagmanifest-") || base == icelock_trust::bag::DECLARATION;
    job.purpose != Purpose::OpenBag { is_whole: false } || is_envelope()
}

/// An archive that was cut between two members would otherwise look whole.
fn require_tar_end(mut source: impl Read + Seek) -> Unpacked {
    let mut end = [1; 1024];
    if source.seek(SeekFrom::End(-1024)).and_then(|_| source.read_exact(&mut end)).is_err() || end != [0; 1024] {
        return Err(damaged("it lacks the two empty blocks that end a tar archive"));
    }
    Ok(())
}

fn not_a_file(name: &str) -> Failure {
    refusal(format!("{} is a link, a device or a sparse file", text::clipped(name)), "pack regular files only")
}

/// Whether anything but a data descriptor or padding lies before any member, or before the directory.
fn has_unlisted_content(mut source: impl Read + Seek, mut extents: Vec<(u64, u64)>, directory: u64) -> Unpacked<bool> {
    const LONGEST_DESCRIPTOR: u64 = 24;
    extents.sort_unstable();
    let ends = [0].into_iter().chain(extents.iter().map(|(_, end)| *end));
    for (start, end) in extents.iter().map(|(start, _)| *start).chain([directory]).zip(ends) {
        let Some(length @ 1..) = start.checked_sub(end.saturating_add(LONGEST_DESCRIPTOR)) else { continue };
        source.seek(SeekFrom::Start(end + LONGEST_DESCRIPTOR))?;
        for byte in BufReader::new(source.by_ref().take(length)).bytes() {
            if byte? != 0 {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// The zip crate keeps one entry for each name, and does not say that it dropped the others.
fn count_directory_entries(mut source: impl Read + Seek, start: u64) -> Unpacked<usize> {
    source.seek(SeekFrom::Start(start))?;
    let (mut header, mut count) = ([0; 46], 0);
    while source.read_exact(&mut header).is_ok() && header.starts_with(b"PK\x01\x02") {
        let lengths = [28, 30, 32].map(|at| i64::from(u16::from_le_bytes([header[at], header[at + 1]])));
        source.seek_relative(lengths.iter().sum())?;
        count += 1;
    }
    Ok(count)
}
