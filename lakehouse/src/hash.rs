//! Telling rows apart by a digest of their values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, StructArray};
use arrow::datatypes::{DataType, Field};
use arrow::error::ArrowError;
use arrow::row::{RowConverter, SortField};
use icelock_trust::{Context, Digest, Result};

/// Half of a SHA-256, so that not even a sender who tries makes two rows look alike.
pub(crate) type RowHash = u128;

pub(crate) fn row_hashes(columns: &[ArrayRef]) -> Result<Vec<RowHash>> {
    let encode = || {
        let columns = columns.iter().map(without_maps).collect::<Result<Vec<_>, _>>()?;
        RowConverter::new(columns.iter().map(|column| SortField::new(column.data_type().clone())).collect())?
            .convert_columns(&columns)
    };
    let half = |digest: Digest| RowHash::from_le_bytes(std::array::from_fn(|at| digest.bytes()[at]));
    Ok(encode().or_fault("cannot compare rows")?.iter().map(|row| half(Digest::of(row.data()))).collect())
}

/// Of some rows, in whatever order.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(crate) struct Tally {
    pub rows: u64,
    sum: RowHash,
}

impl Tally {
    pub fn add(&mut self, row: RowHash) {
        (self.rows, self.sum) = (self.rows + 1, self.sum.wrapping_add(row));
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:x}", self.rows, self.sum)
    }
}

/// Arrow's row format has no maps, so each becomes the list of its entries.
fn without_maps(values: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let list = |offsets, items: ArrayRef| -> Result<ArrayRef, ArrowError> {
        let items = without_maps(&items)?;
        let element = Field::new_list_field(items.data_type().clone(), true);
        Ok(Arc::new(ListArray::try_new(element.into(), offsets, items, values.nulls().cloned())?))
    };
    match values.data_type() {
        DataType::Map(..) => list(values.as_map().offsets().clone(), Arc::new(values.as_map().entries().clone())),
        DataType::List(_) => list(values.as_list::<i32>().offsets().clone(), values.as_list::<i32>().values().clone()),
        DataType::Struct(fields) => {
            let columns = values.as_struct().columns().iter().map(without_maps).collect::<Result<Vec<_>, _>>()?;
            let fields = fields
                .iter()
                .zip(&columns)
                .map(|(field, column)| Field::new(field.name(), column.data_type().clone(), true));
            Ok(Arc::new(StructArray::try_new(fields.collect(), columns, values.nulls().cloned())?))
        }
        _ => Ok(values.clone()),
    }
}
