//! Telling the reviewers what was withheld, and why.

use std::collections::BTreeMap;

use icelock_base::{Check, Finding, text};
use icelock_disclosure::{Breach, Scope};

use super::cross_check::Residue;
use super::{FigureOutcome, PastRelease};
use crate::permit::Plan;

/// The most causes that get a warning each. One further warning counts the rest.
const MAX_WARNINGS: usize = 8;

/// Explains each cell that lost figures, and counts the causes for the warnings.
pub struct Explainer<'a> {
    plan: &'a Plan<'a>,
    history: &'a [PastRelease],
    /// How many cells, or single figures, each warning is about.
    counts: BTreeMap<WarningKey, u64>,
}

/// Why a figure is withheld. Reasons are listed in the order of these fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Reason {
    category: Category,
    /// The cause, in words that are the same for all the cells that it affects.
    cause: String,
    /// More exact words for this one cell, if there are any.
    detail: Option<String>,
}

/// The kinds of cause, in the order in which they are listed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Category {
    Threshold,
    OtherRule,
    Combination,
}

/// What one warning is about. Warnings are listed in the order of these fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct WarningKey {
    category: Category,
    cause: String,
    /// Whether the warning counts single figures of cells that still leave, instead of whole cells.
    is_single_figure: bool,
}

impl<'a> Explainer<'a> {
    pub fn new(plan: &'a Plan<'a>, history: &'a [PastRelease]) -> Self {
        Self {
            plan,
            history,
            counts: BTreeMap::new(),
        }
    }

    /// Says why figures of one cell are withheld, and counts them for the warnings. Returns `None`
    /// if none is withheld.
    pub fn explain_cell(&mut self, outcomes: &[FigureOutcome]) -> Option<String> {
        let plan = self.plan;
        let mut metrics_by_reason = BTreeMap::<Reason, Vec<&String>>::new();
        for (outcome, metric) in outcomes.iter().zip(&plan.metrics) {
            if let Some(reason) = self.reason_for(outcome) {
                metrics_by_reason
                    .entry(reason)
                    .or_default()
                    .push(&metric.name);
            }
        }
        let first_reason = outcomes
            .iter()
            .find_map(|outcome| self.reason_for(outcome))?;

        if outcomes.iter().any(FigureOutcome::is_released) {
            for (reason, metrics) in &metrics_by_reason {
                let key = WarningKey {
                    category: reason.category,
                    cause: reason.cause.clone(),
                    is_single_figure: true,
                };
                *self.counts.entry(key).or_default() += metrics.len() as u64;
            }
        } else {
            // A cell that is withheld whole is counted once, under the reason for its first figure.
            let Reason {
                category, cause, ..
            } = &first_reason;
            let key = WarningKey {
                category: *category,
                cause: cause.clone(),
                is_single_figure: false,
            };
            *self.counts.entry(key).or_default() += 1;
        }

        let mut clauses = Vec::new();
        for (Reason { cause, detail, .. }, metrics) in metrics_by_reason {
            clauses.push(format!(
                "{}: {}",
                text::list(metrics),
                detail.unwrap_or(cause)
            ));
        }
        Some(clauses.join("; "))
    }

    /// Returns the warnings for the reviewers.
    pub fn into_warnings(self, residue: &Residue) -> Vec<Finding> {
        let exposed = &residue.exposed;
        let mut problems = Vec::new();
        for (key, &count) in self.counts.iter().take(MAX_WARNINGS) {
            let noun = if key.is_single_figure {
                "single figure"
            } else {
                "cell"
            };
            problems.push(format!(
                "{} withheld: {}",
                text::counted(count, noun),
                key.cause
            ));
        }

        let rest: u64 = self.counts.values().skip(MAX_WARNINGS).sum();
        if rest > 0 {
            problems.push(format!(
                "{} more withheld, for what they would reveal with other releases",
                text::thousands(rest)
            ));
        }

        if let Some(&first) = exposed.first() {
            problems.push(format!(
                "the earlier releases already give away {} that would now be protected, such as {}",
                text::counted(exposed.len(), "figure"),
                describe_revealed(first)
            ));
        }
        problems
            .into_iter()
            .map(|problem| Finding::warning(Check::Disclosure, problem))
            .chain(warning_of_scope(residue.bounds_scope))
            .collect()
    }

