//! Encodes a batch for its way from the worker to the parent: a list of lengths, then Arrow's
//! buffers as they are.
//!
//! Both sides know the schema. Arrow's IPC would repeat it for each batch, and copy each buffer
//! twice before sending it.

use std::io::{self, IoSlice, Write};

use arrow::array::{ArrayData, MutableArrayData, RecordBatch, layout, make_array};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, SchemaRef};

use crate::protocol;

/// The alignment of each buffer in a frame, which is that of the widest value, a decimal.
const ALIGNMENT: usize = 16;

/// The buffers of a batch, ready to be sent. The first holds the list of lengths.
pub struct PackedBatch(Vec<Buffer>);

impl PackedBatch {
    pub fn new(batch: &RecordBatch) -> Self {
        // The first entry is the length of the list itself, which is known only at the end.
        let mut lengths = vec![0];
        let mut buffers = Vec::new();
        for column in batch.columns() {
            append_array(&compact(column.to_data()), &mut lengths, &mut buffers);
        }
        lengths[0] = lengths.len();

        let length_bytes: Vec<u8> = lengths.into_iter().flat_map(usize::to_ne_bytes).collect();
        buffers.insert(0, Buffer::from_vec(length_bytes));
        Self(buffers)
    }

    /// Writes the batch as one frame, without copying its buffers.
    pub fn send(&self, to: &mut impl Write) -> io::Result<()> {
        let padded_length = |buffer: &Buffer| buffer.len().next_multiple_of(ALIGNMENT);
        let header =
            protocol::frame_header(protocol::ROWS, self.0.iter().map(padded_length).sum())?;

        let padding = [0_u8; ALIGNMENT];
        let mut slices = Vec::with_capacity(1 + 2 * self.0.len());
        slices.push(IoSlice::new(&header));
        for buffer in &self.0 {
            slices.push(IoSlice::new(buffer.as_slice()));
            slices.push(IoSlice::new(
                &padding[..padded_length(buffer) - buffer.len()],
            ));
        }

        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            match to.write_vectored(rest) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => IoSlice::advance_slices(&mut rest, written),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Copies an array if its buffers may hold more than its own values. A slice of a large batch still
/// has all of that batch's text.
fn compact(data: ArrayData) -> ArrayData {
    let held_bytes: usize = data.buffers().iter().map(Buffer::len).sum();
    let is_compact = data.offset() == 0
        && data.child_data().is_empty()
        && data
            .get_slice_memory_size()
            .is_ok_and(|needed_bytes| held_bytes <= needed_bytes + 4);
    if is_compact {
        return data;
    }

    let mut copy = MutableArrayData::new(vec![&data], false, data.len());
    copy.extend(0, 0, data.len());
    copy.freeze()
}

/// Appends an array's number of values, its null bitmap, its buffers and then its children.
fn append_array(data: &ArrayData, lengths: &mut Vec<usize>, buffers: &mut Vec<Buffer>) {
    lengths.push(data.len());

    let nulls = data
        .nulls()
        .map(|nulls| nulls.inner().sliced())
        .unwrap_or_default();
    for buffer in std::iter::once(&nulls).chain(data.buffers()) {
        lengths.push(buffer.len());
        buffers.push(buffer.clone());
    }

    for child in data.child_data() {
        append_array(child, lengths, buffers);
    }
}

/// Rebuilds a batch from a frame, or returns `None` if the frame is damaged. The worker handles
/// hostile input, so every array is validated in full.
pub fn unpack(payload: Vec<u8>, schema: &SchemaRef) -> Option<RecordBatch> {
    let payload = Buffer::from_vec(payload);
    let words = payload.as_chunks().0;
    let list_length = usize::from_ne_bytes(*words.first()?);
    let lengths = words.get(1..list_length)?;

    let offset = size_of::<usize>() + size_of_val(lengths);
    let mut frame = FrameReader {
        lengths: lengths.iter(),
        payload: &payload,
        offset,
    };
    let mut columns = Vec::new();
    for field in schema.fields() {
        columns.push(make_array(frame.next_array(field.data_type())?));
    }

    // Rows keep their whole frame in memory, and those who hold them count only the rows. So a
    // frame that is much larger than its rows is refused.
    let row_bytes: usize = columns
        .iter()
        .filter_map(|column| column.to_data().get_slice_memory_size().ok())
        .sum();
    if payload.len() > 2 * row_bytes + 64 * (lengths.len() + 1) {
        return None;
    }
    RecordBatch::try_new(schema.clone(), columns).ok()
}

/// Reads the arrays of a frame in the order in which [`append_array`] wrote them.
struct FrameReader<'a> {
    lengths: std::slice::Iter<'a, [u8; size_of::<usize>()]>,
    payload: &'a Buffer,
    /// The offset in the payload at which the last buffer ended.
    offset: usize,
}

impl FrameReader<'_> {
    fn next_array(&mut self, kind: &DataType) -> Option<ArrayData> {
        let rows = self.next_length()?;
        let bitmap = self.next_buffer()?;
        let nulls = if bitmap.is_empty() {
            None
        } else {
            Some(bitmap)
        };
        if nulls
            .as_ref()
            .is_some_and(|nulls| nulls.len() < rows.div_ceil(8))
        {
            return None;
        }

        let mut buffers = Vec::new();
        for _ in &layout(kind).buffers {
            buffers.push(self.next_buffer()?);
        }

        let children = match kind {
            DataType::List(item) => vec![self.next_array(item.data_type())?],
            DataType::Struct(fields) => fields
                .iter()
                .map(|field| self.next_array(field.data_type()))
                .collect::<Option<_>>()?,
            _ => Vec::new(),
        };

        let data = ArrayData::builder(kind.clone())
            .len(rows)
            .null_bit_buffer(nulls)
            .buffers(buffers)
            .child_data(children);
        data.align_buffers(true).build().ok()
    }

