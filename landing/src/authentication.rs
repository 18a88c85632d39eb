//! Finding out who sent a delivery. A manifest is parsed only once its signature has been verified.

use chrono::{DateTime, NaiveDate, Utc};
use icelock_base::{Check, Digest, FileDigest, Finding, text};
use icelock_ledger::WithoutManifest;
use icelock_site::{Feed, Site};
use icelock_trust::{
    Checksum, Headers, ListedFile, Manifest, Person, Proof, PublicKey, Role, SignatureFault, Signed,
};

use crate::feed_choice::{self, FeedChoice};
use crate::inbox::envelope::{Envelope, FetchTag};

const HOW_TO_SIGN: &str = "sign it with a key that the site has for you, for example with `gpg --detach-sign`, \
     `ssh-keygen -Y sign -n file -f KEY` or `icelock pack`, and send the delivery again";

pub type Authentication<'a> = Result<Authenticated<'a>, Box<Unauthenticated<'a>>>;

/// A delivery whose sender is known, with the list of its files.
pub struct Authenticated<'a> {
    pub site: &'a Site,
    sender: Sender<'a>,
    tags: Vec<(Checksum, Vec<u8>)>,
    manifest: Manifest,
    without_manifest: Option<WithoutManifest>,
    digest: Digest,
    choice: Result<FeedChoice<'a>, Finding>,
}

/// What vouches for a delivery.
pub enum Sender<'a> {
    Signer {
        person: &'a Person,
        proof: Proof,
    },
    /// Nothing does, but the delivery came through this feed's `unsigned_folder`.
    Folder(&'a Feed),
}

/// The reason why a delivery could not be authenticated, with whatever is known about its sender.
pub struct Unauthenticated<'a> {
    pub finding: Finding,
    /// The key that made the signature, if the signature itself is correct.
    pub key: Option<PublicKey>,
    /// The holder of that key, if the site knows it.
    pub signer: Option<&'a Person>,
    /// The feed through whose `unsigned_folder` the delivery came.
    pub feed: Option<&'a Feed>,
    /// Whether waiting cannot help. If this is false, a file may still be arriving.
    pub is_final: bool,
}

impl<'a> Authenticated<'a> {
    /// Verifies a manifest's signature, and then parses the manifest. The key must have been valid
    /// at `received_at`.
    pub fn new(
        site: &'a Site,
        envelope: &Envelope,
        received_at: DateTime<Utc>,
        fetch: FetchTag<'_>,
    ) -> Authentication<'a> {
        let (signed, person) = Self::verify_signature(site, envelope, received_at)?;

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
                Unauthenticated::by(
                    site,
                    unreadable.finding,
                    Some(*signed.key()),
                    unreadable.is_final,
                )
            })?;
        let sender = Sender::Signer {
            person,
            proof: signed.proof().clone(),
        };
        Ok(Self {
            tags,
            ..Self::with_list(site, envelope, sender, manifest)
        })
    }

    /// Describes a delivery that came without a manifest. The caller has verified its sender.
    /// `sequence` is the number that was stated or recorded for it.
    pub fn of_files(
        site: &'a Site,
        envelope: &Envelope,
        sender: Sender<'a>,
        sent: &WithoutManifest,
        sequence: Option<u64>,
    ) -> Self {
        let list = |file: &FileDigest| {
            let listed = ListedFile::from(file);
            ListedFile {
                holds_rows: listed.holds_rows && !sent.wrappers.contains(&file.name),
                ..listed
            }
        };
        let headers = Headers {
            sequence,
            label: sent.label.clone(),
            rows: sent.rows,
            ..Headers::default()
        };
        let manifest = Manifest {
            headers,
            files: sent.files.iter().map(list).collect(),
        };
        Self {
            without_manifest: Some(sent.clone()),
            ..Self::with_list(site, envelope, sender, manifest)
        }
    }

    fn with_list(
        site: &'a Site,
        envelope: &Envelope,
        sender: Sender<'a>,
        mut manifest: Manifest,
    ) -> Self {
        let choice = feed_choice::choose(site, &sender, &envelope.name, &manifest)
            .map_err(|finding| *finding);
        if let Ok(choice) = &choice {
            manifest.headers.sequence = manifest.headers.sequence.or(choice.facts.sequence);
        }
        Self {
            site,
            sender,
            tags: Vec::new(),
            manifest,
            without_manifest: None,
            digest: Digest::of(&envelope.manifest),
            choice,
        }
    }

    /// Verifies only a manifest's signature and who made it, without reading anything that the
    /// signature covers.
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
            return Err(Unauthenticated::by(site, finding, None, false));
        };
        let signed = Signed::verify_manifest(
            envelope.manifest.clone(),
            signature,
            &site.verifying_keys(),
            received_at,
        )
        .map_err(|fault| Unauthenticated::for_fault(site, "the manifest", &fault))?;
        let signer = accept_signer(site, "the manifest", signed.proof(), received_at)?;
        Ok((signed, signer))
    }

    pub fn sender(&self) -> &Sender<'a> {
        &self.sender
    }

    pub fn signer(&self) -> Option<&'a Person> {
        match self.sender {
            Sender::Signer { person, .. } => Some(person),
            Sender::Folder(_) => None,
        }
    }

    pub fn proof(&self) -> Option<&Proof> {
        match &self.sender {
            Sender::Signer { proof, .. } => Some(proof),
            Sender::Folder(_) => None,
        }
    }

    pub fn key(&self) -> Option<PublicKey> {
        Some(self.proof()?.key)
    }

    /// Returns the checksum and content of each tag file that was read. Only a bag has any.
    pub fn tags(&self) -> &[(Checksum, Vec<u8>)] {
        &self.tags
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn without_manifest(&self) -> Option<&WithoutManifest> {
        self.without_manifest.as_ref()
    }

    /// Returns the digest of the manifest's bytes.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// Returns the delivery's feed, whether or not its signer may sign for that feed, or else the
    /// reason why it has none.
    pub fn feed_choice(&self) -> Result<&'a Feed, &Finding> {
        self.choice.as_ref().map(|choice| choice.feed)
    }

    pub fn feed(&self) -> Option<&'a Feed> {
        self.feed_choice().ok()
    }

    /// Returns the date that the feed's `match` takes from the delivery's name.
    pub fn date(&self) -> Option<NaiveDate> {
        self.choice.as_ref().ok()?.facts.date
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
}

