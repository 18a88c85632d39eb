//! Text to bytes, exactly or not at all.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;

use crate::Misfit;

/// Base64, or hexadecimal where the contract says so or it begins with `\x`, as PostgreSQL writes it.
pub fn decode(text: &str, is_hex: bool) -> Result<Vec<u8>, Misfit> {
    if let Some(digits) = text.strip_prefix("\\x").or(is_hex.then(|| text.strip_prefix("0x").unwrap_or(text))) {
        return hex::decode(digits).map_err(|_| "is not hexadecimal".into());
    }
    // Hexadecimal of the right length is valid Base64 too, of other bytes.
    let digits = text.strip_prefix("0x").unwrap_or(text).as_bytes();
    let is_in = |letters: &[u8]| digits.iter().all(|byte| byte.is_ascii_digit() || letters.contains(byte));
    if text.len() >= 16 && digits.iter().any(u8::is_ascii_digit) && (is_in(b"abcdef") || is_in(b"ABCDEF")) {
        return Err("looks like hexadecimal, not Base64: give the column `format: hex`".into());
    }
    BASE64.decode(text).map_err(|_| "is not Base64".into())
}

pub fn encode(bytes: &[u8]) -> String {
    BASE64.encode(bytes)
}
