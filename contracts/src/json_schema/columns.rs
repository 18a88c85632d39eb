//! Derives the columns of a table that can hold whatever a schema admits. A value that has no
//! single type is kept as JSON text.

use icelock_base::Result;
use icelock_site::yaml::Node;

use super::joined::JoinedSchema;
use super::{EXTENSION, settings};
use crate::contract::{check_name, unenforceable};
use crate::odcs::PhysicalType;
use crate::{Column, ColumnType, JsonText, MAX_CONTRACT_FIELDS, MAX_NESTING_DEPTH, Notation};

/// Walks a schema and builds its columns.
pub struct ColumnBuilder<'a> {
    root: &'a Node,
    notation: &'a Notation,
    /// The schemas whose columns are being built, outermost first. They show when a schema contains
    /// itself, and so has no fixed columns.
    ancestors: Vec<&'a Node>,
    /// The number of columns and nested fields so far.
    field_count: usize,
}

impl<'a> ColumnBuilder<'a> {
    pub fn new(root: &'a Node, notation: &'a Notation) -> Self {
        Self {
            root,
            notation,
            ancestors: Vec::new(),
            field_count: 0,
        }
    }

    /// Builds a column for each property of the record.
    pub fn table_columns(mut self) -> Result<Vec<Column>> {
        let columns = self.fields(&JoinedSchema::new(self.root, vec![self.root]))?;
        if columns.is_empty() {
            let hint = "describe one record, as an object with properties, also where files \
                 hold an array of them";
            return Err(self.root.error("the schema has no `properties`").hint(hint));
        }
        Ok(columns)
    }

    /// Builds a column for each property of an object, including those that it has only under some
    /// condition.
    fn fields(&mut self, object: &JoinedSchema<'a>) -> Result<Vec<Column>> {
        let unconditional = Vec::from_iter(object.all("properties").flat_map(Node::entries));
        let possible = Vec::from_iter(
            object
                .with_branches()
                .all("properties")
                .flat_map(Node::entries),
        );

        let mut columns = Vec::<Column>::new();
        for (key, _) in unconditional.iter().chain(&possible) {
            let name = key.text()?;
            if columns.iter().any(|column| column.name == name) {
                continue;
            }
            check_name(key, name, &columns)?;

            let related = schemas_of_property(&possible, name);
            let mut schemas = schemas_of_property(&unconditional, name);
            if schemas.is_empty() {
                schemas.clone_from(&related);
            }

            let column = self.column(key, name, schemas, related)?;
            let key_is_required = object.requires(name);
            columns.push(Column {
                required: column.required && key_is_required,
                is_kept_as_null: key_is_required,
                ..column
            });
        }
        Ok(columns)
    }

    /// Builds the column that is declared at `place`. It is `required` if it cannot be null.
    /// `schemas` decide its type, and `related` are all the schemas that may apply to it.
    fn column(
        &mut self,
        place: &'a Node,
        name: &str,
        schemas: Vec<&'a Node>,
        related: Vec<&'a Node>,
    ) -> Result<Column> {
        let joined = JoinedSchema::new(self.root, schemas);
        let mut types = joined.types();
        let required = !types.is_empty() && !types.contains(&"null");
        types.retain(|kind| *kind != "null");

        let (kind, children) = self.layout(place, &joined, &types)?;
        let mut column = Column {
            required,
            children,
            ..Column::new(name, kind, place.place())
        };
        column.description = joined.first_text("description").map(str::to_owned);
        column.bytes_encoding = joined.bytes_encoding().unwrap_or_default();
        let may_be_string = types.is_empty() || types.contains(&"string");
        column.json_text = if may_be_string {
            JsonText::ValueOrString
        } else {
            JsonText::Value
        };

        let overrides = joined
            .all(EXTENSION)
            .flat_map(|extension| settings(extension, Notation::SETTINGS));
        column.notation = self.notation.with_overrides(&Vec::from_iter(overrides))?;
        column.time_text = column.notation.time_text(column.kind, None);

        let listed = joined
            .all("enum")
            .flat_map(|values| values.list().unwrap_or_default());
        column.listed_texts = listed
            .filter_map(|value| value.text().ok())
            .map(str::to_owned)
            .collect();

        if let Some(written) = joined
            .all(EXTENSION)
            .find_map(|extension| extension.get("physicalType"))
        {
            column.kind = physical_number_type(written, column.kind)?;
        }
        let is_top_level = self.ancestors.is_empty();
        if is_top_level {
            column.classifications = self.classifications(related)?;
        }
        Ok(column)
    }

