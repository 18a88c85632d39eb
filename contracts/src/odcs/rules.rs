//! Reads the `quality` lists of an object and of its properties.

use icelock_base::{Result, Severity, text};
use icelock_site::yaml::Node;

use super::{constraints, entry};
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
const CHECKS: [&str; 6] = [
    "nullCheck",
    "uniqueCheck",
    "validValues",
    "minCheck",
    "maxCheck",
    "between",
];
/// The metrics that are suggested for a misspelt one.
const METRICS: [&str; 5] = [
    "nullValues",
    "missingValues",
    "invalidValues",
    "duplicateValues",
    "rowCount",
];

/// One quality rule as the contract writes it, with what is needed to read its parts.
struct RuleReader<'a> {
    node: &'a Node,
    /// The rule's name, for messages.
    name: &'a str,
    /// The rule's `metric`, which ODCS 3.0 calls `rule`.
    metric: Option<&'a str>,
    columns: &'a [Column],
    /// The position of the column under which the rule is declared, or `None` for a rule on the
    /// object.
    position: Option<usize>,
}

/// Reads the rules of one element, which is either the column at `position` or the object.
pub fn read(
    element: &Node,
    columns: &[Column],
    position: Option<usize>,
) -> Result<Vec<QualityRule>> {
    element
        .list_of("quality")?
        .iter()
        .map(|node| read_rule(node, columns, position))
        .collect()
}

fn read_rule(node: &Node, columns: &[Column], position: Option<usize>) -> Result<QualityRule> {
    let column = position.map(|position| columns[position].name.clone());
    let metric = node.text_of("metric")?.or(node.text_of("rule")?);
    let rule_type = node
        .text_of("type")?
        .unwrap_or_else(|| implied_type(node, metric));
    let stated_name = node.text_of("id")?.or(node.text_of("name")?);
    let name = match (stated_name, &column) {
        (Some(name), _) => name.to_owned(),
        (None, Some(column)) => format!("{} of {column}", metric.unwrap_or(rule_type)),
        (None, None) => metric.unwrap_or(rule_type).to_owned(),
    };

    let reader = RuleReader {
        node,
        name: &name,
        metric,
        columns,
        position,
    };
    reader.check_keys()?;
    let is_warning = node
        .text_of("severity")?
        .is_some_and(|severity| severity.eq_ignore_ascii_case("warning"));
    let severity = if is_warning {
        Severity::Warning
    } else {
        Severity::Error
    };
    let measure = reader.measure(rule_type, severity)?;
    reader.refuse_comparing_maps(&measure)?;
    let expectations = reader.expectations(&measure)?;
    let in_percent = reader.is_in_percent(&measure)?;

    Ok(QualityRule {
        name,
        place: node.place(),
        severity,
        column,
        measure,
        in_percent,
        expectations,
    })
}

/// Returns the `type` of a rule that states none.
fn implied_type(rule: &Node, metric: Option<&str>) -> &'static str {
    if metric.is_some() {
        return "library";
    }
    if rule.get("query").is_some() {
        return "sql";
    }
    let has_operator = OPERATORS.iter().any(|key| rule.get(key).is_some());
    if rule.get("description").is_some() && !has_operator {
        "text"
    } else {
        "library"
    }
}

