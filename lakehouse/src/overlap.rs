//! Tells from two files' partitions and bounds that they can share no key.

use iceberg::spec::{DataFile, PrimitiveType};

use crate::StoredFile;

/// Returns whether two files could hold the same value in each of these fields. They could, unless
/// their partitions or their bounds show otherwise.
pub fn may_overlap(a: &StoredFile, b: &StoredFile, fields: &[i32]) -> bool {
    if are_in_different_partitions(a, b, fields) {
        return false;
    }

    let have_disjoint_bounds = |field: &i32| {
        is_wholly_below(&a.file, &b.file, *field) || is_wholly_below(&b.file, &a.file, *field)
    };
    !fields.iter().any(have_disjoint_bounds)
}

/// Returns whether two files differ in a partition value that is derived from one of these fields.
fn are_in_different_partitions(a: &StoredFile, b: &StoredFile, fields: &[i32]) -> bool {
    // Partition values compare only if they were written under the same schema and partitioning.
    if a.layout.key() != b.layout.key() {
        return false;
    }

    let values = a.file.partition().iter().zip(b.file.partition().iter());
    let mut partition_fields = a.layout.spec.fields().iter().zip(values);
    partition_fields.any(|(field, (in_a, in_b))| fields.contains(&field.source_id) && in_a != in_b)
}

/// Returns whether the bounds show that each value of the field in `a` is below each value in `b`.
/// The bounds of floats show nothing, because they leave out NaN.
fn is_wholly_below(a: &DataFile, b: &DataFile, field: i32) -> bool {
    let Some(high) = a.upper_bounds().get(&field) else {
        return false;
    };
    let Some(low) = b.lower_bounds().get(&field) else {
        return false;
    };
    let is_float = matches!(
        high.data_type(),
        PrimitiveType::Float | PrimitiveType::Double
    );
    !is_float && high < low
}
