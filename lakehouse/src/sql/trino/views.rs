//! Builds the queries with which Trino reads exactly the rows of certain files, under the table's
//! current columns.

use std::collections::BTreeSet;

use iceberg::TableUpdate;
use iceberg::spec::NestedFieldRef;
use icelock_base::{Result, text};
use icelock_ledger::{new_folder, write_id_of_file};

use super::values::trino_type;
use crate::commit::Attempt;
use crate::snapshot::{FOR_A_QUERY, STAGED};
use crate::stored_file::files_missing_from;
use crate::{Edit, Lakehouse, Rows, StoredFile, Table, quoted, string_literal};

/// A snapshot of rows that are in no other yet. No branch has it. It is removed when this value is
/// dropped, or else by the next maintenance.
pub struct TemporarySnapshot {
    lakehouse: Lakehouse,
    pub table: Table,
    pub id: i64,
    /// The names of its manifests and its manifest list.
    metadata_files: Vec<String>,
}

/// Returns a query that has the columns of `rows`, and no rows.
pub fn select_no_rows(rows: &Rows) -> String {
    format!("SELECT {} WHERE false", select_list(rows, |_| None))
}

/// Returns a query for `rows`, all of whose files must be in the snapshot `id` of `table`.
pub fn select_at_snapshot(catalog: &str, rows: &Rows, table: &Table, id: i64) -> Result<String> {
    // Trino reads a snapshot under the columns that it had then.
    let snapshot_schema = table
        .snapshot(id)?
        .schema_id()
        .and_then(|schema_id| table.metadata.schema_by_id(schema_id))
        .unwrap_or(table.metadata.current_schema());
    let columns = select_list(rows, |field_id| {
        snapshot_schema.as_struct().field_by_id(field_id)
    });
    let name = [catalog, table.name.namespace(), table.name.name()]
        .map(quoted)
        .join(".");
    let select_all = format!("SELECT {columns} FROM {name} FOR VERSION AS OF {id}");

    let total_files = table
        .snapshot_info(id)
        .and_then(|snapshot| snapshot.total_files);
    if total_files == Some(rows.files.len() as u64) {
        return Ok(select_all);
    }

    let wanted = uris(&rows.files);
    let live_files = table.live_files(Some(id))?;
    let unwanted = &uris(&live_files) - &wanted;
    if unwanted.is_empty() {
        Ok(select_all)
    } else if unwanted.len() < wanted.len() {
        Ok(format!(
            "{select_all} WHERE \"$path\" NOT IN ({})",
            literal_list(&unwanted)
        ))
    } else {
        Ok(format!(
            "{select_all} WHERE \"$path\" IN ({})",
            literal_list(&wanted)
        ))
    }
}

/// Returns a query for the rows of `unmasked`, in which only the `visible` fields have values.
pub fn select_masked(rows: &Rows, visible: &[i32], unmasked: &str) -> String {
    let columns = rows.table.metadata.current_schema().as_struct();
    let list = select_list(rows, |id| {
        columns.field_by_id(id).filter(|_| visible.contains(&id))
    });
    format!("SELECT {list} FROM ({unmasked})")
}

/// Lists the columns of `rows` under their current names and types. `old_field` finds by its id
/// what a field was in the snapshot that is read. A field that it does not find is null.
fn select_list<'a>(rows: &Rows, old_field: impl Fn(i32) -> Option<&'a NestedFieldRef>) -> String {
    let current_columns = rows.table.metadata.current_schema().as_struct();
    let fields = rows
        .field_ids
        .iter()
        .filter_map(|id| current_columns.field_by_id(*id));
    text::list(fields.map(|field| select_item(field, old_field(field.id))))
}

fn select_item(field: &NestedFieldRef, old_field: Option<&NestedFieldRef>) -> String {
    let source = match old_field {
        Some(old_field) => quoted(&old_field.name),
        None => "NULL".to_owned(),
    };

    if old_field.is_some() && !field.field_type.is_primitive() {
        format!("{source} AS {}", quoted(&field.name))
    } else {
        format!(
            "CAST({source} AS {}) AS {}",
            trino_type(&field.field_type),
            quoted(&field.name)
        )
    }
}

fn uris(files: &[StoredFile]) -> BTreeSet<&str> {
    files.iter().map(StoredFile::uri).collect()
}

fn literal_list(values: &BTreeSet<&str>) -> String {
    text::list(values.iter().map(|value| string_literal(value)))
}

impl TemporarySnapshot {
    /// Commits a snapshot that has exactly the files of `rows`.
    pub fn commit(lakehouse: &Lakehouse, rows: &Rows) -> Result<Self> {
        let original = &rows.table;
        let (parent, edit) = parent_and_edit(rows)?;

        // In the folder of the delivery's own files, the snapshot's files are kept and discarded
        // with them.
        let entries = edit.added.iter().flat_map(StoredFile::entries);
        let delivery_folder = entries
            .filter(|entry| entry.added_by.is_none())
            .find_map(|entry| write_id_of_file(&original.file_name(&entry)).map(str::to_owned));
        let folder = delivery_folder.unwrap_or_else(|| new_folder("query"));

        let _guard = lakehouse.lock_if_rest(&original.name)?;
        lakehouse.retry_on_conflict(&original.name, || {
            let base = match lakehouse.find(&original.name)? {
                Some(current) if current.pointer != original.pointer => current,
                _ => original.clone(),
            };

            let prepared =
                base.prepare(parent, &folder, &edit, &[(STAGED, FOR_A_QUERY.to_owned())])?;
            let id = prepared.snapshot.snapshot_id();
            let metadata_files = prepared.files.into_iter().map(|file| file.name).collect();
            let updated = base.apply(vec![TableUpdate::AddSnapshot {
                snapshot: prepared.snapshot,
            }])?;

            match lakehouse.swap(&base, updated)? {
                Attempt::Done(table) => Ok(Attempt::Done(Self {
                    lakehouse: lakehouse.clone(),
                    table,
                    id,
                    metadata_files,
                })),
                Attempt::Conflict => Ok(Attempt::Conflict),
            }
        })
    }

    fn remove(&self) -> Result<()> {
        let name = &self.table.name;
        let _guard = self.lakehouse.lock_if_rest(name)?;
        let table = self.lakehouse.retry_on_conflict(name, || {
            let base = self.lakehouse.load(name)?;
            let updated = base.apply(vec![TableUpdate::RemoveSnapshots {
                snapshot_ids: vec![self.id],
            }])?;
            self.lakehouse.swap(&base, updated)
        })?;
        table.files.delete(&self.metadata_files)
    }
}

impl Drop for TemporarySnapshot {
    fn drop(&mut self) {
        let _ = self.remove();
    }
}

/// Returns a snapshot to build on, and the edit that leaves it with exactly the files of `rows`.
/// That snapshot is main if main has any of the files, and otherwise there is none.
fn parent_and_edit(rows: &Rows) -> Result<(Option<i64>, Edit)> {
    let main = rows.table.main();
    let main_files = rows.table.live_files(main)?;
    let removed = files_missing_from(&main_files, &rows.files);
    if removed.len() == main_files.len() {
        return Ok((
            None,
            Edit {
                added: rows.files.clone(),
                ..Edit::default()
            },
        ));
    }

    let edit = Edit {
        added: files_missing_from(&rows.files, &main_files),
        removed,
        ..Edit::default()
    };
    Ok((main, edit))
}
