//! Checking that keys are unique, within a delivery and against main.
//!
//! Both checks are written as groupings, because a grouping can spill to disk and a join cannot.

use std::collections::{BTreeMap, HashMap};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use icelock_base::{Check, Error, Finding, Report, Result, text};
use icelock_contracts::{
    Contract, DELIVERY_COLUMN, Measure, QualityRule, RECORD_COLUMN, show_cell,
};
use icelock_lakehouse::{QueryFailure, Rows, quoted};

use super::rejections::BreachSearch;
use super::{Delivered, QueryPurpose};

const MAX_EXAMPLES: usize = 5;

/// What a query for clashes found, or the reason why it did not finish.
type ClashSearch = Result<Clashes, String>;

/// Runs the queries on a delivery's keys, and turns their results into findings.
pub struct KeyChecker<'a> {
    delivered: &'a Delivered<'a>,
    /// The repeats in each sorted set of columns that has been searched. A contract often states
    /// its key twice, as the primary key and as a quality rule.
    known_repeats: HashMap<Vec<usize>, ClashSearch>,
}

/// The rows whose values in some columns are already taken.
#[derive(Clone, Default)]
pub struct Clashes {
    count: u64,
    /// The first few of these rows, by record number.
    examples: BTreeMap<u64, Example>,
}

#[derive(Clone)]
struct Example {
    /// The key's values, as they are shown.
    values: String,
    /// The earlier record, or the delivery, that has the same values.
    other: String,
}

/// The pieces of SQL that refer to a key's columns.
struct KeySql {
    /// The columns under aliases of our own, for a `SELECT`.
    selection: String,
    /// Those aliases, as a list.
    aliases: String,
    /// The condition that at least one of the columns is not null.
    has_value: String,
}

/// Returns the sets of columns that must be unique in the table, each with the term that messages
/// use for it.
pub fn unique_keys(contract: &Contract) -> Vec<(&'static str, Vec<usize>)> {
    let mut keys = Vec::new();
    if !contract.primary_key.is_empty() {
        keys.push(("primary key", contract.primary_key.clone()));
    }
    for (position, column) in contract.columns.iter().enumerate() {
        if column.unique && contract.primary_key != [position] {
            keys.push(("unique value", vec![position]));
        }
    }
    keys
}

impl<'a> KeyChecker<'a> {
    pub fn new(delivered: &'a Delivered<'a>) -> Self {
        Self {
            delivered,
            known_repeats: HashMap::new(),
        }
    }

    /// Checks the unique keys, and the quality rules that count duplicates, within the delivery.
    pub fn check_within_delivery(&mut self, report: &mut Report) -> Result<()> {
        let contract = self.delivered.contract;

        for (term, columns) in unique_keys(contract) {
            // The primary key of a stream of changes has been checked over all of them.
            if self.delivered.changes.is_none() || columns != contract.primary_key {
                self.check_unique(term, &columns, report)?;
            }
        }
        for rule in &contract.quality {
            if let Measure::Duplicates { columns } = &rule.measure {
                self.check_duplicates_rule(rule, columns, report)?;
            }
        }
        Ok(())
    }

    /// Checks that no two delivered rows have the same values in these columns.
    pub fn check_unique(
        &mut self,
        term: &str,
        columns: &[usize],
        report: &mut Report,
    ) -> Result<()> {
        let repeats = self.find_repeats(columns)?;
        let findings = self.findings(repeats, columns, |record| {
            Finding::error(
                Check::Contract,
                format!("repeats the {term} of {}", self.place_of(record)),
            )
            .hint("send each row once")
        });
        self.list_repeats(
            columns,
            format!("shares its {term} with another row"),
            &findings,
        )?;
        let title = format!("{} within the delivery", self.title(term, columns));
        report.record_check(Check::Contract, title, findings);
        Ok(())
    }

