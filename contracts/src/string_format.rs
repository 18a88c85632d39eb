use std::net::{Ipv4Addr, Ipv6Addr};

use icelock_trust::word_enum;

use crate::time::is_iso;

word_enum! {
    /// The `format`s of a string that ODCS names, and those for time that datacontract-cli takes over from JSON Schema.
    StringFormat {
        Email = "email",
        Uuid = "uuid",
        Uri = "uri",
        Hostname = "hostname",
        Ipv4 = "ipv4",
        Ipv6 = "ipv6",
        Date = "date",
        /// With or without a zone, since the importers write it for both.
        DateTime = "date-time",
        Time = "time",
        /// Base64.
        Byte = "byte",
        /// These two are advice to a user interface, and admit any text.
        Binary = "binary",
        Password = "password",
    }
}

impl StringFormat {
    pub fn admits(self, text: &str) -> bool {
        let made_of = |text: &str, marks: &str| {
            !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        match self {
            Self::Email => text.rsplit_once('@').is_some_and(|(local, host)| {
                local.len() <= 64
                    && local.split('.').all(|atom| made_of(atom, "!#$%&'*+-/=?^_`{|}~"))
                    && Self::Hostname.admits(host)
            }),
            Self::Uuid => {
                text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
                    && text.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
            }
            Self::Uri => text.split_once(':').is_some_and(|(scheme, rest)| {
                let is_escape =
                    |after: &str| after.get(..2).is_some_and(|hex| hex.chars().all(|c| c.is_ascii_hexdigit()));
                scheme.starts_with(|c: char| c.is_ascii_alphabetic())
                    && made_of(scheme, "+-.")
                    && made_of(rest, "-._~:/?#[]@!$&'()*+,;=%")
                    && rest.split('%').skip(1).all(is_escape)
            }),
            Self::Hostname => {
                let is_label = |label: &str| {
                    label.len() <= 63 && made_of(label, "-") && !label.starts_with('-') && !label.ends_with('-')
                };
                text.len() <= 253 && text.split('.').all(is_label)
            }
            Self::Date => is_iso(text, true, false),
            Self::DateTime => is_iso(text, true, true),
            Self::Time => is_iso(text, false, true),
            Self::Ipv4 => text.parse::<Ipv4Addr>().is_ok(),
            Self::Ipv6 => text.parse::<Ipv6Addr>().is_ok(),
            Self::Byte => {
                let unpadded = text.strip_suffix("==").or(text.strip_suffix('=')).unwrap_or(text);
                text.len().is_multiple_of(4) && (text.is_empty() || made_of(unpadded, "+/"))
            }
            Self::Binary | Self::Password => true,
        }
    }
}
