//! The Open Data Contract Standard, version 3.

mod constraints;
mod property;
mod rules;
#[cfg(test)]
mod tests;

use std::time::Duration;

use icelock_site::Source;
use icelock_site::yaml::Node;
use icelock_trust::{Error, Result};

use crate::time::TimeFormat;
use crate::{Column, Contract, DELIVERY_COLUMN, RECORD_COLUMN, Reading};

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
    "tags",
    "authoritativeDefinitions",
    "customProperties",
    "relationships",
    "quality",
    "properties",
];

pub fn read(source: &Source) -> Result<Contract> {
    let root = Node::parse(source)?;
    let api_version = root.get("apiVersion").ok_or_else(|| {
        root.error("this is not an ODCS contract: `apiVersion` is missing").hint("begin with `apiVersion: v3.1.0`")
    })?;
    if !api_version.text()?.trim_start_matches('v').starts_with("3.") {
        let problem = format!("ODCS {} is not supported", api_version.text()?);
        return Err(api_version.error(problem).hint("write the contract in ODCS version 3"));
    }
    root.allow(&[CONTRACT_KEYS])?;
    let object = only_object(&root)?;
    object.allow(&[ELEMENT_KEYS, &["dataGranularityDescription"]])?;
    refuse_relationships(object)?;

    let (reading, date_format) = reading(&root, object)?;
    let properties = object.list_of("properties")?;
    if properties.is_empty() {
        return Err(object.error("this object has no properties").hint("list its columns under `properties`"));
    }
    let mut columns: Vec<Column> = Vec::new();
    for node in properties {
        let column = property::read(node, date_format.as_ref())?;
        check_name(node, &column.name, &columns)?;
        columns.push(column);
    }
    let mut quality = Vec::new();
    for (position, node) in properties.iter().enumerate() {
        quality.extend(rules::read(node, &columns, Some(position))?);
    }
    quality.extend(rules::read(object, &columns, None)?);

    let object_name = object.require("name")?.text()?;
    Ok(Contract {
        source: source.clone(),
        id: root.text_of("id")?.unwrap_or(object_name).to_owned(),
        version: root.text_of("version")?.unwrap_or("unversioned").to_owned(),
        object: object_name.to_owned(),
        primary_key: primary_key(properties)?,
        frequency: frequency(&root)?,
        columns,
        quality,
        reading,
    })
}

/// A rule that is skipped would look like a rule that passed.
fn unenforceable(node: &Node, what: impl std::fmt::Display) -> Error {
    node.error(format!("icelock cannot enforce {what}"))
}

fn refuse_relationships(element: &Node) -> Result<()> {
    match element.list_of("relationships")?.first() {
        Some(relationship) => {
            Err(unenforceable(relationship, "`relationships`").hint("remove them from this contract"))
        }
        None => Ok(()),
    }
}

fn only_object(root: &Node) -> Result<&Node> {
    match root.list_of("schema")? {
        [object] => Ok(object),
        [] => Err(root.error("the contract describes no data").hint("add one object under `schema`")),
        [_, second, ..] => Err(second
            .error("the contract has several objects, and a feed fills one table")
            .hint("give each object a contract of its own")),
    }
}

/// Many engines ignore case in column names, so two that differ only by case would be one to them.
fn check_name(node: &Node, name: &str, earlier: &[Column]) -> Result<()> {
    let folded = name.to_lowercase();
    let problem = if name.trim().is_empty() {
        "a column needs a name".to_owned()
    } else if [DELIVERY_COLUMN, RECORD_COLUMN].contains(&folded.as_str()) {
        format!("icelock itself adds the column {folded}")
    } else if earlier.iter().any(|column| column.name.to_lowercase() == folded) {
        format!("the column {name} is declared twice")
    } else {
        return Ok(());
    };
    Err(node.error(problem).hint("rename the column"))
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

fn reading(root: &Node, object: &Node) -> Result<(Reading, Option<TimeFormat>)> {
    const OURS: [&str; 5] = ["nullTokens", "delimiter", "encoding", "dateFormat", "decimalSeparator"];
    let loosely = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "").trim_end_matches('s').to_owned();
    let (mut reading, mut date_format) = (Reading::default(), None);
    for custom in root.list_of("customProperties")?.iter().chain(object.list_of("customProperties")?) {
        let name = custom.require("property")?.text()?;
        let Some(ours) = OURS.into_iter().find(|ours| loosely(ours) == loosely(name)) else { continue };
        if ours != name {
            return Err(custom
                .error(format!("unknown custom property `{name}`"))
                .hint(format!("did you mean `{ours}`?")));
        }
        let value = custom.require("value")?;
        match name {
            "nullTokens" => {
                for token in value.list().unwrap_or(std::slice::from_ref(value)) {
                    let unquoted_null = || token.error("YAML reads this as no value").hint("put it in quotes: 'NULL'");
                    reading.null_tokens.push(token.text().map_err(|_| unquoted_null())?.to_owned());
                }
            }
            "delimiter" => {
                reading.delimiter = Some(match value.text()?.as_bytes() {
                    b"tab" | b"\\t" => b'\t',
                    [byte] if !b"\"\r\n".contains(byte) => *byte,
                    _ => {
                        return Err(value
                            .error("this cannot be a delimiter")
                            .hint("give one ASCII character, or `tab`"));
                    }
                });
            }
            "dateFormat" => date_format = Some(property::time_format(value)?),
            "decimalSeparator" => {
                reading.decimal_comma = Some(match value.text()? {
                    mark @ ("," | ".") => mark == ",",
                    _ => return Err(value.error("this cannot be a decimal separator").hint("give ',' or '.'")),
                });
            }
            _ => {
                let encoding = encoding_rs::Encoding::for_label_no_replacement(value.text()?.as_bytes());
                reading.encoding = Some(encoding.ok_or_else(|| {
                    value
                        .error("this is not an encoding")
                        .hint("give one such as utf-8, utf-16le, windows-1252 or shift_jis")
                })?);
            }
        }
    }
    Ok((reading, date_format))
}
