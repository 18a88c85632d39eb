//! Checks a GGUF file, the format of llama.cpp: metadata, a list of tensors, and then their data.

use icelock_base::text;

use super::{Model, OnText, elements};
use crate::examine::blob::{Blob, Input};
use crate::unpack::UnpackResult;

/// Each data type's number and name, the elements in one of its blocks, and the block's bytes.
const DATA_TYPES: &[(u32, &str, u64, u64)] = &[
    (0, "F32", 1, 4),
    (1, "F16", 1, 2),
    (2, "Q4_0", 32, 18),
    (3, "Q4_1", 32, 20),
    (6, "Q5_0", 32, 22),
    (7, "Q5_1", 32, 24),
    (8, "Q8_0", 32, 34),
    (10, "Q2_K", 256, 84),
    (11, "Q3_K", 256, 110),
    (12, "Q4_K", 256, 144),
    (13, "Q5_K", 256, 176),
    (14, "Q6_K", 256, 210),
    (15, "Q8_K", 256, 292),
    (16, "IQ2_XXS", 256, 66),
    (17, "IQ2_XS", 256, 74),
    (18, "IQ3_XXS", 256, 98),
    (19, "IQ1_S", 256, 50),
    (20, "IQ4_NL", 32, 18),
    (21, "IQ3_S", 256, 110),
    (22, "IQ2_S", 256, 82),
    (23, "IQ4_XS", 256, 136),
    (24, "I8", 1, 1),
    (25, "I16", 1, 2),
    (26, "I32", 1, 4),
    (27, "I64", 1, 8),
    (28, "F64", 1, 8),
    (29, "IQ1_M", 256, 56),
    (30, "BF16", 1, 2),
    (34, "TQ1_0", 256, 54),
    (35, "TQ2_0", 256, 66),
    (39, "MXFP4", 32, 17),
    (40, "NVFP4", 64, 36),
    (41, "Q1_0", 128, 18),
];

const MAX_DIMENSIONS: u32 = 8;
const MAX_ENTRIES: u64 = 1 << 20;

/// Where a tensor's data lies, from the start of all the data.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Extent {
    offset: u64,
    /// This is `None` for a data type that is newer than this reader.
    bytes: Option<u64>,
}

pub fn read(blob: Blob<'_>, on_text: OnText<'_>) -> UnpackResult<Model> {
    let mut input = blob.input("GGUF file")?;
    input.skip(4)?;
    let version = input.u32()?;
    if !(2..=3).contains(&version) {
        return Err(input.unsound(format_args!(
            "it has version {version}, and icelock reads 2 and 3 in little-endian order"
        )));
    }
    let tensors = input.u64()?;
    let entries = input.u64()?;
    if tensors.max(entries) > MAX_ENTRIES {
        return Err(input.unsound("it claims more than a million tensors, or entries of metadata"));
    }

    let mut model = Model::default();
    let mut alignment = 32;
    for _ in 0..entries {
        let key = read_string(&mut input, on_text)?;
        let kind = input.u32()?;
        let value = read_value(&mut input, kind, 0, on_text)?;
        if key == "general.alignment" {
            alignment = value.parse::<u32>().map_or(0, u64::from);
        }
        // A template is run by Jinja, which older servers do not confine.
        if key.starts_with("tokenizer.chat_template") && value.contains("__") {
            model.warnings.push(
                "its chat template has `__` in it, as one that reaches into Python would"
                    .to_owned(),
            );
        }
        model.note(&key, &value);
    }
    if !alignment.is_power_of_two() {
        return Err(input.unsound("its alignment is not a power of two"));
    }

    let mut extents = Vec::new();
    for _ in 0..tensors {
        extents.push(read_tensor(&mut input, &mut model, on_text)?);
    }
    check_extents(&input, extents, alignment)?;
    Ok(model)
}

fn read_string(input: &mut Input<'_>, on_text: OnText<'_>) -> UnpackResult<String> {
    let length = input.u64()?;
    let string = input.text(length)?;
    on_text(&string);
    Ok(string)
}

