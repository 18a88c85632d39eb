//! Gathers each partition's rows into row groups of a useful size, in bounded memory however many partitions there are.
//!
//! Batches wait whole in a window, because cutting each into a sliver for every partition costs more than the rows.
//! When the window is full, a partition with many rows in it is handed on, and the others' rows are spilled to disk.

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
use icelock_trust::{Context, Result};

use crate::partition::Members;

/// These count Arrow's bytes in memory.
const WINDOW_BYTES: usize = 64 << 20;
const SMALLEST_ROW_GROUP_BYTES: usize = 16 << 20;

/// Takes a partition's next row group, and whether that is its last.
pub type Take<'a> = &'a mut dyn FnMut(&Struct, &[RecordBatch], bool) -> Result<()>;

pub struct Sorter {
    partitions: HashMap<Struct, Partition>,
    window: Vec<RecordBatch>,
    window_bytes: usize,
    window_limit: usize,
    spill: Spill,
}

#[derive(Default)]
struct Partition {
    /// Its rows in the window: which batch, and which rows of it.
    rows: Vec<(usize, Members)>,
    /// Its earlier rows in the spill file: offset and length.
    spilled: Vec<(u64, usize)>,
}

struct Spill {
    folder: PathBuf,
    /// It has no name, so nothing is left of it after a crash.
    file: Option<File>,
    length: u64,
}

impl Sorter {
    pub fn new(scratch: &Path) -> Self {
        let spill = Spill { folder: scratch.to_owned(), file: None, length: 0 };
        Self { partitions: HashMap::new(), window: Vec::new(), window_bytes: 0, window_limit: WINDOW_BYTES, spill }
    }

    pub fn partitions(&self) -> usize {
        self.partitions.len()
    }

    /// `groups` says which rows of `batch` belong to which partition.
    pub fn add(&mut self, batch: RecordBatch, groups: Vec<(Struct, Members)>, take: Take<'_>) -> Result<()> {
        for (key, members) in groups {
            if let Members::Some(rows) = &members {
                self.window_bytes += size_of_val(&rows[..]) + size_of::<(usize, Members)>();
            }
            self.partitions.entry(key).or_default().rows.push((self.window.len(), members));
        }
        self.window_bytes += size_of_rows(&batch);
        self.window.push(batch);
        // With nothing to sort, a smaller window has the encoder start sooner, on rows that are still in the cache.
        let limit = if self.partitions.len() == 1 { self.window_limit / 2 } else { self.window_limit };
        if self.window_bytes >= limit { self.empty_window(false, take) } else { Ok(()) }
    }

    pub fn finish(mut self, take: Take<'_>) -> Result<()> {
        self.empty_window(true, take)
    }

    fn empty_window(&mut self, is_last: bool, take: Take<'_>) -> Result<()> {
        let window = std::mem::take(&mut self.window);
        for (key, partition) in &mut self.partitions {
            let fresh = gather(&window, std::mem::take(&mut partition.rows))?;
            let spilled_bytes: usize = partition.spilled.iter().map(|(_, length)| length).sum();
            if is_last || spilled_bytes + fresh.iter().map(size_of_rows).sum::<usize>() >= SMALLEST_ROW_GROUP_BYTES {
                let earlier = partition.spilled.drain(..).map(|place| self.spill.read(place));
                take(key, &earlier.chain(fresh.into_iter().map(Ok)).collect::<Result<Vec<_>>>()?, is_last)?;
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

impl Spill {
    fn write(&mut self, batch: &RecordBatch) -> Result<(u64, usize)> {
        let encode = || {
            let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
            writer.write(batch)?;
            writer.into_inner()
        };
        let (bytes, offset) = (encode().or_fault("cannot spill rows")?, self.length);
        self.file()?.write_all_at(&bytes, offset)?;
        self.length += bytes.len() as u64;
        Ok((offset, bytes.len()))
    }

    fn read(&mut self, (offset, length): (u64, usize)) -> Result<RecordBatch> {
        let mut bytes = vec![0; length];
        self.file()?.read_exact_at(&mut bytes, offset)?;
        let decode = || {
            StreamReader::try_new(bytes.as_slice(), None)?.next().unwrap_or(Err(ArrowError::IpcError("no rows".into())))
        };
        decode().or_fault("cannot read spilled rows")
    }

    fn file(&mut self) -> Result<&File> {
        let file = self.file.take().map_or_else(|| tempfile::tempfile_in(&self.folder), Ok)?;
        Ok(self.file.insert(file))
    }
}

/// In the order in which they came.
fn gather(window: &[RecordBatch], members: Vec<(usize, Members)>) -> Result<Vec<RecordBatch>> {
    if members.iter().all(|(_, members)| matches!(members, Members::All)) {
        return Ok(members.iter().map(|(batch, _)| window[*batch].clone()).collect());
    }
    let (mut batches, mut places) = (Vec::new(), Vec::new());
    for (number, (batch, members)) in members.into_iter().enumerate() {
        batches.push(&window[batch]);
        match members {
            Members::All => places.extend((0..window[batch].num_rows()).map(|row| (number, row))),
            Members::Some(rows) => places.extend(rows.into_iter().map(|row| (number, row))),
        }
    }
    Ok(vec![interleave_record_batch(&batches, &places).or_fault("cannot sort rows")?])
}

/// Columns that came in one message share one buffer, which Arrow's own measure would count once for each.
fn size_of_rows(batch: &RecordBatch) -> usize {
    let size =
        |column: &ArrayRef| column.to_data().get_slice_memory_size().unwrap_or_else(|_| column.get_array_memory_size());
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
        let mut sorter = Sorter { window_limit: 5000, ..Sorter::new(scratch.path()) };
        let mut taken: HashMap<Struct, Vec<i64>> = HashMap::new();
        let mut take = |key: &Struct, batches: &[RecordBatch], _| {
            let values = batches.iter().flat_map(|batch| batch.column(0).as_primitive::<Int64Type>().values().to_vec());
            taken.entry(key.clone()).or_default().extend(values);
            Ok(())
        };
        for first in (0..1400).step_by(70) {
            let column: ArrayRef = Arc::new(Int64Array::from_iter_values(first..first + 70));
            let groups =
                (0..7).map(|remainder| (key(remainder), Members::Some((remainder..70).step_by(7).collect()))).collect();
            sorter.add(RecordBatch::try_from_iter([("n", column)]).unwrap(), groups, &mut take).unwrap();
        }
        assert!(sorter.spill.length > 0);
        sorter.finish(&mut take).unwrap();
        for remainder in 0..7 {
            assert_eq!(taken[&key(remainder)], Vec::from_iter((remainder as i64..1400).step_by(7)));
        }
    }
}
