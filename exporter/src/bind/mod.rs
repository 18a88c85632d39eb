//! Binding a metric file's definitions: checking them against their tables, and turning them into
//! SQL.

mod measure;

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Digest, Error, Result, text};
use icelock_contracts::ColumnType;
use icelock_lakehouse::{Expression, FIRST_DAY_OF, QueryFailure, Sql, quoted};
use icelock_site::TableName;

use crate::Exporter;
use crate::inquiry::{Figure, Lookup, Term};
use crate::metrics::{Dimension, EACH_ROW, Grain, Join, Metric, MetricFile, SavedReport};
use crate::protect::statistics::Statistic;

/// Turns the definitions of one metric file into SQL. It knows the tables' columns, and reads no
/// row.
pub struct Binder<'a> {
    file: &'a MetricFile,
    sql: Sql,
    tables: BTreeMap<TableName, RegisteredTable>,
    /// The columns of which the definitions that were bound so far would show something.
    pub reads: Vec<ColumnRead>,
    /// For each distinct count with a filter, its metric's name and the SQL that counts the values
    /// of a cell which the filter leaves out.
    pub left_out: Vec<(String, String)>,
    /// The percentiles and standard deviations, which are worked out apart from the query.
    pub statistics: Vec<Statistic>,
}

/// A column that a definition reads.
pub struct ColumnRead {
    /// The dimension, metric or filter that reads the column, as a message would name it.
    pub by: String,
    pub table: TableName,
    pub column: String,
}

struct RegisteredTable {
    /// The table's name in the binder's SQL session.
    sql_name: String,
    columns: Vec<String>,
}

/// The columns against which definitions are checked.
#[derive(Clone, Copy, PartialEq)]
enum Schema {
    /// The columns that the tables have today.
    Current,
    /// The columns that the tables will have once they are changed to match their feeds' contracts.
    Designed,
}

