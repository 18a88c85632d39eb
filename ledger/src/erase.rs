//! Erasing what can quote data. Entries name annexes by salted digest, so the tree still verifies without them.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use icelock_trust::{Digest, Error, Result, Salt};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::store::{Argument, damaged, from_json};
use crate::{Ledger, RequestId, Session, Transaction};

/// A tombstone. The audit accepts that exactly these are gone.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Erasure {
    /// The purge. Null where the vault's retention ended.
    pub by: Option<RequestId>,
    pub annexes: Vec<Digest>,
    pub vault: Vec<Digest>,
    /// An annex of the exports' memory, and the one that stands for it from now on.
    pub memory: Option<[Digest; 2]>,
}

impl Session<'_> {
    /// Like [`Session::annex`], with `None` for one that a purge erased.
    pub fn kept<T: DeserializeOwned>(&mut self, digest: &Digest) -> Result<Option<T>> {
        self.kept_text(digest)?.map(|(_, body)| from_json(&body)).transpose()
    }

    /// Its salt and its exact JSON.
    pub(crate) fn kept_text(&mut self, digest: &Digest) -> Result<Option<(String, String)>> {
        let (sql, key) = ("SELECT salt, body FROM annexes WHERE digest = $1", self.ledger.key);
        match self.rows::<(String, String)>(sql, vec![Argument::text(digest)])?.pop() {
            Some((salt, body)) if Salt(salt.clone()).digest(&body) == *digest => Ok(Some((salt, body))),
            Some((_, seal)) if BASE64.decode(&seal).is_ok_and(|seal| key.verifies_raw(&sealed(digest), &seal)) => {
                Ok(None)
            }
            Some(_) => Err(damaged(format_args!("the annex {} no longer has its digest", digest.short()))),
            None => Err(damaged(format_args!("the annex {} is missing", digest.short()))),
        }
    }

    /// Those that were attached to a request, and are not erased.
    pub fn annexes_of(&mut self, id: RequestId) -> Result<Vec<Digest>> {
        let sql = "SELECT digest FROM annexes WHERE request = $1 AND salt <> ''";
        self.rows::<(String,)>(sql, vec![Argument::text(id)])?.iter().map(|(digest,)| digest.parse()).collect()
    }
}

impl Transaction<'_> {
    /// The site's signature takes its place, so that no one else can make a finding vanish.
    pub(crate) fn erase(&mut self, digest: &Digest) -> Result<()> {
        let seal = BASE64.encode(self.secret()?.sign_raw(&sealed(digest)));
        let sql = "UPDATE annexes SET salt = '', body = $1 WHERE digest = $2";
        self.execute(sql, vec![Argument::text(seal), Argument::text(digest)])
    }
}

impl Ledger {
    /// Writes the database anew, since its free pages and its write-ahead log still have what was erased.
    pub fn scrub(&self) -> Result<()> {
        let mut session = self.outside_transactions();
        session.execute("VACUUM", Vec::new())?;
        match session.rows::<(i64, i64, i64)>("PRAGMA wal_checkpoint(TRUNCATE)", Vec::new())?.first() {
            Some((0, ..)) => Ok(()),
            _ => Err(Error::fault("another process is still reading the ledger as it was before the purge")
                .hint("run `icelock ingest` once that has ended; `serve` tries again by itself")),
        }
    }
}

fn sealed(digest: &Digest) -> Vec<u8> {
    [b"icelock erased\0".as_slice(), digest.bytes()].concat()
}
