//! Finds classification markings in text that are above the label under which it travels.

use memchr::memmem;

use crate::{Check, Finding, Label, LabelScheme};

/// No marking is longer, so text can be searched in pieces that overlap by this much.
pub const LONGEST_MARKING: usize = 256;

const NO_BREAK_SPACE: &[u8] = "\u{a0}".as_bytes();

pub struct Markings<'a> {
    scheme: &'a LabelScheme,
    label: &'a Label,
    /// Each spelling of a level and its rank, longest first, so that TOP SECRET is not taken for SECRET.
    levels: Vec<(&'a str, usize)>,
}

impl<'a> Markings<'a> {
    pub fn above(scheme: &'a LabelScheme, label: &'a Label) -> Self {
        let rank = |word: &str| scheme.levels.iter().position(|level| *level == scheme.meant(word));
        let words = scheme.levels.iter().chain(scheme.aliases.keys());
        let mut levels = Vec::from_iter(words.filter_map(|word| Some((word.as_str(), rank(word)?))));
        levels.sort_by_key(|(word, _)| std::cmp::Reverse(word.len()));
        Self { scheme, label, levels }
    }

    /// The first of each distinct marking, with its offset. Each is a rule of its own, so that a waiver hides no other.
    pub fn find(&self, text: &[u8]) -> Vec<(usize, Finding)> {
        let banners = memmem::find_iter(text, b"//").filter_map(|at| self.banner(text, at));
        let colons = [b"TLP:", b"tlp:", b"Tlp:"].into_iter().flat_map(|prefix| memmem::find_iter(text, prefix));
        let mut found = Vec::<(usize, Finding)>::new();
        for (at, what, is_ranked) in banners.chain(colons.filter_map(|at| self.traffic_light(text, at))) {
            let rule = Some(format!("marking:{what}"));
            if found.iter().all(|(_, earlier)| earlier.rule != rule) {
                let finding = match is_ranked {
                    true => Finding::error(
                        Check::Label,
                        format!("the content is marked {what}, which the label {} does not cover", self.label),
                    ),
                    false => Finding::warning(
                        Check::Label,
                        format!("the content is marked {what}, which this site's labels do not rank"),
                    ),
                };
                found.push((
                    at,
                    Finding {
                        rule,
                        ..finding.hint(
                            "treat it as a spill if the marking is true; if it is none, two reviewers can waive it",
                        )
                    },
                ));
            }
        }
        let bare = self.scheme.levels.iter().skip(self.label.rank + 1).rev().find_map(|level| {
            let is_word = |at: &usize| begins_word(text, *at) && ends_word(text, at + level.len());
            let at = memmem::find_iter(text, level.as_bytes()).find(is_word)?;
            Some((
                at,
                Finding::warning(
                    Check::Label,
                    format!("the word {level} stands here, and may be a marking above the label {}", self.label),
                ),
            ))
        });
        if found.is_empty() { bare.into_iter().collect() } else { found }
    }

    /// `LEVEL//...`, given where its first slashes are.
    fn banner(&self, text: &[u8], slashes: usize) -> Option<(usize, String, bool)> {
        let near = slashes.saturating_sub(LONGEST_MARKING / 2);
        let before = without_final_gap(&text[near..slashes]);
        let (start, word, rank) = self.levels.iter().find_map(|(word, rank)| {
            Some((near + ending_in(before, word)?, word, *rank)).filter(|(start, ..)| begins_word(text, *start))
        })?;
        let rest =
            String::from_utf8_lossy(&text[slashes + 2..text.len().min(slashes + LONGEST_MARKING / 2)]).to_uppercase();
        let rest = Vec::from_iter(rest.split('/').map(|part| part.trim_matches([' ', '\u{a0}']))).join("/");
        // In lower case, an abbreviation or a comment is no marking. Nor is part of a path or of Base64.
        let (is_capitals, is_long) = (!text[start..slashes].iter().any(u8::is_ascii_lowercase), word.len() > 3);
        let is_spelt = match text[..start].last() {
            Some(b'/' | b'+') => is_capitals && is_long,
            Some(b'.') => is_capitals,
            _ => is_capitals || (is_long && near + before.len() == slashes),
        };
        if !is_spelt || !rest.starts_with(char::is_alphabetic) {
            return None;
        }
        let level = &self.scheme.levels[rank];
        let what = match self.uncovered(&rest) {
            _ if rank > self.label.rank => level.clone(),
            Uncovered::Nothing => return None,
            Uncovered::Unknown if !is_capitals => return None,
            Uncovered::Unknown => format!("{level} with an undeclared category"),
            Uncovered::Category(category) => format!("{level}//{category}"),
            Uncovered::Release => format!("{level} for fewer parties"),
        };
        Some((start, what, true))
    }

    /// Reads categories and `REL TO` for as long as the text goes on like a banner.
    fn uncovered(&self, mut rest: &str) -> Uncovered {
        let word_length = |text: &str| text.find(|c: char| !c.is_alphanumeric() && c != '-').unwrap_or(text.len());
        loop {
            if let Some(parties) = rest.strip_prefix("REL TO ") {
                let end = parties.find(|c: char| !c.is_alphanumeric() && !" ,-".contains(c)).unwrap_or(parties.len());
                let names = |party: &String| {
                    parties[..end].split(',').any(|named| {
                        named.trim_start().strip_prefix(party).is_some_and(|after| word_length(after) == 0)
                    })
                };
                return if self.label.releasable_to.iter().all(names) {
                    Uncovered::Nothing
                } else {
                    Uncovered::Release
                };
            }
            let known = self.scheme.categories.iter().chain(self.scheme.aliases.keys());
            let is_here = |word: &&String| rest.strip_prefix(*word).is_some_and(|after| word_length(after) == 0);
            let Some(word) = known.filter(is_here).max_by_key(|word| word.len()) else { return Uncovered::Unknown };
            let category = self.scheme.meant(word);
            if !self.label.categories.contains(&category) {
                return Uncovered::Category(category);
            }
            match rest[word.len()..].strip_prefix('/').map(|next| next.trim_start_matches('/')) {
                Some(next) if next.starts_with(char::is_alphabetic) => rest = next,
                _ if self.label.releasable_to.is_empty() => return Uncovered::Nothing,
                _ => return Uncovered::Release,
            }
        }
    }

