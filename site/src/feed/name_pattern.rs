//! A feed's `match`: a pattern for the names of its files.

use std::fmt;
use std::str::FromStr;

use chrono::NaiveDate;
use icelock_base::{Context, Error, Result};
use regex::{Regex, RegexBuilder};

/// The placeholders, each with what it matches.
const PLACEHOLDERS: [(&str, &str); 2] = [
    ("{sequence}", "(?<sequence>[0-9]{1,15})"),
    ("{date}", "(?<date>[0-9]{4}[-_]?[0-9]{2}[-_]?[0-9]{2})"),
];

/// A pattern such as `orders_{sequence}.csv` or `orders_*`. Case does not matter.
#[derive(Debug, Clone)]
pub struct NamePattern {
    written: String,
    regex: Regex,
}

/// What a pattern takes from a name.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct NameFacts {
    pub sequence: Option<u64>,
    pub date: Option<NaiveDate>,
}

impl NamePattern {
    /// Returns `None` unless the name fits. `path` is relative to the inbox, and its folders count
    /// only if the pattern has a `/`.
    pub fn read(&self, path: &str) -> Option<NameFacts> {
        let name = match path.rsplit_once('/') {
            Some((_, name)) if !self.written.contains('/') => name,
            _ => path,
        };
        let captures = self.regex.captures(name)?;
        let mut facts = NameFacts::default();
        if let Some(digits) = captures.name("sequence") {
            facts.sequence = Some(digits.as_str().parse().ok()?);
        }
        if let Some(date) = captures.name("date") {
            let digits = date.as_str().replace(['-', '_'], "");
            facts.date = Some(NaiveDate::parse_from_str(&digits, "%Y%m%d").ok()?);
        }
        Some(facts)
    }
}

impl FromStr for NamePattern {
    type Err = Error;

    fn from_str(written: &str) -> Result<Self> {
        let mut expression = String::from("^");
        let mut rest = written;
        while let Some(character) = rest.chars().next() {
            let placeholder = PLACEHOLDERS.iter().find(|(name, _)| rest.starts_with(name));
            if let Some((name, group)) = placeholder
                && !expression.contains(group)
            {
                expression += group;
                rest = &rest[name.len()..];
                continue;
            }
            match character {
                // A star takes as little as it can, so that it leaves a number all its digits.
                '*' => expression += "[^/]*?",
                '?' => expression += "[^/]",
                '{' | '}' | '[' | ']' => {
                    return Err(
                        Error::invalid(format!("{written:?} is not a pattern for names")).hint(
                            "use `*` and `?`, and each of `{sequence}` and `{date}` at most once",
                        ),
                    );
                }
                _ => expression += &regex::escape(&character.to_string()),
            }
            rest = &rest[character.len_utf8()..];
        }
        let regex = RegexBuilder::new(&(expression + "$"))
            .case_insensitive(true)
            .build();
        Ok(Self {
            written: written.to_owned(),
            regex: regex.or_invalid("the pattern is too long")?,
        })
    }
}

impl PartialEq for NamePattern {
    fn eq(&self, other: &Self) -> bool {
        self.written == other.written
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pattern: &str, name: &str) -> Option<NameFacts> {
        pattern.parse::<NamePattern>().unwrap().read(name)
    }

    #[test]
    fn a_pattern_takes_the_whole_number_and_a_real_date() {
        let facts = read("*{sequence}.csv", "in/ORDERS_0041.CSV").unwrap();
        assert_eq!(facts.sequence, Some(41));
        let facts = read("o_{date}_{sequence}.*", "o_2026-03-01_7.csv").unwrap();
        assert_eq!(facts.date, NaiveDate::from_ymd_opt(2026, 3, 1));
        assert_eq!(facts.sequence, Some(7));
        assert_eq!(read("o_{date}.csv", "o_20260231.csv"), None);
    }

    #[test]
    fn a_pattern_fits_the_whole_name_and_folders_only_if_it_has_them() {
        assert!(read("orders_*", "old_orders_1.csv").is_none());
        assert!(read("a.csv", "axcsv").is_none());
        assert!(read("acme/*.csv", "acme/a.csv").is_some());
        assert!(read("acme/*.csv", "other/a.csv").is_none());
        assert!("o_{number}".parse::<NamePattern>().is_err());
        assert!("{date}{date}".parse::<NamePattern>().is_err());
    }
}
