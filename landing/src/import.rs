//! One delivery, from its manifest to a verdict.

use std::path::Path;

use icelock_ledger::{
    ContractRef, Entry, Event, ImportDossier, Inspected, Kind, Request, RequestFilter, RequestId, State,
};
use icelock_site::Feed;
use icelock_trust::{
    Check, Digest, FileDigest, Finding, PublicKey, Report, Result, SIGNATURE_SUFFIX, SIGNATURE_SUFFIXES, Task,
    random_hex,
};
use icelock_validators::{Inspector, RuleSet};

use crate::Landing;
use crate::admission::{Admission, Admitted, Authenticated, Unauthenticated};
use crate::arrival::Arrival;
use crate::content::Content;
use crate::folder::{Folder, Stamp, beside_manifest};
use crate::publish::StagedFiles;
use crate::seal::{Gathered, Gathering, Sealed, copy};
use crate::verdict::{Case, Verdict};

/// A manifest and its signature, as bytes.
pub struct Envelope {
    /// The manifest's name within its folder.
    pub name: String,
    pub manifest: Vec<u8>,
    pub signature: Option<Vec<u8>>,
    signature_suffix: &'static str,
    /// Of the two files. None where they come from the vault.
    pub stamps: Vec<Stamp>,
}

pub struct Delivery<'a> {
    pub envelope: Envelope,
    pub authenticated: Authenticated<'a>,
    /// The media that an interrupted `ingest DIR` was reading, as far as it can still be listed.
    pub other_folder: Option<Folder>,
}

/// What one pass sees around a delivery.
pub struct View<'a> {
    pub folder: &'a Folder,
    /// Nothing more will arrive.
    pub is_final: bool,
    /// Warnings about files beside it that no manifest lists.
    pub unlisted: Vec<Finding>,
}

impl Envelope {
    pub fn read(folder: &Folder, name: &str) -> Result<Option<Self>> {
        let Some((manifest, stamp)) = folder.read_small(name)? else { return Ok(None) };
        let is_there = |suffix: &&str| folder.entries.contains_key(&format!("{name}{suffix}"));
        let signature_suffix = SIGNATURE_SUFFIXES.into_iter().find(is_there).unwrap_or(SIGNATURE_SUFFIX);
        let (signature, signature_stamp) = folder.read_small(&format!("{name}{signature_suffix}"))?.unzip();
        Ok(Some(Self {
            name: name.to_owned(),
            manifest,
            signature,
            signature_suffix,
            stamps: [stamp].into_iter().chain(signature_stamp).collect(),
        }))
    }

    pub fn names(&self) -> [String; 2] {
        [self.name.clone(), format!("{}{}", self.name, self.signature_suffix)]
    }

    fn received(&self, key: Option<PublicKey>, sequence: Option<u64>, feed: Option<&Feed>, from_media: bool) -> Entry {
        let (manifest, signature) =
            (FileDigest::of(&self.name, &self.manifest), self.signature.as_ref().map(Digest::of));
        let label = feed.map(|feed| feed.label.to_string());
        let event = Event::Received { manifest, signature, key, sequence, label, from_media };
        Entry {
            feed: feed.map(|feed| feed.name.clone()),
            table: feed.map(|feed| feed.table.clone()),
            ..Entry::new(event)
        }
    }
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
            && (request.by.as_ref(), request.by_key) == (Some(&signer.name), Some(signer.key))
            && request.table.as_ref() == feed.map(|feed| &feed.table)
            && request.label == feed.map(|feed| feed.label.to_string())
    }
}

