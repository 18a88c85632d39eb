//! The contract itself, and the checks that the readers of ODCS and of JSON Schema share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{Schema, SchemaRef};
use icelock_base::{Error, Result, Severity, text};
use icelock_site::Source;
use icelock_site::yaml::Node;
use icelock_trust::{Label, LabelScheme};
use serde::{Deserialize, Serialize};

use crate::{Column, ColumnType, JsonSchema, QualityRule, Reading, json_schema, odcs};

/// The name of the column that holds the id of the request that brought a row in.
pub const DELIVERY_COLUMN: &str = "_delivery";
/// The name of the column that holds a row's position in its delivery, counted from 1.
pub const RECORD_COLUMN: &str = "_record";

/// The columns that a feed's rows must have, and the rules that they must meet.
#[derive(Debug, Clone)]
pub struct Contract {
    pub source: Source,
    pub id: String,
    pub version: String,
    /// The name of the schema object that the rows belong to.
    pub object: String,
    /// The object's `id` and `physicalName`, by which a relationship may also refer to it.
    pub object_aliases: Vec<String>,
    pub columns: Vec<Column>,
    /// The positions in `columns` of the primary key's columns.
    pub primary_key: Vec<usize>,
    pub quality: Vec<QualityRule>,
    pub relationships: Vec<Relationship>,
    /// The schema that each record as a whole must satisfy, if the contract is a JSON Schema.
    pub record_schema: Option<JsonSchema>,
    /// The settings that say how the feed's files are read.
    pub reading: Reading,
    /// The promised interval between deliveries.
    pub frequency: Option<Duration>,
    /// What the feed and its table allow beyond the contract's own text.
    pub leniency: Leniency,
}

/// The ways in which a delivery may fall short of its contract, and still be read.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Leniency {
    /// Whether rows that break a constraint are set aside. The caller decides how many may be.
    pub sets_rows_aside: bool,
    /// Whether a row may only remove its key, and so need no other value. The caller checks that
    /// the other rows have all that is required.
    pub has_deletions: bool,
    /// For each earlier shape of the table, the columns that have been added since.
    pub earlier_shapes: Vec<Vec<String>>,
}

/// A foreign key: where none of these columns is null, their values must be those of a row in
/// another table.
#[derive(Debug, Clone)]
pub struct Relationship {
    /// The positions of the referring columns among the contract's columns.
    pub columns: Vec<usize>,
    /// The name of the referenced table, or any of the names of the referenced object.
    pub target: String,
    /// The names or ids of the referenced columns.
    pub target_columns: Vec<String>,
    /// The `file:line` at which the contract declares the relationship.
    pub place: String,
    /// Whether a row that refers to nothing is an error or a warning.
    pub severity: Severity,
}

impl Contract {
    /// Reads one object of a contract, and fails on any rule that could not be enforced. `object`
    /// may be left out if the contract has only one.
    pub fn parse(source: &Source, object: Option<&str>) -> Result<Self> {
        let names = Self::objects(source)?;
        let chosen = choose_object(source, &names, object)?;

        let root = Node::parse(source)?;
        if json_schema::is_json_schema(&root) {
            return json_schema::read(source, &root);
        }
        odcs::read(source, &root, chosen)
    }

    /// Returns the names of the contract's objects that have columns.
    pub fn objects(source: &Source) -> Result<Vec<String>> {
        let root = Node::parse(source)?;
        if json_schema::is_json_schema(&root) {
            return Ok(vec![json_schema::OBJECT_NAME.to_owned()]);
        }
        odcs::object_names(&root)
    }

    /// Returns a contract that has no columns yet. A sample is read under it to find out which
    /// columns the sample has.
    pub fn blank() -> Self {
        Self::named(&Source::new("a draft", Vec::new()), "")
    }

    /// Returns a contract for `object` that has no columns and no rules.
    pub(crate) fn named(source: &Source, object: &str) -> Self {
        Self {
            source: source.clone(),
            id: object.to_owned(),
            version: "unversioned".to_owned(),
            object: object.to_owned(),
            object_aliases: Vec::new(),
            columns: Vec::new(),
            primary_key: Vec::new(),
            quality: Vec::new(),
            relationships: Vec::new(),
            record_schema: None,
            reading: Reading::default(),
            frequency: None,
            leniency: Leniency::default(),
        }
    }

    /// Adapts the contract to the files of a whole table, which also have the two columns that give
    /// a row's origin.
    pub fn for_stored_rows(mut self) -> Self {
        for (name, kind) in [
            (DELIVERY_COLUMN, ColumnType::String),
            (RECORD_COLUMN, ColumnType::Long),
        ] {
            let column = Column::new(name, kind, self.source.name.clone());
            self.columns.push(Column {
                required: true,
                ..column
            });
        }
        self
    }

