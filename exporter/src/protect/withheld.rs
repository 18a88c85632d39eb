//! What the reviewers of an export are told about its withheld cells. The requester is told none of
//! it.

use icelock_base::text;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Sheet;

/// The most cells for which the reviewers are told why a figure was withheld.
const MAX_EXPLAINED_CELLS: usize = 1000;

/// The cells that lost a figure. The ledger keeps this in an annex.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Withheld {
    /// The first of the cells. Each row has a cell's dimensions, and the reason.
    #[serde(flatten)]
    pub sheet: Sheet,
    /// The number of all of them. Exports that were made before it was recorded lack it.
    #[serde(default)]
    pub cells: Option<u64>,
    /// The bounds on the small count that has the fewest possible values left.
    #[serde(default)]
    pub narrowest: Option<[u64; 2]>,
    #[serde(default)]
    pub costs: Vec<Cost>,
}

/// The cells that an export withholds because of one earlier request.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    /// The request's id, or the entry of an agent's query.
    pub request: String,
    /// Whether the request was waiting for review, so that ending it could free the cells.
    pub was_pending: bool,
    pub cells: u64,
}

impl Withheld {
    pub(super) fn new(dimensions: &[String]) -> Self {
        let columns = dimensions
            .iter()
            .cloned()
            .chain(["why".to_owned()])
            .collect();
        Self {
            sheet: Sheet {
                columns,
                rows: Vec::new(),
            },
            cells: Some(0),
            ..Self::default()
        }
    }

    /// Puts together what the tables of a report withhold. Each comes with its name.
    pub(crate) fn of_tables<'a>(tables: impl Iterator<Item = (&'a str, &'a Self)>) -> Self {
        let mut all = Self::new(&["table".to_owned(), "cell".to_owned()]);
        for (name, own) in tables {
            for row in &own.sheet.rows {
                let Some((why, values)) = row.split_last() else {
                    continue;
                };
                let cell = text::list(
                    values
                        .iter()
                        .map(|value| value.as_deref().unwrap_or("(none)")),
                );
                all.list_cell(vec![Some(name.to_owned()), Some(cell), why.clone()]);
            }
            all.count_cells(own.cells.unwrap_or(0));
            all.narrowest = narrower(all.narrowest, own.narrowest);
            for cost in &own.costs {
                all.add_cost(cost.clone());
            }
        }
        all
    }

    /// Returns whether there is nothing to tell.
    pub(crate) fn is_empty(&self) -> bool {
        self.sheet.rows.is_empty() && self.narrowest.is_none()
    }

    /// Returns whether cells were withheld beyond those that are listed.
    pub fn is_cut_short(&self) -> bool {
        match self.cells {
            Some(cells) => cells > self.sheet.rows.len() as u64,
            None => self.sheet.rows.len() == MAX_EXPLAINED_CELLS,
        }
    }

    pub(super) fn list_cell(&mut self, row: Vec<Option<String>>) {
        if self.sheet.rows.len() < MAX_EXPLAINED_CELLS {
            self.sheet.rows.push(row);
        }
    }

    pub(super) fn count_cells(&mut self, cells: u64) {
        *self.cells.get_or_insert(0) += cells;
    }

    pub(super) fn add_cost(&mut self, cost: Cost) {
        match self
            .costs
            .iter_mut()
            .find(|known| known.request == cost.request)
        {
            Some(known) => known.cells += cost.cells,
            None => self.costs.push(cost),
        }
    }
}

/// Returns the interval that holds fewer values.
fn narrower(first: Option<[u64; 2]>, second: Option<[u64; 2]>) -> Option<[u64; 2]> {
    first
        .into_iter()
        .chain(second)
        .min_by_key(|[low, high]| high - low)
}
