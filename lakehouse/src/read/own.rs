//! Reads one of icelock's own Parquet files. Unlike the iceberg crate's reader, this one can read
//! just the pages that hold some rows.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::{BoxFuture, ready};
use futures::{FutureExt, StreamExt, TryStreamExt};
use iceberg::arrow::ArrowFileReader;
use iceberg::io::FileMetadata;
use icelock_store::Store;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, RowSelection, RowSelectionPolicy};
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use roaring::RoaringBitmap;

use super::{BATCH_ROWS, Batches, Share};
use crate::StoredFile;
use crate::table::local_path;

/// With fewer than one row in this many wanted, the pages between them are worth skipping.
const SPARSE: u64 = 64;

/// What to read of one file.
pub(super) struct FileScan {
    pub store: Store,
    pub file: StoredFile,
    /// The positions of the rows to read, or `None` for all.
    pub positions: Option<Arc<RoaringBitmap>>,
    /// The ids of the top-level fields. The batches have their columns in this order.
    pub field_ids: Vec<i32>,
    pub share: Share,
}

/// A local file, which is read without leaving the thread.
struct LocalFile {
    file: fs_err::File,
    size: u64,
}

impl FileScan {
    pub async fn open(self) -> iceberg::Result<Batches> {
        let is_sparse = self.file.rows() < self.file.stored_rows() / SPARSE;
        let mut options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        if is_sparse {
            options = options.with_offset_index_policy(PageIndexPolicy::Optional);
        }
        let reader = self.reader().await?;
        let mut builder =
            ParquetRecordBatchStreamBuilder::new_with_options(reader, options).await?;

        let roots = self.find_roots(builder.metadata())?;
        let projection = ProjectionMask::roots(builder.parquet_schema(), roots.iter().copied());
        let (row_groups, selection) = self.select_rows(builder.metadata())?;
        if let Some(selection) = selection {
            builder = builder.with_row_selection(selection);
        }
        // A mask cannot span the pages that were skipped.
        if is_sparse || self.store.folder().is_none() {
            builder = builder.with_row_selection_policy(RowSelectionPolicy::Selectors);
        }
        let batches = builder
            .with_projection(projection)
            .with_row_groups(row_groups)
            .with_batch_size(BATCH_ROWS)
            .build()?;

        // The reader gives the columns in the order of the file.
        let order: Vec<usize> = roots
            .iter()
            .map(|root| roots.iter().filter(|other| *other < root).count())
            .collect();
        Ok(batches
            .map(move |batch| Ok::<_, ParquetError>(batch?.project(&order)?))
            .err_into()
            .boxed())
    }

    async fn reader(&self) -> iceberg::Result<Box<dyn AsyncFileReader>> {
        let size = self.file.size_in_bytes();
        if self.store.folder().is_some() {
            let file = fs_err::File::open(local_path(self.file.uri()))?;
            return Ok(Box::new(LocalFile { file, size }));
        }

        let input = crate::bucket_io::file_io(&self.store).new_input(self.file.uri())?;
        let reader = ArrowFileReader::new(FileMetadata { size }, input.reader().await?);
        Ok(Box::new(reader))
    }

    /// Returns the position among the file's columns of each wanted field.
    fn find_roots(&self, footer: &ParquetMetaData) -> ParquetResult<Vec<usize>> {
        let columns = footer.file_metadata().schema().get_fields();
        let position_of = |id: &i32| {
            let mut infos = columns.iter().map(|column| column.get_basic_info());
            infos
                .position(|info| info.has_id() && info.id() == *id)
                .ok_or_else(|| self.not_as_listed())
        };
        self.field_ids.iter().map(position_of).collect()
    }

    /// Returns this share's row groups that have wanted rows, and which of their rows those are.
    fn select_rows(
        &self,
        footer: &ParquetMetaData,
    ) -> ParquetResult<(Vec<usize>, Option<RowSelection>)> {
        let bytes = self.share.byte_range(&self.file);
        let mut row_groups = Vec::new();
        let mut runs: Vec<Range<usize>> = Vec::new();
        let mut rows_in_chosen_groups = 0;
        let mut group_end = 0_u32;

        for (number, group) in footer.row_groups().iter().enumerate() {
            let group_start = group_end;
            group_end = u32::try_from(group.num_rows())
                .ok()
                .and_then(|rows| group_start.checked_add(rows))
                .ok_or_else(|| self.not_as_listed())?;
            let offset = group
                .columns()
                .first()
                .map(|chunk| chunk.data_page_offset());
            let offset = offset.unwrap_or(0).unsigned_abs();
            if offset >= self.file.size_in_bytes() {
                return Err(self.not_as_listed());
            }
            if !bytes.contains(&offset) {
                continue;
            }

            if let Some(positions) = &self.positions {
                let mut in_group = positions.range(group_start..group_end).peekable();
                if in_group.peek().is_none() {
                    continue;
                }
                for position in in_group {
                    let row = rows_in_chosen_groups + (position - group_start) as usize;
                    match runs.last_mut() {
                        Some(run) if run.end == row => run.end += 1,
                        _ => runs.push(row..row + 1),
                    }
                }
            }
            row_groups.push(number);
            rows_in_chosen_groups += (group_end - group_start) as usize;
        }

        if u64::from(group_end) != self.file.stored_rows() {
            return Err(self.not_as_listed());
        }
        let selection = self.positions.as_ref().map(|_| {
            RowSelection::from_consecutive_ranges(runs.into_iter(), rows_in_chosen_groups)
        });
        Ok((row_groups, selection))
    }

    fn not_as_listed(&self) -> ParquetError {
        ParquetError::General(format!("{} is not as its manifest says", self.file.uri()))
    }
}

impl LocalFile {
    fn read(&self, range: Range<u64>) -> ParquetResult<Bytes> {
        // A damaged footer must not decide how much is allocated.
        if range.start > range.end || range.end > self.size {
            let path = self.file.path().display();
            return Err(ParquetError::EOF(format!("{path} is damaged")));
        }

        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file.file().read_exact_at(&mut bytes, range.start)?;
        Ok(bytes.into())
    }
}

impl AsyncFileReader for LocalFile {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, ParquetResult<Bytes>> {
        ready(self.read(range)).boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        options: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, ParquetResult<Arc<ParquetMetaData>>> {
        let policy = options.map_or(PageIndexPolicy::Skip, |options| {
            options.offset_index_policy()
        });
        let reader = ParquetMetaDataReader::new().with_offset_index_policy(policy);
        let size = self.size;
        async move { Ok(Arc::new(reader.load_and_finish(self, size).await?)) }.boxed()
    }
}
