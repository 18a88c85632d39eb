//! Whether a site is fit to run. Each part is tried by itself, so that one that is down hides no other.

mod boundary;
mod machine;
mod servers;

use std::path::Path;

use icelock_base::{Error, Monitor, Outcome, Result, text};
use icelock_changes::policy;
use icelock_review::Gate;
use icelock_site::{Layout, Site};
use icelock_trust::Role;
use serde::Serialize;
use tokio::runtime::Handle;

pub use self::boundary::Opening;

#[derive(Debug, Default, Serialize)]
pub struct Diagnosis {
    pub checks: Vec<Probe>,
    /// Empty if the configuration cannot be read.
    pub boundary: Vec<Opening>,
}

#[derive(Debug, Serialize)]
pub struct Probe {
    pub name: &'static str,
    pub outcome: Outcome,
    pub detail: String,
    pub hint: Option<String>,
}

/// What a part that works has to say.
enum Found {
    Sound(String),
    Risky(Error),
}

impl Diagnosis {
    pub fn of(folder: &Path, runtime: &Handle, monitor: &Monitor) -> Self {
        let mut diagnosis = Self::default();
        let loaded = Gate::require_restored(folder).and_then(|()| Layout::find(folder)).and_then(|layout| {
            layout.require_moved()?;
            Site::load(&layout)
        });
        let site = match loaded {
            Ok(site) => site,
            Err(error) => {
                diagnosis.note("configuration", Err(error));
                return diagnosis;
            }
        };
        diagnosis.boundary = boundary::of(&site);
        diagnosis.note("site key", machine::site_key(&site.layout));
        diagnosis.note("secrets", machine::secrets(&site));
        diagnosis.note("folders", machine::folders(&site));
        diagnosis.note("disk", machine::disk(&site));
        diagnosis.note("sandbox", machine::sandbox(&site, monitor));
        if diagnosis.examine_servers(&site, runtime, monitor) {
            let checked = Gate::open(folder, runtime, monitor.clone())
                .and_then(|gate| gate.check_configuration().and_then(|()| configuration(&gate)));
            diagnosis.note("configuration", checked);
        } else {
            diagnosis.skip("configuration", "it can be read, but holding it against the tables needs the above");
        }
        diagnosis
    }

    pub fn has_failed(&self) -> bool {
        self.checks.iter().any(|probe| probe.outcome == Outcome::Failed)
    }

    /// Returns whether it works.
    fn note(&mut self, name: &'static str, found: Result<Found>) -> bool {
        let (outcome, detail, hint) = match found {
            Ok(Found::Sound(detail)) => (Outcome::Passed, detail, None),
            Ok(Found::Risky(risk)) => (Outcome::Warned, risk.message, risk.hint),
            Err(error) => (Outcome::Failed, error.message, error.hint),
        };
        self.checks.push(Probe { name, outcome, detail, hint });
        outcome != Outcome::Failed
    }

    fn skip(&mut self, name: &'static str, why: &str) {
        self.checks.push(Probe { name, outcome: Outcome::NotRun, detail: why.to_owned(), hint: None });
    }
}

fn configuration(gate: &Gate) -> Result<Found> {
    let (site, rules) = (gate.site(), gate.configuration().rules()?.count);
    site.close_warehouse().and_then(|()| site.share_warehouse())?;
    if let Some(refusal) = gate.unusable_metrics().into_iter().next() {
        return Ok(Found::Risky(refusal));
    }
    let keys = site.people.values().filter(|person| person.is(Role::Reviewer)).flat_map(|person| &person.keys);
    let has_no_spare = site.review.policy_changes && policy::able_reviewers(site) < 2 && keys.count() < 2;
    Ok(match site.limited_by {
        Some(_) => risky(
            "part of it awaits review or was rejected, and is not in force",
            "`icelock list --kind change` shows which",
        ),
        None if has_no_spare => risky(
            "one key approves every edit, and could not be replaced if it were lost",
            "declare a second reviewer, or a spare key that is kept safe",
        ),
        None if rules == 0 => risky("it has no scan rule", "put a maintained YARA rule set in rules/"),
        None => Found::Sound(text::list(
            [(site.feeds.len(), "feed"), (site.destinations.len(), "destination"), (rules, "scan rule")]
                .map(|(count, noun)| text::counted(count, noun)),
        )),
    })
}

fn risky(problem: impl Into<String>, hint: impl Into<String>) -> Found {
    Found::Risky(Error::refused(problem).hint(hint))
}
