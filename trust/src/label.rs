//! Classification labels, and the scheme of levels and categories in which a site writes them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use icelock_base::{Error, Result, text, word_enum};
use schemars::JsonSchema;

word_enum! {
    /// A ready-made label scheme that many sites use.
    Preset { Tlp = "tlp", Uk = "uk", Us = "us" }
}

/// The levels (lowest first) and categories that a site declares.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize, JsonSchema)]
pub struct LabelScheme {
    pub(crate) levels: Vec<String>,
    pub(crate) categories: Vec<String>,
    /// The other names of levels and categories, each with the name that it stands for.
    pub(crate) aliases: BTreeMap<String, String>,
}

/// A classification or a clearance, written `LEVEL//CATEGORY/CATEGORY//REL TO A, B`. A label
/// without `REL TO` is releasable to no outside party.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Label {
    /// The position of the level in its scheme, where 0 is the lowest.
    pub(crate) rank: usize,
    level: String,
    pub(crate) categories: BTreeSet<String>,
    pub(crate) releasable_to: BTreeSet<String>,
}

/// The levels, categories and aliases of a [`Preset`].
struct PresetDefinition {
    levels: &'static [&'static str],
    categories: &'static [&'static str],
    /// Each entry is an alias, and the level or category that it stands for.
    aliases: &'static [(&'static str, &'static str)],
}

impl Preset {
    fn definition(self) -> PresetDefinition {
        match self {
            Self::Tlp => PresetDefinition {
                levels: &[
                    "TLP:CLEAR",
                    "TLP:GREEN",
                    "TLP:AMBER",
                    "TLP:AMBER+STRICT",
                    "TLP:RED",
                ],
                categories: &[],
                aliases: &[("TLP:WHITE", "TLP:CLEAR")],
            },
            Self::Uk => PresetDefinition {
                levels: &["OFFICIAL", "OFFICIAL-SENSITIVE", "SECRET", "TOP SECRET"],
                categories: &[],
                aliases: &[("OFFICIAL SENSITIVE", "OFFICIAL-SENSITIVE")],
            },
            Self::Us => PresetDefinition {
                levels: &[
                    "UNCLASSIFIED",
                    "CUI",
                    "CONFIDENTIAL",
                    "SECRET",
                    "TOP SECRET",
                ],
                categories: &["NOFORN", "ORCON", "PROPIN", "FOUO", "SI", "TK", "HCS"],
                aliases: &[
                    ("U", "UNCLASSIFIED"),
                    ("C", "CONFIDENTIAL"),
                    ("S", "SECRET"),
                    ("TS", "TOP SECRET"),
                    ("NF", "NOFORN"),
                    ("OC", "ORCON"),
                    ("PR", "PROPIN"),
                ],
            },
        }
    }
}

impl LabelScheme {
    /// Makes a scheme from its levels, lowest first, and its categories. Fails if a name is
    /// repeated, or could not be read back from a label.
    pub fn new(levels: &[String], categories: &[String]) -> Result<Self> {
        if levels.is_empty() {
            return Err(
                Error::invalid("no level is declared").hint("list the levels, lowest first")
            );
        }
        let levels = Vec::from_iter(levels.iter().map(|word| canonical(word)));
        let categories = Vec::from_iter(categories.iter().map(|word| canonical(word)));

        let mut seen = BTreeSet::new();
        for word in levels.iter().chain(&categories) {
            if word.is_empty() || word.contains(['/', ',']) || word.starts_with("REL TO") {
                return Err(
                    Error::invalid(format!("{word:?} cannot be a level or a category"))
                        .hint("use a name without `/` or `,` that does not begin with `REL TO`"),
                );
            }
            if !seen.insert(word.clone()) {
                return Err(Error::invalid(format!("{word} is declared twice")).hint("remove one"));
            }
        }
        Ok(Self {
            levels,
            categories,
            aliases: BTreeMap::new(),
        })
    }

