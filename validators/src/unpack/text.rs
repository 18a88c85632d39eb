//! Transcodes text in other encodings to UTF-8.

use std::io::{self, Read};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{CoderResult, DecoderResult, Encoding, MACINTOSH, UTF_8};
use icelock_base::Result;
use quick_xml::events::Event;

use super::{UnpackResult, Unpacker, refusal};
use crate::InputFile;
use crate::format::{STATE_ENCODING, detect_utf16, first_bytes};
use crate::protocol::{Made, Purpose};

const BLOCK_BYTES: u64 = 1 << 20;
/// The character with which DOS marks the end of a file.
const CTRL_Z: u8 = 0x1a;

impl Unpacker<'_> {
    /// Sends the file as UTF-8 if it is in another encoding, and returns whether it was. A file
    /// that claims to be UTF-8 and is not is left to its reader, which names the first bad line.
    pub(super) fn transcode(&mut self) -> UnpackResult<bool> {
        let file = self.item().file.clone();
        let start = first_bytes(&file)?;
        let is_data = file.is_data();
        let declared = declared_encoding(&start);
        let encoding = match declared {
            Some(declared) => declared,
            None => self.assumed_encoding(&file, &start)?,
        };

        if encoding == UTF_8 {
            let Some(unmarked) = detect_utf16(&start) else {
                return Ok(false);
            };
            let hint = format!(
                "state `encoding: {}` in the contract's customProperties",
                unmarked.name().to_lowercase()
            );
            return Err(refusal(
                "the file looks like UTF-16 text without a byte-order mark".into(),
                &hint,
            ));
        }

        let made = Made::Decoded {
            encoding: encoding.name().to_owned(),
            is_marked: declared.is_some(),
        };
        self.begin_member(file.name, file.holds_rows, made)?;
        self.send_decoded(encoding, is_data, fs_err::File::open(&file.path)?)?;
        Ok(true)
    }

    /// Chooses the encoding of a file that does not declare one. `start` holds its first bytes.
    fn assumed_encoding(&self, file: &InputFile, start: &[u8]) -> Result<&'static Encoding> {
        if !file.is_data() {
            return Ok(detect_utf16(start).unwrap_or(UTF_8));
        }
        if let Some(stated) = self.contract.reading.encoding {
            return Ok(stated);
        }
        if self.job.purpose != Purpose::Draft {
            return Ok(UTF_8);
        }
        match detect_utf16(start) {
            Some(utf16) => Ok(utf16),
            None => guess_encoding(file),
        }
    }

    /// Sends `source` as UTF-8. Bad bytes refuse a file of data. A file that is only scanned may be
    /// binary and merely begin like text, so its bad bytes are replaced.
    fn send_decoded(
        &mut self,
        encoding: &'static Encoding,
        is_data: bool,
        mut source: impl Read,
    ) -> UnpackResult {
        let mut decoder = encoding.new_decoder_with_bom_removal();
        let mut line = 1;
        let mut needs_utf_8_check = is_data && encoding.is_ascii_compatible();
        loop {
            let (mut bytes, is_last) = read_block(&mut source)?;
            // DOS's Ctrl-Z is one byte, even after UTF-16.
            if is_last && bytes.len() % 2 == 1 {
                bytes.pop_if(|last| *last == CTRL_Z);
            }

            // The first block that has more than ASCII shows whether the file might really be
            // UTF-8.
            if needs_utf_8_check && !bytes.is_ascii() {
                needs_utf_8_check = false;
                if is_utf_8(&bytes) {
                    self.warn_of_valid_utf_8(encoding);
                }
            }

            let mut text = String::with_capacity(bytes.len() * 3 + 16);
            let is_decoded = if is_data {
                decoder
                    .decode_to_string_without_replacement(&bytes, &mut text, is_last)
                    .0
                    == DecoderResult::InputEmpty
            } else {
                decoder.decode_to_string(&bytes, &mut text, is_last).0 == CoderResult::InputEmpty
            };
            line += text.matches('\n').count();
            if !is_decoded {
                return Err(refusal(
                    format!("line {line} is not {} text", encoding.name()),
                    STATE_ENCODING,
                ));
            }

            self.send_bytes(text.as_bytes())?;
            if is_last {
                return Ok(());
            }
        }
    }

    fn warn_of_valid_utf_8(&mut self, encoding: &'static Encoding) {
        let problem = format!(
            "the file was read as {}, as the contract states, and is valid UTF-8 too",
            encoding.name()
        );
        self.warn(
            problem,
            "if its accents are garbled, reject it, and correct the contract's `encoding`",
        );
    }
}

/// Returns the next block of `source`, and whether it is the last.
fn read_block(source: &mut impl Read) -> io::Result<(Vec<u8>, bool)> {
    let mut bytes = Vec::new();
    source.take(BLOCK_BYTES).read_to_end(&mut bytes)?;
    let is_last = (bytes.len() as u64) < BLOCK_BYTES;
    Ok((bytes, is_last))
}

/// Returns whether a block is valid UTF-8. A full block may end in the middle of a character.
fn is_utf_8(block: &[u8]) -> bool {
    match str::from_utf8(block) {
        Ok(_) => true,
        Err(error) => {
            let ends_in_character = error.error_len().is_none();
            ends_in_character && block.len() as u64 == BLOCK_BYTES
        }
    }
}

/// Returns the encoding that a file's first bytes name, by a byte-order mark or an XML declaration.
fn declared_encoding(start: &[u8]) -> Option<&'static Encoding> {
    if let Some((marked, _)) = Encoding::for_bom(start) {
        return Some(marked);
    }

    let Ok(Event::Decl(declaration)) = quick_xml::Reader::from_reader(start).read_event() else {
        return None;
    };
    let label = declaration.encoding()?.ok()?;
    let encoding = Encoding::for_label_no_replacement(label.as_bytes())?;
    // A declaration that can be read as ASCII is not in UTF-16, whatever it says. This turns UTF-16
    // into UTF-8.
    Some(encoding.output_encoding())
}

/// Guesses a file's encoding from its bytes. Only a draft guesses, and it says so.
fn guess_encoding(file: &InputFile) -> Result<&'static Encoding> {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    let mut source = fs_err::File::open(&file.path)?;
    loop {
        let (bytes, is_last) = read_block(&mut source)?;
        let has_non_ascii = detector.feed(&bytes, is_last);
        // The detector is slow once it has seen more than ASCII, and one such block is enough.
        if is_last || has_non_ascii {
            let guessed = detector.guess(None, Utf8Detection::Allow);
            // The detector does not know Mac Roman, and only old Mac programs end their lines in CR
            // alone.
            let is_from_mac = guessed != UTF_8 && bytes.contains(&b'\r') && !bytes.contains(&b'\n');
            return Ok(if is_from_mac { MACINTOSH } else { guessed });
        }
    }
}
