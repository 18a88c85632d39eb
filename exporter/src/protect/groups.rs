//! A table's rows, in the finest groups that any remembered request tells apart.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::Float64Type;
use arrow::row::{RowConverter, Rows as Encoded, SortField};
use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN, show_cell};
use icelock_disclosure::Shares;
use icelock_lakehouse::{QueryFailure, Rows, Sql, Table, quoted};
use icelock_trust::{Context, Error, ErrorKind, Result, text};

use super::Remembered;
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
    places: HashMap<Option<String>, u32>,
}

struct Reader {
    groups: Groups,
    /// For each part of the table's files, the snapshots that have it.
    parts: Vec<Vec<bool>>,
    /// Several where equal rows are in different snapshots.
    known: HashMap<Box<[u8]>, Vec<u32>>,
    units: HashMap<Box<[u8]>, u32>,
    room: u64,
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
        let mut reader = Reader {
            groups,
            parts,
            known: HashMap::new(),
            units: HashMap::new(),
            room: exporter.site.exports.max_groups,
        };
        query.map_or(Ok(()), |query| sql.run(&query, |batch| Ok(reader.add(batch)?)))?;
        Ok((reader.groups, rows))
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
        let merged =
            (0..shown).map(|n| if n == self.keys.len() { format!("string_agg(c{n}, ',')") } else { format!("c{n}") });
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

impl Reader {
    fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let (keys, tallied) = batch.columns().split_at(self.groups.keys.len() + 1);
        let (encoded, mut members) = (encode(keys)?, Vec::with_capacity(batch.num_rows()));
        for (row, key) in encoded.iter().enumerate() {
            match self.known.get(key.data()) {
                Some(groups) => members.extend(groups.iter().map(|group| (row, *group))),
                None => {
                    let groups = self.open(keys, row)?;
                    members.extend(groups.iter().map(|group| (row, *group)));
                    self.known.insert(key.data().into(), groups);
                }
            }
        }
        members.iter().for_each(|(_, group)| self.groups.rows[*group as usize] += 1);
        let mut added = 0;
        for (((unit, _), shares), columns) in self.groups.shares.iter_mut().zip(tallied.chunks(2)) {
            let values = columns[1]
                .as_primitive_opt::<Float64Type>()
                .ok_or_else(|| Error::fault("a metric's values are not numbers"))?;
            let units = unit.as_ref().map(|_| encode(&columns[..1])).transpose()?;
            for (row, group) in members.iter().copied().filter(|(row, _)| values.is_valid(*row)) {
                let Some(units) = &units else {
                    shares.add_row(group, values.value(row));
                    continue;
                };
                let (key, next) = (units.row(row).data(), self.units.len() as u32);
                let unit = columns[0].is_valid(row).then(|| {
                    self.units.get(key).copied().unwrap_or_else(|| *self.units.entry(key.into()).or_insert(next))
                });
                added += u64::from(shares.add_to_unit(group, unit, values.value(row)));
            }
        }
        // A unit's share takes about a tenth of a group's room.
        self.take_room(added / 10)
    }

    fn open(&mut self, keys: &[ArrayRef], row: usize) -> Result<Vec<u32>> {
        let mut copies = vec![0; self.groups.snapshots.len()];
        for part in show_cell(&keys[keys.len() - 1], row)?.unwrap_or_default().split(',') {
            let presence = part
                .parse()
                .ok()
                .and_then(|part: usize| self.parts.get(part))
                .ok_or_else(|| Error::fault("a row is in no file"))?;
            copies.iter_mut().zip(presence).for_each(|(copies, is_in)| *copies += u32::from(*is_in));
        }
        let mut opened = Vec::new();
        for copy in 0..copies.iter().copied().max().unwrap_or(0) {
            self.take_room(1)?;
            let (presence, groups) = (Vec::from_iter(copies.iter().map(|copies| *copies > copy)), &mut self.groups);
            let place = groups.presences.iter().position(|known| *known == presence).unwrap_or(groups.presences.len());
            groups.presences.extend((place == groups.presences.len()).then_some(presence));
            groups.presence.push(place as u32);
            for (coded, column) in groups.keys.values_mut().zip(keys) {
                let text = match column.as_boolean_opt().filter(|flags| flags.is_valid(row)) {
                    Some(flags) => Some(flags.value(row).to_string()),
                    None => show_cell(column, row)?,
                };
                let place = coded.places.entry(text).or_insert_with_key(|text| {
                    coded.texts.push(text.clone());
                    coded.texts.len() as u32 - 1
                });
                coded.codes.push(*place);
            }
            opened.push(groups.rows.len() as u32);
            groups.rows.push(0);
        }
        Ok(opened)
    }

    fn take_room(&mut self, groups: u64) -> Result<()> {
        self.room = self.room.checked_sub(groups).ok_or_else(|| super::too_large("max_groups"))?;
        Ok(())
    }
}

fn encode(columns: &[ArrayRef]) -> Result<Encoded> {
    let converter =
        RowConverter::new(columns.iter().map(|column| SortField::new(column.data_type().clone())).collect());
    converter.and_then(|converter| converter.convert_columns(columns)).or_fault("cannot compare the rows")
}
