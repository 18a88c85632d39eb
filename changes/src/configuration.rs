//! The configuration that is in force. It is what the files say, except for whatever still awaits
//! review.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use icelock_base::{Digest, Result};
use icelock_contracts::Contract;
use icelock_exporter::Metrics;
use icelock_lakehouse::Lakehouse;
use icelock_landing::{Feeds, rule_sources};
use icelock_ledger::{EventKind, FileSet, Kind, Ledger, RequestFilter, Session, State};
use icelock_site::{Feed, FileType, SETTINGS, Site, Source, TableName, Vault};
use icelock_validators::RuleSet;

use crate::policy::{PendingEdit, site_in_force};
use crate::rule_cache;

/// One version of a site's settings, with its contracts and metric files loaded.
pub struct Configuration {
    pub site: Site,
    pub feeds: Feeds,
    pub metrics: Metrics,
    /// The edit that awaits review, if the files grant something that `site` does not.
    pub awaiting: Option<PendingEdit>,
    /// The configuration that would be in force if that edit were approved. It must be valid before
    /// anyone is asked to approve it.
    pub wanted: Option<Box<Configuration>>,
    /// The version that the ledger had recorded when this one was read.
    pub ledger_version: Option<Digest>,
    /// The label changes that the ledger had recorded when this version was read.
    label_changes: LabelChanges,
    /// The scan rules. They are compiled, or read from their cache, when first needed.
    pub rules: OnceLock<Arc<RuleSet>>,
    /// The annex of the scan rules that each feed had put in force when this version was read.
    delivered_rules: BTreeMap<String, Digest>,
}

/// What a configuration is read for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Anything,
    /// Requests are only listed, so a contract is parsed only if one of its labels is needed.
    Listing,
}

/// A summary of the ledger's entries that may have raised or lowered a table's label.
#[derive(Clone, Copy, PartialEq)]
struct LabelChanges {
    /// The number of changes that have been carried out.
    published_changes: usize,
    /// The position of the last entry that updated a table's descriptions and labels without
    /// review.
    last_described: Option<u64>,
}

impl Configuration {
    /// Works out what is in force, given the configuration as it is `written` in the site's files.
    pub fn read(
        written: Site,
        ledger: &Ledger,
        vault: &Vault,
        lakehouse: &Lakehouse,
    ) -> Result<Self> {
        Self::read_for(Purpose::Anything, written, ledger, vault, lakehouse)
    }

    /// Works like [`Self::read`]. The result may be fit only for its purpose.
    pub fn read_for(
        purpose: Purpose,
        written: Site,
        ledger: &Ledger,
        vault: &Vault,
        lakehouse: &Lakehouse,
    ) -> Result<Self> {
        Metrics::require_known_names(&written)?;

        let mut session = ledger.read()?;
        let ledger_version = session.configuration_in_force()?;
        let label_changes = LabelChanges::read(&mut session)?;
        let (site, pending_edit) = site_in_force(written.clone(), &mut session, vault)?;
        let last_commits = session.last_commits()?;
        let delivered_rules = delivered_rules(&site, &mut session)?;
        drop(session);

        // Contracts that the ledger has not recorded yet may be broken, and must be found so now.
        let defers_contracts = purpose == Purpose::Listing
            && pending_edit.is_none()
            && ledger_version == Some(site.digest);
        let load = |mut site: Site| -> Result<Self> {
            let feeds = if defers_contracts {
                Feeds::defer(&mut site, last_commits.clone(), lakehouse)
            } else {
                Feeds::load(&mut site, &last_commits)?
            };
            let metrics = Metrics::load(&site)?;
            Ok(Self {
                site,
                feeds,
                metrics,
                awaiting: None,
                wanted: None,
                ledger_version,
                label_changes,
                rules: OnceLock::new(),
                delivered_rules: delivered_rules.clone(),
            })
        };
        let wanted = if pending_edit.is_some() {
            Some(load(written)?)
        } else {
            None
        };
        let mut configuration = load(site)?;
        configuration.awaiting = pending_edit;

        let mut edited_contracts = Vec::new();
        if let Some(wanted) = wanted {
            edited_contracts = configuration.apply_restrictions_of(&wanted.site);
            configuration.wanted = Some(Box::new(wanted));
        }
        configuration.feeds.apply_raised_classifications(
            &configuration.site,
            edited_contracts,
            &last_commits,
            lakehouse,
        )?;
        Ok(configuration)
    }