impl Exporter<'_> {
    /// Binds every definition, so that a mistake is found now and not by a later export.
    pub fn validate(&self) -> Result<()> {
        // What an edit that is not in force adds to a file can fail only the exports that it
        // restricts.
        for file in self
            .metrics
            .files()
            .iter()
            .filter(|file| !file.is_tightened)
        {
            // A metric file may be edited together with the contract, ahead of the change to its
            // table.
            if let Err(error) = self.bind_all(file, Schema::Current)
                && self.bind_all(file, Schema::Designed).is_err()
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Returns the error of each metric file that would stop working once a table is changed to
    /// match its feed.
    pub fn broken_by_change(&self, table: &TableName) -> Vec<String> {
        let mut messages = Vec::new();
        for file in self.metrics.files() {
            let reads_table =
                file.table == *table || file.joins.iter().any(|join| join.table == *table);
            if reads_table && let Err(error) = self.bind_all(file, Schema::Designed) {
                messages.push(error.message);
            }
        }
        messages
    }

    fn bind_all(&self, file: &MetricFile, schema: Schema) -> Result<()> {
        let mut binder = Binder::with_schema(self, file, schema)?;
        binder.bind_unit()?;
        for join in &file.joins {
            binder.bind_join_keys(join)?;
        }
        for filter in &file.row_filters {
            binder.bind_condition(&filter.condition, "", &filter.place)?;
        }
        for dimension in &file.dimensions {
            binder.check_dimension(dimension)?;
        }
        for metric in &file.metrics {
            binder.bind_metric(metric)?;
        }
        for report in &file.reports {
            binder.check_filters(report).map_err(|error| {
                error.at(format_args!("{}, report {}", file.source.name, report.name))
            })?;
        }
        Ok(())
    }
}

impl<'a> Binder<'a> {
    pub fn new(exporter: &Exporter<'_>, file: &'a MetricFile) -> Result<Self> {
        Self::with_schema(exporter, file, Schema::Current)
    }

    fn with_schema(exporter: &Exporter<'_>, file: &'a MetricFile, schema: Schema) -> Result<Self> {
        let mut sql = exporter.sql()?;
        let mut tables = BTreeMap::new();

        let names: BTreeSet<&TableName> = file
            .joins
            .iter()
            .map(|join| &join.table)
            .chain([&file.table])
            .collect();
        for name in names {
            let mut table = exporter
                .load_table(name)
                .map_err(|error| error.at(&file.source.name))?;
            if schema == Schema::Designed
                && let Some((design, _)) = exporter.designs.get(name)
            {
                table = design.evolution(&table)?.applied_to(&table)?;
            }
            let sql_name = sql.register_table(name, &table.rows(None)?)?;
            tables.insert(
                name.clone(),
                RegisteredTable {
                    sql_name,
                    columns: table.columns(),
                },
            );
        }
        Ok(Self {
            file,
            sql,
            tables,
            reads: Vec::new(),
            left_out: Vec::new(),
            statistics: Vec::new(),
        })
    }

    /// Returns a dimension's SQL and its type. `snapshot_of` chooses the snapshot of a joined
    /// table.
    pub fn bind_dimension(
        &mut self,
        dimension: &Dimension,
        snapshot_of: &mut dyn FnMut(&TableName) -> Result<i64>,
    ) -> Result<(Term, ColumnType)> {
        let file = self.file;
        let join = file.join_of(dimension);
        let table = join.map_or(&file.table, |join| &join.table);

        let (expression, kind) = self.bind_expression(table, &dimension.expr, &dimension.place)?;
        let (sql, kind) = apply_grain(dimension, &expression.sql, kind)?;
        self.record_reads(&dimension.name, table, &expression.columns);
        let Some(join) = join else {
            return Ok((Term { sql, lookup: None }, kind));
        };

        // A code table turns a key into its meaning, so whatever is looked up reveals as much as
        // the key does.
        let mut on: Vec<[String; 2]> = Vec::new();
        for [key, joined_key] in self.bind_join_keys(join)? {
            self.record_reads(&dimension.name, &file.table, &key.columns);
            self.record_reads(&dimension.name, table, &joined_key.columns);
            on.push([key.sql, joined_key.sql]);
        }

        let snapshot = snapshot_of(table)?;
        let name = format!(
            "_joined {}",
            Digest::of(format!("{table} {snapshot} {on:?} {sql}")).short()
        );
        let lookup = Lookup {
            name,
            table: table.clone(),
            snapshot,
            on,
            value: sql,
        };
        Ok((
            Term {
                sql: quoted(&lookup.name),
                lookup: Some(lookup),
            },
            kind,
        ))
    }

    /// Binds a dimension only to find its mistakes and the columns that it reads, for which no
    /// snapshot is needed.
    pub fn check_dimension(&mut self, dimension: &Dimension) -> Result<()> {
        self.bind_dimension(dimension, &mut |_| Ok(0))?;
        Ok(())
    }

    /// Fails if a report's filter has a value that its dimension cannot have.
    fn check_filters(&mut self, report: &SavedReport) -> Result<()> {
        for table in &report.tables {
            for filter in table.filters_for(report.sample_period())? {
                let dimension =
                    self.file
                        .find_dimension(&filter.dimension, &|_| true, &Vec::new)?;
                let (term, kind) = self.bind_dimension(dimension, &mut |_| Ok(0))?;
                filter.to_sql(&term.sql, kind)?;
            }
        }
        Ok(())
    }

    pub fn bind_metric(&mut self, metric: &Metric) -> Result<Figure> {
        let [numerator, denominator] = &metric.parts[..] else {
            let (sql, measure) = self.bind_measure(metric, &metric.name)?;
            return Ok(Figure {
                sql,
                measures: vec![measure],
            });
        };

        let (numerator_sql, numerator) = self.bind_measure(numerator, &metric.name)?;
        let (denominator_sql, denominator) = self.bind_measure(denominator, &metric.name)?;
        Ok(Figure {
            sql: format!(
                "CAST({numerator_sql} AS DOUBLE) / nullif(CAST({denominator_sql} AS DOUBLE), 0)"
            ),
            measures: vec![numerator, denominator],
        })
    }

    /// Returns a condition as SQL, in brackets. `by` names what it belongs to, and `place` is where
    /// it is written.
    pub fn bind_condition(&mut self, written: &str, by: &str, place: &str) -> Result<String> {
        let file = self.file;
        let (expression, kind) = self.bind_expression(&file.table, written, place)?;
        if kind != ColumnType::Boolean {
            return Err(Error::invalid(format!(
                "{place}: {written:?} is a {kind}, not a condition"
            ))
            .hint("write one that is true or false for each row"));
        }
        self.record_reads(by, &file.table, &expression.columns);
        Ok(format!("({})", expression.sql))
    }

    /// Returns the SQL that identifies a row's unit, or `None` if the file names no column for
    /// that. Units are only counted, so a classified one raises no label.
    pub fn bind_unit(&self) -> Result<Option<String>> {
        let Some(unit) = self.file.disclosure.unit.as_deref() else {
            return Ok(None);
        };

        // The word `row` names a column if the table has one of that name.
        let columns = &self.tables[&self.file.table].columns;
        if unit == EACH_ROW
            && !columns
                .iter()
                .any(|column| column.eq_ignore_ascii_case(unit))
        {
            return Ok(None);
        }

        let place = format!("{}, `unit`", self.file.source.name);
        let (expression, _) = self.bind_expression(&self.file.table, unit, &place)?;
        Ok(Some(expression.sql))
    }

    /// Returns the keys of a join. Each pair has one over the file's table, and one over the joined
    /// table.
    fn bind_join_keys(&self, join: &Join) -> Result<Vec<[Expression; 2]>> {
        let mut pairs = Vec::new();
        for [key, joined_key] in &join.on {
            let (key, kind) = self.bind_expression(&self.file.table, key, &join.place)?;
            let (joined_key, joined_kind) =
                self.bind_expression(&join.table, joined_key, &join.place)?;
            if kind != joined_kind {
                return Err(Error::invalid(format!(
                    "{}: this would join a {kind} to a {joined_kind}",
                    join.place
                ))
                .hint("cast one to the other's type"));
            }
            pairs.push([key, joined_key]);
        }
        Ok(pairs)
    }

    /// Parses an expression over one row of a table, and asks the SQL engine for its type.
    fn bind_expression(
        &self,
        table: &TableName,
        written: &str,
        place: &str,
    ) -> Result<(Expression, ColumnType)> {
        let RegisteredTable { sql_name, columns } = &self.tables[table];
        let expression = Expression::parse(written, columns).map_err(|error| {
            if self.file.is_tightened {
                error.at(place).hint(
                    "that is the version in force; an edit of the file has not been approved yet",
                )
            } else {
                error.at(place)
            }
        })?;

        // The query groups by the expression, so that the engine refuses an aggregate along with
        // any other mistake.
        let query = format!(
            "SELECT {} AS value FROM {sql_name} GROUP BY 1",
            expression.sql
        );
        if self.sql.is_volatile(&query) {
            return Err(Error::invalid(format!(
                "{place}: {} gives other values at other times",
                text::clipped(written)
            ))
            .hint(
                "a release must mean the same rows for ever: declare a date as a dimension, \
                 and ask with --where",
            ));
        }

        let schema = self.sql.describe(&query).map_err(|failure| match failure {
            QueryFailure::Query(cause) => {
                Error::invalid(format!("{place}: {cause}")).hint(format!(
                    "write it over one row, in {}'s dialect of SQL",
                    self.sql.dialect()
                ))
            }
            QueryFailure::Internal(error) => error,
        })?;
        let Some(kind) = schema
            .fields()
            .first()
            .and_then(|field| ColumnType::from_arrow(field.data_type()))
        else {
            return Err(Error::invalid(format!(
                "{place}: {} does not give a number, a text, a time or a boolean",
                text::clipped(written)
            ))
            .hint("cast it to one"));
        };
        Ok((expression, kind))
    }

    fn record_reads(&mut self, by: &str, table: &TableName, columns: &BTreeSet<String>) {
        for column in columns {
            self.reads.push(ColumnRead {
                by: by.to_owned(),
                table: table.clone(),
                column: column.clone(),
            });
        }
    }
}

/// Truncates a dimension's expression to its grain, if it has one. Returns the new SQL and its
/// type.
fn apply_grain(dimension: &Dimension, sql: &str, kind: ColumnType) -> Result<(String, ColumnType)> {
    let Some(grain) = dimension.grain else {
        return Ok((sql.to_owned(), kind));
    };

    let has_time = kind.is_timestamp();
    let has_date = has_time || kind == ColumnType::Date;
    let has_grain = if grain == Grain::Hour {
        has_time
    } else {
        has_date
    };
    if !has_grain {
        return Err(
            Error::invalid(format!("{}: a {kind} has no {grain}", dimension.place))
                .hint("give `expr` a date or a timestamp"),
        );
    }

    let day = format!("CAST({sql} AS DATE)");
    Ok(match grain {
        Grain::Hour => (format!("date_trunc('hour', {sql})"), kind),
        Grain::Day => (day, ColumnType::Date),
        Grain::Week | Grain::Month | Grain::Quarter | Grain::Year => (
            format!("{FIRST_DAY_OF}('{grain}', {day})"),
            ColumnType::Date,
        ),
    })
}
