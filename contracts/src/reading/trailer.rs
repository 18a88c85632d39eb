//! Patterns for the trailer, the lines after a file's rows, and the totals that such a line claims
//! about the rows.

use icelock_base::Result;
use icelock_site::yaml::Node;
use regex::Regex;

/// The form that one line of a trailer must have, such as `TOTAL {rows} {sum(amount)}`.
#[derive(Debug, Clone)]
pub struct TrailerPattern {
    pub written: String,
    /// The expression that matches the line. It has one capturing group for each claim.
    regex: Regex,
    claims: Vec<Claim>,
}

/// A figure that a trailer states about the rows before it.
#[derive(Debug, Clone)]
pub enum Claim {
    /// The number of rows, and `plus` more, because some senders count their header and trailer
    /// too.
    Rows { plus: u64 },
    /// The total of a column.
    Sum { column: String },
}

impl TrailerPattern {
    pub(super) fn parse(node: &Node) -> Result<Self> {
        Self::compile(&super::unescape_controls(node.text()?)).map_err(|problem| {
            node.error(problem).hint(
                "write the line, with {rows}, {rows+2}, {sum(COLUMN)} or {any} for what varies",
            )
        })
    }

    /// Compiles a pattern. The error says what is wrong with it.
    pub fn compile(written: &str) -> Result<Self, String> {
        let mut regex = String::from(r"^\s*");
        let mut claims = Vec::new();
        let mut rest = written.trim();
        while let Some((literal, after)) = rest.split_once('{') {
            let (placeholder, after) = after
                .split_once('}')
                .ok_or("a brace in this pattern is never closed")?;
            regex += &regex::escape(literal);

            let (placeholder, width) = split_width(placeholder);
            if width.is_none() && after.starts_with('{') {
                return Err(format!(
                    "nothing shows where {{{placeholder}}} ends: give its width, as in \
                     {{{placeholder}:6}}"
                ));
            }
            let claim = match placeholder {
                "any" => None,
                _ => Some(
                    parse_claim(placeholder)
                        .ok_or_else(|| format!("{{{placeholder}}} is not a placeholder"))?,
                ),
            };
            regex += &placeholder_regex(claim.as_ref(), width);
            claims.extend(claim);
            rest = after;
        }

        // Spreadsheets pad a short line with delimiters.
        regex += &format!(r"{}[\s,;|]*$", regex::escape(rest));
        let regex = Regex::new(&regex).map_err(|_| "this pattern is too long")?;
        Ok(Self {
            written: written.to_owned(),
            regex,
            claims,
        })
    }

    /// Returns each claim with its figure as the line writes it, or `None` if the line does not
    /// match.
    pub fn claims_of<'a>(&self, line: &'a str) -> Option<Vec<(&Claim, &'a str)>> {
        let groups = self.regex.captures(line)?;
        let figures = groups
            .iter()
            .skip(1)
            .flatten()
            .map(|figure| figure.as_str().trim());
        Some(self.claims.iter().zip(figures).collect())
    }

    /// Returns the names of the columns whose totals the pattern claims.
    pub fn summed_columns(&self) -> impl Iterator<Item = &str> {
        self.claims.iter().filter_map(|claim| match claim {
            Claim::Sum { column } => Some(column.as_str()),
            Claim::Rows { .. } => None,
        })
    }
}

/// Splits a placeholder such as `rows:6` into its name and its width, if it has one.
fn split_width(placeholder: &str) -> (&str, Option<u8>) {
    if let Some((name, width)) = placeholder.rsplit_once(':')
        && let Ok(width @ 1..) = width.parse::<u8>()
    {
        return (name, Some(width));
    }
    (placeholder, None)
}

/// Returns the regular expression for one placeholder. That of a claim captures its figure.
fn placeholder_regex(claim: Option<&Claim>, width: Option<u8>) -> String {
    match (claim, width) {
        (None, None) => ".*?".to_owned(),
        (None, Some(width)) => format!(".{{{width}}}"),
        (Some(_), Some(width)) => format!("([-+()0-9., ]{{{width}}})"),
        (Some(Claim::Rows { .. }), None) => r#" *"?([0-9]+(?:[,.' ][0-9]{3})*)"? *"#.to_owned(),
        (Some(Claim::Sum { .. }), None) => {
            r#" *"?([-+(]?[0-9.,'\u{a0}\u{202f} ]*[0-9][-+)]?)"? *"#.to_owned()
        }
    }
}

/// Reads `sum(COLUMN)`, `rows` or `rows+N`.
fn parse_claim(placeholder: &str) -> Option<Claim> {
    if let Some(column) = placeholder.strip_prefix("sum(") {
        return Some(Claim::Sum {
            column: column.strip_suffix(')')?.to_owned(),
        });
    }
    let plus: u16 = match placeholder.strip_prefix("rows")? {
        "" => 0,
        more => more.strip_prefix('+')?.parse().ok()?,
    };
    Some(Claim::Rows { plus: plus.into() })
}
