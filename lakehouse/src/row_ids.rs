//! Sets of rows by their identity, which is `_delivery` and `_record` in whatever file they lie.

use std::collections::BTreeMap;
use std::ops::Range;

use arrow::array::{Array, AsArray, RecordBatch};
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

use crate::{Stored, Table};

/// For each delivery, its records. No delivery is without any.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct RowIds(pub BTreeMap<String, RoaringBitmap>);

impl RowIds {
    /// A row whose identity is null or out of range is left out, so that the set is then smaller than its rows.
    pub fn add(&mut self, batch: &RecordBatch) {
        for Run { delivery, records, .. } in runs(batch) {
            let set = self.0.entry(delivery.to_owned()).or_default();
            for rising in records.chunk_by(|a, b| a.checked_add(1) == Some(*b)) {
                if let (Ok(first), Ok(last)) = (u32::try_from(rising[0]), u32::try_from(rising[rising.len() - 1])) {
                    set.insert_range(first..=last);
                }
            }
        }
    }

    /// For each row, whether it is in the set.
    pub fn contains_each(&self, batch: &RecordBatch) -> Vec<bool> {
        let mut found = vec![false; batch.num_rows()];
        for Run { delivery, records, rows } in runs(batch) {
            let Some(set) = self.0.get(delivery) else { continue };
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

    pub fn without(&self, other: &Self) -> Self {
        self.combined(other, |own, theirs| theirs.map_or_else(|| own.clone(), |theirs| own - theirs))
    }

    pub fn shared_with(&self, other: &Self) -> Self {
        self.combined(other, |own, theirs| theirs.map(|theirs| own & theirs).unwrap_or_default())
    }

    fn combined(
        &self,
        other: &Self,
        combine: impl Fn(&RoaringBitmap, Option<&RoaringBitmap>) -> RoaringBitmap,
    ) -> Self {
        let sets = self.0.iter().map(|(delivery, own)| (delivery, combine(own, other.0.get(delivery))));
        Self(sets.filter(|(_, set)| !set.is_empty()).map(|(delivery, set)| (delivery.clone(), set)).collect())
    }
}

impl Serialize for RowIds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut encoded = BTreeMap::new();
        for (delivery, records) in &self.0 {
            let mut records = records.clone();
            records.optimize();
            let mut bytes = Vec::new();
            records.serialize_into(&mut bytes).map_err(S::Error::custom)?;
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
            ids.0.insert(delivery, RoaringBitmap::deserialize_from(&bytes[..]).map_err(D::Error::custom)?);
        }
        Ok(ids)
    }
}

/// Rows of one delivery that follow each other in a batch.
pub(crate) struct Run<'a> {
    pub delivery: &'a str,
    pub records: &'a [i64],
    pub rows: Range<usize>,
}

/// There are none if the batch lacks the identity of any row.
pub(crate) fn runs(batch: &RecordBatch) -> Vec<Run<'_>> {
    let whole = |name| batch.column_by_name(name).filter(|column| column.null_count() == 0);
    let deliveries = whole(DELIVERY_COLUMN).and_then(|column| column.as_string_opt::<i32>());
    let records = whole(RECORD_COLUMN).and_then(|column| column.as_primitive_opt::<Int64Type>());
    let (Some(deliveries), Some(records)) = (deliveries, records) else { return Vec::new() };
    // Most batches have one delivery, and two comparisons of whole buffers show that.
    let offsets = deliveries.value_offsets();
    let text = &deliveries.value_data()[offsets[0] as usize..offsets[offsets.len() - 1] as usize];
    let width = offsets.get(1).map_or(0, |end| end - offsets[0]);
    let is_uniform = offsets.windows(2).fold(true, |same, ends| same & (ends[1] - ends[0] == width))
        && text[width as usize..] == text[..text.len() - width as usize];
    let mut runs = Vec::new();
    let mut start = 0;
    while start < batch.num_rows() {
        let delivery = deliveries.value(start);
        let mut end = if is_uniform { batch.num_rows() } else { start + 1 };
        while end < batch.num_rows() && deliveries.value(end) == delivery {
            end += 1;
        }
        runs.push(Run { delivery, records: &records.values()[start..end], rows: start..end });
        start = end;
    }
    runs
}

impl Table {
    /// `None` for a table whose rows have no identity.
    pub(crate) fn identity_fields(&self) -> Option<[NestedFieldRef; 2]> {
        let columns = self.metadata.current_schema().as_struct();
        let [delivery, record] = [DELIVERY_COLUMN, RECORD_COLUMN].map(|name| columns.field_by_name(name).cloned());
        Some([delivery?, record?]).filter(|_| self.is_ours())
    }

    /// `None` unless each of its rows has an identity of its own.
    pub(crate) fn row_ids(&self, file: &Stored) -> Result<Option<RowIds>> {
        let Some(fields) = self.identity_fields() else { return Ok(None) };
        if let Some(ids) = from_bounds(file, &fields) {
            return Ok(Some(ids));
        }
        let mut ids = RowIds::default();
        self.read_fields(file, &fields, |batch| {
            ids.add(batch);
            Ok(())
        })?;
        // Differences of plain bitmaps are taken a word at a time.
        for records in ids.0.values_mut() {
            records.remove_run_compression();
        }
        Ok((ids.len() == file.rows()).then_some(ids))
    }
}

/// For a file that has one unbroken range of one delivery's records.
fn from_bounds(stored: &Stored, [delivery, record]: &[NestedFieldRef; 2]) -> Option<RowIds> {
    let bounds = |field: &NestedFieldRef| {
        Some((
            stored.file.lower_bounds().get(&field.id)?.literal(),
            stored.file.upper_bounds().get(&field.id)?.literal(),
        ))
    };
    let (PrimitiveLiteral::String(only), PrimitiveLiteral::String(same)) = bounds(delivery)? else { return None };
    let (PrimitiveLiteral::Long(first), PrimitiveLiteral::Long(last)) = bounds(record)? else { return None };
    let mut records = RoaringBitmap::new();
    records.insert_range(u32::try_from(*first).ok()?..=u32::try_from(*last).ok()?);
    (only == same && records.len() == stored.rows()).then(|| RowIds([(only.clone(), records)].into()))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Int64Array, StringArray};

    use super::*;

    fn batch(rows: &[(&str, i64)]) -> RecordBatch {
        let deliveries: ArrayRef = Arc::new(StringArray::from_iter_values(rows.iter().map(|row| row.0)));
        let records: ArrayRef = Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.1)));
        RecordBatch::try_from_iter([(DELIVERY_COLUMN, deliveries), (RECORD_COLUMN, records)]).unwrap()
    }

    #[test]
    fn a_set_knows_its_rows_also_after_it_was_stored() {
        let mut ids = RowIds::default();
        ids.add(&batch(&[("I-1", 1), ("I-1", 2), ("I-2", 2), ("I-1", 9), ("I-1", -1)]));
        ids.add(&batch(&[]));
        let stored: RowIds = serde_json::from_str(&serde_json::to_string(&ids).unwrap()).unwrap();
        let asked = batch(&[("I-1", 2), ("I-2", 1), ("I-2", 2), ("I-1", 9), ("I-3", 1), ("I-1", -1)]);
        assert_eq!(stored.contains_each(&asked), [true, false, true, true, false, false]);
    }
}
