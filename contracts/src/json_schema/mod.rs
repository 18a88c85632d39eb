//! A JSON Schema as a contract. The schema itself judges each record; the columns only say how it is stored.

mod columns;
mod joined;
mod keywords;

use std::sync::Arc;

use icelock_site::Source;
use icelock_site::yaml::Node;
use icelock_trust::{Error, Result, text};
use jsonschema::error::ValidationErrorKind;
use jsonschema::{PatternOptions, ValidationError};
use serde_json::Value;

use self::columns::Columns;
use crate::contract::{find_column, unenforceable};
use crate::{Contract, Notation, OverBudget, Reading};

pub const OBJECT: &str = "records";
/// Under this key stands what JSON Schema has no keyword for.
const EXTENSION: &str = "x-icelock";
/// For a pattern that the library cannot match in linear time. A sound one may go back once for each character.
const MOST_BACKTRACKS: usize = 1_000_000;
/// The library gathers all of a record's breaches at once, so of a record with more values only the first is sought.
const MOST_VALUES_EXPLAINED: usize = 10_000;

#[derive(Debug, Clone)]
pub struct JsonSchema {
    validator: Arc<jsonschema::Validator>,
}

/// One way in which a record breaks its schema.
pub struct Breach {
    /// Where in the schema, so that breaches can be counted by kind.
    pub keyword: String,
    /// Down to the value. Empty for the record as a whole.
    pub path: Vec<String>,
    /// It continues a sentence that begins with the value, and does not repeat it.
    pub problem: String,
    pub value: String,
    /// A pattern ran out of budget, so the value may be sound.
    pub is_over_budget: bool,
}

impl JsonSchema {
    pub(crate) fn compile(schema: &Value, root: &Node) -> Result<Self> {
        let options = jsonschema::options()
            .offline()
            .should_validate_formats(true)
            .should_ignore_unknown_formats(false)
            .with_pattern_options(PatternOptions::fancy_regex().backtrack_limit(MOST_BACKTRACKS));
        let validator = options.build(schema).map_err(|cause| {
            let place = cause.instance_path().to_string();
            unenforceable(
                at_pointer(root, &place).unwrap_or(root),
                format_args!("this schema: {}", text::clipped(&cause.to_string())),
            )
            .hint("correct it: a `format` must be one of the standard's, and a `$ref` must stay inside this file")
        })?;
        Ok(Self { validator: Arc::new(validator) })
    }

    pub(crate) fn judge(&self, value: &Value) -> Result<bool, OverBudget> {
        if self.validator.is_valid(value) {
            return Ok(true);
        }
        match self.validator.validate(value) {
            Err(error) if is_over_budget(&error) => Err(OverBudget),
            _ => Ok(false),
        }
    }

    pub fn breaches(&self, record: &Value) -> Vec<Breach> {
        if self.validator.is_valid(record) {
            return Vec::new();
        }
        let describe = |error: ValidationError<'_>| {
            let keyword = error.schema_path().to_string();
            let path = error.instance_path().to_string();
            // The library's own words can hold other values, such as the names of unexpected properties.
            let problem = match error.kind() {
                ValidationErrorKind::Required { property } => {
                    format!("lacks {property}, which is required")
                }
                _ => format!("breaks the schema at {keyword}"),
            };
            let path = path.split('/').skip(1).map(unescaped).collect();
            let value = text::clipped(&error.instance().to_string());
            Breach { path, problem, value, keyword, is_over_budget: is_over_budget(&error) }
        };
        if count_values(record) > MOST_VALUES_EXPLAINED {
            return Vec::from_iter(self.validator.validate(record).err().map(describe));
        }
        self.validator.iter_errors(record).map(describe).collect()
    }
}

fn is_over_budget(error: &ValidationError<'_>) -> bool {
    matches!(error.kind(), ValidationErrorKind::BacktrackLimitExceeded { .. })
}

fn count_values(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(count_values).sum::<usize>(),
        Value::Object(members) => 1 + members.values().map(count_values).sum::<usize>(),
        _ => 1,
    }
}

pub fn is_one(root: &Node) -> bool {
    root.get("apiVersion").is_none() && ["$schema", "$ref", "properties"].iter().any(|key| root.get(key).is_some())
}

pub fn read(source: &Source, root: &Node) -> Result<Contract> {
    let schema: Value = serde_json::from_str(source.text()?).map_err(|cause| {
        Error::invalid(format!("{}:{}: not valid JSON", source.name, cause.line())).hint("write a JSON Schema in JSON")
    })?;
    keywords::require_known(root, jsonschema::Draft::default().detect(&schema))?;
    let record_schema = JsonSchema::compile(&schema, root)?;
    let (mut contract, extension) = (Contract::named(source, OBJECT), root.get(EXTENSION));
    if let Some(extension) = extension {
        extension.allow(&[Reading::SETTINGS, Notation::SETTINGS, &["primaryKey", "version"]])?;
        for (name, value) in settings(extension, &[Reading::SETTINGS, Notation::SETTINGS].concat()) {
            contract.reading.set(name, value)?;
        }
        contract.version = extension.text_of("version")?.map_or(contract.version, str::to_owned);
    }
    contract.columns = Columns::new(root, &contract.reading.notation).of_table()?;
    contract.reading.require_consistent(&contract.columns)?;
    for name in extension.map_or(Ok(&[][..]), |extension| extension.list_of("primaryKey"))? {
        let position = find_column(name, name.text()?, &contract.columns)?;
        if contract.columns[position].kind.is_nested() {
            return Err(unenforceable(name, "a nested column as a key").hint("choose plain columns"));
        }
        contract.columns[position].required = true;
        contract.primary_key.push(position);
    }
    let id = root.text_of("$id")?.or(root.text_of("title")?).unwrap_or(OBJECT).to_owned();
    Ok(Contract { id, record_schema: Some(record_schema), ..contract })
}

/// Those of the `known` settings that stand under an `x-icelock`.
fn settings<'a>(extension: &'a Node, known: &[&'static str]) -> Vec<(&'static str, &'a Node)> {
    known.iter().filter_map(|name| Some((*name, extension.get(name)?))).collect()
}

fn at_pointer<'a>(root: &'a Node, pointer: &str) -> Option<&'a Node> {
    pointer.split('/').skip(1).try_fold(root, |node, step| match node.list() {
        Ok(items) => items.get(step.parse::<usize>().ok()?),
        Err(_) => node.get(&unescaped(step)),
    })
}

fn unescaped(step: &str) -> String {
    step.replace("~1", "/").replace("~0", "~")
}