    pub fn with_leniency(mut self, leniency: Leniency) -> Self {
        if leniency.has_deletions {
            for (position, column) in self.columns.iter_mut().enumerate() {
                column.required &= self.primary_key.contains(&position);
            }
        }
        Self { leniency, ..self }
    }

    /// Returns the names by which a file, a relationship or a query may mean this object.
    pub fn object_names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.object)
            .chain(&self.object_aliases)
            .map(String::as_str)
    }

    pub fn position_of(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// Returns the names of the columns at these positions.
    pub fn names(&self, positions: &[usize]) -> Vec<String> {
        positions
            .iter()
            .map(|&position| self.columns[position].name.clone())
            .collect()
    }

    /// Returns the Arrow schema of typed rows.
    pub fn arrow_schema(&self) -> SchemaRef {
        Arc::new(Schema::new(
            self.columns.iter().map(Column::field).collect::<Vec<_>>(),
        ))
    }

    /// Returns the label of each column whose classification restricts who may see it. The
    /// classification of a nested field counts for its whole column.
    pub fn classified(&self, scheme: &LabelScheme) -> Result<BTreeMap<String, Label>> {
        let mut labels = BTreeMap::<String, Label>::new();
        for column in &self.columns {
            for classification in &column.classifications {
                let place = format!("{}: the classification of {}", column.place, column.name);
                let label = scheme
                    .parse(classification)
                    .map_err(|error| error.at(place))?;
                if !label.is_lowest() {
                    labels
                        .entry(column.name.clone())
                        .and_modify(|highest| *highest = highest.join(&label))
                        .or_insert(label);
                }
            }
        }
        Ok(labels)
    }
}

/// Picks the `wanted` object from a contract's object `names`, or the only one if none is asked
/// for.
fn choose_object<'a>(
    source: &Source,
    names: &'a [String],
    wanted: Option<&'a str>,
) -> Result<&'a str> {
    let invalid = |problem: &str| Error::invalid(problem).at(&source.name);
    match (wanted, names) {
        (_, []) => Err(invalid("the contract describes no columns")
            .hint("add an object with `properties` under `schema`")),
        (None, [only]) => Ok(only.as_str()),
        (None, _) => {
            let hint = format!(
                "choose one of {} with the feed's `object` or with --object, or give the feed \
                 `tables` for several",
                text::clipped(&text::list(names))
            );
            Err(invalid("the contract has several objects").hint(hint))
        }
        (Some(name), _) if names.iter().any(|known| known == name) => Ok(name),
        (Some(name), _) => {
            let hint = text::suggest(name, names.iter().map(String::as_str));
            Err(invalid(&format!("the contract has no object {name}")).hint(hint))
        }
    }
}

/// Fails if the name of a new column is blank, reserved, or taken by one of the `earlier` columns.
///
/// Many engines ignore case in column names, so two that differ only by case would be one to them.
pub(crate) fn check_name(node: &Node, name: &str, earlier: &[Column]) -> Result<()> {
    let folded = name.to_lowercase();
    let problem = if name.trim().is_empty() {
        "a column needs a name".to_owned()
    } else if [DELIVERY_COLUMN, RECORD_COLUMN].contains(&folded.as_str()) {
        format!("icelock itself adds the column {folded}")
    } else if earlier
        .iter()
        .any(|column| column.name.to_lowercase() == folded)
    {
        format!("the column {name} is declared twice")
    } else {
        return Ok(());
    };
    Err(node.error(problem).hint("rename the column"))
}

/// Builds the error for a rule that icelock cannot enforce. Such a contract is refused, because a
/// rule that is skipped would look like a rule that passed.
pub(crate) fn unenforceable(node: &Node, what: impl std::fmt::Display) -> Error {
    node.error(format!("icelock cannot enforce {what}"))
}

/// Returns the position of the column that has this name or, failing that, this id. An error points
/// at `node`.
pub(crate) fn find_column(node: &Node, name: &str, columns: &[Column]) -> Result<usize> {
    let by_id = || {
        columns
            .iter()
            .position(|column| column.id.as_deref() == Some(name))
    };
    columns
        .iter()
        .position(|column| column.name == name)
        .or_else(by_id)
        .ok_or_else(|| {
            node.error(format!("the contract has no column {name}"))
                .hint(text::suggest(
                    name,
                    columns.iter().map(|column| column.name.as_str()),
                ))
        })
}
