//! An ODCS property as a column of one Iceberg type.

use std::collections::BTreeSet;

use icelock_site::yaml::Node;
use icelock_trust::{Result, text};

use super::physical::Physical;
use super::rules::{allowed_values, value_set};
use super::{ELEMENT_KEYS, constraints, settings};
use crate::bytes::BytesText;
use crate::column::Test;
use crate::contract::{check_name, unenforceable};
use crate::reading::time_format;
use crate::time::TimeText;
use crate::{Column, ColumnType, Constraint, DEEPEST_NESTING, JsonText, MOST_FIELDS, Notation};

const PROPERTY_KEYS: &[&str] = &[
    "primaryKey",
    "primaryKeyPosition",
    "logicalTypeOptions",
    "required",
    "unique",
    "partitioned",
    "partitionKeyPosition",
    "classification",
    "encryptedName",
    "transformSourceObjects",
    "transformLogic",
    "transformDescription",
    "examples",
    "criticalDataElement",
    "items",
    "enum",
    "map",
    "semanticType",
];
const LOGICAL_TYPES: [&str; 11] =
    ["string", "integer", "number", "boolean", "date", "timestamp", "time", "object", "array", "map", "vector"];

pub struct Properties {
    /// That of the contract, or of the property whose fields are being read.
    notation: Notation,
    /// YAML's aliases can make a short file describe any number.
    count: usize,
}

impl Properties {
    pub fn new(notation: &Notation) -> Self {
        Self { notation: notation.clone(), count: 0 }
    }

    /// The `properties` of an object, which is the table itself at depth 0.
    pub fn fields(&mut self, object: &Node, depth: usize) -> Result<Vec<Column>> {
        let mut columns = Vec::new();
        for node in object.list_of("properties")? {
            let name = node.require("name")?.text()?;
            check_name(node, name, &columns)?;
            columns.push(self.read(node, name, depth)?);
        }
        Ok(columns)
    }

    pub fn read(&mut self, node: &Node, name: &str, depth: usize) -> Result<Column> {
        node.allow(&[ELEMENT_KEYS, PROPERTY_KEYS])?;
        self.count += 1;
        if depth > DEEPEST_NESTING || self.count > MOST_FIELDS {
            return Err(node
                .error("the contract has too many fields, or nests them too deeply")
                .hint("flatten or split it"));
        }
        let own = self.notation.with(&settings(node, Notation::SETTINGS)?)?;
        let outer = std::mem::replace(&mut self.notation, own);
        let mut column = match self.nested(node, name, depth)? {
            Some(nested) => nested,
            None => flat(node, name, &self.notation)?,
        };
        let notation = std::mem::replace(&mut self.notation, outer);
        let (is_key, unique) = (node.flag_of("primaryKey")? == Some(true), node.flag_of("unique")? == Some(true));
        let mut has_rules = !node.list_of("relationships")?.is_empty();
        for rule in node.list_of("quality")? {
            match allowed_values(rule).filter(|_| depth > 0 && !column.kind.is_nested()) {
                Some(list) => column.constraints.push(one_of(list, &column)?),
                None => has_rules = true,
            }
        }
        if ((is_key || unique) && (depth > 0 || column.kind.is_nested())) || (has_rules && depth > 0) {
            return Err(unenforceable(
                node,
                format_args!("a key, a relationship or a quality rule on {name}, which is nested"),
            )
            .hint("write it as a rule of `type: sql` on the object"));
        }
        Ok(Column {
            id: node.text_of("id")?.map(str::to_owned),
            physical_name: node.text_of("physicalName")?.map(str::to_owned),
            description: node.text_of("description")?.map(str::to_owned),
            required: node.flag_of("required")? == Some(true) || is_key,
            classifications: column
                .family()
                .iter()
                .flat_map(|part| part.classifications.clone())
                .chain(node.text_of("classification")?.map(str::to_owned))
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
            unique,
            notation,
            ..column
        })
    }
}

