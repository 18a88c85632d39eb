//! Compresses a flat column's encoded pages, and frames them as one column chunk.

use arrow::array::{Array, ArrayRef};
use bytes::Bytes;
use parquet::basic::{Compression, Encoding, PageType, ZstdLevel};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result;
use parquet::file::metadata::{
    ColumnChunkMetaData, ColumnIndexBuilder, OffsetIndexBuilder, PageEncodingStats,
};
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;
use zstd::bulk::Compressor;

use super::{Chunk, bits};

/// The compressor and the buffer that one thread reuses for each page.
pub struct PageScratch {
    compressor: Compressor<'static>,
    page: Vec<u8>,
    /// The most rows in a page.
    pub page_rows: usize,
}

/// Collects the pages of one column chunk.
pub struct ChunkWriter<'a> {
    pub leaf: ColumnDescPtr,
    scratch: &'a mut PageScratch,
    /// The pages wait here because the dictionary, which is known last, stands first.
    pages: Vec<CompressedPage>,
}

impl PageScratch {
    pub fn new(page_rows: usize) -> std::io::Result<Self> {
        Ok(Self {
            compressor: Compressor::new(ZstdLevel::default().compression_level())?,
            page: Vec::new(),
            page_rows,
        })
    }
}

impl<'a> ChunkWriter<'a> {
    pub fn new(leaf: ColumnDescPtr, scratch: &'a mut PageScratch) -> Self {
        Self {
            leaf,
            scratch,
            pages: Vec::new(),
        }
    }

    pub fn page_rows(&self) -> usize {
        self.scratch.page_rows
    }

    /// Starts the page of these rows, and returns its buffer. The caller appends the values that
    /// are not null.
    pub fn begin_page(&mut self, rows: &[ArrayRef]) -> &mut Vec<u8> {
        let page = &mut self.scratch.page;
        page.clear();
        if self.leaf.max_def_level() > 0 {
            write_definition_levels(rows, page);
        }
        page
    }

    /// Compresses the page that [`Self::begin_page`] started, and adds it to the chunk.
    pub fn end_page(&mut self, rows: &[ArrayRef], encoding: Encoding) -> Result<()> {
        let page = Page::DataPage {
            buf: self.scratch.compressor.compress(&self.scratch.page)?.into(),
            num_values: count_rows(rows) as u32,
            encoding,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        };
        self.pages
            .push(CompressedPage::new(page, self.scratch.page.len()));
        Ok(())
    }

    /// Adds a page of codes that refer to a dictionary of `entries` values.
    #[inline(always)]
    pub fn add_codes_page(
        &mut self,
        rows: &[ArrayRef],
        codes: &[u64],
        entries: usize,
    ) -> Result<()> {
        // Some readers fail on a width of zero.
        let width = bits::bit_width(entries.saturating_sub(1) as u64).max(1);

        let page = self.begin_page(rows);
        page.push(width as u8);
        bits::write_hybrid(codes, width, page);
        self.end_page(rows, Encoding::RLE_DICTIONARY)
    }

    /// Puts the dictionary before all other pages.
    pub fn add_dictionary_page(&mut self, plain: &[u8], entries: usize) -> Result<()> {
        let buf = self.scratch.compressor.compress(plain)?.into();
        let page = Page::DictionaryPage {
            buf,
            num_values: entries as u32,
            encoding: Encoding::PLAIN,
            is_sorted: false,
        };
        self.pages.insert(0, CompressedPage::new(page, plain.len()));
        Ok(())
    }