    /// Checks that main does not already have any of the delivery's unique keys.
    pub fn check_against_main(&self, report: &mut Report) -> Result<()> {
        let Delivered {
            contract,
            rows,
            main,
            ..
        } = self.delivered;
        for (term, columns) in unique_keys(contract) {
            let title = format!("{} against main", self.title(term, &columns));
            let Some(main) = main else {
                report.not_run(Check::Contract, format!("{title}: needs the site"));
                continue;
            };

            let names = contract.names(&columns);
            let main = main.clone().overlapping(&names, rows, &names)?;
            let KeySql {
                selection,
                aliases,
                has_value,
            } = self.key_sql(&columns);
            let source = format!(
                "SELECT {selection}, {RECORD_COLUMN} AS record, CAST(NULL AS VARCHAR) AS holder
                 FROM delivered WHERE {has_value}
                 UNION ALL
                 SELECT {selection}, CAST(NULL AS BIGINT) AS record, {DELIVERY_COLUMN} AS holder
                 FROM published WHERE {has_value}"
            );
            let query = format!(
                "SELECT {aliases}, count(record), min(record), min(holder) FROM ({source})
                 GROUP BY {aliases} HAVING count(record) > 0 AND count(holder) > 0"
            );
            let clashes = if main.is_empty() {
                Ok(Clashes::default())
            } else {
                self.find_clashes(&query, Some(&main))?
            };

            let findings = self.findings(clashes, &columns, |holder| {
                Finding::error(
                    Check::Contract,
                    format!("is a {term} that main already has, from {holder}"),
                )
                .hint("leave out the rows that were already delivered")
            });
            let search = BreachSearch {
                source: &source,
                published: Some(&main),
                columns: &columns,
                condition: "all_rows > delivered_rows",
                problem: format!("is a {term} that main already has"),
            };
            self.delivered.list_breaches(search, &findings)?;
            report.record_check(Check::Contract, title, findings);
        }
        Ok(())
    }

    /// Runs a query in which `delivered` is the delivery's rows and `published` is `main`.
    ///
    /// Each row of its result must have the key's columns, then how many rows clash, one such
    /// record, and what that record clashes with.
    pub fn find_clashes(&self, query: &str, main: Option<&Rows>) -> Result<ClashSearch> {
        let mut sql = (self.delivered.sql)(QueryPurpose::Keys)?;
        sql.register("delivered", &self.delivered.rows)?;
        if let Some(main) = main {
            sql.register("published", main)?;
        }

        let mut clashes = Clashes::default();
        match sql.run(query, |batch| Ok(clashes.add(batch)?)) {
            Ok(()) => Ok(Ok(clashes)),
            Err(QueryFailure::Query(cause)) => Ok(Err(cause)),
            Err(QueryFailure::Internal(error)) => Err(error),
        }
    }

    /// Returns a finding for each example, and one that counts the rest. `describe` is given what
    /// an example clashes with.
    pub fn findings(
        &self,
        search: ClashSearch,
        columns: &[usize],
        describe: impl Fn(&str) -> Finding,
    ) -> Vec<Finding> {
        let clashes = match search {
            Ok(clashes) => clashes,
            Err(cause) => return vec![unfinished_search(&cause)],
        };

        let names = self.delivered.contract.names(columns);
        let mut findings = Vec::new();
        for (record, example) in clashes.examples {
            let mut finding = Finding {
                column: Some(names.join(", ")),
                ..describe(&example.other)
            };
            // The sender must not learn a value from main by sending only its key.
            if names
                .iter()
                .any(|name| self.delivered.kept_columns.contains(name))
            {
                finding.problem = format!(
                    "the value that this row keeps from main {}",
                    finding.problem
                );
            } else {
                finding = finding.quoting(example.values, names.clone());
            }
            findings.push(super::locate(self.delivered.landmarks, finding, record));
        }

        let rest = clashes.count.saturating_sub(findings.len() as u64);
        if rest > 0
            && let Some(last) = findings.last()
        {
            let summary = last.and_more(rest);
            findings.push(summary);
        }
        findings
    }

    fn check_duplicates_rule(
        &mut self,
        rule: &QualityRule,
        columns: &[usize],
        report: &mut Report,
    ) -> Result<()> {
        let repeats = match self.find_repeats(columns)? {
            Ok(repeats) => repeats,
            Err(cause) => {
                report.fail(rule.name.clone(), unfinished_search(&cause));
                return Ok(());
            }
        };

        let (detail, breach) = rule.evaluate_count(repeats.count, self.delivered.count);
        let mut findings = Vec::new();
        if let Some(breach) = breach {
            // The rule's own finding gives the count, so the examples come without one.
            let examples = Clashes {
                count: 0,
                ..repeats
            };
            let describe =
                |record: &str| rule.finding(format!("repeats {}", self.place_of(record)));
            findings.push(breach);
            findings.extend(self.findings(Ok(examples), columns, describe));
            if rule.allows_no_breach() {
                self.list_repeats(
                    columns,
                    format!("repeats, which the rule {} forbids", rule.name),
                    &findings,
                )?;
            }
        }
        report.record_check(Check::Quality, detail, findings);
        Ok(())
    }

    /// Finds the delivered rows that repeat an earlier row's values in these columns.
    fn find_repeats(&mut self, columns: &[usize]) -> Result<ClashSearch> {
        let mut sorted = columns.to_vec();
        sorted.sort_unstable();
        if let Some(known) = self.known_repeats.get(&sorted) {
            return Ok(known.clone());
        }
        if self.delivered.distinct_keys.iter().any(|key| {
            key.iter()
                .all(|column| sorted.contains(column) && self.is_complete(*column))
                || *key == sorted
        }) {
            return Ok(Ok(Clashes::default()));
        }

        let aliases = key_aliases(columns.len());
        let query = format!(
            "SELECT {aliases}, count(*) - 1, max(record), min(record) FROM ({})
             GROUP BY {aliases} HAVING count(*) > 1",
            self.delivered_keys(columns)
        );
        let repeats = self.find_clashes(&query, None)?;
        self.known_repeats.insert(sorted, repeats.clone());
        Ok(repeats)
    }