    /// Makes a scheme from a preset. The site's own `categories` are added to those of the preset.
    pub fn preset(preset: Preset, categories: &[String]) -> Result<Self> {
        let definition = preset.definition();
        let levels = Vec::from_iter(definition.levels.iter().copied().map(str::to_owned));

        let mut all_categories =
            Vec::from_iter(definition.categories.iter().copied().map(str::to_owned));
        for category in categories {
            let is_in_preset = definition
                .categories
                .contains(&canonical(category).as_str());
            if !is_in_preset {
                all_categories.push(category.clone());
            }
        }

        let mut scheme = Self::new(&levels, &all_categories)?;
        for (alias, target) in definition.aliases {
            // A site's own category may have the name of a usual abbreviation, and then the
            // category wins.
            if !scheme.categories.iter().any(|category| category == alias) {
                scheme.add_alias(alias, target)?;
            }
        }
        Ok(scheme)
    }

    /// Makes `alias` another name for `target`, which must be a declared level or category.
    pub fn add_alias(&mut self, alias: &str, target: &str) -> Result<()> {
        let alias = canonical(alias);
        let target = canonical(target);
        let declared = [&self.levels[..], &self.categories].concat();

        find_declared("level or category", &target, &declared)?;
        if alias.is_empty() || alias.contains(['/', ',']) || declared.contains(&alias) {
            return Err(
                Error::invalid(format!("{alias:?} cannot be another name for {target}"))
                    .hint("use a name without `/` or `,` that is not itself a level or a category"),
            );
        }

        self.aliases.insert(alias, target);
        Ok(())
    }

    /// Returns whether this scheme differs from `earlier` at most by further categories, so that
    /// every label of `earlier` still means what it did.
    pub fn extends(&self, earlier: &Self) -> bool {
        self.levels == earlier.levels
            && self.aliases == earlier.aliases
            && earlier
                .categories
                .iter()
                .all(|category| self.categories.contains(category))
    }

    /// Returns the name that a word stands for, in its canonical spelling. A word that is no alias
    /// stands for itself.
    pub(crate) fn resolve_alias(&self, word: &str) -> String {
        let word = canonical(word);
        self.aliases.get(&word).cloned().unwrap_or(word)
    }

    /// Parses a label, in any case and with any aliases. Fails if it has a level or category that
    /// is not declared.
    pub fn parse(&self, written: &str) -> Result<Label> {
        let malformed = || {
            Error::invalid(format!("{:?} is not a label", text::clipped(written)))
                .hint("write LEVEL, LEVEL//CATEGORY/CATEGORY or LEVEL//CATEGORY//REL TO A, B")
        };

        let mut parts = written.split("//").map(canonical);
        let level = self.resolve_alias(&parts.next().unwrap_or_default());
        let rank = find_declared("level", &level, &self.levels)?;

        let mut label = Label {
            rank,
            level,
            categories: BTreeSet::new(),
            releasable_to: BTreeSet::new(),
        };
        for part in parts {
            // Nothing may follow `REL TO`.
            if !label.releasable_to.is_empty() {
                return Err(malformed());
            }

            if let Some(parties) = part.strip_prefix("REL TO ") {
                label.releasable_to = parties.split(',').map(canonical).collect();
                if label
                    .releasable_to
                    .iter()
                    .any(|party| party.is_empty() || party.contains('/'))
                {
                    return Err(malformed());
                }
                continue;
            }

            for word in part.split('/') {
                let category = self.resolve_alias(word);
                find_declared("category", &category, &self.categories)?;
                label.categories.insert(category);
            }
        }
        Ok(label)
    }

    /// Returns the lowest label that covers all of these labels, which were stored as text. A label
    /// that no longer parses counts as the highest level.
    pub fn highest(&self, written: impl IntoIterator<Item = impl AsRef<str>>) -> Label {
        let labels = written
            .into_iter()
            .map(|label| self.parse(label.as_ref()).unwrap_or_else(|_| self.top()));
        labels
            .reduce(|highest, label| highest.join(&label))
            .unwrap_or_else(|| self.lowest())
    }

    /// Returns the lowest level, with no categories and no `REL TO`.
    pub fn lowest(&self) -> Label {
        self.bare_level(0)
    }

    /// Returns the highest level, with no categories and no `REL TO`.
    pub fn top(&self) -> Label {
        self.bare_level(self.levels.len() - 1)
    }

    fn bare_level(&self, rank: usize) -> Label {
        Label {
            rank,
            level: self.levels[rank].clone(),
            categories: BTreeSet::new(),
            releasable_to: BTreeSet::new(),
        }
    }

