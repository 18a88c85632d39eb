//! The checks that need only the manifest: signature, sequence and label.

use chrono::{DateTime, Utc};
use icelock_base::{Check, Digest, Finding, Report, Result, text};
use icelock_ledger::{Kind, Request, RequestFilter, RequestId, Session, State};
use icelock_site::{Feed, Site};
use icelock_trust::{Checksum, ListedFile, Manifest, Person, PublicKey, Role, SignatureFault, Signed};

use crate::inbox::envelope::{Envelope, FetchTag};

pub const HOW_TO_SIGN: &str =
    "sign the manifest with `ssh-keygen -Y sign -n file -f KEY`, or use `icelock pack`, and send the delivery again";
/// The states in which a delivery holds its sequence number.
pub const HOLDING: [State; 3] = [State::Pending, State::Approved, State::Published];

/// A manifest that one of the site's signers signed, and that could be read.
pub struct Authenticated<'a> {
    signer: &'a Person,
    key: PublicKey,
    tags: Vec<(Checksum, Vec<u8>)>,
    manifest: Manifest,
    digest: Digest,
    site: &'a Site,
}

pub struct Unauthenticated<'a> {
    pub finding: Finding,
    pub key: Option<PublicKey>,
    pub signer: Option<&'a Person>,
    /// Otherwise the manifest or its signature may still be arriving.
    pub is_final: bool,
}

/// A delivery whose signer, sequence number and label its feed accepts.
pub struct Admitted<'a> {
    feed: &'a Feed,
    stated_rows: Option<u64>,
}

pub enum Admission<'a> {
    Admitted(Admitted<'a>),
    Duplicate(RequestId),
    Refused,
}

