use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use schemars::JsonSchema;

use crate::{Error, Result, text, word_enum};

word_enum! {
    /// Schemes that many sites use.
    Preset { Tlp = "tlp", Uk = "uk", Us = "us" }
}

/// The levels (lowest first) and categories that a site declares.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize, JsonSchema)]
pub struct LabelScheme {
    pub(crate) levels: Vec<String>,
    pub(crate) categories: Vec<String>,
    /// Other names of levels and categories.
    pub(crate) aliases: BTreeMap<String, String>,
}

/// `LEVEL//CATEGORY/CATEGORY//REL TO A, B`. Without `REL TO`, it is releasable to no outside party.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Label {
    pub(crate) rank: usize,
    level: String,
    pub(crate) categories: BTreeSet<String>,
    pub(crate) releasable_to: BTreeSet<String>,
}

impl LabelScheme {
    pub fn new(levels: &[String], categories: &[String]) -> Result<Self> {
        if levels.is_empty() {
            return Err(Error::invalid("no level is declared").hint("list the levels, lowest first"));
        }
        let mut seen = BTreeSet::new();
        for word in levels.iter().chain(categories).map(|word| canonical(word)) {
            if word.is_empty() || word.contains(['/', ',']) || word.starts_with("REL TO") {
                return Err(Error::invalid(format!("{word:?} cannot be a level or a category"))
                    .hint("use a name without `/` or `,` that does not begin with `REL TO`"));
            }
            if !seen.insert(word.clone()) {
                return Err(Error::invalid(format!("{word} is declared twice")).hint("remove one"));
            }
        }
        let all = |words: &[String]| words.iter().map(|word| canonical(word)).collect();
        Ok(Self { levels: all(levels), categories: all(categories), aliases: BTreeMap::new() })
    }

    /// `categories` are the site's own, beside the preset's.
    pub fn preset(preset: Preset, categories: &[String]) -> Result<Self> {
        let (levels, usual, aliases): (&[&str], &[&str], &[(&str, &str)]) = match preset {
            Preset::Tlp => (
                &["TLP:CLEAR", "TLP:GREEN", "TLP:AMBER", "TLP:AMBER+STRICT", "TLP:RED"],
                &[],
                &[("TLP:WHITE", "TLP:CLEAR")],
            ),
            Preset::Uk => (
                &["OFFICIAL", "OFFICIAL-SENSITIVE", "SECRET", "TOP SECRET"],
                &[],
                &[("OFFICIAL SENSITIVE", "OFFICIAL-SENSITIVE")],
            ),
            Preset::Us => (
                &["UNCLASSIFIED", "CUI", "CONFIDENTIAL", "SECRET", "TOP SECRET"],
                &["NOFORN", "ORCON", "PROPIN", "FOUO", "SI", "TK", "HCS"],
                &[
                    ("U", "UNCLASSIFIED"),
                    ("C", "CONFIDENTIAL"),
                    ("S", "SECRET"),
                    ("TS", "TOP SECRET"),
                    ("NF", "NOFORN"),
                    ("OC", "ORCON"),
                    ("PR", "PROPIN"),
                ],
            ),
        };
        let owned = |words: &[&str]| Vec::from_iter(words.iter().map(|word| (*word).to_owned()));
        let own = categories.iter().filter(|own| !usual.contains(&&*canonical(own))).cloned();
        let mut scheme = Self::new(&owned(levels), &[owned(usual), own.collect()].concat())?;
        for (alias, meant) in aliases {
            // A site's own category may have the name of a usual abbreviation.
            if !scheme.categories.iter().any(|category| category == alias) {
                scheme.add_alias(alias, meant)?;
            }
        }
        Ok(scheme)
    }

    pub fn add_alias(&mut self, alias: &str, meant: &str) -> Result<()> {
        let (alias, meant, declared) =
            (canonical(alias), canonical(meant), [&self.levels[..], &self.categories].concat());
        position("level or category", &meant, &declared)?;
        if alias.is_empty() || alias.contains(['/', ',']) || declared.contains(&alias) {
            return Err(Error::invalid(format!("{alias:?} cannot be another name for {meant}"))
                .hint("use a name without `/` or `,` that is not itself a level or a category"));
        }
        self.aliases.insert(alias, meant);
        Ok(())
    }

