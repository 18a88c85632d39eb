//! A table's rows, in the finest groups that any remembered request tells apart.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN};
use icelock_disclosure::Shares;
use icelock_lakehouse::{QueryFailure, Rows, Sql, Table, quoted};
use icelock_trust::{ErrorKind, Result, text};

use super::Remembered;
use super::reader::{Reader, summary};
use crate::Exporter;
use crate::inquiry::Inquiry;

/// Whose shares, and of what: the unit and the value, as SQL.
pub type Tallied = (Option<String>, Option<String>);

#[derive(Default)]
pub struct Groups {
    pub rows: Vec<u64>,
    /// Each dimension and condition, by its SQL.
    pub keys: BTreeMap<String, Coded>,
    pub snapshots: Vec<i64>,
    /// For each group, its place in `presences`.
    pub presence: Vec<u32>,
    /// Each says, for each of `snapshots`, whether the rows are in it.
    pub presences: Vec<Vec<bool>>,
    pub shares: BTreeMap<Tallied, Shares>,
}

#[derive(Default)]
pub struct Coded {
    /// For each group, its value's place in `texts`.
    pub codes: Vec<u32>,
    pub texts: Vec<Option<String>>,
    pub(super) places: HashMap<Option<String>, u32>,
}

impl Groups {
    /// Also gives the rows of the snapshot that `inquiry` reads. Each file is read once, however many snapshots have it.
    pub fn read(
        exporter: &Exporter<'_>,
        table: &Table,
        inquiry: &Inquiry,
        memory: &[Remembered],
    ) -> Result<(Self, Rows), QueryFailure> {
        // An old cast may fail on a row that came later. It did not fail on the rows that it was asked of.
        match Self::read_within(exporter, table, inquiry, memory, false) {
            Err(QueryFailure::Query(_)) if !memory.is_empty() => {
                Self::read_within(exporter, table, inquiry, memory, true)
            }
            read => read,
        }
    }

    fn read_within(
        exporter: &Exporter<'_>,
        table: &Table,
        inquiry: &Inquiry,
        memory: &[Remembered],
        is_guarded: bool,
    ) -> Result<(Self, Rows), QueryFailure> {
        let all = || memory.iter().map(|known| &known.told.inquiry).chain([inquiry]);
        let (mut groups, mut asked_of) = (Self::default(), BTreeMap::<&String, BTreeSet<i64>>::new());
        for one in all() {
            groups.snapshots.extend(Some(one.snapshot).filter(|snapshot| !groups.snapshots.contains(snapshot)));
            let mut keys = Vec::from_iter(one.dimensions.iter().map(|term| &term.sql));
            for condition in &one.conditions {
                keys.extend(
                    condition.on.iter().filter(|_| !condition.is_range).map(|term| &term.sql).chain([&condition.sql]),
                );
            }
            for (_, measure) in one.measures().filter(|(_, measure)| inquiry.bears_on(measure)) {
                keys.extend(measure.reveals.iter().flat_map(|revealed| &revealed.among).chain(&measure.contributes));
                groups
                    .shares
                    .extend([None, measure.value.clone()].map(|value| ((one.unit.clone(), value), Shares::default())));
            }
            for sql in keys
                .iter()
                .copied()
                .chain(one.measures().flat_map(|(_, measure)| &measure.value))
                .chain(&one.unit)
                .filter(|_| is_guarded)
            {
                asked_of.entry(sql).or_default().insert(one.snapshot);
            }
            groups.keys.extend(keys.into_iter().map(|sql| (sql.clone(), Coded::default())));
        }
        let (mut sql, parts) = (exporter.sql()?, table.rows_by_presence(&groups.snapshots)?);
        let asked = groups.snapshots.iter().position(|snapshot| *snapshot == inquiry.snapshot).unwrap_or(0);
        let rows = parts
            .iter()
            .filter(|(presence, _)| presence[asked])
            .fold(table.rows(None)?, |rows, (_, more)| rows.with(more));
        let mut joins = String::new();
        for lookup in BTreeSet::from_iter(all().flat_map(Inquiry::lookups)) {
            let joined = exporter.table(&lookup.table).map_err(|gone| {
                if gone.kind == ErrorKind::Invalid { QueryFailure::Query(gone.message) } else { gone.into() }
            })?;
            let name = format!("_table {}", lookup.name);
            let snapshot = exporter
                .ledger
                .read()?
                .replaced(&lookup.table)?
                .get(&lookup.snapshot)
                .copied()
                .unwrap_or(lookup.snapshot);
            sql.register(
                &name,
                &joined.rows(Some(snapshot).filter(|snapshot| joined.has_snapshot(*snapshot)).or(joined.main()))?,
            )?;
            joins += &lookup.join(&format!("\"{name}\""));
        }
        let query = groups.query(&mut sql, table, &parts, &joins, &asked_of)?;
        let parts = parts.into_iter().map(|(presence, _)| presence).collect();
        let query = query.map(|rows| if sql.is_trino() { summary(&rows, &groups) } else { rows });
        let (mut reader, add) = (
            Reader::new(groups, parts, exporter.site.exports.max_groups),
            if sql.is_trino() { Reader::add_summary } else { Reader::add },
        );
        query.map_or(Ok(()), |query| sql.run(&query, |batch| Ok(add(&mut reader, batch)?)))?;
        Ok((reader.groups, rows.within(Some(inquiry.snapshot))))
    }

