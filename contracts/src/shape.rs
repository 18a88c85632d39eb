use std::collections::HashSet;

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use icelock_trust::{Result, text};

use crate::{Column, ColumnType, json_of};

/// Conditions on a nested value as a whole. A struct's members are those of its fields that have a value.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Shape {
    pub(crate) fewest: Option<u64>,
    pub(crate) most: Option<u64>,
    pub(crate) has_unique_items: bool,
    pub(crate) has_unit_length: bool,
}

impl Column {
    /// What is wrong with the nested value in `row`, which is not null.
    pub fn shape_breach(&self, array: &dyn Array, row: usize) -> Result<Option<String>> {
        let shape = &self.shape;
        if *shape == Shape::default() && self.kind != ColumnType::Map {
            return Ok(None);
        }
        let items = array.as_list_opt::<i32>().map(|lists| lists.value(row));
        let fields = array.as_struct_opt().map(|structs| structs.columns()).unwrap_or_default();
        let count =
            items.as_ref().map_or(fields.iter().filter(|field| field.is_valid(row)).count(), |items| items.len());
        let has = || text::counted(count, if items.is_some() { "item" } else { "value" });
        if let Some(fewest) = shape.fewest.filter(|fewest| (count as u64) < *fewest) {
            return Ok(Some(format!("has {}, and needs at least {fewest}", has())));
        } else if let Some(most) = shape.most.filter(|most| count as u64 > *most) {
            return Ok(Some(format!("has {}, and may have at most {most}", has())));
        }
        let (Some(items), Some(element)) = (&items, self.children.first()) else { return Ok(None) };
        let breach = match self.kind {
            ColumnType::Map => repeats(&element.children[0], items.as_struct().column(0))?.then_some("has a key twice"),
            _ if shape.has_unique_items && repeats(element, items)? => Some("has an item twice"),
            _ if shape.has_unit_length && !has_unit_length(items) => Some("is not normalised to length 1"),
            _ => None,
        };
        Ok(breach.map(str::to_owned))
    }
}

fn repeats(column: &Column, values: &dyn Array) -> Result<bool> {
    let mut seen = HashSet::new();
    for row in 0..values.len() {
        if !seen.insert(json_of(column, values, row)?.to_string()) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// To within what 16-bit floats can keep.
fn has_unit_length(vector: &dyn Array) -> bool {
    cast(vector, &DataType::Float64).is_ok_and(|vector| {
        let squares: f64 = vector.as_primitive::<Float64Type>().iter().flatten().map(|part| part * part).sum();
        (squares.sqrt() - 1.0).abs() < 0.01
    })
}
