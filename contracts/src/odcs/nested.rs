//! Reads the properties that hold other values: objects, arrays, maps and vectors.

use icelock_base::Result;
use icelock_site::yaml::Node;
use serde_json::json;

use super::constraints::integer_range;
use super::physical::PhysicalType;
use super::property::PropertyReader;
use super::{entry, whole_number_of};
use crate::column::Test;
use crate::contract::{find_column, unenforceable};
use crate::{Column, ColumnType, Constraint, JsonSchema, Shape};

const ARRAY_OPTIONS: &[&str] = &["minItems", "maxItems", "uniqueItems"];
const OBJECT_OPTIONS: &[&str] = &["minProperties", "maxProperties", "required"];
const VECTOR_OPTIONS: &[&str] = &[
    "dimensions",
    "elementType",
    "normalized",
    "distanceMetric",
    "embeddingModel",
    "embeddingModelVersion",
];
/// The keys that describe what a property holds, each with the logical type to which it belongs.
const CONTENT_KEYS: [(&str, &str); 3] =
    [("properties", "object"), ("items", "array"), ("map", "map")];

impl PropertyReader {
    /// Reads a nested property. Returns `None` if the property is not nested.
    pub(super) fn read_nested(
        &mut self,
        node: &Node,
        name: &str,
        depth: usize,
    ) -> Result<Option<Column>> {
        let logical = logical_type(node, name)?;
        // datacontract-cli calls bytes an array.
        if is_physically_bytes(node)? && logical == "array" && node.get("items").is_none() {
            return Ok(None);
        }
        let known_options = match logical {
            "object" => OBJECT_OPTIONS,
            "array" => ARRAY_OPTIONS,
            "vector" => VECTOR_OPTIONS,
            "map" => &[],
            _ => return Ok(None),
        };
        if node.get("enum").is_some() {
            let what = format!("an `enum` on {name}, which is nested");
            return Err(unenforceable(node, what).hint("put it on a field or on `items`"));
        }

        let options = node.get("logicalTypeOptions");
        let mut shape = Shape::default();
        let mut required: &[Node] = &[];
        if let Some(options) = options {
            options.require_known_keys(&[known_options])?;
            shape = read_shape(options)?;
            required = options.list_of("required")?;
        }

        let (kind, children) = match (logical, node.get("items")) {
            ("object", _) if !node.list_of("properties")?.is_empty() => (
                ColumnType::Struct,
                self.struct_fields(node, required, depth + 1)?,
            ),
            ("array", Some(items)) => (
                ColumnType::List,
                vec![self.read(items, "element", depth + 1)?],
            ),
            ("vector", _) => (
                ColumnType::List,
                vec![vector_element(node, entry(options, "elementType"))?],
            ),
            ("map", _) => (
                ColumnType::Map,
                vec![self.map_entry(node.require("map")?, depth + 1)?],
            ),
            _ => return Ok(Some(json_column(node, name, logical, &shape, required)?)),
        };
        Ok(Some(Column {
            children,
            shape,
            ..Column::new(name, kind, node.place())
        }))
    }

    /// Reads the fields of an object, and marks those that its option `required` names.
    fn struct_fields(
        &mut self,
        object: &Node,
        required: &[Node],
        depth: usize,
    ) -> Result<Vec<Column>> {
        let mut fields = self.fields(object, depth)?;
        for name in required {
            let position = find_column(name, name.text()?, &fields)?;
            fields[position].required = true;
        }
        Ok(fields)
    }

    fn map_entry(&mut self, map: &Node, depth: usize) -> Result<Column> {
        map.require_known_keys(&[&["key", "value"]])?;
        let key = self.read(map.require("key")?, "key", depth)?;
        if key.kind.is_nested() {
            return Err(
                unenforceable(map, "a map whose keys are nested").hint("send an array of objects")
            );
        }
        let value = self.read(map.require("value")?, "value", depth)?;
        Ok(Column::map_entry(key, value))
    }
}

/// Returns the logical type that a property states or that its keys imply, or the empty string if
/// there is none. Fails if one of its keys belongs to another logical type.
fn logical_type<'a>(node: &'a Node, name: &str) -> Result<&'a str> {
    let mut logical = node.text_of("logicalType")?;
    for (key, needed) in CONTENT_KEYS {
        if node.get(key).is_none() {
            continue;
        }
        if logical.is_some_and(|logical| logical != needed) {
            let problem = format!("{name} has `{key}`, which belongs to the logicalType {needed}");
            return Err(node.error(problem).hint("correct one of the two"));
        }
        logical = Some(needed);
    }
    Ok(logical.unwrap_or_default())
}

fn is_physically_bytes(node: &Node) -> Result<bool> {
    let Some(written) = node.text_of("physicalType")? else {
        return Ok(false);
    };
    Ok(matches!(PhysicalType::parse(written).kind(), Ok(Some(kind)) if kind.is_bytes()))
}

fn read_shape(options: &Node) -> Result<Shape> {
    Ok(Shape {
        min_count: first_count(options, ["minItems", "minProperties", "dimensions"])?,
        max_count: first_count(options, ["maxItems", "maxProperties", "dimensions"])?,
        has_unique_items: options.flag_of("uniqueItems")? == Some(true),
        has_unit_length: options.flag_of("normalized")? == Some(true),
    })
}

/// Returns the number under the first of these keys that `options` has.
fn first_count(options: &Node, keys: [&str; 3]) -> Result<Option<u64>> {
    for key in keys {
        if let Some(count) = whole_number_of(options, key)? {
            return Ok(Some(count));
        }
    }
    Ok(None)
}

/// Builds the column for an object without properties or an array without items. It holds any JSON
/// of that kind, and a small JSON Schema enforces its options.
fn json_column(
    node: &Node,
    name: &str,
    logical: &str,
    shape: &Shape,
    required: &[Node],
) -> Result<Column> {
    let min_count = shape.min_count.unwrap_or(0);
    let max_count = shape.max_count.unwrap_or(u32::MAX.into());
    let required_names = required
        .iter()
        .map(Node::text)
        .collect::<Result<Vec<_>>>()?;
    let schema = json!({
        "type": logical,
        "minItems": min_count,
        "maxItems": max_count,
        "uniqueItems": shape.has_unique_items,
        "minProperties": min_count,
        "maxProperties": max_count,
        "required": required_names,
    });

    let test = Test::Fits(JsonSchema::compile(&schema, node)?);
    let constraint = Constraint {
        test,
        breach: format!("is not a JSON {logical} that meets its logicalTypeOptions"),
    };
    Ok(Column {
        constraints: vec![constraint],
        ..Column::new(name, ColumnType::Json, node.place())
    })
}

/// Builds the element of a vector from its `elementType`.
fn vector_element(vector: &Node, element_type: Option<&Node>) -> Result<Column> {
    let element_type = match element_type {
        Some(node) => node.text()?,
        None => "float32",
    };
    let (kind, constraints) = match element_type {
        "float32" | "float16" | "bfloat16" => (ColumnType::Float, Vec::new()),
        "float64" => (ColumnType::Double, Vec::new()),
        "int8" => (ColumnType::Int, integer_range(-128, 127, "an int8").into()),
        "uint8" => (ColumnType::Int, integer_range(0, 255, "a uint8").into()),
        other => {
            return Err(unenforceable(vector, format_args!("a vector of {other}"))
                .hint("use a float type, int8 or uint8"));
        }
    };
    Ok(Column {
        required: true,
        constraints,
        ..Column::new("element", kind, vector.place())
    })
}
