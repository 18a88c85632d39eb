//! Finds classification markings in text that are above the label under which it travels.

use icelock_base::{Check, Finding};
use memchr::memmem;

use crate::{Label, LabelScheme};

/// No marking has more bytes than this, so a text can be searched in pieces that overlap by this
/// much.
pub const LONGEST_MARKING: usize = 256;

const NO_BREAK_SPACE: &[u8] = "\u{a0}".as_bytes();

/// The colours of the Traffic Light Protocol. `AMBER+STRICT` comes before `AMBER`, with which it
/// begins.
const TLP_COLOURS: [&str; 6] = ["RED", "AMBER+STRICT", "AMBER", "GREEN", "CLEAR", "WHITE"];

/// A search for the markings that one label does not cover.
pub struct Markings<'a> {
    scheme: &'a LabelScheme,
    label: &'a Label,
    /// Each spelling of a level, with its rank. The longest come first, so that TOP SECRET is not
    /// taken for SECRET.
    levels: Vec<(&'a str, usize)>,
}

/// A marking that was found in a text, and that the label does not cover.
struct Marking {
    offset: usize,
    /// The marking as the finding names it.
    description: String,
    /// Whether the site's labels rank the marking. One that they do not rank is only a warning.
    is_ranked: bool,
}

/// A level's name that stands before the first `//` of a possible banner.
struct LevelMatch {
    /// The offset at which the name begins.
    start: usize,
    rank: usize,
    is_upper_case: bool,
}

/// The part of a banner, after its level, that the label does not cover.
enum Uncovered {
    /// The label covers all of it.
    Nothing,
    /// The banner has a category that the label lacks.
    Category(String),
    /// The banner has a word that the site does not declare.
    UndeclaredCategory,
    /// The label is releasable to a party that the banner does not name.
    Release,
}

impl<'a> Markings<'a> {
    /// Prepares a search for the markings that are above `label`.
    pub fn above(scheme: &'a LabelScheme, label: &'a Label) -> Self {
        let mut levels = Vec::new();
        for word in scheme.levels.iter().chain(scheme.aliases.keys()) {
            // An alias of a category has no rank.
            let resolved = scheme.resolve_alias(word);
            if let Some(rank) = scheme.levels.iter().position(|level| *level == resolved) {
                levels.push((word.as_str(), rank));
            }
        }
        levels.sort_by_key(|(word, _)| std::cmp::Reverse(word.len()));
        Self {
            scheme,
            label,
            levels,
        }
    }

    /// Returns a finding for the first occurrence of each distinct marking, with its offset. Each
    /// marking is a rule of its own, so that a waiver of one hides no other.
    ///
    /// If the text has no marking, the bare name of a higher level gives a warning.
    pub fn find(&self, text: &[u8]) -> Vec<(usize, Finding)> {
        let banners =
            memmem::find_iter(text, b"//").filter_map(|slashes| self.banner_at(text, slashes));
        let tlp_offsets = [b"TLP:", b"tlp:", b"Tlp:"]
            .into_iter()
            .flat_map(|prefix| memmem::find_iter(text, prefix));
        let tlp_markings = tlp_offsets.filter_map(|offset| self.tlp_marking_at(text, offset));

        let mut found = Vec::<(usize, Finding)>::new();
        for marking in banners.chain(tlp_markings) {
            let rule = Some(format!("marking:{}", marking.description));
            let is_repeat = found.iter().any(|(_, earlier)| earlier.rule == rule);
            if !is_repeat {
                found.push((
                    marking.offset,
                    Finding {
                        rule,
                        ..self.finding_for(&marking)
                    },
                ));
            }
        }

        if found.is_empty()
            && let Some(warning) = self.find_bare_level(text)
        {
            found.push(warning);
        }
        found
    }

