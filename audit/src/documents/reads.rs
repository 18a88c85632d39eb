//! The report's sheets on who has read each table, and who could have read a purged delivery.

use std::collections::BTreeMap;

use icelock_base::text;
use icelock_exporter::Sheet;
use icelock_ledger::{Reader, Recorded, RequestId};
use icelock_site::TableName;

/// Sums up a period's reads by table and person. `is_shown` says whether the report may name a
/// table.
pub(super) fn reads_sheet(
    reads: &[Recorded],
    mut is_shown: impl FnMut(&TableName) -> bool,
) -> Sheet {
    let mut by_table = BTreeMap::<&TableName, Vec<&Recorded>>::new();
    for read in reads {
        for table in read.entry.tables() {
            by_table.entry(table).or_default().push(read);
        }
    }
    by_table.retain(|table, _| is_shown(table));

    let rows = by_table
        .into_iter()
        .flat_map(|(table, reads)| reader_rows(table, reads));
    Sheet::new(["table", "person", "reads", "first", "last"], rows)
}

/// Sums up by person the reads that could have included each of these purged deliveries.
pub(super) fn purged_reads_sheet(deliveries: &[(RequestId, Vec<Recorded>)]) -> Sheet {
    let rows = deliveries
        .iter()
        .flat_map(|(id, reads)| reader_rows(id, reads));
    Sheet::new(["delivery", "person", "reads", "first", "last"], rows)
}

fn reader_rows<'r>(
    subject: impl ToString,
    reads: impl IntoIterator<Item = &'r Recorded>,
) -> Vec<[String; 5]> {
    let row = |reader: Reader| {
        [
            subject.to_string(),
            reader.person,
            reader.reads.to_string(),
            text::time(reader.first),
            text::time(reader.last),
        ]
    };
    Reader::of(reads).into_iter().map(row).collect()
}
