//! Binding one aggregate: its SQL, and what its figures reveal.

use icelock_base::{Error, Result};
use icelock_contracts::ColumnType;
use icelock_lakehouse::Expression;

use super::Binder;
use crate::inquiry::{Measure, Revealed, Total};
use crate::metrics::{Aggregate, Metric};
use crate::protect::statistics::Statistic;

/// The expression that a metric aggregates.
struct Operand {
    expression: Expression,
    kind: ColumnType,
    /// The metric's filter, as SQL.
    filter: Option<String>,
    /// The SQL of the expression, made null in the rows that the filter leaves out.
    value: String,
}

impl Binder<'_> {
    /// Returns the SQL of one aggregate, and what it reveals. `by` names the metric that was asked
    /// for, which may be a ratio that has this one as a part.
    pub(super) fn bind_measure(&mut self, metric: &Metric, by: &str) -> Result<(String, Measure)> {
        let file = self.file;
        let filter = match &metric.filter {
            Some(written) => Some(self.bind_condition(written, by, &metric.place)?),
            None => None,
        };

        let Some(written) = &metric.expr else {
            let sql = match &filter {
                Some(filter) => format!("count(CASE WHEN {filter} THEN 1 END)"),
                None => "count(*)".to_owned(),
            };
            return Ok((sql, row_count(filter)));
        };

        let (expression, kind) = self.bind_expression(&file.table, written, &metric.place)?;
        self.record_reads(by, &file.table, &expression.columns);
        let value = match &filter {
            Some(filter) => format!("CASE WHEN {filter} THEN {} END", expression.sql),
            None => expression.sql.clone(),
        };
        let operand = Operand {
            expression,
            kind,
            filter,
            value,
        };

        match metric.agg {
            Aggregate::Count => Ok((
                format!("count({})", operand.value),
                row_count(Some(operand.has_value_sql())),
            )),
            Aggregate::CountDistinct => Ok(self.distinct_count(operand, by)),
            Aggregate::Sum | Aggregate::Average | Aggregate::Ratio => {
                self.sum_or_average(metric, operand)
            }
            Aggregate::Median | Aggregate::Percentile | Aggregate::StandardDeviation => {
                self.statistic(metric, operand)
            }
        }
    }

    fn distinct_count(&mut self, operand: Operand, by: &str) -> (String, Measure) {
        let contributes = Some(operand.has_value_sql());
        let Operand {
            expression,
            filter,
            value,
            ..
        } = operand;

        let sql = format!("count(DISTINCT {value})");
        if filter.is_some() {
            self.left_out.push((
                by.to_owned(),
                format!("count(DISTINCT {}) - {sql}", expression.sql),
            ));
        }

        let reveals = vec![
            Revealed {
                total: Total::Distinct(expression.normal_form()),
                among: contributes.clone(),
            },
            // Where the values are unique, a distinct count is the number of rows.
            Revealed {
                total: Total::Counting,
                among: filter,
            },
        ];
        (
            sql,
            Measure {
                contributes,
                value: None,
                is_average: false,
                reveals,
                distinct: Some(value),
                is_flag: false,
            },
        )
    }

    fn sum_or_average(&self, metric: &Metric, operand: Operand) -> Result<(String, Measure)> {
        let Metric { agg, place, .. } = metric;
        operand.require_numeric(metric)?;
        let contributes = Some(operand.has_value_sql());
        let Operand {
            expression,
            kind,
            filter,
            value,
        } = operand;

        let is_average = *agg == Aggregate::Average;
        let sum = sum_sql(&value, kind);
        // DataFusion's avg() cuts a decimal's digits off instead of rounding them, so the division
        // is written out.
        let sql = if is_average {
            format!("CAST({sum} AS DOUBLE) / nullif(count({value}), 0)")
        } else {
            sum
        };

        let normal_form = expression.normal_form();
        let mut reveals = vec![Revealed {
            total: Total::Sum(normal_form.clone()),
            among: contributes.clone(),
        }];
        let mut reads_numeric_column = false;
        for column in &expression.columns {
            if self
                .bind_expression(&self.file.table, column, place)
                .is_ok_and(|(_, kind)| kind.is_numeric())
            {
                reveals.push(Revealed {
                    total: Total::Reading(column.to_lowercase()),
                    among: contributes.clone(),
                });
                reads_numeric_column = true;
            }
        }

        if !reads_numeric_column || normal_form.contains("case ") {
            // Such a sum may be a count in all but name.
            reveals.push(Revealed {
                total: Total::Counting,
                among: contributes.clone(),
            });
        } else if is_average {
            // Where no value is null, the digits of an average can reveal the number of rows.
            reveals.push(Revealed {
                total: Total::Counting,
                among: filter,
            });
        }
        Ok((
            sql,
            Measure {
                contributes,
                value: Some(value),
                is_average,
                reveals,
                distinct: None,
                is_flag: false,
            },
        ))
    }

    fn statistic(&mut self, metric: &Metric, operand: Operand) -> Result<(String, Measure)> {
        operand.require_numeric(metric)?;
        let contributes = Some(operand.has_value_sql());
        let normal_form = operand.expression.normal_form();
        let value = format!("CAST({} AS DOUBLE)", operand.value);
        let percent = if metric.agg == Aggregate::Median {
            Some(50)
        } else {
            metric.percent
        };
        self.statistics.push(Statistic {
            metric: metric.name.clone(),
            percent,
            value: value.clone(),
        });

        let mut measure = row_count(contributes.clone());
        if let Some(percent) = percent {
            measure.reveals = vec![Revealed {
                total: Total::Percentiles(normal_form),
                among: contributes,
            }];
            let share = percent as f64 / 100.0;
            return Ok((
                format!("percentile_cont({share}) WITHIN GROUP (ORDER BY {value})"),
                measure,
            ));
        }

        // With the average, a standard deviation reveals the sum of the squares. Its digits can
        // also reveal the number of rows.
        measure.value = Some(format!("{value} * {value}"));
        measure.reveals = vec![
            Revealed {
                total: Total::Squares(normal_form),
                among: contributes,
            },
            Revealed {
                total: Total::Counting,
                among: operand.filter,
            },
        ];
        Ok((format!("stddev_samp({value})"), measure))
    }
}

