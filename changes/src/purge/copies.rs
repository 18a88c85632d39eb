//! The copies of a delivery outside its table: in the vault, in backups, and in what a repair or a
//! move has left.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use icelock_base::{Result, text};
use icelock_lakehouse::{origins_in, table_folder};
use icelock_ledger::{Event, EventKind, Point, Request, RequestId};
use icelock_site::{TableName, Vault, durable};
use icelock_store::Store;

use super::plan::Statement;
use super::submissions::warning_on_submissions;
use crate::Changer;
use crate::origin::origin_matcher;

/// Other engines' files that a repair has set aside.
#[derive(Default)]
struct ForeignCopies {
    /// The files that hold rows of the purged deliveries.
    tainted: Vec<PathBuf>,
    /// The number of files that are not Parquet, so that their rows cannot be checked.
    unreadable: usize,
}

/// Deletes the vault's files that this purge's tombstones name, except those that a request has
/// come to need since.
pub(crate) fn delete_from_vault(changer: &Changer<'_>, purge_id: RequestId) -> Result<()> {
    let holders = changer.landing.vault_holders()?;
    let tombstones = changer.ledger.read()?.all(EventKind::Erased, None)?;

    let mut names = BTreeSet::new();
    for recorded in tombstones {
        if let Event::Erased(erasure) = recorded.entry.event
            && erasure.by == Some(purge_id)
        {
            names.extend(
                erasure
                    .vault
                    .iter()
                    .filter(|file| holders.is_erased(file))
                    .map(Vault::name),
            );
        }
    }

    changer.site.layout.locks().confirm()?;
    changer.vault.store().delete(&names)?;
    changer.vault.store().erase_old_versions()?;
    Store::Folder(changer.site.layout.moved().join("vault")).delete(&names)
}

/// Deletes the copies of the deliveries that `icelock move` has left, and those that a repair has
/// set aside.
pub(crate) fn delete_other_copies(
    changer: &Changer<'_>,
    tables: &[&TableName],
    deliveries: &[Request],
) -> Result<()> {
    // A delivery of scan rules has been compiled into these.
    durable::remove_folder(&changer.site.layout.compiled_rules())?;

    for path in left_by_the_move(changer, tables, deliveries)? {
        if path.is_dir() {
            durable::remove_folder(&path)?;
        } else {
            durable::remove_file(&path)?;
        }
    }

    for path in foreign_copies(changer, tables, deliveries)?.tainted {
        durable::remove_file(&path)?;
    }
    Ok(())
}

/// Returns the paths of the old ledger and the old copy of the table, if any of the deliveries came
/// before a move.
fn left_by_the_move(
    changer: &Changer<'_>,
    tables: &[&TableName],
    deliveries: &[Request],
) -> Result<Vec<PathBuf>> {
    let first_position = first_position_of(changer, deliveries)?;
    let moved = changer.site.layout.moved();
    let warehouse = Store::Folder(moved.join("warehouse"));

    let mut paths = Vec::new();
    for recorded in changer.ledger.read()?.all(EventKind::Moved, None)? {
        let Event::Moved { parts } = recorded.entry.event else {
            continue;
        };
        if recorded.position <= first_position {
            continue;
        }

        let has_moved = |name: &str| parts.iter().any(|part| part == name);
        if has_moved("ledger.db") {
            paths.push(moved.join("ledger.db"));
        }
        if has_moved("warehouse") {
            for table in tables {
                paths.extend(table_folder(&warehouse, table).folder().map(PathBuf::from));
            }
        }
    }

    paths.retain(|path| path.exists());
    Ok(paths)
}

/// Searches the files that repairs have set aside for rows of the deliveries.
fn foreign_copies(
    changer: &Changer<'_>,
    tables: &[&TableName],
    deliveries: &[Request],
) -> Result<ForeignCopies> {
    let mut copies = ForeignCopies::default();
    if tables.is_empty() {
        return Ok(copies);
    }
    let layout = &changer.site.layout;
    let matches_origin = origin_matcher(changer, deliveries)?;

    // Another engine can copy rows into any table, so the files of all tables are searched.
    for name in durable::files_under(&layout.all_foreign_files())?.into_keys() {
        let path = layout.all_foreign_files().join(name);

        // An origin with another site's name stands for one of these deliveries only in their own
        // table.
        let is_in_same_table = tables
            .iter()
            .any(|table| path.starts_with(layout.foreign_files(table)));
        let is_spill =
            |origin: &String| matches_origin(origin) && (is_in_same_table || !origin.contains(':'));
        match origins_in(&path) {
            Some(origins) if origins.iter().any(is_spill) => copies.tainted.push(path),
            Some(_) => {}
            None => copies.unreadable += 1,
        }
    }
    Ok(copies)
}

/// Returns the folders to which the site was backed up after the first of the deliveries came.
pub(crate) fn backups_with(changer: &Changer<'_>, deliveries: &[Request]) -> Result<Vec<String>> {
    let first_position = first_position_of(changer, deliveries)?;

    let mut paths = BTreeSet::new();
    for recorded in changer.ledger.read()?.all(EventKind::BackedUp, None)? {
        if let Event::BackedUp { path } = recorded.entry.event
            && recorded.position > first_position
        {
            paths.insert(path);
        }
    }
    Ok(paths.into_iter().collect())
}

/// Returns the ledger's position of the earliest entry about any of the deliveries. Positions are
/// compared instead of times, because a clock may have been wrong.
fn first_position_of(changer: &Changer<'_>, deliveries: &[Request]) -> Result<u64> {
    let mut first = u64::MAX;
    for delivery in deliveries {
        let history = changer.ledger.read()?.history(delivery.id)?;
        if let Some(opening) = history.first() {
            first = first.min(opening.position);
        }
    }
    Ok(first)
}

/// Describes the copies that `icelock move` has left, and those that a repair has set aside.
pub(crate) fn describe_other_copies(
    changer: &Changer<'_>,
    tables: &[&TableName],
    deliveries: &[Request],
    statement: &mut Statement,
) -> Result<()> {
    for table in tables {
        statement
            .warnings
            .extend(warning_on_submissions(changer, table, deliveries)?);
    }
    let layout = &changer.site.layout;
    let relative = |path: &Path| {
        path.strip_prefix(layout.root())
            .unwrap_or(path)
            .display()
            .to_string()
    };

    for path in left_by_the_move(changer, tables, deliveries)? {
        statement.add(Point::new(format!(
            "delete {}, which `icelock move` left",
            relative(&path)
        )));
    }

    let foreign = foreign_copies(changer, tables, deliveries)?;
    for path in &foreign.tainted {
        statement.add(Point::new(format!(
            "delete {}, into which another engine copied its rows",
            relative(path)
        )));
    }
    if foreign.unreadable > 0 {
        let files = text::counted(foreign.unreadable, "file");
        let problem = format!(
            "it cannot look into {files} in {}",
            relative(&layout.all_foreign_files())
        );
        statement.warn(problem, "look for the spill there yourself");
    }
    Ok(())
}
