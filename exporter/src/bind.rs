//! Definitions, checked against their tables and turned into SQL.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Digest, Error, Result, text};
use icelock_contracts::ColumnType;
use icelock_lakehouse::{Expression, FIRST_DAY_OF, QueryFailure, Sql, Table, quoted};
use icelock_site::TableName;

use crate::Exporter;
use crate::inquiry::{Figure, Lookup, Measure, Revealed, Term, Total};
use crate::metrics::{Aggregate, Dimension, EACH_ROW, Grain, Join, Metric, MetricFile};

/// It knows the tables' columns, and reads no row.
pub struct Binder<'a> {
    file: &'a MetricFile,
    sql: Sql,
    /// Each with its name in `sql`, and its columns.
    tables: BTreeMap<TableName, (String, Vec<String>)>,
    /// What reads which column so that the result shows something of it.
    pub reads: Vec<Read>,
    /// For each distinct count with a filter, by its metric's name: how many values of a cell the filter leaves out.
    pub left_out: Vec<(String, String)>,
}

pub struct Read {
    pub by: String,
    pub table: TableName,
    pub column: String,
}

impl<'a> Binder<'a> {
    pub fn new(exporter: &Exporter<'_>, file: &'a MetricFile) -> Result<Self> {
        Self::over(exporter, file, false)
    }

    fn over(exporter: &Exporter<'_>, file: &'a MetricFile, as_designed: bool) -> Result<Self> {
        let mut binder =
            Self { file, sql: exporter.sql()?, tables: BTreeMap::new(), reads: Vec::new(), left_out: Vec::new() };
        for name in BTreeSet::from_iter(file.joins.iter().map(|join| &join.table).chain([&file.table])) {
            let mut table: Table = exporter.table(name).map_err(|error| error.at(&file.source.name))?;
            if let Some((design, _)) = exporter.designs.get(name).filter(|_| as_designed) {
                table = design.evolution(&table)?.applied_to(&table)?;
            }
            binder.tables.insert(name.clone(), (binder.sql.register_table(name, &table.rows(None)?)?, table.columns()));
        }
        Ok(binder)
    }

    /// `snapshot_of` pins a joined table.
    pub fn dimension(
        &mut self,
        dimension: &Dimension,
        snapshot_of: &mut dyn FnMut(&TableName) -> Result<i64>,
    ) -> Result<(Term, ColumnType)> {
        let (join, Dimension { name, place, .. }) = (self.file.join_of(dimension), dimension);
        let table = join.map_or(&self.file.table, |join| &join.table);
        let (expression, kind) = self.expression(table, &dimension.expr, place)?;
        let (sql, kind) = match (dimension.grain, kind) {
            (None, _) => (expression.sql.clone(), kind),
            (Some(Grain::Hour), ColumnType::Timestamp | ColumnType::Timestamptz) => {
                (format!("date_trunc('hour', {})", expression.sql), kind)
            }
            (Some(grain), ColumnType::Date | ColumnType::Timestamp | ColumnType::Timestamptz)
                if grain != Grain::Hour =>
            {
                (first_day(grain, &expression.sql), ColumnType::Date)
            }
            (Some(grain), _) => {
                return Err(Error::invalid(format!("{place}: a {kind} has no {grain}"))
                    .hint("give `expr` a date or a timestamp"));
            }
        };
        self.note(name, table, &expression.columns);
        let Some(join) = join else { return Ok((Term { sql, lookup: None }, kind)) };
        let keys = self.keys(join)?;
        // A code table turns a key into its meaning, so whatever is looked up tells as much as the key does.
        for [own, theirs] in &keys {
            self.note(name, &self.file.table, &own.columns);
            self.note(name, table, &theirs.columns);
        }
        let (on, snapshot) =
            (Vec::from_iter(keys.into_iter().map(|pair| pair.map(|key| key.sql))), snapshot_of(table)?);
        let name = format!("_joined {}", Digest::of(format!("{table} {snapshot} {on:?} {sql}")).short());
        Ok((
            Term { sql: quoted(&name), lookup: Some(Lookup { name, table: table.clone(), snapshot, on, value: sql }) },
            kind,
        ))
    }

    pub fn figure(&mut self, metric: &Metric) -> Result<Figure> {
        let [numerator, denominator] = &metric.parts[..] else {
            return self.measure(metric, &metric.name).map(|(sql, measure)| Figure { sql, measures: vec![measure] });
        };
        let ((above, first), (below, second)) =
            (self.measure(numerator, &metric.name)?, self.measure(denominator, &metric.name)?);
        Ok(Figure {
            sql: format!("CAST({above} AS DOUBLE) / nullif(CAST({below} AS DOUBLE), 0)"),
            measures: vec![first, second],
        })
    }