    fn next_length(&mut self) -> Option<usize> {
        let length = usize::from_ne_bytes(*self.lengths.next()?);
        // No count of values or of bytes in a frame is larger than the number of its bits.
        if length / 8 > self.payload.len() {
            return None;
        }
        Some(length)
    }

    fn next_buffer(&mut self) -> Option<Buffer> {
        let start = self.offset.next_multiple_of(ALIGNMENT);
        let length = self.next_length()?;
        self.offset = start + length;
        if self.offset > self.payload.len() {
            return None;
        }
        Some(self.payload.slice_with_length(start, length))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{
        ArrayRef, BooleanArray, Decimal128Array, ListArray, StringArray, StructArray,
    };
    use arrow::datatypes::Int32Type;

    use super::*;

    fn batch(rows: i32) -> RecordBatch {
        let some = || (0..rows).map(|row| if row % 7 == 3 { None } else { Some(row) });
        let flags: ArrayRef = Arc::new(BooleanArray::from_iter(
            some().map(|row| row.map(|row| row % 3 == 0)),
        ));
        let texts: ArrayRef = Arc::new(StringArray::from_iter(
            some().map(|row| row.map(|row| format!("é{row}"))),
        ));
        let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(
            some().map(|row| row.map(|row| [Some(row), None])),
        );
        let both =
            StructArray::try_from(vec![("flag", flags.clone()), ("text", texts.clone())]).unwrap();
        let decimals = Decimal128Array::from_iter(some().map(|row| row.map(i128::from)));
        let columns = [
            flags,
            texts,
            Arc::new(lists),
            Arc::new(both),
            Arc::new(decimals),
        ];
        RecordBatch::try_from_iter(["a", "b", "c", "d", "e"].into_iter().zip(columns)).unwrap()
    }

    fn sent(batch: &RecordBatch) -> Vec<u8> {
        let mut pipe = Vec::new();
        PackedBatch::new(batch).send(&mut pipe).unwrap();
        protocol::read_frame(&mut pipe.as_slice()).unwrap().1
    }

    #[test]
    fn a_slice_arrives_as_it_was_and_brings_no_other_rows() {
        let all = batch(5000);
        for (first, rows) in [(0, 5000), (0, 10), (3, 1), (13, 20), (4990, 10)] {
            let payload = sent(&all.slice(first, rows));
            assert!(payload.len() < 600 + 60 * rows, "{}", payload.len());
            assert_eq!(
                unpack(payload, all.schema_ref()),
                Some(all.slice(first, rows))
            );
        }
    }

    #[test]
    fn a_padded_frame_is_refused() {
        let batch = batch(9);
        assert_eq!(
            unpack([sent(&batch), vec![0; 10_000]].concat(), batch.schema_ref()),
            None
        );
    }

    #[test]
    fn a_damaged_frame_gives_valid_arrays_or_none() {
        let batch = batch(9);
        let mut random = fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..5000 {
            let mut payload = sent(&batch);
            let at = random.usize(..payload.len());
            if random.u8(..10) == 0 {
                payload.truncate(at)
            } else {
                payload[at] = random.u8(..)
            }
            let schema = batch.schema();
            match std::panic::catch_unwind(move || unpack(payload, &schema))
                .ok()
                .flatten()
            {
                Some(read) => read
                    .columns()
                    .iter()
                    .for_each(|column| column.to_data().validate_full().unwrap()),
                None => refused += 1,
            }
        }
        assert!(refused > 1000, "{refused}");
    }
}
