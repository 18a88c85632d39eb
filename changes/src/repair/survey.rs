//! Finding what is wrong with a table, and what is left to repair it with.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use icelock_base::{Digest, Error, FileDigest, Result};
use icelock_lakehouse::{MissingFiles, SnapshotInfo, Table, TableRecord, Versions, table_folder};
use icelock_ledger::{Holder, RequestId};
use icelock_site::backup::BackupFolder;
use icelock_site::{TableName, Vault};
use icelock_store::{Damage, FileChecker, Store};

use crate::Changer;

/// The result of comparing a table and its files with the ledger.
pub(super) struct Survey {
    /// What the ledger says about the table.
    pub claim: TableRecord,
    /// The version of the table that the catalog has, if that can be read.
    pub current: Option<Table>,
    /// The newest version of the table that agrees with the ledger.
    pub recorded: Table,
    /// The differences between those two versions, in words.
    pub differences: Vec<String>,
    /// Whether the catalog needs no change. A branch that `recorded` lacks too does not count,
    /// since its delivery can only be staged again.
    is_catalog_as_recorded: bool,
    /// The snapshots that another engine expired, and of which no record is left.
    pub vanished_snapshots: BTreeSet<i64>,
    /// The snapshots that another engine made, oldest first.
    pub foreign_snapshots: Vec<SnapshotInfo>,
    /// The data files that another engine wrote.
    pub foreign_files: BTreeSet<String>,
    /// The table's files that are missing or altered.
    pub damaged_files: Vec<DamagedFile>,
    /// The vault's files that are missing or altered.
    pub damaged_originals: Vec<DamagedFile>,
    /// The snapshots that lack files in the table's own folder.
    pub incomplete_snapshots: MissingFiles,
    /// The snapshots that lack files which no backup has either.
    pub broken_snapshots: MissingFiles,
    /// The waiting deliveries whose branch is gone or broken.
    pub deliveries_without_branch: BTreeSet<RequestId>,
    /// The waiting deliveries whose own staged rows are gone.
    pub deliveries_without_files: BTreeSet<RequestId>,
    /// The backup folders that the ledger names, and that are not there now.
    pub unreachable_backups: Vec<String>,
}

/// A file that is not as the ledger recorded it.
pub(super) struct DamagedFile {
    pub file: FileDigest,
    /// A description of what wrote the file, or of what needs it.
    pub owner: String,
    pub damage: Damage,
    pub copy: Option<SoundCopy>,
}

/// A place that still has a damaged file as the ledger recorded it.
pub(super) enum SoundCopy {
    Backup(Store),
    /// The file is one of the configuration's files.
    Configuration,
}

/// The part of a [`Survey`] that comes from reading the table's files.
struct FileSurvey {
    damaged_files: Vec<DamagedFile>,
    incomplete_snapshots: MissingFiles,
    broken_snapshots: MissingFiles,
    deliveries_without_files: BTreeSet<RequestId>,
}