fn flat(node: &Node, name: &str, notation: &Notation) -> Result<Column> {
    let physical = node.text_of("physicalType")?.map(Physical::parse).unwrap_or_default();
    let options = node.get("logicalTypeOptions");
    let option = |key| options.and_then(|options| options.get(key));
    let zone_is_written = option("timezone").map(Node::flag).transpose()? == Some(true);

    let mut kind = kind(node, name, &physical, option("format").map(Node::text).transpose()?)?;
    match kind {
        ColumnType::Timestamp if zone_is_written => kind = ColumnType::Timestamptz,
        ColumnType::Time if zone_is_written => {
            return Err(
                unenforceable(node, "a time of day with a zone").hint("send a timestamp, or a time without a zone")
            );
        }
        _ => {}
    }
    let mut time_text = TimeText::default();
    if matches!(kind, ColumnType::Date | ColumnType::Time | ColumnType::Timestamp | ColumnType::Timestamptz) {
        // These are JSON Schema's names for ISO 8601.
        let pattern = option("format").filter(|format| !matches!(format.text(), Ok("date" | "date-time" | "time")));
        time_text = notation.time_text(kind, pattern.map(time_format).transpose()?);
    }
    let zone = option("defaultTimezone").map(time_zone).transpose()?;
    // `timezone: true` promises a zone in every value, so none is assumed for one that lacks it.
    time_text.assumed_zone = zone.filter(|_| !zone_is_written);

    let mut column = Column {
        constraints: constraints::read(kind, &physical, options, &time_text, zone)?,
        bytes_text: match option("format").map(Node::text).transpose()? {
            Some("hex") => BytesText::Hex,
            Some("byte") => BytesText::Base64,
            _ => BytesText::Unstated,
        },
        json_text: if node.text_of("logicalType")? == Some("string") { JsonText::InString } else { JsonText::Value },
        time_text,
        ..Column::new(name, kind, node.place())
    };
    if let Some(list) = node.get("enum") {
        column.constraints.push(one_of(list, &column)?);
    }
    Ok(column)
}

fn one_of(list: &Node, column: &Column) -> Result<Constraint> {
    let values = value_set(list, column)?;
    let breach = format!("is not one of the {} allowed values", values.count());
    Ok(Constraint { test: Test::OneOf(values), breach })
}

fn time_zone(node: &Node) -> Result<chrono_tz::Tz> {
    let name = node.text()?;
    name.parse()
        .map_err(|_| node.error(format!("{name:?} is not a time zone")).hint("use a name such as Europe/Berlin"))
}

fn kind(node: &Node, name: &str, physical: &Physical, format: Option<&str>) -> Result<ColumnType> {
    use ColumnType::{Boolean, Date, Decimal, Double, Float, Int, Long, String, Time, Timestamp, Timestamptz};
    let logical = node.text_of("logicalType")?;
    if node.text_of("physicalType")?.is_some_and(|written| written.ends_with("[]")) {
        return Err(node
            .error(format!("the physicalType of {name} is an array, and its logicalType is not"))
            .hint("give it `logicalType: array` and `items`"));
    }
    let stored = physical
        .kind()
        .map_err(|problem| node.error(problem).hint("write it like decimal(15,2), with at most 38 digits"))?;
    Ok(match (logical, stored) {
        (None, Some(kind))
        | (Some("integer"), Some(kind @ (Int | Long | Decimal { scale: 0, .. })))
        | (Some("number"), Some(kind @ (Int | Long | Float | Double | Decimal { .. })))
        // ODCS 3.0 has no logical type for timestamps and times but `date`.
        | (Some("date"), Some(kind @ (Time | Timestamp | Timestamptz)))
        | (Some("timestamp"), Some(kind @ Timestamptz)) => kind,
        (Some("string"), Some(kind)) if kind.is_bytes() || matches!(kind, ColumnType::Uuid | ColumnType::Json) => kind,
        (Some("array"), Some(kind)) if kind.is_bytes() => kind,
        (Some("string"), _) => String,
        (Some("integer"), _) if matches!(format, Some("i8" | "i16" | "i32" | "u8" | "u16")) => Int,
        (Some("integer"), _) => Long,
        (Some("number"), _) if format == Some("f32") => Float,
        (Some("number"), _) => Double,
        (Some("boolean"), _) => Boolean,
        (Some("date"), None) if format == Some("date-time") => Timestamp,
        (Some("date"), _) => Date,
        (Some("timestamp"), _) => Timestamp,
        (Some("time"), _) => Time,
        (Some(unknown), _) => {
            return Err(node.error(format!("`{unknown}` is not a logicalType")).hint(text::suggest(unknown, LOGICAL_TYPES)));
        }
        (None, None) => physical.fallback(),
    })
}
