//! The values of a site's classified columns, and the search for them in text.
//!
//! The worker gets only a hash of each value. Case and punctuation do not count, so `P-10023` is
//! found as `p10023`, and `9434765919` as `943 476 5919`.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use unicode_normalization::UnicodeNormalization as _;

use icelock_base::Result;

/// Shorter values, such as an age or a code of two letters, are in any text by chance.
const MIN_CHARACTERS: u32 = 5;

/// Neighbouring numbers are read as one only if that has this many digits, as a date has.
const MIN_DIGITS_ACROSS_WORDS: u32 = 8;

/// A longer value is known by this many of its first words.
const MAX_WORDS: usize = 6;

/// Any large odd number would do.
const BASE: u64 = 0x9e37_79b9_7f4a_7c15;

/// The hash of each value, followed by the number of its column. Both are big-endian, so that the
/// entries sort as bytes.
#[derive(Default)]
pub struct KnownValues(Vec<[u8; 12]>);

/// One word, or several in a row.
#[derive(Clone)]
struct Phrase {
    range: Range<usize>,
    /// A polynomial in the letters and digits, so that the hashes of two words give that of both.
    hash: u64,
    characters: u32,
    has_letter: bool,
}

impl KnownValues {
    /// Adds a value of the column with this number.
    pub fn add(&mut self, column: u32, value: &str) {
        let value = composed(value);
        let whole = words(&value)
            .take(MAX_WORDS)
            .reduce(|phrase, word| phrase.followed_by(&word));
        let Some(phrase) = whole.filter(|phrase| phrase.characters >= MIN_CHARACTERS) else {
            return;
        };
        // A column that repeats its values must not take memory for each row.
        if self.0.len() == self.0.capacity() {
            self.sort();
            self.0.reserve(self.0.len());
        }
        let mut entry = [0; 12];
        entry[..8].copy_from_slice(&phrase.hash.to_be_bytes());
        entry[8..].copy_from_slice(&column.to_be_bytes());
        self.0.push(entry);
    }

    pub fn write(mut self, to: &mut impl Write) -> Result<()> {
        self.sort();
        Ok(to.write_all(self.0.as_flattened())?)
    }

    pub(in crate::examine) fn read(path: &Path) -> Result<Self> {
        Ok(Self(fs_err::read(path)?.as_chunks().0.to_vec()))
    }

    /// Calls `found` with the column and the spelling of each known value in the text.
    pub(in crate::examine) fn find_in(&self, text: &str, mut found: impl FnMut(u32, &str)) {
        if self.0.is_empty() {
            return;
        }
        let text = &*composed(text);
        let mut phrases = VecDeque::<Phrase>::new();
        for word in words(text) {
            let gap = &text[phrases.back().map_or(0, |last| last.range.end)..word.range.start];
            if gap.contains(['\n', '\t']) {
                phrases.clear();
            }
            // Numbers in neighbouring cells are no one number.
            let is_new_cell = gap.contains([',', ';', '|', '"']) && !word.has_letter;
            phrases.retain(|phrase| phrase.has_letter || !is_new_cell);
            if phrases.len() == MAX_WORDS {
                phrases.pop_front();
            }
            for phrase in &mut phrases {
                *phrase = phrase.followed_by(&word);
            }
            phrases.push_back(word.clone());

            for phrase in &phrases {
                let is_one_word = phrase.range == word.range;
                let fewest = if phrase.has_letter || is_one_word {
                    MIN_CHARACTERS
                } else {
                    MIN_DIGITS_ACROSS_WORDS
                };
                if phrase.characters >= fewest {
                    self.columns_with(phrase.hash)
                        .for_each(|column| found(column, &text[phrase.range.clone()]));
                }
            }
        }
    }

    fn columns_with(&self, hash: u64) -> impl Iterator<Item = u32> {
        let hash = hash.to_be_bytes();
        let first = self.0.partition_point(|entry| entry[..8] < hash[..]);
        let entries = self.0[first..]
            .iter()
            .take_while(move |entry| entry[..8] == hash);
        entries.map(|[.., a, b, c, d]| u32::from_be_bytes([*a, *b, *c, *d]))
    }

    fn sort(&mut self) {
        self.0.sort_unstable();
        self.0.dedup();
    }
}

impl Phrase {
    fn followed_by(&self, next: &Self) -> Self {
        Self {
            range: self.range.start..next.range.end,
            hash: self
                .hash
                .wrapping_mul(BASE.wrapping_pow(next.characters))
                .wrapping_add(next.hash),
            characters: self.characters.saturating_add(next.characters),
            has_letter: self.has_letter || next.has_letter,
        }
    }
}

/// An accent can be a character of its own, as macOS writes it, and would then end its word.
fn composed(text: &str) -> Cow<'_, str> {
    if text.is_ascii() {
        text.into()
    } else {
        text.nfc().collect()
    }
}

/// Returns the runs of letters and digits. The decimals of a number belong to it, unless they are
/// zero, as they are once a column of whole numbers has been through floating point.
fn words(text: &str) -> impl Iterator<Item = Phrase> {
    let run_end = |start: usize| {
        text[start..]
            .find(|c: char| !c.is_alphanumeric())
            .map_or(text.len(), |length| start + length)
    };
    let is_number = |range: Range<usize>| {
        !range.is_empty() && text[range].bytes().all(|byte| byte.is_ascii_digit())
    };
    let mut position = 0;
    std::iter::from_fn(move || {
        let start = position + text[position..].find(char::is_alphanumeric)?;
        let mut end = run_end(start);
        position = end;
        if is_number(start..end)
            && text[end..].starts_with('.')
            && is_number(end + 1..run_end(end + 1))
        {
            position = run_end(end + 1);
            end = start
                + text[start..position]
                    .trim_end_matches('0')
                    .trim_end_matches('.')
                    .len();
        }
        let mut word = Phrase {
            range: start..end,
            hash: 0,
            characters: 0,
            has_letter: false,
        };
        for character in text[start..end].chars().flat_map(char::to_lowercase) {
            word.hash = word.hash.wrapping_mul(BASE).wrapping_add(character.into());
            word.characters = word.characters.saturating_add(1);
            word.has_letter |= character.is_alphabetic();
        }
        Some(word)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found_in(text: &str) -> Vec<String> {
        let mut known = KnownValues::default();
        for value in [
            "P-10023",
            "9434765919",
            "Zoë O'Neil",
            "12345",
            "1987-03-04",
            "M",
            "4711",
        ] {
            known.add(0, value);
        }
        known.sort();
        let mut found = Vec::new();
        known.find_in(text, |_, value| found.push(value.to_owned()));
        found
    }

    #[test]
    fn a_value_is_found_however_it_is_spelt() {
        assert_eq!(found_in("id,n\np10023,4\n"), ["p10023"]);
        assert_eq!(found_in("seen: 943 476 5919."), ["943 476 5919"]);
        assert_eq!(found_in("{\"name\": \"ZOË O’NEIL\"}"), ["ZOË O’NEIL"]);
        assert_eq!(found_in("7,12345.0,8"), ["12345"]);
        assert_eq!(found_in("born 1987/03/04"), ["1987/03/04"]);
    }

    #[test]
    fn neighbouring_numbers_and_short_values_are_not() {
        for text in [
            "123,45",
            "12 345",
            "0.12345",
            "123456",
            "1987,03,04",
            "M 4711",
            "P\n10023",
        ] {
            assert_eq!(found_in(text), [""; 0], "{text}");
        }
    }
}
