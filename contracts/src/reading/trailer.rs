//! What a line after the rows must look like, and what it claims about them.

use icelock_site::yaml::Node;
use icelock_trust::Result;
use regex::Regex;

#[derive(Debug, Clone)]
pub struct TrailerPattern {
    pub written: String,
    /// It has one group for each claim.
    regex: Regex,
    claims: Vec<Claim>,
}

#[derive(Debug, Clone)]
pub enum Claim {
    /// Some senders count their header and trailer too.
    Rows {
        plus: u64,
    },
    Sum {
        column: String,
    },
}

impl TrailerPattern {
    pub(super) fn parse(node: &Node) -> Result<Self> {
        Self::of(&super::with_controls(node.text()?)).map_err(|problem| {
            node.error(problem).hint("write the line, with {rows}, {rows+2}, {sum(COLUMN)} or {any} for what varies")
        })
    }

    /// The error says what is wrong with it.
    pub fn of(written: &str) -> Result<Self, String> {
        let mut regex = String::from(r"^\s*");
        let mut claims = Vec::new();
        let mut rest = written.trim();
        while let Some((literal, after)) = rest.split_once('{') {
            let (placeholder, after) = after.split_once('}').ok_or("a brace in this pattern is never closed")?;
            regex += &regex::escape(literal);
            let (placeholder, width) =
                match placeholder.rsplit_once(':').map(|(name, width)| (name, width.parse::<u8>())) {
                    Some((name, Ok(width @ 1..))) => (name, Some(width)),
                    _ => (placeholder, None),
                };
            if width.is_none() && after.starts_with('{') {
                return Err(format!(
                    "nothing shows where {{{placeholder}}} ends: give its width, as in {{{placeholder}:6}}"
                ));
            }
            let claim = match placeholder {
                "any" => None,
                _ => Some(claim(placeholder).ok_or_else(|| format!("{{{placeholder}}} is not a placeholder"))?),
            };
            regex += &match (&claim, width) {
                (None, None) => ".*?".to_owned(),
                (None, Some(width)) => format!(".{{{width}}}"),
                (Some(_), Some(width)) => format!("([-+()0-9., ]{{{width}}})"),
                (Some(Claim::Rows { .. }), None) => r#" *"?([0-9]+(?:[,.' ][0-9]{3})*)"? *"#.to_owned(),
                (Some(Claim::Sum { .. }), None) => r#" *"?([-+(]?[0-9.,'\u{a0}\u{202f} ]*[0-9][-+)]?)"? *"#.to_owned(),
            };
            claims.extend(claim);
            rest = after;
        }
        // Spreadsheets pad a short line with delimiters.
        regex += &format!(r"{}[\s,;|]*$", regex::escape(rest));
        let regex = Regex::new(&regex).map_err(|_| "this pattern is too long")?;
        Ok(Self { written: written.to_owned(), regex, claims })
    }

    /// Each claim, with its figure as the line writes it. `None` if the line is another.
    pub fn claims_of<'a>(&self, line: &'a str) -> Option<Vec<(&Claim, &'a str)>> {
        let groups = self.regex.captures(line)?;
        let figures = groups.iter().skip(1).flatten().map(|figure| figure.as_str().trim());
        Some(self.claims.iter().zip(figures).collect())
    }

    /// The names of the columns whose totals it claims.
    pub fn summed(&self) -> impl Iterator<Item = &str> {
        self.claims.iter().filter_map(|claim| match claim {
            Claim::Sum { column } => Some(column.as_str()),
            Claim::Rows { .. } => None,
        })
    }
}

fn claim(placeholder: &str) -> Option<Claim> {
    if let Some(column) = placeholder.strip_prefix("sum(") {
        return Some(Claim::Sum { column: column.strip_suffix(')')?.to_owned() });
    }
    let plus: u16 = match placeholder.strip_prefix("rows")? {
        "" => 0,
        more => more.strip_prefix('+')?.parse().ok()?,
    };
    Some(Claim::Rows { plus: plus.into() })
}
