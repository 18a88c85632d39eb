use icelock_base::formula;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The rows of a release. `None` is an empty field; the empty string is written `""`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sheet {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Option<String>>>,
}

impl Sheet {
    /// An empty text stands for no value.
    pub fn new<const N: usize>(columns: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        let row = |row: [String; N]| row.map(|cell| Some(cell).filter(|cell| !cell.is_empty())).into();
        Self { columns: columns.map(str::to_owned).into(), rows: rows.into_iter().map(row).collect() }
    }

    /// With an apostrophe before whatever a spreadsheet would run as a formula.
    pub fn defused(mut self) -> Self {
        self.rows.iter_mut().flatten().flatten().for_each(formula::escape);
        self
    }

    /// Of one that was [`Sheet::defused`].
    pub fn has_escaped_values(&self) -> bool {
        self.rows.iter().flatten().flatten().any(|value| formula::unescape(value) != value)
    }

    pub fn to_csv(&self) -> String {
        let field = |value: Option<&String>| match value {
            Some(text) if text.is_empty() || text.contains([',', '"', '\r', '\n']) => {
                format!("\"{}\"", text.replace('"', "\"\""))
            }
            plain => plain.cloned().unwrap_or_default(),
        };
        let header = self.columns.iter().map(|name| field(Some(name))).collect::<Vec<_>>().join(",");
        let rows =
            self.rows.iter().map(|row| row.iter().map(|value| field(value.as_ref())).collect::<Vec<_>>().join(","));
        std::iter::once(header).chain(rows).map(|line| line + "\n").collect()
    }

    /// Reads back what [`Sheet::to_csv`] wrote, so that reviewers are shown the frozen bytes and not a copy.
    pub fn from_csv(csv: &str) -> Self {
        let (mut records, mut record, mut value) = (Vec::new(), Vec::new(), None::<String>);
        let (mut chars, mut is_quoted) = (csv.chars().peekable(), false);
        while let Some(c) = chars.next() {
            match c {
                '"' if is_quoted && chars.next_if_eq(&'"').is_some() => value.get_or_insert_default().push('"'),
                '"' => {
                    is_quoted = !is_quoted;
                    value.get_or_insert_default();
                }
                ',' | '\n' if !is_quoted => {
                    record.push(value.take());
                    records.extend((c == '\n').then(|| std::mem::take(&mut record)));
                }
                other => value.get_or_insert_default().push(other),
            }
        }
        let mut records = records.into_iter();
        Self {
            columns: records.next().into_iter().flatten().map(Option::unwrap_or_default).collect(),
            rows: records.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awkward_values_come_back_as_they_were() {
        let row = [None, Some(""), Some("a,\"b\"\r\nc"), Some("\"")].map(|value| value.map(str::to_owned));
        let sheet = Sheet { columns: ["a", "b", "c", "d"].map(str::to_owned).into(), rows: vec![row.into()] };
        assert_eq!(sheet.to_csv(), "a,b,c,d\n,\"\",\"a,\"\"b\"\"\r\nc\",\"\"\"\"\n");
        assert_eq!(Sheet::from_csv(&sheet.to_csv()), sheet);
    }
}
