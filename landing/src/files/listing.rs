//! The rows that list a delivery's files in its feed's table.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use icelock_base::{Context, Error, Result, text};
use icelock_contracts::Contract;
use icelock_lakehouse::{DataWriter, Table, Written};
use icelock_ledger::{FileSet, RequestId, TypedFile};
use icelock_site::FileFeed;
use icelock_validators::Landmarks;

use crate::Landing;
use crate::content::{RowFilter, RowWriter};

impl Landing<'_> {
    /// Writes a row for each file as a data file in `folder`. The rows follow from the dossier
    /// alone, so a repair can write them again.
    pub(crate) fn write_listing(
        &self,
        id: RequestId,
        set: &FileSet,
        table: &Table,
        folder: &str,
    ) -> Result<Written> {
        let texts = |text_of: fn(&TypedFile) -> String| -> ArrayRef {
            Arc::new(StringArray::from_iter_values(set.files.iter().map(text_of)))
        };
        let sizes = set.files.iter().map(|typed| typed.file.bytes.cast_signed());
        let columns = vec![
            texts(|typed| typed.file.name.clone()),
            texts(|typed| text::or_blank(typed.kind)),
            Arc::new(Int64Array::from_iter_values(sizes)),
            texts(|typed| typed.file.digest.hex()),
        ];
        let contract = Contract::parse(&FileFeed::listing_contract(), None)?;
        let batch = RecordBatch::try_new(contract.arrow_schema(), columns)
            .or_fault("cannot list the files")?;

        let scratch = self.site.layout.scratch();
        let delivery = id.to_string();
        let rows = DataWriter::rewriting(table, folder, &scratch)?;
        let mut writer = RowWriter::new(rows, table, folder, &scratch, &delivery)?;
        writer.write(RowFilter::new(&contract, None, None, &BTreeSet::new())?.apply(batch)?)?;
        writer
            .finish()?
            .ok_or_else(|| Error::fault("the list of files has partitions"))
    }
}

/// Traces each row to the file that it lists.
pub(super) fn landmarks(set: &FileSet) -> Landmarks {
    Landmarks::one_record_each(
        set.files
            .iter()
            .map(|typed| typed.file.name.clone())
            .collect(),
    )
}