    /// Whether it has at most further categories, so that every label of `earlier` means what it did.
    pub fn extends(&self, earlier: &Self) -> bool {
        self.levels == earlier.levels
            && self.aliases == earlier.aliases
            && earlier.categories.iter().all(|category| self.categories.contains(category))
    }

    pub(crate) fn meant(&self, word: &str) -> String {
        let word = canonical(word);
        self.aliases.get(&word).cloned().unwrap_or(word)
    }

    pub fn parse(&self, written: &str) -> Result<Label> {
        let mut parts = written.split("//").map(canonical);
        let level = self.meant(&parts.next().unwrap_or_default());
        let rank = position("level", &level, &self.levels)?;
        let mut label = Label { rank, level, categories: BTreeSet::new(), releasable_to: BTreeSet::new() };
        for part in parts {
            let malformed = || {
                Error::invalid(format!("{:?} is not a label", text::clipped(written)))
                    .hint("write LEVEL, LEVEL//CATEGORY/CATEGORY or LEVEL//CATEGORY//REL TO A, B")
            };
            if !label.releasable_to.is_empty() {
                return Err(malformed());
            }
            if let Some(parties) = part.strip_prefix("REL TO ") {
                label.releasable_to = parties.split(',').map(canonical).collect();
                if label.releasable_to.iter().any(|party| party.is_empty() || party.contains('/')) {
                    return Err(malformed());
                }
                continue;
            }
            for category in part.split('/').map(|word| self.meant(word)) {
                position("category", &category, &self.categories)?;
                label.categories.insert(category);
            }
        }
        Ok(label)
    }

    /// The lowest label that covers all these, which were stored as text. One that no longer parses counts as the highest.
    pub fn highest(&self, written: impl IntoIterator<Item = impl AsRef<str>>) -> Label {
        let labels = written.into_iter().map(|label| self.parse(label.as_ref()).unwrap_or_else(|_| self.top()));
        labels.reduce(|highest, label| highest.join(&label)).unwrap_or_else(|| self.lowest())
    }

    pub fn lowest(&self) -> Label {
        self.plain(0)
    }

    /// The highest level, with nothing added.
    pub fn top(&self) -> Label {
        self.plain(self.levels.len() - 1)
    }

    fn plain(&self, rank: usize) -> Label {
        Label { rank, level: self.levels[rank].clone(), categories: BTreeSet::new(), releasable_to: BTreeSet::new() }
    }

    /// Where a label's level stands among the site's, from 0.0 to 1.0.
    pub fn height(&self, label: &Label) -> f64 {
        label.rank as f64 / (self.levels.len() - 1).max(1) as f64
    }

    /// Whether `clearance` covers a label that was stored as text. One that no longer parses is covered by no one.
    pub fn covers(&self, clearance: &Label, written: &str) -> bool {
        self.parse(written).is_ok_and(|label| clearance.covers(&label))
    }
}

impl Label {
    pub fn covers(&self, other: &Label) -> bool {
        self.rank >= other.rank
            && self.categories.is_superset(&other.categories)
            && self.releasable_to.is_subset(&other.releasable_to)
    }

    /// The lowest label that covers both.
    pub fn join(&self, other: &Label) -> Label {
        let higher = if self.rank >= other.rank { self } else { other };
        Label {
            rank: higher.rank,
            level: higher.level.clone(),
            categories: &self.categories | &other.categories,
            releasable_to: &self.releasable_to & &other.releasable_to,
        }
    }

    /// The lowest level with nothing added: as a column's classification, it restricts no one.
    pub fn is_lowest(&self) -> bool {
        self.rank == 0 && self.categories.is_empty() && self.releasable_to.is_empty()
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.level)?;
        if !self.categories.is_empty() {
            write!(f, "//{}", self.categories.iter().map(String::as_str).collect::<Vec<_>>().join("/"))?;
        }
        if !self.releasable_to.is_empty() {
            write!(f, "//REL TO {}", text::list(&self.releasable_to))?;
        }
        Ok(())
    }
}

