//! Reads the foreign keys that are declared on an object or on one of its properties.

use icelock_base::{Result, Severity};
use icelock_site::yaml::Node;

use crate::contract::{find_column, unenforceable};
use crate::{Column, Relationship};

const KEYS: &[&str] = &["id", "type", "to", "severity", "customProperties"];

/// A column, and the object that it belongs to, as `from` or `to` names them.
struct ColumnReference<'a> {
    object: &'a str,
    column: &'a str,
}

/// Reads the relationships of each of an object's properties, and then those of the object itself.
pub fn read(object: &Node, columns: &[Column]) -> Result<Vec<Relationship>> {
    let mut relationships = Vec::new();
    for (position, property) in object.list_of("properties")?.iter().enumerate() {
        for node in property.list_of("relationships")? {
            node.require_known_keys(&[KEYS])?;
            relationships.push(relationship(node, vec![position], columns)?);
        }
    }

    let object_names = ["name", "id", "physicalName"].map(|key| object.text_of(key).ok().flatten());
    for node in object.list_of("relationships")? {
        node.require_known_keys(&[KEYS, &["from"]])?;
        let mut from = Vec::new();
        for reference in references(node.require("from")?)? {
            if !object_names.contains(&Some(reference.object)) {
                let problem = format!(
                    "`from` names {}, which is not this object",
                    reference.object
                );
                return Err(node.error(problem).hint("move the relationship there"));
            }
            from.push(find_column(node, reference.column, columns)?);
        }
        relationships.push(relationship(node, from, columns)?);
    }

    // If an object refers to itself, the target's columns can be checked at once.
    for relationship in &relationships {
        if object_names.contains(&Some(relationship.target.as_str())) {
            for name in &relationship.target_columns {
                find_column(object, name, columns)?;
            }
        }
    }
    Ok(relationships)
}

/// Reads one relationship, whose referring columns are at the positions `from`.
fn relationship(node: &Node, from: Vec<usize>, columns: &[Column]) -> Result<Relationship> {
    if let Some(kind) = node.text_of("type")?
        && kind != "foreignKey"
    {
        return Err(
            unenforceable(node, format_args!("a relationship of type {kind}"))
                .hint("use foreignKey"),
        );
    }

    let to = references(node.require("to")?)?;
    let has_one_target =
        !to.is_empty() && to.iter().all(|reference| reference.object == to[0].object);
    let is_flat = from
        .iter()
        .all(|position| !columns[*position].kind.is_nested());
    if !has_one_target || to.len() != from.len() || !is_flat {
        let problem = "this relationship does not pair its columns with those of one object";
        return Err(node
            .error(problem)
            .hint("give `to` as many columns as `from`, none of them nested"));
    }

    Ok(Relationship {
        columns: from,
        target: to[0].object.to_owned(),
        target_columns: to
            .iter()
            .map(|reference| reference.column.to_owned())
            .collect(),
        place: node.place(),
        severity: severity(node)?,
    })
}

/// Reads `severity`. ODCS has no such key on a relationship, so it may also be a custom property,
/// which other tools accept.
fn severity(node: &Node) -> Result<Severity> {
    let custom = super::settings(node, &["severity"])?
        .pop()
        .map(|(_, value)| value);
    let Some(written) = node.get("severity").or(custom) else {
        return Ok(Severity::Error);
    };
    match written.text()?.to_lowercase().as_str() {
        "error" => Ok(Severity::Error),
        "warning" => Ok(Severity::Warning),
        other => Err(written
            .error(format!("{other:?} is not a severity"))
            .hint("write error or warning")),
    }
}

/// Reads one reference or a list of them. Each is `object.column`, or
/// `other.yaml#/schema/object/properties/column`. The file is never opened: the object is looked
/// for among the site's feeds.
fn references(node: &Node) -> Result<Vec<ColumnReference<'_>>> {
    let mut references = Vec::new();
    for item in node.list().unwrap_or(std::slice::from_ref(node)) {
        let written = item.text()?;
        let path = written
            .rsplit('#')
            .next()
            .unwrap_or(written)
            .trim_start_matches('/');
        let names = match Vec::from_iter(path.split('/'))[..] {
            ["schema", object, "properties", column] => Some((object, column)),
            [short] => short.rsplit_once('.'),
            _ => None,
        };
        let Some((object, column)) = names else {
            return Err(
                unenforceable(item, format_args!("a relationship with {written:?}"))
                    .hint("write object.column"),
            );
        };
        references.push(ColumnReference { object, column });
    }
    Ok(references)
}
