//! Keeping an erased key from coming in again. Only a salted hash of the key is stored.

use std::collections::HashMap;

use arrow::array::{Array, RecordBatch};
use icelock_base::{Digest, Hasher, Result, Salt};
use icelock_lakehouse::{RowKey, Table, key_texts};
use icelock_ledger::{Action, RequestId, Session, State};
use icelock_site::TableName;
use serde::{Deserialize, Serialize};

/// What is stored of a blocked key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeyBlock {
    /// The identity of the table in which the field ids were given.
    table: String,
    /// The field id of each column, and its name at the time.
    columns: Vec<(i32, String)>,
    /// All of a table's blocks share one salt, so that a delivered key is hashed only once.
    salt: String,
    hash: Digest,
}

/// A block that is in force.
pub struct BlockInForce {
    pub erasure: RequestId,
    /// The digest of the annex that holds the block.
    pub annex: Digest,
    block: KeyBlock,
}

/// The keys that a table does not take.
#[derive(Default)]
pub struct Blocklist {
    groups: Vec<Group>,
}

/// The blocks on the same columns.
struct Group {
    columns: Vec<String>,
    salt: String,
    erasures: HashMap<Digest, RequestId>,
}

impl KeyBlock {
    pub fn new(session: &mut Session<'_>, table: &Table, key: &RowKey) -> Result<Self> {
        let salt = match blocks_in_force(session, &table.name)?.pop() {
            Some(earlier) => earlier.block.salt,
            None => Salt::fresh()?.0,
        };
        let names = key.columns(table)?.into_iter().map(|(name, _)| name);
        Ok(Self {
            table: table.uuid(),
            columns: key.parts.iter().map(|part| part.field).zip(names).collect(),
            hash: hash(&salt, key.parts.iter().map(|part| part.value.as_str())),
            salt,
        })
    }
}

/// Returns the blocks of the erasures that were carried out, unless they were lifted since.
pub fn blocks_in_force(session: &mut Session<'_>, table: &TableName) -> Result<Vec<BlockInForce>> {
    let mut blocks = Vec::new();
    for erasure in session.changes(Action::Erase, Some(table))? {
        if erasure.state != State::Published && !session.has_begun(&erasure)? {
            continue;
        }
        let dossier = session.dossier(&erasure)?;
        if let Some(annex) = dossier
            .change()
            .and_then(|change| change.key.as_ref()?.block)
            && let Some(block) = session.annex_unless_erased(&annex)?
        {
            blocks.push(BlockInForce {
                erasure: erasure.id,
                annex,
                block,
            });
        }
    }
    Ok(blocks)
}

/// Returns whether an earlier erasure keeps this key out.
pub fn is_blocked(session: &mut Session<'_>, table: &Table, key: &RowKey) -> Result<bool> {
    let fields = || key.parts.iter().map(|part| part.field);
    Ok(blocks_in_force(session, &table.name)?
        .iter()
        .any(|BlockInForce { block, .. }| {
            block.columns.iter().map(|(field, _)| *field).eq(fields())
                && block.hash
                    == hash(
                        &block.salt,
                        key.parts.iter().map(|part| part.value.as_str()),
                    )
        }))
}

impl Blocklist {
    pub fn read(session: &mut Session<'_>, table: &Table) -> Result<Self> {
        let mut groups = Vec::<Group>::new();
        for BlockInForce { erasure, block, .. } in blocks_in_force(session, &table.name)? {
            let present_name = |(field, name): &(i32, String)| match table.column_name(*field) {
                Some(renamed) if block.table == table.uuid() => renamed.to_owned(),
                _ => name.clone(),
            };
            let columns = Vec::from_iter(block.columns.iter().map(present_name));
            let same = groups
                .iter()
                .position(|group| group.columns == columns && group.salt == block.salt);
            let group = match same {
                Some(position) => &mut groups[position],
                None => groups.push_mut(Group {
                    columns,
                    salt: block.salt,
                    erasures: HashMap::new(),
                }),
            };
            group.erasures.insert(block.hash, erasure);
        }
        Ok(Self { groups })
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Returns the position of each row that has a blocked key, with the erasure that blocked it.
    pub fn find_in(&self, batch: &RecordBatch) -> Result<Vec<(usize, RequestId)>> {
        let mut found = Vec::new();
        for group in &self.groups {
            let columns = group
                .columns
                .iter()
                .filter_map(|name| batch.column_by_name(name));
            let texts = columns.map(key_texts).collect::<Result<Vec<_>>>()?;
            if texts.len() < group.columns.len() {
                continue;
            }
            for row in 0..batch.num_rows() {
                if texts.iter().any(|column| column.is_null(row)) {
                    continue;
                }
                let key = hash(&group.salt, texts.iter().map(|column| column.value(row)));
                found.extend(group.erasures.get(&key).map(|erasure| (row, *erasure)));
            }
        }
        Ok(found)
    }
}

fn hash<'v>(salt: &str, values: impl Iterator<Item = &'v str>) -> Digest {
    let mut hasher = Hasher::default();
    hasher.update(salt.as_bytes());
    for value in values {
        hasher.update(&(value.len() as u64).to_le_bytes());
        hasher.update(value.as_bytes());
    }
    hasher.finish()
}
