//! Text to bytes, exactly or not at all.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;

use crate::Misfit;

/// How a column's bytes are written as text. After `\x`, as PostgreSQL writes them, they are always hexadecimal.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum BytesText {
    /// Base64, unless it could as well be hexadecimal.
    #[default]
    Unstated,
    Base64,
    Hex,
}

impl BytesText {
    pub fn decode(self, text: &str) -> Result<Vec<u8>, Misfit> {
        let as_hex = hex::decode(text.strip_prefix("\\x").or(text.strip_prefix("0x")).unwrap_or(text));
        match (self, as_hex) {
            (written, bytes) if written == Self::Hex || text.starts_with("\\x") => {
                bytes.map_err(|_| "is not hexadecimal".into())
            }
            (Self::Unstated, Ok(_)) if !text.is_empty() => {
                Err("looks like hexadecimal: give the column `format: hex`, or `format: byte` for Base64".into())
            }
            _ => BASE64.decode(text).map_err(|_| "is not Base64".into()),
        }
    }
}

pub fn encode(bytes: &[u8]) -> String {
    BASE64.encode(bytes)
}
