//! Waivers, which let a false match of one scan rule on one file pass, so that no one has to weaken
//! the rule for every feed.

use icelock_base::{Digest, Result};
use icelock_site::Site;
use icelock_trust::{Namespace, PublicKey, Signed};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::decision::Countersigned;
use crate::{Event, EventKind, Panel, Request, Search, Session, SignIn};

/// The number of reviewers who must sign a waiver, whatever the feed's own quorum is.
pub const WAIVER_SIGNERS: usize = 2;

/// One reviewer's signed statement that a rule's match in a file is harmless.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Waiver {
    pub rule: String,
    pub file: Digest,
    /// The digest of an annex with the reason.
    pub reason: Digest,
    pub key: PublicKey,
    pub signature: String,
    /// The version of the configuration that let this person sign.
    pub configuration: Digest,
    /// The person for whom the site signed, if they waived the match in a browser.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub countersigned: Option<Countersigned>,
}

/// A rule's match in a file, and the reviewers who have waived it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Waived {
    pub rule: String,
    pub file: Digest,
    pub by: Vec<String>,
    /// The positions of their signatures on the ledger.
    pub entries: Vec<u64>,
}

impl Waiver {
    /// Returns whether the waiver's key signed it for this ledger and this feed.
    pub fn is_signed(&self, origin: &str, feed: &str) -> bool {
        let text = Self::text(
            origin,
            feed,
            &self.rule,
            self.file,
            self.reason,
            self.countersigned.as_ref(),
        );
        let signed = Signed::verify(
            Namespace::Waiver,
            text.into_bytes(),
            self.signature.as_bytes(),
        );
        signed.is_ok_and(|signed| *signed.key() == self.key)
    }

    /// Returns the credential that shows who signed, or `None` if the waiver is countersigned with
    /// a key that is not the site's.
    pub(crate) fn credential(&self, site_key: &PublicKey) -> Option<SignIn> {
        Countersigned::credential(self.countersigned.as_ref(), self.key, site_key)
    }

    /// Returns the text that is signed. It names the feed and not the request, so that a resend of
    /// the same file needs no second waiver.
    pub fn text(
        origin: &str,
        feed: &str,
        rule: &str,
        file: Digest,
        reason: Digest,
        countersigned: Option<&Countersigned>,
    ) -> String {
        let on_behalf_of = Countersigned::lines(countersigned);
        format!(
            "icelock waiver 1\nsite: {origin}\nfeed: {feed}\nfile: {file}\nreason: {reason}\n\
             {on_behalf_of}rule: {rule}\n"
        )
    }
}

impl Waived {
    pub fn is_in_force(&self) -> bool {
        self.by.len() >= WAIVER_SIGNERS
    }
}

impl Session<'_> {
    /// Returns the matches in `files` that have been waived. A signature counts only if its signer
    /// could approve this delivery today.
    pub fn waived(
        &mut self,
        site: &Site,
        request: &Request,
        files: &[Digest],
    ) -> Result<Vec<Waived>> {
        let Some(feed) = request.feed().filter(|feed| site.feeds.contains_key(*feed)) else {
            return Ok(Vec::new());
        };
        let search = Search {
            event: Some(EventKind::Waived),
            feed: Some(feed.clone()),
            ..Search::default()
        };
        let panel = Panel::empty(site, request)?;

        let mut waived_matches = Vec::<Waived>::new();
        for recorded in self.search(&search)? {
            let Event::Waived(waiver) = &recorded.entry.event else {
                continue;
            };
            let credential = waiver.credential(&self.ledger.key);
            let Some(person) =
                credential.and_then(|credential| panel.valid_approver(&credential, recorded.time))
            else {
                continue;
            };
            if !files.contains(&waiver.file) || !waiver.is_signed(self.origin(), feed) {
                continue;
            }

            match waived_matches
                .iter_mut()
                .find(|waived| waived.rule == waiver.rule && waived.file == waiver.file)
            {
                // One person counts once.
                Some(waived) if waived.by.contains(&person.name) => {}
                Some(waived) => {
                    waived.by.push(person.name.clone());
                    waived.entries.push(recorded.position);
                }
                None => waived_matches.push(Waived {
                    rule: waiver.rule.clone(),
                    file: waiver.file,
                    by: vec![person.name.clone()],
                    entries: vec![recorded.position],
                }),
            }
        }
        Ok(waived_matches)
    }
}
