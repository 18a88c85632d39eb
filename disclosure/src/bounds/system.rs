//! The equations that released counts put on the groups, and ways to make them fewer.
//!
//! Each variable is the difference between the size that a recipient might suppose for some groups
//! and their true size. So every equation adds up to zero, and all zeros is always a solution.

use std::collections::{HashMap, HashSet};

use crate::field::FieldElement;

/// Some equations, and the sums whose possible values are of interest.
#[derive(Default)]
pub struct System {
    /// How far each variable may fall below zero. It may rise without limit.
    pub slack: Vec<u64>,
    pub equations: Vec<Equation>,
    pub targets: Vec<Target>,
}

/// One released or requested cell.
#[derive(Clone)]
pub struct Equation {
    /// The cell's row in the matrix.
    pub row: usize,
    /// Each variable, and whether it is added or subtracted.
    pub terms: Vec<(u32, bool)>,
}

/// The sum of some variables.
#[derive(Clone)]
pub struct Target {
    pub id: usize,
    pub variables: Vec<u32>,
}

impl System {
    /// Returns the number of entries in the equations and the targets, and of the variables.
    pub fn size(&self) -> usize {
        let in_equations: usize = self
            .equations
            .iter()
            .map(|equation| equation.terms.len())
            .sum();
        let in_targets: usize = self
            .targets
            .iter()
            .map(|target| target.variables.len())
            .sum();
        in_equations + in_targets + self.slack.len()
    }

    /// Returns a copy with only some targets, chosen by id, and some equations, chosen by row.
    pub fn narrowed(
        &self,
        keeps_target: &dyn Fn(usize) -> bool,
        keeps_row: &dyn Fn(usize) -> bool,
    ) -> Self {
        Self {
            slack: self.slack.clone(),
            equations: self
                .equations
                .iter()
                .filter(|equation| keeps_row(equation.row))
                .cloned()
                .collect(),
            targets: self
                .targets
                .iter()
                .filter(|target| keeps_target(target.id))
                .cloned()
                .collect(),
        }
    }

    /// Returns a fingerprint for each variable. Two variables share one if they play the same part
    /// in every equation, and it is zero for a variable that is in none.
    pub fn columns(&self) -> Vec<FieldElement> {
        let mut columns = vec![FieldElement::ZERO; self.slack.len()];
        for equation in &self.equations {
            let weight = FieldElement::random();
            for (variable, is_added) in &equation.terms {
                columns[*variable as usize] += weight.signed(*is_added);
            }
        }
        columns
    }

    /// Returns fingerprints like [`Self::columns`], which the targets tell apart too.
    pub fn classes(&self) -> Vec<FieldElement> {
        let mut classes = self.columns();
        for target in &self.targets {
            let weight = FieldElement::random();
            for variable in &target.variables {
                classes[*variable as usize] += weight;
            }
        }
        classes
    }

    /// Returns a system in which these targets can take the same values as here. Variables that
    /// nothing tells apart are merged, and those that cannot move are dropped.
    pub fn simplified(&self, targets: Vec<Target>) -> Self {
        let mut system = Self {
            slack: self.slack.clone(),
            equations: self.equations.clone(),
            targets,
        };
        loop {
            let size = system.size();
            system.merge_equal_variables();
            system.drop_fixed_variables();
            if system.size() * 20 >= size * 19 {
                return system;
            }
        }
    }