    pub fn condition(&mut self, written: &str, by: &str, place: &str) -> Result<String> {
        let (expression, kind) = self.expression(&self.file.table, written, place)?;
        if kind != ColumnType::Boolean {
            return Err(Error::invalid(format!("{place}: {written:?} is a {kind}, not a condition"))
                .hint("write one that is true or false for each row"));
        }
        self.note(by, &self.file.table, &expression.columns);
        Ok(format!("({})", expression.sql))
    }

    /// Units are only counted, so a classified one raises no label.
    pub fn unit(&self) -> Result<Option<String>> {
        let place = format!("{}, `unit`", self.file.source.name);
        let (_, columns) = &self.tables[&self.file.table];
        let has_column = |name: &str| columns.iter().any(|column| column.eq_ignore_ascii_case(name));
        match self.file.disclosure.unit.as_deref() {
            Some(unit) if unit != EACH_ROW || has_column(unit) => {
                Ok(Some(self.expression(&self.file.table, unit, &place)?.0.sql))
            }
            _ => Ok(None),
        }
    }

    pub fn keys(&self, join: &Join) -> Result<Vec<[Expression; 2]>> {
        let pair = |[own, theirs]: &[String; 2]| {
            let ((own, kind), (theirs, their_kind)) = (
                self.expression(&self.file.table, own, &join.place)?,
                self.expression(&join.table, theirs, &join.place)?,
            );
            if kind != their_kind {
                return Err(Error::invalid(format!("{}: this would join a {kind} to a {their_kind}", join.place))
                    .hint("cast one to the other's type"));
            }
            Ok([own, theirs])
        };
        join.on.iter().map(pair).collect()
    }

    fn measure(&mut self, metric: &Metric, by: &str) -> Result<(String, Measure)> {
        let (Metric { agg, place, .. }, table) = (metric, &self.file.table);
        let filter = metric.filter.as_ref().map(|filter| self.condition(filter, by, place)).transpose()?;
        let of = |total, among: &Option<String>| Revealed { total, among: among.clone() };
        let count = |contributes: Option<String>, reveals| Measure {
            contributes,
            value: None,
            is_average: false,
            reveals,
            distinct: None,
            is_flag: false,
        };
        let counting =
            |among: &Option<String>| count(among.clone(), vec![of(Total::Rows, among), of(Total::Counting, among)]);
        let Some(written) = &metric.expr else {
            let sql =
                filter.as_ref().map_or("count(*)".to_owned(), |filter| format!("count(CASE WHEN {filter} THEN 1 END)"));
            return Ok((sql, counting(&filter)));
        };
        let (expression, kind) = self.expression(table, written, place)?;
        self.note(by, table, &expression.columns);
        let value = filter
            .as_ref()
            .map_or(expression.sql.clone(), |filter| format!("CASE WHEN {filter} THEN {} END", expression.sql));
        let (contributes, normal) = (Some(format!("({value}) IS NOT NULL")), expression.normal_form());
        // DataFusion's sums wrap around on overflow, so they are taken in a type that cannot overflow.
        let sum = match kind {
            ColumnType::Long => format!("sum(CAST({value} AS DECIMAL(20, 0)))"),
            ColumnType::Decimal { precision: 28.., scale } => format!("sum(CAST({value} AS DECIMAL(60, {scale})))"),
            ColumnType::Float => format!("sum(CAST({value} AS DOUBLE))"),
            _ => format!("sum({value})"),
        };
        let sql = match agg {
            Aggregate::Count => return Ok((format!("count({value})"), counting(&contributes))),
            Aggregate::CountDistinct => {
                // Where the values are unique, it is the number of rows.
                let reveals = vec![of(Total::Distinct(normal), &contributes), of(Total::Counting, &filter)];
                let sql = format!("count(DISTINCT {value})");
                if filter.is_some() {
                    self.left_out.push((by.to_owned(), format!("count(DISTINCT {}) - {sql}", expression.sql)));
                }
                return Ok((sql, Measure { distinct: Some(value), ..count(contributes, reveals) }));
            }
            _ if !kind.is_numeric() => {
                return Err(Error::invalid(format!("{place}: the {agg} of a {kind} has no meaning"))
                    .hint("give `expr` a number"));
            }
            // Its avg() cuts a decimal's digits off instead of rounding them.
            Aggregate::Average => format!("CAST({sum} AS DOUBLE) / nullif(count({value}), 0)"),
            Aggregate::Sum | Aggregate::Ratio => sum,
        };
        let numeric = expression
            .columns
            .iter()
            .filter(|column| self.expression(table, column, place).is_ok_and(|(_, kind)| kind.is_numeric()));
        let (linked, is_average) =
            (numeric.map(|column| Total::Reading(column.to_lowercase())), *agg == Aggregate::Average);
        let mut reveals =
            Vec::from_iter([Total::Sum(normal.clone())].into_iter().chain(linked).map(|total| of(total, &contributes)));
        if reveals.len() == 1 || normal.contains("case ") {
            // It may be a count in all but name.
            reveals.push(of(Total::Counting, &contributes));
        } else if is_average {
            // Where no value is null, its digits can tell the number of rows.
            reveals.push(of(Total::Counting, &filter));
        }
        Ok((sql, Measure { contributes, value: Some(value), is_average, reveals, distinct: None, is_flag: false }))
    }

