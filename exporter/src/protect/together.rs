//! The order in which the tables of a report are protected.
//!
//! Whatever is protected first loses least, because each table is checked against those before it.
//! So coarse tables come before fine ones. Totals take their turn too, whether or not the report
//! has them, so that no table makes its own totals unsafe to release.

use icelock_base::{Report, Result};

use super::groups::Groups;
use super::history::{PastRelease, ReleasedCells, Standing};
use super::{Protected, Protection, unmatched};
use crate::Exporter;
use crate::inquiry::{Inquiry, Measure};
use crate::permit::Plan;
use crate::run::Answer;

/// One query of a request, with its result.
pub(crate) struct Answered<'a> {
    /// The table's name, if the request is a report.
    pub name: Option<&'a str>,
    pub plan: &'a Plan<'a>,
    /// The plan's inquiry, with what the probes and the release history have shown about its
    /// measures.
    pub inquiry: Inquiry,
    pub answer: Answer,
}

/// Something that takes a turn at being protected.
enum Turn<'a> {
    /// The table at this position in the request.
    Table(usize, Answered<'a>),
    /// Totals that are protected as if they left, and do not.
    Reserved(Inquiry),
}

/// Protects the tables of one request, and returns them in the order in which they were given.
pub(crate) fn protect(
    exporter: &Exporter<'_>,
    tables: Vec<Answered<'_>>,
    groups: &Groups,
    mut history: Vec<PastRelease>,
    report: &mut Report,
) -> Result<Vec<Protected>> {
    let mut unmatched = unmatched::warnings(&tables, groups);
    let max_steps = exporter.site.exports.max_steps;
    // A total can pin the small cells of a finer table, so those must be known from the first turn
    // on.
    for table in tables.iter().filter(|table| table.name.is_some()) {
        let undecided = ReleasedCells::new(table.inquiry.clone(), Vec::new());
        history.push(PastRelease {
            standing: Standing::Announced,
            ..of_this_request(String::new(), undecided)
        });
    }

    let mut turns = Vec::new();
    for inquiry in reserved_totals(&tables) {
        let cells = Protection::new(groups, &history, max_steps)
            .cell_keys(&inquiry)?
            .len();
        turns.push((cells, inquiry.dimensions.len(), Turn::Reserved(inquiry)));
    }
    for (position, table) in tables.into_iter().enumerate() {
        turns.push((
            table.answer.rows.len(),
            table.inquiry.dimensions.len(),
            Turn::Table(position, table),
        ));
    }
    turns.sort_by_key(|(cells, dimensions, _)| (*cells, *dimensions));

    let mut protected = Vec::new();
    for (_, _, turn) in turns {
        let protection = Protection::new(groups, &history, max_steps);
        let past = match turn {
            Turn::Reserved(inquiry) => of_this_request(
                "the totals that are kept free".to_owned(),
                protection.reserve(inquiry)?,
            ),
            Turn::Table(position, table) => {
                let name = format!("the table {}", table.name.unwrap_or_default());
                let table = protection.protect(table, std::mem::take(&mut unmatched), report)?;
                let past = of_this_request(name, table.released_cells.clone());
                protected.push((position, table));
                past
            }
        };
        history.push(past);
    }
    protected.sort_by_key(|(position, _)| *position);
    Ok(protected.into_iter().map(|(_, table)| table).collect())
}

/// Returns the totals of a report's tables: over everything, by each one dimension, and over each
/// one dimension.
fn reserved_totals(tables: &[Answered<'_>]) -> Vec<Inquiry> {
    let mut totals: Vec<Inquiry> = Vec::new();
    for Answered { inquiry, .. } in tables.iter().filter(|table| table.name.is_some()) {
        // Whether a standard deviation could leave shows only once it is worked out.
        let mut figures = inquiry.figures.clone();
        figures.retain(|figure| !figure.measures.iter().any(Measure::is_standard_deviation));
        let mut groupings = vec![Vec::new()];
        for (index, dimension) in inquiry.dimensions.iter().enumerate() {
            let mut others = inquiry.dimensions.clone();
            others.remove(index);
            groupings.extend([vec![dimension.clone()], others]);
        }
        for dimensions in groupings {
            let total = Inquiry {
                dimensions,
                figures: figures.clone(),
                totals: false,
                ..inquiry.clone()
            };
            let is_a_table = tables.iter().any(|table| table.inquiry == total);
            if !is_a_table && !totals.contains(&total) {
                totals.push(total);
            }
        }
    }
    totals
}

fn of_this_request(name: String, released: ReleasedCells) -> PastRelease {
    PastRelease {
        id: name.clone(),
        name,
        standing: Standing::OfThisRequest,
        is_inexact: false,
        released,
        lasting_annexes: Vec::new(),
    }
}
