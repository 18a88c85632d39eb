//! Refuses keywords that would have no effect. A validator silently skips a keyword that it does
//! not know, or that its draft ignores, but here that is an error.

use icelock_base::{Result, text};
use icelock_site::yaml::Node;
use jsonschema::Draft;

use super::EXTENSION;
use crate::contract::unenforceable;

/// The keywords that are not rules.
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
/// The keywords that are suggested for a misspelt one.
const COMMON_KEYWORDS: &[&str] = &[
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
/// The keywords whose value is a schema or a list of schemas.
const SUBSCHEMA_KEYWORDS: &[&str] = &[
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
/// The keywords whose value maps names to schemas.
const SUBSCHEMA_MAP_KEYWORDS: &[&str] = &[
    "properties",
    "patternProperties",
    "$defs",
    "definitions",
    "dependentSchemas",
    "dependencies",
];

/// Fails if the schema, or any schema inside it, has a keyword that the validator would skip.
pub fn require_known(schema: &Node, draft: Draft) -> Result<()> {
    for (key, value) in schema.entries() {
        require_enforced(schema, key, value, draft)?;

        let name = key.text()?;
        if SUBSCHEMA_KEYWORDS.contains(&name) {
            for inner in value.list().unwrap_or(std::slice::from_ref(value)) {
                require_known(inner, draft)?;
            }
        } else if SUBSCHEMA_MAP_KEYWORDS.contains(&name) {
            for (_, inner) in value.entries() {
                require_known(inner, draft)?;
            }
        }
    }
    Ok(())
}

/// Fails if one keyword of `schema` looks like a rule but would not be enforced.
fn require_enforced(schema: &Node, key: &Node, value: &Node, draft: Draft) -> Result<()> {
    let name = key.text()?;
    if name != EXTENSION && name.to_lowercase().starts_with("x-ice") {
        return Err(key
            .error(format!("unknown key `{name}`"))
            .hint(format!("did you mean `{EXTENSION}`?")));
    }
    if name.starts_with("x-") || ANNOTATIONS.contains(&name) {
        return Ok(());
    }

    if is_ineffective(schema, name, value, draft)? || !draft.is_known_keyword(name) {
        let hint = match text::nearest(name, COMMON_KEYWORDS.iter().copied()) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None => "remove it, begin it with `x-`, or state another `$schema`".to_owned(),
        };
        let what = format!("`{name}`, which is no rule here in this draft of JSON Schema");
        return Err(unenforceable(key, what).hint(hint));
    }

    if name != "$ref" && draft <= Draft::Draft7 && schema.get("$ref").is_some() {
        let what = format!("`{name}` beside `$ref`, where this draft ignores it");
        return Err(unenforceable(key, what).hint("put both under `allOf`"));
    }
    Ok(())
}

/// Returns whether a standard keyword only describes the data, and checks nothing, as it is used in
/// `schema`.
fn is_ineffective(schema: &Node, name: &str, value: &Node, draft: Draft) -> Result<bool> {
    Ok(match name {
        "contentSchema" => true,
        "contentMediaType" => draft != Draft::Draft7 || value.text()? != "application/json",
        "contentEncoding" => !["base64", "base16"].contains(&value.text()?),
        "additionalItems" => schema
            .get("items")
            .is_none_or(|items| items.list().is_err()),
        // What stands under an `x-` key is never read as a schema, so a misspelling in it would go
        // unseen.
        "$ref" => value
            .text()?
            .split('/')
            .skip(1)
            .step_by(2)
            .any(|step| step.starts_with("x-")),
        _ => false,
    })
}
