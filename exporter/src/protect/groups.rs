//! A table's rows, split into the finest groups that a request or any earlier release tells apart.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_base::{ErrorKind, Result, text};
use icelock_disclosure::{Contributions, Counted};
use icelock_lakehouse::{PART_COLUMN, QueryFailure, Sql, Table, quoted};

use super::PastRelease;
use super::history::all_inquiries;
use super::matcher::Matcher;
use super::reader::{Reader, summary_query};
use super::source::Source;
use crate::Exporter;
use crate::inquiry::{Inquiry, Lookup};

/// The SQL of the unit and of the value that one tally adds up. Without a unit, each row is a unit.
/// Without a value, each row adds 1.
pub type TallyKey = (Option<String>, Option<String>);

/// The finest groups of a table's rows. A group is known by its index in `rows`.
#[derive(Default)]
pub struct Groups {
    /// The number of rows in each group.
    pub rows: Vec<u64>,
    /// The value that each dimension and each condition has in each group, by its SQL.
    pub keys: BTreeMap<String, CodedColumn>,
    /// The snapshots that were read.
    pub snapshots: Vec<i64>,
    /// Each group's index into `presences`.
    pub presence: Vec<u32>,
    /// The patterns of presence. A pattern says whether a group's rows are in each of `snapshots`,
    /// and then whether they are in each version of the table from before a purge.
    pub presences: Vec<Vec<bool>>,
    /// The tallies, each of which records how much each unit contributes to each group.
    pub shares: BTreeMap<TallyKey, Contributions>,
    /// Whether each group is counted, by the SQL of a count's condition or of a flag's value.
    pub(super) counted: BTreeMap<String, Vec<Counted>>,
}

/// A value for each group, encoded with a dictionary.
#[derive(Default)]
pub struct CodedColumn {
    /// Each group's index into `texts`.
    pub codes: Vec<u32>,
    texts: Vec<Option<String>>,
    code_of_text: HashMap<Option<String>, u32>,
}

/// The snapshots in whose rows an expression may be evaluated, by its SQL. One that is not listed
/// is evaluated in all.
type SnapshotsByExpression = BTreeMap<String, BTreeSet<i64>>;

impl CodedColumn {
    /// Adds the value of the next group.
    pub(super) fn push(&mut self, text: Option<String>) {
        let code = self.code_of_text.entry(text).or_insert_with_key(|text| {
            self.texts.push(text.clone());
            self.texts.len() as u32 - 1
        });
        self.codes.push(*code);
    }

    /// Returns a group's value.
    pub(super) fn text_of(&self, group: u32) -> Option<String> {
        self.texts[self.codes[group as usize] as usize].clone()
    }
}

impl Groups {
    /// Groups the rows that `inquiry` reads, together with all those that the releases in `history`
    /// have read.
    pub fn read(
        exporter: &Exporter<'_>,
        table: &Table,
        inquiry: &Inquiry,
        history: &[PastRelease],
    ) -> Result<Self, QueryFailure> {
        let mut groups = match Self::read_rows(exporter, table, inquiry, history, &BTreeMap::new())
        {
            Ok(groups) => groups,
            // An old cast may fail on a row that came later, but it did not fail on the rows that
            // its request read. The second attempt therefore evaluates each expression only on the
            // snapshots that it was used on.
            Err(QueryFailure::Query(_)) if !history.is_empty() => Self::read_rows(
                exporter,
                table,
                inquiry,
                history,
                &snapshots_by_expression(inquiry, history),
            )?,
            Err(failure) => return Err(failure),
        };

        groups.add_purged(history);
        let measures = all_inquiries(history, inquiry).flat_map(Inquiry::measures);
        groups.classify_counted(measures.filter(|measure| inquiry.is_comparable_with(measure)));
        Ok(groups)
    }

