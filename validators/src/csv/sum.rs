//! Adds up a column, so that the total in a trailer can be compared with it.

use arrow::array::ArrayRef;
use icelock_base::Result;
use icelock_contracts::{Cell, Column, ColumnType, each_cell};

use super::Body;
use super::cells::{normalize_number, round_sheet_number};
use super::spelling::Spelling;

/// The sum of a column of integers, decimals or floats.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    /// The sum of the integers, or of the decimals without their point.
    exact: i128,
    float: f64,
    /// The sum of the floats' magnitudes, which bounds the error of adding them.
    magnitude: f64,
    has_overflowed: bool,
}

impl Sum {
    pub fn of(array: &ArrayRef) -> Result<Self> {
        let mut sum = Self::default();
        each_cell(array, |_, cell| match cell {
            Cell::Integer(exact) => sum.add(Self {
                exact,
                ..Self::default()
            }),
            Cell::Float(float) => sum.add(Self {
                float,
                magnitude: float.abs(),
                ..Self::default()
            }),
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

    /// Returns whether the sum of the column at `position` equals `times` times the figure. The
    /// figure is spelt as the column is, or with thousands separators.
    pub(super) fn matches_figure(
        self,
        figure: &str,
        times: i128,
        body: &Body<'_>,
        position: usize,
    ) -> bool {
        let column: &Column = &body.table.reader.contract.columns[position];
        let rounded = if body.table.reader.is_sheet() {
            round_sheet_number(figure, column).ok()
        } else {
            None
        };
        let (figure, spelling) = match &rounded {
            Some(number) if number.parse::<f64>().is_ok() => {
                (number.as_str(), Spelling::DecimalPoint)
            }
            _ => (
                figure.trim(),
                body.spellings.by_column[position].unwrap_or(Spelling::DecimalPoint),
            ),
        };
        let Ok(standard) = normalize_number(column, figure, Some(spelling), true) else {
            return false;
        };

        match column.kind {
            ColumnType::Decimal { scale, .. } => self.matches_exactly(&standard, times, scale),
            ColumnType::Int | ColumnType::Long => self.matches_exactly(&standard, times, 0),
            _ => self.matches_as_float(&standard, times, column.kind),
        }
    }

    fn matches_exactly(self, figure: &str, times: i128, scale: u8) -> bool {
        let decimal = ColumnType::Decimal {
            precision: 38,
            scale,
        };
        let Ok(Cell::Integer(total)) = decimal.read(figure) else {
            return false;
        };
        !self.has_overflowed && total.checked_mul(times) == Some(self.exact)
    }

    fn matches_as_float(self, figure: &str, times: i128, kind: ColumnType) -> bool {
        let Ok(total) = figure.parse::<f64>() else {
            return false;
        };

        // A total of floats is rounded to the places that it is written with.
        let places = figure
            .split_once('.')
            .map_or(0, |(_, fraction)| fraction.len());
        let rounding_error = 0.5 * 10_f64.powi(-(places as i32)) * times as f64;
        let precision = if kind == ColumnType::Float {
            1e-6
        } else {
            1e-12
        };
        let tolerance = rounding_error + self.magnitude * precision;
        (total * times as f64 - self.float).abs() <= tolerance
    }
}
