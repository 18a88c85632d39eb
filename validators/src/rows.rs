//! A batch on its way from the worker: a list of lengths, then Arrow's buffers as they are.
//!
//! Both sides know the schema. Arrow's IPC would repeat it for each batch, and copy each buffer twice before sending it.

use std::io::{self, IoSlice, Write};

use arrow::array::{ArrayData, MutableArrayData, RecordBatch, layout, make_array};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, SchemaRef};

use crate::protocol;

/// That of the widest value, a decimal.
const ALIGNMENT: usize = 16;

pub struct Packed(Vec<Buffer>);

impl Packed {
    pub fn of(batch: &RecordBatch) -> Self {
        let (mut lengths, mut buffers) = (vec![0], Vec::new());
        batch.columns().iter().for_each(|column| list(&without_slack(column.to_data()), &mut lengths, &mut buffers));
        lengths[0] = lengths.len();
        buffers.insert(0, Buffer::from_vec(Vec::from_iter(lengths.into_iter().flat_map(usize::to_ne_bytes))));
        Self(buffers)
    }

    pub fn send(&self, to: &mut impl Write) -> io::Result<()> {
        let padded = |buffer: &Buffer| buffer.len().next_multiple_of(ALIGNMENT);
        let header = protocol::frame_header(protocol::ROWS, self.0.iter().map(padded).sum())?;
        let pieces = self.0.iter().flat_map(|buffer| [buffer, &[0; ALIGNMENT][..padded(buffer) - buffer.len()]]);
        let mut pieces = Vec::from_iter([&header[..]].into_iter().chain(pieces).map(IoSlice::new));
        let mut rest = &mut pieces[..];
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

/// A slice of a large batch still has all of that batch's text.
fn without_slack(data: ArrayData) -> ArrayData {
    let held: usize = data.buffers().iter().map(Buffer::len).sum();
    if data.offset() == 0
        && data.child_data().is_empty()
        && data.get_slice_memory_size().is_ok_and(|own| held <= own + 4)
    {
        return data;
    }
    let mut copy = MutableArrayData::new(vec![&data], false, data.len());
    copy.extend(0, 0, data.len());
    copy.freeze()
}

fn list(data: &ArrayData, lengths: &mut Vec<usize>, buffers: &mut Vec<Buffer>) {
    lengths.push(data.len());
    let nulls = data.nulls().map(|nulls| nulls.inner().sliced()).unwrap_or_default();
    for buffer in [&nulls].into_iter().chain(data.buffers()) {
        lengths.push(buffer.len());
        buffers.push(buffer.clone());
    }
    data.child_data().iter().for_each(|child| list(child, lengths, buffers));
}

/// The worker handles hostile input, so every array is validated in full.
pub fn unpack(payload: Vec<u8>, schema: &SchemaRef) -> Option<RecordBatch> {
    let payload = Buffer::from_vec(payload);
    let numbers = payload.as_chunks().0;
    let lengths = numbers.get(1..usize::from_ne_bytes(*numbers.first()?))?;
    let mut source =
        Source { lengths: lengths.iter(), at: size_of_val(lengths) + size_of::<usize>(), payload: &payload };
    let columns = schema.fields().iter().map(|field| source.array(field.data_type()).map(make_array));
    let columns: Vec<_> = columns.collect::<Option<_>>()?;
    // Rows keep their whole frame in memory, and those who hold them count only the rows.
    let own: usize = columns.iter().filter_map(|column| column.to_data().get_slice_memory_size().ok()).sum();
    RecordBatch::try_new(schema.clone(), columns).ok().filter(|_| payload.len() <= 2 * own + 64 * (lengths.len() + 1))
}

struct Source<'a> {
    lengths: std::slice::Iter<'a, [u8; size_of::<usize>()]>,
    payload: &'a Buffer,
    at: usize,
}

impl Source<'_> {
    fn array(&mut self, kind: &DataType) -> Option<ArrayData> {
        let (rows, nulls) = (self.length()?, Some(self.buffer()?).filter(|nulls| !nulls.is_empty()));
        if nulls.as_ref().is_some_and(|nulls| nulls.len() < rows.div_ceil(8)) {
            return None;
        }
        let buffers = layout(kind).buffers.iter().map(|_| self.buffer()).collect::<Option<_>>()?;
        let children = match kind {
            DataType::List(item) => vec![self.array(item.data_type())?],
            DataType::Struct(fields) => {
                fields.iter().map(|field| self.array(field.data_type())).collect::<Option<_>>()?
            }
            _ => Vec::new(),
        };
        let data =
            ArrayData::builder(kind.clone()).len(rows).null_bit_buffer(nulls).buffers(buffers).child_data(children);
        data.align_buffers(true).build().ok()
    }

