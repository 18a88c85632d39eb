//! A request in terms of SQL alone. The memory keeps it so, and needs no metric file to read it again years later.

use std::collections::BTreeSet;

use icelock_disclosure::Rules;
use icelock_lakehouse::quoted;
use icelock_site::TableName;
use icelock_trust::text;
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
    pub reveals: Vec<Revealed>,
}

/// A recipient is taken to learn the total of `column`, or the number of rows, over a cell's rows for which `among` holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Revealed {
    pub column: Option<String>,
    pub among: Option<String>,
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

    /// The columns whose totals it reveals, with `None` for the number of rows.
    pub fn columns(&self) -> BTreeSet<&Option<String>> {
        self.measures().flat_map(|(_, measure)| &measure.reveals).map(|revealed| &revealed.column).collect()
    }

    /// Whether its figures can be added to or subtracted from that measure's.
    pub fn bears_on(&self, measure: &Measure) -> bool {
        measure.reveals.iter().any(|revealed| self.columns().contains(&revealed.column))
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
