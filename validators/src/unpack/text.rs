//! Text in other encodings, as UTF-8.

use std::io::Read;

use encoding_rs::{CoderResult, DecoderResult, Encoding, UTF_8, WINDOWS_1252};
use icelock_trust::Result;

use super::{Unpacked, Unpacker, refusal};
use crate::format::{first_bytes, is_litter, utf16_of};
use crate::protocol::Made;

const BLOCK: u64 = 1 << 20;
const STATE_IT: &str = "save the file as UTF-8, or state its `encoding` in the contract's customProperties";

impl Unpacker<'_> {
    /// Returns whether the file was in another encoding. One that is in none that we can tell is left to its reader,
    /// which names the first bad line.
    pub(super) fn transcode(&mut self) -> Unpacked<bool> {
        let file = self.item().file.clone();
        let (start, is_data) = (first_bytes(&file)?, file.holds_rows && !is_litter(&file.name));
        let encoding = match (utf16_of(&start), self.contract.reading.encoding) {
            (Some(utf16), _) => utf16,
            _ if start.starts_with(b"\xef\xbb\xbf") || !is_data => return Ok(false),
            (None, Some(stated)) => stated,
            (None, None) if !self.is_ascii && looks_western(fs_err::File::open(&file.path)?)? => {
                self.warn("the file is not UTF-8, and was read as Windows-1252".into(), STATE_IT);
                WINDOWS_1252
            }
            (None, None) => UTF_8,
        };
        if encoding == UTF_8 {
            return Ok(false);
        }
        self.begin(file.name, file.holds_rows, Made::Decoded(encoding.name().to_owned()))?;
        self.decode(encoding, is_data, fs_err::File::open(&file.path)?).map(|()| true)
    }

    /// What is only scanned may be a binary file that merely begins like text, so there bad bytes are replaced.
    fn decode(&mut self, encoding: &'static Encoding, is_data: bool, mut source: impl Read) -> Unpacked {
        let (mut decoder, mut line) = (encoding.new_decoder_with_bom_removal(), 1);
        loop {
            let mut bytes = Vec::new();
            let is_last = (source.by_ref().take(BLOCK).read_to_end(&mut bytes)? as u64) < BLOCK;
            let mut text = String::with_capacity(bytes.len() * 3 + 16);
            let is_sound = if is_data {
                decoder.decode_to_string_without_replacement(&bytes, &mut text, is_last).0 == DecoderResult::InputEmpty
            } else {
                decoder.decode_to_string(&bytes, &mut text, is_last).0 == CoderResult::InputEmpty
            };
            line += text.matches('\n').count();
            if !is_sound {
                return Err(refusal(format!("line {line} is not {} text", encoding.name()), STATE_IT));
            }
            self.write(text.as_bytes())?;
            if is_last {
                return Ok(());
            }
        }
    }
}

/// Whether a file is not UTF-8 but could well be Windows-1252: it has no byte that Windows-1252 lacks, its accents stand
/// among plain letters (Cyrillic or Japanese text has long runs of high bytes), and what is valid UTF-8 in it is so by
/// chance, as `ß“` is. A Latin letter or a dash in UTF-8 is no chance: such a file is mixed.
fn looks_western(mut source: impl Read) -> Result<bool> {
    let (mut bytes, mut high, mut in_runs, mut run, mut valid) = (Vec::new(), 0_u64, 0_u64, 0_u64, 0_u64);
    loop {
        let is_last = (source.by_ref().take(BLOCK).read_to_end(&mut bytes)? as u64) < BLOCK;
        // A character may be cut by the end of the block, so high bytes there wait for the next.
        let waiting = if is_last { 0 } else { bytes.iter().rev().take(8).take_while(|byte| !byte.is_ascii()).count() };
        let block = &bytes[..bytes.len() - waiting];
        if !block.is_ascii() {
            for c in block.utf8_chunks().flat_map(|chunk| chunk.valid().chars()).filter(|c| !c.is_ascii()) {
                if matches!(c, '\u{a0}'..='\u{17f}' | '\u{2000}'..='\u{20ff}') {
                    return Ok(false);
                }
                valid += c.len_utf8() as u64;
            }
            if block.iter().any(|byte| b"\x81\x8d\x8f\x90\x9d".contains(byte)) {
                return Ok(false);
            }
            for byte in block {
                run = if byte.is_ascii() { 0 } else { run + 1 };
                high += u64::from(run > 0);
                in_runs += u64::from(run > 2);
            }
        }
        if is_last {
            return Ok(high > 0 && valid * 2 <= high && in_runs * 5 < high);
        }
        bytes.drain(..bytes.len() - waiting);
    }
}
