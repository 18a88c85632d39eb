//! Sets of rows by their identity. A row's identity is its `_delivery` and its `_record`, whichever
//! file it is in.

use std::collections::BTreeMap;
use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::Int64Type;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use iceberg::spec::{NestedFieldRef, PrimitiveLiteral};
use icelock_base::Result;
use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN};
use roaring::RoaringBitmap;
use serde::de::Error as _;
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{StoredFile, Table};

/// A set of rows, as the record numbers of each delivery. A delivery that has no rows in the set
/// has no entry.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct RowIds(pub BTreeMap<String, RoaringBitmap>);

impl RowIds {
    /// Adds the rows of a batch. A row whose identity is null or out of range is left out, so the
    /// set is then smaller than the number of rows that were added.
    pub fn add(&mut self, batch: &RecordBatch) {
        for Run {
            delivery, records, ..
        } in runs(batch)
        {
            let set = self.0.entry(delivery.to_owned()).or_default();
            for consecutive in records.chunk_by(|a, b| a.checked_add(1) == Some(*b)) {
                if let Ok(first) = u32::try_from(consecutive[0])
                    && let Ok(last) = u32::try_from(consecutive[consecutive.len() - 1])
                {
                    set.insert_range(first..=last);
                }
            }
        }
    }

    /// Returns whether each row of a batch is in the set.
    pub fn contains_each(&self, batch: &RecordBatch) -> Vec<bool> {
        let mut found = vec![false; batch.num_rows()];
        for Run {
            delivery,
            records,
            rows,
        } in runs(batch)
        {
            let Some(set) = self.0.get(delivery) else {
                continue;
            };
            for (found, record) in found[rows].iter_mut().zip(records) {
                *found = u32::try_from(*record).is_ok_and(|record| set.contains(record));
            }
        }
        found
    }

    pub fn len(&self) -> u64 {
        self.0.values().map(RoaringBitmap::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn extend(&mut self, other: &Self) {
        for (delivery, records) in &other.0 {
            *self.0.entry(delivery.clone()).or_default() |= records;
        }
    }

    /// Returns the rows of this set that are not in `other`.
    pub fn difference(&self, other: &Self) -> Self {
        let mut result = Self::default();
        for (delivery, records) in &self.0 {
            let remaining = match other.0.get(delivery) {
                Some(other_records) => records - other_records,
                None => records.clone(),
            };
            result.insert_unless_empty(delivery, remaining);
        }
        result
    }

    /// Returns the rows that are in both sets.
    pub fn intersection(&self, other: &Self) -> Self {
        let mut result = Self::default();
        for (delivery, records) in &self.0 {
            if let Some(other_records) = other.0.get(delivery) {
                result.insert_unless_empty(delivery, records & other_records);
            }
        }
        result
    }

    fn insert_unless_empty(&mut self, delivery: &str, records: RoaringBitmap) {
        if !records.is_empty() {
            self.0.insert(delivery.to_owned(), records);
        }
    }
}

impl Serialize for RowIds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut encoded = BTreeMap::new();
        for (delivery, records) in &self.0 {
            let mut records = records.clone();
            records.optimize();
            let mut bytes = Vec::new();
            records
                .serialize_into(&mut bytes)
                .map_err(S::Error::custom)?;
            encoded.insert(delivery, BASE64.encode(bytes));
        }
        encoded.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RowIds {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut ids = Self::default();
        for (delivery, encoded) in BTreeMap::<String, String>::deserialize(deserializer)? {
            let bytes = BASE64.decode(encoded).map_err(D::Error::custom)?;
            ids.0.insert(
                delivery,
                RoaringBitmap::deserialize_from(&bytes[..]).map_err(D::Error::custom)?,
            );
        }
        Ok(ids)
    }
}

/// Rows of one delivery that follow each other in a batch.
pub(crate) struct Run<'a> {
    pub delivery: &'a str,
    pub records: &'a [i64],
    /// The rows' positions in the batch.
    pub rows: Range<usize>,
}

/// Splits a batch into runs of rows from one delivery. There are no runs if any row lacks its
/// identity.
pub(crate) fn runs(batch: &RecordBatch) -> Vec<Run<'_>> {
    let deliveries = column_without_nulls(batch, DELIVERY_COLUMN)
        .and_then(|column| column.as_string_opt::<i32>());
    let Some(deliveries) = deliveries else {
        return Vec::new();
    };
    let records = column_without_nulls(batch, RECORD_COLUMN)
        .and_then(|column| column.as_primitive_opt::<Int64Type>());
    let Some(records) = records else {
        return Vec::new();
    };

    // Most batches have only one delivery.
    let is_uniform = are_all_equal(deliveries);
    let mut runs = Vec::new();
    let mut start = 0;
    while start < batch.num_rows() {
        let delivery = deliveries.value(start);
        let mut end = if is_uniform {
            batch.num_rows()
        } else {
            start + 1
        };
        while end < batch.num_rows() && deliveries.value(end) == delivery {
            end += 1;
        }
        runs.push(Run {
            delivery,
            records: &records.values()[start..end],
            rows: start..end,
        });
        start = end;
    }
    runs
}

