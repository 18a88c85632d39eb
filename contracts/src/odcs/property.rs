//! Reads an ODCS property as a column of one Iceberg type.

use std::collections::BTreeSet;

use icelock_base::{Result, text};
use icelock_site::yaml::Node;

use super::physical::PhysicalType;
use super::rules::{allowed_values, value_set};
use super::{ELEMENT_KEYS, constraints, entry, settings};
use crate::bytes::BytesEncoding;
use crate::column::Test;
use crate::contract::{check_name, unenforceable};
use crate::reading::time_format;
use crate::time::TimeText;
use crate::{
    Column, ColumnType, Constraint, JsonText, MAX_CONTRACT_FIELDS, MAX_NESTING_DEPTH, Notation,
};

/// The keys that a property may have besides [`ELEMENT_KEYS`].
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
const LOGICAL_TYPES: [&str; 11] = [
    "string",
    "integer",
    "number",
    "boolean",
    "date",
    "timestamp",
    "time",
    "object",
    "array",
    "map",
    "vector",
];

/// Reads properties, and all that is nested in them, as columns.
pub struct PropertyReader {
    /// The notation of the contract, or of the property whose fields are being read.
    notation: Notation,
    /// The number of columns and nested fields so far. YAML's aliases can make a short file
    /// describe any number.
    field_count: usize,
}

impl PropertyReader {
    pub fn new(notation: &Notation) -> Self {
        Self {
            notation: notation.clone(),
            field_count: 0,
        }
    }

    /// Reads the `properties` of an object. At depth 0, the object is the table itself.
    pub fn fields(&mut self, object: &Node, depth: usize) -> Result<Vec<Column>> {
        let mut columns = Vec::new();
        for node in object.list_of("properties")? {
            let name = node.require("name")?.text()?;
            check_name(node, name, &columns)?;
            columns.push(self.read(node, name, depth)?);
        }
        Ok(columns)
    }

    /// Reads one property. `depth` is 0 for a column of the table, and greater for a nested field.
    pub fn read(&mut self, node: &Node, name: &str, depth: usize) -> Result<Column> {
        node.require_known_keys(&[ELEMENT_KEYS, PROPERTY_KEYS])?;
        self.field_count += 1;
        if depth > MAX_NESTING_DEPTH || self.field_count > MAX_CONTRACT_FIELDS {
            let problem = "the contract has too many fields, or nests them too deeply";
            return Err(node.error(problem).hint("flatten or split it"));
        }

        // The property's notation also applies to the fields that are nested in it, but not to the
        // next property.
        let notation = self
            .notation
            .with_overrides(&settings(node, Notation::SETTINGS)?)?;
        let outer_notation = std::mem::replace(&mut self.notation, notation);
        let mut column = match self.read_nested(node, name, depth)? {
            Some(nested) => nested,
            None => read_flat(node, name, &self.notation)?,
        };
        column.notation = std::mem::replace(&mut self.notation, outer_notation);

        let is_key = node.flag_of("primaryKey")? == Some(true);
        column.unique = node.flag_of("unique")? == Some(true);
        check_nested_rules(node, &mut column, is_key, depth)?;

        column.id = node.text_of("id")?.map(str::to_owned);
        column.physical_name = node.text_of("physicalName")?.map(str::to_owned);
        column.description = node.text_of("description")?.map(str::to_owned);
        column.required = node.flag_of("required")? == Some(true) || is_key;
        column.classifications = classifications(node, &column)?;
        Ok(column)
    }
}

/// Refuses the keys, relationships and quality rules that cannot be enforced where nesting is
/// involved. On a flat field inside a nested column, a rule that only lists the allowed values is
/// added as a constraint instead.
fn check_nested_rules(node: &Node, column: &mut Column, is_key: bool, depth: usize) -> Result<()> {
    let is_inner_field = depth > 0;
    let has_nested_type = column.kind.is_nested();

    let mut has_rules = !node.list_of("relationships")?.is_empty();
    for rule in node.list_of("quality")? {
        if is_inner_field
            && !has_nested_type
            && let Some(list) = allowed_values(rule)
        {
            let constraint = one_of(list, column)?;
            column.constraints.push(constraint);
        } else {
            has_rules = true;
        }
    }

    let has_nested_key = (is_key || column.unique) && (is_inner_field || has_nested_type);
    if has_nested_key || (has_rules && is_inner_field) {
        let what = format!(
            "a key, a relationship or a quality rule on {}, which is nested",
            column.name
        );
        return Err(
            unenforceable(node, what).hint("write it as a rule of `type: sql` on the object")
        );
    }
    Ok(())
}

/// Returns the classifications of a property and of all that is nested in its column, sorted and
/// without repeats.
fn classifications(node: &Node, column: &Column) -> Result<Vec<String>> {
    let mut all = BTreeSet::new();
    for field in column.self_and_descendants() {
        all.extend(field.classifications.iter().cloned());
    }
    if let Some(classification) = node.text_of("classification")? {
        all.insert(classification.to_owned());
    }
    Ok(all.into_iter().collect())
}

