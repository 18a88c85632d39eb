//! Turning numbers into the sizes of bars, which the templates draw.

use icelock_exporter::{ALL, Sheet};
use icelock_review::view::Bar;

const MAX_BARS: usize = 24;
const MAX_CHARTS: usize = 3;

/// A bar chart of one metric of an export.
pub struct Chart {
    pub title: String,
    pub bars: Vec<ScaledBar>,
    /// The number of rows that the chart has no room for.
    pub omitted_rows: usize,
}

/// A bar that is ready to be drawn. `start` and `size` are percentages of the chart's width.
pub struct ScaledBar {
    pub label: String,
    pub value: String,
    pub start: f64,
    pub size: f64,
}

/// Returns a chart for each of the first metrics of an export's result, whose first `dimensions`
/// columns are its dimensions. A result with fewer than two rows has no charts.
pub fn result_charts(result: &Sheet, dimensions: usize, has_totals: bool) -> Vec<Chart> {
    // Totals are left out, because a total would dwarf its parts.
    let mut rows = Vec::from_iter(&result.rows);
    if has_totals {
        rows.retain(|row| !is_total(row, dimensions));
    }
    if rows.len() < 2 {
        return Vec::new();
    }

    let omitted_rows = rows.len().saturating_sub(MAX_BARS);
    rows.truncate(MAX_BARS);

    let mut charts = Vec::new();
    for (column, title) in result
        .columns
        .iter()
        .enumerate()
        .skip(dimensions)
        .take(MAX_CHARTS)
    {
        let values = rows
            .iter()
            .map(|row| (row_label(row, dimensions), cell_text(row, column)))
            .collect();
        charts.push(Chart {
            title: title.clone(),
            bars: scale(values),
            omitted_rows,
        });
    }
    charts
}

/// Returns the bars that show the distribution of one column of a delivery.
pub fn column_bars(bars: &[Bar]) -> Vec<ScaledBar> {
    scale(
        bars.iter()
            .map(|bar| (bar.label.clone().unwrap_or_default(), bar.rows.to_string()))
            .collect(),
    )
}

fn is_total(row: &[Option<String>], dimensions: usize) -> bool {
    row.iter()
        .take(dimensions)
        .any(|cell| cell.as_deref() == Some(ALL))
}

fn row_label(row: &[Option<String>], dimensions: usize) -> String {
    let values = Vec::from_iter(
        row.iter()
            .take(dimensions)
            .map(|cell| cell.as_deref().unwrap_or("(none)")),
    );
    values.join(" · ")
}

fn cell_text(row: &[Option<String>], column: usize) -> String {
    match row.get(column) {
        Some(Some(text)) => text.clone(),
        _ => String::new(),
    }
}

/// Scales pairs of a label and a value to the chart's width. Each bar starts at zero, and that of a
/// negative value extends to the left.
fn scale(values: Vec<(String, String)>) -> Vec<ScaledBar> {
    let mut lowest = 0.0_f64;
    let mut highest = 0.0_f64;
    for (_, value) in &values {
        let number = number_or_zero(value);
        lowest = lowest.min(number);
        highest = highest.max(number);
    }

    // A percentage is rounded up to one decimal place.
    let percent_of_width = |length: f64| {
        if highest > lowest {
            (length / (highest - lowest) * 1000.0).ceil() / 10.0
        } else {
            0.0
        }
    };

    let mut bars = Vec::with_capacity(values.len());
    for (label, value) in values {
        let number = number_or_zero(&value);

        bars.push(ScaledBar {
            label,
            value: shortened(value, number),
            start: percent_of_width(number.min(0.0) - lowest),
            size: percent_of_width(number.abs()),
        });
    }
    bars
}

/// Rounds a figure to three decimal places, or to three significant digits if that needs more.
fn shortened(figure: String, number: f64) -> String {
    let leading_zeros = if number == 0.0 {
        0.0
    } else {
        -number.abs().log10().floor() - 1.0
    };
    let places = 3 + leading_zeros.max(0.0) as usize;
    match figure.split_once('.') {
        Some((_, decimals)) if decimals.len() > places && !decimals.contains('e') => {
            format!("{number:.places$}")
        }
        _ => figure,
    }
}

fn number_or_zero(value: &str) -> f64 {
    match value.parse::<f64>() {
        Ok(number) if number.is_finite() => number,
        _ => 0.0,
    }
}
