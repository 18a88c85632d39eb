//! A request in terms of SQL alone. The release history keeps requests in this form, so it needs no
//! metric file to read them again years later.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::text;
use icelock_disclosure::Rules;
use icelock_lakehouse::quoted;
use icelock_site::TableName;
use serde::{Deserialize, Serialize};

/// The text between two selected columns, which lines them up under the first.
const COLUMN_SEPARATOR: &str = ",\n       ";

/// A query of one snapshot, with the rules that protect its result.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Inquiry {
    pub snapshot: i64,
    pub dimensions: Vec<Term>,
    pub conditions: Vec<Condition>,
    pub figures: Vec<Figure>,
    /// Whether the result has a total over each combination of the dimensions.
    pub totals: bool,
    pub rules: Rules,
    /// The SQL that identifies a row's unit, or `None` if each row is a unit.
    pub unit: Option<String>,
    /// For an earlier inquiry whose snapshot has lost rows, its index among all such inquiries.
    /// Each of them has a version of the table to itself, which still has the lost rows.
    #[serde(skip)]
    pub version: Option<usize>,
}

/// A dimension, as SQL.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Term {
    /// An expression over one row or, if there is a lookup, the name of the lookup's column.
    pub sql: String,
    pub lookup: Option<Lookup>,
}

/// A value that is looked up in a joined table.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lookup {
    /// The name of the value's column. It is derived from the other fields, so equal lookups have
    /// the same name.
    pub name: String,
    pub table: TableName,
    pub snapshot: i64,
    /// The keys of the join. Each pair has a column of the queried table, and one of `table`.
    pub on: Vec<[String; 2]>,
    pub value: String,
}

/// A condition that rows must meet: either a requester's filter, or a row filter.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub sql: String,
    /// The dimension that is filtered on, or `None` for a row filter.
    pub on: Option<Term>,
    pub is_range: bool,
}

/// A metric, as SQL.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Figure {
    pub sql: String,
    /// The aggregates that it is made of. A ratio has two, and any other metric has one.
    pub measures: Vec<Measure>,
}

/// One count, sum or average, described by what it reveals about the rows.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Measure {
    /// The condition under which a row contributes, or `None` if every row does.
    pub contributes: Option<String>,
    /// The value that each row adds to a sum or an average.
    pub value: Option<String>,
    pub is_average: bool,
    /// The totals that the measure is taken to reveal. The first is exactly what it computes.
    pub reveals: Vec<Revealed>,
    /// For a distinct count, the values that it counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub distinct: Option<String>,
    /// Whether its values are all zeros and ones in at least one cell, so that it amounts to a
    /// count of the ones.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_flag: bool,
}

/// A recipient is taken to learn a total over those of a cell's rows for which `among` holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Revealed {
    pub total: Total,
    pub among: Option<String>,
}

/// A kind of total. Figures of one kind can be added to and subtracted from each other.
///
/// The first five kinds are exact. The last two are precautions, for figures that only might be
/// comparable. They are kept apart because something that they seem to have revealed already must
/// still be protected among the exact kinds.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Total {
    /// The sum of this expression, which is in normal form.
    Sum(String),
    /// The number of distinct values of this expression, which is in normal form.
    Distinct(String),
    /// The sum of the squares of this expression, which is in normal form.
    Squares(String),
    /// Any percentile of this expression, which is in normal form. Percentiles do not add up, but
    /// two that differ by a few rows say much about those rows.
    Percentiles(String),
    /// The number of rows.
    Rows,
    /// The sum of any expression that reads this numeric column.
    Reading(String),
    /// Any figure that can reveal a number of rows.
    Counting,
}

/// The values of the dimensions that identify one cell of a result.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CellKey {
    /// One bit for each dimension, which is set if the cell is a total over it. Such a dimension
    /// has no value.
    pub totalled: u32,
    pub values: Vec<Option<String>>,
}

