//! Defines the SQL function `first_day_of('month', DATE)`. DataFusion's own `date_trunc` goes
//! through nanoseconds, and so fails on 9999-12-31.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Date32Type};
use chrono::{Datelike, NaiveDate, Weekday};
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};

/// The function's name in SQL.
pub const FIRST_DAY_OF: &str = "first_day_of";

/// Returns the function in the form that DataFusion registers.
pub fn function() -> ScalarUDF {
    let parameters = vec![DataType::Utf8, DataType::Date32];
    create_udf(
        FIRST_DAY_OF,
        parameters,
        DataType::Date32,
        Volatility::Immutable,
        Arc::new(evaluate),
    )
}

fn evaluate(arguments: &[ColumnarValue]) -> datafusion::error::Result<ColumnarValue> {
    let [ColumnarValue::Scalar(grain), dates] = arguments else {
        return exec_err!("{FIRST_DAY_OF} needs a grain and a date");
    };

    let grain = grain.to_string();
    let truncate = |epoch_days: i32| {
        let first = NaiveDate::from_epoch_days(epoch_days).and_then(|day| first_day(&grain, day));
        match first {
            Some(first) => Ok(first.to_epoch_days()),
            None => Err(exec_datafusion_err!(
                "a date has no first day of its {grain}"
            )),
        }
    };

    let dates = dates.to_array(1)?;
    let first_days = dates
        .as_primitive::<Date32Type>()
        .try_unary::<_, Date32Type, _>(truncate)?;
    Ok(ColumnarValue::Array(Arc::new(first_days)))
}

fn first_day(grain: &str, day: NaiveDate) -> Option<NaiveDate> {
    match grain {
        "year" => day.with_ordinal(1),
        "quarter" => NaiveDate::from_ymd_opt(day.year(), day.month0() / 3 * 3 + 1, 1),
        "month" => day.with_day(1),
        "week" => day.week(Weekday::Mon).checked_first_day(),
        _ => None,
    }
}
