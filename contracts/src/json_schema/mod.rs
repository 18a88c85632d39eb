//! Reads a JSON Schema as a contract. The schema itself validates each record, and the columns only
//! say how a record is stored.

mod columns;
mod joined;
mod keywords;

use std::sync::Arc;

use icelock_base::{Error, Result, text};
use icelock_site::Source;
use icelock_site::yaml::Node;
use jsonschema::error::ValidationErrorKind;
use jsonschema::{PatternOptions, ValidationError};
use serde_json::Value;

use self::columns::ColumnBuilder;
use crate::contract::{find_column, unenforceable};
use crate::{Contract, Notation, OverBudget, Reading};

/// The name that is given to the one object that a JSON Schema describes.
pub const OBJECT_NAME: &str = "records";
/// The key for icelock's own settings, for which JSON Schema has no keywords.
const EXTENSION: &str = "x-icelock";
/// The budget of a pattern that the library cannot match in linear time. Even a harmless pattern
/// may backtrack once for each character.
const MAX_BACKTRACKS: usize = 1_000_000;
/// The library gathers all of a record's breaches at once, so only the first breach is sought in a
/// record that has more values than this.
const MAX_VALUES_FOR_ALL_BREACHES: usize = 10_000;

/// A compiled JSON Schema.
#[derive(Debug, Clone)]
pub struct JsonSchema {
    validator: Arc<jsonschema::Validator>,
}

/// One way in which a record breaks its schema.
pub struct Breach {
    /// The path of the failed keyword in the schema, so that breaches can be counted by kind.
    pub keyword: String,
    /// The keys and indexes that lead to the value. The path is empty for the record as a whole.
    pub path: Vec<String>,
    /// The message, as the rest of a sentence that begins with the value. It does not repeat the
    /// value.
    pub problem: String,
    pub value: String,
    /// Whether a pattern ran out of budget, in which case the value may be valid after all.
    pub is_over_budget: bool,
}

impl JsonSchema {
    /// Compiles a schema. `root` is where it is written in the contract, so that an error can name
    /// a line.
    pub(crate) fn compile(schema: &Value, root: &Node) -> Result<Self> {
        let options = jsonschema::options()
            .offline()
            .should_validate_formats(true)
            .should_ignore_unknown_formats(false)
            .with_pattern_options(PatternOptions::fancy_regex().backtrack_limit(MAX_BACKTRACKS));
        let validator = options.build(schema).map_err(|cause| {
            let pointer = cause.instance_path().to_string();
            let node = resolve_pointer(root, &pointer).unwrap_or(root);
            let what = format!("this schema: {}", text::clipped(&cause.to_string()));
            unenforceable(node, what)
                .hint(
                    "correct it: a `format` must be one of the standard's, and a `$ref` must \
                     stay inside this file",
                )
                .caused_by(cause)
        })?;
        Ok(Self {
            validator: Arc::new(validator),
        })
    }

    /// Returns whether a value is valid, or fails if a pattern ran out of budget.
    pub(crate) fn accepts(&self, value: &Value) -> Result<bool, OverBudget> {
        if self.validator.is_valid(value) {
            return Ok(true);
        }
        match self.validator.validate(value) {
            Err(error) if is_over_budget(&error) => Err(OverBudget),
            _ => Ok(false),
        }
    }

    /// Returns the ways in which a record breaks the schema.
    pub fn breaches(&self, record: &Value) -> Vec<Breach> {
        if self.validator.is_valid(record) {
            return Vec::new();
        }
        if count_values(record) > MAX_VALUES_FOR_ALL_BREACHES {
            return match self.validator.validate(record) {
                Ok(()) => Vec::new(),
                Err(first) => vec![describe_breach(first)],
            };
        }
        self.validator
            .iter_errors(record)
            .map(describe_breach)
            .collect()
    }
}

fn describe_breach(error: ValidationError<'_>) -> Breach {
    let keyword = error.schema_path().to_string();
    // The library's own message is not used, because it can quote other values, such as the names
    // of unexpected properties.
    let problem = match error.kind() {
        ValidationErrorKind::Required { property } => {
            format!("lacks {property}, which is required")
        }
        _ => format!("breaks the schema at {keyword}"),
    };

    let pointer = error.instance_path().to_string();
    let path = pointer
        .split('/')
        .skip(1)
        .map(unescape_pointer_step)
        .collect();
    let value = text::clipped(&error.instance().to_string());
    Breach {
        path,
        problem,
        value,
        keyword,
        is_over_budget: is_over_budget(&error),
    }
}

