//! Gathers each partition's rows into row groups of a useful size, in bounded memory however many
//! partitions there are.
//!
//! Batches wait whole in a window, because cutting each into a sliver for every partition costs
//! more than the rows. When the window is full, a partition with many rows in it is handed on, and
//! the others' rows are spilled to disk.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use iceberg::spec::Struct;
use icelock_base::{Context, Result};

use crate::partition::Members;

// These sizes count Arrow's bytes in memory.
const WINDOW_BYTES: usize = 64 << 20;
const SMALLEST_ROW_GROUP_BYTES: usize = 16 << 20;

/// A callback that receives a partition, its next row group, and whether that is its last.
pub type OnRowGroup<'a> = &'a mut dyn FnMut(&Struct, &[RecordBatch], bool) -> Result<()>;

/// Takes batches whose rows are in any partitions, and gives out row groups of one partition each.
pub struct Sorter {
    partitions: HashMap<Struct, Partition>,
    window: Vec<RecordBatch>,
    window_bytes: usize,
    window_limit: usize,
    spill: SpillFile,
}

#[derive(Default)]
struct Partition {
    /// The partition's rows in the window: the position of a batch, and which rows of it.
    rows: Vec<(usize, Members)>,
    /// The partition's earlier rows, in the spill file.
    spilled: Vec<SpilledBatch>,
}

/// The place of one batch in the spill file.
struct SpilledBatch {
    offset: u64,
    length: usize,
}

struct SpillFile {
    folder: PathBuf,
    /// The file is made on first use. It has no name, so nothing is left of it after a crash.
    file: Option<File>,
    length: u64,
}

/// The reason why the window is emptied.
#[derive(PartialEq)]
enum Flush {
    WindowFull,
    EndOfInput,
}

impl Sorter {
    pub fn new(scratch: &Path) -> Self {
        let spill = SpillFile {
            folder: scratch.to_owned(),
            file: None,
            length: 0,
        };
        Self {
            partitions: HashMap::new(),
            window: Vec::new(),
            window_bytes: 0,
            window_limit: WINDOW_BYTES,
            spill,
        }
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.len()
    }

    /// Adds a batch to the window. `groups` says which of its rows belong to which partition.
    pub fn add(
        &mut self,
        batch: RecordBatch,
        groups: Vec<(Struct, Members)>,
        on_row_group: OnRowGroup<'_>,
    ) -> Result<()> {
        for (key, members) in groups {
            if let Members::Some(rows) = &members {
                self.window_bytes += size_of_val(&rows[..]) + size_of::<(usize, Members)>();
            }
            self.partitions
                .entry(key)
                .or_default()
                .rows
                .push((self.window.len(), members));
        }
        self.window_bytes += size_of_rows(&batch);
        self.window.push(batch);

        // With nothing to sort, a smaller window has the encoder start sooner, on rows that are
        // still in the cache.
        let limit = if self.partitions.len() == 1 {
            self.window_limit / 2
        } else {
            self.window_limit
        };
        if self.window_bytes >= limit {
            self.empty_window(Flush::WindowFull, on_row_group)?;
        }
        Ok(())
    }

    /// Gives out the last row group of each partition, which may have no rows.
    pub fn finish(mut self, on_row_group: OnRowGroup<'_>) -> Result<()> {
        self.empty_window(Flush::EndOfInput, on_row_group)
    }

    fn empty_window(&mut self, reason: Flush, on_row_group: OnRowGroup<'_>) -> Result<()> {
        let is_last = reason == Flush::EndOfInput;
        let window = std::mem::take(&mut self.window);

        for (key, partition) in &mut self.partitions {
            let fresh = gather(&window, std::mem::take(&mut partition.rows))?;
            let spilled_bytes: usize = partition.spilled.iter().map(|spilled| spilled.length).sum();

            if is_last
                || spilled_bytes + fresh.iter().map(size_of_rows).sum::<usize>()
                    >= SMALLEST_ROW_GROUP_BYTES
            {
                let mut row_group = Vec::new();
                for spilled in partition.spilled.drain(..) {
                    row_group.push(self.spill.read(spilled)?);
                }
                row_group.extend(fresh);
                on_row_group(key, &row_group, is_last)?;
            } else {
                for batch in &fresh {
                    partition.spilled.push(self.spill.write(batch)?);
                }
            }
        }

        self.window_bytes = 0;
        Ok(())
    }
}

