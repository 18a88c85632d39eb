//! Keeps timestamps exact where their units differ.
//!
//! DataFusion brings two timestamps to the coarser unit, which drops nanoseconds without a word.
//! It also reads every literal in nanoseconds, which do not reach the year 9999. So comparisons are
//! settled here before it coerces them, and any other query that would drop digits is refused.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::datatypes::{DataType, TimeUnit, TimestampMicrosecondType, TimestampNanosecondType};
use chrono::Utc;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, ExprSchemable, LogicalPlan, Operator, Volatility, cast,
    create_udf, lit,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;

use super::overflow::rewrite_node;

/// Which neighbouring microsecond can stand for a finer literal without changing a comparison.
#[derive(Clone, Copy)]
enum Rounding {
    Down,
    Up,
    Neither,
}

/// Returns a plan whose timestamps DataFusion can coerce without loss, or fails.
pub(super) fn keep_exact(plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
    let plan = plan
        .transform_up_with_subqueries(|node| rewrite_node(node, settle_comparison))
        .data()?;
    if reads_nanoseconds(&plan)? {
        let coerced = TypeCoercion::new().analyze(plan.clone(), options)?;
        require_no_new_cuts(cuts_in_plan(&plan)?, cuts_in_plan(&coerced)?)?;
    }
    Ok(plan)
}

/// Does the same for one expression, which it also has `coerce` coerce.
pub(super) fn coerce_exactly(
    expression: Expr,
    columns: &DFSchema,
    coerce: impl FnOnce(Expr) -> Result<Expr>,
) -> Result<Expr> {
    let settled = expression
        .transform_up(|part| settle_comparison(part, columns))
        .data()?;
    let written = cuts_in(&settled, columns)?;
    let coerced = coerce(settled)?;
    require_no_new_cuts(written, cuts_in(&coerced, columns)?)?;
    Ok(coerced)
}

fn settle_comparison(mut expression: Expr, columns: &DFSchema) -> Result<Transformed<Expr>> {
    let mut has_changed = false;
    match &mut expression {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            if let Some((for_left, for_right)) = roundings_for(*op) {
                has_changed |= fit(right, left, for_right, columns)?;
                has_changed |= fit(left, right, for_left, columns)?;
            }
        }
        Expr::Between(between) => {
            has_changed |= fit(&mut between.low, &between.expr, Rounding::Up, columns)?;
            has_changed |= fit(&mut between.high, &between.expr, Rounding::Down, columns)?;
        }
        Expr::InList(list) => {
            for item in &mut list.list {
                has_changed |= fit(item, &list.expr, Rounding::Neither, columns)?;
            }
        }
        _ => {}
    }
    Ok(Transformed::new_transformed(expression, has_changed))
}

/// Returns the rounding of a literal on the left of a comparison, and of one on its right.
fn roundings_for(operator: Operator) -> Option<(Rounding, Rounding)> {
    match operator {
        Operator::Lt | Operator::GtEq => Some((Rounding::Down, Rounding::Up)),
        Operator::Gt | Operator::LtEq => Some((Rounding::Up, Rounding::Down)),
        Operator::Eq | Operator::NotEq | Operator::IsDistinctFrom | Operator::IsNotDistinctFrom => {
            Some((Rounding::Neither, Rounding::Neither))
        }
        _ => None,
    }
}

/// Gives `operand` the type of the timestamp that it is compared with, if that loses nothing.
/// Returns whether it did.
fn fit(operand: &mut Expr, other: &Expr, rounding: Rounding, columns: &DFSchema) -> Result<bool> {
    let (Ok(own_type), Ok(wanted)) = (operand.get_type(columns), other.get_type(columns)) else {
        return Ok(false);
    };

    let fitted = match (&own_type, &wanted) {
        (DataType::Date32, DataType::Timestamp(TimeUnit::Microsecond, _)) => {
            cast(operand.clone(), wanted)
        }
        (_, DataType::Timestamp(TimeUnit::Microsecond, zone)) => {
            let Some(micros) = literal_micros(operand, rounding)? else {
                return Ok(false);
            };
            lit(ScalarValue::TimestampMicrosecond(
                Some(micros),
                zone.clone(),
            ))
        }
        (
            DataType::Timestamp(..) | DataType::Date32,
            DataType::Timestamp(TimeUnit::Nanosecond, zone),
        ) if !is_nanoseconds(&own_type) && has_stored_nanoseconds(other, columns) => {
            in_nanoseconds(operand.clone(), zone.clone())
        }
        _ => return Ok(false),
    };
    *operand = fitted;
    Ok(true)
}