    /// Lists all the rows that share their values in these columns, because nothing says which of
    /// them is right.
    fn list_repeats(&self, columns: &[usize], problem: String, findings: &[Finding]) -> Result<()> {
        let source = self.delivered_keys(columns);
        let search = BreachSearch {
            source: &source,
            published: None,
            columns,
            condition: "delivered_rows > 1",
            problem,
        };
        self.delivered.list_breaches(search, findings)
    }

    fn delivered_keys(&self, columns: &[usize]) -> String {
        let KeySql {
            selection,
            has_value,
            ..
        } = self.key_sql(columns);
        format!("SELECT {selection}, {RECORD_COLUMN} AS record FROM delivered WHERE {has_value}")
    }

    fn key_sql(&self, columns: &[usize]) -> KeySql {
        let contract = self.delivered.contract;
        let names = contract.names(columns);

        let is_never_null = columns
            .iter()
            .any(|&column| contract.columns[column].required);
        let has_value = if is_never_null {
            "TRUE".to_owned()
        } else {
            // The tests are bracketed in groups, because one chain of very many would be too deep
            // for the engine.
            let quoted_names: Vec<String> = names.iter().map(|name| quoted(name)).collect();
            let groups: Vec<String> = quoted_names
                .chunks(100)
                .map(|group| format!("({} IS NULL)", group.join(" IS NULL AND ")))
                .collect();
            format!("NOT ({})", groups.join(" AND "))
        };
        KeySql {
            selection: select_as_keys(&names),
            aliases: key_aliases(names.len()),
            has_value,
        }
    }

    /// Returns the file and line of a record whose number is given as text, or else just its
    /// number.
    fn place_of(&self, record: &str) -> String {
        if let Ok(number) = record.parse::<u64>()
            && let Some((file, line)) = self.delivered.landmarks.locate(number)
        {
            return format!("{file}:{line}");
        }
        format!("record {record}")
    }

    fn is_complete(&self, column: usize) -> bool {
        self.delivered.contract.columns[column].required
    }

    fn title(&self, term: &str, columns: &[usize]) -> String {
        format!(
            "{term} ({})",
            self.delivered.contract.names(columns).join(", ")
        )
    }
}

impl Clashes {
    /// Adds a batch of the result of [`KeyChecker::find_clashes`].
    fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let unexpected = || Error::fault("a key query gave unexpected columns");
        let [keys @ .., counts, records, others] = batch.columns() else {
            return Err(unexpected());
        };
        let counts = counts
            .as_primitive_opt::<Int64Type>()
            .ok_or_else(unexpected)?;
        let records = records
            .as_primitive_opt::<Int64Type>()
            .ok_or_else(unexpected)?;

        for row in 0..batch.num_rows() {
            self.count += counts.value(row).unsigned_abs();

            // The rows come in no order, and the examples are those with the lowest record numbers.
            let record = records.value(row).unsigned_abs();
            let is_example = self.examples.len() < MAX_EXAMPLES
                || self
                    .examples
                    .last_key_value()
                    .is_some_and(|(last, _)| record < *last);
            if !is_example {
                continue;
            }

            let mut values = Vec::new();
            for key in keys {
                values.push(show_cell(key, row)?.unwrap_or_default());
            }
            let example = Example {
                values: format!("({})", text::clipped(&values.join(", "))),
                other: show_cell(others, row)?.unwrap_or_default(),
            };
            self.examples.insert(record, example);
            if self.examples.len() > MAX_EXAMPLES {
                self.examples.pop_last();
            }
        }
        Ok(())
    }
}

/// Returns SQL such as `"a" AS key_0, "b" AS key_1`.
pub fn select_as_keys(names: &[String]) -> String {
    text::list(
        names
            .iter()
            .enumerate()
            .map(|(number, name)| format!("{} AS key_{number}", quoted(name))),
    )
}

/// Returns the aliases that [`select_as_keys`] gives to `count` columns, as a list.
pub fn key_aliases(count: usize) -> String {
    text::list((0..count).map(|number| format!("key_{number}")))
}

fn unfinished_search(cause: &str) -> Finding {
    Finding::error(
        Check::Limit,
        format!("the search for repeated keys did not finish: {cause}"),
    )
    .hint("send smaller deliveries, or raise `timeout` under [inspection]")
}