/// Reads a property that is not nested.
fn read_flat(node: &Node, name: &str, notation: &Notation) -> Result<Column> {
    let physical = node
        .text_of("physicalType")?
        .map(PhysicalType::parse)
        .unwrap_or_default();
    let options = node.get("logicalTypeOptions");
    let mut zone_is_written = false;
    let mut format = None;
    if let Some(options) = options {
        zone_is_written = options.flag_of("timezone")? == Some(true);
        format = options.text_of("format")?;
    }

    let kind = match column_type(node, name, &physical, format)? {
        ColumnType::Timestamp if zone_is_written => ColumnType::Timestamptz,
        ColumnType::TimestampNs if zone_is_written => ColumnType::TimestamptzNs,
        ColumnType::Time if zone_is_written => {
            let hint = "send a timestamp, or a time without a zone";
            return Err(unenforceable(node, "a time of day with a zone").hint(hint));
        }
        other => other,
    };

    let mut time_text = read_time_text(kind, entry(options, "format"), notation)?;
    let default_zone = match entry(options, "defaultTimezone") {
        Some(zone) => Some(time_zone(zone)?),
        None => None,
    };
    // `timezone: true` promises a zone in every value, so none is assumed for one that lacks it.
    time_text.assumed_zone = if zone_is_written { None } else { default_zone };

    let mut column = Column {
        constraints: constraints::read(kind, &physical, options, &time_text, default_zone)?,
        bytes_encoding: match format {
            Some("hex") => BytesEncoding::Hex,
            Some("byte") => BytesEncoding::Base64,
            _ => BytesEncoding::Unstated,
        },
        json_text: if node.text_of("logicalType")? == Some("string") {
            JsonText::InString
        } else {
            JsonText::Value
        },
        time_text,
        ..Column::new(name, kind, node.place())
    };
    if let Some(list) = node.get("enum") {
        column.constraints.push(one_of(list, &column)?);
    }
    Ok(column)
}

/// Works out how a column's dates or times are written, from its `format` and its notation.
fn read_time_text(
    kind: ColumnType,
    format: Option<&Node>,
    notation: &Notation,
) -> Result<TimeText> {
    if !matches!(kind, ColumnType::Date | ColumnType::Time) && !kind.is_timestamp() {
        return Ok(TimeText::default());
    }
    let pattern = match format {
        // `date`, `date-time` and `time` are not patterns, but JSON Schema's names for ISO 8601.
        Some(format) if !matches!(format.text(), Ok("date" | "date-time" | "time")) => {
            Some(time_format(format)?)
        }
        _ => None,
    };
    Ok(notation.time_text(kind, pattern))
}

/// Builds the constraint that a value must be one of those in `list`.
fn one_of(list: &Node, column: &Column) -> Result<Constraint> {
    let values = value_set(list, column)?;
    let breach = format!("is not one of the {} allowed values", values.count());
    Ok(Constraint {
        test: Test::OneOf(values),
        breach,
    })
}

fn time_zone(node: &Node) -> Result<chrono_tz::Tz> {
    let name = node.text()?;
    name.parse::<chrono_tz::Tz>().map_err(|cause| {
        node.error(format!("{name:?} is not a time zone"))
            .hint("use a name such as Europe/Berlin")
            .caused_by(cause)
    })
}

/// Chooses the type of a flat column. The physical type wins if it is a more exact form of the
/// logical one.
fn column_type(
    node: &Node,
    name: &str,
    physical: &PhysicalType,
    format: Option<&str>,
) -> Result<ColumnType> {
    let logical = node.text_of("logicalType")?;
    if node
        .text_of("physicalType")?
        .is_some_and(|written| written.ends_with("[]"))
    {
        let problem = format!("the physicalType of {name} is an array, and its logicalType is not");
        return Err(node
            .error(problem)
            .hint("give it `logicalType: array` and `items`"));
    }
    let physical_kind = physical.kind().map_err(|problem| {
        node.error(problem)
            .hint("write it like decimal(15,2), with at most 38 digits")
    })?;

    let Some(logical) = logical else {
        return Ok(physical_kind.unwrap_or_else(|| physical.fallback()));
    };
    if let Some(kind) = physical_kind
        && refines(kind, logical)
    {
        return Ok(kind);
    }

    Ok(match logical {
        "string" => ColumnType::String,
        "integer" if matches!(format, Some("i8" | "i16" | "i32" | "u8" | "u16")) => ColumnType::Int,
        "integer" => ColumnType::Long,
        "number" if format == Some("f32") => ColumnType::Float,
        "number" => ColumnType::Double,
        "boolean" => ColumnType::Boolean,
        "date" if physical_kind.is_none() && format == Some("date-time") => ColumnType::Timestamp,
        "date" => ColumnType::Date,
        "timestamp" => ColumnType::Timestamp,
        "time" => ColumnType::Time,
        unknown => {
            let hint = text::suggest(unknown, LOGICAL_TYPES);
            return Err(node
                .error(format!("`{unknown}` is not a logicalType"))
                .hint(hint));
        }
    })
}

/// Returns whether a physical type is a more exact form of the logical type.
fn refines(physical: ColumnType, logical: &str) -> bool {
    match logical {
        "integer" => matches!(
            physical,
            ColumnType::Int | ColumnType::Long | ColumnType::Decimal { scale: 0, .. }
        ),
        "number" => physical.is_numeric(),
        // ODCS 3.0 has no logical type for timestamps and times but `date`.
        "date" => physical == ColumnType::Time || physical.is_timestamp(),
        "timestamp" => physical.is_timestamp(),
        "string" => physical.is_bytes() || matches!(physical, ColumnType::Uuid | ColumnType::Json),
        "array" => physical.is_bytes(),
        _ => false,
    }
}