    /// It gives the keys, the parts that have the row, and then each tally's unit and value.
    fn query(
        &self,
        sql: &mut Sql,
        table: &Table,
        parts: &[(Vec<bool>, Rows)],
        joins: &str,
        asked_of: &BTreeMap<&String, BTreeSet<i64>>,
    ) -> Result<Option<String>> {
        // Earlier requests know a renamed column by the name that it had.
        let former = String::from_iter(
            table.former_names().iter().map(|(was, is)| format!(", {} AS {}", quoted(is), quoted(was))),
        );
        let mut sources = Vec::new();
        for (number, (_, rows)) in parts.iter().enumerate() {
            sql.register(&format!("part {number}"), rows)?;
            sources.push(format!("SELECT *{former}, '{number}' AS \"_icelock part\" FROM \"part {number}\""));
        }
        // Unless files were only ever added, one row can lie in several of them, and is put together again.
        let is_nested = |a: &[bool], b: &[bool]| a.iter().zip(b).all(|(a, b)| a <= b);
        let was_rewritten = parts.iter().any(|(a, _)| parts.iter().any(|(b, _)| !is_nested(a, b) && !is_nested(b, a)));
        let guarded = |sql: &String| {
            let Some(snapshots) = asked_of.get(sql).filter(|_| !was_rewritten) else { return sql.clone() };
            let has_one = |presence: &[bool]| {
                self.snapshots.iter().zip(presence).any(|(snapshot, is_in)| *is_in && snapshots.contains(snapshot))
            };
            let numbers = parts
                .iter()
                .zip(0..)
                .filter(|((presence, _), _)| has_one(presence))
                .map(|(_, number)| format!(", '{number}'"));
            format!("CASE WHEN \"_icelock part\" IN (''{}) THEN {sql} END", numbers.collect::<String>())
        };
        let tallied = self.shares.keys().flat_map(|(unit, value)| {
            [
                unit.as_ref().map_or("true".into(), guarded),
                format!("CAST({} AS DOUBLE)", value.as_ref().map_or("1".into(), guarded)),
            ]
        });
        let identity = [DELIVERY_COLUMN, RECORD_COLUMN]
            .map(str::to_owned)
            .into_iter()
            .filter(|column| table.columns().contains(column));
        let columns =
            Vec::from_iter(self.keys.keys().map(guarded).chain(["\"_icelock part\"".to_owned()]).chain(tallied));
        let shown = columns.len();
        let columns = Vec::from_iter(
            columns
                .into_iter()
                .chain(identity.filter(|_| was_rewritten))
                .zip(0..)
                .map(|(sql, n)| format!("{sql} AS c{n}")),
        );
        let rows =
            format!("SELECT {} FROM ({}) AS \"_icelock rows\"{joins}", columns.join(", "), sources.join(" UNION ALL "));
        let joined = |n| {
            if sql.is_trino() { format!("array_join(array_agg(c{n}), ',')") } else { format!("string_agg(c{n}, ',')") }
        };
        let merged =
            (0..shown).map(|n| if n == self.keys.len() { format!("{} AS c{n}", joined(n)) } else { format!("c{n}") });
        let by = (0..columns.len()).filter(|n| *n != self.keys.len()).map(|n| format!("c{n}"));
        let query = if was_rewritten {
            format!("SELECT {} FROM ({rows}) GROUP BY {}", text::list(merged), text::list(by))
        } else {
            rows
        };
        Ok(Some(query).filter(|_| !parts.is_empty()))
    }

    /// Whether each group meets a condition.
    pub fn meets(&self, condition: &str) -> impl Fn(u32) -> bool + '_ {
        let coded = &self.keys[condition];
        let yes = coded.places.get(&Some("true".to_owned())).copied();
        move |group| Some(coded.codes[group as usize]) == yes
    }
}
