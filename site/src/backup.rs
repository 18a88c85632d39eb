//! A place that holds backups, and the file that says what is there.
//!
//! The warehouse's and the vault's files never change, so all backups in one place share them. What does change goes
//! into a new folder each time, its generation, and the index names that folder only once it is whole.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::PathBuf;

use chrono::{DateTime, Utc};
use icelock_base::{Context, Digest, Error, Result, refuse_newer, text};
use icelock_store::Store;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::durable;

pub const FORMAT: i64 = 2;
pub const GENERATION: &str = "site-";
const INDEX: &str = "backup.json";
/// Nothing in a place can be restored without its index, so it is there twice.
const SPARE_INDEX: &str = "backup.spare.json";
/// In a generation.
pub const ENCRYPTED_KEY: &str = "state/site.key.age";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct BackedUp {
    pub format: i64,
    pub site: String,
    pub ledger: String,
    pub entries: u64,
    pub taken_at: DateTime<Utc>,
    /// Where the site was.
    pub root: PathBuf,
    /// The folder with the configuration and the databases. Null until the first backup is whole.
    pub generation: Option<String>,
    pub has_site_key: bool,
    /// Whose keys open it. In format 1 it is not encrypted.
    #[serde(default)]
    pub key_holders: Vec<String>,
    pub copied_files: u64,
    pub copied_bytes: u64,
    /// Configuration files that lie outside the site's folder.
    pub left_out: Vec<String>,
    /// What the site's tables read, and the site has lost.
    pub missing: Vec<String>,
    /// All that was wrong with the site.
    #[serde(default)]
    pub damage: Vec<String>,
    /// What is wrong with this backup. Where an earlier one had what the site has lost, that is less.
    #[serde(default)]
    pub flaws: Vec<String>,
    /// It is kept for as long as this one has flaws.
    #[serde(default)]
    pub last_sound: Option<Box<BackedUp>>,
    /// Those in its generation.
    #[serde(default)]
    pub files: BTreeMap<String, Digest>,
    /// Those of the place's `set-aside/` that the site had. In format 1 it had all of them.
    #[serde(default)]
    pub set_aside: Option<BTreeSet<String>>,
}

pub struct BackupFolder(pub PathBuf);

impl BackedUp {
    /// Its own, and that of the last sound one.
    pub fn generations(&self) -> impl Iterator<Item = &String> {
        self.generation.iter().chain(self.last_sound.iter().flat_map(|sound| &sound.generation))
    }

    /// Itself, if it is sound.
    pub fn or_last_sound(&self) -> Option<&Self> {
        if self.generation.is_some() && self.flaws.is_empty() { Some(self) } else { self.last_sound.as_deref() }
    }
}

impl BackupFolder {
    pub fn index(&self) -> Result<BackedUp> {
        match self.read_index(INDEX)? {
            Ok(index) => Ok(index),
            Err(damage) => self.read_index(SPARE_INDEX)?.map_err(|_| damage),
        }
    }

    pub fn index_damage(&self) -> Result<Option<String>> {
        Ok(self.read_index(INDEX)?.is_err().then(|| format!("{} is lost or damaged", self.0.join(INDEX).display())))
    }

    /// The outer error is for a newer format, and the inner one for damage.
    fn read_index(&self, name: &str) -> Result<Result<BackedUp>> {
        let failed = format!("{} is not a backup", self.0.display());
        let json = fs_err::read(self.0.join(name)).or_invalid(&failed);
        let index = match json.and_then(|json| serde_json::from_slice::<Value>(&json).or_invalid(&failed)) {
            Ok(index) => index,
            Err(damage) => return Ok(Err(damage)),
        };
        refuse_newer("the backup", index["format"].as_i64().unwrap_or(FORMAT), FORMAT)?;
        Ok(match BackedUp::deserialize(index).or_invalid(&failed) {
            Ok(index) if !index.generations().all(|name| text::is_plain_name(name)) => Err(Error::invalid(failed)),
            read => read,
        })
    }

    /// For a place that a person names.
    pub fn finished_index(&self) -> Result<BackedUp> {
        let index = match self.index() {
            Err(error) if error.hint.is_none() => return Err(error.hint("name the folder that `icelock backup` wrote")),
            other => other?,
        };
        if index.generation.is_none() {
            let problem = format!("the backup in {} was never finished", self.0.display());
            return Err(Error::refused(problem).hint("use another"));
        }
        Ok(index)
    }

    pub fn write_index(&self, index: &BackedUp) -> Result<()> {
        let json = serde_json::to_vec_pretty(index).or_fault("cannot describe the backup")?;
        for path in [INDEX, SPARE_INDEX].map(|name| self.0.join(name)) {
            let mut draft = durable::exclusive_draft(&path)?;
            draft.write_all(&json)?;
            durable::publish(draft, &path)?;
        }
        Ok(())
    }

    /// It is laid out as a site is.
    pub fn generation(&self, backup: &BackedUp) -> PathBuf {
        self.0.join(backup.generation.as_deref().unwrap_or(GENERATION))
    }

    pub fn warehouse(&self) -> Store {
        Store::Folder(self.0.join("warehouse"))
    }

    pub fn vault(&self) -> Store {
        Store::Folder(self.0.join("vault"))
    }

    pub fn set_aside(&self) -> Store {
        Store::Folder(self.0.join("set-aside"))
    }

    /// Returns the shared warehouse, and then that of each generation, which has the tables' metadata.
    pub fn warehouses(&self) -> Vec<Store> {
        let generations = self.generations().unwrap_or_default();
        let own = generations.into_iter().map(|name| Store::Folder(self.0.join(name).join("state/warehouse")));
        [self.warehouse()].into_iter().chain(own).collect()
    }

    /// Finished or not.
    pub fn generations(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs_err::read_dir(&self.0)? {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
        names.retain(|name| name.starts_with(GENERATION));
        Ok(names)
    }
}