    /// Parses a version of a feed's contract that is not in force, and returns its object for each
    /// table. If that version is gone, or if an object or its labels cannot be read, this holds the
    /// table back instead.
    pub fn edited_contract(
        &mut self,
        feed: &Feed,
        edited: Option<&Source>,
    ) -> Vec<(TableName, Contract)> {
        // The contract of a list of files is built in, so no edit can raise a label in it.
        if feed.files.is_some() {
            return Vec::new();
        }
        let mut objects = Vec::new();
        for table in &feed.tables {
            if let Some(source) = edited
                && let Ok(contract) = Contract::parse(source, table.object.as_deref())
                && contract.classified(&self.site.labels).is_ok()
            {
                objects.push((table.name.clone(), contract));
            } else {
                self.hold_back(&table.name, &feed.contract.name);
            }
        }
        objects
    }

    /// Closes a table to exports, and lets only the highest level see its values. This is needed
    /// when an edit of `file` cannot be read, because that edit may have raised any label of the
    /// table.
    pub fn hold_back(&mut self, table: &TableName, file: &str) {
        self.feeds.mask_all_columns(&self.site, table);
        self.metrics.suspend(table, file);
    }

    /// Takes over the scan rules of another version, if they are the same and are compiled.
    pub fn share_rules_of(&self, other: &Self) {
        if let Some(rules) = other.rules.get()
            && Source::digest_of_all(&other.site.rules) == Source::digest_of_all(&self.site.rules)
            && other.delivered_rules == self.delivered_rules
        {
            self.rules.get_or_init(|| rules.clone());
        }
    }

    /// Returns whether reading the same files again would give the same configuration.
    pub fn is_current(&self, ledger: &Ledger) -> Result<bool> {
        let mut session = ledger.read()?;
        let recorded = session.configuration_in_force()?;
        if recorded != Some(self.site.digest) && recorded != self.ledger_version {
            return Ok(false);
        }

        Ok(LabelChanges::read(&mut session)? == self.label_changes
            && delivered_rules(&self.site, &mut session)? == self.delivered_rules)
    }

    /// Returns the site's own scan rules together with those that feeds have put in force, and
    /// loads them on the first call.
    pub fn rules(&self, ledger: &Ledger) -> Result<&RuleSet> {
        if let Some(rules) = self.rules.get() {
            return Ok(rules);
        }

        let mut sources = self.site.rules.clone();
        for (feed, annex) in &self.delivered_rules {
            sources.extend(rule_sources(ledger, feed, annex)?);
        }
        let compiled = rule_cache::compile(&sources, &self.site.layout, ledger)?;
        Ok(self.rules.get_or_init(|| compiled.into()))
    }

    /// Returns whether a change has been carried out since this version was read.
    pub fn predates_a_change(&self, ledger: &Ledger) -> Result<bool> {
        let current = LabelChanges::read(&mut ledger.read()?)?;
        Ok(current.published_changes != self.label_changes.published_changes)
    }

    /// Applies whatever an edit that awaits review makes stricter in the metric files and the
    /// feeds' labels. Returns the edit's contracts, whose classifications apply at once too.
    fn apply_restrictions_of(&mut self, edited: &Site) -> Vec<(TableName, Contract)> {
        self.metrics.tighten(&edited.metrics, &self.site);

        let mut contracts = Vec::new();
        for feed in edited.feeds.values() {
            let is_label_unknown = self.site.labels.parse(&feed.label.to_string()).is_err();
            if is_label_unknown {
                for table in feed.table_names() {
                    self.hold_back(table, SETTINGS);
                }
            }
            contracts.extend(self.edited_contract(feed, Some(&feed.contract)));
        }
        contracts
    }
}

fn delivered_rules(site: &Site, session: &mut Session<'_>) -> Result<BTreeMap<String, Digest>> {
    let mut annexes = BTreeMap::new();
    for feed in site
        .feeds
        .values()
        .filter(|feed| feed.brings(FileType::Yara))
    {
        if let Some((
            _,
            FileSet {
                rules: Some(annex), ..
            },
        )) = session.files_in_force(&feed.name)?
        {
            annexes.insert(feed.name.clone(), annex);
        }
    }
    Ok(annexes)
}

impl LabelChanges {
    fn read(session: &mut Session<'_>) -> Result<Self> {
        let published = RequestFilter {
            kind: Some(Kind::Change),
            state: Some(State::Published),
            ..RequestFilter::default()
        };
        let published_changes = session.requests(&published)?.len();
        let last_described = session
            .last(EventKind::Described)?
            .map(|recorded| recorded.position);
        Ok(Self {
            published_changes,
            last_described,
        })
    }
}