    /// Returns where a label's level stands among the site's levels, from 0.0 for the lowest to 1.0
    /// for the highest.
    pub fn relative_rank(&self, label: &Label) -> f64 {
        label.rank as f64 / (self.levels.len() - 1).max(1) as f64
    }

    /// Returns whether `clearance` covers a label that was stored as text. No clearance covers a
    /// label that no longer parses.
    pub fn covers(&self, clearance: &Label, written: &str) -> bool {
        self.parse(written)
            .is_ok_and(|label| clearance.covers(&label))
    }
}

impl Label {
    /// Returns whether this label is at least as restrictive as `other`: its level is as high, it
    /// has all of the categories, and it is releasable to no further party.
    pub fn covers(&self, other: &Label) -> bool {
        self.rank >= other.rank
            && self.categories.is_superset(&other.categories)
            && self.releasable_to.is_subset(&other.releasable_to)
    }

    /// Returns the lowest label that covers both.
    pub fn join(&self, other: &Label) -> Label {
        let higher = if self.rank >= other.rank { self } else { other };
        Label {
            rank: higher.rank,
            level: higher.level.clone(),
            categories: &self.categories | &other.categories,
            releasable_to: &self.releasable_to & &other.releasable_to,
        }
    }

    /// Returns whether this is the lowest level with nothing added. As a column's classification,
    /// that restricts no one.
    pub fn is_lowest(&self) -> bool {
        self.rank == 0 && self.categories.is_empty() && self.releasable_to.is_empty()
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.level)?;
        if !self.categories.is_empty() {
            let categories = Vec::from_iter(self.categories.iter().map(String::as_str));
            write!(f, "//{}", categories.join("/"))?;
        }
        if !self.releasable_to.is_empty() {
            write!(f, "//REL TO {}", text::list(&self.releasable_to))?;
        }
        Ok(())
    }
}

/// Returns a name in upper case, with single spaces between its words.
fn canonical(word: &str) -> String {
    word.split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .to_uppercase()
}

/// Returns the position of `word` among the `declared` names. `what` says in the error what kind of
/// name it is.
fn find_declared(what: &str, word: &str, declared: &[String]) -> Result<usize> {
    declared
        .iter()
        .position(|known| known == word)
        .ok_or_else(|| {
            Error::invalid(format!(
                "{:?} is not a {what} that this site declares",
                text::clipped(word)
            ))
            .hint(text::suggest(word, declared.iter().map(String::as_str)))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label(written: &str) -> Result<Label> {
        let words = |words: &[&str]| {
            words
                .iter()
                .map(|word| word.to_string())
                .collect::<Vec<_>>()
        };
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
            assert_eq!(
                label(upper).unwrap().covers(&label(lower).unwrap()),
                covers,
                "{upper} over {lower}"
            );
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
            label(
                &parts
                    .map(|choices| random.choice(choices).unwrap())
                    .concat(),
            )
            .unwrap()
        };
        for _ in 0..5000 {
            let a = any();
            let b = any();
            let c = any();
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
            (
                Preset::Tlp,
                "TLP:WHITE",
                "tlp:amber+strict",
                "TLP:AMBER+STRICT",
            ),
            (
                Preset::Uk,
                "official",
                "Official Sensitive",
                "OFFICIAL-SENSITIVE",
            ),
            (
                Preset::Us,
                "S//REL TO USA, GBR",
                "TS//SI//NF",
                "TOP SECRET//NOFORN/SI",
            ),
        ] {
            let scheme = LabelScheme::preset(preset, &[]).unwrap();
            let lower = scheme.parse(lower).unwrap();
            let higher = scheme.parse(higher).unwrap();
            assert!(higher.covers(&lower) && !lower.covers(&higher) && higher.to_string() == shown);
        }
    }

    #[test]
    fn a_join_is_the_lowest_label_over_both() {
        let joined = label("low//hr//rel to a, b")
            .unwrap()
            .join(&label("TOP SECRET//MED//REL TO B,C").unwrap());
        assert_eq!(joined.to_string(), "TOP SECRET//HR/MED//REL TO B");
    }

    #[test]
    fn malformed_labels_are_refused() {
        for written in [
            "",
            "LOWE",
            "LOW//",
            "LOW//X",
            "LOW//REL TO",
            "LOW//REL TO A,",
            "LOW//REL TO A//HR",
            "LOW/HR",
        ] {
            assert!(label(written).is_err(), "{written}");
        }
    }
}
