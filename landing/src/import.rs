//! One delivery, from its manifest to a verdict.

use std::path::Path;

use chrono::{DateTime, Utc};
use icelock_ledger::{Entry, Kind, Media, Request, RequestId, State};
use icelock_trust::{Check, Digest, ErrorKind, Finding, Listed, Result, Task};
use icelock_validators::RuleSet;

use crate::Landing;
use crate::admission::{Authenticated, Unauthenticated};
use crate::archived::Archive;
use crate::arrival::Arrival;
use crate::envelope::Envelope;
use crate::folder::{Folder, beside_manifest};
use crate::seal::{Gathering, copy};
use crate::verdict::{Case, Verdict};

pub struct Delivery<'a> {
    pub envelope: Envelope,
    pub authenticated: Authenticated<'a>,
    /// What came out of its archive, or the media that an interrupted `ingest DIR` was reading.
    pub other_folder: Option<Folder>,
    pub archive: Option<Archive>,
}

/// What one pass sees around a delivery.
pub struct View<'a> {
    pub folder: &'a Folder,
    /// Nothing more will arrive.
    pub is_final: bool,
    /// Warnings about files beside it that no manifest lists.
    pub unlisted: Vec<Finding>,
}

impl Delivery<'_> {
    /// The files that it claims in the folder of this pass.
    pub fn names(&self) -> Vec<String> {
        let listed =
            self.authenticated.manifest().files.iter().map(|file| beside_manifest(&self.envelope.name, &file.name));
        let envelope = self.envelope.names().into_iter().take(if self.is_from_vault() { 0 } else { 2 });
        listed.chain(envelope).filter(|_| self.other_folder.is_none()).collect()
    }

    pub fn is_from_vault(&self) -> bool {
        self.envelope.stamps.is_empty()
    }

    /// Whether a request was opened for this manifest, by this signer, under a feed as it is declared today.
    pub fn is_for(&self, request: &Request) -> bool {
        let (feed, signer) = (self.authenticated.feed(), self.authenticated.signer());
        request.manifest.as_ref().is_some_and(|manifest| manifest.digest == self.authenticated.digest())
            && (request.by.as_ref(), request.by_key) == (Some(&signer.name), Some(self.authenticated.key()))
            && request.table.as_ref() == feed.map(|feed| &feed.table)
            && request.label == feed.map(|feed| feed.label.to_string())
    }
}

impl<'a> Landing<'a> {
    /// What is known of a delivery's files now. `None` if its request has been judged meanwhile.
    pub(crate) fn resume(
        &self,
        delivery: &Delivery<'_>,
        id: RequestId,
        media: Option<&Path>,
    ) -> Result<Option<(Request, Arrival)>> {
        let (request, known) =
            self.ledger.read().and_then(|mut session| Ok((session.request(id)?, session.intent::<Arrival>(id)?)))?;
        if request.state != State::Checking {
            return Ok(None);
        }
        let is_here = |known: &Arrival| {
            delivery.is_from_vault() || (known.media.as_deref() == media && known.manifest == delivery.envelope.name)
        };
        Ok(Some((request, self.keep(&delivery.envelope, known.filter(is_here), media)?)))
    }

    /// Opens a request for a delivery that has none.
    pub(crate) fn receive(
        &self,
        delivery: &Delivery<'_>,
        media: Option<&Path>,
        described: Option<&Media>,
    ) -> Result<(Request, Arrival)> {
        let Delivery { envelope, authenticated, .. } = delivery;
        let arrival = self.keep(envelope, None, media)?;
        // A bag cannot be read again from the vault without these.
        for (checksum, content) in authenticated.tags() {
            self.vault.copy_in(content.as_slice(), checksum.is_sha512(), &Task::unwatched())?.keep()?;
        }
        let (feed, signer) = (authenticated.feed(), authenticated.signer());
        let entry = envelope.received(
            Some(authenticated.key()),
            authenticated.manifest().headers.sequence,
            feed,
            authenticated.label_beyond_feed(),
            described,
        );
        let request = self.ledger.write(|transaction| {
            let request = transaction.open(Kind::Import, entry.by(&signer.name))?;
            transaction.intend(request.id, &arrival).map(|()| request)
        })?;
        Ok((request, arrival))
    }