    /// No count of values or of bytes in a frame is larger than its bits.
    fn length(&mut self) -> Option<usize> {
        Some(usize::from_ne_bytes(*self.lengths.next()?)).filter(|length| length / 8 <= self.payload.len())
    }

    fn buffer(&mut self) -> Option<Buffer> {
        let (start, length) = (self.at.next_multiple_of(ALIGNMENT), self.length()?);
        self.at = start + length;
        (self.at <= self.payload.len()).then(|| self.payload.slice_with_length(start, length))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, BooleanArray, Decimal128Array, ListArray, StringArray, StructArray};
    use arrow::datatypes::Int32Type;

    use super::*;

    fn batch(rows: i32) -> RecordBatch {
        let some = || (0..rows).map(|row| (row % 7 != 3).then_some(row));
        let flags: ArrayRef = Arc::new(BooleanArray::from_iter(some().map(|row| row.map(|row| row % 3 == 0))));
        let texts: ArrayRef = Arc::new(StringArray::from_iter(some().map(|row| row.map(|row| format!("é{row}")))));
        let lists =
            ListArray::from_iter_primitive::<Int32Type, _, _>(some().map(|row| row.map(|row| [Some(row), None])));
        let both = StructArray::try_from(vec![("flag", flags.clone()), ("text", texts.clone())]).unwrap();
        let decimals = Decimal128Array::from_iter(some().map(|row| row.map(i128::from)));
        let columns = [flags, texts, Arc::new(lists), Arc::new(both), Arc::new(decimals)];
        RecordBatch::try_from_iter(["a", "b", "c", "d", "e"].into_iter().zip(columns)).unwrap()
    }

    fn sent(batch: &RecordBatch) -> Vec<u8> {
        let mut pipe = Vec::new();
        Packed::of(batch).send(&mut pipe).unwrap();
        protocol::read_frame(&mut pipe.as_slice()).unwrap().1
    }

    #[test]
    fn a_slice_arrives_as_it_was_and_brings_no_other_rows() {
        let all = batch(5000);
        for (first, rows) in [(0, 5000), (0, 10), (3, 1), (13, 20), (4990, 10)] {
            let payload = sent(&all.slice(first, rows));
            assert!(payload.len() < 600 + 60 * rows, "{}", payload.len());
            assert_eq!(unpack(payload, all.schema_ref()), Some(all.slice(first, rows)));
        }
    }

    #[test]
    fn a_padded_frame_is_refused() {
        let batch = batch(9);
        assert_eq!(unpack([sent(&batch), vec![0; 10_000]].concat(), batch.schema_ref()), None);
    }

    #[test]
    fn a_damaged_frame_gives_valid_arrays_or_none() {
        let (batch, mut random, mut refused) = (batch(9), fastrand::Rng::with_seed(1), 0);
        for _ in 0..5000 {
            let mut payload = sent(&batch);
            let at = random.usize(..payload.len());
            if random.u8(..10) == 0 {
                payload.truncate(at)
            } else {
                payload[at] = random.u8(..)
            }
            let schema = batch.schema();
            match std::panic::catch_unwind(move || unpack(payload, &schema)).ok().flatten() {
                Some(read) => read.columns().iter().for_each(|column| column.to_data().validate_full().unwrap()),
                None => refused += 1,
            }
        }
        assert!(refused > 1000, "{refused}");
    }
}