impl SpillFile {
    fn write(&mut self, batch: &RecordBatch) -> Result<SpilledBatch> {
        let bytes = encode_ipc(batch).or_fault("cannot spill rows")?;
        let offset = self.length;
        self.file()?.write_all_at(&bytes, offset)?;
        self.length += bytes.len() as u64;
        Ok(SpilledBatch {
            offset,
            length: bytes.len(),
        })
    }

    fn read(&mut self, spilled: SpilledBatch) -> Result<RecordBatch> {
        let mut bytes = vec![0; spilled.length];
        self.file()?.read_exact_at(&mut bytes, spilled.offset)?;
        decode_ipc(&bytes).or_fault("cannot read spilled rows")
    }

    fn file(&mut self) -> Result<&File> {
        let file = match self.file.take() {
            Some(file) => file,
            None => tempfile::tempfile_in(&self.folder)?,
        };
        Ok(self.file.insert(file))
    }
}

fn encode_ipc(batch: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
    writer.write(batch)?;
    writer.into_inner()
}

fn decode_ipc(bytes: &[u8]) -> Result<RecordBatch, ArrowError> {
    let mut reader = StreamReader::try_new(bytes, None)?;
    reader
        .next()
        .unwrap_or(Err(ArrowError::IpcError("no rows".into())))
}

/// Takes one partition's rows from the window, in the order in which they came.
fn gather(window: &[RecordBatch], members: Vec<(usize, Members)>) -> Result<Vec<RecordBatch>> {
    if members
        .iter()
        .all(|(_, members)| matches!(members, Members::All))
    {
        return Ok(members
            .iter()
            .map(|(batch, _)| window[*batch].clone())
            .collect());
    }

    let mut batches = Vec::new();
    let mut indices = Vec::new();
    for (number, (batch, members)) in members.into_iter().enumerate() {
        batches.push(&window[batch]);
        match members {
            Members::All => indices.extend((0..window[batch].num_rows()).map(|row| (number, row))),
            Members::Some(rows) => indices.extend(rows.into_iter().map(|row| (number, row))),
        }
    }
    Ok(vec![
        interleave_record_batch(&batches, &indices).or_fault("cannot sort rows")?,
    ])
}

/// Returns the bytes that a batch's rows take in memory.
///
/// Columns that came in one message share one buffer, which Arrow's own measure would count once
/// for each.
fn size_of_rows(batch: &RecordBatch) -> usize {
    let size = |column: &ArrayRef| {
        column
            .to_data()
            .get_slice_memory_size()
            .unwrap_or_else(|_| column.get_array_memory_size())
    };
    batch.columns().iter().map(size).sum()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{AsArray, Int64Array};
    use arrow::datatypes::Int64Type;
    use iceberg::spec::Literal;

    use super::*;

    #[test]
    fn spilled_rows_come_back_in_their_partition_and_order() {
        let key = |remainder: usize| Struct::from_iter([Some(Literal::long(remainder as i64))]);
        let scratch = tempfile::tempdir().unwrap();
        let mut sorter = Sorter {
            window_limit: 5000,
            ..Sorter::new(scratch.path())
        };
        let mut taken: HashMap<Struct, Vec<i64>> = HashMap::new();
        let mut take = |key: &Struct, batches: &[RecordBatch], _| {
            let values = batches.iter().flat_map(|batch| {
                batch
                    .column(0)
                    .as_primitive::<Int64Type>()
                    .values()
                    .to_vec()
            });
            taken.entry(key.clone()).or_default().extend(values);
            Ok(())
        };
        for first in (0..1400).step_by(70) {
            let column: ArrayRef = Arc::new(Int64Array::from_iter_values(first..first + 70));
            let groups = (0..7)
                .map(|remainder| {
                    (
                        key(remainder),
                        Members::Some((remainder..70).step_by(7).collect()),
                    )
                })
                .collect();
            sorter
                .add(
                    RecordBatch::try_from_iter([("n", column)]).unwrap(),
                    groups,
                    &mut take,
                )
                .unwrap();
        }
        assert!(sorter.spill.length > 0);
        sorter.finish(&mut take).unwrap();
        for remainder in 0..7 {
            assert_eq!(
                taken[&key(remainder)],
                Vec::from_iter((remainder as i64..1400).step_by(7))
            );
        }
    }
}
