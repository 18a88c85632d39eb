//! The file in which one data file's index of one key is kept.
//!
//! It has a segment for each [`SEGMENT_ROWS`] of the data file, so that building it takes bounded
//! memory. A segment divides its keys into buckets by the top bits of their hashes, and a search
//! reads only the buckets that it needs.
//!
//! ```text
//! file       MAGIC, the SHA-256 of the file's own name, then the segments
//! segment    the directory, its CRC-32, then the buckets
//! directory  for each bucket: the number of entries up to its end, and its CRC-32
//! entry      the low half of a key's hash, and the position of its row
//! ```
//!
//! Every number has four bytes, and is little-endian.

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use icelock_base::{Digest, Result};
use icelock_store::durable;
use roaring::RoaringBitmap;
use tempfile::NamedTempFile;

/// A file that begins otherwise, as one of another format would, is built again.
const MAGIC: &[u8; 16] = b"icelock keys 1\n\0";
const SEGMENT_ROWS: u64 = 4 << 20;
const ROWS_PER_BUCKET: u64 = 256;
/// The size of an entry, and of a bucket's line in the directory.
const PAIR_BYTES: usize = 8;

/// Writes an index. It is not synced, because its checksums show whether it is whole.
pub(super) struct IndexWriter {
    draft: NamedTempFile,
    path: PathBuf,
    file_rows: u64,
    segments_written: u64,
    /// The hashes and positions of the segment that is being filled.
    keys: Vec<(u64, u32)>,
}

/// The way in which one segment divides its keys.
#[derive(Clone, Copy)]
struct Buckets {
    bits: u32,
}

impl IndexWriter {
    pub fn create(path: PathBuf, file_rows: u64) -> Result<Self> {
        let folder = durable::parent(&path);
        durable::create_private_folder(durable::parent(folder))?;
        durable::create_private_folder(folder)?;

        let mut draft = durable::draft(folder)?;
        draft.write_all(&heading(&path))?;
        Ok(Self {
            draft,
            path,
            file_rows,
            segments_written: 0,
            keys: Vec::new(),
        })
    }

    /// Positions must be added in ascending order.
    #[inline]
    pub fn add(&mut self, hash: u64, position: u32) -> Result<()> {
        while u64::from(position) / SEGMENT_ROWS > self.segments_written {
            self.write_segment()?;
        }
        self.keys.push((hash, position));
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        while self.segments_written < self.file_rows.div_ceil(SEGMENT_ROWS) {
            self.write_segment()?;
        }
        self.draft
            .persist(&self.path)
            .map_err(|failed| failed.error)?;
        Ok(())
    }

    fn write_segment(&mut self) -> Result<()> {
        let buckets = Buckets::of_segment(self.file_rows, self.segments_written);

        // This first counts each bucket's keys, then has its start, and at last its end.
        let mut places = vec![0_u32; buckets.count()];
        for (hash, _) in &self.keys {
            places[buckets.number_of(*hash)] += 1;
        }
        let mut start = 0;
        for place in &mut places {
            start += std::mem::replace(place, start);
        }
        let mut entries = vec![[0; PAIR_BYTES]; self.keys.len()];
        for (hash, position) in self.keys.drain(..) {
            let place = &mut places[buckets.number_of(hash)];
            entries[*place as usize] = to_pair(hash as u32, position);
            *place += 1;
        }

        let mut directory = Vec::new();
        let mut start = 0;
        for end in places {
            let bucket = entries[start as usize..end as usize].as_flattened();
            directory.extend(to_pair(end, crc32fast::hash(bucket)));
            start = end;
        }
        directory.extend(crc32fast::hash(&directory).to_le_bytes());

        self.draft.write_all(&directory)?;
        self.draft.write_all(entries.as_flattened())?;
        self.segments_written += 1;
        Ok(())
    }
}

impl Buckets {
    fn of_segment(file_rows: u64, segment: u64) -> Self {
        let rows = (file_rows - segment * SEGMENT_ROWS).min(SEGMENT_ROWS);
        Self {
            bits: (rows / ROWS_PER_BUCKET).max(2).ilog2(),
        }
    }

    fn count(self) -> usize {
        1 << self.bits
    }

    fn number_of(self, hash: u64) -> usize {
        (hash >> (64 - self.bits)) as usize
    }
}

