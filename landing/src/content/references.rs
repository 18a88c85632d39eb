//! A contract's `relationships`, against the tables that they refer to.

use icelock_base::{Check, Finding, Report, Result, text};
use icelock_contracts::{RECORD_COLUMN, Relationship};
use icelock_lakehouse::{Rows, quoted};
use icelock_site::TableName;

use super::Delivered;
use super::keys::Keys;

/// The other end of one relationship.
pub struct Referenced {
    pub table: TableName,
    pub columns: Vec<String>,
    /// `None` before the table's first delivery.
    pub main: Option<Rows>,
}

/// `referenced` has one entry for each relationship, or is `None` away from the site.
pub(super) fn check(
    delivered: &Delivered<'_>,
    own_table: &TableName,
    referenced: Option<&[Referenced]>,
    report: &mut Report,
) -> Result<()> {
    for (position, Relationship { columns, target, .. }) in delivered.contract.relationships.iter().enumerate() {
        let names = delivered.contract.names(columns);
        let title = format!("the relationship of {} to {target}", text::list(&names));
        let Some(Referenced { table, columns: theirs, main }) = referenced.and_then(|all| all.get(position)) else {
            report.not_run(Check::Contract, format!("{title}: needs the site"));
            continue;
        };
        // A row may refer to another of the same delivery.
        let known = match main {
            Some(main) if table == own_table => Some(delivered.rows.clone().with(main)),
            None if table == own_table => Some(delivered.rows.clone()),
            other => other.clone(),
        };
        let aliased = |names: &[String]| {
            text::list(names.iter().enumerate().map(|(number, name)| format!("{} AS key_{number}", quoted(name))))
        };
        let keys = text::list((0..names.len()).map(|number| format!("key_{number}")));
        let is_whole = Vec::from_iter(names.iter().map(|name| format!("{} IS NOT NULL", quoted(name)))).join(" AND ");
        let known_keys = known
            .as_ref()
            .map(|_| format!("UNION ALL SELECT {}, CAST(NULL AS BIGINT) AS record FROM published", aliased(theirs)));
        let query = format!(
            "SELECT {keys}, count(*), min(record), count(*) - count(record) AS known FROM (
                SELECT {}, {RECORD_COLUMN} AS record FROM delivered WHERE {is_whole} {}
            ) GROUP BY {keys} HAVING count(record) = count(*)",
            aliased(&names),
            known_keys.unwrap_or_default()
        );
        let describe = |_: &str| {
            Finding::error(Check::Contract, format!("refers to no row of {table} ({}) on main", text::list(theirs)))
                .hint(
                    "have the rows that it refers to published first; `icelock recheck` then tries this delivery again",
                )
        };
        let keys = Keys::new(delivered);
        report.record_check(
            Check::Contract,
            title,
            keys.findings(keys.clashes(&query, known.as_ref())?, columns, describe),
        );
    }
    Ok(())
}
