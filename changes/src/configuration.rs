//! The configuration that is in force: as it is written, but for whatever still awaits review.

use std::sync::{Arc, OnceLock};

use icelock_base::{Digest, Result};
use icelock_contracts::Contract;
use icelock_exporter::Metrics;
use icelock_lakehouse::Lakehouse;
use icelock_landing::Feeds;
use icelock_ledger::{EventKind, Kind, Ledger, RequestFilter, Session, State};
use icelock_site::{Feed, SETTINGS, Site, Source, TableName, Vault};
use icelock_validators::RuleSet;

use crate::policy::{
    Awaiting, {self},
};

pub struct Configuration {
    pub site: Site,
    pub feeds: Feeds,
    pub metrics: Metrics,
    /// What the files grant, and `site` does not.
    pub awaiting: Option<Awaiting>,
    /// What would be in force then. It must be sound before anyone is asked to approve it.
    pub wanted: Option<Box<Configuration>>,
    /// The version that the ledger had when this one was read.
    pub follows: Option<Digest>,
    /// Of whatever may have raised or lowered a table's label by then.
    changes: (usize, Option<u64>),
    /// Compiled when first needed, because a large set takes seconds.
    pub rules: OnceLock<Arc<RuleSet>>,
}

impl Configuration {
    pub fn read(written: Site, ledger: &Ledger, vault: &Vault, lakehouse: &Lakehouse) -> Result<Self> {
        Metrics::require_known_names(&written)?;
        let mut session = ledger.read()?;
        let follows = session.configuration_in_force()?;
        let changes = label_changes(&mut session)?;
        let (site, awaiting) = policy::in_force(written.clone(), &mut session, vault)?;
        let last = session.last_commits()?;
        drop(session);

        let load = |mut site: Site| -> Result<Self> {
            let feeds = Feeds::load(&mut site, &last)?;
            let metrics = Metrics::load(&site)?;
            Ok(Self { site, feeds, metrics, awaiting: None, wanted: None, follows, changes, rules: OnceLock::new() })
        };
        let wanted = awaiting.as_ref().map(|_| load(written)).transpose()?;
        let mut configuration = Self { awaiting, ..load(site)? };
        let mut contracts = Vec::new();
        if let Some(wanted) = wanted {
            configuration.metrics.tighten(&wanted.site.metrics, &configuration.site);
            for feed in wanted.site.feeds.values() {
                if configuration.site.labels.parse(&feed.label.to_string()).is_err() {
                    configuration.hold_back(&feed.table, SETTINGS);
                }
                contracts.extend(configuration.edited_contract(feed, Some(&feed.contract)));
            }
            configuration.wanted = Some(wanted.into());
        }
        configuration.feeds.classify_at_once(&configuration.site, contracts, &last, lakehouse)?;
        Ok(configuration)
    }

    /// A version of a feed's contract that is not in force, with its table. If it is gone, or if it or its labels
    /// cannot be read, the table is held back.
    pub fn edited_contract(&mut self, feed: &Feed, edited: Option<&Source>) -> Option<(TableName, Contract)> {
        let contract = edited.and_then(|source| Contract::parse(source, feed.object.as_deref()).ok());
        let Some(contract) = contract.filter(|contract| contract.classified(&self.site.labels).is_ok()) else {
            self.hold_back(&feed.table, &feed.contract.name);
            return None;
        };
        Some((feed.table.clone(), contract))
    }

    /// An edit of `file` that cannot be read may have raised any label of the table, so nothing of it is exported, and
    /// only the highest level sees its values.
    pub fn hold_back(&mut self, table: &TableName, file: &str) {
        self.feeds.mask_all_columns(&self.site, table);
        self.metrics.suspend(table, file);
    }

    /// Takes over the scan rules of another version, if they are the same and are compiled.
    pub fn share_rules_of(&self, other: &Self) {
        if let Some(rules) = other.rules.get().filter(|rules| rules.digest == Source::digest_of_all(&self.site.rules)) {
            self.rules.get_or_init(|| rules.clone());
        }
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
    Ok((session.requests(&filter)?.len(), session.last(EventKind::Described)?.map(|recorded| recorded.position)))
}