    fn finding_for(&self, marking: &Marking) -> Finding {
        let what = &marking.description;
        let finding = if marking.is_ranked {
            let problem = format!(
                "the content is marked {what}, which the label {} does not cover",
                self.label
            );
            Finding::error(Check::Label, problem)
        } else {
            let problem =
                format!("the content is marked {what}, which this site's labels do not rank");
            Finding::warning(Check::Label, problem)
        };
        finding.hint(
            "treat it as a spill if the marking is true; if it is none, two reviewers can waive it",
        )
    }

    /// Finds the highest level above the label whose name stands in the text as a whole word.
    fn find_bare_level(&self, text: &[u8]) -> Option<(usize, Finding)> {
        let higher_levels = self.scheme.levels.iter().skip(self.label.rank + 1);
        for level in higher_levels.rev() {
            let is_whole_word = |offset: &usize| {
                begins_word(text, *offset) && ends_word(text, offset + level.len())
            };
            if let Some(offset) = memmem::find_iter(text, level.as_bytes()).find(is_whole_word) {
                let problem = format!(
                    "the word {level} stands here, and may be a marking above the label {}",
                    self.label
                );
                return Some((offset, Finding::warning(Check::Label, problem)));
            }
        }
        None
    }

    /// Reads a banner of the form `LEVEL//...`, given the offset of its first slashes. Returns
    /// `None` if there is no banner there, or if the label covers it.
    fn banner_at(&self, text: &[u8], slashes: usize) -> Option<Marking> {
        let matched = self.level_before(text, slashes)?;
        let rest = normalised_text_after(text, slashes);
        if !rest.starts_with(char::is_alphabetic) {
            return None;
        }

        let level = &self.scheme.levels[matched.rank];
        let description = if matched.rank > self.label.rank {
            level.clone()
        } else {
            match self.uncovered_part(&rest) {
                Uncovered::Nothing => return None,
                Uncovered::UndeclaredCategory if !matched.is_upper_case => return None,
                Uncovered::UndeclaredCategory => format!("{level} with an undeclared category"),
                Uncovered::Category(category) => format!("{level}//{category}"),
                Uncovered::Release => format!("{level} for fewer parties"),
            }
        };
        Some(Marking {
            offset: matched.start,
            description,
            is_ranked: true,
        })
    }

    /// Finds the name of a level before the slashes, provided that it is written as it would be in
    /// a marking.
    fn level_before(&self, text: &[u8], slashes: usize) -> Option<LevelMatch> {
        let window_start = slashes.saturating_sub(LONGEST_MARKING / 2);
        let window = trim_trailing_gap(&text[window_start..slashes]);
        let touches_slashes = window_start + window.len() == slashes;

        for &(spelling, rank) in &self.levels {
            let Some(start_in_window) = start_of_suffix(window, spelling) else {
                continue;
            };
            let start = window_start + start_in_window;
            if !begins_word(text, start) {
                continue;
            }

            // In lower case, an abbreviation is no marking, and nor is a word before a comment in
            // source code. Nor is a part of a path or of Base64, which follows a `/` or a `+`.
            let is_upper_case = !text[start..slashes].iter().any(u8::is_ascii_lowercase);
            let is_spelt_out = spelling.len() > 3;
            let looks_like_marking = match text[..start].last() {
                Some(b'/' | b'+') => is_upper_case && is_spelt_out,
                Some(b'.') => is_upper_case,
                _ => is_upper_case || (is_spelt_out && touches_slashes),
            };
            if !looks_like_marking {
                return None;
            }
            return Some(LevelMatch {
                start,
                rank,
                is_upper_case,
            });
        }
        None
    }

