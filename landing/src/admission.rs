//! The checks that need only the manifest: its signature, its sequence number and its label.
//!
//! They come in two steps. [`Authenticated::new`] proves that one of the site's signers signed the
//! manifest, and only then parses it. [`Authenticated::admit`] decides whether the delivery's feed
//! accepts it.

use chrono::{DateTime, Utc};
use icelock_base::{Check, Digest, Finding, Report, Result, text};
use icelock_ledger::{Kind, Request, RequestFilter, RequestId, Session, State};
use icelock_site::{Feed, Site};
use icelock_trust::{
    Checksum, ListedFile, Manifest, Person, PublicKey, Role, SignatureFault, Signed,
};

use crate::inbox::envelope::{Envelope, FetchTag};

const HOW_TO_SIGN: &str = "\
    sign the manifest with `ssh-keygen -Y sign -n file -f KEY`, or use `icelock pack`, and send \
    the delivery again";

/// The states of a delivery that is on main or on its way there. Such a delivery holds its sequence
/// number.
pub const LIVE_STATES: [State; 3] = [State::Pending, State::Approved, State::Published];

/// The result of authenticating a manifest.
pub type Authentication<'a> = Result<Authenticated<'a>, Box<Unauthenticated<'a>>>;

/// A manifest that one of the site's signers signed, and that could be parsed.
pub struct Authenticated<'a> {
    signer: &'a Person,
    key: PublicKey,
    tags: Vec<(Checksum, Vec<u8>)>,
    manifest: Manifest,
    digest: Digest,
    site: &'a Site,
}

/// The reason why a manifest could not be authenticated, with whatever is known about its signer.
pub struct Unauthenticated<'a> {
    pub finding: Finding,
    /// The key that made the signature, if the signature itself is valid.
    pub key: Option<PublicKey>,
    /// The holder of that key, if the site knows it.
    pub signer: Option<&'a Person>,
    /// Whether waiting cannot help. If this is false, the manifest or its signature may still be
    /// arriving.
    pub is_final: bool,
}

/// A feed's answer to an authenticated delivery.
pub enum Admission<'a> {
    Admitted(Admitted<'a>),
    /// The same manifest came before, with this request.
    Duplicate(RequestId),
    /// A check failed, and the report says why.
    Refused,
}

/// A delivery whose signer, sequence number and label its feed accepts.
pub struct Admitted<'a> {
    feed: &'a Feed,
    stated_rows: Option<u64>,
}

impl<'a> Authenticated<'a> {
    /// Verifies a manifest's signature, and then parses the manifest. The key must have been valid
    /// at `received_at`.
    pub fn new(
        site: &'a Site,
        envelope: &Envelope,
        received_at: DateTime<Utc>,
        fetch: FetchTag<'_>,
    ) -> Result<Self, Box<Unauthenticated<'a>>> {
        let (signed, signer) = Self::verify_signature(site, envelope, received_at)?;
        let key = *signed.key();

        // A bag's tag files are remembered as they are read, so that they can be stored in the
        // vault.
        let mut tags = Vec::new();
        let mut fetch_and_remember = |tag: &ListedFile| {
            let content = fetch(tag)?;
            tags.push((tag.checksum, content.clone()));
            Some(content)
        };
        let manifest = envelope
            .parse(&signed, &mut fetch_and_remember)
            .map_err(|unreadable| {
                Box::new(Unauthenticated {
                    finding: unreadable.finding,
                    key: Some(key),
                    signer: Some(signer),
                    is_final: unreadable.is_final,
                })
            })?;