fn canonical(word: &str) -> String {
    word.split_whitespace().collect::<Vec<_>>().join(" ").to_uppercase()
}

fn position(what: &str, word: &str, declared: &[String]) -> Result<usize> {
    declared.iter().position(|known| known == word).ok_or_else(|| {
        Error::invalid(format!("{:?} is not a {what} that this site declares", text::clipped(word)))
            .hint(text::suggest(word, declared.iter().map(String::as_str)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label(written: &str) -> Result<Label> {
        let words = |words: &[&str]| words.iter().map(|word| word.to_string()).collect::<Vec<_>>();
        LabelScheme::new(&words(&["LOW", "TOP SECRET"]), &words(&["HR", "MED"]))?.parse(written)
    }

    #[test]
    fn covering_needs_level_categories_and_no_wider_release() {
        for (upper, lower, covers) in [
            ("top  secret", "LOW", true),
            ("LOW", "TOP SECRET", false),
            ("TOP SECRET", "LOW//HR", false),
            ("LOW//MED/HR", "low//hr", true),
            ("LOW", "LOW//REL TO A", true),
            ("TOP SECRET//REL TO A", "LOW", false),
            ("LOW//REL TO A", "LOW//REL TO B, A", true),
            ("LOW//REL TO A, B", "LOW//REL TO A", false),
        ] {
            assert_eq!(label(upper).unwrap().covers(&label(lower).unwrap()), covers, "{upper} over {lower}");
        }
    }

    #[test]
    fn covering_is_a_partial_order_whose_join_is_its_least_upper_bound() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut any = || {
            let parts = [
                ["low", "TOP SECRET", "Low", "top secret"],
                ["", "//HR", "//med/HR", "//MED"],
                ["", "//REL TO A", "//REL TO B, A", "//rel to b"],
            ];
            label(&parts.map(|choices| random.choice(choices).unwrap()).concat()).unwrap()
        };
        for _ in 0..5000 {
            let (a, b, c) = (any(), any(), any());
            assert_eq!(label(&a.to_string()).unwrap(), a);
            assert_eq!(a.covers(&b) && b.covers(&a), a == b);
            assert!(!(a.covers(&b) && b.covers(&c)) || a.covers(&c));
            assert_eq!(c.covers(&a.join(&b)), c.covers(&a) && c.covers(&b));
            assert!(a.join(&b).covers(&a) && a.join(&b) == b.join(&a));
        }
    }

    #[test]
    fn presets_read_their_usual_spellings() {
        for (preset, lower, higher, shown) in [
            (Preset::Tlp, "TLP:WHITE", "tlp:amber+strict", "TLP:AMBER+STRICT"),
            (Preset::Uk, "official", "Official Sensitive", "OFFICIAL-SENSITIVE"),
            (Preset::Us, "S//REL TO USA, GBR", "TS//SI//NF", "TOP SECRET//NOFORN/SI"),
        ] {
            let scheme = LabelScheme::preset(preset, &[]).unwrap();
            let (lower, higher) = (scheme.parse(lower).unwrap(), scheme.parse(higher).unwrap());
            assert!(higher.covers(&lower) && !lower.covers(&higher) && higher.to_string() == shown);
        }
    }

    #[test]
    fn a_join_is_the_lowest_label_over_both() {
        let joined = label("low//hr//rel to a, b").unwrap().join(&label("TOP SECRET//MED//REL TO B,C").unwrap());
        assert_eq!(joined.to_string(), "TOP SECRET//HR/MED//REL TO B");
    }

    #[test]
    fn malformed_labels_are_refused() {
        for written in ["", "LOWE", "LOW//", "LOW//X", "LOW//REL TO", "LOW//REL TO A,", "LOW//REL TO A//HR", "LOW/HR"] {
            assert!(label(written).is_err(), "{written}");
        }
    }
}