impl<'a> Authenticated<'a> {
    /// `at` is when it was received, at which time its key must have been valid.
    pub fn new(
        site: &'a Site,
        envelope: &Envelope,
        at: DateTime<Utc>,
        fetch: FetchTag<'_>,
    ) -> Result<Self, Box<Unauthenticated<'a>>> {
        let (signed, signer) = Self::signer_of(site, envelope, at)?;
        let (key, mut tags) = (*signed.key(), Vec::new());
        let mut remembering =
            |tag: &ListedFile| fetch(tag).inspect(|content| tags.push((tag.checksum, content.clone())));
        let manifest = envelope.open(&signed, &mut remembering).map_err(|unread| {
            Box::new(Unauthenticated {
                finding: unread.finding,
                key: Some(key),
                signer: Some(signer),
                is_final: unread.is_final,
            })
        })?;
        Ok(Self { signer, key, manifest, tags, digest: Digest::of(&envelope.manifest), site })
    }

    /// The signature alone, before anything that it covers is read.
    pub fn signer_of(
        site: &'a Site,
        envelope: &Envelope,
        at: DateTime<Utc>,
    ) -> Result<(Signed, &'a Person), Box<Unauthenticated<'a>>> {
        let unsigned = |problem: String, is_final| {
            let finding = Finding::error(Check::Signature, problem).hint(HOW_TO_SIGN);
            Box::new(Unauthenticated { finding, key: None, signer: None, is_final })
        };
        let signature = envelope
            .signature
            .as_ref()
            .ok_or_else(|| unsigned("the manifest has no signature: its .sig file is missing".into(), false))?;
        let signed = Signed::verify_manifest(envelope.manifest.clone(), signature, site.keys()).map_err(|fault| {
            unsigned(
                format!("the manifest's signature {fault}"),
                matches!(fault, SignatureFault::Algorithm(_) | SignatureFault::Namespace { .. }),
            )
        })?;
        let holder = site.holder_of(signed.key());
        let refuse =
            |finding| Box::new(Unauthenticated { finding, key: Some(*signed.key()), signer: holder, is_final: true });
        let Some(signer) = holder else {
            let problem = format!("the manifest is signed by an unknown key, {}", signed.key().fingerprint());
            let hint = "sign with a key that is declared for this feed, or have this one added under [people] and to the feed's signers";
            return Err(refuse(Finding::error(Check::Signature, problem).hint(hint)));
        };
        if !site.feeds.values().any(|feed| feed.signers.contains(&signer.name)) {
            let problem = format!("the manifest is signed by {}, who is not a signer of any feed", signer.name);
            return Err(refuse(
                Finding::error(Check::Signature, problem).hint("have one of the feed's signers sign it"),
            ));
        }
        if !signer.was(Role::Operator, at) {
            let problem =
                format!("the manifest is signed by {}, who did not have the role operator when it came", signer.name);
            let hint = "have another of the feed's signers sign it, or have the role lent again";
            return Err(refuse(Finding::error(Check::Signature, problem).hint(hint)));
        }
        if let Some(objection) = signer.find_key(signed.key()).and_then(|held| held.objection(at)) {
            let problem = format!("the manifest is signed with a key of {} that {objection}", signer.name);
            return Err(refuse(
                Finding::error(Check::Signature, problem).hint("sign it with a valid key, and send it again"),
            ));
        }
        Ok((signed, signer))
    }

    pub fn key(&self) -> PublicKey {
        self.key
    }

    /// The tag files that were read, if it is a bag.
    pub fn tags(&self) -> &[(Checksum, Vec<u8>)] {
        &self.tags
    }

    pub fn signer(&self) -> &'a Person {
        self.signer
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// The feed that the manifest names, whether or not its signer may sign for it. If it names none, the signer's only feed.
    pub fn feed(&self) -> Option<&'a Feed> {
        let mut theirs = self.site.feeds.values().filter(|feed| feed.signers.contains(&self.signer.name));
        match &self.manifest.headers.feed {
            Some(name) => self.site.feeds.get(name),
            None => theirs.next().filter(|_| theirs.next().is_none()),
        }
    }

    /// As the manifest states it, or else the feed's default.
    pub fn label(&self) -> Option<String> {
        self.manifest.headers.label.clone().or_else(|| Some(self.feed()?.default_label.as_ref()?.to_string()))
    }

    /// The label of its names, unless its feed's label covers that. A delivery that states none may be any feed's.
    pub fn label_beyond_feed(&self) -> Option<String> {
        let Some(written) = self.label() else { return Some(self.site.highest_feed_label().to_string()) };
        let is_covered = self.feed().is_some_and(|feed| self.site.labels.covers(&feed.label, &written));
        (!is_covered).then(|| text::clipped(&written))
    }

    /// The caller holds the feed's lock, so no other delivery can take the sequence number meanwhile.
    pub fn admit(&self, session: &mut Session<'_>, report: &mut Report) -> Result<Admission<'a>> {
        let feed = match self.feed_of_signer() {
            Ok(feed) => feed,
            Err(finding) => {
                report.fail(format!("signed by {}", self.signer.name), *finding);
                return Ok(Admission::Refused);
            }
        };
        report.record_check(
            Check::Signature,
            format!("signed by {} with {}", self.signer.name, self.key.fingerprint()),
            [],
        );

        let same = session.requests(&RequestFilter { manifest: Some(self.digest), ..RequestFilter::default() })?;
        // A resend of what was quarantined is checked afresh, and so is what was rejected under another key.
        let is_original = |other: &&Request| match other.state {
            State::Checking | State::Quarantined | State::Duplicate => false,
            State::Rejected => other.by_key.is_none_or(|key| key == self.key),
            _ => true,
        };
        if let Some(original) = same.iter().find(is_original) {
            let problem = format!("this is the same manifest as {}, which is {}", original.id, original.state);
            let mut finding = Finding::warning(Check::Sequence, problem);
            if matches!(original.state, State::Rejected | State::Retracted) {
                finding = finding.hint("to have the same files reviewed again, send them under another number or name");
            }
            report.record_check(Check::Sequence, format!("a duplicate of {}", original.id), [finding]);
            return Ok(Admission::Duplicate(original.id));
        }
        let sequence = self.manifest.headers.sequence;
        let in_sequence = report.record_check(
            Check::Sequence,
            sequence.map_or("no number".to_owned(), |sequence| format!("number {sequence} of the feed {}", feed.name)),
            self.sequence_finding(feed, session)?,
        );
        let admitted = in_sequence && {
            let declared = self.label().as_deref().map_or("no label".to_owned(), text::clipped);
            report.record_check(
                Check::Label,
                format!("{declared}, for a feed labelled {}", feed.label),
                self.label_finding(feed),
            )
        };
        Ok(if admitted {
            Admission::Admitted(Admitted { feed, stated_rows: self.manifest.headers.rows })
        } else {
            Admission::Refused
        })
    }

    fn feed_of_signer(&self) -> Result<&'a Feed, Box<Finding>> {
        let refuse = |problem: String, hint: String| Err(Finding::error(Check::Signature, problem).hint(hint).into());
        let signer = &self.signer.name;
        match (&self.manifest.headers.feed, self.feed()) {
            (None, None) => Err(self.missing_header(Check::Checksum, "Feed: NAME").into()),
            (Some(name), None) => {
                let theirs = self
                    .site
                    .feeds
                    .values()
                    .filter(|feed| feed.signers.contains(signer))
                    .map(|feed| feed.name.as_str());
                refuse(
                    format!("the manifest names the feed {:?}, which this site does not have", text::clipped(name)),
                    text::suggest(name, theirs),
                )
            }
            (_, Some(feed)) if !feed.signers.contains(signer) => refuse(
                format!("{signer} is not a signer of the feed {}", feed.name),
                format!("have it signed by one of: {}", text::list(&feed.signers)),
            ),
            (_, Some(feed)) => Ok(feed),
        }
    }

    fn sequence_finding(&self, feed: &Feed, session: &mut Session<'_>) -> Result<Option<Finding>> {
        let Some(sequence) = self.manifest.headers.sequence else {
            // A bare list of checksums has no number. Its replay is still a duplicate, but a gap cannot be seen.
            return Ok(self
                .manifest
                .headers
                .feed
                .is_some()
                .then(|| self.missing_header(Check::Sequence, "Sequence: NUMBER")));
        };
        let filter = RequestFilter {
            kind: Some(Kind::Import),
            channel: Some(feed.name.clone()),
            sequence: Some(sequence),
            ..RequestFilter::default()
        };
        if let Some(holder) = session.requests(&filter)?.iter().find(|other| HOLDING.contains(&other.state)) {
            let next = session.last_sequence(Kind::Import, &feed.name, &HOLDING, u64::MAX)?.unwrap_or(sequence) + 1;
            let problem = format!(
                "sequence {sequence} is already used by {}, which is {} and has another manifest",
                holder.id, holder.state
            );
            return Ok(Some(
                Finding::error(Check::Sequence, problem)
                    .hint(format!("send this delivery under a free number, such as {next}")),
            ));
        }
        let arrived = [HOLDING.as_slice(), &[State::Rejected]].concat();
        let first_missing = session.last_sequence(Kind::Import, &feed.name, &arrived, sequence)?.unwrap_or(0) + 1;
        let missing = match sequence.saturating_sub(first_missing) {
            0 => return Ok(None),
            1 => format!("sequence {first_missing}"),
            _ => format!("sequences {first_missing} to {}", sequence - 1),
        };
        let problem = format!(
            "there is a gap at {missing}: what belongs there has not arrived, has failed the checks, or was taken back"
        );
        let gap = Finding::warning(Check::Sequence, problem);
        Ok(Some(gap.hint("what is missing can still be sent later")))
    }

    fn missing_header(&self, check: Check, header: &str) -> Finding {
        let (problem, hint) = match self.tags.is_empty() {
            true => (format!("the manifest has no line `# {header}`"), "add it above the checksums"),
            false => {
                (format!("the bag's signed bag-info.txt has no line `{header}`"), "add it, make the tag manifest anew")
            }
        };
        Finding::error(check, problem).hint(format!("{hint}, sign again, and send the delivery again"))
    }

    fn label_finding(&self, feed: &Feed) -> Option<Finding> {
        let refuse = |problem: String, hint: &str| Some(Finding::error(Check::Label, problem).hint(hint));
        let Some(written) = &self.label() else {
            return Some(self.missing_header(Check::Label, "Label: LEVEL"));
        };
        match self.site.labels.parse(written) {
            Err(error) => refuse(format!("the label cannot be read: {error}"), &error.hint.unwrap_or_default()),
            Ok(label) if !feed.label.covers(&label) => refuse(
                format!("the delivery is labelled {label}, which the feed's label {} does not cover", feed.label),
                "send it through a feed whose label covers it",
            ),
            Ok(label) if !self.signer.clearance.covers(&label) => refuse(
                format!(
                    "the delivery is labelled {label}, which the clearance of {} ({}) does not cover",
                    self.signer.name, self.signer.clearance
                ),
                "have it signed by someone who is cleared for it",
            ),
            Ok(_) => None,
        }
    }
}

impl<'a> Admitted<'a> {
    pub fn feed(&self) -> &'a Feed {
        self.feed
    }

    /// Returns the number of rows that the manifest states, if it states one.
    pub fn stated_rows(&self) -> Option<u64> {
        self.stated_rows
    }
}
