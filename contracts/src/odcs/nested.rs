//! Objects, arrays, maps and vectors.

use icelock_site::yaml::Node;
use icelock_trust::Result;
use serde_json::json;

use super::constraints::within;
use super::physical::Physical;
use super::property::Properties;
use crate::column::Test;
use crate::contract::{find_column, unenforceable};
use crate::{Column, ColumnType, Constraint, JsonSchema, Shape};

const ARRAY_OPTIONS: &[&str] = &["minItems", "maxItems", "uniqueItems"];
const OBJECT_OPTIONS: &[&str] = &["minProperties", "maxProperties", "required"];
const VECTOR_OPTIONS: &[&str] =
    &["dimensions", "elementType", "normalized", "distanceMetric", "embeddingModel", "embeddingModelVersion"];

impl Properties {
    /// `None` for a property that is not nested.
    pub(super) fn nested(&mut self, node: &Node, name: &str, depth: usize) -> Result<Option<Column>> {
        let parts = [("properties", "object"), ("items", "array"), ("map", "map")];
        let mut implied = parts.into_iter().filter(|(key, _)| node.get(key).is_some());
        let logical =
            node.text_of("logicalType")?.or(implied.clone().next().map(|(_, logical)| logical)).unwrap_or_default();
        if let Some((key, needed)) = implied.find(|(_, needed)| *needed != logical) {
            return Err(node
                .error(format!("{name} has `{key}`, which belongs to the logicalType {needed}"))
                .hint("correct one of the two"));
        }
        // datacontract-cli calls bytes an array.
        let physical = node.text_of("physicalType")?.map(Physical::parse).and_then(|physical| physical.kind().ok()?);
        if logical == "array" && node.get("items").is_none() && physical.is_some_and(ColumnType::is_bytes) {
            return Ok(None);
        }
        let known = match logical {
            "object" => OBJECT_OPTIONS,
            "array" => ARRAY_OPTIONS,
            "vector" => VECTOR_OPTIONS,
            "map" => &[],
            _ => return Ok(None),
        };
        if node.get("enum").is_some() {
            return Err(unenforceable(node, format_args!("an `enum` on {name}, which is nested"))
                .hint("put it on a field or on `items`"));
        }
        let options = node.get("logicalTypeOptions");
        options.map(|options| options.allow(&[known])).transpose()?;
        let option = |key: &str| options.and_then(|options| options.get(key));
        let count = |keys: [&str; 3]| keys.into_iter().find_map(option).map(Node::whole_number).transpose();
        let flag = |key| option(key).map_or(Ok(false), Node::flag);
        let shape = Shape {
            fewest: count(["minItems", "minProperties", "dimensions"])?,
            most: count(["maxItems", "maxProperties", "dimensions"])?,
            has_unique_items: flag("uniqueItems")?,
            has_unit_length: flag("normalized")?,
        };
        let required = option("required").map_or(Ok(&[][..]), Node::list)?;
        let (kind, children) = match (logical, node.get("items")) {
            ("object", _) if !node.list_of("properties")?.is_empty() => {
                let mut fields = self.fields(node, depth + 1)?;
                for field in required {
                    let position = find_column(field, field.text()?, &fields)?;
                    fields[position].required = true;
                }
                (ColumnType::Struct, fields)
            }
            ("array", Some(items)) => (ColumnType::List, vec![self.read(items, "element", depth + 1)?]),
            ("vector", _) => (ColumnType::List, vec![vector_element(node, option("elementType"))?]),
            ("map", _) => {
                let map = node.require("map")?;
                map.allow(&[&["key", "value"]])?;
                let key = self.read(map.require("key")?, "key", depth + 1)?;
                if key.kind.is_nested() {
                    return Err(unenforceable(map, "a map whose keys are nested").hint("send an array of objects"));
                }
                (ColumnType::Map, vec![Column::entry_of(key, self.read(map.require("value")?, "value", depth + 1)?)])
            }
            _ => return open(node, name, logical, &shape, required).map(Some),
        };
        Ok(Some(Column { children, shape, ..Column::new(name, kind, node.place()) }))
    }
}

/// An object without properties or an array without items: any JSON of that kind.
fn open(node: &Node, name: &str, logical: &str, shape: &Shape, required: &[Node]) -> Result<Column> {
    let (fewest, most) = (shape.fewest.unwrap_or(0), shape.most.unwrap_or(u32::MAX.into()));
    let schema = json!({
        "type": logical, "minItems": fewest, "maxItems": most, "uniqueItems": shape.has_unique_items,
        "minProperties": fewest, "maxProperties": most, "required": required.iter().map(Node::text).collect::<Result<Vec<_>>>()?,
    });
    let test = Test::Fits(JsonSchema::compile(&schema, node)?);
    let constraint = Constraint { test, breach: format!("is not a JSON {logical} that meets its logicalTypeOptions") };
    Ok(Column { constraints: vec![constraint], ..Column::new(name, ColumnType::Json, node.place()) })
}

fn vector_element(vector: &Node, written: Option<&Node>) -> Result<Column> {
    let (kind, constraints) = match written.map_or(Ok("float32"), Node::text)? {
        "float32" | "float16" | "bfloat16" => (ColumnType::Float, Vec::new()),
        "float64" => (ColumnType::Double, Vec::new()),
        "int8" => (ColumnType::Int, within(-128, 127, "an int8").into()),
        "uint8" => (ColumnType::Int, within(0, 255, "a uint8").into()),
        other => {
            return Err(
                unenforceable(vector, format_args!("a vector of {other}")).hint("use a float type, int8 or uint8")
            );
        }
    };
    Ok(Column { required: true, constraints, ..Column::new("element", kind, vector.place()) })
}