        Ok(Self {
            signer,
            key,
            manifest,
            tags,
            digest: Digest::of(&envelope.manifest),
            site,
        })
    }

    /// Verifies only the signature and who made it, without reading anything that the signature
    /// covers.
    pub fn verify_signature(
        site: &'a Site,
        envelope: &Envelope,
        received_at: DateTime<Utc>,
    ) -> Result<(Signed, &'a Person), Box<Unauthenticated<'a>>> {
        let Some(signature) = &envelope.signature else {
            let finding = signature_error(
                "the manifest has no signature: its .sig file is missing",
                HOW_TO_SIGN,
            );
            return Err(Box::new(Unauthenticated {
                finding,
                key: None,
                signer: None,
                is_final: false,
            }));
        };

        let signed =
            match Signed::verify_manifest(envelope.manifest.clone(), signature, site.keys()) {
                Ok(signed) => signed,
                Err(fault) => {
                    let finding =
                        signature_error(format!("the manifest's signature {fault}"), HOW_TO_SIGN);
                    // Any other fault may only mean that one of the two files has not fully
                    // arrived.
                    let is_final = matches!(
                        fault,
                        SignatureFault::Algorithm(_) | SignatureFault::Namespace { .. }
                    );
                    return Err(Box::new(Unauthenticated {
                        finding,
                        key: None,
                        signer: None,
                        is_final,
                    }));
                }
            };
        let key = *signed.key();

        let Some(signer) = site.holder_of(signed.key()) else {
            let problem = format!(
                "the manifest is signed by an unknown key, {}",
                key.fingerprint()
            );
            let hint = "sign with a key that is declared for this feed, or have this one added \
                 under [people] and to the feed's signers";
            let finding = signature_error(problem, hint);
            return Err(Box::new(Unauthenticated {
                finding,
                key: Some(key),
                signer: None,
                is_final: true,
            }));
        };
        if let Some(finding) = signer_finding(site, signer, &key, received_at) {
            return Err(Box::new(Unauthenticated {
                finding,
                key: Some(key),
                signer: Some(signer),
                is_final: true,
            }));
        }
        Ok((signed, signer))
    }

    /// Checks that the feed accepts the signer, the sequence number and the label, and notes each
    /// check in `report`.
    ///
    /// The caller holds the feed's lock, so no other delivery can take the sequence number
    /// meanwhile.
    pub fn admit(&self, session: &mut Session<'_>, report: &mut Report) -> Result<Admission<'a>> {
        // The signer must be one of this feed's signers.
        let feed = match self.require_signer_of_feed() {
            Ok(feed) => feed,
            Err(finding) => {
                report.fail(format!("signed by {}", self.signer.name), *finding);
                return Ok(Admission::Refused);
            }
        };
        let detail = format!(
            "signed by {} with {}",
            self.signer.name,
            self.key.fingerprint()
        );
        report.record_check(Check::Signature, detail, []);

        // The same manifest must not have come before.
        if let Some(original) = self.find_original(session)? {
            let detail = format!("a duplicate of {}", original.id);
            report.record_check(Check::Sequence, detail, [duplicate_warning(&original)]);
            return Ok(Admission::Duplicate(original.id));
        }

        // The sequence number must be free.
        let detail = match self.manifest.headers.sequence {
            Some(sequence) => format!("number {sequence} of the feed {}", feed.name),
            None => "no number".to_owned(),
        };
        let finding = self.sequence_finding(feed, session)?;
        if !report.record_check(Check::Sequence, detail, finding) {
            return Ok(Admission::Refused);
        }

        // The feed's label and the signer's clearance must both cover the delivery's label.
        let declared = match self.label() {
            Some(label) => text::clipped(&label),
            None => "no label".to_owned(),
        };
        let detail = format!("{declared}, for a feed labelled {}", feed.label);
        if !report.record_check(Check::Label, detail, self.label_finding(feed)) {
            return Ok(Admission::Refused);
        }

        Ok(Admission::Admitted(Admitted {
            feed,
            stated_rows: self.manifest.headers.rows,
        }))
    }

    pub fn key(&self) -> PublicKey {
        self.key
    }

    /// Returns the checksum and content of each tag file that was read. Only a bag has any.
    pub fn tags(&self) -> &[(Checksum, Vec<u8>)] {
        &self.tags
    }

    pub fn signer(&self) -> &'a Person {
        self.signer
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Returns the digest of the manifest's bytes.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// Returns the feed that the manifest names, whether or not its signer may sign for that feed.
    /// If the manifest names none, and the signer has exactly one feed, it returns that one.
    pub fn feed(&self) -> Option<&'a Feed> {
        if let Some(name) = &self.manifest.headers.feed {
            return self.site.feeds.get(name);
        }
        match self.feeds_of_signer()[..] {
            [only] => Some(only),
            _ => None,
        }
    }

    /// Returns the label that the manifest states, or else the feed's default label.
    pub fn label(&self) -> Option<String> {
        if let Some(stated) = &self.manifest.headers.label {
            return Some(stated.clone());
        }
        let default = self.feed()?.default_label.as_ref()?;
        Some(default.to_string())
    }

    /// Returns the label that protects the names of the delivery's files, or `None` if its feed's
    /// label covers that.
    pub fn label_beyond_feed(&self) -> Option<String> {
        // A delivery that states no label may have been meant for any feed.
        let Some(label) = self.label() else {
            return Some(self.site.highest_feed_label().to_string());
        };

        let is_covered = self
            .feed()
            .is_some_and(|feed| self.site.labels.covers(&feed.label, &label));
        if is_covered {
            None
        } else {
            Some(text::clipped(&label))
        }
    }

    fn feeds_of_signer(&self) -> Vec<&'a Feed> {
        self.site
            .feeds
            .values()
            .filter(|feed| feed.signers.contains(&self.signer.name))
            .collect()
    }

    /// Returns the delivery's feed. Fails if there is no such feed, or if the signer is not one of
    /// its signers.
    fn require_signer_of_feed(&self) -> Result<&'a Feed, Box<Finding>> {
        let Some(feed) = self.feed() else {
            return Err(Box::new(self.unknown_feed_finding()));
        };

        let signer = &self.signer.name;
        if !feed.signers.contains(signer) {
            let problem = format!("{signer} is not a signer of the feed {}", feed.name);
            let hint = format!("have it signed by one of: {}", text::list(&feed.signers));
            return Err(Box::new(signature_error(problem, hint)));
        }
        Ok(feed)
    }

    fn unknown_feed_finding(&self) -> Finding {
        let Some(name) = &self.manifest.headers.feed else {
            return self.missing_header(Check::Checksum, "Feed: NAME");
        };

        let problem = format!(
            "the manifest names the feed {:?}, which this site does not have",
            text::clipped(name)
        );
        let known_names = self
            .feeds_of_signer()
            .into_iter()
            .map(|feed| feed.name.as_str());
        let hint = format!(
            "{}; if the feed is new, have its change of policy approved, and send the delivery \
             again",
            text::suggest(name, known_names)
        );
        signature_error(problem, hint)
    }

    /// Returns the earlier request for the same manifest that makes this delivery a duplicate, if
    /// there is one.
    fn find_original(&self, session: &mut Session<'_>) -> Result<Option<Request>> {
        let filter = RequestFilter {
            manifest: Some(self.digest),
            ..RequestFilter::default()
        };
        let same_manifest = session.requests(&filter)?;

        // A manifest that was quarantined is checked afresh, and so is one that was rejected under
        // another key.
        let is_original = |other: &Request| match other.state {
            State::Checking | State::Quarantined | State::Duplicate => false,
            State::Rejected => other.by_key.is_none_or(|key| key == self.key),
            State::Pending
            | State::Approved
            | State::Published
            | State::Retracted
            | State::Purged
            | State::Withdrawn
            | State::Expired
            | State::Released => true,
        };
        Ok(same_manifest.into_iter().find(is_original))
    }

    /// Returns an error if the sequence number is missing or taken, and a warning if it leaves a
    /// gap.
    fn sequence_finding(&self, feed: &Feed, session: &mut Session<'_>) -> Result<Option<Finding>> {
        let headers = &self.manifest.headers;
        let Some(sequence) = headers.sequence else {
            // A bare list of checksums names no feed and needs no number. Its replay is still a
            // duplicate, but a gap cannot be seen.
            if headers.feed.is_none() {
                return Ok(None);
            }
            return Ok(Some(
                self.missing_header(Check::Sequence, "Sequence: NUMBER"),
            ));
        };

        if let Some(finding) = taken_sequence_finding(session, feed, sequence)? {
            return Ok(Some(finding));
        }
        gap_finding(session, feed, sequence)
    }

    /// Returns an error if the label is missing or unreadable, or is too high for the feed or for
    /// the signer.
    fn label_finding(&self, feed: &Feed) -> Option<Finding> {
        let Some(written) = self.label() else {
            return Some(self.missing_header(Check::Label, "Label: LEVEL"));
        };

        let label = match self.site.labels.parse(&written) {
            Ok(label) => label,
            Err(error) => {
                let problem = format!("the label cannot be read: {error}");
                return Some(
                    Finding::error(Check::Label, problem).hint(error.hint.unwrap_or_default()),
                );
            }
        };

        if !feed.label.covers(&label) {
            let problem = format!(
                "the delivery is labelled {label}, which the feed's label {} does not cover",
                feed.label
            );
            return Some(
                Finding::error(Check::Label, problem)
                    .hint("send it through a feed whose label covers it"),
            );
        }
        if !self.signer.clearance.covers(&label) {
            let problem = format!(
                "the delivery is labelled {label}, which the clearance of {} ({}) does not cover",
                self.signer.name, self.signer.clearance
            );
            return Some(
                Finding::error(Check::Label, problem)
                    .hint("have it signed by someone who is cleared for it"),
            );
        }
        None
    }

    /// Returns an error that tells the sender where to add a header. That differs between a bag and
    /// a plain manifest.
    fn missing_header(&self, check: Check, header: &str) -> Finding {
        let (problem, remedy) = if self.tags.is_empty() {
            (
                format!("the manifest has no line `# {header}`"),
                "add it above the checksums",
            )
        } else {
            (
                format!("the bag's signed bag-info.txt has no line `{header}`"),
                "add it, make the tag manifest anew",
            )
        };
        Finding::error(check, problem)
            .hint(format!("{remedy}, sign again, and send the delivery again"))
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

/// Returns an error unless `signer` was allowed to sign deliveries with `key` when the manifest was
/// received.
fn signer_finding(
    site: &Site,
    signer: &Person,
    key: &PublicKey,
    received_at: DateTime<Utc>,
) -> Option<Finding> {
    let name = &signer.name;

    if !site.feeds.values().any(|feed| feed.signers.contains(name)) {
        let problem = format!("the manifest is signed by {name}, who is not a signer of any feed");
        return Some(signature_error(
            problem,
            "have one of the feed's signers sign it",
        ));
    }
    if !signer.was(Role::Operator, received_at) {
        let problem = format!(
            "the manifest is signed by {name}, who did not have the role operator when it came"
        );
        let hint = "have another of the feed's signers sign it, or have the role lent again";
        return Some(signature_error(problem, hint));
    }
    if let Some(held_key) = signer.find_key(key)
        && let Some(objection) = held_key.objection(received_at)
    {
        let problem = format!("the manifest is signed with a key of {name} that {objection}");
        return Some(signature_error(
            problem,
            "sign it with a valid key, and send it again",
        ));
    }
    None
}

/// Returns an error if a live delivery of the feed already has this sequence number.
fn taken_sequence_finding(
    session: &mut Session<'_>,
    feed: &Feed,
    sequence: u64,
) -> Result<Option<Finding>> {
    let filter = RequestFilter::with_sequence(&feed.name, sequence);
    let same_sequence = session.requests(&filter)?;
    let Some(holder) = same_sequence
        .iter()
        .find(|other| LIVE_STATES.contains(&other.state))
    else {
        return Ok(None);
    };

    let highest = session.last_sequence(Kind::Import, &feed.name, &LIVE_STATES, u64::MAX)?;
    let next = highest.unwrap_or(sequence) + 1;
    let problem = format!(
        "sequence {sequence} is already used by {}, which is {} and has another manifest",
        holder.id, holder.state
    );
    let hint = format!("send this delivery under a free number, such as {next}");
    Ok(Some(Finding::error(Check::Sequence, problem).hint(hint)))
}

/// Returns a warning if numbers are missing just before this one. A rejected delivery leaves no
/// gap.
fn gap_finding(session: &mut Session<'_>, feed: &Feed, sequence: u64) -> Result<Option<Finding>> {
    let arrived_states = [LIVE_STATES.as_slice(), &[State::Rejected]].concat();
    let previous = session.last_sequence(Kind::Import, &feed.name, &arrived_states, sequence)?;
    let first_missing = previous.unwrap_or(0) + 1;

    let missing = match sequence.saturating_sub(first_missing) {
        0 => return Ok(None),
        1 => format!("sequence {first_missing}"),
        _ => format!("sequences {first_missing} to {}", sequence - 1),
    };
    let problem = format!(
        "there is a gap at {missing}: what belongs there has not arrived, has failed the checks, \
         or was taken back"
    );
    Ok(Some(
        Finding::warning(Check::Sequence, problem).hint("what is missing can still be sent later"),
    ))
}

fn duplicate_warning(original: &Request) -> Finding {
    let problem = format!(
        "this is the same manifest as {}, which is {}",
        original.id, original.state
    );
    let finding = Finding::warning(Check::Sequence, problem);
    if matches!(original.state, State::Rejected | State::Retracted) {
        return finding
            .hint("to have the same files reviewed again, send them under another number or name");
    }
    finding
}

fn signature_error(problem: impl Into<String>, hint: impl Into<String>) -> Finding {
    Finding::error(Check::Signature, problem).hint(hint)
}
