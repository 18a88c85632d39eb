//! Checking a contract's `relationships`: each delivered row must refer to a row that exists.

use icelock_base::{Check, Finding, Report, Result, Severity, text};
use icelock_contracts::{RECORD_COLUMN, Relationship};
use icelock_lakehouse::quoted;

use super::keys::{KeyChecker, key_aliases, select_as_keys};
use super::rejections::BreachSearch;
use super::{Delivered, Linked};

pub(super) fn check(delivered: &Delivered<'_>, report: &mut Report) -> Result<()> {
    for (position, relationship) in delivered.contract.relationships.iter().enumerate() {
        let Relationship {
            columns,
            target,
            severity,
            ..
        } = relationship;
        let names = delivered.contract.names(columns);
        let title = format!("the relationship of {} to {target}", text::list(&names));
        let Some(Linked { links, tables }) = delivered.linked else {
            report.not_run(Check::Contract, format!("{title}: needs the site"));
            continue;
        };
        let (table, target_names) = &links.targets[position];
        let referenced = tables.get(table)?;
        let candidates =
            referenced
                .rows
                .clone()
                .overlapping(target_names, &delivered.rows, &names)?;

        // Delivered and referenced keys are grouped together. A group with only delivered rows
        // refers to nothing.
        let aliases = key_aliases(names.len());
        let not_null = Vec::from_iter(
            names
                .iter()
                .map(|name| format!("{} IS NOT NULL", quoted(name))),
        );
        let source = format!(
            "SELECT {}, {RECORD_COLUMN} AS record FROM delivered WHERE {}
             UNION ALL SELECT {}, CAST(NULL AS BIGINT) AS record FROM published",
            select_as_keys(&names),
            not_null.join(" AND "),
            select_as_keys(target_names)
        );
        let query = format!(
            "SELECT {aliases}, count(*), min(record), count(*) - count(record) AS known
             FROM ({source}) GROUP BY {aliases} HAVING count(record) = count(*)"
        );
        let checker = KeyChecker::new(delivered);
        let dangling = checker.find_clashes(&query, Some(&candidates))?;

        let place = if referenced.has_delivery {
            "on main or in this delivery"
        } else {
            "on main"
        };
        let problem = format!(
            "refers to no row of {table} ({}) {place}",
            text::list(target_names)
        );
        let findings = checker.findings(dangling, columns, |_| {
            let finding = Finding::new(Check::Contract, *severity, &problem);
            match severity {
                Severity::Warning => finding,
                Severity::Error => finding.hint(
                    "have the rows that it refers to published, and run `icelock recheck`; if such \
                     rows are to be expected, give the relationship `severity: warning`",
                ),
            }
        });
        let search = BreachSearch {
            source: &source,
            published: Some(&candidates),
            columns,
            condition: "all_rows = delivered_rows",
            problem,
        };
        delivered.list_breaches(search, &findings)?;
        report.record_check(Check::Contract, title, findings);
    }
    Ok(())
}
