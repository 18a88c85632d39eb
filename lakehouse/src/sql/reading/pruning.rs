//! Skips the files whose bounds show that none of their rows meets a query's conditions.

use std::cmp::Ordering;
use std::collections::HashMap;

use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use iceberg::arrow::type_to_arrow_type;
use iceberg::spec::{Datum, Literal, Type};

use crate::{Rows, types};

impl Rows {
    /// Each predicate that compares a visible column with a value is used, and the others are not.
    pub(super) fn skip_files_without(&mut self, predicates: &[Expr], is_visible: &[bool]) {
        let schema = TableProvider::schema(self);
        for predicate in predicates {
            // The optimiser has put the column on the left.
            let Expr::BinaryExpr(BinaryExpr { left, op, right }) = predicate else {
                continue;
            };
            let (Expr::Column(column), Expr::Literal(value, _)) = (&**left, &**right) else {
                continue;
            };
            let Ok(position) = schema.index_of(&column.name) else {
                continue;
            };
            // The bounds of floats leave out NaN.
            let is_comparable = value.data_type() == *schema.field(position).data_type()
                && !value.data_type().is_floating()
                && !value.is_null();
            if !is_visible[position] || !is_comparable {
                continue;
            }

            let field = self.field_ids[position];
            self.files.retain(|stored| {
                let lowest = compare_bound(stored.file.lower_bounds(), field, value);
                let highest = compare_bound(stored.file.upper_bounds(), field, value);
                let has_none = match op {
                    Operator::Eq => {
                        lowest.is_some_and(Ordering::is_gt) || highest.is_some_and(Ordering::is_lt)
                    }
                    Operator::Lt => lowest.is_some_and(Ordering::is_ge),
                    Operator::LtEq => lowest.is_some_and(Ordering::is_gt),
                    Operator::Gt => highest.is_some_and(Ordering::is_le),
                    Operator::GtEq => highest.is_some_and(Ordering::is_lt),
                    _ => false,
                };
                !has_none
            });
        }
    }
}

/// Compares a field's bound with a value, if the file has that bound.
fn compare_bound(
    bounds: &HashMap<i32, Datum>,
    field: i32,
    value: &ScalarValue,
) -> Option<Ordering> {
    let bound = bounds.get(&field)?;
    let kind = type_to_arrow_type(&Type::Primitive(bound.data_type().clone())).ok()?;
    let stored = types::from_literal(Some(&Literal::from(bound.clone())), &kind).ok()?;
    let converted = types::to_query_type(&stored, &value.data_type()).ok()?;
    let bound = ScalarValue::try_from_array(&converted, 0).ok()?;
    if bound.is_null() {
        return None;
    }
    bound.partial_cmp(value)
}
