//! Renders a delivery's profile: its size, its drift, a summary of each column, and some sample
//! rows.

use icelock_base::text::{self, thousands};
use icelock_review::view::{Bar, ColumnView, ProfileView, Usual};

use super::{columns, indented, or_blank, sheet, text_table};

/// This has room for a timestamp with nanoseconds and a zone.
const MAX_VALUE_WIDTH: usize = 30;
/// The most values that are named in a column's distribution.
const MAX_NAMED_VALUES: usize = 3;
/// The bars of a histogram, by their height in eighths.
const BLOCKS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Renders the number of rows, beside the usual number in a delivery and the number in the table.
pub fn volume(profile: &ProfileView, table_rows: Option<u64>) -> String {
    let mut output = thousands(profile.rows);
    if let Some(usual) = profile.usual_rows {
        output += &format!("; usually {} in a delivery", thousands(usual));
    }
    if let Some(rows) = table_rows {
        output += &format!("; the table has {} today", thousands(rows));
    }
    output
}

pub fn drift(profile: &ProfileView) -> String {
    columns("  ", profile.drift.iter().map(|drift| [drift.clone()]))
}

/// Renders each column's statistics, with those of the earlier deliveries on the line below.
pub fn column_table(profile: &ProfileView) -> String {
    let mut rows = Vec::new();
    for column in &profile.columns {
        rows.push(column_row(column));
        if let Some(usual) = &column.usual {
            rows.push(earlier_row(usual));
        }
    }
    indented(&text_table(
        ["COLUMN", "TYPE", "NULLS", "DISTINCT", "RANGE", "SPREAD"],
        rows,
    ))
}

pub fn sample(profile: &ProfileView) -> String {
    if profile.sample.rows.is_empty() {
        String::new()
    } else {
        sheet(&profile.sample)
    }
}

fn column_row(column: &ColumnView) -> [String; 6] {
    [
        column.name.clone(),
        column.kind.clone(),
        or_blank(column.null_percent.map(text::percent)),
        or_blank(
            column
                .distinct
                .map(|distinct| distinct_count(distinct, column.is_exact)),
        ),
        if column.masked {
            "[masked]".to_owned()
        } else {
            range(column.range.as_ref())
        },
        distribution(&column.bars),
    ]
}

fn earlier_row(usual: &Usual) -> [String; 6] {
    [
        String::new(),
        "  earlier".to_owned(),
        text::percent(usual.null_percent),
        distinct_count(usual.distinct, usual.is_exact),
        range(usual.range.as_ref()),
        String::new(),
    ]
}

fn distinct_count(number: u64, is_exact: bool) -> String {
    let prefix = if is_exact { "" } else { "~" };
    format!("{prefix}{}", thousands(number))
}

fn range(bounds: Option<&[String; 2]>) -> String {
    match bounds {
        Some([low, high]) if low == high => truncate(low),
        Some([low, high]) => format!("{} to {}", truncate(low), truncate(high)),
        None => String::new(),
    }
}

/// Renders the first few values with their counts if the bars have labels, and otherwise a small
/// histogram.
fn distribution(bars: &[Bar]) -> String {
    let has_labels = bars.first().is_some_and(|bar| bar.label.is_some());
    if !has_labels {
        return histogram(bars);
    }

    let describe = |bar: &Bar| {
        format!(
            "{} ({})",
            truncate(&or_blank(bar.label.as_ref())),
            thousands(bar.rows)
        )
    };
    text::list(bars.iter().take(MAX_NAMED_VALUES).map(describe))
}

fn histogram(bars: &[Bar]) -> String {
    let tallest = bars.iter().map(|bar| bar.rows).max().unwrap_or(0).max(1);

    let mut output = String::new();
    for bar in bars {
        // The height is rounded up, so that only a bar with no rows is blank.
        let eighths = (u128::from(bar.rows) * 8).div_ceil(u128::from(tallest));
        output.push(BLOCKS[eighths as usize]);
    }
    output
}

fn truncate(value: &str) -> String {
    console::truncate_str(&text::printable(value), MAX_VALUE_WIDTH, "…").into_owned()
}

/// Returns the headings and bodies of a whole profile. `suffix` follows each heading.
pub fn sections(profile: &ProfileView, suffix: &str) -> [(String, String); 3] {
    [
        (format!("Drift{suffix}"), drift(profile)),
        (format!("Columns{suffix}"), column_table(profile)),
        (format!("Sample rows{suffix}"), sample(profile)),
    ]
}