impl RuleReader<'_> {
    /// Fails if the rule has a key that is unknown, or that it would not use.
    fn check_keys(&self) -> Result<()> {
        self.node.require_known_keys(&[RULE_KEYS, OPERATORS])?;
        if let Some(list) = self.node.get("validValues")
            && !matches!(self.metric, Some("validValues" | "invalidValues"))
        {
            let problem = format!("the rule {} does not use `validValues`", self.name);
            return Err(list.error(problem).hint("give it `rule: validValues`"));
        }
        Ok(())
    }

    fn measure(&self, rule_type: &str, severity: Severity) -> Result<Measure> {
        let node = self.node;
        let name = self.name;
        match rule_type {
            "library" if node.get("query").is_none() => self.library_measure(),
            "sql" if self.metric.is_none() => Ok(Measure::Sql {
                query: node.require("query")?.text()?.to_owned(),
            }),
            "library" | "sql" => Err(node
                .error(format!("the rule {name} has both a metric and a query"))
                .hint("make it two rules")),
            "text" if severity == Severity::Warning => Ok(Measure::Text {
                description: node.require("description")?.text()?.trim().to_owned(),
            }),
            "text" => Err(
                unenforceable(node, format_args!("the rule {name}, which is prose")).hint(
                    "write it as `type: sql`, or give it `severity: warning` so that it is \
                     put to the reviewer",
                ),
            ),
            other => {
                let engine = match node.text_of("engine")? {
                    Some(engine) => format!(" for the engine {engine}"),
                    None => String::new(),
                };
                let what = format!("the rule {name}, of type {other}{engine}");
                Err(unenforceable(node, what)
                    .hint("write it as a library metric or as `type: sql`"))
            }
        }
    }

    /// Reads the measure of a rule that names one of the standard's metrics.
    fn library_measure(&self) -> Result<Measure> {
        let metric = match self.metric {
            Some(metric) => metric,
            // This fails with the usual message for a missing key.
            None => self.node.require("metric")?.text()?,
        };
        match metric {
            "rowCount" | "countCheck" => {
                self.allow_arguments(&[])?;
                Ok(Measure::RowCount)
            }
            "nullValues" | "nullCount" | "nullCheck" => {
                self.allow_arguments(&[])?;
                Ok(Measure::Nulls {
                    column: self.require_column(metric)?,
                })
            }
            "missingValues" => {
                self.allow_arguments(&["missingValues"])?;
                self.missing_values(self.require_column(metric)?)
            }
            "minCheck" | "maxCheck" | "between" => {
                self.allow_arguments(&[])?;
                let position = self.require_column(metric)?;
                out_of_bounds(self.node, metric, &self.columns[position])
            }
            "invalidValues" | "validValues" => {
                self.allow_arguments(&["validValues", "pattern"])?;
                self.invalid_values(self.require_column(metric)?)
            }
            "duplicateValues" | "duplicateCount" | "uniqueCheck" => self.duplicates(),
            unknown => {
                let what = format!("the metric `{unknown}` of the rule {}", self.name);
                Err(unenforceable(self.node, what).hint(text::suggest(unknown, METRICS)))
            }
        }
    }

    fn missing_values(&self, position: usize) -> Result<Measure> {
        let listed: Vec<&str> = match self.argument("missingValues") {
            Some(list) => list
                .list()?
                .iter()
                .filter_map(|node| node.text().ok())
                .collect(),
            None => vec![""],
        };

        let mut values = ValueSet::default();
        for text in listed {
            // A text that the column cannot hold is skipped. `N/A` cannot occur in a column of
            // numbers, for example, because it is either a null token or refused.
            if let Ok(cell) = self.columns[position].read(text) {
                values.insert(cell);
            }
        }
        Ok(Measure::Missing {
            column: position,
            values,
        })
    }

    fn invalid_values(&self, position: usize) -> Result<Measure> {
        let name = self.name;
        let column = &self.columns[position];
        let valid = match self
            .argument("validValues")
            .or(self.node.get("validValues"))
        {
            Some(list) => Some(value_set(list, column)?),
            None => None,
        };
        let pattern = match self.argument("pattern") {
            Some(node) => Some(constraints::pattern(node)?),
            None => None,
        };

        if valid.is_none() && pattern.is_none() {
            let hint = "give `validValues` or `pattern` under `arguments`";
            return Err(self
                .node
                .error(format!(
                    "the rule {name} does not say which values are valid"
                ))
                .hint(hint));
        }
        let holds_text = matches!(
            column.kind,
            ColumnType::String | ColumnType::Uuid | ColumnType::Json
        );
        if pattern.is_some() && !holds_text {
            let what = format!(
                "the pattern of the rule {name} on a column of type {}",
                column.kind
            );
            return Err(unenforceable(self.node, what).hint("use a range, or `type: sql`"));
        }
        Ok(Measure::Invalid {
            column: position,
            valid,
            pattern,
        })
    }

    /// Reads a count of duplicates. On an object, it compares the listed `properties`, or else all
    /// the columns.
    fn duplicates(&self) -> Result<Measure> {
        if let Some(position) = self.position {
            self.allow_arguments(&[])?;
            return Ok(Measure::Duplicates {
                columns: vec![position],
            });
        }

        self.allow_arguments(&["properties"])?;
        let mut positions = Vec::new();
        if let Some(listed) = self.argument("properties") {
            for node in listed.list()? {
                positions.push(find_column(node, node.text()?, self.columns)?);
            }
        }
        if positions.is_empty() {
            positions.extend(0..self.columns.len());
        }
        positions.sort_unstable();
        positions.dedup();
        Ok(Measure::Duplicates { columns: positions })
    }

    fn refuse_comparing_maps(&self, measure: &Measure) -> Result<()> {
        let Measure::Duplicates { columns: compared } = measure else {
            return Ok(());
        };
        let mut fields = compared
            .iter()
            .flat_map(|position| self.columns[*position].self_and_descendants());
        if fields.any(|field| field.kind == ColumnType::Map) {
            let what = format!("the rule {}, which compares maps", self.name);
            return Err(unenforceable(self.node, what)
                .hint("name other columns under `arguments: {properties: [...]}`"));
        }
        Ok(())
    }

    /// Reads what the measured number must be. Only prose and the [`CHECKS`] may leave that unsaid.
    fn expectations(&self, measure: &Measure) -> Result<Vec<Expectation>> {
        let mut expectations = Vec::new();
        for &operator in OPERATORS {
            if let Some(operand) = self.node.get(operator) {
                expectations.push(read_expectation(operator, operand)?);
            }
        }

        if expectations.is_empty() && self.metric.is_some_and(|metric| CHECKS.contains(&metric)) {
            expectations.push(Expectation::Be(0.0));
        }
        if expectations.is_empty() && !matches!(measure, Measure::Text { .. }) {
            let problem = format!(
                "the rule {} does not say what its result must be",
                self.name
            );
            return Err(self.node.error(problem).hint("add `mustBe: 0` or the like"));
        }
        Ok(expectations)
    }

    /// Reads the rule's `unit`, and returns whether the count is to be turned into a percentage of
    /// the rows.
    fn is_in_percent(&self, measure: &Measure) -> Result<bool> {
        let name = self.name;
        match (self.node.text_of("unit")?, measure) {
            // A metric that was turned into a query can only count rows.
            (Some("percent"), Measure::Sql { .. }) if self.metric.is_some() => Err(unenforceable(
                self.node,
                format_args!("the rule {name} in percent"),
            )
            .hint("count rows")),
            // A query computes its own unit.
            (None | Some("rows"), _) | (_, Measure::Sql { .. } | Measure::Text { .. }) => Ok(false),
            (Some("percent"), _) if !matches!(measure, Measure::RowCount) => Ok(true),
            (Some(unit), _) => {
                let what = format!("the unit `{unit}` in the rule {name}");
                Err(unenforceable(self.node, what).hint("use rows or percent"))
            }
        }
    }

    /// Fails if the rule has any `arguments` but these.
    fn allow_arguments(&self, keys: &[&str]) -> Result<()> {
        match self.node.get("arguments") {
            Some(arguments) => arguments.require_known_keys(&[keys]),
            None => Ok(()),
        }
    }

    fn argument(&self, key: &str) -> Option<&Node> {
        entry(self.node.get("arguments"), key)
    }

    /// Returns the position of the rule's column, or fails if the rule is declared on the object.
    fn require_column(&self, metric: &str) -> Result<usize> {
        self.position.ok_or_else(|| {
            self.node
                .error(format!("{metric} measures one column"))
                .hint("move the rule under that property")
        })
    }
}

