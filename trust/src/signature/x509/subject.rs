//! A certificate's subject, in a form in which the ways of writing it can be compared.

use std::fmt;

use icelock_base::{Error, Result};
use x509_cert::name::Name;

/// The attributes of a subject, sorted, because tools print them in opposite orders.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Subject(Vec<(String, String)>);

impl Subject {
    /// Parses `CN=Data,O=Partner`, `O = Partner, CN = Data` or `/O=Partner/CN=Data`.
    pub fn parse(written: &str) -> Result<Self> {
        let text = written.trim().trim_start_matches("subject=").trim();
        let parts = match text.strip_prefix('/') {
            Some(rest) => split(rest, '/'),
            None => split(text, ','),
        };
        Self::from_parts(parts).ok_or_else(|| {
            Error::invalid(format!("{written:?} is not a subject")).hint(
                "write the whole subject as `openssl x509 -noout -subject -nameopt \
                 RFC2253,-esc_msb` prints it, like \"CN=Data,O=Partner\"",
            )
        })
    }

    pub fn of(name: &Name) -> Self {
        // An attribute's own text has its commas escaped, so it stays in one piece.
        let parts = name
            .iter()
            .flat_map(|attribute| split(&attribute.to_string(), ','));
        Self::from_parts(parts.collect()).unwrap_or(Self(Vec::new()))
    }

    fn from_parts(parts: Vec<String>) -> Option<Self> {
        let mut attributes = Vec::new();
        for part in parts {
            let (key, value) = part.split_once('=')?;
            let key = match key.trim().to_uppercase().as_str() {
                "E" | "EMAILADDRESS" => "EMAIL".to_owned(),
                "S" => "ST".to_owned(),
                other => other.to_owned(),
            };
            attributes.push((key, value.trim().to_owned()));
        }
        attributes.sort();
        Some(Self(attributes))
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let escape = |value: &str| {
            value
                .replace('\\', "\\\\")
                .replace(',', "\\,")
                .replace('"', "\\\"")
        };
        let parts = self
            .0
            .iter()
            .map(|(key, value)| format!("{key}={}", escape(value)));
        f.write_str(&Vec::from_iter(parts).join(","))
    }
}

/// Splits at each separator that is neither escaped nor in quotes, and removes escapes and quotes.
fn split(text: &str, separator: char) -> Vec<String> {
    let mut parts = Vec::new();
    let mut part = String::new();
    let mut is_quoted = false;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => part.extend(characters.next()),
            '"' => is_quoted = !is_quoted,
            _ if character == separator && !is_quoted => parts.push(std::mem::take(&mut part)),
            _ => part.push(character),
        }
    }
    parts.push(part);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_writing_a_subject_means_the_same() {
        let name: Name = r"CN=Data,O=Smith\, Ltd,C=GB".parse().unwrap();
        for written in [
            r"CN=Data,O=Smith\, Ltd,C=GB",
            r#"subject=C = GB, O = "Smith, Ltd", CN = Data"#,
            "/C=GB/O=Smith, Ltd/CN=Data",
        ] {
            assert_eq!(
                Subject::parse(written).unwrap(),
                Subject::of(&name),
                "{written}"
            );
        }
        assert_ne!(Subject::parse("CN=Data").unwrap(), Subject::of(&name));
        assert!(Subject::parse("Data").is_err());
    }

    #[test]
    fn one_attribute_cannot_pose_as_two() {
        let name: Name = r"CN=Data\,O=Partner".parse().unwrap();
        assert_ne!(
            Subject::parse("CN=Data,O=Partner").unwrap(),
            Subject::of(&name)
        );
    }
}
