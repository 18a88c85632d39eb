//! Tells rows apart by a digest of their values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, StructArray};
use arrow::datatypes::{DataType, Field};
use arrow::error::ArrowError;
use arrow::row::{RowConverter, Rows, SortField};
use icelock_base::{Context, Digest, Result};

/// Half of a SHA-256 digest. That is enough that not even a sender who tries can make two rows look
/// alike.
pub type RowHash = u128;

/// Returns a hash of each row's values in these columns.
pub fn row_hashes(columns: &[ArrayRef]) -> Result<Vec<RowHash>> {
    let rows = to_row_format(columns).or_fault("cannot compare rows")?;
    Ok(rows
        .iter()
        .map(|row| first_half(Digest::of(row.data())))
        .collect())
}

fn to_row_format(columns: &[ArrayRef]) -> Result<Rows, ArrowError> {
    let columns = columns
        .iter()
        .map(without_maps)
        .collect::<Result<Vec<_>, _>>()?;
    let fields = columns
        .iter()
        .map(|column| SortField::new(column.data_type().clone()))
        .collect();
    RowConverter::new(fields)?.convert_columns(&columns)
}

fn first_half(digest: Digest) -> RowHash {
    RowHash::from_le_bytes(std::array::from_fn(|index| digest.bytes()[index]))
}

/// The number and the checksum of some rows, which do not depend on their order.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Tally {
    pub rows: u64,
    sum: RowHash,
}

impl Tally {
    pub fn add(&mut self, row: RowHash) {
        self.rows += 1;
        self.sum = self.sum.wrapping_add(row);
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:x}", self.rows, self.sum)
    }
}

/// Replaces each map, at any depth, by the list of its entries, because Arrow's row format has no
/// maps.
fn without_maps(values: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let build_list = |offsets, items: ArrayRef| -> Result<ArrayRef, ArrowError> {
        let items = without_maps(&items)?;
        let element = Field::new_list_field(items.data_type().clone(), true);
        Ok(Arc::new(ListArray::try_new(
            element.into(),
            offsets,
            items,
            values.nulls().cloned(),
        )?))
    };

    match values.data_type() {
        DataType::Map(..) => {
            let map = values.as_map();
            build_list(map.offsets().clone(), Arc::new(map.entries().clone()))
        }
        DataType::List(_) => {
            let list = values.as_list::<i32>();
            build_list(list.offsets().clone(), list.values().clone())
        }
        DataType::Struct(fields) => {
            let columns = values
                .as_struct()
                .columns()
                .iter()
                .map(without_maps)
                .collect::<Result<Vec<_>, _>>()?;
            let fields = fields
                .iter()
                .zip(&columns)
                .map(|(field, column)| Field::new(field.name(), column.data_type().clone(), true));
            Ok(Arc::new(StructArray::try_new(
                fields.collect(),
                columns,
                values.nulls().cloned(),
            )?))
        }
        _ => Ok(values.clone()),
    }
}
