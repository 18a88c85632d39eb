//! The Open Data Contract Standard, version 3.

mod constraints;
mod nested;
mod physical;
mod property;
mod relationships;
mod rules;
#[cfg(test)]
mod tests;

use std::time::Duration;

use icelock_site::Source;
use icelock_site::yaml::Node;
use icelock_trust::Result;

pub use self::physical::Physical;
use crate::contract::unenforceable;
use crate::{Contract, Notation, Reading};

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

pub fn objects(root: &Node) -> Result<Vec<String>> {
    let api_version = root.get("apiVersion").ok_or_else(|| {
        root.error("this is neither an ODCS contract nor a JSON Schema")
            .hint("begin with `apiVersion: v3.1.0`, or state `$schema`")
    })?;
    if !api_version.text()?.trim_start_matches('v').starts_with("3.") {
        let problem = format!("ODCS {} is not supported", api_version.text()?);
        return Err(api_version.error(problem).hint("write the contract in ODCS version 3"));
    }
    root.allow(&[CONTRACT_KEYS])?;
    let mut names = Vec::new();
    for object in root.list_of("schema")? {
        object.allow(&[ELEMENT_KEYS, &["dataGranularityDescription", "context"]])?;
        let name = object.require("name")?.text()?.to_owned();
        if names.contains(&name) {
            return Err(object.error(format!("the object {name} is declared twice")).hint("rename one"));
        }
        names.extend((!object.list_of("properties")?.is_empty()).then_some(name));
    }
    Ok(names)
}

/// `name` is one of [`objects`].
pub fn read(source: &Source, root: &Node, name: &str) -> Result<Contract> {
    let is_chosen = |object: &&Node| {
        object.text_of("name").is_ok_and(|own| own == Some(name)) && object.get("properties").is_some()
    };
    let object = root
        .list_of("schema")?
        .iter()
        .find(is_chosen)
        .ok_or_else(|| root.error(format!("there is no object {name}")))?;
    let (reading, properties) = (reading(root, object)?, object.list_of("properties")?);
    let columns = property::Properties::new(&reading.notation).fields(object, 0)?;
    reading.require_consistent(&columns)?;
    let mut quality = Vec::new();
    for (position, node) in properties.iter().enumerate() {
        quality.extend(rules::read(node, &columns, Some(position))?);
    }
    quality.extend(rules::read(object, &columns, None)?);
    let named = Contract::named(source, name);
    Ok(Contract {
        id: root.text_of("id")?.unwrap_or(name).to_owned(),
        version: root.text_of("version")?.unwrap_or(&named.version).to_owned(),
        object_aliases: [object.text_of("id")?, object.text_of("physicalName")?]
            .into_iter()
            .flatten()
            .map(str::to_owned)
            .collect(),
        primary_key: primary_key(properties)?,
        relationships: relationships::read(object, &columns)?,
        frequency: frequency(root)?,
        columns,
        quality,
        reading,
        ..named
    })
}

fn primary_key(properties: &[Node]) -> Result<Vec<usize>> {
    let mut key = Vec::new();
    for (position, node) in properties.iter().enumerate() {
        if node.flag_of("primaryKey")? == Some(true) {
            // ODCS writes -1 for "no position".
            let order = node.get("primaryKeyPosition").and_then(|order| order.whole_number().ok());
            key.push((order.unwrap_or(u64::MAX), position));
        }
    }
    key.sort_unstable();
    Ok(key.into_iter().map(|(_, position)| position).collect())
}

/// A month and a year count at their longest, so that no delivery is called late before it is.
fn frequency(root: &Node) -> Result<Option<Duration>> {
    let is_frequency = |node: &&Node| matches!(node.text_of("property"), Ok(Some("frequency" | "fy")));
    let Some(node) = root.list_of("slaProperties")?.iter().find(is_frequency) else { return Ok(None) };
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
    let seconds = node.require("value")?.text()?.parse::<f64>().ok().map(|value| value * f64::from(unit_seconds));
    let frequency = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    frequency.map(Some).ok_or_else(|| {
        unenforceable(node, "a frequency that is not a number")
            .hint("write it like {property: frequency, value: 1, unit: d}")
    })
}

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

/// Those of an element's custom properties that are `known`. The others belong to other tools, unless one is a near
/// miss.
fn settings<'a>(element: &'a Node, known: &[&str]) -> Result<Vec<(&'a str, &'a Node)>> {
    let loosely = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "").trim_end_matches('s').to_owned();
    let mut settings = Vec::new();
    for custom in element.list_of("customProperties")? {
        let name = custom.require("property")?.text()?;
        let Some(ours) = known.iter().find(|ours| loosely(ours) == loosely(name)) else { continue };
        if *ours != name {
            return Err(custom
                .error(format!("unknown custom property `{name}`"))
                .hint(format!("did you mean `{ours}`?")));
        }
        let no_value =
            || custom.error(format!("`{name}` has no value")).hint("add one; NULL and # need quotes in YAML");
        settings.push((name, custom.get("value").ok_or_else(no_value)?));
    }
    Ok(settings)
}