    fn expression(&self, table: &TableName, written: &str, place: &str) -> Result<(Expression, ColumnType)> {
        let (name, columns) = &self.tables[table];
        let expression = Expression::parse(written, columns).map_err(|error| match self.file.is_tightened {
            true => error.at(place).hint("that is the version in force; an edit of the file has not been approved yet"),
            false => error.at(place),
        })?;
        // As a grouping key, an aggregate is refused along with any other mistake.
        let query = format!("SELECT {} AS value FROM {name} GROUP BY 1", expression.sql);
        if self.sql.is_volatile(&query) {
            return Err(Error::invalid(format!(
                "{place}: {} gives other values at other times",
                text::clipped(written)
            ))
            .hint("a release must mean the same rows for ever: declare a date as a dimension, and ask with --where"));
        }
        let schema = self.sql.describe(&query).map_err(|failure| match failure {
            QueryFailure::Query(cause) => Error::invalid(format!("{place}: {cause}"))
                .hint(format!("write it over one row, in {}'s dialect of SQL", self.sql.dialect())),
            QueryFailure::Internal(error) => error,
        })?;
        let kind =
            schema.fields().first().and_then(|field| ColumnType::from_arrow(field.data_type())).ok_or_else(|| {
                Error::invalid(format!(
                    "{place}: {} does not give a number, a text, a time or a boolean",
                    text::clipped(written)
                ))
                .hint("cast it to one")
            })?;
        Ok((expression, kind))
    }

    fn note(&mut self, by: &str, table: &TableName, columns: &BTreeSet<String>) {
        self.reads.extend(columns.iter().map(|column| Read {
            by: by.to_owned(),
            table: table.clone(),
            column: column.clone(),
        }));
    }
}

impl Exporter<'_> {
    /// Finds now whatever is wrong with a definition.
    pub fn validate(&self) -> Result<()> {
        // What an edit that is not in force adds to a file can fail only the exports that it restricts.
        for file in self.metrics.files().iter().filter(|file| !file.is_tightened) {
            // A metric file may be edited together with the contract, ahead of the change to its table.
            self.bind_all(file, false).or_else(|error| self.bind_all(file, true).map_err(|_| error))?;
        }
        Ok(())
    }

    /// The metric files that would stop working once a table is changed to match its feed.
    pub fn broken_by_change(&self, table: &TableName) -> Vec<String> {
        let reads = |file: &&MetricFile| file.table == *table || file.joins.iter().any(|join| join.table == *table);
        self.metrics
            .files()
            .iter()
            .filter(reads)
            .filter_map(|file| Some(self.bind_all(file, true).err()?.message))
            .collect()
    }

    fn bind_all(&self, file: &MetricFile, as_designed: bool) -> Result<()> {
        let mut binder = Binder::over(self, file, as_designed)?;
        binder.unit()?;
        file.joins.iter().try_for_each(|join| binder.keys(join).map(drop))?;
        file.row_filters
            .iter()
            .try_for_each(|filter| binder.condition(&filter.condition, "", &filter.place).map(drop))?;
        file.dimensions.iter().try_for_each(|dimension| binder.dimension(dimension, &mut |_| Ok(0)).map(drop))?;
        file.metrics.iter().try_for_each(|metric| binder.figure(metric).map(drop))
    }
}

fn first_day(grain: Grain, time: &str) -> String {
    let day = format!("CAST({time} AS DATE)");
    if matches!(grain, Grain::Day | Grain::Hour) { day } else { format!("{FIRST_DAY_OF}('{grain}', {day})") }
}
