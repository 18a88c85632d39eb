//! Erasing what can quote data. Entries name annexes by salted digest, so the tree still verifies
//! without them.

use icelock_base::{Digest, Error, Result, Salt, text};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::store::{Argument, damaged, from_json, to_json};
use crate::{Action, Event, Kind, Ledger, RequestId, Session, Transaction};

/// A tombstone, which lists what was erased. An audit accepts that exactly these annexes and files
/// are gone.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Erasure {
    /// The change that erased them. It is null if they were erased because the vault's retention
    /// ended.
    pub by: Option<RequestId>,
    pub annexes: Vec<Digest>,
    pub vault: Vec<Digest>,
    /// Pairs of an annex that is also erased and its replacement, which lacks the purged values.
    pub replaced: Vec<[Digest; 2]>,
}

/// An annex as the database holds it.
pub(crate) enum Annex {
    Intact { salt: String, body: String },
    Erased { replacement: Option<Digest> },
}

impl Erasure {
    /// Returns each annex that is erased, together with its replacement if it has one.
    pub(crate) fn erased_annexes(&self) -> impl Iterator<Item = (Digest, Option<Digest>)> {
        let without_replacement = self.annexes.iter().map(|annex| (*annex, None));
        let with_replacement = self.replaced.iter().map(|[old, new]| (*old, Some(*new)));
        without_replacement.chain(with_replacement)
    }
}

impl Session<'_> {
    /// Does the same as [`Session::annex`], but returns `None` for an annex that a purge erased and
    /// did not replace.
    pub fn annex_unless_erased<T: DeserializeOwned>(
        &mut self,
        digest: &Digest,
    ) -> Result<Option<T>> {
        Ok(self
            .annex_or_replacement(digest)?
            .map(|(_, content)| content))
    }

    pub fn is_erased(&mut self, annex: &Digest) -> Result<bool> {
        Ok(matches!(self.stored_annex(annex)?, Annex::Erased { .. }))
    }

    /// Returns the digest and the content of an annex, or of its latest replacement if a purge has
    /// replaced it. Returns `None` if it was erased without a replacement.
    pub fn annex_or_replacement<T: DeserializeOwned>(
        &mut self,
        digest: &Digest,
    ) -> Result<Option<(Digest, T)>> {
        match self.stored_annex(digest)? {
            Annex::Intact { body, .. } => Ok(Some((*digest, from_json(&body)?))),
            Annex::Erased { replacement: None } => Ok(None),
            Annex::Erased {
                replacement: Some(replacement),
            } => self.annex_or_replacement(&replacement),
        }
    }

    /// Reads an annex's row. Fails unless it still has its digest, or holds the site's seal of its
    /// erasure.
    pub(crate) fn stored_annex(&mut self, digest: &Digest) -> Result<Annex> {
        let sql = "SELECT salt, body FROM annexes WHERE digest = $1";
        let Some((salt, body)) = self
            .rows::<(String, String)>(sql, vec![Argument::text(digest)])?
            .pop()
        else {
            return Err(damaged(format_args!(
                "the annex {} is missing",
                digest.short()
            )));
        };

        if Salt(salt.clone()).digest(&body) == *digest {
            return Ok(Annex::Intact { salt, body });
        }
        if let Ok((replacement, seal)) = from_json::<(Option<Digest>, String)>(&body)
            && self.is_valid_seal(&erasure_seal_message(digest, replacement), &seal)
        {
            return Ok(Annex::Erased { replacement });
        }
        Err(damaged(format_args!(
            "the annex {} no longer has its digest",
            digest.short()
        )))
    }

    /// Returns a pending or approved purge of rows that have reached this table, or an erasure that
    /// has begun to remove some, if there is one.
    pub fn open_purge(&mut self, table: &TableName) -> Result<Option<RequestId>> {
        for change in self.pending_or_approved(Kind::Change)? {
            if !change.has_table(table) {
                continue;
            }
            if change.action() == Some(Action::Erase) && self.has_begun(&change)? {
                return Ok(Some(change.id));
            }
            if change.action() != Some(Action::Purge) {
                continue;
            }

            let has_reached_table = self
                .dossier(&change)?
                .change()
                .is_some_and(|purge| purge.snapshot.is_some());
            if has_reached_table {
                return Ok(Some(change.id));
            }
        }
        Ok(None)
    }

    /// Returns whether a change has listed where else its rows are. That is the first step of an
    /// erasure, and of the deletion of a dropped table.
    pub fn has_listed(&mut self, change: RequestId) -> Result<bool> {
        let history = self.history(change)?;
        Ok(history
            .iter()
            .any(|recorded| matches!(recorded.entry.event, Event::Listed(_))))
    }

    /// Returns whether a purge, an erasure or a drop has deleted a delivery's originals.
    pub fn were_originals_erased(&mut self, delivery: RequestId) -> Result<bool> {
        let history = self.history(delivery)?;
        Ok(history.iter().any(|recorded| match &recorded.entry.event {
            Event::Erased(erasure) => erasure.by.is_some() && !erasure.vault.is_empty(),
            other => matches!(other, Event::Purged { .. }),
        }))
    }

    /// Returns the annexes that were attached to a request, and are not erased.
    pub fn annexes_of(&mut self, id: RequestId) -> Result<Vec<Digest>> {
        let sql = "SELECT digest FROM annexes WHERE request = $1 AND salt <> ''";
        self.rows::<(String,)>(sql, vec![Argument::text(id)])?
            .iter()
            .map(|(digest,)| digest.parse())
            .collect()
    }
}

impl Transaction<'_> {
    /// Erases an annex. The site's seal takes its place, so that no one else can make a finding
    /// vanish.
    pub(crate) fn erase_annex(
        &mut self,
        digest: Digest,
        replacement: Option<Digest>,
    ) -> Result<()> {
        let seal = self.seal(&erasure_seal_message(&digest, replacement))?;
        let body = to_json(&(replacement, seal))?;
        let sql = "UPDATE annexes SET salt = '', body = $1 WHERE digest = $2";
        self.execute(sql, vec![Argument::text(body), Argument::text(digest)])
    }
}

impl Ledger {
    /// Rewrites the database, because its free pages and its write-ahead log still hold what was
    /// erased.
    pub fn scrub(&self) -> Result<()> {
        let mut session = self.session_without_transaction();

        if let Some(server) = session.server()? {
            // Without this privilege, PostgreSQL would skip the table and only warn.
            if !server.can_scrub {
                return Err(Error::fault(format!(
                    "the role {} may not write the table `annexes` anew",
                    server.role
                ))
                .hint("apply deploy/postgres/grants.sql; the purge then goes on"));
            }
            return session.database.execute_script("VACUUM (FULL) annexes");
        }

        session.execute("VACUUM", Vec::new())?;
        // The first column is 0 unless another connection kept SQLite from emptying its write-ahead
        // log.
        match session
            .rows::<(i64, i64, i64)>("PRAGMA wal_checkpoint(TRUNCATE)", Vec::new())?
            .first()
        {
            Some((0, ..)) => Ok(()),
            _ => Err(Error::fault(
                "another process is still reading the ledger as it was before the purge",
            )
            .hint("run `icelock ingest` once that has ended; `serve` tries again by itself")),
        }
    }
}

/// Returns the bytes that the seal of an erased annex signs.
fn erasure_seal_message(digest: &Digest, replacement: Option<Digest>) -> Vec<u8> {
    format!("icelock erased\0{digest} {}", text::or_blank(replacement)).into()
}
