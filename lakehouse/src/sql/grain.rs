//! `first_day_of('month', DATE)`. DataFusion's `date_trunc` goes through nanoseconds, and so fails on 9999-12-31.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Date32Type};
use chrono::{Datelike, NaiveDate, Weekday};
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};

pub const FIRST_DAY_OF: &str = "first_day_of";

pub fn function() -> ScalarUDF {
    let apply = |arguments: &[ColumnarValue]| {
        let [ColumnarValue::Scalar(grain), days] = arguments else {
            return exec_err!("{FIRST_DAY_OF} needs a grain and a date");
        };
        let grain = grain.to_string();
        let first = |days| {
            let first = NaiveDate::from_epoch_days(days).and_then(|day| first_day(&grain, day));
            first
                .map(|day| day.to_epoch_days())
                .ok_or_else(|| exec_datafusion_err!("a date has no first day of its {grain}"))
        };
        Ok(ColumnarValue::Array(Arc::new(
            days.to_array(1)?.as_primitive::<Date32Type>().try_unary::<_, Date32Type, _>(first)?,
        )))
    };
    create_udf(
        FIRST_DAY_OF,
        vec![DataType::Utf8, DataType::Date32],
        DataType::Date32,
        Volatility::Immutable,
        Arc::new(apply),
    )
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
