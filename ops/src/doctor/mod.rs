//! Checking whether a site is fit to run. Each part is tried by itself, so that one that is down
//! hides no other.

mod boundary;
mod machine;
mod servers;

use std::path::Path;

use chrono::TimeDelta;
use icelock_base::{Error, Monitor, Outcome, Result, clock, text};
use icelock_changes::policy;
use icelock_review::Gate;
use icelock_site::{Layout, Site};
use icelock_trust::{Role, VerifyingKey};
use serde::Serialize;
use tokio::runtime::Handle;

pub use self::boundary::BoundaryEntry;

/// How long before a CRL is out of date the administrator is warned.
const CRL_WARNING_DAYS: i64 = 7;

/// The result of checking a whole site.
#[derive(Debug, Default, Serialize)]
pub struct Diagnosis {
    pub checks: Vec<Probe>,
    /// The paths and endpoints that the site uses. The list is empty if the configuration cannot be
    /// read.
    pub boundary: Vec<BoundaryEntry>,
}

/// The result of checking one part of a site.
#[derive(Debug, Serialize)]
pub struct Probe {
    pub name: &'static str,
    pub outcome: Outcome,
    pub detail: String,
    pub hint: Option<String>,
}

/// The condition of a part that works. A check returns an `Err` for a part that does not.
enum Condition {
    /// All is well. The text describes the part.
    Sound(String),
    /// The part works, but the administrator is warned of something.
    Risky(Error),
}

impl Diagnosis {
    /// Checks every part of the site in `folder`.
    pub fn of(folder: &Path, runtime: &Handle, monitor: &Monitor) -> Self {
        let mut diagnosis = Self::default();
        let site = match load_site(folder) {
            Ok(site) => site,
            Err(error) => {
                diagnosis.record("configuration", Err(error));
                return diagnosis;
            }
        };
        diagnosis.boundary = boundary::list_boundary(&site);

        diagnosis.record("site key", machine::check_site_key(&site.layout));
        diagnosis.record("secrets", machine::check_secrets(&site));
        diagnosis.record("folders", machine::check_folders(&site));
        diagnosis.record("disk", machine::check_disk(&site));
        diagnosis.record("sandbox", machine::check_sandbox(&site, monitor));

        let do_servers_work = diagnosis.check_servers(&site, runtime, monitor);
        if do_servers_work {
            diagnosis.record(
                "configuration",
                check_configuration(folder, runtime, monitor),
            );
        } else {
            diagnosis.skip(
                "configuration",
                "it can be read, but holding it against the tables needs the above",
            );
        }
        diagnosis
    }

    pub fn has_failed(&self) -> bool {
        self.checks
            .iter()
            .any(|probe| probe.outcome == Outcome::Failed)
    }

    fn record(&mut self, name: &'static str, result: Result<Condition>) {
        let probe = match result {
            Ok(Condition::Sound(detail)) => Probe {
                name,
                outcome: Outcome::Passed,
                detail,
                hint: None,
            },
            Ok(Condition::Risky(risk)) => Probe {
                name,
                outcome: Outcome::Warned,
                detail: risk.message,
                hint: risk.hint,
            },
            Err(error) => Probe {
                name,
                outcome: Outcome::Failed,
                detail: error.message,
                hint: error.hint,
            },
        };
        self.checks.push(probe);
    }

    fn skip(&mut self, name: &'static str, reason: &str) {
        self.checks.push(Probe {
            name,
            outcome: Outcome::NotRun,
            detail: reason.to_owned(),
            hint: None,
        });
    }
}

/// Reads the configuration's files. Fails if a restore or a move is unfinished.
fn load_site(folder: &Path) -> Result<Site> {
    Gate::require_restored(folder)?;
    let layout = Layout::find(folder)?;
    layout.require_moved()?;
    Site::load(&layout)
}

/// Opens the site, and checks its configuration against the tables. This also sets the warehouse's
/// permissions.
fn check_configuration(folder: &Path, runtime: &Handle, monitor: &Monitor) -> Result<Condition> {
    let gate = Gate::open(folder, runtime, monitor.clone())?;
    gate.check_configuration()?;
    let site = gate.site();
    let rule_count = gate.rules()?.count;
    site.close_warehouse()?;
    site.share_warehouse()?;

    if let Some(refusal) = gate.unusable_metrics().into_iter().next() {
        return Ok(Condition::Risky(refusal));
    }
    if site.limited_by.is_some() {
        return Ok(risky(
            "part of it awaits review or was rejected, and is not in force",
            "`icelock list --kind change` shows which",
        ));
    }
    for person in site.people.values() {
        let due_at = person
            .verifying_keys
            .iter()
            .filter_map(VerifyingKey::crl_due_at)
            .min();
        if let Some(due_at) = due_at
            && due_at < clock::now() + TimeDelta::days(CRL_WARNING_DAYS)
        {
            let problem = format!(
                "the CRL for {} is out of date from {}, and their deliveries are then refused",
                person.name,
                text::time(due_at)
            );
            return Ok(risky(problem, "bring in the CA's newest CRL"));
        }
    }
    if depends_on_one_key(site) {
        return Ok(risky(
            "one key approves every edit, and could not be replaced if it were lost",
            "declare a second reviewer, or a spare key that is kept safe",
        ));
    }
    if rule_count == 0 {
        return Ok(risky(
            "it has no scan rule",
            "put a maintained YARA rule set in rules/",
        ));
    }

    Ok(Condition::Sound(text::list([
        text::counted(site.feeds.len(), "feed"),
        text::counted(site.destinations.len(), "destination"),
        text::counted(rule_count, "scan rule"),
    ])))
}

/// Returns whether edits are reviewed, and there is neither a second reviewer nor a spare key to
/// approve them.
fn depends_on_one_key(site: &Site) -> bool {
    let reviewers = site
        .people
        .values()
        .filter(|person| person.is(Role::Reviewer));
    let key_count: usize = reviewers.map(|person| person.keys.len()).sum();
    site.review.policy_changes && policy::able_reviewers(site) < 2 && key_count < 2
}

fn risky(problem: impl Into<String>, hint: impl Into<String>) -> Condition {
    Condition::Risky(Error::refused(problem).hint(hint))
}
