//! A request in terms of SQL alone. The memory keeps it so, and needs no metric file to read it again years later.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::text;
use icelock_disclosure::Rules;
use icelock_lakehouse::quoted;
use icelock_site::TableName;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Inquiry {
    pub snapshot: i64,
    pub dimensions: Vec<Term>,
    pub conditions: Vec<Condition>,
    pub figures: Vec<Figure>,
    /// With a total over each choice of the dimensions.
    pub totals: bool,
    pub rules: Rules,
    pub unit: Option<String>,
    /// For a remembered one whose snapshot has lost rows: its place among those. Each has a version of its own.
    #[serde(skip)]
    pub version: Option<usize>,
}

/// A dimension.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Term {
    /// Over one row, or else the name of the lookup's column.
    pub sql: String,
    pub lookup: Option<Lookup>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lookup {
    /// It follows from the rest, so two requests that mean the same have the same.
    pub name: String,
    pub table: TableName,
    pub snapshot: i64,
    /// Each a column of ours, and one of theirs.
    pub on: Vec<[String; 2]>,
    pub value: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub sql: String,
    /// `None` for a row filter.
    pub on: Option<Term>,
    pub is_range: bool,
}

/// A metric.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Figure {
    pub sql: String,
    /// One, or two for a ratio.
    pub measures: Vec<Measure>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Measure {
    /// Which rows contribute. `None` is all.
    pub contributes: Option<String>,
    /// What each adds, if it is a sum or an average.
    pub value: Option<String>,
    pub is_average: bool,
    /// The first is exactly what it is.
    pub reveals: Vec<Revealed>,
    /// Of a distinct count: the values that it counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub distinct: Option<String>,
    /// Its values are zeros and ones, in some cell at least, so that it counts the ones.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_flag: bool,
}

/// A recipient is taken to learn a total over those of a cell's rows for which `among` holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Revealed {
    pub total: Total,
    pub among: Option<String>,
}

/// Figures of one kind can be added and subtracted. The last two only might be. They are kept apart from the exact
/// kinds, because what they seem to give away already must not stop being protected there.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Total {
    /// Of an expression, in a normal form.
    Sum(String),
    Distinct(String),
    Rows,
    /// Of anything that reads this numeric column.
    Reading(String),
    /// Of anything that can tell a number of rows.
    Counting,
}

/// Which cell of a result.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    /// A bit for each dimension that it is a total over. Those have no value.
    pub totalled: u32,
    pub values: Vec<Option<String>>,
}