    /// Returns a function that says whether a group meets a condition. The condition must be one of
    /// `keys`.
    pub fn meets(&self, condition: &str) -> impl Fn(u32) -> bool + '_ {
        let column = &self.keys[condition];
        let code_of_true = column.code_of_text.get(&Some("true".to_owned())).copied();
        move |group| Some(column.codes[group as usize]) == code_of_true
    }

    fn read_rows(
        exporter: &Exporter<'_>,
        table: &Table,
        inquiry: &Inquiry,
        history: &[PastRelease],
        restrictions: &SnapshotsByExpression,
    ) -> Result<Self, QueryFailure> {
        let groups = Self::empty(inquiry, history);

        let mut sql = exporter.sql()?;
        let source = Source::register(
            &mut sql,
            table,
            &groups.snapshots,
            &exporter.site.layout.cache(&table.name),
        )?;
        let lookups: BTreeSet<&Lookup> = all_inquiries(history, inquiry)
            .flat_map(Inquiry::lookups)
            .collect();
        let mut joins = String::new();
        for lookup in lookups {
            joins += &register_lookup(exporter, &mut sql, lookup)?;
        }
        let query = groups.rows_query(&source, &sql, &joins, restrictions);

        let Source {
            parts,
            was_rewritten,
            ..
        } = source;
        if parts.is_empty() {
            return Ok(groups);
        }

        let mut reader = Reader::new(groups, parts, exporter.site.exports.max_groups);
        if sql.is_trino() {
            let summary = summary_query(&query, &reader.groups);
            sql.run(&summary, |batch| Ok(reader.add_summary(batch)?))?;
        } else if was_rewritten {
            let mut matcher = Matcher::new(&mut reader);
            sql.run(&query, |batch| Ok(matcher.add_batch(batch)?))?;
            matcher.finish()?;
        } else {
            sql.run(&query, |batch| Ok(reader.add_rows(batch.columns())?))?;
        }
        Ok(reader.groups)
    }

    /// Sets up the snapshots, keys and tallies that an inquiry and the release history need, with
    /// no group yet.
    fn empty(current: &Inquiry, history: &[PastRelease]) -> Self {
        let mut groups = Self::default();
        let mut distinct_values: BTreeSet<&String> = BTreeSet::new();

        for inquiry in all_inquiries(history, current) {
            if !groups.snapshots.contains(&inquiry.snapshot) {
                groups.snapshots.push(inquiry.snapshot);
            }
            for key in grouping_keys(inquiry, current) {
                groups.keys.insert(key, CodedColumn::default());
            }
            for measure in inquiry
                .measures()
                .filter(|measure| current.is_comparable_with(measure))
            {
                groups
                    .shares
                    .insert((inquiry.unit.clone(), None), Contributions::default());
                groups.shares.insert(
                    (inquiry.unit.clone(), measure.value.clone()),
                    Contributions::default(),
                );
                if let Some(value) = &measure.distinct {
                    distinct_values.insert(value);
                }
            }
        }

        // A distinct count treats each value as a unit, and needs to know only whether there are
        // enough of them.
        let thresholds = all_inquiries(history, current).map(|inquiry| inquiry.rules.min_units);
        let highest_threshold = thresholds.max().unwrap_or(0) as usize;
        for value in distinct_values {
            groups
                .shares
                .entry((Some(value.clone()), None))
                .or_insert(Contributions::capped(highest_threshold));
        }
        groups
    }

    /// Returns the query whose columns are the keys, the part that has the row, and then each
    /// tally's unit and value.
    ///
    /// If a row can lie in several parts, Trino lists those parts in that one column. The built-in
    /// engine instead gives the rows in the form that a [`Matcher`] takes.
    fn rows_query(
        &self,
        source: &Source,
        engine: &Sql,
        joins: &str,
        restrictions: &SnapshotsByExpression,
    ) -> String {
        let restrict = |sql: &str| self.restrict_to_snapshots(sql, source, restrictions);

        let mut columns: Vec<String> = self.keys.keys().map(|sql| restrict(sql.as_str())).collect();
        let part_column = columns.len();
        columns.push(quoted(PART_COLUMN));
        for (unit, value) in self.shares.keys() {
            columns.push(unit.as_deref().map_or("true".to_owned(), restrict));
            columns.push(format!(
                "CAST({} AS DOUBLE)",
                value.as_deref().map_or("1".to_owned(), restrict)
            ));
        }
        let count_without_identity = columns.len();
        columns.extend(source.identity.iter().cloned());

        let aliased = text::list(
            columns
                .iter()
                .enumerate()
                .map(|(n, sql)| format!("{sql} AS c{n}")),
        );
        let rows = format!(
            "SELECT {aliased} FROM ({}) AS \"_icelock rows\"{joins}",
            source.sql
        );
        if !source.was_rewritten {
            return rows;
        }

        // Rows that are equal in all columns but the part are taken to be the same row, in several
        // files.
        let others = text::list(
            (0..columns.len())
                .filter(|n| *n != part_column)
                .map(|n| format!("c{n}")),
        );
        if engine.is_trino() {
            let mut selected: Vec<String> = (0..count_without_identity)
                .map(|n| format!("c{n}"))
                .collect();
            selected[part_column] =
                format!("array_join(array_agg(c{part_column}), ',') AS c{part_column}");
            format!(
                "SELECT {} FROM ({rows}) GROUP BY {others}",
                text::list(selected)
            )
        } else {
            format!(
                "SELECT {others}, c{part_column}, count(*) FROM ({rows}) GROUP BY {others}, \
                 c{part_column} ORDER BY {others}"
            )
        }
    }

    /// Makes an expression null outside the snapshots to which it is restricted. That cannot be
    /// done if a row can lie in several parts, because the row is then recognised by its values.
    fn restrict_to_snapshots(
        &self,
        sql: &str,
        source: &Source,
        restrictions: &SnapshotsByExpression,
    ) -> String {
        if source.was_rewritten {
            return sql.to_owned();
        }
        let Some(allowed) = restrictions.get(sql) else {
            return sql.to_owned();
        };

        // No part has the number -1, which keeps the list from being empty.
        let mut parts = vec![-1];
        for (presence, number) in source.parts.iter().zip(0..) {
            if self
                .snapshots
                .iter()
                .zip(presence)
                .any(|(snapshot, is_in)| *is_in && allowed.contains(snapshot))
            {
                parts.push(number);
            }
        }
        format!(
            "CASE WHEN {} IN ({}) THEN {sql} END",
            quoted(PART_COLUMN),
            text::list(parts)
        )
    }
}

