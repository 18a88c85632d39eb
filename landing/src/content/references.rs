//! Checking a contract's `relationships`: each delivered row must refer to a row that exists.

use icelock_base::{Check, Finding, Report, Result, text};
use icelock_contracts::{RECORD_COLUMN, Relationship};
use icelock_lakehouse::{Rows, quoted};
use icelock_site::TableName;

use super::Delivered;
use super::keys::{KeyChecker, key_aliases, select_as_keys};

/// The other end of one relationship.
pub struct Referenced {
    pub table: TableName,
    pub columns: Vec<String>,
    /// The rows on that table's main, or `None` before its first delivery.
    pub main: Option<Rows>,
}

/// Checks each relationship of a delivery to the table `delivered_to`. `referenced` has one entry
/// for each relationship, or is `None` on the sender's side.
pub(super) fn check(
    delivered: &Delivered<'_>,
    delivered_to: &TableName,
    referenced: Option<&[Referenced]>,
    report: &mut Report,
) -> Result<()> {
    for (
        position,
        Relationship {
            columns, target, ..
        },
    ) in delivered.contract.relationships.iter().enumerate()
    {
        let names = delivered.contract.names(columns);
        let title = format!("the relationship of {} to {target}", text::list(&names));
        let Some(Referenced {
            table,
            columns: target_names,
            main,
        }) = referenced.and_then(|all| all.get(position))
        else {
            report.not_run(Check::Contract, format!("{title}: needs the site"));
            continue;
        };

        // If a table refers to itself, a row may refer to another row of the same delivery.
        let target_rows = match main {
            Some(main) if table == delivered_to => Some(delivered.rows.clone().with(main)),
            None if table == delivered_to => Some(delivered.rows.clone()),
            main => main.clone(),
        };

        // Delivered and referenced keys are grouped together. A group with only delivered rows
        // refers to nothing.
        let aliases = key_aliases(names.len());
        let selection = select_as_keys(&names);
        let not_null: Vec<String> = names
            .iter()
            .map(|name| format!("{} IS NOT NULL", quoted(name)))
            .collect();
        let is_complete = not_null.join(" AND ");
        let union_with_target = if target_rows.is_some() {
            format!(
                "UNION ALL SELECT {}, CAST(NULL AS BIGINT) AS record FROM published",
                select_as_keys(target_names)
            )
        } else {
            String::new()
        };
        let query = format!(
            "SELECT {aliases}, count(*), min(record), count(*) - count(record) AS known FROM (
                SELECT {selection}, {RECORD_COLUMN} AS record FROM delivered WHERE {is_complete} {union_with_target}
            ) GROUP BY {aliases} HAVING count(record) = count(*)"
        );

        let checker = KeyChecker::new(delivered);
        let dangling = checker.find_clashes(&query, target_rows.as_ref())?;
        let findings = checker.findings(dangling, columns, |_| {
            let problem = format!("refers to no row of {table} ({}) on main", text::list(target_names));
            let hint =
                "have the rows that it refers to published first; `icelock recheck` then tries \
                 this delivery again";
            Finding::error(Check::Contract, problem).hint(hint)
        });
        report.record_check(Check::Contract, title, findings);
    }
    Ok(())
}