impl<'a> Landing<'a> {
    /// The request for a delivery: the one that is already waiting for its files, or a new one.
    pub(crate) fn receive(&self, delivery: &Delivery<'_>, media: Option<&Path>) -> Result<(Request, Arrival)> {
        let Delivery { envelope, authenticated, .. } = delivery;
        let filter = RequestFilter {
            state: Some(State::Checking),
            manifest: Some(authenticated.digest()),
            ..RequestFilter::default()
        };
        let waiting = self.ledger.read()?.requests(&filter)?.into_iter().find(|request| delivery.is_for(request));
        if let Some(request) = waiting {
            let known = self.ledger.read()?.intent::<Arrival>(request.id)?;
            let is_here = |known: &Arrival| {
                delivery.is_from_vault() || (known.media.as_deref() == media && known.manifest == envelope.name)
            };
            return Ok((request, self.keep(envelope, known.filter(is_here), media)?));
        }
        let arrival = self.keep(envelope, None, media)?;
        let (feed, signer) = (authenticated.feed(), authenticated.signer());
        let entry =
            envelope.received(Some(signer.key), authenticated.manifest().headers.sequence, feed, media.is_some());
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
        media: Option<&Path>,
    ) -> Result<(RequestId, Arrival)> {
        let arrival = self.keep(envelope, None, media)?;
        let mut case = Case::default();
        case.report.fail("the manifest and its signature", refusal.finding.in_file(&envelope.name));
        let entry = envelope.received(refusal.key, None, None, media.is_some());
        let entry = Entry { actor: refusal.signer.map(|signer| signer.name.clone()), ..entry };
        self.ledger.write(|transaction| {
            let request = transaction.open(Kind::Import, entry)?;
            transaction.intend(request.id, &arrival)?;
            self.record(transaction, &request, case, Verdict::Quarantined).map(|()| (request.id, arrival))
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
        let read = |digest: Option<Digest>| digest.map(|digest| self.vault.read(&digest)).transpose();
        let manifest = read(request.manifest.as_ref().map(|manifest| manifest.digest))?.unwrap_or_default();
        let envelope = Envelope {
            name: name.to_owned(),
            manifest,
            signature: read(request.signature)?,
            signature_suffix: SIGNATURE_SUFFIX,
            stamps: Vec::new(),
        };
        let authenticated = Authenticated::new(self.site, &envelope.manifest, envelope.signature.as_deref());
        let other_folder = media.map(|media| Folder::list(media).unwrap_or_default());
        let delivery = authenticated.ok().map(|authenticated| Delivery { envelope, authenticated, other_folder });
        Ok(delivery.filter(|delivery| delivery.is_for(request)))
    }

    /// Returns `false` while files are still arriving. A fault of ours leaves the request as it is, and says why.
    pub(crate) fn judge(
        &self,
        delivery: &Delivery<'_>,
        request: &Request,
        arrival: &mut Arrival,
        view: View<'_>,
        rules: &RuleSet,
    ) -> Result<bool> {
        let _ours = self.site.layout.lock(&request.id.to_string())?;
        let (before, View { folder, is_final, unlisted }) = (arrival.clone(), view);
        let judged =
            self.gather(&delivery.authenticated, folder, arrival, is_final).and_then(|gathering| match gathering {
                Gathering::Waiting(reason) if *arrival == before && request.blocked_on.as_ref() == Some(&reason) => {
                    Ok(false)
                }
                Gathering::Waiting(reason) => self.ledger.write(|transaction| {
                    transaction.intend(request.id, arrival)?;
                    transaction.block(request.id, &reason).map(|()| false)
                }),
                Gathering::Done(gathered) => {
                    self.ledger.write(|transaction| transaction.intend(request.id, arrival))?;
                    self.discard_staged(request.id)?;
                    let (case, verdict) =
                        self.examine(request.id, &delivery.authenticated, gathered, unlisted, rules)?;
                    self.ledger.write(|transaction| self.record(transaction, request, case, verdict)).map(|()| true)
                }
            });
        let discarded = self.discard_staged(request.id);
        self.ledger.explaining(request.id, judged.and_then(|judged| discarded.map(|()| judged)))
    }

    fn examine(
        &self,
        id: RequestId,
        delivery: &Authenticated<'_>,
        gathered: Gathered,
        unlisted: Vec<Finding>,
        rules: &RuleSet,
    ) -> Result<(Case, Verdict)> {
        let label = delivery.label().and_then(|label| self.site.labels.parse(&label).ok());
        let import = ImportDossier {
            label: label.map(|label| label.to_string()),
            files: gathered.files().to_vec(),
            ..ImportDossier::default()
        };
        let mut case = Case { import, ..Case::default() };
        let admission = delivery.admit(&mut self.ledger.read()?, &mut case.report)?;
        let verdict = match admission {
            Admission::Refused => Verdict::Quarantined,
            Admission::Duplicate(of) => Verdict::Duplicate(of),
            Admission::Admitted(admitted) => match gathered.seal(self.vault, unlisted, &mut case.report) {
                Some(sealed) => {
                    self.stage(id, &admitted, &sealed, delivery.manifest().headers.rows, rules, &mut case)?
                }
                None => Verdict::Quarantined,
            },
        };
        Ok((case, verdict))
    }

    fn stage(
        &self,
        id: RequestId,
        admitted: &Admitted<'_>,
        sealed: &Sealed,
        stated_rows: Option<u64>,
        rules: &RuleSet,
        case: &mut Case,
    ) -> Result<Verdict> {
        let plan = self.feeds.plan(&admitted.feed().name)?;
        let table = self.lakehouse.find_or_draft(&plan.table, &plan.design)?;
        let staged = StagedFiles { table: plan.table.clone(), folder: format!("{id}-{}", random_hex::<8>()?) };
        self.ledger.write(|transaction| transaction.intend(id, &staged))?;

        let content = Content {
            contract: &plan.contract,
            design: &plan.design,
            table: &table,
            knows_main: true,
            delivery: &id.to_string(),
            folder: &staged.folder,

            inspector: Inspector {
                rules: Some(rules),
                settings: &self.site.inspection,
                formats: &admitted.feed().formats,
                scratch: &self.site.layout.scratch(),
                monitor: self.monitor,
            },
            sql: &|| self.sql(),
        };
        let mut report = Report::default();
        let outcome = content.check(sealed.files(), stated_rows, &mut report, |_| Ok(()))?;
        let contract = &plan.contract;
        case.report.extend(report);
        case.inspected = Some(Inspected {
            scanner: RuleSet::scanner(),
            rules: rules.count,
            rules_digest: rules.digest,
            sandboxed: outcome.sandboxed,
        });
        case.import.rows = outcome.rows;
        case.import.contract = Some(ContractRef {
            file: contract.source.name.clone(),
            id: contract.id.clone(),
            version: contract.version.clone(),
            digest: contract.source.digest,
        });
        match outcome.checked {
            Some(checked) => {
                self.lakehouse.stage(&table, id, checked.written()).map(|staging| Verdict::Staged(staging.into()))
            }
            None => Ok(Verdict::Quarantined),
        }
    }

    /// Puts the manifest and its signature in the vault, unless `known` shows that they are there.
    fn keep(&self, envelope: &Envelope, known: Option<Arrival>, media: Option<&Path>) -> Result<Arrival> {
        let mut arrival = known.unwrap_or_else(|| Arrival {
            media: media.map(Path::to_owned),
            manifest: envelope.name.clone(),
            seen: Default::default(),
        });
        let contents = [Some(&envelope.manifest), envelope.signature.as_ref()].into_iter().flatten();
        for ((name, content), stamp) in envelope.names().into_iter().zip(contents).zip(&envelope.stamps) {
            if arrival.seen.get(&name).is_none_or(|seen| seen.stamp != *stamp) {
                arrival
                    .seen
                    .insert(name, copy(self.vault, &mut content.as_slice(), *stamp, |_| true, &Task::unwatched())?);
            }
        }
        Ok(arrival)
    }
}
