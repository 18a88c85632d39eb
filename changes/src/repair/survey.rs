//! Finding what is wrong with a table, and what is left to mend it with.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Digest, Error, FileDigest, Result};
use icelock_lakehouse::{Claim, Lacking, SnapshotInfo, Table, Versions, folder_in};
use icelock_ledger::{Holder, RequestId};
use icelock_site::backup::BackupFolder;
use icelock_site::{TableName, Vault};
use icelock_store::{Damage, FileChecker, Store};

use crate::Changer;

pub(super) struct Survey {
    pub claim: Claim,
    /// What the catalog has, if that can be read.
    pub current: Option<Table>,
    pub recorded: Table,
    /// How those two differ, in words.
    pub differences: Vec<String>,
    /// Whether the catalog needs no change. A branch that `recorded` lacks too can only be staged again.
    is_as_recorded: bool,
    /// Snapshots that another engine expired, and of which no record is left.
    pub gone: BTreeSet<i64>,
    pub foreign_snapshots: Vec<SnapshotInfo>,
    pub foreign_files: BTreeSet<String>,
    /// Of the table.
    pub files: Vec<Damaged>,
    /// Of the vault.
    pub originals: Vec<Damaged>,
    /// The snapshots that lack files where those belong.
    pub absent: Lacking,
    /// Those that lack files which no backup has either.
    pub broken: Lacking,
    /// Waiting deliveries whose branch is gone or broken.
    pub without_their_branch: BTreeSet<RequestId>,
    /// Waiting deliveries whose own rows are gone.
    pub without_their_files: BTreeSet<RequestId>,
    /// The places of backups that the ledger names, and that are not there now.
    pub out_of_reach: Vec<String>,
}

pub(super) struct Damaged {
    pub file: FileDigest,
    /// What wrote it, or needs it.
    pub from: String,
    pub damage: Damage,
    pub copy: Option<SoundCopy>,
}

/// Where a file still is as it was.
pub(super) enum SoundCopy {
    Backup(Store),
    /// It is one of the configuration's files.
    Configuration,
}

/// The caller holds the table's lock.
pub(crate) fn survey_table(changer: &Changer<'_>, name: &TableName, files: &mut FileChecker<'_>) -> Result<Survey> {
    let claim = Claim::of(&mut changer.ledger.read()?, name)?;
    let paths = changer.ledger.read()?.backup_paths()?;
    let mut backups = Vec::from_iter(paths.into_iter().map(|path| BackupFolder(path.into())));
    let without_index = backups.iter().filter(|backup| backup.index().is_err());
    let out_of_reach = without_index.map(|backup| backup.0.display().to_string()).collect();
    backups.retain(|backup| backup.0.is_dir());
    let copies =
        Vec::from_iter(backups.iter().flat_map(BackupFolder::warehouses).map(|warehouse| folder_in(&warehouse, name)));
    let Versions { current, recorded } = changer.lakehouse.recorded_version(
        changer.ledger,
        name,
        &claim,
        &copies,
        &changer.landing.with_loose_files()?,
    )?;
    let recorded = require_repairable(changer, name, &claim, &current, recorded)?;
    let mut differences = match &current {
        Ok(Some(current)) => claim.differences(current),
        Ok(None) => vec!["it is missing from the catalog".to_owned()],
        Err(damage) => vec![damage.message.clone()],
    };
    let lasting = claim.differences(&recorded);
    differences.retain(|difference| !lasting.contains(difference));
    let current = current.ok().flatten();
    let mut foreign_snapshots = Vec::new();
    let mut without_their_branch =
        BTreeSet::from_iter(claim.without_their_branch(&recorded, &mut changer.ledger.read()?)?);
    if let Some(current) = &current {
        let unknown = current.snapshot_ids().into_iter().filter(|id| !claim.knows(*id));
        foreign_snapshots.extend(unknown.filter_map(|id| current.snapshot_info(id)).filter(|found| !found.is_staged));
        foreign_snapshots.sort_by_key(|snapshot| snapshot.time);
    }
    let foreign_ids = foreign_snapshots.iter().map(|snapshot| snapshot.id).collect();
    let is_ours = |name: &str| claim.files.contains_key(name);
    let reader = current.as_ref().filter(|current| current.location() == recorded.location());
    let foreign_files = match reader {
        Some(current) => current.foreign_files(&foreign_ids, is_ours)?,
        None => recorded.foreign_files(&BTreeSet::new(), is_ours)?,
    };

    let mut damaged = BTreeMap::new();
    let mut find = |name: &str| -> Result<Option<Store>> {
        let Some((file, from)) = claim.files.get(name) else { return Ok(None) };
        let Some(found) = examine(files, &recorded.files, &copies, name, file, from)? else {
            return Ok(Some(recorded.files.clone()));
        };
        Ok(match &damaged.entry(name.to_owned()).or_insert(found).copy {
            Some(SoundCopy::Backup(folder)) => Some(folder.clone()),
            _ => None,
        })
    };
    // A delivery that is being staged has files that the ledger does not know yet.
    let snapshots = Vec::from_iter(recorded.snapshot_ids().into_iter().filter(|id| claim.knows(*id)));
    let broken = recorded.walk(snapshots.iter().copied(), &mut find)?;
    let mut without_their_files = BTreeSet::new();
    for (id, staging) in claim.waiting.iter().filter(|(_, staging)| staging.branch.is_some()) {
        for file in staging.data_files.iter().chain([&staging.manifest]) {
            if find(&file.name)?.is_none() {
                without_their_files.insert(*id);
            }
        }
        if broken.contains_key(&staging.snapshot) {
            without_their_branch.insert(*id);
        }
    }
    let in_place = |name: &str| Ok((is_ours(name) && !damaged.contains_key(name)).then(|| recorded.files.clone()));
    let absent = if damaged.is_empty() { broken.clone() } else { recorded.walk(snapshots, in_place)? };

    let mut is_as_recorded = differences.is_empty();
    if let Some(current) = &current {
        let moved = claim.without_their_branch(current, &mut changer.ledger.read()?)?;
        is_as_recorded &= moved.iter().all(|id| without_their_branch.contains(id));
        differences.extend(moved.iter().map(|id| format!("the branch of {id} is not as it was staged")));
    }
    let vaults = Vec::from_iter(backups.iter().map(|backup| backup.vault()));
    Ok(Survey {
        originals: damaged_originals(changer, name, &vaults, files)?,
        files: damaged.into_values().collect(),
        gone: claim.gone_from(&recorded),
        claim,
        current,
        recorded,
        differences,
        is_as_recorded,
        foreign_snapshots,
        foreign_files,
        absent,
        broken,
        without_their_branch,
        without_their_files,
        out_of_reach,
    })
}

