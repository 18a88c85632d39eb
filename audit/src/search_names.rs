//! The names by which one viewer can search the ledger.

use icelock_base::{Error, Result, text};
use icelock_review::exports::list_metrics;
use icelock_review::{Gate, Viewer};

use crate::search::{AuditQuery, matching_entries};

/// The people, feeds, tables and metrics that the site has today, as far as a viewer may see them.
pub struct SearchNames {
    pub actors: Vec<String>,
    pub feeds: Vec<String>,
    pub tables: Vec<String>,
    pub metrics: Vec<String>,
    /// The metrics' labels, since a metric's very name can be classified.
    pub labels: Vec<String>,
}

impl SearchNames {
    pub fn of(gate: &Gate, viewer: Viewer<'_>) -> Self {
        let site = gate.site();
        // A metric file that cannot be used must not stop a search.
        let visible = list_metrics(gate, viewer).unwrap_or_default().into_iter();
        let (mut metrics, labels): (Vec<_>, _) =
            visible.map(|metric| (metric.name, metric.label)).unzip();
        metrics.sort();
        metrics.dedup();
        Self {
            actors: site.people.keys().cloned().collect(),
            feeds: site
                .feeds
                .values()
                .filter(|feed| viewer.sees_feed(feed))
                .map(|feed| feed.name.clone())
                .collect(),
            tables: site
                .labelled_tables()
                .into_iter()
                .filter(|table| viewer.sees_table(site, table))
                .map(ToString::to_string)
                .collect(),
            metrics,
            labels,
        }
    }

    /// Returns each list with the name of the query's field that takes one of its items.
    pub fn by_field(&self) -> [(&'static str, &[String]); 4] {
        [
            ("actor", &self.actors),
            ("feed", &self.feeds),
            ("table", &self.tables),
            ("metric", &self.metrics),
        ]
    }
}

/// Fails if a query names something that is neither in the site today nor in any entry. What the
/// viewer may not see counts as absent from both.
pub(crate) fn require_known_names(
    gate: &Gate,
    viewer: Viewer<'_>,
    query: &AuditQuery,
) -> Result<()> {
    let any = AuditQuery {
        limit: Some(1),
        ..AuditQuery::default()
    };
    let is_on_ledger = |mut alone: AuditQuery| loop {
        let page = matching_entries(gate, viewer, &alone)?;
        alone.before = page.older.and_then(|older| older.parse().ok());
        if !page.items.is_empty() || alone.before.is_none() {
            return Ok::<_, Error>(!page.items.is_empty());
        }
    };

    if let Some(id) = query.request
        && !gate.may_open(viewer, id)
    {
        return Err(
            Error::invalid(format!("there is no request {id} that you may see"))
                .hint("check the id")
                .in_field("request"),
        );
    }
    if let Some(snapshot) = query.snapshot
        && !is_on_ledger(AuditQuery {
            snapshot: Some(snapshot),
            ..any.clone()
        })?
    {
        return Err(Error::invalid(format!(
            "the ledger has no snapshot {snapshot} that you may see"
        ))
        .hint("copy the id from the table's history")
        .in_field("snapshot"));
    }

    let names = SearchNames::of(gate, viewer);
    let fields = [
        (
            "actor",
            &query.actor,
            names.actors,
            AuditQuery {
                actor: query.actor.clone(),
                ..any.clone()
            },
        ),
        (
            "feed",
            &query.feed,
            names.feeds,
            AuditQuery {
                feed: query.feed.clone(),
                ..any.clone()
            },
        ),
        (
            "table",
            &query.table,
            names.tables,
            AuditQuery {
                table: query.table.clone(),
                ..any.clone()
            },
        ),
        (
            "metric",
            &query.metric,
            names.metrics,
            AuditQuery {
                metric: query.metric.clone(),
                ..any.clone()
            },
        ),
    ];
    for (field, typed, known, alone) in fields {
        if let Some(typed) = typed
            && !known.contains(typed)
            && !is_on_ledger(alone)?
        {
            return Err(Error::invalid(format!(
                "there is no {field} {:?} that you may see",
                text::clipped(typed)
            ))
            .hint(text::suggest(typed, known.iter().map(String::as_str)))
            .in_field(field));
        }
    }
    Ok(())
}
