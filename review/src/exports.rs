//! Asking for an export, and the ways in which one ends without a decision.

use chrono::{DateTime, TimeDelta, Utc};
use icelock_exporter::{Ask, MetricView};
use icelock_ledger::{Entry, Event, Kind, Request, RequestFilter, RequestId, State};
use icelock_site::{Clock, TableName};
use icelock_trust::{Error, ErrorKind, Result, Role, text};
use icelock_validators::RuleSet;

use crate::{Caller, Gate, Sending, Viewer};

impl Gate {
    pub fn metrics(&self, viewer: Viewer<'_>) -> Result<Vec<MetricView>> {
        self.exporter().catalogue(&|label| viewer.sees_metrics() && viewer.covers(self.site(), label))
    }

    pub fn metric(&self, viewer: Viewer<'_>, name: &str) -> Result<MetricView> {
        match self.exporter().describe(name, &|label| viewer.sees_metrics() && viewer.covers(self.site(), label)) {
            Err(error) if error.kind == ErrorKind::Refused => {
                self.refuse(viewer, "metrics show", Error { kind: ErrorKind::Unknown, ..error })
            }
            described => described,
        }
    }

    /// One that is not allowed makes no request, only a denial on the ledger.
    pub fn export(&self, caller: &Caller<'_>, ask: &Ask) -> Result<RequestId> {
        let (rules, exporter, person) = (self.begin_export(&ask.purpose)?, self.exporter(), caller.person);
        let metrics = ask.query.metrics.iter().map(|metric| text::clipped(metric)).collect();
        let frozen = match person.is(Role::Analyst) {
            true => exporter
                .permit(person, &ask.query, Some(&ask.destination))
                .and_then(|permitted| exporter.freeze(&permitted, ask, caller.sign_in.key(), rules)),
            false => Err(Error::refused(format!("{} does not have the role analyst", person.name))
                .hint("have an analyst ask for the export")),
        };
        self.logging_denial("export", person, frozen, |entry| Entry { metrics, ..entry })
    }

    /// Whoever asks must be cleared for every column, and two others must approve.
    pub fn export_table(&self, caller: &Caller<'_>, table: &TableName, sending: &Sending) -> Result<RequestId> {
        let (rules, person) = (self.begin_export(&sending.purpose)?, caller.person);
        let is_cleared = self.site().feeds_of(table).any(|feed| person.clearance.covers(&feed.label));
        let frozen = match (is_cleared, [Role::Analyst, Role::Auditor].into_iter().any(|role| person.is(role))) {
            (_, false) => Err(Error::refused(format!("{} is neither an analyst nor an auditor", person.name))
                .hint("have one of them ask")),
            (false, _) => Err(Error::unknown(format!("there is no table {table} that you may see"))
                .hint("name a feed's table within your clearance")),
            _ => self.exporter().freeze_table(
                table,
                (person, caller.sign_in.key()),
                &sending.destination,
                &sending.purpose,
                rules,
            ),
        };
        self.logging_denial("table export", person, frozen, |entry| Entry { table: Some(table.clone()), ..entry })
    }

    pub fn withdraw(&self, caller: &Caller<'_>, id: RequestId) -> Result<()> {
        self.begin_writing()?;
        self.finish_unfinished(|_| false)?;
        let (request, person) = (self.visible(caller.viewer(), id, "withdraw")?, caller.person);
        let withdrawn = self.ledger.write(|transaction| match transaction.request(id)? {
            request if id.kind == Kind::Import || !request.is_by(person) => {
                Err(Error::refused(format!("{id} is not an export or a change that {} asked for", person.name))
                    .hint("a reviewer can reject it"))
            }
            request if request.state != State::Pending => {
                Err(Error::refused(format!("{id} is {}, and only a pending request can be withdrawn", request.state))
                    .hint(format!("see `icelock show {id}`")))
            }
            request => {
                self.give_up_change(transaction, &request)?;
                transaction.append(Entry::about(&request, Event::Withdrawn).by(&person.name))
            }
        });
        self.logging_denial("withdraw", person, withdrawn, |entry| Entry::about(&request, entry.event).by(&person.name))
    }

    pub(crate) fn begin_export(&self, purpose: &str) -> Result<&RuleSet> {
        if purpose.trim().is_empty() {
            return Err(Error::invalid("an export needs a purpose").hint("say with --purpose what it is for"));
        }
        let rules = self.configuration.rules()?;
        self.begin_writing()?;
        self.finish_unfinished(|_| false).map(|_| rules)
    }

    /// When a pending export stops waiting for its reviewers.
    pub(crate) fn expiry(&self, request: &Request) -> Option<DateTime<Utc>> {
        let destination =
            self.site().destinations.get(request.destination.as_ref().filter(|_| request.state == State::Pending)?)?;
        request.created_at.checked_add_signed(TimeDelta::from_std(destination.expires_after).ok()?)
    }

    pub(crate) fn expire_exports(&self) -> Result<()> {
        let pending =
            RequestFilter { state: Some(State::Pending), kind: Some(Kind::Export), ..RequestFilter::default() };
        let now = Clock::of(&self.site().layout).read()?.certain();
        let is_due = |request: &Request| self.expiry(request).is_some_and(|expiry| expiry <= now);
        let due = Vec::from_iter(self.ledger.read()?.requests(&pending)?.into_iter().filter(is_due));
        due.iter().try_for_each(|request| {
            self.ledger.write(|transaction| match transaction.request(request.id)? {
                request if is_due(&request) => transaction.append(Entry::about(&request, Event::Expired)),
                _ => Ok(()),
            })
        })
    }
}
