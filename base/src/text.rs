//! Small pieces of wording that messages share.

use std::fmt::Display;

/// Defines an enum whose variants are each written as one word, which is the same in JSON, the
/// database and messages.
///
/// The enum gets `ALL`, `as_str`, `Display`, `FromStr`, serde's traits and a JSON schema.
#[macro_export]
macro_rules! word_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal),+ $(,)? }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name { $($(#[$doc])* #[serde(rename = $word)] $variant),+ }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word),+ }
            }
        }

        impl $crate::schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut $crate::schemars::SchemaGenerator) -> $crate::schemars::Schema {
                $crate::schemars::json_schema!({ "type": "string", "enum": [$($word),+] })
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                Self::ALL.iter().copied().find(|known| known.as_str() == text).ok_or_else(|| {
                    $crate::Error::invalid(format!("{text:?} is not one of {}", $crate::text::list(Self::ALL)))
                })
            }
        }
    };
}

/// Writes a number with commas between its thousands: `27004` becomes `27,004`.
pub fn thousands(number: u64) -> String {
    let digits = number.to_string();
    let mut grouped = String::new();
    for (position, digit) in digits.chars().enumerate() {
        if position > 0 && (digits.len() - position).is_multiple_of(3) {
            grouped.push(',');
        }
        grouped.push(digit);
    }
    grouped
}

/// Writes a number with its noun, in the plural where needed: `1 row`, `2 rows`, `2 deliveries`.
pub fn counted<N: TryInto<u64>>(number: N, noun: &str) -> String {
    let number: u64 = number.try_into().unwrap_or(u64::MAX);
    if number == 1 {
        return format!("1 {noun}");
    }
    match noun.strip_suffix("ry") {
        Some(stem) => format!("{} {stem}ries", thousands(number)),
        None => format!("{} {noun}s", thousands(number)),
    }
}

/// Joins items with commas.
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

/// Writes a value, or nothing if there is none.
pub fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Writes a percentage with one decimal. It never rounds to 0% or 100%, so those always mean none
/// and all.
pub fn percent(share: f64) -> String {
    match share {
        0.0 | 100.0 => format!("{share}%"),
        ..0.1 => "<0.1%".to_owned(),
        99.9.. => ">99.9%".to_owned(),
        _ => format!("{share:.1}%"),
    }
}

/// Writes a time in UTC, to the second.
pub fn time(time: chrono::DateTime<chrono::Utc>) -> String {
    time.format("%Y-%m-%d %H:%M:%SZ").to_string()
}

/// Returns the known word that `typed` was most likely meant to be, if any is similar enough.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const SIMILARITY_THRESHOLD: f64 = 0.78;

    let typed = typed.to_lowercase();
    let scored = known
        .into_iter()
        .map(|word| (strsim::jaro_winkler(&typed, &word.to_lowercase()), word));
    let similar = scored.filter(|(similarity, _)| *similarity > SIMILARITY_THRESHOLD);
    let (_, most_similar) = similar.max_by(|(a, _), (b, _)| a.total_cmp(b))?;
    Some(most_similar)
}

/// Writes a hint for a word that is not among `known`.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    match nearest(typed, known.iter().copied()) {
        Some(word) => format!("did you mean `{word}`?"),
        None if known.is_empty() => "none is declared".to_owned(),
        None => format!("choose from: {}", list(known)),
    }
}

/// Cuts a text that came from outside to a length that suits a message.
pub fn clipped(text: &str) -> String {
    const MAX_CHARS: usize = 80;

    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// Escapes the characters with which a file name or a cell could move the cursor or reorder a line.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        // The ranges hold Unicode's line and paragraph separators, and its controls for the
        // direction of text.
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Does what [`printable`] does, but keeps line feeds.
pub fn printable_lines(text: &str) -> String {
    Vec::from_iter(text.split('\n').map(printable)).join("\n")
}

/// Returns whether a name is safe to use in a file name, a manifest header and a signed statement.
pub fn is_plain_name(name: &str) -> bool {
    name.len() <= 100
        && name.starts_with(|c: char| c.is_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_alphanumeric() || "_-.@".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_read_naturally() {
        assert_eq!(counted(1, "row"), "1 row");
        assert_eq!(counted(1_234_567, "row"), "1,234,567 rows");
        assert_eq!(counted(0, "entry"), "0 entries");
    }

    #[test]
    fn terminal_controls_are_spelt_out() {
        assert_eq!(
            printable("a\u{1b}[2J\nb\u{202e}é"),
            "a\\u{1b}[2J\\nb\\u{202e}é"
        );
    }
}