/// Compares a table, its files and its originals with the ledger. The caller holds the table's
/// lock.
pub(super) fn survey_table(
    changer: &Changer<'_>,
    name: &TableName,
    checker: &mut FileChecker<'_>,
) -> Result<Survey> {
    let claim = TableRecord::read(&mut changer.ledger.read()?, name)?;
    let (backups, unreachable_backups) = find_backups(changer)?;
    let table_copies = Vec::from_iter(
        backups
            .iter()
            .flat_map(BackupFolder::warehouses)
            .map(|warehouse| table_folder(&warehouse, name)),
    );

    // Find the version of the metadata to return to.
    let being_staged = changer.landing.requests_with_files_to_discard()?;
    let Versions { current, recorded } = changer.lakehouse.recorded_version(
        changer.ledger,
        name,
        &claim,
        &table_copies,
        &being_staged,
    )?;
    let recorded = require_repairable(changer, name, &claim, &current, recorded)?;
    let mut differences = catalog_differences(&claim, &current, &recorded);
    let current = current.ok().flatten();
    let mut deliveries_without_branch = BTreeSet::from_iter(
        claim.deliveries_with_broken_branch(&recorded, &mut changer.ledger.read()?)?,
    );

    // Find what other engines have added.
    let foreign_snapshots = find_foreign_snapshots(&claim, current.as_ref());
    let foreign_files =
        find_foreign_files(&claim, current.as_ref(), &recorded, &foreign_snapshots)?;

    // Find the table's files that are missing or altered.
    let files = survey_files(&claim, &recorded, &table_copies, checker)?;
    for (id, staging) in &claim.waiting {
        if staging.branch.is_some() && files.broken_snapshots.contains_key(&staging.snapshot) {
            deliveries_without_branch.insert(*id);
        }
    }

    // Find the staging branches that have moved in the catalog.
    let mut is_catalog_as_recorded = differences.is_empty();
    if let Some(current) = &current {
        let moved = claim.deliveries_with_broken_branch(current, &mut changer.ledger.read()?)?;
        is_catalog_as_recorded &= moved
            .iter()
            .all(|id| deliveries_without_branch.contains(id));
        differences.extend(
            moved
                .iter()
                .map(|id| format!("the branch of {id} is not as it was staged")),
        );
    }

    // Find the vault's files that are missing or altered.
    let vault_copies = Vec::from_iter(backups.iter().map(BackupFolder::vault));
    let damaged_originals = find_damaged_originals(changer, name, &vault_copies, checker)?;

    Ok(Survey {
        vanished_snapshots: claim.snapshots_missing_from(&recorded),
        claim,
        current,
        recorded,
        differences,
        is_catalog_as_recorded,
        foreign_snapshots,
        foreign_files,
        damaged_files: files.damaged_files,
        damaged_originals,
        incomplete_snapshots: files.incomplete_snapshots,
        broken_snapshots: files.broken_snapshots,
        deliveries_without_branch,
        deliveries_without_files: files.deliveries_without_files,
        unreachable_backups,
    })
}

impl Survey {
    /// Returns whether there is nothing at all to repair.
    pub fn is_sound(&self) -> bool {
        self.has_sound_table() && self.differences.is_empty() && self.foreign_files.is_empty()
    }

    /// Returns whether the table itself is sound. Its folder may still have other engines' files,
    /// and deliveries may still have to be staged again.
    pub fn has_sound_table(&self) -> bool {
        self.is_catalog_as_recorded
            && self.vanished_snapshots.is_empty()
            && self.foreign_snapshots.is_empty()
            && self.damaged_files.is_empty()
            && self.damaged_originals.is_empty()
    }

    /// Returns whether any damaged file can be restored from a copy.
    pub fn has_sound_copies(&self) -> bool {
        self.damaged_files
            .iter()
            .chain(&self.damaged_originals)
            .any(|damaged| damaged.copy.is_some())
    }
}

impl fmt::Display for SoundCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backup(folder) => fmt::Display::fmt(folder, f),
            Self::Configuration => f.write_str("the configuration"),
        }
    }
}

/// Returns the backup folders that the ledger names and that exist, and the paths of all whose
/// index cannot be read.
fn find_backups(changer: &Changer<'_>) -> Result<(Vec<BackupFolder>, Vec<String>)> {
    let paths = changer.ledger.read()?.backup_paths()?;

    let mut backups = Vec::new();
    let mut unreachable = Vec::new();
    for path in paths {
        let backup = BackupFolder { path: path.into() };
        if backup.index().is_err() {
            unreachable.push(backup.path.display().to_string());
        }
        if backup.path.is_dir() {
            backups.push(backup);
        }
    }
    Ok((backups, unreachable))
}