    /// Reads categories and `REL TO` for as long as the text goes on like a banner, and returns the
    /// first part that the label does not cover.
    fn uncovered_part(&self, mut rest: &str) -> Uncovered {
        loop {
            if let Some(parties) = rest.strip_prefix("REL TO ") {
                return if self.names_every_party(parties) {
                    Uncovered::Nothing
                } else {
                    Uncovered::Release
                };
            }

            let known_words = self
                .scheme
                .categories
                .iter()
                .chain(self.scheme.aliases.keys());
            let longest_match = known_words
                .filter(|word| starts_with_word(rest, word))
                .max_by_key(|word| word.len());
            let Some(word) = longest_match else {
                return Uncovered::UndeclaredCategory;
            };
            let category = self.scheme.resolve_alias(word);
            if !self.label.categories.contains(&category) {
                return Uncovered::Category(category);
            }

            let after_word = &rest[word.len()..];
            let next_part = after_word.trim_start_matches('/');
            let banner_continues =
                after_word.starts_with('/') && next_part.starts_with(char::is_alphabetic);
            if !banner_continues {
                // The banner has no `REL TO`, so it allows release to no one.
                return if self.label.releasable_to.is_empty() {
                    Uncovered::Nothing
                } else {
                    Uncovered::Release
                };
            }
            rest = next_part;
        }
    }

    /// Returns whether the list after a banner's `REL TO` names every party to which the label is
    /// releasable.
    fn names_every_party(&self, text: &str) -> bool {
        let end = text
            .find(|c: char| !c.is_alphanumeric() && !" ,-".contains(c))
            .unwrap_or(text.len());
        let list = &text[..end];

        let is_named = |party: &String| {
            list.split(',')
                .any(|named| starts_with_word(named.trim_start(), party))
        };
        self.label.releasable_to.iter().all(is_named)
    }

    /// Reads a marking of the Traffic Light Protocol, given the offset of its `TLP:`. Returns
    /// `None` if there is no marking there, or if it restricts no more than the label does.
    fn tlp_marking_at(&self, text: &[u8], offset: usize) -> Option<Marking> {
        if !begins_word(text, offset) {
            return None;
        }

        let rest = &text[offset + "TLP:".len()..text.len().min(offset + 32)];
        let rest = rest
            .strip_prefix(NO_BREAK_SPACE)
            .unwrap_or(rest)
            .trim_ascii_start();
        let colour = TLP_COLOURS.into_iter().find(|colour| {
            rest.get(..colour.len())
                .is_some_and(|word| word.eq_ignore_ascii_case(colour.as_bytes()))
                && ends_word(rest, colour.len())
        })?;
        let description = format!("TLP:{colour}");

        let level = self
            .levels
            .iter()
            .find(|(spelling, _)| *spelling == description);
        let is_covered = match level {
            Some((_, rank)) => *rank <= self.label.rank,
            None => matches!(colour, "CLEAR" | "WHITE"),
        };
        if is_covered {
            return None;
        }
        Some(Marking {
            offset,
            description,
            is_ranked: level.is_some(),
        })
    }
}

/// Returns the text that follows a banner's first slashes, in upper case and with no spaces around
/// its slashes.
fn normalised_text_after(text: &[u8], slashes: usize) -> String {
    let end = text.len().min(slashes + LONGEST_MARKING / 2);
    let rest = String::from_utf8_lossy(&text[slashes + 2..end]).to_uppercase();
    Vec::from_iter(
        rest.split('/')
            .map(|part| part.trim_matches([' ', '\u{a0}'])),
    )
    .join("/")
}

/// Removes spaces, no-break spaces and underscores from the end of a text.
fn trim_trailing_gap(mut text: &[u8]) -> &[u8] {
    while let Some(shorter) = [&b" "[..], b"_", NO_BREAK_SPACE]
        .iter()
        .find_map(|gap| text.strip_suffix(*gap))
    {
        text = shorter;
    }
    text
}

/// Returns the offset at which `words` begin, if `text` ends in them, in any case and with any gap
/// between them.
fn start_of_suffix(mut text: &[u8], words: &str) -> Option<usize> {
    for (position, word) in words.rsplit(' ').enumerate() {
        // Every word but the last must be followed by a gap.
        if position > 0 {
            let trimmed = trim_trailing_gap(text);
            if trimmed.len() == text.len() {
                return None;
            }
            text = trimmed;
        }

        let word_start = text.len().checked_sub(word.len())?;
        let (before, candidate) = text.split_at(word_start);
        if !candidate.eq_ignore_ascii_case(word.as_bytes()) {
            return None;
        }
        text = before;
    }
    Some(text.len())
}

