//! Erasing what can quote data. Entries name annexes by salted digest, so the tree still verifies without them.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use icelock_base::{Digest, Error, Result, Salt, text};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::store::{Argument, damaged, from_json, to_json};
use crate::{Action, Kind, Ledger, RequestId, Session, Transaction};

/// A tombstone. The audit accepts that exactly these are gone.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Erasure {
    /// The purge. Null where the vault's retention ended.
    pub by: Option<RequestId>,
    pub annexes: Vec<Digest>,
    pub vault: Vec<Digest>,
    /// Each an annex that is erased too, and the one without the purged values that stands for it from now on.
    pub replaced: Vec<[Digest; 2]>,
}

pub(crate) enum Annex {
    Kept { salt: String, body: String },
    Erased(Option<Digest>),
}

impl Erasure {
    /// Each annex that it erases, with any that stands for it.
    pub(crate) fn each(&self) -> impl Iterator<Item = (Digest, Option<Digest>)> {
        self.annexes.iter().map(|annex| (*annex, None)).chain(self.replaced.iter().map(|[old, new]| (*old, Some(*new))))
    }
}

impl Session<'_> {
    /// Like [`Session::annex`], with `None` for one that a purge erased and did not replace.
    pub fn kept<T: DeserializeOwned>(&mut self, digest: &Digest) -> Result<Option<T>> {
        Ok(self.standing_for(digest)?.map(|(_, content)| content))
    }

    /// The annex that is read in place of this one, which is itself until a purge replaces it.
    pub fn standing_for<T: DeserializeOwned>(&mut self, digest: &Digest) -> Result<Option<(Digest, T)>> {
        match self.stored_annex(digest)? {
            Annex::Kept { body, .. } => Ok(Some((*digest, from_json(&body)?))),
            Annex::Erased(None) => Ok(None),
            Annex::Erased(Some(stand_in)) => self.standing_for(&stand_in),
        }
    }

    pub(crate) fn stored_annex(&mut self, digest: &Digest) -> Result<Annex> {
        let sql = "SELECT salt, body FROM annexes WHERE digest = $1";
        let found = self.rows::<(String, String)>(sql, vec![Argument::text(digest)])?.pop();
        let (salt, body) = found.ok_or_else(|| damaged(format_args!("the annex {} is missing", digest.short())))?;
        if Salt(salt.clone()).digest(&body) == *digest {
            return Ok(Annex::Kept { salt, body });
        }
        match from_json::<(Option<Digest>, String)>(&body) {
            Ok((stand_in, seal))
                if BASE64
                    .decode(&seal)
                    .is_ok_and(|seal| self.ledger.key.verifies_raw(&sealed(digest, stand_in), &seal)) =>
            {
                Ok(Annex::Erased(stand_in))
            }
            _ => Err(damaged(format_args!("the annex {} no longer has its digest", digest.short()))),
        }
    }

    /// A purge of rows that reached this table, which is not done yet.
    pub fn open_purge(&mut self, table: &TableName) -> Result<Option<RequestId>> {
        for change in self
            .awaiting(Kind::Change)?
            .iter()
            .filter(|change| change.action() == Some(Action::Purge) && change.table.as_ref() == Some(table))
        {
            if self.dossier(change)?.change().is_some_and(|purge| purge.snapshot.is_some()) {
                return Ok(Some(change.id));
            }
        }
        Ok(None)
    }

    /// Those that were attached to a request, and are not erased.
    pub fn annexes_of(&mut self, id: RequestId) -> Result<Vec<Digest>> {
        let sql = "SELECT digest FROM annexes WHERE request = $1 AND salt <> ''";
        self.rows::<(String,)>(sql, vec![Argument::text(id)])?.iter().map(|(digest,)| digest.parse()).collect()
    }
}

impl Transaction<'_> {
    /// The site's signature takes its place, so that no one else can make a finding vanish.
    pub(crate) fn erase(&mut self, digest: Digest, stand_in: Option<Digest>) -> Result<()> {
        let seal = to_json(&(stand_in, BASE64.encode(self.secret()?.sign_raw(&sealed(&digest, stand_in)))))?;
        let sql = "UPDATE annexes SET salt = '', body = $1 WHERE digest = $2";
        self.execute(sql, vec![Argument::text(seal), Argument::text(digest)])
    }
}

impl Ledger {
    /// Writes the database anew, since its free pages and its write-ahead log still have what was erased.
    pub fn scrub(&self) -> Result<()> {
        let mut session = self.outside_transactions();
        if let Some(server) = session.server()? {
            // Without the right to, it would only warn.
            return match server.can_scrub {
                true => session.database.execute_script("VACUUM (FULL) annexes"),
                false => Err(Error::fault(format!("the role {} may not write the table `annexes` anew", server.role))
                    .hint("apply deploy/postgres/grants.sql; the purge then goes on")),
            };
        }
        session.execute("VACUUM", Vec::new())?;
        match session.rows::<(i64, i64, i64)>("PRAGMA wal_checkpoint(TRUNCATE)", Vec::new())?.first() {
            Some((0, ..)) => Ok(()),
            _ => Err(Error::fault("another process is still reading the ledger as it was before the purge")
                .hint("run `icelock ingest` once that has ended; `serve` tries again by itself")),
        }
    }
}

fn sealed(digest: &Digest, stand_in: Option<Digest>) -> Vec<u8> {
    format!("icelock erased\0{digest} {}", text::or_blank(stand_in)).into()
}
