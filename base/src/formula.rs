//! Escapes values in a CSV file so that a spreadsheet does not run them as formulas, in a way that
//! a reader can undo.

/// The value of a manifest's `Escaping` header.
pub const SCHEME: &str = "apostrophe";
/// The instructions for someone who reads such a file without icelock.
pub const HOW_TO_UNDO: &str = "\
    Where a value begins with one or more apostrophes, then any spaces, and then one of = + - @, \
    a tab or a line break, remove its first apostrophe.";

/// Puts an apostrophe before a formula, and one more before text that already looks like an escaped
/// formula. A negative number is left as it is.
pub fn escape(value: &mut String) {
    let is_number = value.starts_with('-') && value.parse::<f64>().is_ok_and(f64::is_finite);
    if !is_number && is_formula_after_apostrophes(value) {
        value.insert(0, '\'');
    }
}

/// Undoes [`escape`].
pub fn unescape(value: &str) -> &str {
    match value.strip_prefix('\'') {
        Some(rest) if is_formula_after_apostrophes(rest) => rest,
        _ => value,
    }
}

fn is_formula_after_apostrophes(value: &str) -> bool {
    value
        .trim_start_matches('\'')
        .trim_start_matches(' ')
        .starts_with(['=', '+', '-', '@', '\t', '\r', '\n'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_comes_back_as_it_was() {
        let pairs = [
            ("+44", "'+44"),
            ("'+44", "''+44"),
            ("-5", "-5"),
            ("'-5", "''-5"),
            ("-5 to 0", "'-5 to 0"),
            (" =1", "' =1"),
            ("' =1", "'' =1"),
            (" '=1", " '=1"),
            ("'s-Hertogenbosch", "'s-Hertogenbosch"),
            ("'", "'"),
            ("", ""),
        ];
        for (value, written) in pairs {
            let mut escaped = value.to_owned();
            escape(&mut escaped);
            assert_eq!(escaped, written);
            assert_eq!(unescape(written), value);
        }
    }
}