    /// Splits the system into parts that share no variable, and leaves out those without a target.
    /// A target without variables belongs to no part.
    pub fn split(self) -> Vec<Self> {
        let mut leaders = Vec::from_iter(0..self.slack.len() as u32);
        for Equation { terms, .. } in &self.equations {
            for pair in terms.windows(2) {
                unite(&mut leaders, pair[0].0, pair[1].0);
            }
        }
        for Target { variables, .. } in &self.targets {
            for pair in variables.windows(2) {
                unite(&mut leaders, pair[0], pair[1]);
            }
        }

        let mut part_of_leader = HashMap::new();
        for first in self
            .targets
            .iter()
            .filter_map(|target| target.variables.first())
        {
            let next = part_of_leader.len();
            part_of_leader
                .entry(leader(&mut leaders, *first))
                .or_insert(next);
        }
        let mut parts = Vec::from_iter((0..part_of_leader.len()).map(|_| Self::default()));

        // Each variable of a part gets the number of that part, and its own number there.
        let mut places = vec![None; self.slack.len()];
        for (variable, slack) in self.slack.iter().enumerate() {
            if let Some(&part) = part_of_leader.get(&leader(&mut leaders, variable as u32)) {
                places[variable] = Some((part, parts[part].slack.len() as u32));
                parts[part].slack.push(*slack);
            }
        }
        let renumber = |variable: &mut u32| {
            let (part, number) = places[*variable as usize]?;
            *variable = number;
            Some(part)
        };
        for mut equation in self.equations {
            let mut part = None;
            for (variable, _) in &mut equation.terms {
                part = renumber(variable);
            }
            if let Some(part) = part {
                parts[part].equations.push(equation);
            }
        }
        for mut target in self.targets {
            let mut part = None;
            for variable in &mut target.variables {
                part = renumber(variable);
            }
            if let Some(part) = part {
                parts[part].targets.push(target);
            }
        }
        parts
    }

    /// Lets one variable stand for all that nothing tells apart.
    pub fn merge_equal_variables(&mut self) {
        let columns = self.classes();

        // The first of the equal variables stands for them all.
        let mut numbers = vec![None; columns.len()];
        let mut number_of_column = HashMap::new();
        let mut slack = Vec::new();
        for (variable, column) in columns
            .into_iter()
            .enumerate()
            .filter(|(_, column)| !column.is_zero())
        {
            let number = *number_of_column.entry(column).or_insert_with(|| {
                numbers[variable] = Some(slack.len() as u32);
                slack.push(0);
                slack.len() - 1
            });
            slack[number] += self.slack[variable];
        }
        self.slack = slack;
        self.replace_variables(|variable| numbers[variable as usize]);
    }

    /// Drops each variable that is alone in an equation, or that shares one only with others of its
    /// sign, none of which can fall. Then drops the equations that are empty or repeated.
    fn drop_fixed_variables(&mut self) {
        let mut is_fixed = vec![false; self.slack.len()];
        for Equation { terms, .. } in &self.equations {
            let free = Vec::from_iter(
                terms
                    .iter()
                    .filter(|(variable, _)| !is_fixed[*variable as usize]),
            );
            let is_tight = free.iter().all(|(variable, is_added)| {
                self.slack[*variable as usize] == 0 && *is_added == free[0].1
            });
            if free.len() == 1 || is_tight {
                for (variable, _) in free {
                    is_fixed[*variable as usize] = true;
                }
            }
        }
        self.replace_variables(|variable| Some(variable).filter(|_| !is_fixed[variable as usize]));

        let weights = Vec::from_iter(self.slack.iter().map(|_| FieldElement::random()));
        let mut seen = HashSet::from([FieldElement::ZERO]);
        self.equations.retain(|Equation { terms, .. }| {
            let terms = terms
                .iter()
                .map(|(variable, is_added)| weights[*variable as usize].signed(*is_added));
            let fingerprint: FieldElement = terms.sum();
            seen.insert(fingerprint.min(-fingerprint))
        });
    }

    /// Renumbers the variables, and removes those for which `number_of` gives no number.
    fn replace_variables(&mut self, number_of: impl Fn(u32) -> Option<u32>) {
        for Equation { terms, .. } in &mut self.equations {
            *terms = terms
                .iter()
                .filter_map(|(variable, is_added)| Some((number_of(*variable)?, *is_added)))
                .collect();
        }
        for Target { variables, .. } in &mut self.targets {
            *variables = variables
                .iter()
                .filter_map(|variable| number_of(*variable))
                .collect();
        }
    }
}

/// Returns the variable that stands for all those which are connected with this one.
fn leader(leaders: &mut [u32], mut variable: u32) -> u32 {
    while leaders[variable as usize] != variable {
        let grandparent = leaders[leaders[variable as usize] as usize];
        leaders[variable as usize] = grandparent;
        variable = grandparent;
    }
    variable
}

fn unite(leaders: &mut [u32], first: u32, second: u32) {
    let first = leader(leaders, first);
    let second = leader(leaders, second);
    leaders[first.max(second) as usize] = first.min(second);
}
