use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{Schema, SchemaRef};
use icelock_site::Source;
use icelock_site::yaml::Node;
use icelock_trust::{Error, Label, LabelScheme, Result, text};

use crate::{Column, ColumnType, JsonSchema, QualityRule, Reading, json_schema, odcs};

/// The id of the request that brought a row in.
pub const DELIVERY_COLUMN: &str = "_delivery";
/// A row's position in its delivery, from 1.
pub const RECORD_COLUMN: &str = "_record";

/// What a feed's rows must be.
#[derive(Debug, Clone)]
pub struct Contract {
    pub source: Source,
    pub id: String,
    pub version: String,
    /// The name of the schema object that the rows belong to.
    pub object: String,
    /// Its `id` and `physicalName`, by which a relationship may also refer to it.
    pub object_aliases: Vec<String>,
    pub columns: Vec<Column>,
    /// Positions in `columns`.
    pub primary_key: Vec<usize>,
    pub quality: Vec<QualityRule>,
    pub relationships: Vec<Relationship>,
    /// What each record as a whole must be.
    pub record_schema: Option<JsonSchema>,
    pub reading: Reading,
    /// How often a delivery is promised.
    pub frequency: Option<Duration>,
}

/// A foreign key: where none of these columns is null, their values must be those of a row in another table.
#[derive(Debug, Clone)]
pub struct Relationship {
    /// Positions in the contract's columns.
    pub columns: Vec<usize>,
    /// An object, by any of its names, or a table.
    pub target: String,
    /// By name or by id.
    pub target_columns: Vec<String>,
    pub place: String,
}

impl Contract {
    /// Fails on any rule that could not be enforced. `object` may be left out if the contract has only one.
    pub fn parse(source: &Source, object: Option<&str>) -> Result<Self> {
        let names = Self::objects(source)?;
        let refuse = |problem: String, hint: String| Err(Error::invalid(problem).at(&source.name).hint(hint));
        let chosen = match (object, &names[..]) {
            (_, []) => {
                return refuse(
                    "the contract describes no columns".into(),
                    "add an object with `properties` under `schema`".into(),
                );
            }
            (None, [only]) => only,
            (None, _) => {
                let hint = format!(
                    "choose one of {} with the feed's `object`, or with --object",
                    text::clipped(&text::list(&names))
                );
                return refuse("the contract has several objects, and a feed fills one table".into(), hint);
            }
            (Some(name), _) if names.iter().any(|known| known == name) => name,
            (Some(name), _) => {
                return refuse(
                    format!("the contract has no object {name}"),
                    text::suggest(name, names.iter().map(String::as_str)),
                );
            }
        };
        let root = Node::parse(source)?;
        if json_schema::is_one(&root) { json_schema::read(source, &root) } else { odcs::read(source, &root, chosen) }
    }

    /// The names of those of its objects that have columns.
    pub fn objects(source: &Source) -> Result<Vec<String>> {
        let root = Node::parse(source)?;
        if json_schema::is_one(&root) { Ok(vec![json_schema::OBJECT.to_owned()]) } else { odcs::objects(&root) }
    }

    /// No columns yet: under it, a sample is read to find out which it has.
    pub fn blank() -> Self {
        Self::named(&Source::new("a draft", Vec::new()), "")
    }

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
        }
    }

    /// For the files of a whole table. They have the columns of origin too.
    pub fn for_stored_rows(mut self) -> Self {
        let origin = [(DELIVERY_COLUMN, ColumnType::String), (RECORD_COLUMN, ColumnType::Long)];
        self.columns.extend(
            origin.map(|(name, kind)| Column { required: true, ..Column::new(name, kind, self.source.name.clone()) }),
        );
        self
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn names(&self, positions: &[usize]) -> Vec<String> {
        positions.iter().map(|&position| self.columns[position].name.clone()).collect()
    }

    /// The shape of typed rows.
    pub fn arrow_schema(&self) -> SchemaRef {
        Arc::new(Schema::new(self.columns.iter().map(Column::field).collect::<Vec<_>>()))
    }

    /// The label of each column whose classification restricts who may see it. That of a nested field counts
    /// for its whole column.
    pub fn classified(&self, scheme: &LabelScheme) -> Result<BTreeMap<String, Label>> {
        let mut labels = BTreeMap::<String, Label>::new();
        for (column, written) in
            self.columns.iter().flat_map(|column| column.classifications.iter().map(move |written| (column, written)))
        {
            let place = format!("{}: the classification of {}", column.place, column.name);
            let label = scheme.parse(written).map_err(|error| error.at(place))?;
            if !label.is_lowest() {
                labels
                    .entry(column.name.clone())
                    .and_modify(|highest| *highest = highest.join(&label))
                    .or_insert(label);
            }
        }
        Ok(labels)
    }
}

/// Many engines ignore case in column names, so two that differ only by case would be one to them.
pub(crate) fn check_name(node: &Node, name: &str, earlier: &[Column]) -> Result<()> {
    let folded = name.to_lowercase();
    let problem = if name.trim().is_empty() {
        "a column needs a name".to_owned()
    } else if [DELIVERY_COLUMN, RECORD_COLUMN].contains(&folded.as_str()) {
        format!("icelock itself adds the column {folded}")
    } else if earlier.iter().any(|column| column.name.to_lowercase() == folded) {
        format!("the column {name} is declared twice")
    } else {
        return Ok(());
    };
    Err(node.error(problem).hint("rename the column"))
}

/// A rule that is skipped would look like a rule that passed.
pub(crate) fn unenforceable(node: &Node, what: impl std::fmt::Display) -> Error {
    node.error(format!("icelock cannot enforce {what}"))
}

pub(crate) fn find_column(node: &Node, name: &str, columns: &[Column]) -> Result<usize> {
    let by_id = || columns.iter().position(|column| column.id.as_deref() == Some(name));
    columns.iter().position(|column| column.name == name).or_else(by_id).ok_or_else(|| {
        node.error(format!("the contract has no column {name}"))
            .hint(text::suggest(name, columns.iter().map(|column| column.name.as_str())))
    })
}
