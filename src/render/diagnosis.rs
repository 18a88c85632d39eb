//! Renders the report of `doctor`: its checks, and the paths and endpoints that the site uses.

use icelock_ops::doctor::Diagnosis;

use super::findings::outcome_word;
use super::{columns, sections};

pub fn diagnosis(diagnosis: &Diagnosis) -> String {
    let mut check_rows = Vec::new();
    for probe in &diagnosis.checks {
        check_rows.push([
            outcome_word(probe.outcome).to_owned(),
            probe.name.to_owned(),
            probe.detail.clone(),
        ]);
        if let Some(hint) = &probe.hint {
            check_rows.push([String::new(), String::new(), format!("hint: {hint}")]);
        }
    }

    let boundary_rows = diagnosis.boundary.iter().map(|opening| {
        [
            opening.access.to_owned(),
            opening.place.clone(),
            opening.purpose.clone(),
        ]
    });

    let output = sections([
        ("Checks", columns("  ", check_rows)),
        ("The boundary", columns("  ", boundary_rows)),
    ]);
    output.trim_start().to_owned()
}
