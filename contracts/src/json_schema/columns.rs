//! The table that holds what a schema admits. What has no one type is kept as JSON text.

use icelock_site::yaml::Node;
use icelock_trust::Result;

use super::joined::Joined;
use super::{EXTENSION, settings};
use crate::contract::{check_name, unenforceable};
use crate::odcs::Physical;
use crate::{Column, ColumnType, DEEPEST_NESTING, JsonText, MOST_FIELDS, Notation};

pub struct Columns<'a> {
    root: &'a Node,
    notation: &'a Notation,
    /// What is being laid out, outermost first. A schema that contains itself has no fixed columns.
    open: Vec<&'a Node>,
    count: usize,
}

impl<'a> Columns<'a> {
    pub fn new(root: &'a Node, notation: &'a Notation) -> Self {
        Self { root, notation, open: Vec::new(), count: 0 }
    }

    pub fn of_table(mut self) -> Result<Vec<Column>> {
        let columns = self.fields(&Joined::of(self.root, vec![self.root]))?;
        if columns.is_empty() {
            return Err(self
                .root
                .error("the schema has no `properties`")
                .hint("describe one record, as an object with properties, also where files hold an array of them"));
        }
        Ok(columns)
    }

    fn fields(&mut self, object: &Joined<'a>) -> Result<Vec<Column>> {
        let always = Vec::from_iter(object.all("properties").flat_map(Node::entries));
        let sometimes = Vec::from_iter(object.with_branches().all("properties").flat_map(Node::entries));
        let mut columns = Vec::<Column>::new();
        for (key, _) in always.iter().chain(&sometimes) {
            let name = key.text()?;
            if columns.iter().any(|column| column.name == name) {
                continue;
            }
            check_name(key, name, &columns)?;
            let of = |declared: &[&'a (Node, Node)]| {
                Vec::from_iter(
                    declared
                        .iter()
                        .filter(|(other, _)| other.text().is_ok_and(|other| other == name))
                        .map(|(_, schema)| schema),
                )
            };
            let column = self.column(
                key,
                name,
                Some(of(&always)).filter(|own| !own.is_empty()).unwrap_or(of(&sometimes)),
                of(&sometimes),
            )?;
            let is_always_there = object.requires(name);
            columns.push(Column {
                required: column.required && is_always_there,
                is_kept_as_null: is_always_there,
                ..column
            });
        }
        Ok(columns)
    }

    /// It is `required` if it cannot be null. `related` are the schemas that may apply to it.
    fn column(
        &mut self,
        place: &'a Node,
        name: &str,
        schemas: Vec<&'a Node>,
        related: Vec<&'a Node>,
    ) -> Result<Column> {
        let joined = Joined::of(self.root, schemas);
        let (mut types, mut column) = (joined.types(), Column::new(name, ColumnType::Json, place.place()));
        column.required = !types.is_empty() && !types.contains(&"null");
        types.retain(|kind| *kind != "null");
        self.count += 1;
        let is_inside_itself =
            self.open.iter().any(|open| joined.all("properties").chain([place]).any(|part| std::ptr::eq(*open, part)));
        let may_nest = self.open.len() < DEEPEST_NESTING && self.count < MOST_FIELDS && !is_inside_itself;
        self.open.push(joined.all("properties").next().unwrap_or(place));
        (column.kind, column.children) = match (&types[..], joined.schema("items")) {
            (["object"], _) if may_nest => self.object(place, &joined)?,
            (["array"], Some(items)) if may_nest && !joined.has("prefixItems") => {
                (ColumnType::List, vec![self.column(items, "element", vec![items], vec![items])?])
            }
            _ => (joined.flat_kind(&types), Vec::new()),
        };
        self.open.pop();

        column.description = joined.word("description").map(str::to_owned);
        column.bytes_text = joined.bytes_text().unwrap_or_default();
        column.json_text =
            if types.is_empty() || types.contains(&"string") { JsonText::ValueOrString } else { JsonText::Value };
        let own = joined.all(EXTENSION).flat_map(|extension| settings(extension, Notation::SETTINGS));
        column.notation = self.notation.with(&Vec::from_iter(own))?;
        column.time_text = column.notation.time_text(column.kind, None);
        let listed = joined.all("enum").flat_map(|values| values.list().unwrap_or_default());
        column.listed_texts = listed.filter_map(|value| value.text().ok()).map(str::to_owned).collect();
        if let Some(written) = joined.all(EXTENSION).find_map(|extension| extension.get("physicalType")) {
            column.kind = stored_number(written, column.kind)?;
        }
        if self.open.is_empty() {
            column.classifications = self.classifications(related)?;
        }
        Ok(column)
    }

    /// From anywhere beneath a column, since much of that may end up inside one JSON text.
    fn classifications(&self, schemas: Vec<&'a Node>) -> Result<Vec<String>> {
        let mut found = Vec::new();
        for schema in
            Joined::of(self.root, schemas).everything().into_iter().filter(|schema| !std::ptr::eq(*schema, self.root))
        {
            let Some(extension) = schema.get(EXTENSION) else { continue };
            extension.allow(&[&["classification", "physicalType"], Notation::SETTINGS])?;
            found.extend(extension.text_of("classification")?.map(str::to_owned));
        }
        Ok(found)
    }

    fn object(&mut self, place: &Node, object: &Joined<'a>) -> Result<(ColumnType, Vec<Column>)> {
        let has_fields = object.with_branches().all("properties").any(|fields| !fields.entries().is_empty());
        let is_open = object.has("patternProperties")
            || object.all("additionalProperties").any(|others| !others.flag().is_ok_and(|allowed| !allowed));
        Ok(match object.schema("additionalProperties") {
            _ if has_fields && !is_open => (ColumnType::Struct, self.fields(object)?),
            Some(values) if !has_fields && !object.has("patternProperties") => {
                let key = Column::new("key", ColumnType::String, place.place());
                (
                    ColumnType::Map,
                    vec![Column::entry_of(key, self.column(values, "value", vec![values], vec![values])?)],
                )
            }
            _ => (ColumnType::Json, Vec::new()),
        })
    }
}

fn stored_number(written: &Node, usual: ColumnType) -> Result<ColumnType> {
    match Physical::parse(written.text()?).kind().ok().flatten().filter(|kind| kind.is_numeric() && usual.is_numeric())
    {
        // The validator compares numbers as floats.
        Some(ColumnType::Decimal { precision: 16.., .. }) => {
            Err(unenforceable(written, "a schema on more than 15 digits")
                .hint("use a narrower decimal, or an ODCS contract"))
        }
        Some(kind) => Ok(kind),
        None => Err(written
            .error("only a number can be stored in another type")
            .hint("give one such as int or decimal(15,2)")),
    }
}
