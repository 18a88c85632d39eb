//! Arithmetic on decimals whose digits fit in 64 bits, as nearly all do.
//!
//! Arrow checks each multiplication of 128 bits for overflow, which takes a quarter of the time of
//! a query that sums prices. Small operands cannot overflow, so they need no check.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Decimal128Type};
use datafusion::logical_expr::Operator;

/// Gives what Arrow's `add`, `sub` or `mul` would, whose type is `result_type`. Returns `None`
/// unless the operands are small decimals.
pub fn apply_if_small(
    operator: Operator,
    left: &ArrayRef,
    right: &ArrayRef,
    result_type: &DataType,
) -> Option<ArrayRef> {
    let left = left.as_primitive_opt::<Decimal128Type>()?;
    let right = right.as_primitive_opt::<Decimal128Type>()?;
    let &DataType::Decimal128(_, scale) = result_type else {
        return None;
    };

    let values = if operator == Operator::Multiply {
        combine(left, right, wide_product)?
    } else {
        let factor = |operand: &Decimal128Array| {
            10_i64.checked_pow(scale.checked_sub(operand.scale())?.try_into().ok()?)
        };
        let sign = if operator == Operator::Minus { -1 } else { 1 };
        let left_factor = factor(left)?;
        let right_factor = sign * factor(right)?;
        combine(left, right, |a, b| {
            wide_product(a, left_factor) + wide_product(b, right_factor)
        })?
    };
    let nulls = NullBuffer::union(left.nulls(), right.nulls());
    Some(Arc::new(
        Decimal128Array::new(values.into(), nulls).with_data_type(result_type.clone()),
    ))
}

fn combine(
    left: &Decimal128Array,
    right: &Decimal128Array,
    operation: impl Fn(i64, i64) -> i128,
) -> Option<Vec<i128>> {
    let mut are_small = true;
    let values = Vec::from_iter(left.values().iter().zip(right.values()).map(|(&a, &b)| {
        are_small &= (i128::from(a as i64) == a) & (i128::from(b as i64) == b);
        operation(a as i64, b as i64)
    }));
    are_small.then_some(values)
}

fn wide_product(a: i64, b: i64) -> i128 {
    i128::from(a) * i128::from(b)
}

#[cfg(test)]
mod tests {
    use arrow::compute::kernels::numeric;

    use super::*;

    #[test]
    fn it_gives_what_arrow_gives_or_leaves_the_work_to_arrow() {
        let decimal = |value: Option<i128>, scale| -> ArrayRef {
            Arc::new(
                Decimal128Array::from(vec![value])
                    .with_precision_and_scale(38, scale)
                    .unwrap(),
            )
        };
        let values = [
            None,
            Some(0),
            Some(-7),
            Some(i64::MIN.into()),
            Some(i64::MAX.into()),
        ];
        for (a, b) in values.iter().flat_map(|a| values.map(|b| (*a, b))) {
            for (left_scale, right_scale) in [(2, 2), (0, 18), (4, -1)] {
                let (left, right) = (decimal(a, left_scale), decimal(b, right_scale));
                for (operator, expected) in [
                    (Operator::Plus, numeric::add(&left, &right)),
                    (Operator::Minus, numeric::sub(&left, &right)),
                    (Operator::Multiply, numeric::mul(&left, &right)),
                ] {
                    let expected = expected.unwrap();
                    assert_eq!(
                        apply_if_small(operator, &left, &right, expected.data_type()),
                        Some(expected)
                    );
                }
            }
        }

        let large = decimal(Some(1 << 63), 0);
        assert_eq!(
            apply_if_small(Operator::Plus, &large, &large, large.data_type()),
            None
        );
    }
}