impl Inquiry {
    /// Returns each dimension that the inquiry groups by or filters on.
    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.dimensions.iter().chain(
            self.conditions
                .iter()
                .filter_map(|condition| condition.on.as_ref()),
        )
    }

    /// Returns the SQL of each row filter.
    pub fn row_filters(&self) -> Vec<String> {
        self.conditions
            .iter()
            .filter(|condition| condition.on.is_none())
            .map(|condition| condition.sql.clone())
            .collect()
    }

    pub fn lookups(&self) -> BTreeSet<&Lookup> {
        self.terms()
            .filter_map(|term| term.lookup.as_ref())
            .collect()
    }

    /// Returns the measures of all the figures.
    pub fn measures(&self) -> impl Iterator<Item = &Measure> {
        self.figures.iter().flat_map(|figure| &figure.measures)
    }

    /// Returns every kind of total that the figures reveal.
    pub fn revealed_totals(&self) -> BTreeSet<&Total> {
        self.measures()
            .flat_map(|measure| &measure.reveals)
            .map(|revealed| &revealed.total)
            .collect()
    }

    /// Returns whether any of the figures can be added to or subtracted from those of a measure.
    pub fn is_comparable_with(&self, measure: &Measure) -> bool {
        self.revealed_totals()
            .into_iter()
            .any(|total| measure.reveals(total))
    }

    /// Returns a copy whose measures also reveal the counts that follow from a sum together with
    /// its average.
    ///
    /// Those two reveal how many rows have a value, so whichever is asked for second is taken to
    /// reveal that count. If one inquiry asks for both, the average is.
    pub fn with_implied_counts<'a>(&self, earlier: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let mut inquiry = self.clone();
        for measure in inquiry
            .figures
            .iter_mut()
            .flat_map(|figure| &mut figure.measures)
        {
            let follows_counterpart = earlier
                .clone()
                .any(|other| other.has_counterpart_of(measure));
            if follows_counterpart || (measure.is_average && self.has_counterpart_of(measure)) {
                measure
                    .reveals
                    .retain(|revealed| revealed.total != Total::Counting);
                measure.reveals.push(Revealed {
                    total: Total::Counting,
                    among: measure.contributes.clone(),
                });
            }
        }
        inquiry
    }

    /// Rewrites the totals with today's column names, because a total stays the same when its
    /// column is renamed. `former_names` maps each name that a column has had to its name today.
    pub fn follow_renames(&mut self, former_names: &BTreeMap<String, String>) {
        let measures = self
            .figures
            .iter_mut()
            .flat_map(|figure| &mut figure.measures);
        for revealed in measures.flat_map(|measure| &mut measure.reveals) {
            let words = match &mut revealed.total {
                Total::Sum(words)
                | Total::Distinct(words)
                | Total::Squares(words)
                | Total::Percentiles(words)
                | Total::Reading(words) => words,
                Total::Rows | Total::Counting => continue,
            };
            for (former, current) in former_names {
                // A normal form has one space between its words, so padding it lets only whole
                // words match.
                let padded = format!(" {words} ");
                let renamed = padded.replace(
                    &format!(" {former} "),
                    &format!(" {} ", current.to_lowercase()),
                );
                *words = renamed[1..renamed.len() - 1].to_owned();
            }
        }
    }

    /// Returns the query. It selects the dimensions and then the metrics, under `names`. With
    /// totals, it then selects for each dimension whether the row is a total over it.
    pub fn sql(&self, names: &[String], table: &TableName) -> String {
        let rows = self.rows_sql(table);
        let keys: Vec<String> = self
            .dimensions
            .iter()
            .map(|term| term.sql.clone())
            .collect();

        if self.totals {
            return self.sql_with_totals(&keys, names, &rows);
        }

        let columns = self.named_columns(&keys, names);
        let mut query = format!("SELECT {}\nFROM {rows}", columns.join(COLUMN_SEPARATOR));
        if !keys.is_empty() {
            query += &format!("\nGROUP BY {0}\nORDER BY {0}", text::list(1..=keys.len()));
        }
        query
    }

    /// Returns a query that groups by a cube. A subquery gives each of the keys a column for the
    /// cube to name.
    fn sql_with_totals(&self, keys: &[String], names: &[String], rows: &str) -> String {
        let aliases: Vec<String> = (1..=keys.len()).map(|n| format!("\"_by {n}\"")).collect();
        let aliased_keys = text::list(
            keys.iter()
                .zip(&aliases)
                .map(|(key, alias)| format!("{key} AS {alias}")),
        );
        let subquery = format!("(SELECT *, {aliased_keys}\nFROM {rows})");

        let mut columns = self.named_columns(&aliases, names);
        columns.extend(
            aliases
                .iter()
                .zip(1..)
                .map(|(alias, n)| format!("grouping({alias}) AS \"_total {n}\"")),
        );

        let mut query = format!("SELECT {}\nFROM {subquery}", columns.join(COLUMN_SEPARATOR));
        if !keys.is_empty() {
            let order = (1..=keys.len()).map(|n| format!("\"_total {n}\", {n}"));
            query += &format!(
                "\nGROUP BY CUBE ({})\nORDER BY {}",
                text::list(&aliases),
                text::list(order)
            );
        }
        query
    }

    /// Returns whether the inquiry has the average that goes with a sum, or the sum that goes with
    /// an average.
    fn has_counterpart_of(&self, measure: &Measure) -> bool {
        self.measures()
            .any(|other| other.kind() == measure.kind() && other.is_average != measure.is_average)
    }

    /// Returns what follows `FROM`: the table, its joins and the conditions.
    fn rows_sql(&self, table: &TableName) -> String {
        let mut sql = qualified_name(table);
        for lookup in self.lookups() {
            sql += &lookup.join_sql(&qualified_name(&lookup.table));
        }
        for (index, condition) in self.conditions.iter().enumerate() {
            let keyword = if index == 0 { "WHERE" } else { "  AND" };
            sql += &format!("\n{keyword} {}", condition.sql);
        }
        sql
    }

    /// Returns `VALUE AS NAME` for each of the keys, and then for each of the figures.
    fn named_columns(&self, keys: &[String], names: &[String]) -> Vec<String> {
        let values = keys
            .iter()
            .chain(self.figures.iter().map(|figure| &figure.sql));
        values
            .zip(names)
            .map(|(value, name)| format!("{value} AS {}", quoted(name)))
            .collect()
    }
}

