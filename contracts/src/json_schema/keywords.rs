//! A validator skips a keyword that it does not know, or that its draft ignores. Here that is an error.

use icelock_site::yaml::Node;
use icelock_trust::{Result, text};
use jsonschema::Draft;

use super::EXTENSION;
use crate::contract::unenforceable;

const ANNOTATIONS: &[&str] = &[
    "title",
    "description",
    "default",
    "examples",
    "$comment",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$defs",
    "definitions",
    "$schema",
    "$id",
];
const USUAL: &[&str] = &[
    "type",
    "properties",
    "required",
    "items",
    "enum",
    "const",
    "format",
    "pattern",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "uniqueItems",
    "multipleOf",
    "additionalProperties",
];
const HOLD_SCHEMAS: &[&str] = &[
    "items",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
    "contains",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "then",
    "else",
];
const HOLD_NAMED_SCHEMAS: &[&str] =
    &["properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"];

pub fn require_known(schema: &Node, draft: Draft) -> Result<()> {
    for (key, value) in schema.entries() {
        let name = key.text()?;
        if name != EXTENSION && name.to_lowercase().starts_with("x-ice") {
            return Err(key.error(format!("unknown key `{name}`")).hint(format!("did you mean `{EXTENSION}`?")));
        }
        let is_rule = !name.starts_with("x-") && !ANNOTATIONS.contains(&name);
        let is_only_described = match name {
            "contentSchema" => true,
            "contentMediaType" => draft != Draft::Draft7 || value.text()? != "application/json",
            "contentEncoding" => !["base64", "base16"].contains(&value.text()?),
            "additionalItems" => schema.get("items").is_none_or(|items| items.list().is_err()),
            // What stands there is never read as a schema, so a misspelling in it would go unseen.
            "$ref" => value.text()?.split('/').skip(1).step_by(2).any(|step| step.starts_with("x-")),
            _ => false,
        };
        if is_rule && (!draft.is_known_keyword(name) || is_only_described) {
            let hint = text::nearest(name, USUAL.iter().copied()).map(|meant| format!("did you mean `{meant}`?"));
            return Err(unenforceable(
                key,
                format_args!("`{name}`, which is no rule here in this draft of JSON Schema"),
            )
            .hint(hint.unwrap_or("remove it, begin it with `x-`, or state another `$schema`".to_owned())));
        }
        if is_rule && name != "$ref" && draft <= Draft::Draft7 && schema.get("$ref").is_some() {
            return Err(unenforceable(key, format_args!("`{name}` beside `$ref`, where this draft ignores it"))
                .hint("put both under `allOf`"));
        }
        if HOLD_SCHEMAS.contains(&name) {
            value
                .list()
                .unwrap_or(std::slice::from_ref(value))
                .iter()
                .try_for_each(|inner| require_known(inner, draft))?;
        } else if HOLD_NAMED_SCHEMAS.contains(&name) {
            value.entries().iter().try_for_each(|(_, inner)| require_known(inner, draft))?;
        }
    }
    Ok(())
}
