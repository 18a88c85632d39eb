//! The rows of all the snapshots in the release history, as one query.

use std::path::Path;

use icelock_base::Result;
use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN};
use icelock_lakehouse::{PART_COLUMN, Sql, Table, quoted};

/// The rows of several snapshots, divided into *parts*. All the rows of one part are in the same
/// snapshots.
pub struct Source {
    /// A query that gives the table's columns, and the number of each row's part.
    pub sql: String,
    /// For each part, whether each snapshot has it.
    pub parts: Vec<Vec<bool>>,
    /// Whether files were rewritten between the snapshots, so that one row can lie in several parts
    /// and must be put together again.
    pub was_rewritten: bool,
    /// The columns that tell equal rows apart when they are put together again.
    pub identity: Vec<String>,
}

impl Source {
    /// Registers the rows of these snapshots with the SQL engine. They are divided into parts by
    /// their identities where that can be done, and otherwise by their files.
    pub fn register(sql: &mut Sql, table: &Table, snapshots: &[i64], cache: &Path) -> Result<Self> {
        // Earlier requests know a renamed column by the name that it had.
        let mut aliases = String::new();
        for (former, current) in table.former_names() {
            aliases += &format!(", {} AS {}", quoted(&current), quoted(&former));
        }

        if snapshots.len() > 1
            && let Some(parts) = sql.register_snapshots("parts", table, snapshots, cache)?
        {
            let sql = format!("SELECT *{aliases} FROM parts");
            return Ok(Self {
                sql,
                parts,
                was_rewritten: false,
                identity: Vec::new(),
            });
        }

        let mut parts = Vec::new();
        let mut selects = Vec::new();
        for (number, (presence, rows)) in table.rows_by_presence(snapshots)?.into_iter().enumerate()
        {
            sql.register(&format!("part {number}"), &rows)?;
            selects.push(format!(
                "SELECT *{aliases}, {number} AS {} FROM \"part {number}\"",
                quoted(PART_COLUMN)
            ));
            parts.push(presence);
        }

        // If files were only ever added, then of any two parts, one is in all the snapshots that
        // the other is in.
        let was_rewritten = parts
            .iter()
            .any(|a| parts.iter().any(|b| !is_subset(a, b) && !is_subset(b, a)));
        let mut identity: Vec<String> = Vec::new();
        if was_rewritten {
            let columns = table.columns();
            identity.extend([DELIVERY_COLUMN, RECORD_COLUMN].map(str::to_owned));
            identity.retain(|column| columns.contains(column));
        }
        Ok(Self {
            sql: selects.join(" UNION ALL "),
            parts,
            was_rewritten,
            identity,
        })
    }
}

/// Returns whether every snapshot that has the first part also has the second.
fn is_subset(first: &[bool], second: &[bool]) -> bool {
    first
        .iter()
        .zip(second)
        .all(|(&has_first, &has_second)| !has_first || has_second)
}
