//! DataFusion lets integer arithmetic wrap around, which would turn a breach into a pass, or
//! release a wrong figure. The rule in this file makes `+`, `-`, `*` and `sum` fail instead. It
//! also gives decimals the faster arithmetic of `decimals.rs`.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, exec_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, ExprSchemable, LogicalPlan, Operator, Projection,
    ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, cast,
};
use datafusion::optimizer::AnalyzerRule;

use super::decimals;

/// The analyser's rule. It runs after type coercion, so two integers have the same type.
#[derive(Debug)]
pub struct FailOnOverflow;

impl AnalyzerRule for FailOnOverflow {
    fn name(&self) -> &str {
        "fail_on_overflow"
    }

    fn analyze(&self, plan: LogicalPlan, _config: &ConfigOptions) -> Result<LogicalPlan> {
        plan.transform_up_with_subqueries(|node| {
            rewrite_node(node, |part, inputs| Ok(rewrite_arithmetic(part, inputs)))?
                .transform_data(widen_sums)
        })
        .data()
    }
}

/// Rewrites the expressions of one node of a plan. They keep their names, since other nodes refer
/// to them by those.
pub(super) fn rewrite_node(
    node: LogicalPlan,
    rewrite: fn(Expr, &DFSchema) -> Result<Transformed<Expr>>,
) -> Result<Transformed<LogicalPlan>> {
    let inputs = merge_schema(&node.inputs());
    let names = NamePreserver::new(&node);
    node.map_expressions(|expression| {
        let name = names.save(&expression);
        let rewritten = expression.transform_up(|part| rewrite(part, &inputs))?;
        Ok(rewritten.update_data(|expression| name.restore(expression)))
    })
}

/// Has a node add integers up as decimals, which have room, and casts each total back.
fn widen_sums(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    if !matches!(node, LogicalPlan::Aggregate(_) | LogicalPlan::Window(_)) {
        return Ok(Transformed::no(node));
    }
    let schema = node.schema().clone();
    let widened = rewrite_node(node, |part, inputs| Ok(widen_sum(part, inputs)))?;
    if !widened.transformed {
        return Ok(widened);
    }

    let widened = widened.data.recompute_schema()?;
    let mut columns = Vec::new();
    for (qualifier, field) in schema.iter() {
        let column = Expr::from((qualifier, field));
        columns.push(
            if column.get_type(widened.schema())? == *field.data_type() {
                column
            } else {
                cast(column, field.data_type().clone())
                    .alias_qualified(qualifier.cloned(), field.name())
            },
        );
    }
    Ok(Transformed::yes(LogicalPlan::Projection(
        Projection::try_new(columns, Arc::new(widened))?,
    )))
}

fn widen_sum(mut expression: Expr, inputs: &DFSchema) -> Transformed<Expr> {
    let arguments = match &mut expression {
        Expr::AggregateFunction(call) if call.func.name() == "sum" => &mut call.params.args[..],
        Expr::WindowFunction(call) if call.fun.name() == "sum" => &mut call.params.args[..],
        _ => &mut [],
    };
    match arguments {
        [values] if values.get_type(inputs).is_ok_and(|kind| kind.is_integer()) => {
            *values = cast(values.clone(), DataType::Decimal128(20, 0));
            Transformed::yes(expression)
        }
        _ => Transformed::no(expression),
    }
}

/// Replaces `+`, `-` or `*` on two integers or two decimals by a call of [`CheckedArithmetic`].
fn rewrite_arithmetic(expression: Expr, inputs: &DFSchema) -> Transformed<Expr> {
    let is_exact = |operand: &Expr| {
        operand
            .get_type(inputs)
            .is_ok_and(|kind| kind.is_integer() || matches!(kind, DataType::Decimal128(..)))
    };
    match expression {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: operator @ (Operator::Plus | Operator::Minus | Operator::Multiply),
            right,
        }) if is_exact(&left) && is_exact(&right) => {
            let function = CheckedArithmetic {
                operator,
                signature: Signature::any(2, Volatility::Immutable),
            };
            Transformed::yes(ScalarUDF::from(function).call(vec![*left, *right]))
        }
        other => Transformed::no(other),
    }
}

/// A function that adds, subtracts or multiplies, and fails on overflow.
#[derive(Debug, PartialEq, Eq, Hash)]
struct CheckedArithmetic {
    operator: Operator,
    signature: Signature,
}

impl CheckedArithmetic {
    fn apply(&self, left: &ArrayRef, right: &ArrayRef) -> Result<ArrayRef> {
        Ok(match self.operator {
            Operator::Plus => numeric::add(left, right),
            Operator::Minus => numeric::sub(left, right),
            _ => numeric::mul(left, right),
        }?)
    }
}

impl ScalarUDFImpl for CheckedArithmetic {
    fn name(&self) -> &str {
        match self.operator {
            Operator::Plus => "checked_add",
            Operator::Minus => "checked_subtract",
            _ => "checked_multiply",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, operands: &[DataType]) -> Result<DataType> {
        let [left, right] = operands else {
            return exec_err!("expected two operands");
        };
        Ok(self
            .apply(&new_empty_array(left), &new_empty_array(right))?
            .data_type()
            .clone())
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        let kinds = Vec::from_iter(
            call.arg_fields
                .iter()
                .map(|field| field.data_type().clone()),
        );
        let is_nullable = call.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Field::new(self.name(), self.return_type(&kinds)?, is_nullable).into())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [left, right] = &ColumnarValue::values_to_arrays(&call.args)?[..] else {
            return exec_err!("expected two operands");
        };
        let result = match decimals::apply_if_small(self.operator, left, right, call.return_type())
        {
            Some(result) => result,
            None => self.apply(left, right)?,
        };
        Ok(ColumnarValue::Array(result))
    }
}