/// Returns whether `text` begins with `word`, and no letter, digit or hyphen follows it.
fn starts_with_word(text: &str, word: &str) -> bool {
    let Some(after) = text.strip_prefix(word) else {
        return false;
    };
    !after.starts_with(|c: char| c.is_alphanumeric() || c == '-')
}

fn is_word_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_'
}

fn begins_word(text: &[u8], offset: usize) -> bool {
    !text[..offset].last().is_some_and(is_word_byte)
}

fn ends_word(text: &[u8], offset: usize) -> bool {
    !text.get(offset).is_some_and(is_word_byte)
}

#[cfg(test)]
mod tests {
    use icelock_base::Severity::{Error, Warning};

    use super::*;
    use crate::Preset;

    #[test]
    fn only_what_the_label_does_not_cover_is_found() {
        for (preset, label, text, found) in [
            (Preset::Us, "SECRET", "x,TOP SECRET//ZEBRA,y", Some(Error)),
            (Preset::Us, "CUI", "(S//NF) it follows", Some(Error)),
            (Preset::Us, "CUI", "secret//noforn", Some(Error)),
            (Preset::Us, "SECRET", "SECRET//SI", Some(Error)),
            (Preset::Us, "SECRET", "SECRET//ZEBRA", Some(Error)),
            (
                Preset::Us,
                "SECRET//SI/NOFORN",
                "SECRET//SI//NF and more",
                None,
            ),
            (
                Preset::Us,
                "SECRET//REL TO GBR",
                "SECRET//REL TO USA, GBR and more",
                None,
            ),
            (
                Preset::Us,
                "SECRET//REL TO GBR",
                "SECRET//REL TO USA",
                Some(Error),
            ),
            (
                Preset::Us,
                "CUI",
                "https://host/secret//a Ab+S//Qw== s//x TOPSECRET//A",
                None,
            ),
            (Preset::Us, "SECRET", "SECRET // NOFORN", Some(Error)),
            (Preset::Us, "SECRET//SI", "end.TOP  SECRET//SI", Some(Error)),
            (Preset::Us, "SECRET//SI", "TOP_SECRET//SI", Some(Error)),
            (Preset::Us, "SECRET//SI", "1.TS//SI", Some(Error)),
            (Preset::Us, "CUI", "let key = secret // not a marking", None),
            (Preset::Tlp, "TLP:GREEN", "TLP:\u{a0}RED", Some(Error)),
            (Preset::Us, "CUI", "a SECRET plan", Some(Warning)),
            (
                Preset::Us,
                "CUI",
                "the SECRETARY has a secret, UNCLASSIFIED",
                None,
            ),
            (
                Preset::Us,
                "CUI",
                "SECRET, and later SECRET//SI",
                Some(Error),
            ),
            (Preset::Us, "CUI", "TLP:RED", Some(Warning)),
            (Preset::Tlp, "TLP:AMBER", "TLP:AMBER+STRICT", Some(Error)),
            (Preset::Tlp, "TLP:GREEN", "tlp: red.", Some(Error)),
            (
                Preset::Tlp,
                "TLP:AMBER",
                "TLP:AMBER TLP:WHITE TLP:REDUCED",
                None,
            ),
            (Preset::Uk, "OFFICIAL", "OFFICIAL-SENSITIVE", Some(Warning)),
        ] {
            let scheme = LabelScheme::preset(preset, &[]).unwrap();
            let severity =
                Markings::above(&scheme, &scheme.parse(label).unwrap()).find(text.as_bytes());
            assert_eq!(
                severity.first().map(|(_, finding)| finding.severity),
                found,
                "{text}"
            );
        }
    }
}
