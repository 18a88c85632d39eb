//! Keeps the indexes of a table's keys ready for its next delivery.

use icelock_base::Result;
use icelock_contracts::ColumnType;
use icelock_site::{Mode, TableName};

use crate::Landing;
use crate::content::unique_keys;

impl Landing<'_> {
    /// Builds the indexes that the next delivery is likely to need. A failure is only logged, since
    /// that delivery builds whatever is missing.
    pub fn index_keys(&self, table: &TableName) {
        if let Err(error) = self.build_key_indexes(table) {
            tracing::warn!("the keys of {table} could not be indexed: {error}");
        }
    }

    fn build_key_indexes(&self, table: &TableName) -> Result<()> {
        let mut keys = Vec::new();
        for feed in self.site.feeds_of(table) {
            let mode = feed.table(table).map(|settings| settings.mode);
            let plans = self.feeds.plans(&feed.name)?.iter();
            for contract in plans
                .filter(|plan| plan.table == *table)
                .map(|plan| &plan.contract)
            {
                for (_, columns) in unique_keys(contract) {
                    // Appended numbers and times usually rise, so that the files' bounds suffice.
                    let is_scattered = columns.iter().any(|column| {
                        matches!(
                            contract.columns[*column].kind,
                            ColumnType::Uuid | ColumnType::String
                        )
                    });
                    if mode == Some(Mode::Upsert) || (mode == Some(Mode::Append) && is_scattered) {
                        keys.push(contract.names(&columns));
                    }
                }
            }
        }

        if keys.is_empty() {
            return Ok(());
        }
        self.lakehouse.load(table)?.index_keys(&keys)
    }
}