    /// Returns why a figure is withheld, or `None` if it is not.
    fn reason_for(&self, outcome: &FigureOutcome) -> Option<Reason> {
        let disclosure = &self.plan.file.disclosure;
        let threshold = disclosure.rules.min_units;

        Some(match outcome {
            FigureOutcome::Released | FigureOutcome::Empty => return None,
            FigureOutcome::Sensitive(Breach::Few { units }) => Reason {
                category: Category::Threshold,
                cause: format!("fewer than {} contribute", disclosure.units(threshold)),
                detail: Some(format!("only {}", disclosure.units(*units))),
            },
            FigureOutcome::FewValues(values) => Reason {
                category: Category::Threshold,
                cause: format!(
                    "fewer than {} are counted",
                    text::counted(threshold, "distinct value")
                ),
                detail: Some(format!("only {}", text::counted(*values, "distinct value"))),
            },
            FigureOutcome::Sensitive(Breach::NearlyAll { others }) => Reason {
                category: Category::OtherRule,
                cause: "the count takes in all, or nearly all, of its group".to_owned(),
                detail: Some(if *others == 0 {
                    "it counts all of its group".to_owned()
                } else {
                    format!("it counts all but {others} of its group")
                }),
            },
            FigureOutcome::Sensitive(Breach::Dominated) => Reason {
                category: Category::OtherRule,
                cause: "the largest contributors dominate".to_owned(),
                detail: None,
            },
            FigureOutcome::Sensitive(Breach::Estimable) => Reason {
                category: Category::OtherRule,
                cause: "the largest contributor could be estimated".to_owned(),
                detail: None,
            },
            FigureOutcome::Unfit(rule) => Reason {
                category: Category::OtherRule,
                cause: (*rule).to_owned(),
                detail: None,
            },
            FigureOutcome::Sensitive(breach @ (Breach::Pinned { .. } | Breach::Guarded)) => {
                Reason {
                    category: Category::Combination,
                    cause: describe_revealed(*breach),
                    detail: None,
                }
            }
            FigureOutcome::WouldReveal { with, breach } => {
                let revealed = describe_revealed(*breach);
                let cause = if with.is_empty() {
                    format!("with the other cells this would reveal {revealed}")
                } else {
                    let mut names =
                        Vec::from_iter(with.iter().map(|release| &self.history[*release].name));
                    names.dedup();
                    let names = text::list(names);
                    format!(
                        "with {} this would reveal {revealed}",
                        text::clipped(&names)
                    )
                };
                Reason {
                    category: Category::Combination,
                    cause,
                    detail: None,
                }
            }
        })
    }
}

/// Describes the sensitive figure that could be worked out.
fn describe_revealed(breach: Breach) -> String {
    match breach {
        Breach::Few { units: 0 } => "rows that are gone, or that have no unit".to_owned(),
        Breach::Few { units } => format!("a group of {units}"),
        Breach::Guarded => "a standard deviation that is withheld".to_owned(),
        Breach::Pinned { rows } => format!("a count of {rows}, by its bounds"),
        Breach::NearlyAll { .. } => {
            "a count that takes in all, or nearly all, of its group".to_owned()
        }
        Breach::Dominated | Breach::Estimable => {
            "a sum that its largest contributors dominate".to_owned()
        }
    }
}

/// Warns if the bounds on small counts were checked against less than the whole memory.
fn warning_of_scope(scope: Scope) -> Option<Finding> {
    let Scope::Newest { releases } = scope else {
        return None;
    };
    let others = if releases == 0 {
        "alone".to_owned()
    } else {
        format!("and the newest {}", text::counted(releases, "release"))
    };
    let problem = format!(
        "the table's memory is too large for a full check of the bounds on small counts, so they \
         were checked against this request {others}; subtraction was checked against all releases"
    );
    let hint = "a higher `max_steps` under `[exports]` lets more be checked";
    Some(Finding::warning(Check::Disclosure, problem).hint(hint))
}
