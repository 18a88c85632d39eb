//! A false match is let pass for one rule on one file, so that no one has to weaken the rule for every feed.

use icelock_base::{Digest, Result};
use icelock_site::Site;
use icelock_trust::{Namespace, PublicKey, Signed};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Event, EventKind, Panel, Request, Search, Session, SignIn};

/// How many reviewers must sign, whatever the feed's own quorum.
pub const WAIVER_SIGNERS: usize = 2;

/// One reviewer's signature.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Waiver {
    pub rule: String,
    pub file: Digest,
    /// An annex.
    pub reason: Digest,
    pub key: PublicKey,
    pub signature: String,
    /// The version of the configuration that let this person sign.
    pub configuration: Digest,
}

/// A rule on a file, and who has waived it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Waived {
    pub rule: String,
    pub file: Digest,
    pub by: Vec<String>,
    /// The positions of their signatures on the ledger.
    pub entries: Vec<u64>,
}

impl Waiver {
    pub fn is_signed(&self, origin: &str, feed: &str) -> bool {
        let signed = Signed::verify(
            Namespace::Waiver,
            Self::text(origin, feed, &self.rule, self.file, self.reason).into_bytes(),
            self.signature.as_bytes(),
        );
        signed.is_ok_and(|signed| *signed.key() == self.key)
    }

    /// What is signed. It names the feed and not the request, so that a resend of the same file needs no second waiver.
    pub fn text(origin: &str, feed: &str, rule: &str, file: Digest, reason: Digest) -> String {
        format!("icelock waiver 1\nsite: {origin}\nfeed: {feed}\nfile: {file}\nreason: {reason}\nrule: {rule}\n")
    }
}

impl Waived {
    pub fn is_in_force(&self) -> bool {
        self.by.len() >= WAIVER_SIGNERS
    }
}

impl Session<'_> {
    /// The signatures that count for this delivery today: those of people who could approve it.
    pub fn waived(&mut self, site: &Site, request: &Request, files: &[Digest]) -> Result<Vec<Waived>> {
        let Some(feed) = request.feed().filter(|feed| site.feeds.contains_key(*feed)) else {
            return Ok(Vec::new());
        };
        let search = Search { event: Some(EventKind::Waived), feed: Some(feed.clone()), ..Search::default() };
        let (panel, mut all) = (Panel::empty(site, request)?, Vec::<Waived>::new());
        for recorded in self.search(&search)? {
            let Event::Waived(waiver) = &recorded.entry.event else { continue };
            let signer = panel.signer(&SignIn::Local { key: waiver.key }, recorded.time);
            let Some(person) = signer.filter(|_| files.contains(&waiver.file) && waiver.is_signed(self.origin(), feed))
            else {
                continue;
            };
            let (rule, file, name) = (waiver.rule.clone(), waiver.file, person.name.clone());
            match all.iter_mut().find(|waived| waived.rule == rule && waived.file == file) {
                Some(waived) if waived.by.contains(&name) => {}
                Some(waived) => {
                    waived.by.push(name);
                    waived.entries.push(recorded.position);
                }
                None => all.push(Waived { rule, file, by: vec![name], entries: vec![recorded.position] }),
            }
        }
        Ok(all)
    }
}
