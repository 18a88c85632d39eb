//! Checks text against the named formats of a string, such as `email` and `uuid`.

use std::net::{Ipv4Addr, Ipv6Addr};

use icelock_base::word_enum;

use crate::time::{IsoKind, iso_kind};

word_enum! {
    /// The `format`s of a string that ODCS names, and those for time that datacontract-cli takes
    /// over from JSON Schema.
    StringFormat {
        Email = "email",
        Uuid = "uuid",
        Uri = "uri",
        Hostname = "hostname",
        Ipv4 = "ipv4",
        Ipv6 = "ipv6",
        Date = "date",
        /// A date and time with or without a zone, since the importers write this format for both.
        DateTime = "date-time",
        Time = "time",
        /// Bytes in Base64.
        Byte = "byte",
        /// `binary` and `password` are advice to a user interface, and admit any text.
        Binary = "binary",
        Password = "password",
    }
}

impl StringFormat {
    /// Returns whether the text is in this format.
    pub fn admits(self, text: &str) -> bool {
        match self {
            Self::Email => is_email(text),
            Self::Uuid => is_uuid(text),
            Self::Uri => is_uri(text),
            Self::Hostname => is_hostname(text),
            Self::Date => iso_kind(text) == Some(IsoKind::Date),
            Self::DateTime => iso_kind(text) == Some(IsoKind::DateTime),
            Self::Time => iso_kind(text) == Some(IsoKind::Time),
            Self::Ipv4 => text.parse::<Ipv4Addr>().is_ok(),
            Self::Ipv6 => text.parse::<Ipv6Addr>().is_ok(),
            Self::Byte => is_base64(text),
            Self::Binary | Self::Password => true,
        }
    }
}

fn is_email(text: &str) -> bool {
    let Some((local, host)) = text.rsplit_once('@') else {
        return false;
    };
    local.len() <= 64
        && local
            .split('.')
            .all(|atom| is_alphanumeric_or(atom, "!#$%&'*+-/=?^_`{|}~"))
        && is_hostname(host)
}

fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
}

fn is_uri(text: &str) -> bool {
    let Some((scheme, rest)) = text.split_once(':') else {
        return false;
    };
    let starts_with_hex_pair = |after: &str| {
        after
            .get(..2)
            .is_some_and(|hex| hex.chars().all(|c| c.is_ascii_hexdigit()))
    };
    scheme.starts_with(|c: char| c.is_ascii_alphabetic())
        && is_alphanumeric_or(scheme, "+-.")
        && is_alphanumeric_or(rest, "-._~:/?#[]@!$&'()*+,;=%")
        && rest.split('%').skip(1).all(starts_with_hex_pair)
}

fn is_hostname(text: &str) -> bool {
    let is_label = |label: &str| {
        label.len() <= 63
            && is_alphanumeric_or(label, "-")
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    text.len() <= 253 && text.split('.').all(is_label)
}

fn is_base64(text: &str) -> bool {
    let unpadded = text
        .strip_suffix("==")
        .or(text.strip_suffix('='))
        .unwrap_or(text);
    text.len().is_multiple_of(4) && (text.is_empty() || is_alphanumeric_or(unpadded, "+/"))
}

/// Returns whether the text is not empty and has only ASCII letters, digits and the characters in
/// `punctuation`.
fn is_alphanumeric_or(text: &str, punctuation: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
