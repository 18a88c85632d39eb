//! Foreign keys, on an object or on one of its properties.

use icelock_site::yaml::Node;
use icelock_trust::Result;

use crate::contract::{find_column, unenforceable};
use crate::{Column, Relationship};

const KEYS: &[&str] = &["id", "type", "to", "customProperties"];

pub fn read(object: &Node, columns: &[Column]) -> Result<Vec<Relationship>> {
    let mut relationships = Vec::new();
    for (position, property) in object.list_of("properties")?.iter().enumerate() {
        for node in property.list_of("relationships")? {
            node.allow(&[KEYS])?;
            relationships.push(relationship(node, vec![position], columns)?);
        }
    }
    let own_names = ["name", "id", "physicalName"].map(|key| object.text_of(key).ok().flatten());
    for node in object.list_of("relationships")? {
        node.allow(&[KEYS, &["from"]])?;
        let position = |(owner, column): (&str, &str)| match own_names.contains(&Some(owner)) {
            true => find_column(node, column, columns),
            false => Err(node
                .error(format!("`from` names {owner}, which is not this object"))
                .hint("move the relationship there")),
        };
        let own = references(node.require("from")?)?.into_iter().map(position).collect::<Result<_>>()?;
        relationships.push(relationship(node, own, columns)?);
    }
    for own in relationships.iter().filter(|relationship| own_names.contains(&Some(&relationship.target))) {
        own.target_columns.iter().try_for_each(|name| find_column(object, name, columns).map(drop))?;
    }
    Ok(relationships)
}

fn relationship(node: &Node, own: Vec<usize>, columns: &[Column]) -> Result<Relationship> {
    if let Some(kind) = node.text_of("type")?.filter(|kind| *kind != "foreignKey") {
        return Err(unenforceable(node, format_args!("a relationship of type {kind}")).hint("use foreignKey"));
    }
    let to = references(node.require("to")?)?;
    let target = to.first().map(|(target, _)| *target).filter(|first| to.iter().all(|(target, _)| target == first));
    let is_flat = own.iter().all(|column| !columns[*column].kind.is_nested());
    let target = target.filter(|_| to.len() == own.len() && is_flat).ok_or_else(|| {
        node.error("this relationship does not pair its columns with those of one object")
            .hint("give `to` as many columns as `from`, none of them nested")
    })?;
    let target_columns = to.iter().map(|(_, column)| (*column).to_owned()).collect();
    Ok(Relationship { columns: own, target: target.to_owned(), target_columns, place: node.place() })
}

/// `object.column`, or `other.yaml#/schema/object/properties/column`. The file is never opened: the object is
/// looked for among the site's feeds.
fn references(node: &Node) -> Result<Vec<(&str, &str)>> {
    let mut references = Vec::new();
    for item in node.list().unwrap_or(std::slice::from_ref(node)) {
        let written = item.text()?;
        let inside = written.rsplit('#').next().unwrap_or(written).trim_start_matches('/');
        let reference = match Vec::from_iter(inside.split('/'))[..] {
            ["schema", object, "properties", column] => Some((object, column)),
            [short] => short.rsplit_once('.'),
            _ => None,
        };
        references.push(reference.ok_or_else(|| {
            unenforceable(item, format_args!("a relationship with {written:?}")).hint("write object.column")
        })?);
    }
    Ok(references)
}