/// Returns the positions of the rows whose keys may have these hashes, which must be in ascending
/// order. Returns `None` if the index is missing or damaged.
pub(super) fn search(path: &Path, file_rows: u64, hashes: &[u64]) -> Option<RoaringBitmap> {
    let file = std::fs::File::open(path).ok()?;
    let read = |offset: usize, length: usize| {
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, offset as u64).ok()?;
        Some(bytes)
    };
    let heading = heading(path);
    if read(0, heading.len())? != heading {
        return None;
    }

    let mut positions = RoaringBitmap::new();
    let mut segment_start = heading.len();
    for segment in 0..file_rows.div_ceil(SEGMENT_ROWS) {
        let buckets = Buckets::of_segment(file_rows, segment);
        let header = read(segment_start, buckets.count() * PAIR_BYTES + 4)?;
        let (directory, checksum) = header.split_last_chunk::<4>()?;
        if crc32fast::hash(directory).to_le_bytes() != *checksum {
            return None;
        }
        let (directory, _) = directory.as_chunks::<PAIR_BYTES>();
        let start_of = |bucket: usize| {
            let entries_before = directory[..bucket]
                .last()
                .map_or(0, |line| from_pair(line).0);
            segment_start + header.len() + entries_before as usize * PAIR_BYTES
        };

        for in_bucket in hashes.chunk_by(|a, b| buckets.number_of(*a) == buckets.number_of(*b)) {
            let bucket = buckets.number_of(in_bucket[0]);
            let start = start_of(bucket);
            let entries = read(start, start_of(bucket + 1).checked_sub(start)?)?;
            if crc32fast::hash(&entries) != from_pair(&directory[bucket]).1 {
                return None;
            }
            positions.extend(positions_in(&entries, in_bucket));
        }
        segment_start = start_of(buckets.count());
    }
    Some(positions)
}

/// Returns what an index begins with. Its name is part of that, so that no other index can stand in
/// for it.
fn heading(path: &Path) -> Vec<u8> {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    [&MAGIC[..], Digest::of(name).bytes()].concat()
}

/// Returns the positions in those of a bucket's entries that match one of the hashes.
fn positions_in(entries: &[u8], hashes: &[u64]) -> impl Iterator<Item = u32> {
    let mut halves = Vec::from_iter(hashes.iter().map(|hash| *hash as u32));
    halves.sort_unstable();

    let pairs = entries.as_chunks().0.iter().map(from_pair);
    pairs
        .filter(move |(half, _)| halves.binary_search(half).is_ok())
        .map(|(_, position)| position)
}

fn to_pair(first: u32, second: u32) -> [u8; PAIR_BYTES] {
    (u64::from(first) | u64::from(second) << 32).to_le_bytes()
}

fn from_pair(bytes: &[u8; PAIR_BYTES]) -> (u32, u32) {
    let word = u64::from_le_bytes(*bytes);
    (word as u32, (word >> 32) as u32)
}

#[cfg(test)]
mod tests {
    use icelock_columns::mix;

    use super::*;

    /// Indexes every thousandth row, as if the keys of the others were null.
    fn write(path: &Path, rows: u64) {
        let mut writer = IndexWriter::create(path.to_owned(), rows).unwrap();
        for position in (0..rows).step_by(1000) {
            writer.add(mix(position), position as u32).unwrap();
        }
        writer.finish().unwrap();
    }

    fn sorted_hashes(keys: impl Iterator<Item = u64>) -> Vec<u64> {
        let mut hashes = Vec::from_iter(keys.map(mix));
        hashes.sort_unstable();
        hashes
    }

    #[test]
    fn keys_are_found_in_every_segment_and_no_others_are() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("index");
        let rows = 2 * SEGMENT_ROWS + 500;
        write(&path, rows);

        let wanted = sorted_hashes([0, 1, 4_194_000, 4_195_000, 8_389_000, 9_000_000].into_iter());
        let found = search(&path, rows, &wanted).unwrap();
        assert_eq!(Vec::from_iter(found), [0, 4_194_000, 4_195_000, 8_389_000]);
    }

    #[test]
    fn no_damage_makes_a_key_go_missing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("index");
        write(&path, 5000);
        let wanted = sorted_hashes(0..5000);
        assert_eq!(search(&path, 5000, &wanted).unwrap().len(), 5);

        let intact = std::fs::read(&path).unwrap();
        for at in 0..intact.len() {
            let mut flipped = intact.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &intact[..at]] {
                std::fs::write(&path, damaged).unwrap();
                assert_eq!(search(&path, 5000, &wanted), None, "byte {at}");
            }
        }
    }
}
