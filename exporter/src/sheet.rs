//! Rows of text with a header, and the one dialect of CSV in which they leave the site.

use icelock_base::formula;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The rows of a release. In a CSV file, a null is an empty field, and the empty string is written
/// `""`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sheet {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Option<String>>>,
}

impl Sheet {
    /// Makes a sheet from rows in which an empty text stands for no value.
    pub fn new<const N: usize>(
        columns: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        let to_value = |cell: String| if cell.is_empty() { None } else { Some(cell) };
        let rows = rows
            .into_iter()
            .map(|row| Vec::from(row.map(to_value)))
            .collect();
        Self {
            columns: columns.map(str::to_owned).into(),
            rows,
        }
    }

    /// Puts an apostrophe before each value that a spreadsheet would run as a formula.
    pub fn with_formulas_escaped(mut self) -> Self {
        for value in self.rows.iter_mut().flatten().flatten() {
            formula::escape(value);
        }
        self
    }

    /// Returns whether `with_formulas_escaped` changed any value. The sheet must have been through
    /// that function.
    pub fn has_escaped_values(&self) -> bool {
        self.values().any(|value| formula::unescape(value) != value)
    }

    /// Returns every value that is not null, row by row.
    pub(crate) fn values(&self) -> impl Iterator<Item = &String> {
        self.rows.iter().flatten().flatten()
    }

    pub fn to_csv(&self) -> String {
        let mut csv = csv_line(self.columns.iter().map(Some));
        for row in &self.rows {
            csv.push_str(&csv_line(row.iter().map(Option::as_ref)));
        }
        csv
    }

    /// Reads back what [`Sheet::to_csv`] wrote, so that reviewers are shown the frozen bytes and
    /// not a copy.
    pub fn from_csv(csv: &str) -> Self {
        let mut records = Vec::new();
        let mut record = Vec::new();
        let mut value: Option<String> = None;
        let mut is_quoted = false;

        let mut chars = csv.chars().peekable();
        while let Some(c) = chars.next() {
            match c {
                // Between quotes, two quotes in a row stand for one.
                '"' if is_quoted && chars.next_if_eq(&'"').is_some() => {
                    value.get_or_insert_default().push('"')
                }
                '"' => {
                    is_quoted = !is_quoted;
                    // A field with quotes is a string, even if nothing is between them.
                    value.get_or_insert_default();
                }
                ',' if !is_quoted => record.push(value.take()),
                '\n' if !is_quoted => {
                    record.push(value.take());
                    records.push(std::mem::take(&mut record));
                }
                other => value.get_or_insert_default().push(other),
            }
        }

        let mut records = records.into_iter();
        let header: Vec<Option<String>> = records.next().unwrap_or_default();
        Self {
            columns: header.into_iter().map(Option::unwrap_or_default).collect(),
            rows: records.collect(),
        }
    }
}

fn csv_line<'a>(values: impl Iterator<Item = Option<&'a String>>) -> String {
    let fields: Vec<String> = values.map(csv_field).collect();
    fields.join(",") + "\n"
}

fn csv_field(value: Option<&String>) -> String {
    let Some(text) = value else {
        return String::new();
    };
    let needs_quotes = text.is_empty() || text.contains([',', '"', '\r', '\n']);
    if needs_quotes {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awkward_values_come_back_as_they_were() {
        let row = [None, Some(""), Some("a,\"b\"\r\nc"), Some("\"")]
            .map(|value| value.map(str::to_owned));
        let sheet = Sheet {
            columns: ["a", "b", "c", "d"].map(str::to_owned).into(),
            rows: vec![row.into()],
        };
        assert_eq!(
            sheet.to_csv(),
            "a,b,c,d\n,\"\",\"a,\"\"b\"\"\r\nc\",\"\"\"\"\n"
        );
        assert_eq!(Sheet::from_csv(&sheet.to_csv()), sheet);
    }
}
