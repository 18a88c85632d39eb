//! A column's classification, under every name by which a sample, a finding or a query may know the column.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::Result;
use icelock_contracts::Contract;
use icelock_lakehouse::Lakehouse;
use icelock_ledger::Commit;
use icelock_site::{Site, TableName};
use icelock_trust::{Label, LabelScheme};

use crate::Feeds;

/// A classification that could not be tied to a column of its table. It counts for every column that it may mean.
pub struct Unplaced {
    label: Label,
    /// Those that it is known not to mean.
    except: BTreeSet<String>,
    /// The table could not be read, and the next attempt may succeed.
    pub is_provisional: bool,
}

impl Feeds {
    /// Of a column's values, today. There is none if it is not classified.
    pub fn labels_of(&self, table: &TableName, column: &str) -> Vec<String> {
        let today = self.classified.get(table).and_then(|columns| columns.get(column));
        let unplaced = self.unplaced.iter().filter(|(own, unplaced)| own == table && !unplaced.except.contains(column));
        let labels = today.into_iter().chain(unplaced.map(|(_, unplaced)| &unplaced.label)).map(ToString::to_string);
        labels.chain(self.once_classified.get(table).and_then(|columns| columns.get(column)).cloned()).collect()
    }

    /// For a table of which any column may have been raised to any level.
    pub fn mask_all_columns(&mut self, site: &Site, table: &TableName) {
        let unplaced = Unplaced { label: site.labels.top(), except: BTreeSet::new(), is_provisional: false };
        self.unplaced.push((table.clone(), unplaced));
    }

    /// Raising a classification applies at once, although the table records it only with its next commit.
    /// `edited` has contracts that are not in force, and whose classifications apply all the same.
    pub fn classify_at_once(
        &mut self,
        site: &Site,
        edited: Vec<(TableName, Contract)>,
        last: &BTreeMap<TableName, Commit>,
        lakehouse: &Lakehouse,
    ) -> Result<()> {
        for (table, contract) in Vec::from_iter(self.contracts()).into_iter().chain(edited) {
            let mut unrecorded = contract.classified(&site.labels)?;
            let recorded = last.get(&table).map(|commit| &commit.classified);
            unrecorded.retain(|column, label| {
                let recorded = recorded.and_then(|labels| labels.get(column));
                recorded.is_none_or(|recorded| !site.labels.highest([recorded]).covers(label))
            });
            let Some(highest) = unrecorded.values().cloned().reduce(|highest, label| highest.join(&label)) else {
                continue;
            };
            unrecorded.iter().for_each(|(column, label)| self.raise(&table, column, label));
            match recorded.map(|_| lakehouse.load(&table)) {
                Some(Ok(stored)) => {
                    for column in &contract.columns {
                        let Some(label) = unrecorded.get(&column.name) else { continue };
                        for (name, former) in stored.columns_meant_by(column) {
                            self.raise(&table, &name, label);
                            former.iter().for_each(|name| self.raise_former(&site.labels, &table, name, label));
                        }
                    }
                }
                Some(Err(_)) => {
                    self.unplaced
                        .push((table, Unplaced { label: highest, except: BTreeSet::new(), is_provisional: true }));
                }
                // Nothing has been published, so only the contract says which columns there are.
                None => {
                    let except = contract.columns.iter().map(|column| column.name.clone()).collect();
                    self.unplaced.push((table, Unplaced { label: highest, except, is_provisional: false }));
                }
            }
        }
        Ok(())
    }

    fn raise(&mut self, table: &TableName, column: &str, label: &Label) {
        let known = self.classified.entry(table.clone()).or_default().entry(column.to_owned());
        known.and_modify(|highest| *highest = highest.join(label)).or_insert(label.clone());
    }

    fn raise_former(&mut self, scheme: &LabelScheme, table: &TableName, column: &str, label: &Label) {
        let known = self.once_classified.entry(table.clone()).or_default().entry(column.to_owned());
        known
            .and_modify(|highest| *highest = scheme.highest([&*highest]).join(label).to_string())
            .or_insert(label.to_string());
    }
}