/// Returns the recorded version of the table. Fails if there is none, or if the catalog could not
/// be returned to it.
fn require_repairable(
    changer: &Changer<'_>,
    name: &TableName,
    claim: &TableRecord,
    current: &Result<Option<Table>>,
    recorded: Option<Table>,
) -> Result<Table> {
    let Some(recorded) = recorded else {
        if !claim.has_entered_the_catalog() {
            return Err(
                Error::refused(format!("nothing has been delivered to {name} yet")).hint(
                    "there is nothing to repair; `icelock init` makes a catalog if no table \
                     is in use",
                ),
            );
        }
        return Err(Error::refused(format!(
            "no version of the metadata of {name} is left that agrees with the ledger"
        ))
        .hint(
            "mount this site's latest backup where it was taken and ask again, or restore the \
             site from it",
        ));
    };

    let has_same_table = matches!(current, Ok(Some(current)) if current.is_version_of(&recorded));
    if changer.lakehouse.is_rest() && !has_same_table {
        let hint = format!(
            "have the catalog register it from the newest file in {}/metadata/",
            recorded.location()
        );
        return Err(Error::refused(format!(
            "the REST catalog no longer has the table that {name} was"
        ))
        .hint(hint));
    }
    Ok(recorded)
}

/// Describes how the catalog's version differs from the ledger, in the ways that returning to
/// `recorded` would undo.
fn catalog_differences(
    claim: &TableRecord,
    current: &Result<Option<Table>>,
    recorded: &Table,
) -> Vec<String> {
    let mut differences = match current {
        Ok(Some(current)) => claim.differences(current),
        Ok(None) => vec!["it is missing from the catalog".to_owned()],
        Err(damage) => vec![damage.message.clone()],
    };

    let remaining = claim.differences(recorded);
    differences.retain(|difference| !remaining.contains(difference));
    differences
}

fn find_foreign_snapshots(claim: &TableRecord, current: Option<&Table>) -> Vec<SnapshotInfo> {
    let Some(current) = current else {
        return Vec::new();
    };

    let unknown_ids = current
        .snapshot_ids()
        .into_iter()
        .filter(|id| !claim.has_snapshot(*id));
    let mut snapshots = Vec::from_iter(unknown_ids.filter_map(|id| current.snapshot_info(id)));
    snapshots.retain(|snapshot| !snapshot.is_staged);
    snapshots.sort_by_key(|snapshot| snapshot.time);
    snapshots
}

fn find_foreign_files(
    claim: &TableRecord,
    current: Option<&Table>,
    recorded: &Table,
    foreign_snapshots: &[SnapshotInfo],
) -> Result<BTreeSet<String>> {
    let is_ours = |name: &str| claim.files.contains_key(name);
    match current {
        Some(current) if current.location() == recorded.location() => {
            let foreign_ids =
                BTreeSet::from_iter(foreign_snapshots.iter().map(|snapshot| snapshot.id));
            current.foreign_files(&foreign_ids, is_ours)
        }
        Some(_) | None => recorded.foreign_files(&BTreeSet::new(), is_ours),
    }
}

