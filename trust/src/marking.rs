//! Finds classification markings in text that are above the label under which it travels.

use memchr::memmem;

use crate::{Check, Finding, Label, LabelScheme, Severity};

/// No marking is longer, so text can be searched in pieces that overlap by this much.
pub const LONGEST_MARKING: usize = 256;
/// The name under which a match can be waived.
const RULE: &str = "marking";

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

    /// The first that is unmistakable, or else the first that may be one. With its offset.
    pub fn find(&self, text: &[u8]) -> Option<(usize, Finding)> {
        let banners = memmem::find_iter(text, b"//").filter_map(|at| self.banner(text, at));
        let colons = [b"TLP:", b"tlp:", b"Tlp:"].into_iter().flat_map(|prefix| memmem::find_iter(text, prefix));
        let higher = self.scheme.levels.iter().skip(self.label.rank + 1);
        let bare = higher.filter_map(|level| {
            let is_word = |at: &usize| begins_word(text, *at) && ends_word(text, at + level.len());
            let at = memmem::find_iter(text, level.as_bytes()).find(is_word)?;
            let problem = format!("the word {level} stands here, and may be a marking above the label {}", self.label);
            Some((at, Severity::Warning, problem))
        });
        let found = banners.chain(colons.filter_map(|at| self.traffic_light(text, at))).chain(bare);
        let (at, severity, problem) = found.min_by_key(|(at, severity, _)| (*severity, *at))?;
        let finding = Finding { rule: Some(RULE.to_owned()), ..Finding::new(Check::Label, severity, problem) };
        Some((
            at,
            finding.hint("treat it as a spill if the marking is true; if it is none, two reviewers can waive it"),
        ))
    }

    /// `LEVEL//...`, given where its first slashes are.
    fn banner(&self, text: &[u8], slashes: usize) -> Option<(usize, Severity, String)> {
        let (start, rank, is_capitals) = self.levels.iter().find_map(|(word, rank)| {
            let start = slashes.checked_sub(word.len())?;
            let (written, is_capitals) = (&text[start..slashes], &text[start..slashes] == word.as_bytes());
            // An abbreviation in lower case is no marking, and nor is part of a path or of Base64.
            let is_spelt = is_capitals || (word.len() > 3 && written.eq_ignore_ascii_case(word.as_bytes()));
            let is_apart = begins_word(text, start) && !text[..start].last().is_some_and(|c| b"/.+".contains(c));
            (is_spelt && is_apart).then_some((start, *rank, is_capitals))
        })?;
        let rest = &text[slashes + 2..text.len().min(start + LONGEST_MARKING).max(slashes + 2)];
        let rest = String::from_utf8_lossy(rest).to_uppercase();
        if !rest.starts_with(char::is_alphabetic) {
            return None;
        }
        let (level, label) = (&self.scheme.levels[rank], self.label);
        let what = match self.uncovered(&rest) {
            _ if rank > label.rank => level.clone(),
            Uncovered::Nothing => return None,
            Uncovered::Unknown if !is_capitals => return None,
            Uncovered::Unknown => format!("{level} with a category that this site does not declare"),
            Uncovered::Category(category) => format!("{level}//{category}"),
            Uncovered::Release => format!("{level} for fewer parties"),
        };
        Some((start, Severity::Error, format!("the content is marked {what}, which the label {label} does not cover")))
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

    fn traffic_light(&self, text: &[u8], at: usize) -> Option<(usize, Severity, String)> {
        let rest = text[at + 4..].trim_ascii_start();
        let colour = ["RED", "AMBER+STRICT", "AMBER", "GREEN", "CLEAR", "WHITE"].into_iter().find(|colour| {
            rest.get(..colour.len()).is_some_and(|word| word.eq_ignore_ascii_case(colour.as_bytes()))
                && ends_word(rest, colour.len())
        });
        let (marking, label) = (format!("TLP:{}", colour.filter(|_| begins_word(text, at))?), self.label);
        match self.levels.iter().find(|(word, _)| *word == marking) {
            Some((_, rank)) if *rank > label.rank => Some((
                at,
                Severity::Error,
                format!("the content is marked {marking}, which the label {label} does not cover"),
            )),
            None if !matches!(colour, Some("CLEAR" | "WHITE")) => Some((
                at,
                Severity::Warning,
                format!("the content is marked {marking}, which this site's labels do not rank"),
            )),
            _ => None,
        }
    }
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
            assert_eq!(severity.map(|(_, finding)| finding.severity), found, "{text}");
        }
    }
}
