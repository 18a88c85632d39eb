//! Letting a key that an erasure has blocked come in again.

use icelock_base::{Digest, Error, Result};
use icelock_landing::blocks_in_force;
use icelock_ledger::{
    Action, Approved, ChangeDossier, Entry, Erasure, Event, Point, Request, RequestId,
};
use icelock_site::TableName;

use crate::Changer;
use crate::request::{Plan, plan_for_table, supersede};

pub(crate) fn plan_unblocking(changer: &Changer<'_>, erasure: &Request) -> Result<Plan> {
    let id = erasure.id;
    let unblocked = || {
        Error::refused(format!("{id} keeps no key out"))
            .hint("give the id of an erasure that was carried out with --block")
    };
    let table = erasure.table.as_ref().ok_or_else(unblocked)?;
    block_of(changer, table, id)?.ok_or_else(unblocked)?;

    let change = ChangeDossier {
        points: vec![Point::new(format!(
            "let rows with the key that {id} erased into {table} again"
        ))],
        undoes: Some(id),
        ..ChangeDossier::default()
    };
    plan_for_table(changer, Action::Unblock, table, change)
}

/// Erases the block's hash, which is all that there is of it.
pub(crate) fn unblock(
    changer: &Changer<'_>,
    table: &TableName,
    request: &Request,
    change: &ChangeDossier,
) -> Result<()> {
    if Approved::confirm(changer.site, changer.ledger, request)?.is_none() {
        return Ok(());
    }
    let erasure = change.undoes.unwrap_or(request.id);
    let Some(annex) = block_of(changer, table, erasure)? else {
        return supersede(changer, request, "the key is no longer blocked", None);
    };

    changer.ledger.write(|transaction| {
        let erasure = transaction.request(erasure)?;
        let tombstone = Erasure {
            by: Some(request.id),
            annexes: vec![annex],
            ..Erasure::default()
        };
        transaction.append(Entry::about(&erasure, Event::Erased(tombstone)))?;
        transaction.append(Entry::about(request, Event::Published))
    })
}

fn block_of(
    changer: &Changer<'_>,
    table: &TableName,
    erasure: RequestId,
) -> Result<Option<Digest>> {
    let blocks = blocks_in_force(&mut changer.ledger.read()?, table)?;
    Ok(blocks
        .iter()
        .find(|block| block.erasure == erasure)
        .map(|block| block.annex))
}