/// Returns the SQL of everything by which an inquiry tells rows apart. The conditions of its
/// measures matter only if those are comparable with the current inquiry.
fn grouping_keys(inquiry: &Inquiry, current: &Inquiry) -> Vec<String> {
    let mut keys: Vec<String> = inquiry
        .dimensions
        .iter()
        .map(|term| term.sql.clone())
        .collect();
    for condition in &inquiry.conditions {
        // A range tells rows apart only at its bound, and not by each value of its dimension.
        if let Some(term) = &condition.on
            && !condition.is_range
        {
            keys.push(term.sql.clone());
        }
        keys.push(condition.sql.clone());
    }
    for measure in inquiry
        .measures()
        .filter(|measure| current.is_comparable_with(measure))
    {
        keys.extend(measure.conditions());
    }
    keys
}

/// Returns, for each expression, the snapshots that the inquiries which use it have read.
fn snapshots_by_expression(current: &Inquiry, history: &[PastRelease]) -> SnapshotsByExpression {
    let mut snapshots = SnapshotsByExpression::new();
    for inquiry in all_inquiries(history, current) {
        let mut expressions = grouping_keys(inquiry, current);
        for measure in inquiry.measures() {
            expressions.extend(measure.value.clone());
            expressions.extend(measure.distinct.clone());
        }
        expressions.extend(inquiry.unit.clone());

        for sql in expressions {
            snapshots.entry(sql).or_default().insert(inquiry.snapshot);
        }
    }
    snapshots
}

/// Registers the rows of a joined table, and returns the clause that joins them. If the lookup's
/// snapshot is gone, main takes its place.
fn register_lookup(
    exporter: &Exporter<'_>,
    sql: &mut Sql,
    lookup: &Lookup,
) -> Result<String, QueryFailure> {
    let table = match exporter.load_table(&lookup.table) {
        Ok(table) => table,
        // The table is gone, which fails the query just as a missing column would.
        Err(error) if error.kind == ErrorKind::Invalid => {
            return Err(QueryFailure::Query(error.message));
        }
        Err(error) => return Err(error.into()),
    };

    let replaced = exporter
        .ledger
        .read()?
        .snapshot_replacements(&lookup.table)?;
    let snapshot = replaced
        .get(&lookup.snapshot)
        .copied()
        .unwrap_or(lookup.snapshot);
    let snapshot = if table.has_snapshot(snapshot) {
        Some(snapshot)
    } else {
        table.main()
    };

    let name = format!("_table {}", lookup.name);
    sql.register(&name, &table.rows(snapshot)?)?;
    Ok(lookup.join_sql(&format!("\"{name}\"")))
}
