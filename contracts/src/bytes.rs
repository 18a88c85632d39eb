//! Converts text to bytes, exactly or not at all.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;

use crate::ConversionError;

/// The encoding in which a column's bytes are written as text. After `\x`, which is how PostgreSQL
/// writes them, they are always hexadecimal.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum BytesEncoding {
    /// The contract names no encoding. Text is read as Base64, but is refused if it could as well
    /// be hexadecimal.
    #[default]
    Unstated,
    Base64,
    Hex,
}

impl BytesEncoding {
    pub fn decode(self, text: &str) -> Result<Vec<u8>, ConversionError> {
        let hex_digits = text
            .strip_prefix("\\x")
            .or(text.strip_prefix("0x"))
            .unwrap_or(text);
        let as_hex = hex::decode(hex_digits);
        if self == Self::Hex || text.starts_with("\\x") {
            return as_hex.map_err(|_| "is not hexadecimal".into());
        }
        if self == Self::Unstated && as_hex.is_ok() && !text.is_empty() {
            return Err(
                "looks like hexadecimal: give the column `format: hex`, or `format: byte` for \
                 Base64"
                    .into(),
            );
        }
        BASE64.decode(text).map_err(|_| "is not Base64".into())
    }
}

/// Writes bytes as Base64.
pub fn encode(bytes: &[u8]) -> String {
    BASE64.encode(bytes)
}