impl Inquiry {
    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.dimensions.iter().chain(self.conditions.iter().flat_map(|condition| &condition.on))
    }

    pub fn row_filters(&self) -> Vec<String> {
        self.conditions
            .iter()
            .filter(|condition| condition.on.is_none())
            .map(|condition| condition.sql.clone())
            .collect()
    }

    pub fn lookups(&self) -> BTreeSet<&Lookup> {
        self.terms().flat_map(|term| &term.lookup).collect()
    }

    /// Each with the place of its figure.
    pub fn measures(&self) -> impl Iterator<Item = (usize, &Measure)> {
        self.figures
            .iter()
            .enumerate()
            .flat_map(|(place, figure)| figure.measures.iter().map(move |measure| (place, measure)))
    }

    pub fn totals(&self) -> BTreeSet<&Total> {
        self.measures().flat_map(|(_, measure)| &measure.reveals).map(|revealed| &revealed.total).collect()
    }

    /// Whether its figures can be added to or subtracted from that measure's.
    pub fn bears_on(&self, measure: &Measure) -> bool {
        self.totals().into_iter().any(|total| measure.reveals(total))
    }

    /// A sum and its average together tell how many rows have a value, so whichever is asked for second does.
    pub fn after<'a>(&self, earlier: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let mut inquiry = self.clone();
        for measure in inquiry.figures.iter_mut().flat_map(|figure| &mut figure.measures) {
            let has_other_half = |one: &Self| {
                one.measures()
                    .any(|(_, other)| other.kind() == measure.kind() && other.is_average != measure.is_average)
            };
            if earlier.clone().any(has_other_half) || (measure.is_average && has_other_half(self)) {
                measure.reveals.retain(|revealed| revealed.total != Total::Counting);
                measure.reveals.push(Revealed { total: Total::Counting, among: measure.contributes.clone() });
            }
        }
        inquiry
    }

    /// A total is the same under its column's new name. `former` has each name that a column had, with today's.
    pub fn follow_renames(&mut self, former: &BTreeMap<String, String>) {
        let measures = self.figures.iter_mut().flat_map(|figure| &mut figure.measures);
        for revealed in measures.flat_map(|measure| &mut measure.reveals) {
            let (Total::Sum(words) | Total::Distinct(words) | Total::Reading(words)) = &mut revealed.total else {
                continue;
            };
            for (was, is) in former {
                // A normal form has one space between its words.
                let renamed = format!(" {words} ").replace(&format!(" {was} "), &format!(" {} ", is.to_lowercase()));
                *words = renamed[1..renamed.len() - 1].to_owned();
            }
        }
    }

    /// It gives the dimensions and the metrics under `names` and then, with totals, whether each dimension is totalled.
    pub fn sql(&self, names: &[String], table: &TableName) -> String {
        let named = |table: &TableName| format!("{}.{}", quoted(table.namespace()), quoted(table.name()));
        let mut rows =
            named(table) + &self.lookups().iter().map(|lookup| lookup.join(&named(&lookup.table))).collect::<String>();
        for (position, condition) in self.conditions.iter().enumerate() {
            rows += &format!("\n{} {}", if position == 0 { "WHERE" } else { "  AND" }, condition.sql);
        }
        let (mut keys, mut flags) = (Vec::from_iter(self.dimensions.iter().map(|term| term.sql.clone())), Vec::new());
        let mut grouping = format!("\nGROUP BY {0}\nORDER BY {0}", text::list(1..=keys.len()));
        if self.totals {
            let aliases = Vec::from_iter((1..=keys.len()).map(|n| format!("\"_by {n}\"")));
            rows = format!(
                "(SELECT *, {}\nFROM {rows})",
                text::list(keys.iter().zip(&aliases).map(|(key, alias)| format!("{key} AS {alias}")))
            );
            flags.extend(aliases.iter().zip(1..).map(|(alias, n)| format!("grouping({alias}) AS \"_total {n}\"")));
            let order = (1..=keys.len()).map(|n| format!("\"_total {n}\", {n}"));
            (grouping, keys) =
                (format!("\nGROUP BY CUBE ({})\nORDER BY {}", text::list(&aliases), text::list(order)), aliases);
        }
        let values = keys.iter().chain(self.figures.iter().map(|figure| &figure.sql));
        let columns =
            Vec::from_iter(values.zip(names).map(|(value, name)| format!("{value} AS {}", quoted(name))).chain(flags));
        format!("SELECT {}\nFROM {rows}{}", columns.join(",\n       "), if keys.is_empty() { "" } else { &grouping })
    }
}

impl Measure {
    pub fn kind(&self) -> Option<&Total> {
        self.reveals.first().map(|revealed| &revealed.total)
    }

    /// The condition of a count that has one.
    pub fn counted(&self) -> Option<&String> {
        self.contributes.as_ref().filter(|_| self.kind() == Some(&Total::Rows))
    }

    /// Of a flag: the conditions that its value is one, and that it is zero.
    pub fn ones_and_zeros(&self) -> Option<[String; 2]> {
        self.value.as_ref().filter(|_| self.is_flag).map(|value| [1, 0].map(|number| format!("({value}) = {number}")))
    }

    /// Every condition by which it tells rows apart.
    pub fn conditions(&self) -> impl Iterator<Item = String> {
        let among = self.reveals.iter().flat_map(|revealed| &revealed.among).chain(&self.contributes);
        among.cloned().chain(self.ones_and_zeros().into_iter().flatten())
    }

    pub fn reveals(&self, total: &Total) -> bool {
        self.reveals.iter().any(|revealed| revealed.total == *total)
    }
}

impl Lookup {
    /// A row that finds no match stays, with no value.
    pub fn join(&self, table: &str) -> String {
        let key = |n| quoted(&format!("{} key {n}", self.name));
        let keys = text::list(self.on.iter().zip(1..).map(|([_, theirs], n)| format!("{theirs} AS {}", key(n))));
        let equal = Vec::from_iter(self.on.iter().zip(1..).map(|([own, _], n)| format!("{own} = {}", key(n))));
        format!(
            "\nLEFT JOIN (SELECT {keys}, {} AS {} FROM {table}) ON {}",
            self.value,
            quoted(&self.name),
            equal.join(" AND ")
        )
    }
}