fn column_without_nulls<'a>(batch: &'a RecordBatch, name: &str) -> Option<&'a ArrayRef> {
    batch
        .column_by_name(name)
        .filter(|column| column.null_count() == 0)
}

/// Returns whether all texts are the same, by two comparisons of whole buffers. They are if they
/// have the same width, and shifting their bytes by that width changes nothing.
fn are_all_equal(texts: &StringArray) -> bool {
    let offsets = texts.value_offsets();
    let bytes = &texts.value_data()[offsets[0] as usize..offsets[offsets.len() - 1] as usize];
    let width = offsets.get(1).map_or(0, |end| end - offsets[0]);

    // Unlike `all`, this has no early exit, so the compiler can vectorise it.
    let have_same_width = offsets
        .windows(2)
        .fold(true, |same, ends| same & (ends[1] - ends[0] == width));
    have_same_width && bytes[width as usize..] == bytes[..bytes.len() - width as usize]
}

impl Table {
    /// Returns the fields `_delivery` and `_record`, or `None` for a table whose rows have no
    /// identity.
    pub(crate) fn identity_fields(&self) -> Option<[NestedFieldRef; 2]> {
        if !self.is_ours() {
            return None;
        }
        let columns = self.metadata.current_schema().as_struct();
        let delivery = columns.field_by_name(DELIVERY_COLUMN)?;
        let record = columns.field_by_name(RECORD_COLUMN)?;
        Some([delivery.clone(), record.clone()])
    }

    /// Returns the identities of a file's rows, or `None` unless each row has an identity of its
    /// own.
    pub(crate) fn row_ids(&self, file: &StoredFile) -> Result<Option<RowIds>> {
        let Some(fields) = self.identity_fields() else {
            return Ok(None);
        };
        // This reads only the deleted rows of a file whose bounds give the identities of all.
        if file.delete_file.is_some() {
            let stored = self.row_ids(&file.whole())?;
            let deleted = self.row_ids(&self.deleted_rows(file)?)?;
            return Ok(stored
                .zip(deleted)
                .map(|(stored, deleted)| stored.difference(&deleted)));
        }
        if let Some(ids) = row_ids_from_bounds(file, &fields) {
            return Ok(Some(ids));
        }

        let mut ids = RowIds::default();
        self.read_fields(file, &fields, |batch| {
            ids.add(batch);
            Ok(())
        })?;
        if ids.len() != file.rows() {
            return Ok(None);
        }

        // The difference between two plain bitmaps is taken a word at a time.
        for records in ids.0.values_mut() {
            records.remove_run_compression();
        }
        Ok(Some(ids))
    }
}

/// Returns the identities of a file's rows without reading the file, if its bounds show that it has
/// one unbroken range of one delivery's records.
fn row_ids_from_bounds(
    stored: &StoredFile,
    identity_fields: &[NestedFieldRef; 2],
) -> Option<RowIds> {
    let [delivery_field, record_field] = identity_fields;
    let lower = stored.file.lower_bounds();
    let upper = stored.file.upper_bounds();
    let PrimitiveLiteral::String(first_delivery) = lower.get(&delivery_field.id)?.literal() else {
        return None;
    };
    let PrimitiveLiteral::String(last_delivery) = upper.get(&delivery_field.id)?.literal() else {
        return None;
    };
    let PrimitiveLiteral::Long(first_record) = lower.get(&record_field.id)?.literal() else {
        return None;
    };
    let PrimitiveLiteral::Long(last_record) = upper.get(&record_field.id)?.literal() else {
        return None;
    };

    let mut records = RoaringBitmap::new();
    records.insert_range(u32::try_from(*first_record).ok()?..=u32::try_from(*last_record).ok()?);
    if first_delivery != last_delivery || records.len() != stored.rows() {
        return None;
    }
    Some(RowIds(BTreeMap::from([(first_delivery.clone(), records)])))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::Int64Array;

    use super::*;

    fn batch(rows: &[(&str, i64)]) -> RecordBatch {
        let deliveries: ArrayRef =
            Arc::new(StringArray::from_iter_values(rows.iter().map(|row| row.0)));
        let records: ArrayRef =
            Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.1)));
        RecordBatch::try_from_iter([(DELIVERY_COLUMN, deliveries), (RECORD_COLUMN, records)])
            .unwrap()
    }

    #[test]
    fn a_set_knows_its_rows_also_after_it_was_stored() {
        let mut ids = RowIds::default();
        ids.add(&batch(&[
            ("I-1", 1),
            ("I-1", 2),
            ("I-2", 2),
            ("I-1", 9),
            ("I-1", -1),
        ]));
        ids.add(&batch(&[]));
        let stored: RowIds = serde_json::from_str(&serde_json::to_string(&ids).unwrap()).unwrap();
        let asked = batch(&[
            ("I-1", 2),
            ("I-2", 1),
            ("I-2", 2),
            ("I-1", 9),
            ("I-3", 1),
            ("I-1", -1),
        ]);
        assert_eq!(
            stored.contains_each(&asked),
            [true, false, true, true, false, false]
        );
    }
}
