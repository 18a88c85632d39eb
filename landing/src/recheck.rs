//! Checking a delivery again from the vault: a quarantined one after a contract or a rule was
//! corrected or a file came late, and a rejected one when a reviewer reopens it.

use std::collections::BTreeMap;

use icelock_base::{Check, Digest, Error, FileDigest, Finding, Report, Result, text};
use icelock_ledger::{
    Entry, Event, Kind, Recorded, Request, RequestFilter, RequestId, State, Transaction,
    WithoutManifest,
};
use icelock_site::{LockName, durable};
use icelock_trust::encryption::inner_name;
use icelock_trust::safe_relative_name;

use crate::Landing;
use crate::admission::LIVE_STATES;
use crate::inbox::arrival::{Arrival, SeenFile};
use crate::inbox::folder::{Stamp, base_name, beside_manifest};

impl Landing<'_> {
    /// Puts a quarantined delivery back to `checking`. The next pass over the inbox checks it
    /// afresh.
    pub fn recheck(&self, id: RequestId) -> Result<()> {
        let _intake_lock = self.site.layout.lock(LockName::Intake)?;
        let request = self.ledger.read()?.request(id)?;

        if request.state != State::Quarantined {
            return Err(Error::refused(format!(
                "{id} is {}, and only a quarantined delivery can be checked again",
                request.state
            ))
            .hint("`icelock list --kind import --state quarantined` lists those"));
        }
        require_no_purge(&request)?;
        self.require_not_erased(id)?;
        let dossier = self.ledger.read()?.dossier(&request)?;
        let findings = self.ledger.read()?.findings(&dossier)?;
        if findings.iter().any(|finding| finding.needs_resend) {
            return Err(Error::refused(format!(
                "{id} cannot be checked again: its bag had a file that was not signed for"
            ))
            .hint("have the bag made anew, and sent again"));
        }
        let Some(arrival) = self.arrival_from_vault(&request)? else {
            if let Some(sent) = self.sent_files(&request)? {
                return self.put_back_in_inbox(&request, &sent);
            }
            return Err(Error::refused(format!(
                "{id} cannot be checked again: its signature or its manifest was not accepted, or \
                 its feed or signer has changed since"
            ))
            .hint("have it sent again, which makes a new request"));
        };

        self.ledger
            .write(|transaction| check_afresh(transaction, &request, &arrival))
    }

    fn require_not_erased(&self, id: RequestId) -> Result<()> {
        if self.ledger.read()?.were_originals_erased(id)? {
            return Err(Error::refused(format!(
                "{id} cannot be checked again: its files were deleted by an erasure, or with \
                 their table"
            ))
            .hint("have the rows that may stay sent in a new delivery"));
        }
        Ok(())
    }

    /// Puts a rejected delivery back to `checking` in a reviewer's name. The caller holds the
    /// intake lock, and has made sure that the reviewer may decide the request.
    pub fn reopen(&self, request: &Request, reviewer: &str, reason: &str) -> Result<()> {
        let id = request.id;
        require_no_purge(request)?;
        self.require_not_erased(id)?;
        let refuse = |cause: String| {
            Err(Error::refused(format!("{id} cannot be reopened: {cause}"))
                .hint("have it sent again"))
        };
        let Some(arrival) = self.arrival_from_vault(request)? else {
            return refuse("its feed or its signer has changed since".to_owned());
        };
        if request.lacks_originals {
            return refuse("the vault no longer has its files".to_owned());
        }
        if let (Some(feed), Some(sequence)) = (request.feed(), request.sequence()) {
            let same_number = self
                .ledger
                .read()?
                .requests(&RequestFilter::with_sequence(feed, sequence))?;
            if let Some(holder) = same_number
                .iter()
                .find(|other| LIVE_STATES.contains(&other.state))
            {
                let problem = format!(
                    "{id} cannot be reopened: {} has its sequence number now, and is {}",
                    holder.id, holder.state
                );
                return Err(Error::refused(problem)
                    .hint(format!("have {} rejected or retracted first", holder.id)));
            }
        }
        self.ledger.write(|transaction| {
            let reason = transaction.attach(Some(id), &reason)?;
            transaction
                .append(Entry::about(request, Event::Reconsidered { reason }).by(reviewer))?;
            transaction.record_intent(id, &arrival)
        })
    }

    /// Tells the reviewers of a delivery that it was rejected before, if it was.
    pub(crate) fn report_earlier_rejection(
        &self,
        request: &Request,
        report: &mut Report,
    ) -> Result<()> {
        let history = self.ledger.read()?.history(request.id)?;
        let is_reopening =
            |recorded: &&Recorded| matches!(recorded.entry.event, Event::Reconsidered { .. });
        if let Some(reopening) = history.iter().rfind(is_reopening) {
            let problem = format!(
                "this delivery was rejected, and {} has reopened it",
                text::or_blank(reopening.entry.actor.as_ref())
            );
            let finding = Finding::warning(Check::Sequence, problem)
                .hint("its history has the reasons for both");
            report.record_check(Check::Sequence, "reopened after a rejection", [finding]);
        }
        Ok(())
    }

    /// Puts the files of a delivery without a manifest back into the inbox, where they make a new
    /// request. That is the way to check one again whose sender or feed was not known.
    fn put_back_in_inbox(&self, request: &Request, sent: &WithoutManifest) -> Result<()> {
        let id = request.id;
        if request.lacks_originals {
            return Err(
                Error::refused(format!("the vault no longer has the files of {id}"))
                    .hint("have it sent again"),
            );
        }
        let name = request
            .manifest()
            .map(|manifest| manifest.name.as_str())
            .unwrap_or_default();

        // Content that was decrypted did not come by itself.
        let is_content = |file: &FileDigest| {
            let mut inner_names =
                std::iter::successors(inner_name(base_name(name)), |name| inner_name(name));
            inner_names.any(|inner| inner == file.name)
        };
        let mut drafts = Vec::new();
        for file in sent.files.iter().filter(|file| !is_content(file)) {
            let relative =
                safe_relative_name(&beside_manifest(name, &file.name)).map_err(Error::refused)?;
            let path = self.site.inbox.path.join(relative);
            if path.exists() {
                return Err(Error::refused(format!(
                    "{id} cannot go back into the inbox, which has another {}",
                    file.name
                ))
                .hint("run `icelock ingest` first"));
            }
            durable::create_folder(durable::parent(&path))?;
            let mut draft = durable::draft(durable::parent(&path))?;
            self.vault.copy_out(
                &file.digest,
                &mut draft,
                &self.monitor.task("fetching from the vault", file.bytes),
            )?;
            drafts.push((draft, path));
        }
        drafts
            .into_iter()
            .try_for_each(|(draft, path)| durable::publish(draft, &path))
    }

    /// Builds an arrival from those of a request's listed files that the vault has. Returns `None`
    /// if today's configuration would not have opened this request.
    pub(crate) fn arrival_from_vault(&self, request: &Request) -> Result<Option<Arrival>> {
        let Some(manifest) = request.manifest() else {
            return Ok(None);
        };
        let Some(delivery) = self.delivery_from_vault(request, &manifest.name, None)? else {
            return Ok(None);
        };

        // The signed digest says what the file is, so it does not matter which delivery brought it
        // to the vault.
        let mut arrival = Arrival::new(&manifest.name, None);
        for file in &delivery.authenticated.manifest().files {
            let Some(digest) = self.vault.digest_of(&file.checksum)? else {
                continue;
            };
            let Some(bytes) = self.vault.size(&digest)? else {
                continue;
            };
            let seen = SeenFile {
                stamp: Stamp::default(),
                digest,
                bytes,
                in_vault: true,
            };
            arrival
                .seen
                .insert(beside_manifest(&manifest.name, &file.name), seen);
        }
        Ok(Some(arrival))
    }

    /// Returns a feed's quarantined deliveries that are worth checking again.
    ///
    /// Attempts at the same delivery share a sequence number, or a manifest if they have no number.
    /// Only the last attempt counts, and only if no other attempt is on main or on its way there.
    pub fn backlog(&self, feed: &str) -> Result<Vec<RequestId>> {
        if !self.site.feeds.contains_key(feed) {
            return Err(
                Error::refused(format!("no feed {feed:?} is declared")).hint(text::suggest(
                    feed,
                    self.site.feeds.keys().map(String::as_str),
                )),
            );
        }

        let filter = RequestFilter {
            kind: Some(Kind::Import),
            channel: Some(feed.to_owned()),
            ..RequestFilter::default()
        };
        let mut attempts_by_delivery: BTreeMap<DeliveryKey, Vec<Request>> = BTreeMap::new();
        for request in self.ledger.read()?.requests(&filter)? {
            attempts_by_delivery
                .entry(DeliveryKey::of(&request))
                .or_default()
                .push(request);
        }

        let mut backlog = Vec::new();
        for attempts in attempts_by_delivery.values() {
            if attempts
                .iter()
                .any(|attempt| LIVE_STATES.contains(&attempt.state))
            {
                continue;
            }
            if let Some(last) = attempts
                .iter()
                .rfind(|attempt| attempt.state != State::Duplicate)
                && last.state == State::Quarantined
            {
                backlog.push(last.id);
            }
        }
        Ok(backlog)
    }
}

/// Puts a request back to `checking`, for the next pass to check it from the vault.
pub(crate) fn check_afresh(
    transaction: &mut Transaction<'_>,
    request: &Request,
    arrival: &Arrival,
) -> Result<()> {
    transaction.append(Entry::about(request, Event::Rechecked))?;
    transaction.record_intent(request.id, arrival)
}

fn require_no_purge(request: &Request) -> Result<()> {
    match request.concealed_by() {
        Some(purge) => Err(
            Error::refused(format!("{purge} asks to purge {}", request.id))
                .hint(format!("have {purge} decided first")),
        ),
        None => Ok(()),
    }
}

/// What all the attempts to send one delivery have in common. Deliveries without a number sort
/// first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum DeliveryKey {
    Manifest(Option<Digest>),
    Sequence(u64),
}

impl DeliveryKey {
    fn of(request: &Request) -> Self {
        match request.sequence() {
            Some(sequence) => Self::Sequence(sequence),
            None => Self::Manifest(request.manifest().map(|manifest| manifest.digest)),
        }
    }
}
