//! Telling the reviewers what was withheld, and why.

use std::collections::BTreeMap;

use icelock_base::{Check, Finding, text};
use icelock_disclosure::Breach;

use super::{Fate, Remembered};
use crate::permit::Plan;

pub struct Explainer<'a> {
    plan: &'a Plan<'a>,
    memory: &'a [Remembered],
    /// For each cause, and for whole cells or single figures: how many.
    counts: BTreeMap<(u8, String, bool), u64>,
}

const MOST_WARNINGS: usize = 8;

impl<'a> Explainer<'a> {
    pub fn new(plan: &'a Plan<'a>, memory: &'a [Remembered]) -> Self {
        Self { plan, memory, counts: BTreeMap::new() }
    }

    /// Of one cell, if any of its figures is withheld.
    pub fn explain(&mut self, fates: &[Fate]) -> Option<String> {
        let (disclosure, mut reasons) = (&self.plan.file.disclosure, BTreeMap::<_, Vec<_>>::new());
        for (fate, metric) in fates.iter().zip(&self.plan.metrics) {
            let threshold = disclosure.rules.min_units;
            let (rank, cause, detail) = match fate {
                Fate::Leaves | Fate::Empty => continue,
                Fate::Fails(Breach::Few { units }) => (
                    0,
                    format!("fewer than {} contribute", disclosure.units(threshold)),
                    Some(format!("only {}", disclosure.units(*units))),
                ),
                Fate::FewValues(values) => (
                    0,
                    format!("fewer than {} are counted", text::counted(threshold, "distinct value")),
                    Some(format!("only {}", text::counted(*values, "distinct value"))),
                ),
                Fate::Fails(Breach::NearlyAll { others }) => (
                    1,
                    "the count takes in all, or nearly all, of its group".to_owned(),
                    Some(if *others == 0 {
                        "it counts all of its group".to_owned()
                    } else {
                        format!("it counts all but {others} of its group")
                    }),
                ),
                Fate::Fails(Breach::Dominated) => (1, "the largest contributors dominate".to_owned(), None),
                Fate::Fails(Breach::Estimable) => (1, "the largest contributor could be estimated".to_owned(), None),
                Fate::WouldReveal { with, breach } if with.is_empty() => {
                    (2, format!("with the other cells this would reveal {}", group(*breach)), None)
                }
                Fate::WouldReveal { with, breach } => {
                    let names = text::list(with.iter().map(|release| &self.memory[*release].name));
                    (2, format!("with {} this would reveal {}", text::clipped(&names), group(*breach)), None)
                }
            };
            reasons.entry((rank, cause, detail)).or_default().push(&metric.name);
        }
        let is_whole = fates.iter().all(|fate| !matches!(fate, Fate::Leaves));
        for ((rank, cause, _), metrics) in reasons.iter().take(if is_whole { 1 } else { usize::MAX }) {
            *self.counts.entry((*rank, cause.clone(), !is_whole)).or_default() +=
                if is_whole { 1 } else { metrics.len() as u64 };
        }
        let reasons = Vec::from_iter(
            reasons
                .into_iter()
                .map(|((_, cause, detail), metrics)| format!("{}: {}", text::list(metrics), detail.unwrap_or(cause))),
        );
        (!reasons.is_empty()).then(|| reasons.join("; "))
    }

    /// `exposed` is what the earlier releases give away by themselves.
    pub fn warnings(self, exposed: &[Breach]) -> Vec<Finding> {
        let rest: u64 = self.counts.values().skip(MOST_WARNINGS).sum();
        let withheld = self.counts.into_iter().take(MOST_WARNINGS).map(|((_, cause, is_single), count)| {
            format!("{} withheld: {cause}", text::counted(count, if is_single { "single figure" } else { "cell" }))
        });
        let more = (rest > 0).then(|| {
            format!("{} more withheld, for what they would reveal with other releases", text::thousands(rest))
        });
        let exposed = exposed.first().map(|first| {
            format!(
                "the earlier releases already give away {} that would now be protected, such as {}",
                text::counted(exposed.len(), "figure"),
                group(*first)
            )
        });
        withheld.chain(more).chain(exposed).map(|problem| Finding::warning(Check::Disclosure, problem)).collect()
    }
}

fn group(breach: Breach) -> String {
    match breach {
        Breach::Few { units: 0 } => "rows that are gone, or that have no unit".to_owned(),
        Breach::Few { units } => format!("a group of {units}"),
        Breach::NearlyAll { .. } => "a count that takes in all, or nearly all, of its group".to_owned(),
        Breach::Dominated | Breach::Estimable => "a sum that its largest contributors dominate".to_owned(),
    }
}
