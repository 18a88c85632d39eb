//! Reads contracts that are written in the Open Data Contract Standard (ODCS), version 3.

mod constraints;
mod nested;
mod physical;
mod property;
mod relationships;
mod rules;
#[cfg(test)]
mod tests;

use std::time::Duration;

use icelock_base::Result;
use icelock_site::Source;
use icelock_site::yaml::Node;

pub use self::physical::PhysicalType;
use crate::contract::unenforceable;
use crate::{Column, Contract, Notation, QualityRule, Reading};

/// The keys that a contract may have at its top level.
const CONTRACT_KEYS: &[&str] = &[
    "apiVersion",
    "kind",
    "id",
    "name",
    "version",
    "status",
    "tenant",
    "tags",
    "domain",
    "dataProduct",
    "description",
    "servers",
    "schema",
    "support",
    "price",
    "team",
    "roles",
    "slaDefaultElement",
    "slaProperties",
    "authoritativeDefinitions",
    "customProperties",
    "contractCreatedTs",
    "context",
];
/// The keys that objects and properties share.
const ELEMENT_KEYS: &[&str] = &[
    "id",
    "name",
    "logicalType",
    "physicalType",
    "physicalName",
    "description",
    "businessName",
    "deprecated",
    "synonyms",
    "tags",
    "authoritativeDefinitions",
    "customProperties",
    "relationships",
    "quality",
    "properties",
];

/// Checks the contract's outline, and returns the names of its objects that have properties.
pub fn object_names(root: &Node) -> Result<Vec<String>> {
    let api_version = root.get("apiVersion").ok_or_else(|| {
        root.error("this is neither an ODCS contract nor a JSON Schema")
            .hint("begin with `apiVersion: v3.1.0`, or state `$schema`")
    })?;
    if !api_version
        .text()?
        .trim_start_matches('v')
        .starts_with("3.")
    {
        let problem = format!("ODCS {} is not supported", api_version.text()?);
        return Err(api_version
            .error(problem)
            .hint("write the contract in ODCS version 3"));
    }
    root.require_known_keys(&[CONTRACT_KEYS])?;

    let mut names = Vec::new();
    for object in root.list_of("schema")? {
        object.require_known_keys(&[ELEMENT_KEYS, &["dataGranularityDescription", "context"]])?;
        let name = object.require("name")?.text()?.to_owned();
        if names.contains(&name) {
            return Err(object
                .error(format!("the object {name} is declared twice"))
                .hint("rename one"));
        }
        if !object.list_of("properties")?.is_empty() {
            names.push(name);
        }
    }
    Ok(names)
}

/// Reads one object as a contract. `name` must be one of [`object_names`].
pub fn read(source: &Source, root: &Node, name: &str) -> Result<Contract> {
    let object = find_object(root, name)?;
    let mut contract = Contract::named(source, name);

    contract.reading = reading(root, object)?;
    let properties = object.list_of("properties")?;
    contract.columns =
        property::PropertyReader::new(&contract.reading.notation).fields(object, 0)?;
    contract.reading.require_consistent(&contract.columns)?;
    contract.quality = quality_rules(object, properties, &contract.columns)?;

    if let Some(id) = root.text_of("id")? {
        contract.id = id.to_owned();
    }
    if let Some(version) = root.text_of("version")? {
        contract.version = version.to_owned();
    }
    for key in ["id", "physicalName"] {
        if let Some(alias) = object.text_of(key)? {
            contract.object_aliases.push(alias.to_owned());
        }
    }

    contract.primary_key = primary_key(properties)?;
    contract.relationships = relationships::read(object, &contract.columns)?;
    contract.frequency = frequency(root)?;
    Ok(contract)
}

fn find_object<'a>(root: &'a Node, name: &str) -> Result<&'a Node> {
    for object in root.list_of("schema")? {
        let has_name = object
            .text_of("name")
            .is_ok_and(|written| written == Some(name));
        if has_name && object.get("properties").is_some() {
            return Ok(object);
        }
    }
    Err(root.error(format!("there is no object {name}")))
}

/// Reads the quality rules of each property, and then those of the object itself.
fn quality_rules(
    object: &Node,
    properties: &[Node],
    columns: &[Column],
) -> Result<Vec<QualityRule>> {
    let mut quality = Vec::new();
    for (position, property) in properties.iter().enumerate() {
        quality.extend(rules::read(property, columns, Some(position))?);
    }
    quality.extend(rules::read(object, columns, None)?);
    Ok(quality)
}