impl Operand {
    fn require_numeric(&self, metric: &Metric) -> Result<()> {
        if self.kind.is_numeric() {
            return Ok(());
        }
        let Metric { agg, place, .. } = metric;
        Err(Error::invalid(format!(
            "{place}: the {agg} of a {} has no meaning",
            self.kind
        ))
        .hint("give `expr` a number"))
    }

    /// Returns the condition under which a row contributes a value.
    fn has_value_sql(&self) -> String {
        format!("({}) IS NOT NULL", self.value)
    }
}

/// Returns the measure that counts the rows which meet a condition, or all rows.
fn row_count(condition: Option<String>) -> Measure {
    let reveals = vec![
        Revealed {
            total: Total::Rows,
            among: condition.clone(),
        },
        Revealed {
            total: Total::Counting,
            among: condition.clone(),
        },
    ];
    Measure {
        contributes: condition,
        value: None,
        is_average: false,
        reveals,
        distinct: None,
        is_flag: false,
    }
}

/// Returns the SQL of a sum. DataFusion's sums wrap around on overflow, so it is taken in a type
/// that cannot overflow.
fn sum_sql(value: &str, kind: ColumnType) -> String {
    match kind {
        ColumnType::Long => format!("sum(CAST({value} AS DECIMAL(20, 0)))"),
        ColumnType::Decimal {
            precision: 28..,
            scale,
        } => format!("sum(CAST({value} AS DECIMAL(60, {scale})))"),
        ColumnType::Float => format!("sum(CAST({value} AS DOUBLE))"),
        _ => format!("sum({value})"),
    }
}
