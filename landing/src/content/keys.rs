//! Uniqueness, within a delivery and against main. Both are groupings, which spill to disk; a join would not.

use std::collections::{BTreeMap, HashMap};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use icelock_base::{Check, Error, Finding, Report, Result, text};
use icelock_contracts::{Contract, DELIVERY_COLUMN, Measure, RECORD_COLUMN, show_cell};
use icelock_lakehouse::{QueryFailure, Rows, quoted};

use super::Delivered;

const EXAMPLES: usize = 5;

pub struct Keys<'a> {
    delivered: &'a Delivered<'a>,
    /// A contract often states its key twice, as the primary key and as a quality rule.
    repeats: HashMap<Vec<usize>, Result<Clashes, String>>,
}

/// Rows whose values in some columns are already taken.
#[derive(Clone, Default)]
pub struct Clashes {
    count: u64,
    /// By record: the values, and the earlier record or the delivery that has them.
    examples: BTreeMap<u64, (String, String)>,
}

/// The sets of columns that must be unique in the table, each with what it is called.
pub fn declared(contract: &Contract) -> Vec<(&'static str, Vec<usize>)> {
    let is_own_key = |position: &usize| contract.columns[*position].unique && contract.primary_key != [*position];
    let unique = (0..contract.columns.len()).filter(is_own_key).map(|position| ("unique value", vec![position]));
    Some(("primary key", contract.primary_key.clone()))
        .filter(|(_, key)| !key.is_empty())
        .into_iter()
        .chain(unique)
        .collect()
}

impl<'a> Keys<'a> {
    pub fn new(delivered: &'a Delivered<'a>) -> Self {
        Self { delivered, repeats: HashMap::new() }
    }

    /// That no value repeats in these sets of columns.
    pub fn knowing(mut self, distinct: Vec<Vec<usize>>) -> Self {
        self.repeats.extend(distinct.into_iter().map(|set| (set, Ok(Clashes::default()))));
        self
    }

    pub fn check_within(&mut self, report: &mut Report) -> Result<()> {
        let delivered = self.delivered;
        let earlier = |record: &str| match record.parse().ok().and_then(|record| delivered.landmarks.locate(record)) {
            Some((file, line)) => format!("{file}:{line}"),
            None => format!("record {record}"),
        };
        for (what, columns) in declared(delivered.contract) {
            let repeats = self.repeats(&columns)?;
            let describe = |other: &str| {
                Finding::error(Check::Contract, format!("repeats the {what} of {}", earlier(other)))
                    .hint("send each row once")
            };
            report.record_check(
                Check::Contract,
                format!("{} within the delivery", self.title(what, &columns)),
                self.findings(repeats, &columns, describe),
            );
        }
        for rule in &delivered.contract.quality {
            let Measure::Duplicates { columns } = &rule.measure else { continue };
            match self.repeats(columns)? {
                Ok(repeats) => {
                    let (result, broken) = rule.evaluate_count(repeats.count, delivered.count);
                    let examples = Clashes { count: 0, ..repeats };
                    let examples = self
                        .findings(Ok(examples), columns, |other| rule.finding(format!("repeats {}", earlier(other))));
                    report.record_check(
                        Check::Quality,
                        result,
                        broken.into_iter().flat_map(|broken| [broken].into_iter().chain(examples.clone())),
                    );
                }
                Err(cause) => report.fail(rule.name.clone(), unfinished(&cause)),
            }
        }
        Ok(())
    }

