//! Checks the conditions on a list, a struct or a map as a whole, such as how many items it has.

use std::collections::HashSet;

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use icelock_base::{Result, text};

use crate::{Column, ColumnType, json_of};

/// Conditions on a nested value as a whole. A struct's members are those of its fields that have a
/// value.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Shape {
    pub(crate) min_count: Option<u64>,
    pub(crate) max_count: Option<u64>,
    pub(crate) has_unique_items: bool,
    /// Whether the value is a vector that must be normalised.
    pub(crate) has_unit_length: bool,
}

impl Shape {
    /// Says what is wrong with having `count` members, if anything. `noun` is what the message
    /// calls a member.
    fn count_breach(&self, count: usize, noun: &str) -> Option<String> {
        if let Some(fewest) = self.min_count
            && (count as u64) < fewest
        {
            return Some(format!(
                "has {}, and needs at least {fewest}",
                text::counted(count, noun)
            ));
        }
        if let Some(most) = self.max_count
            && count as u64 > most
        {
            return Some(format!(
                "has {}, and may have at most {most}",
                text::counted(count, noun)
            ));
        }
        None
    }
}

impl Column {
    /// Says what is wrong with the nested value in `row`, if anything. The value must not be null.
    pub fn shape_breach(&self, array: &dyn Array, row: usize) -> Result<Option<String>> {
        let shape = &self.shape;
        if *shape == Shape::default() && self.kind != ColumnType::Map {
            return Ok(None);
        }

        // Typed rows hold a map as a list of its entries, so only a struct is not a list.
        let Some(lists) = array.as_list_opt::<i32>() else {
            let fields = array
                .as_struct_opt()
                .map(|structs| structs.columns())
                .unwrap_or_default();
            let count = fields.iter().filter(|field| field.is_valid(row)).count();
            return Ok(shape.count_breach(count, "value"));
        };
        let items = lists.value(row);
        if let Some(breach) = shape.count_breach(items.len(), "item") {
            return Ok(Some(breach));
        }

        let Some(element) = self.children.first() else {
            return Ok(None);
        };
        if self.kind == ColumnType::Map {
            let keys = items.as_struct().column(0);
            if has_duplicates(&element.children[0], keys)? {
                return Ok(Some("has a key twice".to_owned()));
            }
        } else if shape.has_unique_items && has_duplicates(element, &items)? {
            return Ok(Some("has an item twice".to_owned()));
        } else if shape.has_unit_length && !has_unit_length(&items) {
            return Ok(Some("is not normalised to length 1".to_owned()));
        }
        Ok(None)
    }
}

fn has_duplicates(column: &Column, values: &dyn Array) -> Result<bool> {
    let mut seen = HashSet::new();
    for row in 0..values.len() {
        if !seen.insert(json_of(column, values, row)?.to_string()) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns whether a vector has length 1, to within the precision that 16-bit floats can keep.
fn has_unit_length(vector: &dyn Array) -> bool {
    let Ok(vector) = cast(vector, &DataType::Float64) else {
        return false;
    };
    let squares: f64 = vector
        .as_primitive::<Float64Type>()
        .iter()
        .flatten()
        .map(|part| part * part)
        .sum();
    (squares.sqrt() - 1.0).abs() < 0.01
}
