//! A SQL condition on single rows, which is applied to batches as they pass.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::prelude::SessionContext;
use icelock_base::{Context, Result};

use super::limits::Limits;
use super::local::calls_volatile_function;
use super::names::{fold_case, parse_condition};
use super::times;

/// A condition such as `op = 'D'`.
pub struct Condition {
    expression: Arc<dyn PhysicalExpr>,
    /// The columns under the names that SQL knows them by.
    schema: SchemaRef,
}

impl Condition {
    /// Parses a condition on rows with these columns. The error says what is wrong with it.
    pub fn parse(written: &str, columns: &Schema) -> Result<Self, String> {
        if Limits::CONFIGURED
            .check_query(&format!("SELECT {written}"))
            .is_err()
        {
            return Err("it is too long, or nested too deeply".to_owned());
        }
        let folded = |field: &Arc<Field>| {
            Field::clone(field)
                .with_name(fold_case(field.name()))
                .with_nullable(true)
        };
        let schema = Arc::new(Schema::new(Vec::from_iter(
            columns.fields().iter().map(folded),
        )));
        let describe = |cause: datafusion::error::DataFusionError| {
            cause
                .strip_backtrace()
                .lines()
                .next()
                .unwrap_or_default()
                .to_owned()
        };

        let state = SessionContext::new().state();
        let logical_schema = DFSchema::try_from(schema.clone()).map_err(describe)?;
        let logical = state
            .create_logical_expr_from_sql_expr(parse_condition(written)?, &logical_schema)
            .map_err(describe)?;
        if calls_volatile_function(&logical) {
            return Err("it depends on the time or on chance".to_owned());
        }
        // Some functions, such as `coalesce`, can be computed only once they are simplified.
        let context = SimplifyContext::builder()
            .with_schema(Arc::new(logical_schema.clone()))
            .build();
        let simplifier = ExprSimplifier::new(context);
        let coerce = |settled| simplifier.coerce(settled, &logical_schema);
        let logical = times::coerce_exactly(logical, &logical_schema, coerce).map_err(describe)?;
        let logical = simplifier.simplify(logical).map_err(describe)?;
        let expression = state
            .create_physical_expr(logical, &logical_schema)
            .map_err(describe)?;
        if expression.data_type(&schema).map_err(describe)? != DataType::Boolean {
            return Err("it must be true or false".to_owned());
        }
        Ok(Self { expression, schema })
    }

    /// Returns for each row whether the condition is true. It is `None` if the condition cannot be
    /// computed for some value, as a cast may not be. The cause is dropped, since it quotes that.
    pub fn holds(&self, batch: &RecordBatch) -> Result<Option<BooleanBuffer>> {
        let renamed = RecordBatch::try_new(self.schema.clone(), batch.columns().to_vec())
            .or_fault("the rows do not fit their condition")?;
        let evaluated = self.expression.evaluate(&renamed);
        let Ok(results) = evaluated.and_then(|value| value.into_array(batch.num_rows())) else {
            return Ok(None);
        };
        Ok(Some(
            results
                .as_boolean()
                .iter()
                .map(|result| result == Some(true))
                .collect(),
        ))
    }
}