/// Turns `minCheck`, `maxCheck` or `between` into a query that counts the values out of bounds.
/// `between` excludes both bounds, as `mustBeBetween` does.
fn out_of_bounds(rule: &Node, metric: &str, column: &Column) -> Result<Measure> {
    let bound = |name: &str| custom_bound(rule, metric, column, name);
    let breach = match metric {
        "minCheck" => format!("{{property}} < {}", bound("min")?),
        "maxCheck" => format!("{{property}} > {}", bound("max")?),
        _ => format!(
            "{{property}} <= {} OR {{property}} >= {}",
            bound("min")?,
            bound("max")?
        ),
    };
    Ok(Measure::Sql {
        query: format!("SELECT count(*) FROM {{object}} WHERE {breach}"),
    })
}

/// Returns the bound called `name`, which ODCS 3.0 gives as a custom property of the rule.
fn custom_bound<'a>(rule: &'a Node, metric: &str, column: &Column, name: &str) -> Result<&'a str> {
    let has_name = |custom: &&Node| {
        custom
            .text_of("property")
            .is_ok_and(|written| written == Some(name))
    };
    if let Some(custom) = rule.list_of("customProperties")?.iter().find(has_name)
        && let Ok(Some(number)) = custom.text_of("value")
        && column.kind.is_numeric()
        && scaled(number, 0).is_ok()
    {
        return Ok(number);
    }

    let what = format!("{metric} without a `{name}` for a column of numbers");
    let hint = "give it as a custom property of the rule, or use `minimum` and `maximum` under \
         logicalTypeOptions";
    Err(unenforceable(rule, what).hint(hint))
}

