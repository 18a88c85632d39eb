//! `quality` lists.

use icelock_site::yaml::Node;
use icelock_trust::{Result, Severity, text};

use super::constraints;
use crate::contract::{find_column, unenforceable};
use crate::number::scaled;
use crate::quality::Expectation;
use crate::{Column, ColumnType, Measure, QualityRule, ValueSet};

const RULE_KEYS: &[&str] = &[
    "id",
    "name",
    "description",
    "type",
    "metric",
    "rule",
    "arguments",
    "query",
    "engine",
    "implementation",
    "unit",
    "severity",
    "dimension",
    "method",
    "businessImpact",
    "schedule",
    "scheduler",
    "tags",
    "authoritativeDefinitions",
    "customProperties",
    "validValues",
];
const OPERATORS: &[&str] = &[
    "mustBe",
    "mustNotBe",
    "mustBeGreaterThan",
    "mustBeGreaterOrEqualTo",
    "mustBeLessThan",
    "mustBeLessOrEqualTo",
    "mustBeBetween",
    "mustNotBeBetween",
];
/// The rules of ODCS 3.0 that count what must not be there, and so need no operator.
const CHECKS: [&str; 6] = ["nullCheck", "uniqueCheck", "validValues", "minCheck", "maxCheck", "between"];
const METRICS: [&str; 5] = ["nullValues", "missingValues", "invalidValues", "duplicateValues", "rowCount"];

/// The rules of one element: the column at `position`, or the object.
pub fn read(element: &Node, columns: &[Column], position: Option<usize>) -> Result<Vec<QualityRule>> {
    element.list_of("quality")?.iter().map(|node| rule(node, columns, position)).collect()
}

fn rule(node: &Node, columns: &[Column], position: Option<usize>) -> Result<QualityRule> {
    let column = position.map(|position| columns[position].name.clone());
    let metric = node.text_of("metric")?.or(node.text_of("rule")?);
    let kind = node.text_of("type")?.unwrap_or(match (metric, node.get("query")) {
        (None, Some(_)) => "sql",
        (None, None) if node.get("description").is_some() && !OPERATORS.iter().any(|key| node.get(key).is_some()) => {
            "text"
        }
        _ => "library",
    });
    let name = match (node.text_of("id")?.or(node.text_of("name")?), &column) {
        (Some(name), _) => name.to_owned(),
        (None, Some(column)) => format!("{} of {column}", metric.unwrap_or(kind)),
        (None, None) => metric.unwrap_or(kind).to_owned(),
    };
    node.allow(&[RULE_KEYS, OPERATORS])?;
    if let Some(list) = node.get("validValues").filter(|_| !matches!(metric, Some("validValues" | "invalidValues"))) {
        return Err(list
            .error(format!("the rule {name} does not use `validValues`"))
            .hint("give it `rule: validValues`"));
    }
    let is_warning = node.text_of("severity")?.is_some_and(|severity| severity.eq_ignore_ascii_case("warning"));
    let measure = match kind {
        "library" if node.get("query").is_none() => library(node, &name, metric, columns, position)?,
        "sql" if metric.is_none() => Measure::Sql { query: node.require("query")?.text()?.to_owned() },
        "library" | "sql" => {
            return Err(node.error(format!("the rule {name} has both a metric and a query")).hint("make it two rules"));
        }
        "text" if is_warning => Measure::Text { description: node.require("description")?.text()?.trim().to_owned() },
        "text" => {
            return Err(unenforceable(node, format_args!("the rule {name}, which is prose"))
                .hint("write it as `type: sql`, or give it `severity: warning` so that it is put to the reviewer"));
        }
        other => {
            let engine = node.text_of("engine")?.map(|engine| format!(" for the engine {engine}")).unwrap_or_default();
            return Err(unenforceable(node, format_args!("the rule {name}, of type {other}{engine}"))
                .hint("write it as a library metric or as `type: sql`"));
        }
    };
    if let Measure::Duplicates { columns: compared } = &measure
        && compared.iter().flat_map(|position| columns[*position].family()).any(|part| part.kind == ColumnType::Map)
    {
        return Err(unenforceable(node, format_args!("the rule {name}, which compares maps"))
            .hint("name other columns under `arguments: {properties: [...]}`"));
    }
    let mut expectations = expectations(node)?;
    if expectations.is_empty() && metric.is_some_and(|metric| CHECKS.contains(&metric)) {
        expectations.push(Expectation::Be(0.0));
    }
    if expectations.is_empty() && !matches!(measure, Measure::Text { .. }) {
        return Err(node
            .error(format!("the rule {name} does not say what its result must be"))
            .hint("add `mustBe: 0` or the like"));
    }
    let in_percent = match (node.text_of("unit")?, &measure) {
        // A query computes its own unit.
        (Some("percent"), Measure::Sql { .. }) if metric.is_some() => {
            return Err(unenforceable(node, format_args!("the rule {name} in percent")).hint("count rows"));
        }
        (None | Some("rows"), _) | (_, Measure::Sql { .. } | Measure::Text { .. }) => false,
        (Some("percent"), measure) if !matches!(measure, Measure::RowCount) => true,
        (Some(unit), _) => {
            return Err(
                unenforceable(node, format_args!("the unit `{unit}` in the rule {name}")).hint("use rows or percent")
            );
        }
    };
    let severity = if is_warning { Severity::Warning } else { Severity::Error };
    Ok(QualityRule { name, place: node.place(), severity, column, measure, in_percent, expectations })
}

