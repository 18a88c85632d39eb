//! The SQL of an export. It gives the dimensions, then the metrics, then for each metric how many rows contribute.

use icelock_contracts::ColumnType;
use icelock_lakehouse::{Expression, QueryFailure, Sql, quoted};
use icelock_trust::{Error, Result, text};

use crate::metrics::{Aggregate, Metric};
use crate::permit::Plan;

/// `table` is the name under which `sql` knows the pinned snapshot.
pub fn compose(plan: &Plan<'_>, sql: &Sql, table: &str) -> Result<String> {
    let type_of = |expression: &Expression, place: &str| {
        // As a grouping key, an aggregate is refused along with any other mistake.
        let described = sql.describe(&format!("SELECT {} AS value FROM {table} GROUP BY 1", expression.sql));
        let kind = definition_error(described, place)?
            .fields()
            .first()
            .and_then(|field| ColumnType::holding(field.data_type()));
        kind.ok_or_else(|| {
            Error::invalid(format!("{place}: this does not give a number, a text, a time or a boolean"))
                .hint("cast it to one")
        })
    };
    let mut columns = Vec::new();
    for (dimension, expression) in &plan.dimensions {
        type_of(expression, &dimension.place)?;
        columns.push(format!("{} AS {}", expression.sql, quoted(&dimension.name)));
    }
    for (metric, expression) in &plan.metrics {
        let operand = expression
            .as_ref()
            .map(|expression| Ok::<_, Error>((&*expression.sql, type_of(expression, &metric.place)?)))
            .transpose()?;
        columns.push(format!("{} AS {}", aggregate(metric, operand)?, quoted(&metric.name)));
    }
    for (metric, expression) in &plan.metrics {
        let contributing = expression.as_ref().map_or("*", |expression| &expression.sql);
        columns.push(format!("count({contributing}) AS {}", quoted(&format!("_units of {}", metric.name))));
    }
    let mut query = format!("SELECT {}\nFROM {table}", columns.join(",\n       "));
    for (position, (filter, (dimension, expression))) in plan.ask.filters.iter().zip(&plan.filters).enumerate() {
        let condition = filter.to_sql(&expression.sql, type_of(expression, &dimension.place)?)?;
        query += &format!("\n{} {condition}", if position == 0 { "WHERE" } else { "  AND" });
    }
    if !plan.dimensions.is_empty() {
        let positions = text::list(1..=plan.dimensions.len());
        query += &format!("\nGROUP BY {positions}\nORDER BY {positions}");
    }
    definition_error(sql.describe(&query), &plan.file.source.name)?;
    Ok(query)
}

fn aggregate(metric: &Metric, operand: Option<(&str, ColumnType)>) -> Result<String> {
    let Some((value, kind)) = operand else { return Ok("count(*)".to_owned()) };
    // DataFusion's sums wrap around on overflow, so they are taken in a type that cannot overflow.
    let sum = match kind {
        ColumnType::Long => format!("sum(CAST({value} AS DECIMAL(20, 0)))"),
        ColumnType::Decimal { precision: 28.., scale } => format!("sum(CAST({value} AS DECIMAL(60, {scale})))"),
        _ => format!("sum({value})"),
    };
    Ok(match metric.agg {
        Aggregate::Count => format!("count({value})"),
        Aggregate::CountDistinct => format!("count(DISTINCT {value})"),
        _ if !kind.is_numeric() => {
            return Err(Error::invalid(format!("{}: the {} of a {kind} has no meaning", metric.place, metric.agg))
                .hint("give `expr` a number"));
        }
        Aggregate::Sum => sum,
        // Its avg() cuts a decimal's digits off instead of rounding them.
        Aggregate::Average => format!("CAST({sum} AS DOUBLE) / nullif(count({value}), 0)"),
    })
}

fn definition_error<T>(planned: Result<T, QueryFailure>, place: &str) -> Result<T> {
    planned.map_err(|failure| match failure {
        QueryFailure::Query(cause) => Error::invalid(format!("{place}: {cause}"))
            .hint("write `expr` over one row, in DataFusion's dialect of SQL"),
        QueryFailure::Ours(error) => error,
    })
}