    /// Also whether the site's labels rank it.
    fn traffic_light(&self, text: &[u8], at: usize) -> Option<(usize, String, bool)> {
        let rest = &text[at + 4..text.len().min(at + 32)];
        let rest = rest.strip_prefix(NO_BREAK_SPACE).unwrap_or(rest).trim_ascii_start();
        let colour = ["RED", "AMBER+STRICT", "AMBER", "GREEN", "CLEAR", "WHITE"].into_iter().find(|colour| {
            rest.get(..colour.len()).is_some_and(|word| word.eq_ignore_ascii_case(colour.as_bytes()))
                && ends_word(rest, colour.len())
        });
        let marking = format!("TLP:{}", colour.filter(|_| begins_word(text, at))?);
        match self.levels.iter().find(|(word, _)| *word == marking) {
            Some((_, rank)) => (*rank > self.label.rank).then_some((at, marking, true)),
            None => (!matches!(colour, Some("CLEAR" | "WHITE"))).then_some((at, marking, false)),
        }
    }
}

fn without_final_gap(mut text: &[u8]) -> &[u8] {
    while let Some(shorter) = [&b" "[..], b"_", NO_BREAK_SPACE].iter().find_map(|gap| text.strip_suffix(*gap)) {
        text = shorter;
    }
    text
}

/// Where `words` begin, if `text` ends in them, in any case and with any gap between them.
fn ending_in(mut text: &[u8], words: &str) -> Option<usize> {
    for (position, word) in words.rsplit(' ').enumerate() {
        let rest =
            if position == 0 { text } else { Some(without_final_gap(text)).filter(|rest| rest.len() < text.len())? };
        let (before, last) = rest.split_at(rest.len().checked_sub(word.len())?);
        text = last.eq_ignore_ascii_case(word.as_bytes()).then_some(before)?;
    }
    Some(text.len())
}

enum Uncovered {
    Nothing,
    Category(String),
    Unknown,
    Release,
}

fn is_in_word(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_'
}

fn begins_word(text: &[u8], at: usize) -> bool {
    !text[..at].last().is_some_and(is_in_word)
}

fn ends_word(text: &[u8], at: usize) -> bool {
    !text.get(at).is_some_and(is_in_word)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Preset;
    use crate::Severity::{Error, Warning};

    #[test]
    fn only_what_the_label_does_not_cover_is_found() {
        for (preset, label, text, found) in [
            (Preset::Us, "SECRET", "x,TOP SECRET//ZEBRA,y", Some(Error)),
            (Preset::Us, "CUI", "(S//NF) it follows", Some(Error)),
            (Preset::Us, "CUI", "secret//noforn", Some(Error)),
            (Preset::Us, "SECRET", "SECRET//SI", Some(Error)),
            (Preset::Us, "SECRET", "SECRET//ZEBRA", Some(Error)),
            (Preset::Us, "SECRET//SI/NOFORN", "SECRET//SI//NF and more", None),
            (Preset::Us, "SECRET//REL TO GBR", "SECRET//REL TO USA, GBR and more", None),
            (Preset::Us, "SECRET//REL TO GBR", "SECRET//REL TO USA", Some(Error)),
            (Preset::Us, "CUI", "https://host/secret//a Ab+S//Qw== s//x TOPSECRET//A", None),
            (Preset::Us, "SECRET", "SECRET // NOFORN", Some(Error)),
            (Preset::Us, "SECRET//SI", "end.TOP  SECRET//SI", Some(Error)),
            (Preset::Us, "SECRET//SI", "TOP_SECRET//SI", Some(Error)),
            (Preset::Us, "SECRET//SI", "1.TS//SI", Some(Error)),
            (Preset::Us, "CUI", "let key = secret // not a marking", None),
            (Preset::Tlp, "TLP:GREEN", "TLP:\u{a0}RED", Some(Error)),
            (Preset::Us, "CUI", "a SECRET plan", Some(Warning)),
            (Preset::Us, "CUI", "the SECRETARY has a secret, UNCLASSIFIED", None),
            (Preset::Us, "CUI", "SECRET, and later SECRET//SI", Some(Error)),
            (Preset::Us, "CUI", "TLP:RED", Some(Warning)),
            (Preset::Tlp, "TLP:AMBER", "TLP:AMBER+STRICT", Some(Error)),
            (Preset::Tlp, "TLP:GREEN", "tlp: red.", Some(Error)),
            (Preset::Tlp, "TLP:AMBER", "TLP:AMBER TLP:WHITE TLP:REDUCED", None),
            (Preset::Uk, "OFFICIAL", "OFFICIAL-SENSITIVE", Some(Warning)),
        ] {
            let scheme = LabelScheme::preset(preset, &[]).unwrap();
            let severity = Markings::above(&scheme, &scheme.parse(label).unwrap()).find(text.as_bytes());
            assert_eq!(severity.first().map(|(_, finding)| finding.severity), found, "{text}");
        }
    }
}
