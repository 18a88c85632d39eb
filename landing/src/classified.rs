//! A column's classification, under every name by which a sample, a finding or a query may know the
//! column.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::Result;
use icelock_contracts::Contract;
use icelock_lakehouse::{Lakehouse, Table};
use icelock_ledger::Commit;
use icelock_site::{Site, TableName};
use icelock_trust::{Label, LabelScheme};

use crate::Feeds;

/// A classification that could not be tied to a column of its table. It applies to every column
/// that it may mean.
#[derive(Clone)]
pub struct UnresolvedClassification {
    label: Label,
    /// The columns that it is known not to mean.
    except: BTreeSet<String>,
    /// Whether it is unresolved only because the table could not be read, so that the next attempt
    /// may succeed.
    pub is_provisional: bool,
}

impl Feeds {
    /// Returns every label that applies to a column's values today. The list is empty if the column
    /// is not classified.
    pub fn labels_of(&self, table: &TableName, column: &str) -> Vec<String> {
        let mut labels = Vec::new();
        if let Some(label) = self
            .classified
            .get(table)
            .and_then(|columns| columns.get(column))
        {
            labels.push(label.to_string());
        }
        for unresolved in self.unresolved.get(table).into_iter().flatten() {
            if !unresolved.except.contains(column) {
                labels.push(unresolved.label.to_string());
            }
        }
        if let Some(label) = self
            .once_classified
            .get(table)
            .and_then(|columns| columns.get(column))
        {
            labels.push(label.clone());
        }
        labels
    }

    /// Gives every column of a table the highest label. This is for a table in which any column may
    /// have been raised to any level.
    pub fn mask_all_columns(&mut self, site: &Site, table: &TableName) {
        let unresolved = UnresolvedClassification {
            label: site.labels.top(),
            except: BTreeSet::new(),
            is_provisional: false,
        };
        self.unresolved
            .entry(table.clone())
            .or_default()
            .push(unresolved);
    }

    /// Applies the classifications that contracts have raised. They take effect at once, although a
    /// table records them only with its next commit.
    ///
    /// `edited` has contracts that are not in force yet, and whose classifications apply all the
    /// same.
    pub fn apply_raised_classifications(
        &mut self,
        site: &Site,
        edited: Vec<(TableName, Contract)>,
        last_commits: &BTreeMap<TableName, Commit>,
        lakehouse: &Lakehouse,
    ) -> Result<()> {
        let contracts: Vec<_> = self.contracts().chain(edited).collect();
        for (table, contract) in contracts {
            let last_commit = last_commits.get(&table);
            let raised = unrecorded_classifications(&site.labels, &contract, last_commit)?;
            let Some(highest) = raised
                .values()
                .cloned()
                .reduce(|highest, label| highest.join(&label))
            else {
                continue;
            };
            for (column, label) in &raised {
                self.raise(&table, column, label);
            }

            // If nothing has been published, only the contract says which columns there are.
            if last_commit.is_none() {
                let except = contract
                    .columns
                    .iter()
                    .map(|column| column.name.clone())
                    .collect();
                self.unresolved
                    .entry(table)
                    .or_default()
                    .push(UnresolvedClassification {
                        label: highest,
                        except,
                        is_provisional: false,
                    });
                continue;
            }

            match lakehouse.load(&table) {
                Ok(stored) => {
                    self.raise_stored_names(&site.labels, &table, &stored, &contract, &raised)
                }
                Err(_) => {
                    let unresolved = UnresolvedClassification {
                        label: highest,
                        except: BTreeSet::new(),
                        is_provisional: true,
                    };
                    self.unresolved.entry(table).or_default().push(unresolved);
                }
            }
        }
        Ok(())
    }

    /// Applies each raised classification to the stored columns that the contract's column may
    /// mean, under their present and former names.
    fn raise_stored_names(
        &mut self,
        scheme: &LabelScheme,
        table: &TableName,
        stored: &Table,
        contract: &Contract,
        raised: &BTreeMap<String, Label>,
    ) {
        for column in &contract.columns {
            let Some(label) = raised.get(&column.name) else {
                continue;
            };
            for (name, former_names) in stored.columns_matching(column) {
                self.raise(table, &name, label);
                for former_name in &former_names {
                    self.raise_former(scheme, table, former_name, label);
                }
            }
        }
    }

    /// Raises a column's label so that it covers `label`.
    fn raise(&mut self, table: &TableName, column: &str, label: &Label) {
        let known = self
            .classified
            .entry(table.clone())
            .or_default()
            .entry(column.to_owned());
        known
            .and_modify(|highest| *highest = highest.join(label))
            .or_insert(label.clone());
    }

    /// Raises the label of a name that is no longer in use so that it covers `label`.
    fn raise_former(
        &mut self,
        scheme: &LabelScheme,
        table: &TableName,
        column: &str,
        label: &Label,
    ) {
        let known = self
            .once_classified
            .entry(table.clone())
            .or_default()
            .entry(column.to_owned());
        known
            .and_modify(|highest| *highest = scheme.highest([&*highest]).join(label).to_string())
            .or_insert(label.to_string());
    }
}

/// Returns those of a contract's classifications that the table's last commit does not cover.
fn unrecorded_classifications(
    scheme: &LabelScheme,
    contract: &Contract,
    last_commit: Option<&Commit>,
) -> Result<BTreeMap<String, Label>> {
    let mut classifications = contract.classified(scheme)?;
    if let Some(commit) = last_commit {
        classifications.retain(|column, label| {
            commit
                .classified
                .get(column)
                .is_none_or(|recorded| !scheme.highest([recorded]).covers(label))
        });
    }
    Ok(classifications)
}
