//! The part of an audit report that shows who held which role, and when.

use chrono::{DateTime, Utc};
use icelock_base::Result;
use icelock_base::text::{self, or_blank};
use icelock_exporter::Sheet;
use icelock_ledger::{Event, EventKind, Policy, Recorded, Search, Session};

use crate::period::Period;

/// One role that a version of the configuration gives to one person.
#[derive(PartialEq)]
struct Grant {
    person: String,
    role: String,
    clearance: String,
    /// The dates of a temporary role.
    term: Option<Term>,
}

#[derive(Clone, Copy, PartialEq)]
struct Term {
    from: Option<DateTime<Utc>>,
    until: DateTime<Utc>,
}

/// An unbroken stretch of time in which the configuration had a grant.
struct Tenure {
    grant: Grant,
    began: DateTime<Utc>,
    ended: Option<DateTime<Utc>>,
}

/// Lists each role that someone held in the period. A version of the configuration counts from when
/// it was first used. An empty `until` means that the role was still held at the end of the period.
pub(super) fn roles_sheet(session: &mut Session<'_>, period: &Period) -> Result<Sheet> {
    let search = Search {
        event: Some(EventKind::Configured),
        until: period.until,
        ..Search::default()
    };
    let mut tenures = tenures(session.search(&search)?);
    tenures.sort_by(|a, b| a.sort_key().cmp(&b.sort_key()));

    let rows = tenures
        .into_iter()
        .filter(|tenure| tenure.overlaps(period))
        .map(Tenure::into_row);
    Ok(Sheet::new(
        ["person", "role", "clearance", "lent", "from", "until"],
        rows,
    ))
}

/// Follows each grant through the versions of the configuration, which must be given oldest first.
fn tenures(configured: Vec<Recorded>) -> Vec<Tenure> {
    let mut tenures = Vec::<Tenure>::new();
    for Recorded { time, entry, .. } in configured {
        let Event::Configured { policy, .. } = entry.event else {
            continue;
        };

        let mut new_grants = grants(&policy);
        for tenure in tenures.iter_mut().filter(|tenure| tenure.ended.is_none()) {
            if let Some(index) = new_grants.iter().position(|grant| *grant == tenure.grant) {
                new_grants.remove(index);
            } else {
                tenure.ended = Some(time);
            }
        }
        tenures.extend(new_grants.into_iter().map(|grant| Tenure {
            grant,
            began: time,
            ended: None,
        }));
    }
    tenures
}

fn grants(policy: &Policy) -> Vec<Grant> {
    let mut grants = Vec::new();
    for (name, person) in &policy.people {
        let grant = |role: String, term: Option<Term>| Grant {
            person: name.clone(),
            role,
            clearance: person.clearance.clone(),
            term,
        };
        for role in &person.roles {
            grants.push(grant(role.to_string(), None));
        }
        for lent in &person.lent {
            grants.push(grant(
                lent.role.to_string(),
                Some(Term {
                    from: lent.from,
                    until: lent.until,
                }),
            ));
        }
    }
    grants
}

impl Tenure {
    fn sort_key(&self) -> (&str, &str, &str, DateTime<Utc>) {
        (
            self.grant.person.as_str(),
            self.grant.role.as_str(),
            self.grant.clearance.as_str(),
            self.began,
        )
    }

    /// Returns when the person began to hold the role. A temporary role may begin after it is
    /// configured.
    fn start(&self) -> DateTime<Utc> {
        match self.grant.term {
            Some(Term {
                from: Some(from), ..
            }) => from.max(self.began),
            _ => self.began,
        }
    }

    /// Returns when the person stopped holding the role, or will stop. A temporary role may end
    /// while it is configured.
    fn end(&self) -> Option<DateTime<Utc>> {
        let Some(term) = self.grant.term else {
            return self.ended;
        };
        match self.ended {
            Some(ended) => Some(ended.min(term.until)),
            None => Some(term.until),
        }
    }

    /// Returns whether the person held the role at any time in the period.
    fn overlaps(&self, period: &Period) -> bool {
        let start = self.start();
        if let Some(end) = self.end() {
            let was_never_held = end <= start;
            let ended_before_period = period.since.is_some_and(|since| end <= since);
            if was_never_held || ended_before_period {
                return false;
            }
        }
        period.until.is_none_or(|until| start < until)
    }

    fn into_row(self) -> [String; 6] {
        let from = text::time(self.start());
        let until = or_blank(self.end().map(text::time));
        let lent = if self.grant.term.is_some() { "yes" } else { "" };
        [
            self.grant.person,
            self.grant.role,
            self.grant.clearance,
            lent.to_owned(),
            from,
            until,
        ]
    }
}
