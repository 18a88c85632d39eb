//! Exactly some files' rows under today's columns, as Trino can name them.

use std::collections::BTreeSet;

use iceberg::TableUpdate;
use iceberg::spec::NestedFieldRef;
use icelock_ledger::{new_folder, write_of};
use icelock_trust::{Result, text};

use super::values::spelt;
use crate::commit::Attempt;
use crate::snapshot::{FOR_A_QUERY, STAGED};
use crate::{Edit, Lakehouse, Rows, Stored, Table, quoted, string_literal};

/// A snapshot of rows that are in none yet. No branch has it, and it goes when this does, or else with the next maintenance.
pub struct Exposed {
    lakehouse: Lakehouse,
    pub table: Table,
    pub snapshot: i64,
    files: Vec<String>,
}

pub fn no_rows(rows: &Rows) -> String {
    format!("SELECT {} WHERE false", columns(rows, |_| None))
}

/// Trino reads a snapshot under the columns that it had then.
pub fn at_snapshot(catalog: &str, rows: &Rows, table: &Table, id: i64) -> Result<String> {
    let then = table
        .snapshot(id)?
        .schema_id()
        .and_then(|id| table.metadata.schema_by_id(id))
        .unwrap_or(table.metadata.current_schema());
    let name = [catalog, table.name.namespace(), table.name.name()].map(quoted).join(".");
    let all =
        format!("SELECT {} FROM {name} FOR VERSION AS OF {id}", columns(rows, |id| then.as_struct().field_by_id(id)));
    if table.snapshot_info(id).and_then(|snapshot| snapshot.total_files) == Some(rows.files.len() as u64) {
        return Ok(all);
    }
    let (wanted, live) = (uris(&rows.files), table.live_files(Some(id))?);
    let paths = |uris: &BTreeSet<&str>| text::list(uris.iter().map(|uri| string_literal(uri)));
    Ok(match &uris(&live) - &wanted {
        others if others.is_empty() => all,
        others if others.len() < wanted.len() => format!("{all} WHERE \"$path\" NOT IN ({})", paths(&others)),
        _ => format!("{all} WHERE \"$path\" IN ({})", paths(&wanted)),
    })
}

fn columns<'a>(rows: &Rows, then: impl Fn(i32) -> Option<&'a NestedFieldRef>) -> String {
    let now = rows.field_ids.iter().filter_map(|id| rows.table.metadata.current_schema().as_struct().field_by_id(*id));
    text::list(now.map(|field| match then(field.id) {
        Some(then) if !field.field_type.is_primitive() => format!("{} AS {}", quoted(&then.name), quoted(&field.name)),
        then => format!(
            "CAST({} AS {}) AS {}",
            then.map_or("NULL".to_owned(), |then| quoted(&then.name)),
            spelt(&field.field_type),
            quoted(&field.name)
        ),
    }))
}

fn uris(files: &[Stored]) -> BTreeSet<&str> {
    files.iter().map(Stored::uri).collect()
}

impl Exposed {
    pub fn commit(lakehouse: &Lakehouse, rows: &Rows) -> Result<Self> {
        let (checked, wanted) = (&rows.table, uris(&rows.files));
        let mut on_main = checked.live_files(checked.main())?;
        let from = checked.main().filter(|_| on_main.iter().any(|file| wanted.contains(file.uri())));
        on_main.retain(|_| from.is_some());
        let known = uris(&on_main);
        let edit = Edit {
            added: rows.files.iter().filter(|file| !known.contains(file.uri())).cloned().collect(),
            removed: on_main.iter().filter(|file| !wanted.contains(file.uri())).cloned().collect(),
            ..Edit::default()
        };
        // As part of the delivery's own files, it is spared and discarded with them.
        let folder = edit
            .added
            .iter()
            .find_map(|file| write_of(&checked.file_name(file)).map(str::to_owned))
            .unwrap_or_else(|| new_folder("query"));
        let _guard = lakehouse.guard(&checked.name)?;
        lakehouse.retrying(&checked.name, || {
            let table = lakehouse
                .find(&checked.name)?
                .filter(|now| now.pointer != checked.pointer)
                .unwrap_or_else(|| checked.clone());
            let prepared = table.prepare(from, &folder, &edit, &[(STAGED, FOR_A_QUERY.to_owned())])?;
            let (snapshot, files) =
                (prepared.snapshot.snapshot_id(), prepared.files.into_iter().map(|file| file.name).collect());
            Ok(
                match lakehouse
                    .swap(&table, table.apply(vec![TableUpdate::AddSnapshot { snapshot: prepared.snapshot }])?)?
                {
                    Attempt::Done(table) => {
                        Attempt::Done(Self { lakehouse: lakehouse.clone(), table, snapshot, files })
                    }
                    Attempt::Conflict => Attempt::Conflict,
                },
            )
        })
    }

    fn remove(&self) -> Result<()> {
        let (lakehouse, name) = (&self.lakehouse, &self.table.name);
        let _guard = lakehouse.guard(name)?;
        let table = lakehouse.retrying(name, || {
            let table = lakehouse.load(name)?;
            lakehouse
                .swap(&table, table.apply(vec![TableUpdate::RemoveSnapshots { snapshot_ids: vec![self.snapshot] }])?)
        })?;
        table.files.delete(&self.files)
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        let _ = self.remove();
    }
}
