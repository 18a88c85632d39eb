//! A table's rows, in the finest groups that any remembered request tells apart.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_base::{ErrorKind, Result, text};
use icelock_disclosure::{Contributions, Counted};
use icelock_lakehouse::{PART_COLUMN, QueryFailure, Table, quoted};

use super::Remembered;
use super::matcher::Matcher;
use super::reader::{Reader, summary};
use super::source::Source;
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
    /// Each says whether the rows are in each of `snapshots`, and then in each version from before a purge.
    pub presences: Vec<Vec<bool>>,
    pub shares: BTreeMap<Tallied, Contributions>,
    /// By the SQL of a count's condition, or of a flag's value.
    pub(super) counted: BTreeMap<String, Vec<Counted>>,
}

#[derive(Default)]
pub struct Coded {
    /// For each group, its value's place in `texts`.
    pub codes: Vec<u32>,
    pub texts: Vec<Option<String>>,
    places: HashMap<Option<String>, u32>,
}

impl Coded {
    /// For the next group.
    pub(super) fn push(&mut self, text: Option<String>) {
        let place = self.places.entry(text).or_insert_with_key(|text| {
            self.texts.push(text.clone());
            self.texts.len() as u32 - 1
        });
        self.codes.push(*place);
    }
}

impl Groups {
    /// Of the rows that `inquiry` reads, and of all that the memory has read.
    pub fn read(
        exporter: &Exporter<'_>,
        table: &Table,
        inquiry: &Inquiry,
        memory: &[Remembered],
    ) -> Result<Self, QueryFailure> {
        // An old cast may fail on a row that came later. It did not fail on the rows that it was asked of.
        let mut groups = match Self::read_within(exporter, table, inquiry, memory, false) {
            Err(QueryFailure::Query(_)) if !memory.is_empty() => {
                Self::read_within(exporter, table, inquiry, memory, true)
            }
            read => read,
        }?;
        groups.add_purged(memory);
        let all = memory.iter().map(|known| &known.told.inquiry).chain([inquiry]).flat_map(Inquiry::measures);
        groups.sort_counted(all.map(|(_, measure)| measure).filter(|measure| inquiry.bears_on(measure)));
        Ok(groups)
    }

    fn read_within(
        exporter: &Exporter<'_>,
        table: &Table,
        inquiry: &Inquiry,
        memory: &[Remembered],
        is_guarded: bool,
    ) -> Result<Self, QueryFailure> {
        let all = || memory.iter().map(|known| &known.told.inquiry).chain([inquiry]);
        let mut groups = Self::default();
        let mut asked_of = BTreeMap::<String, BTreeSet<i64>>::new();
        let mut distinct = BTreeSet::new();
        for one in all() {
            groups.snapshots.extend(Some(one.snapshot).filter(|snapshot| !groups.snapshots.contains(snapshot)));
            let mut keys = Vec::from_iter(one.dimensions.iter().map(|term| term.sql.clone()));
            for condition in &one.conditions {
                keys.extend(condition.on.iter().filter(|_| !condition.is_range).map(|term| term.sql.clone()));
                keys.push(condition.sql.clone());
            }
            for (_, measure) in one.measures().filter(|(_, measure)| inquiry.bears_on(measure)) {
                keys.extend(measure.conditions());
                groups.shares.extend(
                    [None, measure.value.clone()].map(|value| ((one.unit.clone(), value), Contributions::default())),
                );
                distinct.extend(&measure.distinct);
            }
            if is_guarded {
                let values = one.measures().flat_map(|(_, measure)| measure.value.iter().chain(&measure.distinct));
                for sql in keys.iter().chain(values).chain(&one.unit) {
                    asked_of.entry(sql.clone()).or_default().insert(one.snapshot);
                }
            }
            groups.keys.extend(keys.into_iter().map(|sql| (sql, Coded::default())));
        }
        let highest_threshold = all().map(|one| one.rules.min_units).max().unwrap_or(0);
        for value in distinct {
            groups
                .shares
                .entry((Some(value.clone()), None))
                .or_insert(Contributions::capped(highest_threshold as usize));
        }
        let mut sql = exporter.sql()?;
        let source = Source::register(&mut sql, table, &groups.snapshots, &exporter.site.layout.cache(&table.name))?;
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
        let query = groups.query(&source, sql.is_trino(), &joins, &asked_of);
        let Source { parts, was_rewritten, .. } = source;
        let is_empty = parts.is_empty();
        let mut reader = Reader::new(groups, parts, exporter.site.exports.max_groups);
        if is_empty {
            return Ok(reader.groups);
        } else if sql.is_trino() {
            sql.run(&summary(&query, &reader.groups), |batch| Ok(reader.add_summary(batch)?))?;
        } else if was_rewritten {
            let mut matcher = Matcher::new(&mut reader);
            sql.run(&query, |batch| Ok(matcher.add(batch)?))?;
            matcher.finish()?;
        } else {
            sql.run(&query, |batch| Ok(reader.add(batch)?))?;
        }
        Ok(reader.groups)
    }

    /// It gives the keys, the part that has the row, and then each tally's unit and value. Where a row can lie in
    /// several parts, Trino lists those, and our own engine gives what a [`Matcher`] takes.
    fn query(
        &self,
        source: &Source,
        is_trino: bool,
        joins: &str,
        asked_of: &BTreeMap<String, BTreeSet<i64>>,
    ) -> String {
        let part = quoted(PART_COLUMN);
        let guarded = |sql: &String| {
            let Some(snapshots) = asked_of.get(sql).filter(|_| !source.was_rewritten) else { return sql.clone() };
            let has_one = |presence: &[bool]| {
                self.snapshots.iter().zip(presence).any(|(snapshot, is_in)| *is_in && snapshots.contains(snapshot))
            };
            let numbers =
                source.parts.iter().zip(0..).filter(|(presence, _)| has_one(presence)).map(|(_, number)| number);
            format!("CASE WHEN {part} IN ({}) THEN {sql} END", text::list([-1].into_iter().chain(numbers)))
        };
        let tallied = self.shares.keys().flat_map(|(unit, value)| {
            [
                unit.as_ref().map_or("true".into(), guarded),
                format!("CAST({} AS DOUBLE)", value.as_ref().map_or("1".into(), guarded)),
            ]
        });
        let mut columns = Vec::from_iter(self.keys.keys().map(guarded).chain([part.clone()]).chain(tallied));
        let shown = columns.len();
        columns.extend(source.identity.iter().cloned());
        let aliased = text::list(columns.iter().enumerate().map(|(place, sql)| format!("{sql} AS c{place}")));
        let rows = format!("SELECT {aliased} FROM ({}) AS \"_icelock rows\"{joins}", source.sql);
        if !source.was_rewritten {
            return rows;
        }
        let place = self.keys.len();
        let alike = text::list((0..columns.len()).filter(|n| *n != place).map(|n| format!("c{n}")));
        if is_trino {
            let column =
                |n| if n == place { format!("array_join(array_agg(c{n}), ',') AS c{n}") } else { format!("c{n}") };
            format!("SELECT {} FROM ({rows}) GROUP BY {alike}", text::list((0..shown).map(column)))
        } else {
            format!("SELECT {alike}, c{place}, count(*) FROM ({rows}) GROUP BY {alike}, c{place} ORDER BY {alike}")
        }
    }

    /// Whether each group meets a condition.
    pub fn meets(&self, condition: &str) -> impl Fn(u32) -> bool + '_ {
        let coded = &self.keys[condition];
        let yes = coded.places.get(&Some("true".to_owned())).copied();
        move |group| Some(coded.codes[group as usize]) == yes
    }
}
