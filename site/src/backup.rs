//! A backup folder, and the index that says what is in it.
//!
//! The warehouse's and the vault's files never change, so all backups in one folder share them.
//! What does change goes into a new subfolder each time, called a generation. The index names a
//! generation only once it is complete.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use icelock_base::{Context, Digest, Error, Result, refuse_newer, text};
use icelock_store::Store;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::durable;

/// The version of the format in which backups are written.
pub const FORMAT: i64 = 2;
/// The start of the name of each generation's folder.
pub const GENERATION_PREFIX: &str = "site-";
const INDEX: &str = "backup.json";
/// A second copy of the index, since nothing in the folder can be restored without one.
const SPARE_INDEX: &str = "backup.spare.json";
/// The path of the site's encrypted private key within a generation.
pub const ENCRYPTED_KEY: &str = "state/site.key.age";

/// The index of a backup folder, which describes its latest backup.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct BackedUp {
    pub format: i64,
    pub site: String,
    /// The origin of the site's ledger.
    pub ledger: String,
    /// The number of entries in the backup's copy of the ledger.
    pub entries: u64,
    pub taken_at: DateTime<Utc>,
    /// The site's folder when the backup was taken.
    pub root: PathBuf,
    /// The subfolder with the configuration and the databases. It is null until the first backup is
    /// complete.
    pub generation: Option<String>,
    pub has_site_key: bool,
    /// The people whose keys can decrypt the site's key. In format 1 that key is not encrypted.
    #[serde(default)]
    pub key_holders: Vec<String>,
    pub copied_files: u64,
    pub copied_bytes: u64,
    /// The configuration files that were left out, because they lie outside the site's folder.
    pub left_out: Vec<String>,
    /// The files that the site's tables need, and that the site has lost.
    pub missing: Vec<String>,
    /// Everything that was wrong with the site.
    #[serde(default)]
    pub damage: Vec<String>,
    /// Everything that is wrong with this backup. That can be less than `damage`, because the
    /// folder may still have files that the site has lost.
    #[serde(default)]
    pub flaws: Vec<String>,
    /// The last backup without flaws, which is kept for as long as this one has any.
    #[serde(default)]
    pub last_sound: Option<Box<BackedUp>>,
    /// The digest of each file in the generation.
    #[serde(default)]
    pub files: BTreeMap<String, Digest>,
    /// The files of the folder's `set-aside/` that the site had. In format 1 it had all of them.
    #[serde(default)]
    pub set_aside: Option<BTreeSet<String>>,
}

/// A folder that holds the backups of one site.
pub struct BackupFolder {
    pub path: PathBuf,
}

impl BackedUp {
    /// Returns the names of this backup's generation and of the last sound backup's.
    pub fn generations(&self) -> impl Iterator<Item = &String> {
        let last_sound = self
            .last_sound
            .as_ref()
            .and_then(|sound| sound.generation.as_ref());
        self.generation.iter().chain(last_sound)
    }

    /// Returns this backup if it is finished and has no flaws, and otherwise the last one that was
    /// sound.
    pub fn latest_sound(&self) -> Option<&Self> {
        if self.generation.is_some() && self.flaws.is_empty() {
            Some(self)
        } else {
            self.last_sound.as_deref()
        }
    }
}

impl BackupFolder {
    /// Reads the index, or its spare if the index is damaged. If both are, the error is about the
    /// index.
    pub fn index(&self) -> Result<BackedUp> {
        let damage = match self.read_index(INDEX)? {
            Ok(index) => return Ok(index),
            Err(damage) => damage,
        };

        match self.read_index(SPARE_INDEX)? {
            Ok(spare) => Ok(spare),
            Err(_) => Err(damage),
        }
    }

    /// Describes the damage if the index cannot be read, whether or not its spare can.
    pub fn index_damage(&self) -> Result<Option<String>> {
        match self.read_index(INDEX)? {
            Ok(_) => Ok(None),
            Err(_) => Ok(Some(format!(
                "{} is lost or damaged",
                self.path.join(INDEX).display()
            ))),
        }
    }

    /// Reads the index of a folder that a person has named. Fails unless a backup there was
    /// finished.
    pub fn finished_index(&self) -> Result<BackedUp> {
        let index = match self.index() {
            Ok(index) => index,
            Err(error) if error.hint.is_none() => {
                return Err(error.hint("name the folder that `icelock backup` wrote"));
            }
            Err(error) => return Err(error),
        };

        if index.generation.is_none() {
            let problem = format!("the backup in {} was never finished", self.path.display());
            return Err(Error::refused(problem).hint("use another"));
        }
        Ok(index)
    }

    /// Writes the index, and then its spare.
    pub fn write_index(&self, index: &BackedUp) -> Result<()> {
        let json = serde_json::to_vec_pretty(index).or_fault("cannot describe the backup")?;
        for path in [INDEX, SPARE_INDEX].map(|name| self.path.join(name)) {
            let mut draft = durable::exclusive_draft(&path)?;
            draft.write_all(&json)?;
            durable::publish(draft, &path)?;
        }
        Ok(())
    }

    /// Returns the folder of a backup's generation, which is laid out like a site.
    pub fn generation(&self, backup: &BackedUp) -> PathBuf {
        self.path
            .join(backup.generation.as_deref().unwrap_or(GENERATION_PREFIX))
    }

    pub fn warehouse(&self) -> Store {
        Store::Folder(self.path.join("warehouse"))
    }

    pub fn vault(&self) -> Store {
        Store::Folder(self.path.join("vault"))
    }

    pub fn set_aside(&self) -> Store {
        Store::Folder(self.path.join("set-aside"))
    }

    /// Returns the shared warehouse, and then that of each generation, which has the tables'
    /// metadata.
    pub fn warehouses(&self) -> Vec<Store> {
        let mut warehouses = vec![self.warehouse()];
        for name in self.generations().unwrap_or_default() {
            warehouses.push(Store::Folder(self.path.join(name).join("state/warehouse")));
        }
        warehouses
    }

    /// Lists the names of all generations in the folder, whether or not they were finished.
    pub fn generations(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs_err::read_dir(&self.path)? {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
        names.retain(|name| name.starts_with(GENERATION_PREFIX));
        Ok(names)
    }

    /// Reads one copy of the index. The outer error means that its format is too new, and the inner
    /// one that it is lost or damaged.
    fn read_index(&self, name: &str) -> Result<Result<BackedUp>> {
        let problem = format!("{} is not a backup", self.path.display());
        let json = match read_json(&self.path.join(name), &problem) {
            Ok(json) => json,
            Err(damage) => return Ok(Err(damage)),
        };

        refuse_newer(
            "the backup",
            json["format"].as_i64().unwrap_or(FORMAT),
            FORMAT,
        )?;
        Ok(parse_index(json, &problem))
    }
}

fn read_json(path: &Path, problem: &str) -> Result<Value> {
    let bytes = fs_err::read(path).or_invalid(problem)?;
    serde_json::from_slice::<Value>(&bytes).or_invalid(problem)
}

fn parse_index(json: Value, problem: &str) -> Result<BackedUp> {
    let index = BackedUp::deserialize(json).or_invalid(problem)?;

    // A generation's name becomes part of a path, which must not lead out of the backup folder.
    if !index.generations().all(|name| text::is_plain_name(name)) {
        return Err(Error::invalid(problem));
    }
    Ok(index)
}
