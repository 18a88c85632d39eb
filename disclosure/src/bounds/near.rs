//! Cuts a small system out of a large one.
//!
//! A solution in which only the variables near a target move is a solution of the whole system too.
//! Most targets have one, and it is found in a fraction of the time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashSet};

use super::system::{Equation, System, Target};

/// A system, with the way from each variable to its equations.
pub struct Neighbourhoods<'a> {
    system: &'a System,
    /// For each variable, the index of each of its equations, and whether it is added there.
    equations_of: Vec<Vec<(usize, bool)>>,
}

impl<'a> Neighbourhoods<'a> {
    pub fn new(system: &'a System) -> Self {
        let mut equations_of = vec![Vec::new(); system.slack.len()];
        for (index, equation) in system.equations.iter().enumerate() {
            for (variable, is_added) in &equation.terms {
                equations_of[*variable as usize].push((index, *is_added));
            }
        }
        Self {
            system,
            equations_of,
        }
    }

    /// Returns the system in which all but the `size` variables nearest to `centre` are zero. It
    /// has those of `targets` that can still move.
    pub fn around(&self, centre: &Target, size: usize, targets: &[&Target]) -> System {
        let numbers = self.nearest(centre, size);
        let mut slack = vec![0; numbers.len()];
        let mut terms = BTreeMap::<usize, Vec<(u32, bool)>>::new();
        for (&variable, &number) in &numbers {
            slack[number as usize] = self.system.slack[variable as usize];
            for (index, is_added) in &self.equations_of[variable as usize] {
                terms.entry(*index).or_default().push((number, *is_added));
            }
        }
        let equations = terms.into_iter().map(|(index, terms)| Equation {
            row: self.system.equations[index].row,
            terms,
        });
        let targets = targets.iter().map(|target| Target {
            id: target.id,
            variables: target
                .variables
                .iter()
                .filter_map(|variable| numbers.get(variable).copied())
                .collect(),
        });
        System {
            slack,
            equations: equations.collect(),
            targets: targets
                .filter(|target| !target.variables.is_empty())
                .collect(),
        }
    }

    /// Numbers the nearest variables. The way through an equation is as long as the equation.
    fn nearest(&self, centre: &Target, size: usize) -> BTreeMap<u32, u32> {
        let mut numbers = BTreeMap::new();
        let mut met = HashSet::new();
        let mut queue = BinaryHeap::new();
        let mut distance = 0;
        let mut reached = centre.variables.clone();
        loop {
            for variable in reached {
                let number = numbers.len();
                if number == size {
                    return numbers;
                }
                numbers.entry(variable).or_insert(number as u32);
                for (index, _) in &self.equations_of[variable as usize] {
                    if met.insert(*index) {
                        queue.push(Reverse((
                            distance + self.system.equations[*index].terms.len(),
                            *index,
                        )));
                    }
                }
            }
            let Some(Reverse((next, index))) = queue.pop() else {
                return numbers;
            };
            distance = next;
            let variables = self.system.equations[index]
                .terms
                .iter()
                .map(|(variable, _)| *variable);
            reached = variables
                .filter(|variable| !numbers.contains_key(variable))
                .collect();
        }
    }
}