fn library(
    rule: &Node,
    name: &str,
    metric: Option<&str>,
    columns: &[Column],
    position: Option<usize>,
) -> Result<Measure> {
    let metric = metric.map_or_else(|| rule.require("metric")?.text(), Ok)?;
    let arguments = rule.get("arguments");
    let allow = |keys: &[&str]| arguments.map_or(Ok(()), |arguments| arguments.allow(&[keys]));
    let argument = |key| arguments.and_then(|arguments| arguments.get(key));
    let own_column = || {
        position.ok_or_else(|| {
            rule.error(format!("{metric} measures one column")).hint("move the rule under that property")
        })
    };
    Ok(match metric {
        "rowCount" | "countCheck" => allow(&[]).map(|()| Measure::RowCount)?,
        "nullValues" | "nullCount" | "nullCheck" => {
            allow(&[]).and(own_column()).map(|column| Measure::Nulls { column })?
        }
        "missingValues" => {
            allow(&["missingValues"])?;
            let column = own_column()?;
            let mut values = ValueSet::default();
            let listed = argument("missingValues").map(Node::list).transpose()?;
            let listed = listed.map_or(vec![""], |nodes| nodes.iter().filter_map(|node| node.text().ok()).collect());
            // `N/A` cannot occur in a column of numbers: it is either a null token or refused.
            listed.into_iter().filter_map(|text| columns[column].read(text).ok()).for_each(|cell| values.insert(cell));
            Measure::Missing { column, values }
        }
        "minCheck" | "maxCheck" | "between" => {
            allow(&[]).and_then(|()| out_of_bounds(rule, metric, &columns[own_column()?]))?
        }
        "invalidValues" | "validValues" => {
            allow(&["validValues", "pattern"])?;
            let column = own_column()?;
            let valid = argument("validValues")
                .or(rule.get("validValues"))
                .map(|list| value_set(list, &columns[column]))
                .transpose()?;
            let pattern = argument("pattern").map(constraints::pattern).transpose()?;
            if valid.is_none() && pattern.is_none() {
                let hint = "give `validValues` or `pattern` under `arguments`";
                return Err(rule.error(format!("the rule {name} does not say which values are valid")).hint(hint));
            }
            if pattern.is_some()
                && !matches!(columns[column].kind, ColumnType::String | ColumnType::Uuid | ColumnType::Json)
            {
                let what = format!("the pattern of the rule {name} on a column of type {}", columns[column].kind);
                return Err(unenforceable(rule, what).hint("use a range, or `type: sql`"));
            }
            Measure::Invalid { column, valid, pattern }
        }
        "duplicateValues" | "duplicateCount" | "uniqueCheck" => match position {
            Some(column) => allow(&[]).map(|()| Measure::Duplicates { columns: vec![column] })?,
            None => {
                allow(&["properties"])?;
                let listed = argument("properties").map(Node::list).transpose()?.unwrap_or_default();
                let mut positions =
                    listed.iter().map(|node| find_column(node, node.text()?, columns)).collect::<Result<Vec<_>>>()?;
                if positions.is_empty() {
                    positions.extend(0..columns.len());
                }
                positions.sort_unstable();
                positions.dedup();
                Measure::Duplicates { columns: positions }
            }
        },
        unknown => {
            return Err(unenforceable(rule, format_args!("the metric `{unknown}` of the rule {name}"))
                .hint(text::suggest(unknown, METRICS)));
        }
    })
}

