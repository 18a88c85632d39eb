//! Committing to several tables at once, so that readers see all of the changes or none.
//!
//! Each table keeps its own note of its own entries. If the process dies after the commit, locking
//! each table records them, as it does for any commit.

use icelock_base::{Monitor, Result};
use icelock_ledger::Ledger;
use icelock_site::{TableName, failpoint};

use crate::catalog::{Catalog, Transacted};
use crate::commit::Attempt;
use crate::{Lakehouse, Table, TableChange, TableTransaction};

/// What a catalog says about committing to several tables at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transactions {
    Offered,
    Missing,
    /// The catalog does not say, so only an attempt can tell.
    Unknown,
}

impl Lakehouse {
    /// Begins a transaction on each of these tables, which must be sorted by name.
    pub fn begin_all<'a, 'n>(
        &'a self,
        names: impl IntoIterator<Item = &'n TableName>,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
    ) -> Result<Vec<TableTransaction<'a>>> {
        names
            .into_iter()
            .map(|name| self.begin_existing(name, ledger, monitor))
            .collect()
    }

    /// Returns whether the catalog says that it can commit to several tables at once.
    pub fn transactions(&self) -> Result<Transactions> {
        match &*self.catalog {
            Catalog::Sql(_) => Ok(Transactions::Offered),
            Catalog::Rest(catalog) => catalog.transactions(),
        }
    }

    /// Commits the change that `build_change` returns for each table, and records them all. With a
    /// catalog that has no transactions, the tables are committed one after another, in this order.
    pub fn commit_together(
        &self,
        transactions: &mut [TableTransaction<'_>],
        mut build_change: impl FnMut(&Table) -> Result<TableChange>,
    ) -> Result<()> {
        if let [first, _, ..] = transactions
            && self.transactions()? != Transactions::Missing
        {
            let name = first.table.name.clone();
            let mut is_retry = false;
            let is_committed = self.retry_on_conflict(&name, || {
                if is_retry {
                    transactions
                        .iter_mut()
                        .try_for_each(TableTransaction::reload)?;
                }
                is_retry = true;
                self.try_commit_together(transactions, &mut build_change)
            })?;
            if is_committed {
                return Ok(());
            }
        }
        for transaction in transactions {
            transaction.commit(&mut build_change)?;
        }
        Ok(())
    }

    /// The outcome is `false` if the catalog turns out to have no transactions.
    fn try_commit_together(
        &self,
        transactions: &mut [TableTransaction<'_>],
        build_change: &mut impl FnMut(&Table) -> Result<TableChange>,
    ) -> Result<Attempt<bool>> {
        let mut versions = Vec::new();
        let mut entries = Vec::new();
        for transaction in transactions.iter_mut() {
            let Attempt::Done(prepared) = transaction.prepare_change(&mut *build_change)? else {
                return Ok(Attempt::Conflict);
            };
            versions.push((transaction.table.clone(), prepared.after));
            entries.push(prepared.entries);
        }

        let transacted = match &*self.catalog {
            Catalog::Sql(catalog) => self.swap_pointers(catalog, &versions)?,
            Catalog::Rest(catalog) => {
                self.layout.locks().confirm()?;
                let versions = Vec::from_iter(
                    versions
                        .into_iter()
                        .map(|(base, after)| (base, after.table)),
                );
                failpoint::around("committing to the REST catalog", || {
                    catalog.commit_all(&versions)
                })?
            }
        };
        match transacted {
            Transacted::Committed => {}
            Transacted::Conflict => return Ok(Attempt::Conflict),
            Transacted::Unsupported => return Ok(Attempt::Done(false)),
        }
        for (transaction, entries) in transactions.iter_mut().zip(entries) {
            transaction.record(entries)?;
            transaction.reload()?;
        }
        Ok(Attempt::Done(true))
    }
}