/// Verifies the files of each snapshot and of each waiting delivery. `copies` are the table's
/// folders in the backups.
fn survey_files(
    claim: &TableRecord,
    recorded: &Table,
    copies: &[Store],
    checker: &mut FileChecker<'_>,
) -> Result<FileSurvey> {
    let mut damaged = BTreeMap::<String, DamagedFile>::new();
    let mut find_sound_file = |name: &str| -> Result<Option<Store>> {
        let Some((file, owner)) = claim.files.get(name) else {
            return Ok(None);
        };
        let Some(damaged_file) = verify_file(checker, &recorded.files, copies, name, file, owner)?
        else {
            return Ok(Some(recorded.files.clone()));
        };

        let damaged_file = damaged.entry(name.to_owned()).or_insert(damaged_file);
        match &damaged_file.copy {
            Some(SoundCopy::Backup(folder)) => Ok(Some(folder.clone())),
            Some(SoundCopy::Configuration) | None => Ok(None),
        }
    };

    // A delivery that is being staged has files that the ledger does not know yet, so its snapshot
    // is left out.
    let snapshots = Vec::from_iter(
        recorded
            .snapshot_ids()
            .into_iter()
            .filter(|id| claim.has_snapshot(*id)),
    );
    let broken_snapshots = recorded.walk_files(snapshots.iter().copied(), &mut find_sound_file)?;

    let mut deliveries_without_files = BTreeSet::new();
    for (id, staging) in claim
        .waiting
        .iter()
        .filter(|(_, staging)| staging.branch.is_some())
    {
        for file in staging.data_files.iter().chain([&staging.manifest]) {
            if find_sound_file(&file.name)?.is_none() {
                deliveries_without_files.insert(*id);
            }
        }
    }

    let find_in_place = |name: &str| -> Result<Option<Store>> {
        let is_in_place = claim.files.contains_key(name) && !damaged.contains_key(name);
        if is_in_place {
            Ok(Some(recorded.files.clone()))
        } else {
            Ok(None)
        }
    };
    let incomplete_snapshots = if damaged.is_empty() {
        broken_snapshots.clone()
    } else {
        recorded.walk_files(snapshots, find_in_place)?
    };

    let damaged_files = damaged.into_values().collect();
    Ok(FileSurvey {
        damaged_files,
        incomplete_snapshots,
        broken_snapshots,
        deliveries_without_files,
    })
}

/// Verifies the vault's files that this table's requests need, and those that belong to no table.
/// `copies` are the vaults of the backups.
fn find_damaged_originals(
    changer: &Changer<'_>,
    name: &TableName,
    copies: &[Store],
    checker: &mut FileChecker<'_>,
) -> Result<Vec<DamagedFile>> {
    let originals = changer.ledger.read()?.originals()?;

    let mut damaged = Vec::new();
    for original in originals.needed() {
        let mut holders = Vec::new();
        for holder in &original.holders {
            let is_relevant = match holder {
                Holder::Configuration => true,
                Holder::Envelope(id) | Holder::Content(id) => {
                    let request = changer.ledger.read()?.request(*id)?;
                    request.table.is_none() || request.has_table(name)
                }
            };
            if is_relevant {
                holders.push(holder);
            }
        }

        let Some(holder) = holders.first() else {
            continue;
        };
        let stored_name = Vault::name(&original.file.digest);
        let owner = holder.to_string();
        damaged.extend(verify_file(
            checker,
            changer.vault.store(),
            copies,
            &stored_name,
            &original.file,
            &owner,
        )?);
    }

    for original in &mut damaged {
        if changer
            .site
            .sources
            .values()
            .any(|source| Digest::of(&source.content) == original.file.digest)
        {
            original.copy = Some(SoundCopy::Configuration);
        }
    }
    Ok(damaged)
}

/// Verifies the file `name` in `store`, and returns `None` if it is sound. Otherwise, this looks
/// for a sound copy of it in `copies`.
fn verify_file(
    checker: &mut FileChecker<'_>,
    store: &Store,
    copies: &[Store],
    name: &str,
    file: &FileDigest,
    owner: &str,
) -> Result<Option<DamagedFile>> {
    let task = checker.monitor.task("verifying files", file.bytes);
    let damage = match checker.damage(store, name, &file.digest, &task)? {
        None => return Ok(None),
        // A server that is down, or a wrong permission, does not mean that the file is lost.
        Some(Damage::Unreadable(fault)) => return Err(fault),
        Some(damage @ (Damage::Missing | Damage::Altered { .. })) => damage,
    };

    let mut copy = None;
    for candidate in copies {
        if checker
            .damage(candidate, name, &file.digest, &task)?
            .is_none()
        {
            copy = Some(SoundCopy::Backup(candidate.clone()));
            break;
        }
    }
    Ok(Some(DamagedFile {
        file: file.clone(),
        owner: owner.to_owned(),
        damage,
        copy,
    }))
}
