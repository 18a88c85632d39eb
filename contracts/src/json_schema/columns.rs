//! The table that holds what a schema admits. What has no one type is kept as JSON text.

use icelock_site::yaml::Node;
use icelock_trust::Result;

use super::{EXTENSION, at_pointer};
use crate::contract::check_name;
use crate::odcs::Physical;
use crate::{Column, ColumnType, DEEPEST_NESTING, MOST_FIELDS, Reading};

/// Schemas that all apply to one value.
#[derive(Default)]
struct Joined<'a> {
    parts: Vec<&'a Node>,
    /// One of them is a choice between null and something else.
    is_nullable: bool,
}

pub struct Columns<'a> {
    root: &'a Node,
    reading: &'a Reading,
    /// What is being laid out, outermost first. A schema that contains itself has no fixed columns.
    open: Vec<&'a Node>,
    count: usize,
}

impl<'a> Columns<'a> {
    pub fn new(root: &'a Node, reading: &'a Reading) -> Self {
        Self { root, reading, open: Vec::new(), count: 0 }
    }

    /// Also returns the properties that must be there, if only as null.
    pub fn of_table(mut self) -> Result<(Vec<Column>, Vec<String>)> {
        let record = self.join(vec![self.root]);
        let columns = self.fields(&record)?;
        if columns.is_empty() {
            return Err(self
                .root
                .error("the schema has no `properties`")
                .hint("describe one record, as an object with properties"));
        }
        Ok((columns, record.required().map(str::to_owned).collect()))
    }

