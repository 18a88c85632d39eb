//! The rows of all remembered snapshots, as one query.

use std::path::Path;

use icelock_base::Result;
use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN};
use icelock_lakehouse::{PART_COLUMN, Sql, Table, quoted};

pub struct Source {
    /// It gives the table's columns, and the number of each row's part.
    pub sql: String,
    /// For each part, whether each snapshot has it.
    pub parts: Vec<Vec<bool>>,
    /// One row can lie in several parts, and must be put together again.
    pub was_rewritten: bool,
    /// The columns that then tell equal rows apart.
    pub identity: Vec<String>,
}

impl Source {
    /// Parts are made by the rows' identities where that can be done, and otherwise by their files.
    pub fn register(sql: &mut Sql, table: &Table, snapshots: &[i64], cache: &Path) -> Result<Self> {
        // Earlier requests know a renamed column by the name that it had.
        let former = table.former_names().into_iter().map(|(was, is)| format!(", {} AS {}", quoted(&is), quoted(&was)));
        let former = String::from_iter(former);
        if snapshots.len() > 1
            && let Some(parts) = sql.register_snapshots("parts", table, snapshots, cache)?
        {
            let sql = format!("SELECT *{former} FROM parts");
            return Ok(Self { sql, parts, was_rewritten: false, identity: Vec::new() });
        }
        let mut parts = Vec::new();
        let mut selects = Vec::new();
        for (number, (presence, rows)) in table.rows_by_presence(snapshots)?.into_iter().enumerate() {
            sql.register(&format!("part {number}"), &rows)?;
            selects.push(format!("SELECT *{former}, {number} AS {} FROM \"part {number}\"", quoted(PART_COLUMN)));
            parts.push(presence);
        }
        // If files were only ever added, each part's snapshots are among those of the next.
        let is_nested = |a: &[bool], b: &[bool]| a.iter().zip(b).all(|(a, b)| a <= b);
        let was_rewritten = parts.iter().any(|a| parts.iter().any(|b| !is_nested(a, b) && !is_nested(b, a)));
        let mut identity = Vec::from([DELIVERY_COLUMN, RECORD_COLUMN].map(str::to_owned));
        identity.retain(|column| was_rewritten && table.columns().contains(column));
        Ok(Self { sql: selects.join(" UNION ALL "), parts, was_rewritten, identity })
    }
}