impl Measure {
    /// Returns the exact kind of total that the measure computes.
    pub fn kind(&self) -> Option<&Total> {
        self.reveals.first().map(|revealed| &revealed.total)
    }

    pub fn is_standard_deviation(&self) -> bool {
        matches!(self.kind(), Some(Total::Squares(_)))
    }

    /// Returns the condition of a count that has one, and `None` for any other measure.
    pub fn count_condition(&self) -> Option<&String> {
        if self.kind() == Some(&Total::Rows) {
            self.contributes.as_ref()
        } else {
            None
        }
    }

    /// Returns, for a flag, the conditions that its value is one and that it is zero.
    pub fn flag_conditions(&self) -> Option<[String; 2]> {
        if !self.is_flag {
            return None;
        }
        let value = self.value.as_ref()?;
        Some([1, 0].map(|number| format!("({value}) = {number}")))
    }

    /// Returns every condition by which the measure tells rows apart.
    pub fn conditions(&self) -> Vec<String> {
        let mut conditions: Vec<String> = self
            .reveals
            .iter()
            .filter_map(|revealed| revealed.among.clone())
            .collect();
        conditions.extend(self.contributes.clone());
        if let Some(flag_conditions) = self.flag_conditions() {
            conditions.extend(flag_conditions);
        }
        conditions
    }

    pub fn reveals(&self, total: &Total) -> bool {
        self.reveals.iter().any(|revealed| revealed.total == *total)
    }
}

impl Lookup {
    /// Returns the clause that joins `table`, which is the name of the joined table in the query. A
    /// row that finds no match stays, with no value.
    pub fn join_sql(&self, table: &str) -> String {
        let mut selected_keys = Vec::new();
        let mut equalities = Vec::new();
        for ([key, joined_key], n) in self.on.iter().zip(1..) {
            let alias = quoted(&format!("{} key {n}", self.name));
            selected_keys.push(format!("{joined_key} AS {alias}"));
            equalities.push(format!("{key} = {alias}"));
        }

        format!(
            "\nLEFT JOIN (SELECT {}, {} AS {} FROM {table}) ON {}",
            text::list(selected_keys),
            self.value,
            quoted(&self.name),
            equalities.join(" AND ")
        )
    }
}

/// Returns a table's name as SQL, with its namespace.
pub fn qualified_name(table: &TableName) -> String {
    format!("{}.{}", quoted(table.namespace()), quoted(table.name()))
}