/// ODCS 3.0 gives the bounds as the rule's custom properties. `between` excludes both, as `mustBeBetween` does.
fn out_of_bounds(rule: &Node, metric: &str, column: &Column) -> Result<Measure> {
    let bound = |name: &str| {
        let is_it = |custom: &&Node| custom.text_of("property").is_ok_and(|own| own == Some(name));
        let value = rule.list_of("customProperties")?.iter().find(is_it).and_then(|custom| custom.get("value"));
        let number = value
            .and_then(|value| value.text().ok())
            .filter(|text| column.kind.is_numeric() && scaled(text, 0).is_ok());
        number.ok_or_else(|| {
            unenforceable(rule, format_args!("{metric} without a `{name}` for a column of numbers")).hint(
                "give it as a custom property of the rule, or use `minimum` and `maximum` under logicalTypeOptions",
            )
        })
    };
    let breach = match metric {
        "minCheck" => format!("{{property}} < {}", bound("min")?),
        "maxCheck" => format!("{{property}} > {}", bound("max")?),
        _ => format!("{{property}} <= {} OR {{property}} >= {}", bound("min")?, bound("max")?),
    };
    Ok(Measure::Sql { query: format!("SELECT count(*) FROM {{object}} WHERE {breach}") })
}

/// The list of a rule that says no more than an `enum` does, which is how datacontract-cli writes one.
pub fn allowed_values(rule: &Node) -> Option<&Node> {
    let is = |key: &str, text: &str| {
        rule.text_of(key).is_ok_and(|own| own.is_some_and(|own| own.eq_ignore_ascii_case(text)))
    };
    let arguments = rule.get("arguments").filter(|arguments| arguments.entries().len() == 1)?;
    let operators = OPERATORS.iter().filter(|operator| rule.get(operator).is_some()).count();
    let is_strict = operators == 1
        && is("mustBe", "0")
        && !is("severity", "warning")
        && rule.allow(&[RULE_KEYS, OPERATORS]).is_ok();
    arguments.get("validValues").filter(|_| is("metric", "invalidValues") && is_strict)
}

/// An item is a value, or an object that has one under `value`.
pub fn value_set(list: &Node, column: &Column) -> Result<ValueSet> {
    let mut values = ValueSet::default();
    for node in list.list()?.iter().filter(|node| !node.is_null()) {
        let written = node.get("value").unwrap_or(node).text()?;
        let lowered = written.to_lowercase();
        let written = if column.kind == ColumnType::Uuid { &lowered } else { written };
        let cell = column.read(written).or_else(|_| column.kind.read(written));
        values.insert(cell.map_err(|misfit| node.error(format!("{written:?} {misfit}")))?);
    }
    Ok(values)
}

fn expectations(rule: &Node) -> Result<Vec<Expectation>> {
    // A query may answer true or false.
    let number = |node: &Node| match (node.flag(), node.text()?.parse::<f64>()) {
        (Ok(flag), _) => Ok(f64::from(flag)),
        (_, Ok(number)) if number.is_finite() => Ok(number),
        _ => Err(node.error("expected a number here")),
    };
    let pair = |node: &Node| match node.list()? {
        [low, high] if number(low)? < number(high)? => Ok((number(low)?, number(high)?)),
        _ => Err(node.error("expected two numbers here, the smaller first")),
    };
    let mut expectations = Vec::new();
    for &operator in OPERATORS {
        let Some(node) = rule.get(operator) else { continue };
        expectations.push(match operator {
            "mustBe" => Expectation::Be(number(node)?),
            "mustNotBe" => Expectation::NotBe(number(node)?),
            "mustBeGreaterThan" => Expectation::Above(number(node)?),
            "mustBeGreaterOrEqualTo" => Expectation::AtLeast(number(node)?),
            "mustBeLessThan" => Expectation::Below(number(node)?),
            "mustBeLessOrEqualTo" => Expectation::AtMost(number(node)?),
            "mustBeBetween" => pair(node).map(|(low, high)| Expectation::Between(low, high))?,
            _ => pair(node).map(|(low, high)| Expectation::NotBetween(low, high))?,
        });
    }
    Ok(expectations)
}
