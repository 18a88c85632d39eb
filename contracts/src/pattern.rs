use std::fmt;
use std::sync::Arc;

/// A regular expression with ECMA-262's meaning, as ODCS prescribes. It may match anywhere in a value.
#[derive(Debug, Clone)]
pub struct Pattern {
    written: String,
    engine: Engine,
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.written == other.written
    }
}

#[derive(Debug, Clone)]
enum Engine {
    /// Linear in the value's length, and used wherever the two dialects agree.
    Fast(regex::Regex),
    Backtracking(Arc<regress::Regex>),
}

impl Pattern {
    pub fn parse(written: &str) -> Result<Self, String> {
        let reference = regress::Regex::with_flags(written, "u").or_else(|_| regress::Regex::new(written));
        let reference = reference.map_err(|error| error.to_string())?;
        let engine = match in_rust_dialect(written).and_then(|translated| regex::Regex::new(&translated).ok()) {
            Some(fast) => Engine::Fast(fast),
            None => Engine::Backtracking(Arc::new(reference)),
        };
        Ok(Self { written: written.to_owned(), engine })
    }

    pub fn matches(&self, text: &str) -> bool {
        match &self.engine {
            Engine::Fast(regex) => regex.is_match(text),
            Engine::Backtracking(regex) => regex.find(text).is_some(),
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

/// `None` for any construct whose meaning differs between the dialects and that we do not translate.
fn in_rust_dialect(written: &str) -> Option<String> {
    const SPACE: &str = r"\t-\r \u{a0}\u{1680}\u{2000}-\u{200a}\u{2028}\u{2029}\u{202f}\u{205f}\u{3000}\u{feff}";
    if ["&&", "--", "~~", "[]", "[^]"].iter().any(|set_syntax| written.contains(set_syntax)) {
        return None;
    }
    let (mut translated, mut in_class, mut chars) = (String::new(), false, written.chars());
    while let Some(c) = chars.next() {
        match c {
            '\\' => match chars.next()? {
                'd' => translated += "[0-9]",
                'D' => translated += "[^0-9]",
                'w' => translated += "[0-9A-Za-z_]",
                'W' => translated += "[^0-9A-Za-z_]",
                's' => translated += &format!("[{SPACE}]"),
                'S' => translated += &format!("[^{SPACE}]"),
                escaped if "\\.+*?()|[]{}^$-/nrt".contains(escaped) => translated.extend(['\\', escaped]),
                _ => return None,
            },
            '[' if in_class => return None,
            '.' if !in_class => translated += r"[^\n\r\u{2028}\u{2029}]",
            _ => {
                in_class = c == '[' || (in_class && c != ']');
                translated.push(c);
            }
        }
    }
    Some(translated)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_have_their_ecmascript_meaning() {
        for (pattern, text, matches) in [
            (r"^\d+$", "123", true),
            (r"^\d+$", "١٢٣", false),
            (r"^[\w.-]+$", "é", false),
            (r"^[A-Z]{3}$", "JFK\n", false),
            (r"^a.c$", "a\rc", false),
            (r"[0-9]{2}", "ab12cd", true),
            (r"^(?!000)\d{3}$", "000", false),
            (r"^(?!000)\d{3}$", "001", true),
            (r"^\p{Lu}+$", "ÄÖ", true),
        ] {
            assert_eq!(Pattern::parse(pattern).unwrap().matches(text), matches, "{pattern} on {text:?}");
        }
        assert!(Pattern::parse("(").is_err());
    }
}
