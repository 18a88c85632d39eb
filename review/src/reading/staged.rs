//! The three tables that a delivery's reviewers can query: `staged`, `main` and `result`.

use icelock_base::{Error, Result, text};
use icelock_lakehouse::reading::{Merging, Staged, WrittenName};
use icelock_ledger::{Dossier, Kind, Request, State};
use icelock_site::{Site, TableName};
use icelock_trust::{Person, Role};

use super::permit::{Permit, require_open};
use super::query::{Resolved, matching};
use crate::Gate;

/// Returns whether a person who sees a request may query it.
pub(crate) fn may_query(site: &Site, person: &Person, request: &Request) -> bool {
    require_may_query(site, person, request).is_ok()
}

/// Fails unless a person who sees a request may query it now.
pub(super) fn delivery_to_query(gate: &Gate, person: &Person, request: &Request) -> Result<()> {
    require_may_query(gate.site(), person, request)?;
    let mut session = gate.ledger().read()?;
    for table in request.tables() {
        require_open(&mut session, table)?;
    }
    Ok(())
}

fn require_may_query(site: &Site, person: &Person, request: &Request) -> Result<()> {
    let id = request.id;
    if id.kind != Kind::Import {
        return Err(Error::invalid(format!("{id} is not a delivery")).hint("give an id like I-12"));
    }

    // A sender must not read main by sending a delivery, whatever other roles they have.
    let feed = request.feed().and_then(|name| site.feeds.get(name));
    let is_its_reviewer = person.is(Role::Reviewer)
        && feed.is_some_and(|feed| feed.quorum.admits_reviewer(&person.name))
        && !request.is_by(person);
    if !is_its_reviewer {
        return Err(
            Error::refused(format!("{} is not a reviewer of {id}", person.name))
                .hint("only those who may approve a delivery query it"),
        );
    }

    require_not_concealed(request)?;
    if !matches!(request.state, State::Pending | State::Approved) || request.is_partly_published() {
        return Err(Error::refused(format!(
            "{id} is {}, so it has no staged rows",
            request.state
        ))
        .hint(format!(
            "a reader finds its published rows with WHERE _delivery = '{id}'"
        )));
    }
    Ok(())
}

pub(super) fn require_not_concealed(delivery: &Request) -> Result<()> {
    match delivery.concealed_by() {
        Some(purge) => Err(Error::refused(format!(
            "the rows of {} are hidden by the purge {purge}",
            delivery.id
        ))
        .hint(format!("see `icelock show {purge}`"))),
        None => Ok(()),
    }
}

/// Returns what a name stands for, if it is one of the three, or one of them followed by the name
/// of one of the delivery's tables.
pub(super) fn staged_source(
    gate: &Gate,
    person: &Person,
    delivery: &Request,
    written: &WrittenName,
) -> Result<Option<Resolved>> {
    let Some((version, rest)) = written.0.split_first() else {
        return Ok(None);
    };
    if !["staged", "main", "result"].contains(&version.as_str()) {
        return Ok(None);
    }
    let name = table_meant(delivery, version, rest)?;
    let part = delivery.for_table(name);
    let contents = gate.contents(&mut gate.ledger().read()?, &part)?;

    let not_staged = || {
        Error::refused(format!(
            "{} is a whole table, which has no staged rows to query",
            delivery.id
        ))
        .hint(format!(
            "see its profile with `icelock show {}`",
            delivery.id
        ))
    };
    let dossier = contents.dossier.as_ref().ok_or_else(not_staged)?;
    let staging = dossier
        .staging()
        .filter(|staging| staging.branch.is_some())
        .ok_or_else(not_staged)?;
    let table = gate
        .lakehouse()
        .find_as_recorded(name, gate.ledger())?
        .ok_or_else(not_staged)?;

    let staged_rows = |merging| {
        Some(Staged {
            staging: staging.clone(),
            merging,
        })
    };
    let (snapshot, staged) = match version.as_str() {
        "staged" => (None, staged_rows(None)),
        "main" => (table.main(), None),
        // Main may have moved since the delivery was staged, so the rows are merged into it anew.
        _ => (
            table.main(),
            staged_rows(merging(gate, &table, &part, dossier)?),
        ),
    };
    let permit = Permit::for_reviewer(gate, person, table, |column| {
        contents.queried_column_marking(column)
    });
    Ok(Some(Resolved {
        permit,
        snapshot,
        staged,
    }))
}

fn merging(
    gate: &Gate,
    table: &icelock_lakehouse::Table,
    part: &Request,
    dossier: &Dossier,
) -> Result<Option<Merging>> {
    let Some(import) = dossier.import() else {
        return Ok(None);
    };
    let Some(effect) = &import.effect else {
        return Ok(None);
    };
    Ok(Some(Merging {
        mode: effect.mode,
        key: gate.landing().merge_key(table, part, dossier)?,
        upsert: import.upsert.clone(),
        sender_rows: gate.landing().sender_rows(import)?,
    }))
}

fn table_meant<'r>(delivery: &'r Request, version: &str, rest: &[String]) -> Result<&'r TableName> {
    let candidates = if rest.is_empty() {
        delivery.tables().collect()
    } else {
        matching(delivery.tables(), &WrittenName(rest.to_vec()))
    };
    if let [only] = candidates[..] {
        return Ok(only);
    }
    let choices = text::list(delivery.tables().map(|table| format!("{version}.{table}")));
    Err(Error::invalid(format!(
        "the query does not say which table of {} `{version}` is",
        delivery.id
    ))
    .hint(format!("write one of {choices}")))
}