    /// Chooses a column's type and builds its children. `types` must not include null.
    fn layout(
        &mut self,
        place: &'a Node,
        joined: &JoinedSchema<'a>,
        types: &[&str],
    ) -> Result<(ColumnType, Vec<Column>)> {
        self.field_count += 1;
        let is_ancestor = |node: &Node| {
            self.ancestors
                .iter()
                .any(|ancestor| std::ptr::eq(*ancestor, node))
        };
        let is_recursive = is_ancestor(place) || joined.all("properties").any(is_ancestor);
        let may_nest = self.ancestors.len() < MAX_NESTING_DEPTH
            && self.field_count < MAX_CONTRACT_FIELDS
            && !is_recursive;

        self.ancestors
            .push(joined.all("properties").next().unwrap_or(place));
        let layout = match (types, joined.subschema("items")) {
            (["object"], _) if may_nest => self.object_layout(place, joined)?,
            (["array"], Some(items)) if may_nest && !joined.has("prefixItems") => {
                let element = self.column(items, "element", vec![items], vec![items])?;
                (ColumnType::List, vec![element])
            }
            _ => (joined.flat_kind(types), Vec::new()),
        };
        self.ancestors.pop();
        Ok(layout)
    }

    /// Lays an object out as a struct if its keys are fixed, as a map if one schema covers all its
    /// values, and otherwise as JSON text.
    fn object_layout(
        &mut self,
        place: &Node,
        object: &JoinedSchema<'a>,
    ) -> Result<(ColumnType, Vec<Column>)> {
        let has_fields = object
            .with_branches()
            .all("properties")
            .any(|fields| !fields.entries().is_empty());
        let has_patterns = object.has("patternProperties");
        let allows_additional = object
            .all("additionalProperties")
            .any(|others| !matches!(others.flag(), Ok(false)));
        if has_fields && !has_patterns && !allows_additional {
            return Ok((ColumnType::Struct, self.fields(object)?));
        }

        if !has_fields
            && !has_patterns
            && let Some(values) = object.subschema("additionalProperties")
        {
            let key = Column::new("key", ColumnType::String, place.place());
            let value = self.column(values, "value", vec![values], vec![values])?;
            return Ok((ColumnType::Map, vec![Column::map_entry(key, value)]));
        }
        Ok((ColumnType::Json, Vec::new()))
    }

    /// Collects the classifications from anywhere beneath a column, since much of that may end up
    /// inside one JSON text.
    fn classifications(&self, schemas: Vec<&'a Node>) -> Result<Vec<String>> {
        let mut found = Vec::new();
        for schema in JoinedSchema::new(self.root, schemas).descendants() {
            // The root's `x-icelock` holds the settings of the whole contract.
            if std::ptr::eq(schema, self.root) {
                continue;
            }
            let Some(extension) = schema.get(EXTENSION) else {
                continue;
            };
            extension
                .require_known_keys(&[&["classification", "physicalType"], Notation::SETTINGS])?;
            if let Some(classification) = extension.text_of("classification")? {
                found.push(classification.to_owned());
            }
        }
        Ok(found)
    }
}

/// Returns each schema that `properties`, which are pairs of a key and a schema, declare for the
/// key `name`.
fn schemas_of_property<'a>(properties: &[&'a (Node, Node)], name: &str) -> Vec<&'a Node> {
    let mut schemas = Vec::new();
    for &property in properties {
        let (key, schema) = property;
        if key.text().is_ok_and(|key| key == name) {
            schemas.push(schema);
        }
    }
    schemas
}

/// Reads the `physicalType` of a column whose type would otherwise be `inferred`. Both types must
/// be numeric.
fn physical_number_type(written: &Node, inferred: ColumnType) -> Result<ColumnType> {
    let kind = match PhysicalType::parse(written.text()?).kind() {
        Ok(Some(kind)) if kind.is_numeric() && inferred.is_numeric() => kind,
        _ => {
            let problem = "only a number can be stored in another type";
            return Err(written
                .error(problem)
                .hint("give one such as int or decimal(15,2)"));
        }
    };

    // The validator compares numbers as floats, which keep only 15 digits.
    if matches!(
        kind,
        ColumnType::Decimal {
            precision: 16..,
            ..
        }
    ) {
        return Err(unenforceable(written, "a schema on more than 15 digits")
            .hint("use a narrower decimal, or an ODCS contract"));
    }
    Ok(kind)
}