    pub fn check_against_main(&mut self, report: &mut Report) -> Result<()> {
        let Delivered { contract, rows, main, .. } = self.delivered;
        for (what, columns) in declared(contract) {
            let title = format!("{} against main", self.title(what, &columns));
            let Some(main) = main else {
                report.not_run(Check::Contract, format!("{title}: needs the site"));
                continue;
            };
            let main = main.clone().overlapping(rows, &contract.names(&columns))?;
            let (keys, key_names, known) = self.key_sql(&columns);
            let query = format!(
                "SELECT {key_names}, count(record), min(record), min(holder) FROM (
                     SELECT {keys}, {RECORD_COLUMN} AS record, CAST(NULL AS VARCHAR) AS holder FROM delivered WHERE {known}
                     UNION ALL
                     SELECT {keys}, CAST(NULL AS BIGINT) AS record, {DELIVERY_COLUMN} AS holder FROM published WHERE {known}
                 ) GROUP BY {key_names} HAVING count(record) > 0 AND count(holder) > 0"
            );
            let taken = if main.is_empty() { Ok(Clashes::default()) } else { self.clashes(&query, Some(&main))? };
            let describe = |holder: &str| {
                Finding::error(Check::Contract, format!("is a {what} that main already has, from {holder}"))
                    .hint("leave out the rows that were already delivered")
            };
            report.record_check(Check::Contract, title, self.findings(taken, &columns, describe));
        }
        Ok(())
    }

    fn repeats(&mut self, columns: &[usize]) -> Result<Result<Clashes, String>> {
        let mut set = columns.to_vec();
        set.sort_unstable();
        if let Some(known) = self.repeats.get(&set) {
            return Ok(known.clone());
        }
        let (keys, key_names, known) = self.key_sql(columns);
        let query = format!(
            "SELECT {key_names}, count(*) - 1, max(record), min(record)
             FROM (SELECT {keys}, {RECORD_COLUMN} AS record FROM delivered WHERE {known})
             GROUP BY {key_names} HAVING count(*) > 1"
        );
        let repeats = self.clashes(&query, None)?;
        Ok(self.repeats.entry(set).or_insert(repeats).clone())
    }

    /// The columns under names of our own, those names, and the condition that some of them has a value.
    fn key_sql(&self, columns: &[usize]) -> (String, String, String) {
        let names: Vec<String> = self.delivered.contract.names(columns).iter().map(|name| quoted(name)).collect();
        let is_never_null = columns.iter().any(|&column| self.delivered.contract.columns[column].required);
        // One chain over very many columns would be too deep for the engine.
        let are_null =
            Vec::from_iter(names.chunks(100).map(|some| format!("({} IS NULL)", some.join(" IS NULL AND "))));
        let known = if is_never_null { "TRUE".to_owned() } else { format!("NOT ({})", are_null.join(" AND ")) };
        let aliased = names.iter().enumerate().map(|(number, name)| format!("{name} AS key_{number}"));
        (text::list(aliased), text::list((0..names.len()).map(|number| format!("key_{number}"))), known)
    }

    /// `query` gives the key's columns, how many rows clash, one such record, and what it clashes with.
    pub fn clashes(&self, query: &str, main: Option<&Rows>) -> Result<Result<Clashes, String>> {
        let mut sql = (self.delivered.sql)(super::Querying::Keys)?;
        sql.register("delivered", &self.delivered.rows)?;
        main.map(|main| sql.register("published", main)).transpose()?;
        let mut clashes = Clashes::default();
        match sql.run(query, |batch| Ok(clashes.add(batch)?)) {
            Ok(()) => Ok(Ok(clashes)),
            Err(QueryFailure::Query(cause)) => Ok(Err(cause)),
            Err(QueryFailure::Internal(error)) => Err(error),
        }
    }

    pub fn findings(
        &self,
        clashes: Result<Clashes, String>,
        columns: &[usize],
        describe: impl Fn(&str) -> Finding,
    ) -> Vec<Finding> {
        let clashes = match clashes {
            Ok(clashes) => clashes,
            Err(cause) => return vec![unfinished(&cause)],
        };
        let names = self.delivered.contract.names(columns);
        let column = Some(names.join(", "));
        let mut findings = Vec::from_iter(clashes.examples.iter().map(|(record, (values, other))| {
            let finding = Finding { column: column.clone(), ..describe(other) };
            self.delivered.locate(finding.quoting(values.clone(), names.clone()), *record)
        }));
        let rest = clashes.count.saturating_sub(findings.len() as u64);
        findings.extend(findings.last().filter(|_| rest > 0).map(|last| last.and_more(rest)));
        findings
    }

    fn title(&self, what: &str, columns: &[usize]) -> String {
        format!("{what} ({})", self.delivered.contract.names(columns).join(", "))
    }
}

impl Clashes {
    fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let unexpected = || Error::fault("a key query gave unexpected columns");
        let [keys @ .., counts, records, others] = batch.columns() else { return Err(unexpected()) };
        let (counts, records) = counts
            .as_primitive_opt::<Int64Type>()
            .zip(records.as_primitive_opt::<Int64Type>())
            .ok_or_else(unexpected)?;
        for row in 0..batch.num_rows() {
            self.count += counts.value(row).unsigned_abs();
            let record = records.value(row).unsigned_abs();
            if self.examples.len() < EXAMPLES || self.examples.last_key_value().is_some_and(|(last, _)| record < *last)
            {
                let values =
                    keys.iter().map(|key| Ok(show_cell(key, row)?.unwrap_or_default())).collect::<Result<Vec<_>>>()?;
                self.examples.insert(
                    record,
                    (format!("({})", text::clipped(&values.join(", "))), show_cell(others, row)?.unwrap_or_default()),
                );
                if self.examples.len() > EXAMPLES {
                    self.examples.pop_last();
                }
            }
        }
        Ok(())
    }
}

fn unfinished(cause: &str) -> Finding {
    Finding::error(Check::Limit, format!("the search for repeated keys did not finish: {cause}"))
        .hint("send smaller deliveries, or raise `timeout` under [inspection]")
}