/// Returns the positions of the primary key's columns, in the order of their `primaryKeyPosition`.
fn primary_key(properties: &[Node]) -> Result<Vec<usize>> {
    let mut key = Vec::new();
    for (position, node) in properties.iter().enumerate() {
        if node.flag_of("primaryKey")? == Some(true) {
            // ODCS writes -1 for "no position".
            let order = node
                .get("primaryKeyPosition")
                .and_then(|order| order.whole_number().ok());
            key.push((order.unwrap_or(u64::MAX), position));
        }
    }
    key.sort_unstable();
    Ok(key.into_iter().map(|(_, position)| position).collect())
}

/// Reads the promised interval between deliveries. A month and a year count at their longest, so
/// that no delivery is called late before it is.
fn frequency(root: &Node) -> Result<Option<Duration>> {
    let is_frequency =
        |node: &&Node| matches!(node.text_of("property"), Ok(Some("frequency" | "fy")));
    let Some(node) = root.list_of("slaProperties")?.iter().find(is_frequency) else {
        return Ok(None);
    };
    let unit_seconds = match node.text_of("unit")?.unwrap_or("d").to_lowercase().as_str() {
        "s" | "second" | "seconds" => 1,
        "min" | "minute" | "minutes" => 60,
        "h" | "hr" | "hour" | "hours" => 3600,
        "d" | "day" | "days" => 86_400,
        "w" | "week" | "weeks" => 7 * 86_400,
        "mo" | "month" | "months" => 31 * 86_400,
        "y" | "yr" | "year" | "years" => 366 * 86_400,
        _ => {
            return Err(unenforceable(node, "a frequency in this unit")
                .hint("use minutes, hours, days, weeks, months or years"));
        }
    };

    if let Ok(value) = node.require("value")?.text()?.parse::<f64>()
        && let Ok(frequency) = Duration::try_from_secs_f64(value * f64::from(unit_seconds))
    {
        return Ok(Some(frequency));
    }
    Err(unenforceable(node, "a frequency that is not a number")
        .hint("write it like {property: frequency, value: 1, unit: d}"))
}

/// Reads the reading settings. Those of the object are applied after those of the whole contract.
fn reading(root: &Node, object: &Node) -> Result<Reading> {
    let known = [Reading::SETTINGS, Notation::SETTINGS].concat();
    let mut reading = Reading::default();
    for element in [root, object] {
        for (name, value) in settings(element, &known)? {
            reading.set(name, value)?;
        }
    }
    Ok(reading)
}

/// Returns the name and the value of each of an element's custom properties that is `known`. The
/// others belong to other tools, but a near miss of a known name is an error.
fn settings<'a>(element: &'a Node, known: &[&str]) -> Result<Vec<(&'a str, &'a Node)>> {
    let mut settings = Vec::new();
    for custom in element.list_of("customProperties")? {
        let name = custom.require("property")?.text()?;
        let Some(ours) = known
            .iter()
            .find(|ours| normalize_name(ours) == normalize_name(name))
        else {
            continue;
        };
        if *ours != name {
            let problem = format!("unknown custom property `{name}`");
            return Err(custom
                .error(problem)
                .hint(format!("did you mean `{ours}`?")));
        }

        let Some(value) = custom.get("value") else {
            return Err(custom
                .error(format!("`{name}` has no value"))
                .hint("add one; NULL and # need quotes in YAML"));
        };
        settings.push((name, value));
    }
    Ok(settings)
}

/// Removes the differences of case, separators and plural by which a setting's name is often
/// misspelt.
fn normalize_name(name: &str) -> String {
    name.to_lowercase()
        .replace(['_', '-', ' '], "")
        .trim_end_matches('s')
        .to_owned()
}

/// Returns the value of `key` in a mapping that may itself be absent, such as `logicalTypeOptions`.
fn entry<'a>(mapping: Option<&'a Node>, key: &str) -> Option<&'a Node> {
    mapping?.get(key)
}

/// Returns the whole number under `key`, if there is one.
fn whole_number_of(mapping: &Node, key: &str) -> Result<Option<u64>> {
    match mapping.get(key) {
        Some(node) => Ok(Some(node.whole_number()?)),
        None => Ok(None),
    }
}
