//! The delivered rows that only remove their key.
//!
//! They are written to files of their own among a delivery's staged files, so that they are hashed,
//! backed up and compared with main as the other rows are. No snapshot ever lists such a file.

use std::path::Path;

use arrow::array::{ArrayData, ArrayRef, make_array};
use arrow::datatypes::{DataType, Field};
use arrow::error::ArrowError;
use icelock_base::{Result, random_hex};

use crate::{DataWriter, StoredFile, Table, Written};

/// What the names of such files begin with. It is part of the stored format of a staged delivery.
const PREFIX: &str = "deletions-";

pub(crate) fn holds_deletions(file: &StoredFile) -> bool {
    file.uri()
        .rsplit('/')
        .next()
        .is_some_and(|name| name.starts_with(PREFIX))
}

impl<'a> DataWriter<'a> {
    /// Returns a writer for rows that only remove their key. They may lack required values.
    pub fn for_deletions(table: &'a Table, folder: &str, scratch: &Path) -> Result<Self> {
        let writer = Self::new(table, folder, scratch, u64::MAX)?;
        let mut writer = writer.with_file_name_prefix(format!("{PREFIX}{}-", random_hex::<8>()?));
        writer.fills_required_values = true;
        Ok(writer)
    }
}

impl Written {
    /// Adds the files of the same delivery's deletions.
    pub fn with_deletions(mut self, deletions: Self) -> Self {
        self.rows += deletions.rows;
        self.files.extend(deletions.files);
        self.digests.extend(deletions.digests);
        self.digests.sort_by(|one, other| one.name.cmp(&other.name));
        self
    }
}

/// Replaces each null that `field` does not allow with whatever value lies under it. Only the key
/// and the order of a deletion are ever read.
pub(crate) fn fill_required(values: &ArrayRef, field: &Field) -> Result<ArrayRef, ArrowError> {
    Ok(make_array(without_forbidden_nulls(
        values.to_data(),
        field,
    )?))
}

fn without_forbidden_nulls(data: ArrayData, field: &Field) -> Result<ArrayData, ArrowError> {
    if field.is_nullable() || data.null_count() == 0 {
        return Ok(data);
    }
    let mut children = data.child_data().to_vec();
    if let DataType::Struct(fields) = field.data_type() {
        for (child, field) in children.iter_mut().zip(fields) {
            *child = without_forbidden_nulls(child.clone(), field)?;
        }
    }
    data.into_builder().nulls(None).child_data(children).build()
}
