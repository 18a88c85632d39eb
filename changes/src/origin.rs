//! Finding the rows that came from some deliveries, in their table and beyond it.
//!
//! A row's *origin* is the value of its `_delivery` column, which is normally the id of the
//! delivery that brought it. Rows that were transferred here have origins with
//! the other site's name and a colon instead.

use std::collections::BTreeSet;

use icelock_base::{Result, text};
use icelock_contracts::DELIVERY_COLUMN;
use icelock_lakehouse::{RowRemover, Table};
use icelock_ledger::{Elsewhere, Kind, Request, RequestFilter, State};

use crate::Changer;

/// The other deliveries that [`find_elsewhere`] counts as having the same rows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Overlap {
    /// Those that sent one of the rows again unchanged.
    Repeated,
    /// Also the corrections that changed one of the rows, since they may have brought its other
    /// values again.
    RepeatedOrChanged,
}

/// Returns a function that tells whether an origin belongs to one of these deliveries.
pub(crate) fn origin_matcher(
    changer: &Changer<'_>,
    deliveries: &[Request],
) -> Result<impl Fn(&str) -> bool + use<>> {
    let origins = Origins::of(changer, deliveries)?;
    Ok(move |origin: &str| {
        origins.listed.contains(origin) || (origins.has_all_foreign && origin.contains(':'))
    })
}

/// Returns a condition in SQL that holds for the same rows as [`origin_matcher`].
pub(crate) fn origin_condition_in_sql(
    changer: &Changer<'_>,
    deliveries: &[Request],
) -> Result<String> {
    let origins = Origins::of(changer, deliveries)?;
    let ids = text::list(
        origins
            .listed
            .iter()
            .map(|origin| format!("'{}'", origin.replace('\'', "''"))),
    );
    let or_transferred = if origins.has_all_foreign {
        format!(" OR {DELIVERY_COLUMN} LIKE '%:%'")
    } else {
        String::new()
    };
    Ok(format!("({DELIVERY_COLUMN} IN ({ids}){or_transferred})"))
}

/// Lists the holds, releases, pending exports and other deliveries that have, or have read, the
/// rows of these deliveries. `sieve` selects those rows.
pub(crate) fn find_elsewhere(
    changer: &Changer<'_>,
    deliveries: &[Request],
    table: &Table,
    sieve: &mut RowRemover<'_>,
    overlap: Overlap,
) -> Result<Elsewhere> {
    let mut elsewhere = Elsewhere::default();
    for (name, hold) in table.holds() {
        if sieve.count_unwanted(table, Some(hold.snapshot))? > 0 {
            elsewhere.holds.push(name);
        }
    }

    let matches_origin = origin_matcher(changer, deliveries)?;
    let mut session = changer.ledger.read()?;

    let mut releases = BTreeSet::new();
    for delivery in deliveries
        .iter()
        .filter(|delivery| delivery.snapshot.is_some())
    {
        releases.extend(session.releases_with(delivery)?);
    }
    elsewhere.releases.extend(releases);
    elsewhere.pending_exports = session.pending_exports_of(deliveries)?;

    let imports = session.requests(&RequestFilter {
        kind: Some(Kind::Import),
        ..RequestFilter::default()
    })?;
    for other in &imports {
        if !other.has_table(&table.name) || other.digest.is_none() || other.state == State::Purged {
            continue;
        }
        let dossier = session.dossier(&other.for_table(&table.name))?;
        let Some(effect) = dossier.import().and_then(|import| import.effect.as_ref()) else {
            continue;
        };

        let repeats_rows = effect.repeats.keys().any(|origin| matches_origin(origin));
        let changes_rows = effect.changed > 0
            && effect
                .overwrites
                .keys()
                .any(|origin| matches_origin(origin));
        if repeats_rows || (changes_rows && overlap == Overlap::RepeatedOrChanged) {
            elsewhere.also_in.push(other.id);
        }
    }
    Ok(elsewhere)
}

/// Adds what was found for one table to what was found for the others.
pub(crate) fn merge_elsewhere(all: &mut Elsewhere, more: Elsewhere) {
    fn add_new<T: PartialEq>(all: &mut Vec<T>, mut more: Vec<T>) {
        more.retain(|item| !all.contains(item));
        all.extend(more);
    }
    add_new(&mut all.holds, more.holds);
    add_new(&mut all.releases, more.releases);
    add_new(&mut all.pending_exports, more.pending_exports);
    add_new(&mut all.also_in, more.also_in);
}

/// The origins of some deliveries' rows.
#[derive(Default)]
struct Origins {
    listed: BTreeSet<String>,
    /// Whether one of the deliveries is a whole table whose origins were not recorded. Every row
    /// from another site then counts as its own, so that a purge misses none.
    has_all_foreign: bool,
}

impl Origins {
    fn of(changer: &Changer<'_>, deliveries: &[Request]) -> Result<Self> {
        let mut origins = Self::default();
        for delivery in deliveries {
            origins.listed.insert(delivery.id.to_string());
            if delivery.snapshot.is_none() {
                continue;
            }
            let dossier = changer.ledger.read()?.dossier(delivery)?;
            let Some(import) = dossier.import() else {
                continue;
            };
            match &import.transfer {
                Some(transfer) => origins.listed.extend(transfer.origins.iter().cloned()),
                None => origins.has_all_foreign |= import.transferred_from.is_some(),
            }
        }
        Ok(origins)
    }
}