fn require_repairable(
    changer: &Changer<'_>,
    name: &TableName,
    claim: &Claim,
    current: &Result<Option<Table>>,
    recorded: Option<Table>,
) -> Result<Table> {
    let Some(recorded) = recorded else {
        if !claim.has_entered_the_catalog() {
            return Err(Error::refused(format!("nothing has been delivered to {name} yet"))
                .hint("there is nothing to repair; `icelock init` makes a catalog if no table is in use"));
        }
        return Err(Error::refused(format!(
            "no version of the metadata of {name} is left that agrees with the ledger"
        ))
        .hint("mount this site's latest backup where it was taken and ask again, or restore the site from it"));
    };
    if changer.lakehouse.is_rest() && !matches!(current, Ok(Some(current)) if current.is_version_of(&recorded)) {
        let hint = format!("have the catalog register it from the newest file in {}/metadata/", recorded.location());
        return Err(Error::refused(format!("the REST catalog no longer has the table that {name} was")).hint(hint));
    }
    Ok(recorded)
}

/// Those that the table's requests need, and those that belong to no table.
fn damaged_originals(
    changer: &Changer<'_>,
    name: &TableName,
    copies: &[Store],
    files: &mut FileChecker<'_>,
) -> Result<Vec<Damaged>> {
    let originals = changer.ledger.read()?.originals()?;
    let mut damaged = Vec::new();
    for original in originals.needed() {
        let mut holders = Vec::new();
        for holder in &original.holders {
            let table = match holder {
                Holder::Configuration => None,
                Holder::Envelope(id) | Holder::Content(id) => changer.ledger.read()?.request(*id)?.table,
            };
            if table.is_none_or(|table| table == *name) {
                holders.push(holder);
            }
        }
        if let Some(holder) = holders.first() {
            let stored = Vault::name(&original.file.digest);
            damaged.extend(examine(
                files,
                changer.vault.store(),
                copies,
                &stored,
                &original.file,
                &holder.to_string(),
            )?);
        }
    }
    for original in &mut damaged {
        if changer.site.sources.values().any(|source| Digest::of(&source.content) == original.file.digest) {
            original.copy = Some(SoundCopy::Configuration);
        }
    }
    Ok(damaged)
}

impl Survey {
    pub fn is_sound(&self) -> bool {
        self.has_sound_table() && self.differences.is_empty() && self.foreign_files.is_empty()
    }

    /// Whatever else lies in its folder, and whichever deliveries must be staged again.
    pub fn has_sound_table(&self) -> bool {
        self.is_as_recorded
            && self.gone.is_empty()
            && self.foreign_snapshots.is_empty()
            && self.files.is_empty()
            && self.originals.is_empty()
    }

    pub fn has_copies(&self) -> bool {
        self.files.iter().chain(&self.originals).any(|damaged| damaged.copy.is_some())
    }
}

impl std::fmt::Display for SoundCopy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Backup(folder) => folder.fmt(f),
            Self::Configuration => f.write_str("the configuration"),
        }
    }
}

/// `None` for a file that is sound.
fn examine(
    files: &mut FileChecker<'_>,
    store: &Store,
    copies: &[Store],
    name: &str,
    file: &FileDigest,
    from: &str,
) -> Result<Option<Damaged>> {
    let task = files.monitor.task("verifying files", file.bytes);
    let damage = match files.damage(store, name, &file.digest, &task)? {
        None => return Ok(None),
        // A server that is down, or a wrong permission, has lost nothing.
        Some(Damage::Unreadable(fault)) => return Err(fault),
        Some(damage) => damage,
    };
    let mut copy = None;
    for candidate in copies {
        if copy.is_none() && files.damage(candidate, name, &file.digest, &task)?.is_none() {
            copy = Some(SoundCopy::Backup(candidate.clone()));
        }
    }
    Ok(Some(Damaged { file: file.clone(), from: from.to_owned(), damage, copy }))
}
