//! Numbers as the sizes of bars. The templates draw them.

use icelock_exporter::{ALL, Sheet};
use icelock_review::view::Bar;

const MOST_BARS: usize = 24;
const MOST_CHARTS: usize = 3;

pub struct Chart {
    pub title: String,
    pub bars: Vec<Drawn>,
    /// How many rows it leaves out.
    pub rest: usize,
}

/// `start` and `size` are percentages of the chart's width.
pub struct Drawn {
    pub label: String,
    pub value: String,
    pub start: f64,
    pub size: f64,
}

/// One for each of a result's first metrics.
pub fn of_result(sheet: &Sheet, dimensions: usize, has_totals: bool) -> Vec<Chart> {
    // A total would dwarf its parts.
    let is_part = |row: &&Vec<Option<String>>| {
        !has_totals || row.iter().take(dimensions).all(|cell| cell.as_deref() != Some(ALL))
    };
    let sheet = Sheet { columns: sheet.columns.clone(), rows: sheet.rows.iter().filter(is_part).cloned().collect() };
    let chart = |(column, title): (usize, &String)| {
        let label = |row: &[Option<String>]| {
            Vec::from_iter(row.iter().take(dimensions).map(|cell| cell.as_deref().unwrap_or("(none)"))).join(" · ")
        };
        let rows = sheet
            .rows
            .iter()
            .take(MOST_BARS)
            .map(|row| (label(row), row.get(column).cloned().flatten().unwrap_or_default()));
        Chart { title: title.clone(), bars: drawn(rows.collect()), rest: sheet.rows.len().saturating_sub(MOST_BARS) }
    };
    sheet
        .columns
        .iter()
        .enumerate()
        .skip(dimensions)
        .take(if sheet.rows.len() > 1 { MOST_CHARTS } else { 0 })
        .map(chart)
        .collect()
}

pub fn of_column(bars: &[Bar]) -> Vec<Drawn> {
    drawn(bars.iter().map(|bar| (bar.label.clone().unwrap_or_default(), bar.rows.to_string())).collect())
}

/// From zero, to the left for a negative value.
fn drawn(values: Vec<(String, String)>) -> Vec<Drawn> {
    let number = |value: &str| value.parse::<f64>().ok().filter(|number| number.is_finite()).unwrap_or(0.0);
    let (low, high) = values
        .iter()
        .map(|(_, value)| number(value))
        .fold((0.0_f64, 0.0_f64), |(low, high), number| (low.min(number), high.max(number)));
    let share = |length: f64| if high > low { (length / (high - low) * 1000.0).ceil() / 10.0 } else { 0.0 };
    let draw = |(label, value): (String, String)| {
        let (number, is_long) = (number(&value), value.split_once('.').is_some_and(|(_, places)| places.len() > 3));
        Drawn {
            start: share(number.min(0.0) - low),
            size: share(number.abs()),
            value: if is_long { format!("{number:.3}") } else { value },
            label,
        }
    };
    values.into_iter().map(draw).collect()
}