    /// Writes the pages with their headers, and returns the chunk with its metadata for the file's
    /// footer.
    pub fn close(self, statistics: Statistics, index: Option<ColumnIndexBuilder>) -> Result<Chunk> {
        let capacity = self.pages.iter().map(|page| page.data().len() + 64).sum();
        let mut sink = TrackedWrite::new(Vec::with_capacity(capacity));
        let mut writer = SerializedPageWriter::new(&mut sink);

        let encoding_stats = count_encodings(&self.pages);
        let mut offsets = OffsetIndexBuilder::new();
        let mut rows = 0_u64;
        let mut uncompressed_bytes = 0_i64;
        let mut first_data_offset: Option<i64> = None;
        for page in self.pages {
            let is_data = page.page_type() == PageType::DATA_PAGE;
            let values = page.num_values();
            let written = writer.write_page(page)?;

            uncompressed_bytes += written.uncompressed_size as i64;
            if is_data {
                rows += u64::from(values);
                first_data_offset.get_or_insert(written.offset as i64);
                offsets.append_row_count(values.into());
                offsets
                    .append_offset_and_size(written.offset as i64, written.compressed_size as i32);
            }
        }
        let bytes = Bytes::from(sink.into_inner()?);

        // Only a dictionary can stand before the first data page.
        let data_offset = first_data_offset.unwrap_or(0);
        let dictionary_offset = if data_offset > 0 { Some(0) } else { None };
        let metadata = ColumnChunkMetaData::builder(self.leaf)
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_encodings(
                encoding_stats
                    .iter()
                    .map(|stats| stats.encoding)
                    .chain([Encoding::RLE])
                    .collect(),
            )
            .set_page_encoding_stats(encoding_stats)
            .set_num_values(rows as i64)
            .set_total_compressed_size(bytes.len() as i64)
            .set_total_uncompressed_size(uncompressed_bytes)
            .set_data_page_offset(data_offset)
            .set_dictionary_page_offset(dictionary_offset)
            .set_statistics(statistics)
            .build()?;
        let column_index = match index {
            Some(index) => Some(index.build()?),
            None => None,
        };

        let closed = ColumnCloseResult {
            bytes_written: bytes.len() as u64,
            rows_written: rows,
            metadata,
            bloom_filter: None,
            column_index,
            offset_index: Some(offsets.build()),
        };
        Ok(Chunk::Flat(bytes, closed))
    }
}

/// Writes into an empty page which rows have a value. The levels follow their own length, which
/// takes four bytes.
fn write_definition_levels(rows: &[ArrayRef], page: &mut Vec<u8>) {
    page.extend([0; 4]);

    if rows.iter().all(|part| part.null_count() == 0) {
        bits::write_run(1, count_rows(rows), 1, page);
    } else {
        let mut levels = Vec::with_capacity(count_rows(rows));
        for part in rows {
            match part.nulls() {
                Some(nulls) => levels.extend(nulls.iter().map(u64::from)),
                None => levels.resize(levels.len() + part.len(), 1),
            }
        }
        bits::write_hybrid(&levels, 1, page);
    }

    let length = page.len() as u32 - 4;
    page[..4].copy_from_slice(&length.to_le_bytes());
}

/// Counts the consecutive pages that have the same type and encoding.
fn count_encodings(pages: &[CompressedPage]) -> Vec<PageEncodingStats> {
    let mut stats = Vec::<PageEncodingStats>::new();
    for page in pages {
        let page_type = page.page_type();
        let encoding = page.encoding();
        match stats.last_mut() {
            Some(last) if last.page_type == page_type && last.encoding == encoding => {
                last.count += 1
            }
            _ => stats.push(PageEncodingStats {
                page_type,
                encoding,
                count: 1,
            }),
        }
    }
    stats
}

/// Splits a column's rows into pages of bounded size, because readers skip by the page and hold one
/// whole in memory.
pub fn split_into_pages(
    parts: &[&ArrayRef],
    page_rows: usize,
    bytes_of: impl Fn(&ArrayRef) -> usize,
) -> Vec<Vec<ArrayRef>> {
    const PAGE_BYTES: usize = 1 << 20;

    let mut pages = Vec::new();
    let mut page = Vec::new();
    let mut rows = 0;
    let mut bytes = 0;
    for part in parts.iter().filter(|part| !part.is_empty()) {
        let bytes_per_row = (bytes_of(part) / part.len()).max(1);
        let slice_rows = (PAGE_BYTES / bytes_per_row).max(1);
        let mut start = 0;
        while start < part.len() {
            let slice = part.slice(
                start,
                slice_rows.min(page_rows - rows).min(part.len() - start),
            );
            start += slice.len();
            rows += slice.len();
            bytes += bytes_of(&slice);
            page.push(slice);

            if rows >= page_rows || bytes >= PAGE_BYTES / 2 {
                pages.push(std::mem::take(&mut page));
                rows = 0;
                bytes = 0;
            }
        }
    }

    if !page.is_empty() {
        pages.push(page);
    }
    pages
}

pub fn count_rows(parts: &[ArrayRef]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}