fn is_over_budget(error: &ValidationError<'_>) -> bool {
    matches!(
        error.kind(),
        ValidationErrorKind::BacktrackLimitExceeded { .. }
    )
}

fn count_values(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(count_values).sum::<usize>(),
        Value::Object(members) => 1 + members.values().map(count_values).sum::<usize>(),
        _ => 1,
    }
}

/// Returns whether a contract's document is a JSON Schema, as opposed to ODCS.
pub fn is_json_schema(root: &Node) -> bool {
    root.get("apiVersion").is_none()
        && ["$schema", "$ref", "properties"]
            .iter()
            .any(|key| root.get(key).is_some())
}

/// Reads a JSON Schema as a contract. `root` is the same document, parsed with its line numbers.
pub fn read(source: &Source, root: &Node) -> Result<Contract> {
    let schema: Value = serde_json::from_str(source.text()?).map_err(|cause| {
        Error::invalid(format!("{}:{}: not valid JSON", source.name, cause.line()))
            .hint("write a JSON Schema in JSON")
            .caused_by(cause)
    })?;
    keywords::require_known(root, jsonschema::Draft::default().detect(&schema))?;
    let record_schema = JsonSchema::compile(&schema, root)?;

    let mut contract = Contract::named(source, OBJECT_NAME);
    let extension = root.get(EXTENSION);
    if let Some(extension) = extension {
        read_settings(&mut contract, extension)?;
    }

    contract.columns = ColumnBuilder::new(root, &contract.reading.notation).table_columns()?;
    contract.reading.require_consistent(&contract.columns)?;
    if let Some(extension) = extension {
        read_primary_key(&mut contract, extension)?;
    }

    let id = root
        .text_of("$id")?
        .or(root.text_of("title")?)
        .unwrap_or(OBJECT_NAME)
        .to_owned();
    Ok(Contract {
        id,
        record_schema: Some(record_schema),
        ..contract
    })
}

/// Applies the reading settings and the version from the schema's top-level `x-icelock`.
fn read_settings(contract: &mut Contract, extension: &Node) -> Result<()> {
    extension.require_known_keys(&[
        Reading::SETTINGS,
        Notation::SETTINGS,
        &["primaryKey", "version"],
    ])?;
    for (name, value) in settings(extension, &[Reading::SETTINGS, Notation::SETTINGS].concat()) {
        contract.reading.set(name, value)?;
    }
    if let Some(version) = extension.text_of("version")? {
        contract.version = version.to_owned();
    }
    Ok(())
}

/// Sets the primary key from the schema's top-level `x-icelock`, and makes its columns required.
fn read_primary_key(contract: &mut Contract, extension: &Node) -> Result<()> {
    for name in extension.list_of("primaryKey")? {
        let position = find_column(name, name.text()?, &contract.columns)?;
        if contract.columns[position].kind.is_nested() {
            return Err(
                unenforceable(name, "a nested column as a key").hint("choose plain columns")
            );
        }
        contract.columns[position].required = true;
        contract.primary_key.push(position);
    }
    Ok(())
}

/// Returns the name and the value of each of the `known` settings that an `x-icelock` states.
fn settings<'a>(extension: &'a Node, known: &[&'static str]) -> Vec<(&'static str, &'a Node)> {
    known
        .iter()
        .filter_map(|name| Some((*name, extension.get(name)?)))
        .collect()
}

/// Returns the node that a JSON Pointer leads to.
fn resolve_pointer<'a>(root: &'a Node, pointer: &str) -> Option<&'a Node> {
    pointer
        .split('/')
        .skip(1)
        .try_fold(root, |node, step| match node.list() {
            Ok(items) => items.get(step.parse::<usize>().ok()?),
            Err(_) => node.get(&unescape_pointer_step(step)),
        })
}

fn unescape_pointer_step(step: &str) -> String {
    step.replace("~1", "/").replace("~0", "~")
}
