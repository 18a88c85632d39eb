//! Finds the targets that can move least, by linear programming.
//!
//! Two programs for each target would be far too many. But any solution shows how far every target
//! can move at least. So most programs push all the open targets at once, and only a target that
//! stays behind is solved for by itself.

use std::collections::HashMap;

use microlp::{ComparisonOp, OptimizationDirection, Problem, Variable};

use super::near::Neighbourhoods;
use super::system::{System, Target};
use crate::budget::{Budget, TooLarge};
use crate::field::FieldElement;

/// No variable moves further than this, which keeps the arithmetic well within its tolerance. The
/// limit can only make a count look narrower than it is.
const LARGEST_MOVE: f64 = 1000.0;

/// The number of variables in the first program that is tried for a target.
const SMALLEST_NEIGHBOURHOOD: usize = 200;

const TOLERANCE: f64 = 1e-6;

/// What a search looks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    /// Every target that has only one whole value.
    Pinned,
    /// The narrowest target, if it can move by less than this in all. None may be pinned.
    NarrowerThan(u64),
}

/// How far a count can lie below and above its true value.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Leeway {
    pub down: u64,
    pub up: u64,
}

#[derive(Clone, Copy)]
enum Direction {
    Down,
    Up,
}

/// One variable of a system, as two of a program. The solver starts with each variable at a bound,
/// so it starts at the true sizes, and has to visit only the equations near a target.
#[derive(Clone, Copy)]
struct Move {
    rise: Variable,
    fall: Variable,
}

/// The state of one search.
struct Search<'a> {
    wanted: Wanted,
    /// The leeway that each target is known to have at least, by its id.
    known: HashMap<usize, Leeway>,
    found: Vec<(usize, Leeway)>,
    budget: &'a mut Budget,
}

/// Returns the id and the leeway of each wanted target. In a search for the narrowest, that comes
/// last.
pub fn search(
    system: &System,
    wanted: Wanted,
    budget: &mut Budget,
) -> Result<Vec<(usize, Leeway)>, TooLarge> {
    let mut search = Search {
        wanted,
        known: HashMap::new(),
        found: Vec::new(),
        budget,
    };
    if search.is_finished() {
        return Ok(Vec::new());
    }
    search.budget.spend(20 * system.size())?;
    search.note_exchanges(system);
    let open = Vec::from_iter(search.open_targets(system).into_iter().cloned());
    if open.is_empty() {
        return Ok(Vec::new());
    }

    let simplified = system.simplified(open);
    search.note_exchanges(&simplified);
    for target in simplified
        .targets
        .iter()
        .filter(|target| target.variables.is_empty())
    {
        search.settle(target.id);
    }
    for part in simplified.split() {
        search.push_nearby(&part)?;
        search.solve_part(&part)?;
    }
    Ok(search.found)
}

impl Move {
    fn terms(self, factor: f64) -> [(Variable, f64); 2] {
        [(self.rise, factor), (self.fall, -factor)]
    }
}

impl Leeway {
    /// Returns the number of further whole values that the count can have.
    pub fn width(self) -> u64 {
        self.down.saturating_add(self.up)
    }
}

