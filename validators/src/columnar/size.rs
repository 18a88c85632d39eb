//! Measures and estimates how large rows are once they are decoded.

use arrow::array::{Array, ArrayData, AsArray, RecordBatch};
use arrow::datatypes::DataType;

/// No batch is planned to be larger than this, unless one row is. Each thread may have a dozen
/// batches waiting.
const MAX_BATCH_BYTES: u64 = 8 << 20;

/// Returns how many rows of `row_bytes` each fit in a batch: at least one, and at most
/// `preferred_rows`.
pub fn rows_in_batch(preferred_rows: usize, row_bytes: u64) -> usize {
    (MAX_BATCH_BYTES / row_bytes.max(1)).clamp(1, preferred_rows as u64) as usize
}

/// Returns the size of a column that is in the contract's types. A null counts as one byte, so that
/// a sparse table is not taken for a large one.
pub fn decoded_bytes(array: &dyn Array) -> u64 {
    let nulls = array.null_count();
    let values = array.len() - nulls;
    let span = |offsets: &[i32]| (offsets[offsets.len() - 1] - offsets[0]) as u64;

    let content = match array.data_type() {
        DataType::Utf8 => values as u64 + span(array.as_string::<i32>().value_offsets()),
        DataType::Binary => values as u64 + span(array.as_binary::<i32>().value_offsets()),
        DataType::List(_) => {
            values as u64 + decoded_bytes(array.as_list::<i32>().values().as_ref())
        }
        DataType::Struct(_) => array
            .as_struct()
            .columns()
            .iter()
            .map(|field| decoded_bytes(field.as_ref()))
            .sum(),
        flat => (values * flat.primitive_width().unwrap_or(1)) as u64,
    };
    nulls as u64 + content
}

/// Estimates how many bytes one row of a batch takes in a plain layout.
pub fn plain_row_bytes(batch: &RecordBatch) -> u64 {
    batch
        .columns()
        .iter()
        .map(|column| plain_value_bytes(&column.to_data()))
        .fold(0, u64::saturating_add)
}

/// Estimates how many bytes one value of an Arrow column takes in a plain layout. Dictionaries,
/// runs and views can repeat a value at no cost, so for them the estimate is the size of the
/// largest value.
fn plain_value_bytes(data: &ArrayData) -> u64 {
    let rows = data.len().max(1) as u64;
    let children = data.child_data();
    let content = match data.data_type() {
        DataType::Dictionary(..) | DataType::RunEndEncoded(..) => {
            children.last().map_or(0, largest_value_bytes)
        }
        DataType::Utf8View | DataType::BinaryView => largest_value_bytes(data),
        DataType::Utf8 | DataType::Binary | DataType::LargeUtf8 | DataType::LargeBinary => data
            .buffers()
            .last()
            .map_or(0, |bytes| bytes.len() as u64 / rows),
        DataType::FixedSizeBinary(width) => u64::from(width.unsigned_abs()),
        _ => children
            .iter()
            .map(|child| {
                (child.len() as u64)
                    .div_ceil(rows)
                    .saturating_mul(plain_value_bytes(child))
            })
            .fold(0, u64::saturating_add),
    };
    content.saturating_add(8)
}

fn largest_value_bytes(data: &ArrayData) -> u64 {
    let array = arrow::array::make_array(data.clone());
    let longest = match data.data_type() {
        DataType::Utf8 => array.as_string::<i32>().offsets().lengths().max(),
        DataType::LargeUtf8 => array.as_string::<i64>().offsets().lengths().max(),
        DataType::Binary => array.as_binary::<i32>().offsets().lengths().max(),
        DataType::LargeBinary => array.as_binary::<i64>().offsets().lengths().max(),
        // A view begins with its length.
        DataType::Utf8View => array
            .as_string_view()
            .views()
            .iter()
            .map(|view| *view as u32 as usize)
            .max(),
        DataType::BinaryView => array
            .as_binary_view()
            .views()
            .iter()
            .map(|view| *view as u32 as usize)
            .max(),
        _ => return plain_value_bytes(data),
    };
    longest.unwrap_or(0) as u64
}
