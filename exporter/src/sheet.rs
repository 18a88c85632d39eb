use serde::Serialize;

/// The rows of a release. `None` is an empty field; the empty string is written `""`.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Sheet {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Option<String>>>,
}

impl Sheet {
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