impl Search<'_> {
    /// Returns the width at which a target is of no more interest.
    fn enough(&self) -> u64 {
        match (self.wanted, self.found.last()) {
            (Wanted::Pinned, _) => 1,
            (Wanted::NarrowerThan(_), Some((_, narrowest))) => narrowest.width(),
            (Wanted::NarrowerThan(width), None) => width,
        }
    }

    fn is_finished(&self) -> bool {
        self.wanted != Wanted::Pinned && self.enough() <= 1
    }

    /// Returns the targets that may yet be wanted, with the narrowest first.
    fn open_targets<'s>(&self, system: &'s System) -> Vec<&'s Target> {
        let mut open = Vec::from_iter(system.targets.iter().filter(|target| self.is_open(target)));
        open.sort_by_key(|target| self.known[&target.id].width());
        open
    }

    fn is_open(&self, target: &Target) -> bool {
        self.known
            .get(&target.id)
            .is_some_and(|leeway| leeway.width() < self.enough())
    }

    /// Notes the moves that need no solver. Rows can pass freely between variables that are in the
    /// same equations, and a variable that is in none can grow without limit.
    fn note_exchanges(&mut self, system: &System) {
        let columns = system.columns();
        let mut classes = HashMap::<FieldElement, (usize, u64)>::new();
        for (column, slack) in columns.iter().zip(&system.slack) {
            let (members, total_slack) = classes.entry(*column).or_default();
            *members += 1;
            *total_slack += slack;
        }

        for target in &system.targets {
            let mut inside = Vec::from_iter(target.variables.iter().map(|variable| {
                (
                    columns[*variable as usize],
                    system.slack[*variable as usize],
                )
            }));
            inside.sort_unstable();
            let mut leeway = Leeway::default();
            for own in inside.chunk_by(|a, b| a.0 == b.0) {
                let column = own[0].0;
                let own_slack: u64 = own.iter().map(|(_, slack)| slack).sum();
                let (members, total_slack) = classes[&column];
                if column.is_zero() {
                    leeway.up = u64::MAX;
                } else if own.len() < members {
                    leeway.down += own_slack;
                    leeway.up = leeway.up.saturating_add(total_slack - own_slack);
                }
            }
            let known = self.known.entry(target.id).or_default();
            known.down = known.down.max(leeway.down);
            known.up = known.up.max(leeway.up);
        }
    }

    /// Moves each open target within ever larger neighbourhoods, as long as they are small beside
    /// the part.
    fn push_nearby(&mut self, part: &System) -> Result<(), TooLarge> {
        let neighbourhoods = Neighbourhoods::new(part);
        let sizes = std::iter::successors(Some(SMALLEST_NEIGHBOURHOOD), |size| Some(size * 4));
        for size in sizes.take_while(|size| 2 * size < part.slack.len()) {
            let mut open = self.open_targets(part);
            for centre in open.clone() {
                if !self.is_open(centre) {
                    continue;
                }
                open.retain(|target| self.is_open(target));
                self.budget.spend(20 * (open.len() + size))?;
                let near = neighbourhoods.around(centre, size, &open);
                let near = near.simplified(near.targets.clone());
                let movable = Vec::from_iter(
                    near.targets
                        .iter()
                        .filter(|target| !target.variables.is_empty()),
                );
                let centre = Vec::from_iter(
                    movable
                        .iter()
                        .copied()
                        .filter(|target| target.id == centre.id),
                );
                // Targets that must move far get in each other's way.
                if self.wanted == Wanted::Pinned {
                    self.push_both_ways(&near, &movable)?;
                }
                self.push_both_ways(&near, &centre)?;
            }
        }
        Ok(())
    }

    fn push_both_ways(&mut self, part: &System, pushed: &[&Target]) -> Result<(), TooLarge> {
        for direction in [Direction::Up, Direction::Down] {
            if pushed.iter().any(|target| self.is_open(target)) {
                self.push(part, pushed, direction)?;
            }
        }
        Ok(())
    }

    fn solve_part(&mut self, part: &System) -> Result<(), TooLarge> {
        let mut is_pushing_worthwhile = true;
        while !self.is_finished() {
            let open = self.open_targets(part);
            let Some(&narrowest) = open.first() else {
                break;
            };
            let alone = !is_pushing_worthwhile || open.len() == 1;
            let pushed = if alone { &open[..1] } else { &open[..] };

            self.push_both_ways(part, pushed)?;
            if alone {
                self.settle(narrowest.id);
            }
            // A target that is solved for by itself either lowers the width that is enough, or
            // leaves the others as they were.
            is_pushing_worthwhile = if alone {
                self.wanted != Wanted::Pinned
            } else {
                self.open_targets(part).len() + 1 < open.len()
            };
        }
        Ok(())
    }

    /// Closes a target whose known leeway is all that it has.
    fn settle(&mut self, id: usize) {
        if let Some(leeway) = self.known.remove(&id)
            && leeway.width() < self.enough()
        {
            self.found.push((id, leeway));
        }
    }

    /// Moves some targets as far as they go together, up to the width that is enough, and notes how
    /// far that solution moves each target of the part.
    fn push(
        &mut self,
        part: &System,
        pushed: &[&Target],
        direction: Direction,
    ) -> Result<(), TooLarge> {
        // The simplex method takes about a step for each equation, and touches most entries in
        // each.
        self.budget.spend(
            part.size()
                .saturating_mul(part.equations.len() + pushed.len())
                / 2,
        )?;

        let mut program = Problem::new(OptimizationDirection::Maximize);
        let moves = Vec::from_iter(part.slack.iter().map(|slack| Move {
            rise: program.add_var(0.0, (0.0, LARGEST_MOVE)),
            fall: program.add_var(0.0, (0.0, LARGEST_MOVE.min(*slack as f64))),
        }));
        for equation in &part.equations {
            let terms = equation.terms.iter().flat_map(|(variable, is_added)| {
                moves[*variable as usize].terms(if *is_added { 1.0 } else { -1.0 })
            });
            program.add_constraint(terms, ComparisonOp::Eq, 0.0);
        }
        for target in pushed {
            let known = self.known[&target.id];
            if known.width() >= self.enough() {
                continue;
            }
            let (sign, opposite) = match direction {
                Direction::Down => (-1.0, known.up),
                Direction::Up => (1.0, known.down),
            };
            let gain = program.add_var(1.0, (-LARGEST_MOVE, (self.enough() - opposite) as f64));
            let terms = target
                .variables
                .iter()
                .flat_map(|variable| moves[*variable as usize].terms(sign));
            program.add_constraint(terms.chain([(gain, -1.0)]), ComparisonOp::Ge, 0.0);
        }

        // The program always has a solution. If the solver finds none, nothing may be released.
        let outcome = program.solve().map_err(|_| TooLarge)?;
        let solution = outcome.solution().ok_or(TooLarge)?;
        let values = Vec::from_iter(
            moves
                .iter()
                .map(|change| solution.var_value(change.rise) - solution.var_value(change.fall)),
        );
        for target in &part.targets {
            let moved: f64 = target
                .variables
                .iter()
                .map(|variable| values[*variable as usize])
                .sum();
            if let Some(known) = self.known.get_mut(&target.id) {
                known.up = known.up.max((moved + TOLERANCE) as u64);
                known.down = known.down.max((TOLERANCE - moved) as u64);
            }
        }
        Ok(())
    }
}
