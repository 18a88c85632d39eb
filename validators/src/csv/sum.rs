//! A column's total, to hold a trailer's against.

use arrow::array::ArrayRef;
use icelock_contracts::{Cell, Column, ColumnType, each_cell};
use icelock_trust::Result;

use super::Body;
use super::cells::{sheet_number, standard_number};
use super::spelling::Spelling;

/// Of whole numbers, decimals without their point, or floats.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    exact: i128,
    float: f64,
    /// Of the floats' magnitudes, which bounds the error of adding them.
    magnitude: f64,
    has_overflowed: bool,
}

impl Sum {
    pub fn of(array: &ArrayRef) -> Result<Self> {
        let mut sum = Self::default();
        each_cell(array, |_, cell| match cell {
            Cell::Whole(exact) => sum.add(Self { exact, ..Self::default() }),
            Cell::Float(float) => sum.add(Self { float, magnitude: float.abs(), ..Self::default() }),
            Cell::Text(_) | Cell::Bytes(_) => {}
        })?;
        Ok(sum)
    }

    pub fn add(&mut self, other: Self) {
        let (exact, has_overflowed) = self.exact.overflowing_add(other.exact);
        self.exact = exact;
        self.has_overflowed |= has_overflowed || other.has_overflowed;
        self.float += other.float;
        self.magnitude += other.magnitude;
    }

    /// Whether the sum is so many `times` the figure, which is spelt as the column is, or with its thousands apart.
    pub(super) fn is_written_as(self, figure: &str, times: i128, body: &Body<'_>, position: usize) -> bool {
        let column: &Column = &body.table.reader.contract.columns[position];
        let rounded = if body.table.reader.is_sheet() { sheet_number(figure, column).ok() } else { None };
        let (figure, spelling) = match &rounded {
            Some(number) if number.parse::<f64>().is_ok() => (number.as_str(), Spelling::DecimalPoint),
            _ => (figure.trim(), body.spellings.of_column[position].unwrap_or(Spelling::DecimalPoint)),
        };
        let Ok(standard) = standard_number(column, figure, Some(spelling), true) else { return false };
        let scale = match column.kind {
            ColumnType::Decimal { scale, .. } => scale,
            ColumnType::Int | ColumnType::Long => 0,
            _ => {
                // A total of floats is rounded to the places that it is written with.
                let places = standard.split_once('.').map_or(0, |(_, fraction)| fraction.len());
                let precision = if column.kind == ColumnType::Float { 1e-6 } else { 1e-12 };
                let tolerance = 0.5 * 10_f64.powi(-(places as i32)) * times as f64 + self.magnitude * precision;
                return standard
                    .parse::<f64>()
                    .is_ok_and(|total| (total * times as f64 - self.float).abs() <= tolerance);
            }
        };
        let total = ColumnType::Decimal { precision: 38, scale }.read(&standard);
        !self.has_overflowed && matches!(total, Ok(Cell::Whole(total)) if total.checked_mul(times) == Some(self.exact))
    }
}
