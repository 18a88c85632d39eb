//! Files in an earlier shape of their table, which lack the columns that were added since.

use icelock_base::{Check, Finding, text};
use icelock_contracts::Contract;

use crate::block::{Block, Reader};

/// The positions of the columns that every block of one file has lacked. It is `None` until a block
/// has rows.
#[derive(Default)]
pub struct AbsentColumns(Option<Vec<usize>>);

impl AbsentColumns {
    pub fn add(&mut self, block: &Block) {
        if block.tally.rows == 0 {
            return;
        }
        let absent = self.0.get_or_insert_with(|| block.absent.clone());
        absent.retain(|position| block.absent.contains(position));
    }

    /// Returns the added columns that the file lacks, or `None` if it has no rows. JSON and XML can
    /// leave out any column whose values are null, so the file may lack others too.
    pub fn shape(self, contract: &Contract) -> Option<Vec<String>> {
        let absent = contract.names(&self.0?);
        let shapes = contract.leniency.earlier_shapes.iter();
        let fitting = shapes.filter(|shape| shape.iter().all(|name| absent.contains(name)));
        Some(
            fitting
                .max_by_key(|shape| shape.len())
                .cloned()
                .unwrap_or_default(),
        )
    }
}

impl Reader<'_> {
    /// Returns whether these are exactly the columns that were added since some earlier shape.
    pub fn is_earlier_shape(&self, missing: &[&str]) -> bool {
        self.contract.leniency.earlier_shapes.iter().any(|shape| {
            shape.len() == missing.len()
                && shape.iter().all(|name| missing.contains(&name.as_str()))
        })
    }

    /// Returns whether a block lacks this column because the column was added later.
    pub fn predates(&self, column: usize, block: &Block) -> bool {
        let name = &self.contract.columns[column].name;
        let mut shapes = self.contract.leniency.earlier_shapes.iter();
        block.absent.contains(&column) && shapes.any(|shape| shape.contains(name))
    }
}

/// Returns the warning for a file that lacks these added columns, if it lacks any.
pub fn warning(shape: &[String]) -> Option<Finding> {
    if shape.is_empty() {
        return None;
    }
    let problem = format!(
        "this file has an earlier shape of the contract, without {}",
        text::clipped(&text::list(shape))
    );
    Some(Finding::warning(Check::Format, problem).hint(
        "an upsert keeps the values that main has there, and any other row gets null; ask the \
         sender to add the columns",
    ))
}

/// Returns the positions whose flag is not set.
pub fn unset_positions(flags: &[bool]) -> Vec<usize> {
    (0..flags.len())
        .filter(|position| !flags[*position])
        .collect()
}