impl<'a> Unauthenticated<'a> {
    pub fn by(
        site: &'a Site,
        finding: Finding,
        key: Option<PublicKey>,
        is_final: bool,
    ) -> Box<Self> {
        let signer = key.and_then(|key| site.holder_of(&key));
        Box::new(Self {
            finding,
            key,
            signer,
            feed: None,
            is_final,
        })
    }

    /// Returns the refusal of a signature that does not verify. `what` is the thing that it is for.
    pub fn for_fault(site: &'a Site, what: &str, fault: &SignatureFault) -> Box<Self> {
        let hint = match fault {
            SignatureFault::UnknownKey(_) => HOW_TO_DECLARE,
            SignatureFault::Invalid { .. } => {
                "have it signed with a valid key, or have the signer's renewed key or CRL put in \
                 the configuration"
            }
            _ => HOW_TO_SIGN,
        };
        let finding = signature_error(format!("{what}'s signature {fault}"), hint);
        Self::by(site, finding, fault.key(), fault.is_final())
    }
}

const HOW_TO_DECLARE: &str = "sign with a key that is declared for this feed, or have this one added under [people] \
     and to the feed's signers";

/// Returns the holder of the key that signed `what`, if they were allowed to sign deliveries with
/// it at the time `at`.
pub fn accept_signer<'a>(
    site: &'a Site,
    what: &str,
    proof: &Proof,
    at: DateTime<Utc>,
) -> Result<&'a Person, Box<Unauthenticated<'a>>> {
    let key = &proof.key;
    let refuse = |problem: String, hint: &str| {
        Err(Unauthenticated::by(
            site,
            signature_error(format!("{what} is signed {problem}"), hint),
            Some(*key),
            true,
        ))
    };
    let Some(signer) = site.holder_of(key) else {
        return refuse(
            format!("by an unknown key, {}", key.fingerprint()),
            HOW_TO_DECLARE,
        );
    };
    let name = &signer.name;
    if !site.feeds.values().any(|feed| feed.signers.contains(name)) {
        return refuse(
            format!("by {name}, who is not a signer of any feed"),
            "have one of the feed's signers sign it",
        );
    }
    if !signer.was(Role::Operator, at) {
        let hint = "have another of the feed's signers sign it, or have the role lent again";
        return refuse(
            format!("by {name}, who did not have the role operator when it came"),
            hint,
        );
    }
    let hint = "sign it with a valid key, and send it again";
    if let Some(objection) = signer
        .find_key(key)
        .and_then(|held_key| held_key.objection(at))
    {
        return refuse(format!("with a key of {name} that {objection}"), hint);
    }
    if let Some(signed_with) = &proof.signed_with
        && signer
            .find_verifying_key(key)
            .is_some_and(|key| key.has_revoked(signed_with))
    {
        return refuse(format!("with a key of {name} that is revoked"), hint);
    }
    Ok(signer)
}

pub fn signature_error(problem: impl Into<String>, hint: impl Into<String>) -> Finding {
    Finding::error(Check::Signature, problem).hint(hint)
}