    /// Follows `$ref`, `allOf`, and a choice whose only other branch is null.
    fn join(&self, mut waiting: Vec<&'a Node>) -> Joined<'a> {
        let mut joined = Joined::default();
        waiting.reverse();
        while let Some(schema) = waiting.pop() {
            if joined.parts.iter().any(|part| std::ptr::eq(*part, schema)) {
                continue;
            }
            joined.parts.push(schema);
            waiting.extend(list(schema, "allOf").iter().rev());
            waiting.extend(word(schema, "$ref").and_then(|target| {
                at_pointer(
                    self.root,
                    target.strip_prefix("#").filter(|pointer| pointer.is_empty() || pointer.starts_with('/'))?,
                )
            }));
            for choices in [list(schema, "anyOf"), list(schema, "oneOf")] {
                if let [only] = Vec::from_iter(choices.iter().filter(|choice| word(choice, "type") != Some("null")))[..]
                {
                    joined.is_nullable |= choices.len() > 1;
                    waiting.push(only);
                }
            }
        }
        joined
    }

    fn fields(&mut self, object: &Joined<'a>) -> Result<Vec<Column>> {
        let declared = Vec::from_iter(object.all("properties").flat_map(Node::entries));
        let mut columns = Vec::<Column>::new();
        for (key, _) in &declared {
            let name = key.text()?;
            if columns.iter().any(|column| column.name == name) {
                continue;
            }
            check_name(key, name, &columns)?;
            let schemas = declared.iter().filter(|(other, _)| other.text().is_ok_and(|other| other == name));
            let column = self.column(key, name, schemas.map(|(_, schema)| schema).collect())?;
            columns.push(Column {
                required: column.required && object.required().any(|required| required == name),
                ..column
            });
        }
        Ok(columns)
    }

    /// It is `required` if it cannot be null.
    fn column(&mut self, place: &'a Node, name: &str, schemas: Vec<&'a Node>) -> Result<Column> {
        let joined = self.join(schemas);
        let types =
            joined.all("type").next().map(|kind| kind.list().unwrap_or(std::slice::from_ref(kind))).unwrap_or_default();
        let mut types = Vec::from_iter(types.iter().filter_map(|kind| kind.text().ok()));
        let mut column = Column::new(name, ColumnType::Json, place.place());
        column.required = !joined.is_nullable && !types.is_empty() && !types.contains(&"null");
        types.retain(|kind| *kind != "null");
        self.count += 1;
        let may_nest = self.open.len() < DEEPEST_NESTING
            && self.count < MOST_FIELDS
            && !self
                .open
                .iter()
                .any(|open| joined.all("properties").chain([place]).any(|part| std::ptr::eq(*open, part)));
        let outside = self.open.len();
        self.open.push(joined.all("properties").next().unwrap_or(place));
        (column.kind, column.children) = match (&types[..], may_nest) {
            (["object"], true) => self.object(place, &joined)?,
            (["array"], true) => match joined.schema("items").filter(|_| joined.all("prefixItems").next().is_none()) {
                Some(items) => (ColumnType::List, vec![self.column(items, "element", vec![items])?]),
                None => (ColumnType::Json, Vec::new()),
            },
            _ => (joined.flat_kind(&types), Vec::new()),
        };
        self.open.truncate(outside);

        column.description = joined.word("description").map(str::to_owned);
        for extension in joined
            .all(EXTENSION)
            .filter(|extension| self.root.get(EXTENSION).is_none_or(|own| !std::ptr::eq(own, *extension)))
        {
            extension.allow(&[&["classification", "physicalType"]])?;
            column.classification = extension.text_of("classification")?.map(str::to_owned).or(column.classification);
            if let Some(written) = extension.get("physicalType") {
                let kind = Physical::parse(written.text()?)
                    .kind()
                    .ok()
                    .flatten()
                    .filter(|kind| kind.is_numeric() && column.kind.is_numeric());
                column.kind = kind.ok_or_else(|| {
                    written
                        .error("only a number can be stored in another type")
                        .hint("give one such as int or decimal(15,2)")
                })?;
            }
        }
        column.time_text.format = self.reading.date_format.clone().filter(|_| column.kind == ColumnType::Date);
        Ok(column)
    }

    fn object(&mut self, place: &Node, object: &Joined<'a>) -> Result<(ColumnType, Vec<Column>)> {
        let (has_fields, others) = (
            object.all("properties").any(|fields| !fields.entries().is_empty()),
            object.schema("additionalProperties"),
        );
        Ok(match (has_fields, others) {
            _ if object.all("patternProperties").next().is_some() => (ColumnType::Json, Vec::new()),
            (true, None) => (ColumnType::Struct, self.fields(object)?),
            (false, Some(values)) => {
                let key = Column::new("key", ColumnType::String, place.place());
                (ColumnType::Map, vec![Column::entry_of(key, self.column(values, "value", vec![values])?)])
            }
            _ => (ColumnType::Json, Vec::new()),
        })
    }
}

impl<'a> Joined<'a> {
    fn all(&self, keyword: &'static str) -> impl Iterator<Item = &'a Node> {
        self.parts.iter().filter_map(move |part| part.get(keyword))
    }

    fn word(&self, keyword: &'static str) -> Option<&'a str> {
        self.all(keyword).next()?.text().ok()
    }

    /// One that says something: not `true`, `false` or `{}`.
    fn schema(&self, keyword: &'static str) -> Option<&'a Node> {
        self.all(keyword).find(|schema| !schema.entries().is_empty())
    }

    fn required(&self) -> impl Iterator<Item = &'a str> {
        self.parts.iter().flat_map(|part| list(part, "required")).filter_map(|name| name.text().ok())
    }

    fn flat_kind(&self, types: &[&str]) -> ColumnType {
        let listed = || {
            self.all("enum")
                .flat_map(|values| values.list().unwrap_or_default())
                .chain(self.all("const"))
                .filter(|value| !value.is_null())
        };
        let is_string =
            |value: &Node| value.text().is_ok_and(|text| serde_json::from_str::<serde_json::Value>(text).is_err());
        match (types, self.word("format")) {
            (["string"], Some("date")) => ColumnType::Date,
            (["string"], Some("date-time")) => ColumnType::Timestamptz,
            (["string"], Some("uuid")) => ColumnType::Uuid,
            (["string"], _) if self.word("contentEncoding") == Some("base64") => ColumnType::Binary,
            (["string"], _) => ColumnType::String,
            (["integer"], _) => ColumnType::Long,
            (["number"] | ["integer", "number"] | ["number", "integer"], _) => ColumnType::Double,
            (["boolean"], _) => ColumnType::Boolean,
            ([], _) if listed().next().is_some() && listed().all(is_string) => ColumnType::String,
            _ => ColumnType::Json,
        }
    }
}

fn list<'a>(schema: &'a Node, keyword: &str) -> &'a [Node] {
    schema.list_of(keyword).unwrap_or_default()
}

fn word<'a>(schema: &'a Node, keyword: &str) -> Option<&'a str> {
    schema.text_of(keyword).ok().flatten()
}