/// Returns the list of valid values of a rule that says no more than an `enum` does. This is how
/// datacontract-cli writes an `enum`.
pub fn allowed_values(rule: &Node) -> Option<&Node> {
    let arguments = rule.get("arguments")?;
    if arguments.entries().len() != 1 {
        return None;
    }

    let has_value = |key: &str, expected: &str| match rule.text_of(key) {
        Ok(Some(written)) => written.eq_ignore_ascii_case(expected),
        _ => false,
    };
    let operator_count = OPERATORS
        .iter()
        .filter(|operator| rule.get(operator).is_some())
        .count();
    let allows_no_breach =
        operator_count == 1 && has_value("mustBe", "0") && !has_value("severity", "warning");
    let has_known_keys = rule.require_known_keys(&[RULE_KEYS, OPERATORS]).is_ok();
    if has_value("metric", "invalidValues") && allows_no_breach && has_known_keys {
        return arguments.get("validValues");
    }
    None
}

/// Reads a list of values of a column's type. An item is a value, or an object that has one under
/// `value`. A value may be written as the column's values are, or in its standard spelling.
pub fn value_set(list: &Node, column: &Column) -> Result<ValueSet> {
    let mut values = ValueSet::default();
    for node in list.list()?.iter().filter(|node| !node.is_null()) {
        let written = node.get("value").unwrap_or(node).text()?;
        let lowered = written.to_lowercase();
        let written = if column.kind == ColumnType::Uuid {
            &lowered
        } else {
            written
        };
        let cell = column.read(written).or_else(|_| column.kind.read(written));
        values.insert(cell.map_err(|problem| node.error(format!("{written:?} {problem}")))?);
    }
    Ok(values)
}

/// Reads one expectation. `operator` must be one of [`OPERATORS`].
fn read_expectation(operator: &str, operand: &Node) -> Result<Expectation> {
    Ok(match operator {
        "mustBe" => Expectation::Be(read_number(operand)?),
        "mustNotBe" => Expectation::NotBe(read_number(operand)?),
        "mustBeGreaterThan" => Expectation::Above(read_number(operand)?),
        "mustBeGreaterOrEqualTo" => Expectation::AtLeast(read_number(operand)?),
        "mustBeLessThan" => Expectation::Below(read_number(operand)?),
        "mustBeLessOrEqualTo" => Expectation::AtMost(read_number(operand)?),
        "mustBeBetween" => {
            let (low, high) = read_interval(operand)?;
            Expectation::Between(low, high)
        }
        _ => {
            let (low, high) = read_interval(operand)?;
            Expectation::NotBetween(low, high)
        }
    })
}

/// Reads a finite number. A query may answer true or false, so those stand for 1 and 0.
fn read_number(node: &Node) -> Result<f64> {
    if let Ok(flag) = node.flag() {
        return Ok(f64::from(flag));
    }
    match node.text()?.parse::<f64>() {
        Ok(number) if number.is_finite() => Ok(number),
        _ => Err(node.error("expected a number here")),
    }
}

fn read_interval(node: &Node) -> Result<(f64, f64)> {
    if let [low, high] = node.list()? {
        let low = read_number(low)?;
        let high = read_number(high)?;
        if low < high {
            return Ok((low, high));
        }
    }
    Err(node.error("expected two numbers here, the smaller first"))
}
