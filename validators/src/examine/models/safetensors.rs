//! Checks a safetensors file: a header in JSON, and then exactly the tensors that it lists.

use std::collections::BTreeMap;

use icelock_base::text;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::{Model, OnText};
use crate::examine::blob::{Blob, Input};
use crate::unpack::UnpackResult;

/// The longest header that the format allows.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Checks the file. With `reads_numbers`, each whole number in its tensors also goes to `on_text`.
pub fn read(blob: Blob<'_>, reads_numbers: bool, on_text: OnText<'_>) -> UnpackResult<Model> {
    let mut input = blob.input("safetensors file")?;
    let length = input.u64()?;
    if length > MAX_HEADER_BYTES {
        return Err(input.unsound("its header is longer than the format allows"));
    }
    let header = input.bytes(length)?;
    let listed: Metadata = serde_json::from_slice(&header).map_err(|cause| {
        input.unsound(format_args!(
            "its header is wrong: {}",
            text::clipped(&cause.to_string())
        ))
    })?;
    let (stated, found) = (listed.data_len() as u64, input.remaining());
    if found < stated {
        let missing = text::counted(stated - found, "byte");
        return Err(input.unsound(format_args!(
            "it is cut short, and lacks {missing} of its tensors"
        )));
    }
    if found > stated {
        let surplus = text::counted(found - stated, "byte");
        return Err(input.unsound(format_args!("it has {surplus} after its last tensor")));
    }

    let mut model = Model::default();
    for (name, value) in BTreeMap::from_iter(listed.metadata().iter().flatten()) {
        on_text(name);
        on_text(value);
        model.note(name, value);
    }
    for name in listed.offset_keys() {
        let Some(tensor) = listed.info(&name) else {
            continue;
        };
        on_text(&name);
        let (start, end) = tensor.data_offsets;
        if reads_numbers {
            read_numbers(&mut input, tensor.dtype, (end - start) as u64, on_text)?;
        }
        let shape = tensor.shape.iter().map(|size| *size as u64).collect();
        model.add_tensor(name, &tensor.dtype.to_string(), shape);
    }
    Ok(model)
}

/// Reads one tensor. Some models, such as nearest neighbours, keep the rows that they were fitted
/// on, and an identifier is then a whole number in a tensor.
fn read_numbers(
    input: &mut Input<'_>,
    kind: Dtype,
    bytes: u64,
    on_text: OnText<'_>,
) -> UnpackResult {
    let end = input.position + bytes;
    while input.position < end {
        let number = match kind {
            Dtype::I64 | Dtype::U64 => {
                on_text(&i64::from_le_bytes(input.array()?).to_string());
                continue;
            }
            Dtype::I32 | Dtype::U32 => i32::from_le_bytes(input.array()?).into(),
            Dtype::F32 => f32::from_le_bytes(input.array()?).into(),
            Dtype::F64 => f64::from_le_bytes(input.array()?),
            _ => return input.skip(bytes),
        };
        if number.fract() == 0.0 && (1e4..1e16).contains(&number) {
            on_text(&number.to_string());
        }
    }
    Ok(())
}
