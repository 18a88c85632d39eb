use icelock_ops::doctor::{Diagnosis, Probe};

use super::findings::outcome_word;
use super::{columns, sections};

pub fn diagnosis(diagnosis: &Diagnosis) -> String {
    let lines = |probe: &Probe| {
        let hint = probe.hint.as_ref().map(|hint| [String::new(), String::new(), format!("hint: {hint}")]);
        [[outcome_word(probe.outcome).to_owned(), probe.name.to_owned(), probe.detail.clone()]].into_iter().chain(hint)
    };
    let openings = diagnosis
        .boundary
        .iter()
        .map(|opening| [opening.access.to_owned(), opening.place.clone(), opening.purpose.clone()]);
    let all = sections([
        ("Checks", columns("  ", diagnosis.checks.iter().flat_map(lines))),
        ("The boundary", columns("  ", openings)),
    ]);
    all.trim_start().to_owned()
}
