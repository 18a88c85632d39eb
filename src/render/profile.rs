use icelock_base::text::{
    thousands, {self},
};
use icelock_review::view::{ColumnView, ProfileView};

use super::{columns, headed, indented, or_blank, sheet};

const WIDEST_VALUE: usize = 24;
const BLOCKS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn volume(profile: &ProfileView, table_rows: Option<u64>) -> String {
    let usual = profile.usual_rows.map(|usual| format!("; usually {} in a delivery", thousands(usual)));
    let today = table_rows.map(|rows| format!("; the table has {} today", thousands(rows)));
    format!("{}{}{}", thousands(profile.rows), or_blank(usual), or_blank(today))
}

pub fn drift(profile: &ProfileView) -> String {
    columns("  ", profile.drift.iter().map(|drift| [drift.clone()]))
}

/// Under each column's figures stand those of the earlier deliveries.
pub fn table(profile: &ProfileView) -> String {
    let rows = |column: &ColumnView| {
        let own = [
            column.name.clone(),
            column.kind.clone(),
            or_blank(column.null_percent.map(text::percent)),
            or_blank(column.distinct.map(|distinct| count(distinct, column.is_exact))),
            if column.masked { "[masked]".to_owned() } else { range(&column.range) },
            spread(column),
        ];
        let usual = column.usual.as_ref().map(|usual| {
            [
                String::new(),
                "  earlier".to_owned(),
                text::percent(usual.null_percent),
                count(usual.distinct, usual.is_exact),
                range(&usual.range),
                String::new(),
            ]
        });
        [own].into_iter().chain(usual)
    };
    indented(&headed(["COLUMN", "TYPE", "NULLS", "DISTINCT", "RANGE", "SPREAD"], profile.columns.iter().flat_map(rows)))
}

pub fn sample(profile: &ProfileView) -> String {
    if profile.sample.rows.is_empty() { String::new() } else { sheet(&profile.sample) }
}

fn count(number: u64, is_exact: bool) -> String {
    format!("{}{}", if is_exact { "" } else { "~" }, thousands(number))
}

fn range(range: &Option<[String; 2]>) -> String {
    or_blank(
        range
            .as_ref()
            .map(|[low, high]| if low == high { short(low) } else { format!("{} to {}", short(low), short(high)) }),
    )
}

fn spread(column: &ColumnView) -> String {
    let highest = column.bars.iter().map(|bar| bar.rows).max().unwrap_or(0).max(1);
    match column.bars.first().and_then(|bar| bar.label.as_ref()) {
        Some(_) => text::list(
            column
                .bars
                .iter()
                .take(3)
                .map(|bar| format!("{} ({})", short(&or_blank(bar.label.as_ref())), thousands(bar.rows))),
        ),
        None => {
            column.bars.iter().map(|bar| BLOCKS[(u128::from(bar.rows) * 8).div_ceil(highest.into()) as usize]).collect()
        }
    }
}

fn short(value: &str) -> String {
    console::truncate_str(&text::printable(value), WIDEST_VALUE, "…").into_owned()
}
