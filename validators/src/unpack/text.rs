//! Text in other encodings, as UTF-8.

use std::io::Read;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{CoderResult, DecoderResult, Encoding, MACINTOSH, UTF_8};
use icelock_trust::Result;
use quick_xml::events::Event;

use super::{Unpacked, Unpacker, refusal};
use crate::InputFile;
use crate::format::{STATE_ENCODING, first_bytes, utf16_of};
use crate::protocol::{Made, Purpose};

const BLOCK: u64 = 1 << 20;

impl Unpacker<'_> {
    /// Returns whether the file was in another encoding. One that claims to be UTF-8 and is not is left to its
    /// reader, which names the first bad line.
    pub(super) fn transcode(&mut self) -> Unpacked<bool> {
        let file = self.item().file.clone();
        let start = first_bytes(&file)?;
        let is_data = file.is_data();
        let own = Encoding::for_bom(&start).map(|(marked, _)| marked).or_else(|| declared_by_xml(&start));
        let encoding = match own.or(self.contract.reading.encoding.filter(|_| is_data)) {
            Some(known) => known,
            None if !is_data => utf16_of(&start).unwrap_or(UTF_8),
            None if self.job.purpose == Purpose::Draft => utf16_of(&start).map_or_else(|| guess(&file), Ok)?,
            None => UTF_8,
        };
        if let Some(unmarked) = utf16_of(&start).filter(|_| encoding == UTF_8) {
            let hint =
                format!("state `encoding: {}` in the contract's customProperties", unmarked.name().to_lowercase());
            return Err(refusal("the file looks like UTF-16 text without a byte-order mark".into(), &hint));
        }
        if encoding == UTF_8 {
            return Ok(false);
        }
        let made = Made::Decoded { encoding: encoding.name().to_owned(), is_marked: own.is_some() };
        self.begin(file.name, file.holds_rows, made)?;
        self.decode(encoding, is_data, fs_err::File::open(&file.path)?).map(|()| true)
    }

    /// What is only scanned may be a binary file that merely begins like text, so there bad bytes are replaced.
    fn decode(&mut self, encoding: &'static Encoding, is_data: bool, mut source: impl Read) -> Unpacked {
        let (mut decoder, mut line) = (encoding.new_decoder_with_bom_removal(), 1);
        let mut may_be_utf_8 = is_data && encoding.is_ascii_compatible();
        loop {
            let mut bytes = Vec::new();
            let is_last = (source.by_ref().take(BLOCK).read_to_end(&mut bytes)? as u64) < BLOCK;
            // DOS's Ctrl-Z is one byte, even after UTF-16.
            if is_last && bytes.len() % 2 == 1 {
                bytes.pop_if(|last| *last == 0x1a);
            }
            let is_telling = may_be_utf_8 && !bytes.is_ascii();
            may_be_utf_8 &= !is_telling;
            if is_telling && is_utf_8(&bytes) {
                let problem =
                    format!("the file was read as {}, as the contract states, and is valid UTF-8 too", encoding.name());
                self.warn(problem, "if its accents are garbled, reject it, and correct the contract's `encoding`");
            }
            let mut text = String::with_capacity(bytes.len() * 3 + 16);
            let is_sound = if is_data {
                decoder.decode_to_string_without_replacement(&bytes, &mut text, is_last).0 == DecoderResult::InputEmpty
            } else {
                decoder.decode_to_string(&bytes, &mut text, is_last).0 == CoderResult::InputEmpty
            };
            line += text.matches('\n').count();
            if !is_sound {
                return Err(refusal(format!("line {line} is not {} text", encoding.name()), STATE_ENCODING));
            }
            self.write(text.as_bytes())?;
            if is_last {
                return Ok(());
            }
        }
    }
}

/// The last character may be cut.
fn is_utf_8(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).map_or_else(|error| error.error_len().is_none() && bytes.len() as u64 == BLOCK, |_| true)
}

/// A declaration that can be read as ASCII is not in UTF-16, whatever it says.
fn declared_by_xml(start: &[u8]) -> Option<&'static Encoding> {
    let Ok(Event::Decl(declaration)) = quick_xml::Reader::from_reader(start).read_event() else { return None };
    Encoding::for_label_no_replacement(declaration.encoding()?.ok()?.as_bytes()).map(Encoding::output_encoding)
}

/// Only a draft guesses, and it says so.
fn guess(file: &InputFile) -> Result<&'static Encoding> {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    let mut source = fs_err::File::open(&file.path)?;
    loop {
        let mut bytes = Vec::new();
        let is_last = (source.by_ref().take(BLOCK).read_to_end(&mut bytes)? as u64) < BLOCK;
        let has_other_letters = detector.feed(&bytes, is_last);
        // The detector is slow once it has more than ASCII to weigh, and one such block is plenty.
        if is_last || has_other_letters {
            let guessed = detector.guess(None, Utf8Detection::Allow);
            // The detector does not know Mac Roman, and only old Mac programs end their lines in CR alone.
            let is_from_mac = guessed != UTF_8 && bytes.contains(&b'\r') && !bytes.contains(&b'\n');
            return Ok(if is_from_mac { MACINTOSH } else { guessed });
        }
    }
}
