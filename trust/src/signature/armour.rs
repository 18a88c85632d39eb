//! Keys and signatures as text, which editors and mail programs change in ways that mean nothing.

use std::borrow::Cow;

/// Returns a text file without its byte order mark and the blanks that end its lines. A binary
/// file is returned as it is.
pub(super) fn tidied(file: &[u8]) -> Cow<'_, [u8]> {
    let Ok(text) = str::from_utf8(file) else {
        return Cow::Borrowed(file);
    };
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let lines = text.lines().flat_map(|line| [line.trim_end(), "\n"]);
    Cow::Owned(lines.collect::<String>().into_bytes())
}
