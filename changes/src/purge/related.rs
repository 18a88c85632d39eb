//! Tracing which of a table's deliveries share rows, and so may share a spill.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::Result;
use icelock_ledger::{Effect, Kind, Request, RequestFilter, RequestId, State};
use icelock_site::TableName;

use super::plan::effect_of;
use crate::Changer;

/// The deliveries to one table that have not been purged.
pub(super) struct TableDeliveries {
    deliveries: Vec<Request>,
    /// The effect of each delivery that was compared with main.
    effects: BTreeMap<RequestId, Effect>,
    first_published: Option<RequestId>,
}

impl TableDeliveries {
    pub fn read(changer: &Changer<'_>, table: &TableName) -> Result<Self> {
        let imports = RequestFilter {
            kind: Some(Kind::Import),
            ..RequestFilter::default()
        };
        let mut deliveries = super::parts_in(table, &changer.ledger.read()?.requests(&imports)?);
        deliveries.retain(|delivery| delivery.state != State::Purged);

        let mut effects = BTreeMap::new();
        for delivery in &deliveries {
            if let Some(effect) = effect_of(changer, delivery)? {
                effects.insert(delivery.id, effect);
            }
        }

        let first_published = deliveries
            .iter()
            .find(|delivery| delivery.snapshot.is_some())
            .map(|first| first.id);
        Ok(Self {
            deliveries,
            effects,
            first_published,
        })
    }

    pub fn contains(&self, id: RequestId) -> bool {
        self.deliveries.iter().any(|delivery| delivery.id == id)
    }

    pub fn effect(&self, id: RequestId) -> Option<&Effect> {
        self.effects.get(&id)
    }

    /// Returns the deliveries that these origins stand for. An origin with another site's name
    /// belongs to a whole table, which is always its table's first delivery.
    pub fn deliveries_in(&self, rows_by_origin: &BTreeMap<String, u64>) -> BTreeSet<RequestId> {
        rows_by_origin
            .keys()
            .filter_map(|origin| origin.parse::<RequestId>().ok().or(self.first_published))
            .collect()
    }

    /// Returns the upserts that changed rows of the `purged` deliveries, and kept some of their
    /// values.
    pub fn keeping_values_of(
        &self,
        changer: &Changer<'_>,
        purged: &[RequestId],
    ) -> Result<Vec<RequestId>> {
        let mut sources = BTreeSet::from_iter(purged.iter().copied());
        let mut keeping = Vec::new();
        for delivery in &self.deliveries {
            let has_changed_a_source = self.effect(delivery.id).is_some_and(|effect| {
                effect.changed > 0 && !self.deliveries_in(&effect.overwrites).is_disjoint(&sources)
            });
            if !has_changed_a_source || purged.contains(&delivery.id) {
                continue;
            }
            let dossier = changer.ledger.read()?.dossier(delivery)?;
            if dossier
                .import()
                .and_then(|import| import.upsert.as_ref())
                .is_some_and(|upsert| !upsert.kept_columns.is_empty())
            {
                sources.insert(delivery.id);
                keeping.push(delivery.id);
            }
        }
        Ok(keeping)
    }

    /// Returns whether any delivery with the same manifest as `resend` was compared with main.
    pub fn was_manifest_compared(&self, resend: &Request) -> bool {
        let manifest_of = |delivery: &Request| delivery.manifest().map(|manifest| manifest.digest);
        self.deliveries.iter().any(|delivery| {
            self.effects.contains_key(&delivery.id) && manifest_of(delivery) == manifest_of(resend)
        })
    }

    /// Returns the suspects, the deliveries from which their rows descend, and those that repeat
    /// rows of any of these.
    pub fn sharing_rows_with(&self, suspects: BTreeSet<RequestId>) -> Vec<RequestId> {
        // Going from the newest delivery to the oldest follows each chain of corrections back in
        // one pass.
        let mut sources = suspects;
        for (id, effect) in self.effects.iter().rev() {
            if sources.contains(id) {
                sources.extend(self.deliveries_in(&effect.repeats));
                if effect.changed > 0 {
                    sources.extend(self.deliveries_in(&effect.overwrites));
                }
            }
        }

        let mut sharing = Vec::new();
        for delivery in &self.deliveries {
            let repeats_a_source = self
                .effect(delivery.id)
                .is_some_and(|effect| !self.deliveries_in(&effect.repeats).is_disjoint(&sources));
            if sources.contains(&delivery.id) || repeats_a_source {
                sharing.push(delivery.id);
            }
        }
        sharing
    }
}