/// Reads a value of metadata, and returns it as text. An array is only counted.
fn read_value(
    input: &mut Input<'_>,
    kind: u32,
    depth: u8,
    on_text: OnText<'_>,
) -> UnpackResult<String> {
    Ok(match kind {
        0 => input.byte()?.to_string(),
        1 => i8::from_le_bytes(input.array()?).to_string(),
        2 => u16::from_le_bytes(input.array()?).to_string(),
        3 => i16::from_le_bytes(input.array()?).to_string(),
        4 => input.u32()?.to_string(),
        5 => i32::from_le_bytes(input.array()?).to_string(),
        6 => f32::from_le_bytes(input.array()?).to_string(),
        7 => (input.byte()? != 0).to_string(),
        8 => read_string(input, on_text)?,
        9 if depth < 4 => {
            let element_kind = input.u32()?;
            let length = input.u64()?;
            for _ in 0..length {
                read_value(input, element_kind, depth + 1, on_text)?;
            }
            text::counted(length, "value")
        }
        10 => input.u64()?.to_string(),
        11 => i64::from_le_bytes(input.array()?).to_string(),
        12 => f64::from_le_bytes(input.array()?).to_string(),
        _ => return Err(input.unsound(format_args!("its metadata has a value of the type {kind}"))),
    })
}

fn read_tensor(
    input: &mut Input<'_>,
    model: &mut Model,
    on_text: OnText<'_>,
) -> UnpackResult<Extent> {
    let name = read_string(input, on_text)?;
    let dimensions = input.u32()?;
    let shape = (0..dimensions.min(MAX_DIMENSIONS)).map(|_| input.u64());
    let shape = shape.collect::<UnpackResult<Vec<u64>>>()?;
    let data_type = input.u32()?;
    let offset = input.u64()?;

    let unsound = |problem| {
        input.unsound(format_args!(
            "the tensor {} {problem}",
            text::clipped(&name)
        ))
    };
    if model.shapes.contains_key(&name) {
        return Err(unsound("is listed twice"));
    }
    let Some(count) = elements(&shape).filter(|_| dimensions <= MAX_DIMENSIONS) else {
        return Err(unsound("has an impossible shape"));
    };
    let Some(&(_, type_name, block, block_bytes)) =
        DATA_TYPES.iter().find(|known| known.0 == data_type)
    else {
        let warning = format!(
            "icelock does not know the data type {data_type}, and cannot check the size of such tensors"
        );
        if !model.warnings.contains(&warning) && model.warnings.len() < 5 {
            model.warnings.push(warning);
        }
        model.add_tensor(name, "unknown", shape);
        return Ok(Extent {
            offset,
            bytes: None,
        });
    };
    if !count.is_multiple_of(block) {
        return Err(unsound("does not fill its blocks"));
    }
    model.add_tensor(name, type_name, shape);
    Ok(Extent {
        offset,
        bytes: Some((count / block).saturating_mul(block_bytes)),
    })
}

/// Requires that the tensors fill the rest of the file, with nothing but padding between them.
fn check_extents(input: &Input<'_>, mut extents: Vec<Extent>, alignment: u64) -> UnpackResult {
    let padding = input.position.next_multiple_of(alignment) - input.position;
    let available = input.remaining().saturating_sub(padding);
    extents.sort();
    let mut previous_end = Some(0_u64);
    for Extent { offset, bytes } in extents {
        let end = offset.saturating_add(bytes.unwrap_or(0));
        if end > available {
            return Err(input.unsound("it is cut short, and lacks some of its tensors"));
        }
        if previous_end.is_some_and(|end| end.next_multiple_of(alignment) != offset) {
            return Err(input.unsound("its tensors overlap, or have other data between them"));
        }
        previous_end = bytes.map(|_| end);
    }
    match previous_end.map(|end| available.saturating_sub(end.next_multiple_of(alignment))) {
        None | Some(0) => Ok(()),
        Some(surplus) => Err(input.unsound(format_args!(
            "it has {} after its last tensor",
            text::counted(surplus, "byte")
        ))),
    }
}
