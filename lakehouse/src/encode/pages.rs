//! A flat column's encoded pages, compressed and framed as one column chunk.

use arrow::array::{Array, ArrayRef};
use bytes::Bytes;
use parquet::basic::{Compression, Encoding, PageType, ZstdLevel};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result;
use parquet::file::metadata::{ColumnChunkMetaData, ColumnIndexBuilder, OffsetIndexBuilder, PageEncodingStats};
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;
use zstd::bulk::Compressor;

use super::bits;

/// What one thread uses again for each page.
pub struct Workbench {
    compressor: Compressor<'static>,
    page: Vec<u8>,
}

pub struct Pages<'a> {
    pub leaf: ColumnDescPtr,
    bench: &'a mut Workbench,
    /// They wait here because the dictionary, which is known last, stands first.
    pages: Vec<CompressedPage>,
}

impl Workbench {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { compressor: Compressor::new(ZstdLevel::default().compression_level())?, page: Vec::new() })
    }
}

impl<'a> Pages<'a> {
    pub fn new(leaf: ColumnDescPtr, bench: &'a mut Workbench) -> Self {
        Self { leaf, bench, pages: Vec::new() }
    }

    /// Starts the page of these rows. The caller appends the values that are not null.
    pub fn begin(&mut self, rows: &[ArrayRef]) -> &mut Vec<u8> {
        let page = &mut self.bench.page;
        page.clear();
        if self.leaf.max_def_level() > 0 {
            page.extend([0; 4]);
            if rows.iter().all(|part| part.null_count() == 0) {
                bits::run(1, count(rows), 1, page);
            } else {
                let mut levels = Vec::with_capacity(count(rows));
                for part in rows {
                    match part.nulls() {
                        Some(nulls) => levels.extend(nulls.iter().map(u64::from)),
                        None => levels.resize(levels.len() + part.len(), 1),
                    }
                }
                bits::hybrid(&levels, 1, page);
            }
            let length = page.len() as u32 - 4;
            page[..4].copy_from_slice(&length.to_le_bytes());
        }
        page
    }

    pub fn end(&mut self, rows: &[ArrayRef], encoding: Encoding) -> Result<()> {
        let page = Page::DataPage {
            buf: self.bench.compressor.compress(&self.bench.page)?.into(),
            num_values: count(rows) as u32,
            encoding,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        };
        self.pages.push(CompressedPage::new(page, self.bench.page.len()));
        Ok(())
    }

    #[inline(always)]
    pub fn add_codes(&mut self, rows: &[ArrayRef], codes: &[u64], entries: usize) -> Result<()> {
        // Some readers fail on a width of zero.
        let (page, width) = (self.begin(rows), bits::width_of(entries.saturating_sub(1) as u64).max(1));
        page.push(width as u8);
        bits::hybrid(codes, width, page);
        self.end(rows, Encoding::RLE_DICTIONARY)
    }

    pub fn add_dictionary(&mut self, plain: &[u8], entries: usize) -> Result<()> {
        let buf = self.bench.compressor.compress(plain)?.into();
        let page =
            Page::DictionaryPage { buf, num_values: entries as u32, encoding: Encoding::PLAIN, is_sorted: false };
        self.pages.insert(0, CompressedPage::new(page, plain.len()));
        Ok(())
    }

    pub fn close(
        self,
        statistics: Statistics,
        index: Option<ColumnIndexBuilder>,
    ) -> Result<(Bytes, ColumnCloseResult)> {
        let room = self.pages.iter().map(|page| page.data().len() + 64).sum();
        let (mut sink, mut offsets) = (TrackedWrite::new(Vec::with_capacity(room)), OffsetIndexBuilder::new());
        let mut writer = SerializedPageWriter::new(&mut sink);
        let (mut kinds, mut rows, mut uncompressed, mut first_data) = (Vec::<PageEncodingStats>::new(), 0, 0, None);
        for page in self.pages {
            let (page_type, encoding, values) = (page.page_type(), page.encoding(), page.num_values());
            match kinds.last_mut().filter(|last| (last.page_type, last.encoding) == (page_type, encoding)) {
                Some(last) => last.count += 1,
                None => kinds.push(PageEncodingStats { page_type, encoding, count: 1 }),
            }
            let written = writer.write_page(page)?;
            uncompressed += written.uncompressed_size as i64;
            if page_type == PageType::DATA_PAGE {
                rows += u64::from(values);
                first_data.get_or_insert(written.offset as i64);
                offsets.append_row_count(values.into());
                offsets.append_offset_and_size(written.offset as i64, written.compressed_size as i32);
            }
        }
        let bytes = Bytes::from(sink.into_inner()?);
        let metadata = ColumnChunkMetaData::builder(self.leaf)
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_encodings(kinds.iter().map(|kind| kind.encoding).chain([Encoding::RLE]).collect())
            .set_page_encoding_stats(kinds)
            .set_num_values(rows as i64)
            .set_total_compressed_size(bytes.len() as i64)
            .set_total_uncompressed_size(uncompressed)
            .set_data_page_offset(first_data.unwrap_or(0))
            .set_dictionary_page_offset(first_data.filter(|offset| *offset > 0).map(|_| 0))
            .set_statistics(statistics);
        let closed = ColumnCloseResult {
            bytes_written: bytes.len() as u64,
            rows_written: rows,
            metadata: metadata.build()?,
            bloom_filter: None,
            column_index: index.map(ColumnIndexBuilder::build).transpose()?,
            offset_index: Some(offsets.build()),
        };
        Ok((bytes, closed))
    }
}

/// A column's rows, cut into pages: readers skip by the page, and hold one whole.
pub fn cut(parts: &[&ArrayRef], bytes_of: impl Fn(&ArrayRef) -> usize) -> Vec<Vec<ArrayRef>> {
    const ROWS: usize = 20_000;
    const BYTES: usize = 1 << 20;
    let (mut pages, mut page, mut rows, mut bytes) = (Vec::new(), Vec::new(), 0, 0);
    for part in parts.iter().filter(|part| !part.is_empty()) {
        let step = (BYTES / (bytes_of(part) / part.len()).max(1)).clamp(1, ROWS);
        for start in (0..part.len()).step_by(step) {
            let slice = part.slice(start, step.min(part.len() - start));
            (rows, bytes) = (rows + slice.len(), bytes + bytes_of(&slice));
            page.push(slice);
            if rows >= ROWS || bytes >= BYTES / 2 {
                pages.push(std::mem::take(&mut page));
                (rows, bytes) = (0, 0);
            }
        }
    }
    pages.extend((!page.is_empty()).then_some(page));
    pages
}

pub fn count(rows: &[ArrayRef]) -> usize {
    rows.iter().map(|part| part.len()).sum()
}
