//! A value of two bytes in JSON takes up to a hundred in memory, so values are counted before they are parsed.

use icelock_trust::{Check, Finding, text};

/// In one record or one cell, counting keys and what is nested.
pub const MOST_VALUES: usize = 4_000_000;
/// The misfit of a cell with more, which is reported as [`too_many_values`].
pub const TOO_MANY_VALUES: &str = "has too many values";

#[inline]
pub fn has_too_many_values(json: &[u8]) -> bool {
    json.len() > MOST_VALUES && count_values(json) > MOST_VALUES
}

pub fn too_many_values() -> Finding {
    Finding::error(Check::Limit, format!("this record has more than {}", text::counted(MOST_VALUES, "value")))
        .hint("spread them over several rows, or send them as bytes")
}

/// Each value and each key follows one of four marks.
fn count_values(json: &[u8]) -> usize {
    let mut count = 0;
    let mut is_in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b',' | b':' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

#[cfg(test)]
mod tests {
    #[test]
    fn marks_inside_strings_are_no_values() {
        assert_eq!(super::count_values(br#"{"a,\":": [1, "[{"]}"#), 4);
    }
}
