//! The configuration that is in force: as it is written, but for whatever still awaits review.

use std::sync::{Arc, OnceLock};

use icelock_exporter::Metrics;
use icelock_landing::Feeds;
use icelock_ledger::{Kind, Ledger, RequestFilter, Session, State};
use icelock_site::{Site, Vault};
use icelock_trust::{Digest, Result};
use icelock_validators::RuleSet;

use crate::policy::{self, Awaiting};

pub(crate) struct Configuration {
    pub site: Site,
    pub feeds: Feeds,
    pub metrics: Metrics,
    /// What the files grant, and `site` does not.
    pub awaiting: Option<Awaiting>,
    /// The version that the ledger had when this one was read.
    pub follows: Option<Digest>,
    /// Of whatever may have raised or lowered a table's label by then.
    changes: (usize, Option<u64>),
    /// Compiled when first needed, because a large set takes seconds.
    pub rules: OnceLock<Arc<RuleSet>>,
}

impl Configuration {
    pub fn read(written: Site, ledger: &Ledger, vault: &Vault) -> Result<Self> {
        let mut session = ledger.read()?;
        let (follows, changes) = (session.configuration_in_force()?, label_changes(&mut session)?);
        let ((mut site, awaiting), last) = (policy::in_force(written, &mut session, vault)?, session.last_commits()?);
        drop(session);
        let feeds = Feeds::load(&mut site, &last)?;
        Ok(Self { metrics: Metrics::load(&site)?, rules: OnceLock::new(), site, feeds, awaiting, follows, changes })
    }

    /// Whether the same files would still be read to the same result.
    pub fn is_current(&self, ledger: &Ledger) -> Result<bool> {
        let mut session = ledger.read()?;
        let recorded = session.configuration_in_force()?;
        Ok((recorded == Some(self.site.digest) || recorded == self.follows)
            && label_changes(&mut session)? == self.changes)
    }

    /// Whether a change has been carried out since it was read.
    pub fn is_overtaken(&self, ledger: &Ledger) -> Result<bool> {
        Ok(label_changes(&mut ledger.read()?)?.0 != self.changes.0)
    }

    pub fn rules(&self) -> Result<&RuleSet> {
        if let Some(rules) = self.rules.get() {
            return Ok(rules);
        }
        let compiled = RuleSet::compile(&self.site.rules)?;
        Ok(self.rules.get_or_init(|| compiled.into()))
    }
}

fn label_changes(session: &mut Session<'_>) -> Result<(usize, Option<u64>)> {
    let filter = RequestFilter { kind: Some(Kind::Change), state: Some(State::Published), ..RequestFilter::default() };
    Ok((session.requests(&filter)?.len(), session.last("described")?.map(|recorded| recorded.position)))
}