/// Converts a coarser time for a comparison. One that nanoseconds cannot reach becomes the nearer
/// end of 64 bits, which no column holds.
fn in_nanoseconds(time: Expr, zone: Option<Arc<str>>) -> Expr {
    let micros = DataType::Timestamp(TimeUnit::Microsecond, zone.clone());
    let nanos = DataType::Timestamp(TimeUnit::Nanosecond, zone.clone());
    let convert = move |arguments: &[ColumnarValue]| {
        let times = arguments[0].to_array(1)?;
        let converted = times
            .as_primitive::<TimestampMicrosecondType>()
            .unary::<_, TimestampNanosecondType>(|micros| micros.saturating_mul(1000));
        Ok(ColumnarValue::Array(Arc::new(
            converted.with_timezone_opt(zone.clone()),
        )))
    };
    let function = create_udf(
        "in_nanoseconds",
        vec![micros.clone()],
        nanos,
        Volatility::Immutable,
        Arc::new(convert),
    );
    function.call(vec![cast(time, micros)])
}

/// Reads `'2024-01-31 12:00:00'` or `TIMESTAMP '2024-01-31 12:00:00'`. Returns `None` for any other
/// expression. Every query runs in UTC.
fn literal_micros(operand: &Expr, rounding: Rounding) -> Result<Option<i64>> {
    let text = match operand {
        Expr::Cast(typed) if is_nanoseconds(typed.field.data_type()) => {
            return literal_micros(&typed.expr, rounding);
        }
        Expr::Literal(ScalarValue::Utf8(Some(text)) | ScalarValue::Utf8View(Some(text)), _) => text,
        _ => return Ok(None),
    };
    let Ok(time) = string_to_datetime(&Utc, text) else {
        return Ok(None);
    };

    let is_exact = time.timestamp_subsec_nanos() % 1000 == 0;
    match rounding {
        Rounding::Neither if !is_exact => {
            plan_err!("'{text}' is finer than the microseconds that it is compared with")
        }
        Rounding::Up if !is_exact => Ok(Some(time.timestamp_micros() + 1)),
        _ => Ok(Some(time.timestamp_micros())),
    }
}

/// A cast that the query itself has is meant.
fn require_no_new_cuts(written: usize, after_coercion: usize) -> Result<()> {
    if after_coercion > written {
        return plan_err!(
            "this mixes timestamps of nanoseconds with coarser ones, and would drop digits: cast \
             the coarser ones to TIMESTAMP(9), or the finer ones to TIMESTAMP(6)"
        );
    }
    Ok(())
}

fn reads_nanoseconds(plan: &LogicalPlan) -> Result<bool> {
    let mut is_found = false;
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            let fields = scan.projected_schema.fields();
            is_found |= fields
                .iter()
                .any(|field| holds_nanoseconds(field.data_type()));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(is_found)
}

fn cuts_in_plan(plan: &LogicalPlan) -> Result<usize> {
    let mut cuts = 0;
    plan.apply_with_subqueries(|node| {
        let columns = merge_schema(&node.inputs());
        for expression in node.expressions() {
            cuts += cuts_in(&expression, &columns)?;
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(cuts)
}

/// Counts the casts that take the nanoseconds from a column's values.
fn cuts_in(expression: &Expr, columns: &DFSchema) -> Result<usize> {
    let mut cuts = 0;
    expression.apply(|part| {
        if let Expr::Cast(cast) = part {
            let is_coarser = |kind: &DataType| matches!(kind, DataType::Timestamp(unit, _) if *unit != TimeUnit::Nanosecond);
            let is_cut = holds(cast.field.data_type(), &is_coarser)
                && !holds_nanoseconds(cast.field.data_type())
                && cast.expr.get_type(columns).is_ok_and(|kind| holds_nanoseconds(&kind))
                && has_stored_nanoseconds(&cast.expr, columns);
            cuts += usize::from(is_cut);
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(cuts)
}

/// Returns whether an expression reads a column of nanoseconds. Functions such as `now` give
/// nanoseconds too, but only because that is DataFusion's usual unit.
fn has_stored_nanoseconds(expression: &Expr, columns: &DFSchema) -> bool {
    let is_such_column = |part: &Expr| {
        let is_column = matches!(
            part,
            Expr::Column(_) | Expr::OuterReferenceColumn(..) | Expr::ScalarSubquery(_)
        );
        Ok(is_column
            && part
                .get_type(columns)
                .is_ok_and(|kind| holds_nanoseconds(&kind)))
    };
    expression.exists(is_such_column).unwrap_or(true)
}

fn is_nanoseconds(kind: &DataType) -> bool {
    matches!(kind, DataType::Timestamp(TimeUnit::Nanosecond, _))
}

fn holds_nanoseconds(kind: &DataType) -> bool {
    holds(kind, &is_nanoseconds)
}

/// Returns whether a type, or one that is nested in it, is of the wanted kind.
fn holds(kind: &DataType, is_wanted: &dyn Fn(&DataType) -> bool) -> bool {
    match kind {
        DataType::Struct(fields) => fields
            .iter()
            .any(|field| holds(field.data_type(), is_wanted)),
        DataType::List(inner) | DataType::Map(inner, _) => holds(inner.data_type(), is_wanted),
        flat => is_wanted(flat),
    }
}
