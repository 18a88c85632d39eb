//! Limits the number of values in a piece of JSON. A value of two bytes in a file takes up to a
//! hundred in memory, so values are counted before they are parsed.

use icelock_base::{Check, Finding, text};

/// The most values that one record or one cell may have. Keys and nested values count too.
pub const MAX_VALUES: usize = 4_000_000;
/// The misfit of a cell with more values, which is reported as [`too_many_values`].
pub const TOO_MANY_VALUES: &str = "has too many values";

/// Returns whether `json` has more than [`MAX_VALUES`] values. It cannot have more values than
/// bytes.
#[inline]
pub fn has_too_many_values(json: &[u8]) -> bool {
    json.len() > MAX_VALUES && count_values(json) > MAX_VALUES
}

/// Returns the finding for a record with more than [`MAX_VALUES`] values.
pub fn too_many_values() -> Finding {
    Finding::error(
        Check::Limit,
        format!(
            "this record has more than {}",
            text::counted(MAX_VALUES, "value")
        ),
    )
    .hint("spread them over several rows, or send them as bytes")
}

/// Counts values and keys, each of which follows a comma, a colon, or an opening bracket or brace.
fn count_values(json: &[u8]) -> usize {
    let mut count = 0;
    let mut is_in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => {
                // The escaped byte is skipped, because it may be a quote.
                bytes.next();
            }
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