    pub(crate) fn refuse_unauthenticated(
        &self,
        envelope: &Envelope,
        refusal: Unauthenticated<'_>,
        archive: Option<&Archive>,
        media: Option<&Path>,
        described: Option<&Media>,
    ) -> Result<RequestId> {
        let mut arrival = self.keep(envelope, None, media)?;
        arrival.came_in(archive);
        let mut case = Case::default();
        case.import.files.extend(arrival.kept_archive());
        case.report.fail("the manifest and its signature", refusal.finding.in_file(&envelope.name));
        let entry =
            envelope.received(refusal.key, None, None, Some(self.site.highest_feed_label().to_string()), described);
        let entry = Entry { actor: refusal.signer.map(|signer| signer.name.clone()), ..entry };
        self.ledger.write(|transaction| {
            let request = transaction.open(Kind::Import, entry)?;
            transaction.intend(request.id, &arrival)?;
            self.record(transaction, &request, case, Verdict::Quarantined).map(|()| request.id)
        })
    }

    /// A waiting request's delivery, from the vault. If another manifest has taken its name, or today's configuration
    /// would not have opened this request for it, the request is closed, and this is `None`.
    pub(crate) fn revive(
        &self,
        request: &Request,
        arrival: &Arrival,
        is_replaced: bool,
    ) -> Result<Option<Delivery<'a>>> {
        let (check, problem) = match self.delivery_from_vault(request, &arrival.manifest, arrival.media.as_deref())? {
            Some(delivery) if !is_replaced => return Ok(Some(delivery)),
            Some(_) => (Check::Checksum, "another manifest took this one's name before its files had arrived"),
            None => (
                Check::Signature,
                "the feed or its signer was changed in the configuration while this delivery was arriving",
            ),
        };
        let finding =
            Finding::error(check, problem).hint("what is now in the inbox is checked afresh, as a new request");
        let mut case = Case::default();
        case.report.fail("the manifest and its signature", finding.in_file(&arrival.manifest));
        self.ledger.write(|transaction| {
            transaction.fulfil::<Arrival>(request.id)?;
            self.record(transaction, request, case, Verdict::Quarantined).map(|()| None)
        })
    }

    /// `None` unless today's configuration accepts its signature, for the same signer and feed as then.
    pub(crate) fn delivery_from_vault(
        &self,
        request: &Request,
        name: &str,
        media: Option<&Path>,
    ) -> Result<Option<Delivery<'a>>> {
        for digest in request.manifest.iter().map(|manifest| manifest.digest).chain(request.signature) {
            let is_lost = self.vault.damage(&digest, &Task::unwatched())?.is_some();
            if is_lost && self.ledger.read()?.originals()?.holders(&digest).next().is_none() {
                // A repair has given it up.
                return Ok(None);
            }
        }
        let read = |digest: Option<Digest>| digest.map(|digest| self.vault.read(&digest)).transpose();
        let manifest = read(request.manifest.as_ref().map(|manifest| manifest.digest))?.unwrap_or_default();
        let envelope = Envelope::from_vault(name, manifest, read(request.signature)?);
        let authenticated = self.authenticate(&envelope, request.created_at, |tag| {
            self.vault.digest_of(&tag.checksum)?.map_or(Ok(None), |digest| self.vault.find(&digest))
        })?;
        let other_folder = media.map(|media| Folder::list(media).unwrap_or_default());
        let delivery =
            authenticated.ok().map(|authenticated| Delivery { envelope, authenticated, other_folder, archive: None });
        Ok(delivery.filter(|delivery| delivery.is_for(request)))
    }

    /// A tag file that cannot be fetched is a fault of ours, and must not pass for one that is missing.
    pub(crate) fn authenticate(
        &self,
        envelope: &Envelope,
        received_at: DateTime<Utc>,
        fetch: impl Fn(&Listed) -> Result<Option<Vec<u8>>>,
    ) -> Result<Result<Authenticated<'a>, Box<Unauthenticated<'a>>>> {
        let mut fault = None;
        let outcome = Authenticated::new(self.site, envelope, received_at, &mut |tag| {
            fetch(tag).map_err(|error| fault = Some(error)).ok()?
        });
        fault.map_or(Ok(outcome), Err)
    }

    /// Returns `false` while files are still arriving. A fault of ours leaves the request as it is, and says why.
    /// The caller holds the request's lock.
    pub(crate) fn judge(
        &self,
        delivery: &Delivery<'_>,
        request: &Request,
        arrival: &mut Arrival,
        view: View<'_>,
        rules: &RuleSet,
    ) -> Result<bool> {
        let (before, View { folder, is_final, unlisted }) = (arrival.clone(), view);
        arrival.came_in(delivery.archive.as_ref());
        let gathered = self.gather(&delivery.authenticated, folder, arrival, is_final).and_then(|gathering| {
            match (gathering, &request.table) {
                // Only once the vault has the files, since media may be gone by the next pass.
                (Gathering::Done(gathered), Some(table)) => {
                    if *arrival != before {
                        self.ledger.write(|transaction| transaction.intend(request.id, arrival))?;
                    }
                    let reason = match self.lakehouse.require_accounted(table, self.ledger) {
                        Err(damage) if damage.kind == ErrorKind::Refused => {
                            Some(format!("waiting for `icelock table repair {table}`: {damage}"))
                        }
                        checked => checked.and_then(|()| self.awaited(table))?,
                    };
                    Ok(reason.map_or(Gathering::Done(gathered), Gathering::Waiting))
                }
                (other, _) => Ok(other),
            }
        });
        let judged = gathered.and_then(|gathering| match gathering {
            Gathering::Waiting(reason) if *arrival == before && request.blocked_on.as_ref() == Some(&reason) => {
                Ok(false)
            }
            Gathering::Waiting(reason) => self.ledger.write(|transaction| {
                transaction.intend(request.id, arrival)?;
                transaction.block(request.id, &reason).map(|()| false)
            }),
            Gathering::Done(gathered) => {
                if request.table.is_none() {
                    self.ledger.write(|transaction| transaction.intend(request.id, arrival))?;
                }
                self.discard_staged(request.id)?;
                let (case, verdict) = self.examine(request, &delivery.authenticated, gathered, unlisted, rules)?;
                let original =
                    if let Verdict::Duplicate(of) = verdict { Some(self.ledger.read()?.request(of)?) } else { None };
                if original.is_none_or(|original| original.state != State::Purged) {
                    self.ledger.write(|transaction| self.record(transaction, request, case, verdict))?;
                    return Ok(true);
                }
                // A spill that is sent again must not come back into the vault.
                let files = self.needed_only_by(request, case.import.files.iter().map(|file| file.digest).collect())?;
                self.ledger.write(|transaction| {
                    self.record(transaction, request, case, verdict)?;
                    crate::erase::begin_erasing(transaction, request, files)
                })?;
                self.finish_erasing()?;
                Ok(true)
            }
        });
        // A REST commit that got no answer may still land, so its files wait for the next pass.
        let discarded =
            if judged.is_err() && self.lakehouse.is_rest() { Ok(()) } else { self.discard_staged(request.id) };
        self.ledger.explaining(request.id, judged.and_then(|judged| discarded.map(|()| judged)))
    }

    /// Puts the manifest and its signature in the vault, unless `known` shows that they are there.
    fn keep(&self, envelope: &Envelope, known: Option<Arrival>, media: Option<&Path>) -> Result<Arrival> {
        let mut arrival = known.unwrap_or_else(|| Arrival {
            media: media.map(Path::to_owned),
            manifest: envelope.name.clone(),
            ..Arrival::default()
        });
        let contents = [Some(&envelope.manifest), envelope.signature.as_ref()].into_iter().flatten();
        for ((name, content), stamp) in envelope.names().into_iter().zip(contents).zip(&envelope.stamps) {
            if arrival.seen.get(&name).is_none_or(|seen| seen.stamp != *stamp) {
                arrival
                    .seen
                    .insert(name, copy(self.vault, content.as_slice(), *stamp, None, || true, &Task::unwatched())?);
            }
        }
        Ok(arrival)
    }
}
